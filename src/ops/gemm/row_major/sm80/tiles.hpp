// The tile configurations of the row-major mma.sync GEMM.
#pragma once

#include "ops/gemm/row_major/op.hpp"
#include "ops/gemm/sm80/tiles.hpp"

namespace billfish::cuda::row_major {

using sm80::TileShape;

inline constexpr std::array kTiles{
    TileShape{.row_blocks = 1, .tokens = 16, .warp_atoms = 1, .k_warps = 8, .stages = 3, .min_blocks = 2},
    TileShape{.row_blocks = 1, .tokens = 16, .k_warps = 4, .min_blocks = 1},
    TileShape{.row_blocks = 2, .tokens = 16, .warp_k_blocks = 2, .stages = 3, .min_blocks = 3},
    TileShape{.row_blocks = 2, .tokens = 64, .stages = 3, .min_blocks = 3, .can_split = true},
    TileShape{.row_blocks = 4,
              .tokens = 128,
              .min_blocks = 1,
              .can_split = true,
              .copies = sm80::Copies::kStaggered},
    TileShape{
        .row_blocks = 2, .tokens = 128, .min_blocks = 2, .can_split = true, .copies = sm80::Copies::kMidway},
};

inline constexpr auto kTileNames = [] {
  std::array<sm80::TileName, sm80::count_with_splits(kTiles)> names{};
  for (size_t tile = 0; tile < names.size(); ++tile) names[tile] = sm80::tile_name("sm80/", kTiles, tile);
  return names;
}();

// Converts an e4m3 input to bf16 in the workspace, in the order of k that the weights' `Dequant` asks for.
void launch_widen_input(const Stream& stream, const RowMajorParams& params);

// `tile` is one of kTiles, as kernel_of_tile() counts them. Even a single split has its steps.
void launch_gemm(const Stream& stream, size_t tile, const RowMajorParams& params, const Splits& splits);

// For groups that are given by row.
void launch_zero_padding(const Stream& stream, const RowMajorParams& params);

}  // namespace billfish::cuda::row_major
