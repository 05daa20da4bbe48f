// The mma.sync kernels, and their launches.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/sm80/block.cuh"

namespace billfish::cuda::sm80 {

template <typename Decoder>
constexpr TileShape shape_of(size_t tile) {
  if constexpr (kIsNarrow<typename Decoder::Slab>) {
    return Decoder::tile_shape(tile);
  } else {
    return std::is_same_v<typename Decoder::Slab, Bf16Slab>
               ? kPlainShapes[tile]
               : kTiles[tile].shape_for(kNeedsMoreRegisters<Decoder>);
  }
}

template <size_t kTile, typename Decoder>
inline constexpr TileShape kShapeOf = shape_of<Decoder>(kTile);

template <size_t kTile, typename Decoder>
__global__ void __launch_bounds__(kShapeOf<kTile, Decoder>.threads(), kShapeOf<kTile, Decoder>.min_blocks)
    gemm_kernel(const __grid_constant__ GemmArguments gemm) {
  run_block<shape_of<Decoder>(kTile), Decoder>(gemm, block_index());
}

template <size_t kTile, typename Decoder>
void launch_tile(const Queue& queue, const GemmArguments& gemm) {
  constexpr TileShape kShape = kShapeOf<kTile, Decoder>;
  const int64_t blocks = int64_t{gemm.tile_count} * ceil_div(gemm.layout.strips, kShape.strips);
  launch<gemm_kernel<kTile, Decoder>>(queue, {blocks, kShape.threads(), kBlockSharedBytes<kShape, Decoder>},
                                      gemm);
}

template <billfish_format kFormat, DType kType>
void launch_gemm(const Queue& queue, size_t tile, const GemmArguments& gemm) {
  with_index<kFormat == BILLFISH_PLAIN_BF16 ? kPlainShapes.size() : kTiles.size()>(tile, [&](auto index) {
    constexpr size_t kTile = decltype(index)::value;
    constexpr int kPanels = kShapeOf<kTile, DecoderFor<kFormat, kType, 2>>.warp_panels;
    launch_tile<kTile, DecoderFor<kFormat, kType, kPanels>>(queue, gemm);
  });
}

struct JointArguments {
  GemmArguments routed;
  GemmArguments shared;
};

inline constexpr TileShape kJointShape = kTiles[kJointTile].shape;

// Both kinds of block have as many stages. Memory then serves them in proportion, and they end together.
template <billfish_format kFormat>
__global__ void __launch_bounds__(kJointShape.threads(), kJointShape.min_blocks)
    joint_kernel(const __grid_constant__ JointArguments arguments) {
  constexpr int kPanels = kJointShape.warp_panels;
  const int shared_blocks = arguments.shared.layout.strips;
  if (block_index() < shared_blocks) {
    run_block<kJointShape, Fp8Decoder<BILLFISH_BF16, kPanels>>(arguments.shared, block_index());
  } else {
    run_block<kJointShape, DecoderFor<kFormat, BILLFISH_BF16, kPanels>>(arguments.routed,
                                                                        block_index() - shared_blocks);
  }
}

template <billfish_format kFormat>
void launch_with_shared(const Queue& queue, const GemmArguments& routed, const GemmArguments& shared) {
  static_assert(kJointShape.strips == 1 && kJointShape.tokens == kTokenGroup);
  const int64_t blocks = int64_t{routed.tile_count} * routed.layout.strips + shared.layout.strips;
  launch<joint_kernel<kFormat>>(queue,
                                {blocks, kJointShape.threads(), sizeof(SharedStorage<kJointShape, Fp8Slab>)},
                                JointArguments{routed, shared});
}

template <typename Decoder>
void launch_narrow_gemm(const Queue& queue, size_t tile, const GemmArguments& gemm) {
  with_index<kNarrowTiles.size()>(
      tile, [&](auto index) { launch_tile<decltype(index)::value, Decoder>(queue, gemm); });
}

}  // namespace billfish::cuda::sm80
