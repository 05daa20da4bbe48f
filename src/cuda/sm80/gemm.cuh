// The mma.sync kernels, and their launches.
#pragma once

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

template <billfish_format kFormat, DType kType>
void launch_gemm(const Queue& queue, size_t tile, const GemmArguments& gemm) {
  with_index<kFormat == BILLFISH_PLAIN_BF16 ? kPlainShapes.size() : kTiles.size()>(tile, [&](auto index) {
    constexpr size_t kTile = decltype(index)::value;
    constexpr TileShape kShape = kShapeOf<kTile, DecoderFor<kFormat, kType, 2>>;
    using Decoder = DecoderFor<kFormat, kType, kShape.warp_panels>;
    const Grid grid{int64_t{gemm.tile_count} * ceil_div(gemm.layout.strips, kShape.strips), kShape.threads(),
                    sizeof(SharedStorage<kShape, typename Decoder::Slab>)};
    launch<gemm_kernel<kTile, Decoder>>(queue, grid, gemm);
  });
}

}  // namespace billfish::cuda::sm80
