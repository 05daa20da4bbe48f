// The tile configurations of the mma.sync kernel.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/runtime/stream.hpp"
#include "ops/gemm/arguments.hpp"

namespace billfish::cuda::sm80 {

inline constexpr size_t kSharedLimit = 99 * 1024;  // SM86, SM89 and SM12x

struct TileShape {
  int row_blocks;         // of 64 weight rows, for each CTA
  int tokens;             // the most; a tile multiplies only the groups of 8 that it has
  int warp_atoms = 2;     // MMA atoms of 16 rows, for each warp: 2 or 4
  int k_warps = 1;        // warps that share rows and split each stage's k
  int warp_k_blocks = 1;  // for one warp in one stage. A k-block is 128 bytes of each token
  int stages = 4;
  int min_blocks;  // CTAs on each SM, which caps the registers

  [[nodiscard]] constexpr int row_warps() const { return row_blocks * kRowBlockAtoms / warp_atoms; }
  [[nodiscard]] constexpr int threads() const { return row_warps() * k_warps * 32; }
  [[nodiscard]] constexpr int stage_k_blocks() const { return k_warps * warp_k_blocks; }
  [[nodiscard]] constexpr bool can_sum() const { return row_blocks == 1; }

  // For a `Dequant` that needs more registers: a warp takes half the rows.
  [[nodiscard]] constexpr TileShape with_fewer_atoms() const {
    if (warp_atoms == 2) return *this;
    TileShape halved = *this;
    halved.warp_atoms = 2;
    halved.row_blocks /= 2;
    halved.min_blocks = 3;
    return halved;
  }
};

// From the least work in a CTA to the most.
inline constexpr std::array kTiles{
    TileShape{.row_blocks = 1, .tokens = 8, .k_warps = 4, .warp_k_blocks = 1, .min_blocks = 3},
    TileShape{.row_blocks = 1, .tokens = 8, .k_warps = 2, .warp_k_blocks = 1, .stages = 5, .min_blocks = 6},
    TileShape{.row_blocks = 2, .tokens = 8, .warp_k_blocks = 2, .min_blocks = 5},
    TileShape{.row_blocks = 2, .tokens = 16, .warp_k_blocks = 2, .min_blocks = 4},
    TileShape{.row_blocks = 4, .tokens = 40, .warp_atoms = 4, .min_blocks = 3},
    TileShape{.row_blocks = 4, .tokens = 64, .warp_atoms = 4, .min_blocks = 2},
};

// With this tile, 4-bit experts can take a block-FP8 shared expert into their grid.
inline constexpr size_t kJointTile = 1;

// For skinny.cu, whose CTAs take one MMA atom and not a whole row block.
inline constexpr TileShape kSkinnyShape{
    .row_blocks = 1, .tokens = 8, .warp_atoms = 1, .k_warps = 16, .stages = 2, .min_blocks = 2};

// Plain bf16 needs no dequantising and has packed blocks of 8 KB, so it has tiles of its own.
inline constexpr std::array kPlainTiles{
    TileShape{.row_blocks = 1, .tokens = 8, .k_warps = 2, .min_blocks = 3},
    TileShape{.row_blocks = 1, .tokens = 16, .min_blocks = 5},
    TileShape{.row_blocks = 2, .tokens = 64, .stages = 3, .min_blocks = 3},
};

// For 8-bit activations, whose k-blocks are twice as deep.
inline constexpr std::array kA8Tiles{
    TileShape{.row_blocks = 1, .tokens = 8, .k_warps = 2, .stages = 3, .min_blocks = 4},
    TileShape{.row_blocks = 2, .tokens = 16, .stages = 3, .min_blocks = 4},
    TileShape{.row_blocks = 2, .tokens = 32, .stages = 3, .min_blocks = 3},
    TileShape{.row_blocks = 2, .tokens = 64, .stages = 3, .min_blocks = 3},
    TileShape{.row_blocks = 2, .tokens = 128, .stages = 3, .min_blocks = 2},
    TileShape{.row_blocks = 4, .tokens = 112, .stages = 3, .min_blocks = 1},
};

// The same on e4m3 mma.sync. SM90 and SM100 widen e4m3 to fp16 for each MMA, which takes 64 more registers,
// so the widest tiles hold fewer tokens.
inline constexpr auto kE4m3Tiles = [] {
  std::array tiles = kA8Tiles;
  for (TileShape& shape : tiles) {
    shape.tokens = std::min(shape.tokens, 80);
    shape.min_blocks = std::min(shape.min_blocks, shape.tokens <= 16 ? 3 : 2);
  }
  return tiles;
}();

// `tile` is an index into kA8Tiles. It is instantiated beside the definition of each `Dequant`.
template <typename Dequant>
void launch_a8_gemm(const Stream& stream, size_t tile, const GemmArguments& gemm);

// For plain bf16, `tile` is an index into kPlainTiles.
template <billfish_format kFormat, DType kType>
void launch_gemm(const Stream& stream, size_t tile, const GemmArguments& gemm);

template <billfish_format kFormat>
void launch_skinny(const Stream& stream, size_t tile, const GemmArguments& gemm);

template <billfish_format kFormat>
void launch_with_shared(const Stream& stream, const GemmArguments& routed, const GemmArguments& shared);

}  // namespace billfish::cuda::sm80
