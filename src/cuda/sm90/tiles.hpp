// The tile configurations of the wgmma kernel.
#pragma once

#include <array>

#include "cuda/gemm.hpp"
#include "cuda/queue.hpp"

namespace billfish::cuda::sm90 {

inline constexpr int kWarpgroup = 128;

struct TileShape {
  int consumers;  // warpgroups, each with a strip of 64 weight rows
  int tokens;     // the most; a tile multiplies only the groups of 8 that it has
  int lines;      // of 128 bytes, for each token in each stage
  int resident;   // blocks on each multiprocessor
  bool persistent;
  int producer_registers = 40;
  int pairs = 2;
  int batch = 32;

  [[nodiscard]] constexpr int threads() const { return (consumers + 1) * kWarpgroup; }
  [[nodiscard]] constexpr int consumer_registers() const {
    const int at_launch = 65536 / resident / threads() / 8 * 8;
    return (at_launch * (consumers + 1) - producer_registers) / consumers / 8 * 8;
  }
  [[nodiscard]] constexpr size_t shared_bytes() const { return size_t{228 / resident - 1U} * 1024; }
  [[nodiscard]] constexpr bool can_sum() const { return consumers == 1; }
};

struct Tile {
  const char* name;
  TileShape shape;
};

inline constexpr std::array kTiles{
    Tile{"sm90/1x16", {1, 16, 2, 4, true}},
    Tile{"sm90/2x16", {2, 16, 2, 2, true}},
    Tile{"sm90/2x32", {2, 32, 2, 2, true}},       Tile{"sm90/4x64", {4, 64, 2, 1, true}},
    Tile{"sm90/4x128", {4, 128, 2, 1, true, 32, 1, 16}}, Tile{"sm90/3x224", {3, 224, 1, 1, true, 32, 1}},
    Tile{"sm90/4x32", {4, 32, 4, 1, true}}, Tile{"sm90/3x192", {3, 192, 2, 1, true, 32, 2, 16}},
};

// MXFP4 weights. With kFp8, folded ones multiply the quantised rows; others always multiply bf16 rows.
template <bool kFp8>
void launch_gemm(const Queue& queue, size_t tile, const GemmArguments& gemm);

}  // namespace billfish::cuda::sm90
