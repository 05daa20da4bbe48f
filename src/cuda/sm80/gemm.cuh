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

template <typename Decoder>
void launch_narrow_gemm(const Queue& queue, size_t tile, const GemmArguments& gemm) {
  with_index<kNarrowTiles.size()>(
      tile, [&](auto index) { launch_tile<decltype(index)::value, Decoder>(queue, gemm); });
}

}  // namespace billfish::cuda::sm80
