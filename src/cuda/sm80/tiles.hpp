// The tile configurations of the mma.sync kernel.
#pragma once

#include <array>

#include "cuda/gemm.hpp"
#include "cuda/queue.hpp"

namespace billfish::cuda::sm80 {

inline constexpr size_t kSharedLimit = 99 * 1024;  // SM86, SM89 and SM12x

struct TileShape {
  int strips;       // of 64 weight rows, for a block
  int tokens;       // the most; a tile multiplies only the groups of 8 that it has
  int warp_panels;  // of 16 rows: 2 or 4
  int k_warps;      // warps that share rows and split each stage's k
  int warp_steps;   // of 64 k, for one warp in one stage
  int stages;
  int min_blocks;  // for each multiprocessor, which caps the registers

  [[nodiscard]] constexpr int row_warps() const { return strips * kStripPanels / warp_panels; }
  [[nodiscard]] constexpr int threads() const { return row_warps() * k_warps * 32; }
  [[nodiscard]] constexpr int stage_steps() const { return k_warps * warp_steps; }
  [[nodiscard]] constexpr bool can_sum() const { return strips == 1; }
};

struct Tile {
  const char* name;
  TileShape shape;
  // Scaling the sums in fp32 takes more registers, so those decoders give a warp half the rows.
  [[nodiscard]] constexpr TileShape shape_for(bool scales_sums) const {
    if (!scales_sums || shape.warp_panels == 2) return shape;
    TileShape halved = shape;
    halved.warp_panels = 2;
    if (shape.strips > 2) halved.strips /= 2;
    halved.min_blocks = 384 / halved.threads();
    return halved;
  }
};

inline constexpr std::array kTiles{
    Tile{"sm80/a0", {1, 8, 2, 4, 1, 4, 3}},  Tile{"sm80/a1", {1, 8, 2, 2, 1, 5, 6}},
    Tile{"sm80/a2", {1, 8, 2, 2, 2, 3, 5}},  Tile{"sm80/a4", {2, 8, 2, 1, 2, 4, 5}},
    Tile{"sm80/b0", {2, 16, 2, 1, 2, 4, 4}}, Tile{"sm80/b1", {2, 16, 4, 2, 1, 4, 4}},
    Tile{"sm80/c2", {4, 40, 4, 1, 1, 4, 3}}, Tile{"sm80/d0", {4, 64, 4, 1, 1, 4, 2}},
};

// One translation unit for each decoder, so that they compile in parallel.
template <billfish_format kFormat, DType kType>
void launch_gemm(const Queue& queue, size_t tile, const GemmArguments& gemm);

}  // namespace billfish::cuda::sm80
