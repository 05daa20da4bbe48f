// The tile configurations of the grouped wgmma kernel.
#pragma once

#include <array>

#include "cuda/ptx/sizes.hpp"
#include "cuda/runtime/stream.hpp"
#include "ops/gemm/arguments.hpp"

namespace billfish::cuda::sm90 {

struct TileShape {
  int consumers;           // warpgroups, each with its own row blocks of 64 weight rows
  int tokens;              // the most; a tile multiplies only the groups of 8 that it has
  int k_blocks = 2;        // in a stage. A k-block is 128 bytes of each token
  int group_pairs = 2;     // pairs of wgmmas that are dequantised and committed together
  int staged_tokens = 16;  // that the epilogue transposes at a time
  int resident = 1;        // CTAs on each SM
  int producer_registers = 40;
  int consumer_row_blocks = 1;
  bool consumers_fence = false;  // consumers do the proxy fence, so gather warps never wait for cp.async
  int accumulators = tokens;     // registers for A8 MXFP4's accumulators, partial ones included

  [[nodiscard]] constexpr int row_blocks() const { return consumers * consumer_row_blocks; }
  [[nodiscard]] constexpr int threads() const { return (consumers + 1) * kWarpgroup; }
  // Whether to use setmaxnreg. With up to 256 threads on an SM, each already has the most registers.
  [[nodiscard]] constexpr bool moves_registers() const { return resident * threads() > 256; }
  [[nodiscard]] constexpr int consumer_registers() const {
    const int at_launch = 65536 / resident / threads() / 8 * 8;
    return (at_launch * (consumers + 1) - producer_registers) / consumers / 8 * 8;
  }
  [[nodiscard]] constexpr size_t shared_bytes() const { return size_t{228 / resident - 1U} * 1024; }
  [[nodiscard]] constexpr bool can_sum() const { return row_blocks() == 1; }
};

// From the least work in a CTA to the most.
inline constexpr std::array kTiles{
    TileShape{.consumers = 1, .tokens = 16, .resident = 4},
    TileShape{.consumers = 2, .tokens = 16, .resident = 2},
    TileShape{.consumers = 4, .tokens = 32, .k_blocks = 4, .staged_tokens = 32},
    TileShape{.consumers = 4, .tokens = 64, .staged_tokens = 32},
    TileShape{.consumers = 4, .tokens = 128, .group_pairs = 1, .producer_registers = 32},
    TileShape{.consumers = 3, .tokens = 224, .group_pairs = 1, .producer_registers = 32},
};

// MXFP8's packed blocks are twice as large, and a pipeline needs three stages.
inline constexpr std::array kMxfp8Tiles{
    kTiles[0], kTiles[1], TileShape{.consumers = 4, .tokens = 32, .staged_tokens = 32}, kTiles[3], kTiles[4],
};

// INT4 needs partial accumulators too.
inline constexpr std::array kInt4Tiles{
    kTiles[0],
    kTiles[1],
    kTiles[2],
    TileShape{.consumers = 4, .tokens = 64, .group_pairs = 1, .staged_tokens = 32, .producer_registers = 32},
    TileShape{.consumers = 3, .tokens = 128, .group_pairs = 1, .producer_registers = 32},
};

// A8 needs partial accumulators too, so each format has tiles of its own. These are for MXFP4.
inline constexpr std::array kMxfp4A8Tiles{
    TileShape{.consumers = 1, .tokens = 16, .resident = 4},
    TileShape{.consumers = 2, .tokens = 16, .resident = 2},
    TileShape{.consumers = 4, .tokens = 32, .staged_tokens = 32},
    TileShape{.consumers = 4, .tokens = 64, .staged_tokens = 32, .producer_registers = 32},
    TileShape{.consumers = 4,
              .tokens = 112,
              .k_blocks = 1,
              .group_pairs = 1,
              .producer_registers = 32,
              .accumulators = 68},
    TileShape{.consumers = 3,
              .tokens = 144,
              .k_blocks = 1,
              .group_pairs = 1,
              .producer_registers = 56,
              .accumulators = 108},
};

// For block FP8 and FP8 by rows, which need no dequantising.
inline constexpr std::array kFp8Tiles{
    TileShape{.consumers = 1, .tokens = 32, .resident = 2, .consumers_fence = true},
    TileShape{.consumers = 1, .tokens = 64, .staged_tokens = 32},
    TileShape{.consumers = 1, .tokens = 128, .staged_tokens = 32},
    TileShape{.consumers = 2, .tokens = 64, .staged_tokens = 32},
    TileShape{.consumers = 2, .tokens = 128, .k_blocks = 1, .staged_tokens = 32},
    TileShape{.consumers = 2, .tokens = 128, .k_blocks = 1, .staged_tokens = 32, .consumer_row_blocks = 2},
};

template <bool kFp8, typename Packed>
inline constexpr auto kTilesFor = [] {
  if constexpr (kIsE4m3<Packed>) {
    return kFp8Tiles;
  } else if constexpr (kFp8) {
    return kMxfp4A8Tiles;
  } else if constexpr (Packed::kPromotes) {
    return kInt4Tiles;
  } else if constexpr (sizeof(Packed::codes) > sizeof(PackedMxfp4::codes)) {
    return kMxfp8Tiles;
  } else {
    // Beside packed blocks larger than MXFP4's, the widest tile has less shared memory for its epilogue.
    std::array tiles = kTiles;
    if (sizeof(Packed) > sizeof(PackedMxfp4)) tiles.back().staged_tokens = 8;
    return tiles;
  }
}();

// With kFp8, weights that are packed for A8 multiply the quantised rows. All others multiply the bf16 rows.
template <bool kFp8, typename Packed = PackedMxfp4>
void launch_gemm(const Stream& stream, size_t tile, const GemmArguments& gemm);

}  // namespace billfish::cuda::sm90
