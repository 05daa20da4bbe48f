// The tile configurations of the dense block-FP8 kernel.
#pragma once

#include <array>

#include "ops/gemm/sm90/tiles.hpp"

namespace billfish::cuda::sm90::dense {

inline constexpr int kPassTokens = 64;  // a wgmma's M

struct TileShape {
  int consumers;     // warpgroups, each with its own tokens
  int passes = 1;    // of a consumer over the same weights
  int row_blocks;    // of 64 weight rows
  int k_blocks = 1;  // of 128 k, in a stage

  [[nodiscard]] constexpr int tokens() const { return consumers * passes * kPassTokens; }
  [[nodiscard]] constexpr int threads() const { return (consumers + 1) * kWarpgroup; }
};

struct Tile {
  TileShape shape;
  // The time of one k-block, and of the epilogue, on a busy H200.
  int step_nanoseconds;
  int end_nanoseconds;
};

inline constexpr std::array kTiles{
    Tile{{.consumers = 1, .row_blocks = 1, .k_blocks = 2}, 170, 450},
    Tile{{.consumers = 2, .row_blocks = 1, .k_blocks = 2}, 250, 700},
    Tile{{.consumers = 2, .row_blocks = 2}, 430, 1200},
    Tile{{.consumers = 2, .row_blocks = 3}, 550, 1600},
    Tile{{.consumers = 2, .passes = 2, .row_blocks = 2}, 760, 2300},
};

// For consecutive tokens, and weights with one scale for each 128 k.
void launch_gemm(const Stream& stream, size_t tile, const GemmArguments& gemm);
// The same for PackedE4m3Rows.
void launch_gemm_by_rows(const Stream& stream, size_t tile, const GemmArguments& gemm);

}  // namespace billfish::cuda::sm90::dense
