// How the mma.sync GEMMs' planners compare tiles, from a GPU's multiprocessors, shared memory, bandwidth and
// tensor rate.
#pragma once

#include <cmath>
#include <span>

#include "ops/gemm/sm80/tiles.hpp"

namespace billfish::cuda::sm80 {

// A GEMM, as far as its time goes.
struct Work {
  int64_t rows;
  int64_t k;
  int64_t groups;       // experts or stacks, each with weights of its own
  double tokens;        // the mean of a group
  bool varies;          // as even routing makes it
  double weight_bytes;  // of one weight
  double dequant;       // instructions for one fragment
  bool is_int8 = false;
  bool promotes = false;  // two instructions for each MMA
  int most_splits = 1;    // that the workspace holds

  [[nodiscard]] int steps() const { return static_cast<int>(ceil_div(k, kStepDepth)); }
};

inline constexpr int kMaxSplits = 16;

// Splits pay only while a GEMM has fewer CTAs than the GPU has room for, so this much holds their sums.
constexpr size_t split_bytes(int processors, int64_t tokens, int64_t rows) {
  constexpr int64_t kLargestTile = int64_t{256} * 160;
  return std::min(tokens * round_up(rows, 4) * kMaxSplits, processors * kLargestTile) * sizeof(float);
}

constexpr int splits_within(size_t bytes, int64_t tokens, int64_t rows) {
  const size_t split = std::max<int64_t>(tokens * round_up(rows, 4), 1) * sizeof(float);
  return static_cast<int>(std::clamp<size_t>(bytes / split, 1, kMaxSplits));
}

// The splits of a tile that splits k: as many as give every SM eight warps.
inline Splits plan_splits(const Device& device, const TileShape& shape, const Work& work) {
  const auto tokens = static_cast<int64_t>(work.tokens);
  const int64_t blocks = work.groups * ceil_div(tokens, shape.tokens) * ceil_div(work.rows, shape.rows());
  const int64_t room = int64_t{device.processors} * std::max(256 / shape.threads(), 1);
  const int64_t wanted = std::min<int64_t>(std::max<int64_t>(room / blocks, 2), work.most_splits);
  const int64_t all_steps = std::max(work.steps(), 1);
  // A split starts with a stage, and with a block of scales.
  const int64_t steps = round_up(ceil_div(all_steps, wanted), std::max(shape.stage_k_blocks(), 2));
  return {.count = static_cast<int>(ceil_div(all_steps, steps)),
          .steps = static_cast<int>(steps),
          .tokens = static_cast<int>(work.groups * tokens),
          .row_floats = static_cast<int>(round_up(work.rows, 4))};
}

double microseconds(const Device& device, const TileShape& shape, const Work& work, int splits);

// The fastest tile from `first` on, as kernel_of_tile() counts them.
size_t fastest_tile(const Device& device, std::span<const TileShape> shapes, size_t first, const Work& work);

}  // namespace billfish::cuda::sm80
