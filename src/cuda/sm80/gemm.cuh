// The mma.sync kernels, and their launches.
#pragma once

#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/sm80/block.cuh"

namespace billfish::cuda::sm80 {

template <typename Decoder>
constexpr TileShape shape_of(size_t tile) {
  return std::is_same_v<typename Decoder::Slab, Bf16Slab>
             ? kPlainShapes[tile]
             : kTiles[tile].shape_for(kNeedsMoreRegisters<Decoder>);
}

template <size_t kTile, typename Decoder>
inline constexpr TileShape kShapeOf = shape_of<Decoder>(kTile);

template <size_t kTile, typename Decoder>
__global__ void __launch_bounds__(kShapeOf<kTile, Decoder>.threads(), kShapeOf<kTile, Decoder>.min_blocks)
    gemm_kernel(const __grid_constant__ GemmArguments gemm) {
  run_block<shape_of<Decoder>(kTile), Decoder>(gemm, block_index());
}

inline int64_t blocks_of(const GemmArguments& gemm, const TileShape& shape) {
  return int64_t{gemm.tile_count} * ceil_div(gemm.layout.strips, shape.strips);
}

template <billfish_format kFormat, DType kType>
void launch_gemm(const Queue& queue, size_t tile, const GemmArguments& gemm) {
  with_index<kFormat == BILLFISH_PLAIN_BF16 ? kPlainShapes.size() : kTiles.size()>(tile, [&](auto index) {
    constexpr size_t kTile = decltype(index)::value;
    constexpr TileShape kShape = kShapeOf<kTile, DecoderFor<kFormat, kType, 2>>;
    using Decoder = DecoderFor<kFormat, kType, kShape.warp_panels>;
    const Grid grid{blocks_of(gemm, kShape), kShape.threads(),
                    sizeof(SharedStorage<kShape, typename Decoder::Slab>)};
    launch<gemm_kernel<kTile, Decoder>>(queue, grid, gemm);
  });
}

struct JointArguments {
  GemmArguments routed;
  GemmArguments shared;
};

// The shared expert's blocks are the longest, so they come first.
template <typename Decoder>
__global__ void __launch_bounds__(kJointSharedShape.threads(), kJointSharedShape.min_blocks)
    joint_kernel(const __grid_constant__ JointArguments arguments) {
  const int shared_blocks = arguments.shared.tile_count * arguments.shared.layout.strips;
  if (block_index() < shared_blocks) {
    run_block<kJointSharedShape, Fp8Decoder<Decoder::kType, 2>>(arguments.shared, block_index());
  } else {
    run_block<kTiles[kJointTile].shape, Decoder>(arguments.routed, block_index() - shared_blocks);
  }
}

template <billfish_format kFormat, DType kType>
void launch_with_shared(const Queue& queue, const GemmArguments& gemm, const GemmArguments& shared) {
  constexpr TileShape kShape = kTiles[kJointTile].shape;
  using Decoder = DecoderFor<kFormat, kType, kShape.warp_panels>;
  const Grid grid{blocks_of(gemm, kShape) + blocks_of(shared, kJointSharedShape), kShape.threads(),
                  std::max(sizeof(SharedStorage<kShape, typename Decoder::Slab>),
                           sizeof(SharedStorage<kJointSharedShape, Fp8Slab>))};
  launch<joint_kernel<Decoder>>(queue, grid, JointArguments{gemm, shared});
}

}  // namespace billfish::cuda::sm80
