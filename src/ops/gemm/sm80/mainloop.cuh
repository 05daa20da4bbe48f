// The main loop of the mma.sync GEMMs, on prepared weights and on row-major ones. They differ in how weights
// reach shared memory, and in the `Dequant` that reads them there.
//
// Tile:     some weight rows by one tile of tokens, over all of k or one split of it.
// Warps:    no specialisation; every thread both copies and multiplies. A warp has 1, 2 or 4 MMA atoms (16
//           rows each) and all the tokens, so it dequantises a weight once for the whole tile. The smallest
//           tiles also split each stage's k among warps, which add up at the end, in a fixed order.
// Barriers: a multistage cp.async pipeline. Each iteration waits for its oldest copy group, and one
//           __syncthreads() then both publishes that stage and frees the previous one for the next copies.
#pragma once

#include "ops/gemm/sm80/tokens.cuh"

namespace billfish::cuda::sm80 {

// A stage takes kStageSteps steps of k. There are kMost stages, or kFewest where shared memory is small.
template <TileShape kShape, uint32_t kStageBytes, int kStageSteps, int kFewest, int kMost>
class MainLoop {
 public:
  static_assert(2 <= kFewest && kFewest <= kMost);

  __device__ __forceinline__ MainLoop(int steps, bool has_most_stages)
      : steps_(steps), ahead_(kFewest == kMost || has_most_stages ? kMost - 1 : kFewest - 1) {}

  // Calls load(stage_offset, steps_left, token_bounds) for the stages that are in flight when the loop
  // starts. Those that are called with kCommit each make a copy group.
  template <bool kCommit, typename Load>
  __device__ __forceinline__ void fill(Load load) const {
#pragma unroll
    for (int stage = 0; stage < kMost - 1; ++stage) {
      if (stage >= ahead_) break;
      if (const int left = steps_ - stage * kStageSteps; left > 0)
        load(stage * kStageBytes, left, kAnyTokens<kShape>);
      if (kCommit) ptx::cp_async_commit();
    }
  }

  // multiply(stage_offset, copy) calls copy(token_bounds) once. Returns the offset of the last stage.
  template <typename Load, typename Multiply>
  __device__ __forceinline__ uint32_t run(Load load, Multiply multiply) {
    run_until(-steps_ahead(), load, multiply);
    drain();
    return write_offset_;
  }

  // A part of run(), which ends when `stop` steps are still to be loaded.
  template <typename Load, typename Multiply>
  __device__ __forceinline__ void run_until(int stop, Load load, Multiply multiply) {
    const uint32_t last_offset = ahead_ * kStageBytes;
    const bool late = kShape.copies == Copies::kStaggered && ahead_ > 1 && warp_index() >= 4;
#pragma unroll 1
    for (; left_ > stop; left_ -= kStageSteps) {
      if (ahead_ == kMost - 1) {
        ptx::cp_async_wait<kMost - 2>();
      } else {
        ptx::cp_async_wait<kFewest - 2>();
      }
      __syncthreads();
      const auto copy = [&](TokenBounds tokens) {
        if (kShape.copies == Copies::kMidway || left_ > 0) load(write_offset_, left_, tokens);
        ptx::cp_async_commit();
      };
      if constexpr (kShape.copies == Copies::kMidway) {
        multiply(read_offset_, copy);
      } else {
        if (!late) copy(kAnyTokens<kShape>);
        multiply(read_offset_, [](TokenBounds /*tokens*/) {});
        if (late) copy(kAnyTokens<kShape>);
      }
      write_offset_ = read_offset_;
      read_offset_ = read_offset_ == last_offset ? 0 : read_offset_ + kStageBytes;
    }
  }

  // The copies of zeros past the end of k must land before shared memory is used for anything else.
  static __device__ __forceinline__ void drain() {
    if constexpr (kShape.copies == Copies::kMidway) ptx::cp_async_wait<0>();
  }

  [[nodiscard]] __device__ __forceinline__ int steps_ahead() const { return ahead_ * kStageSteps; }

 private:
  int steps_;
  int ahead_;                          // stages in flight
  int left_ = steps_ - steps_ahead();  // to load
  uint32_t read_offset_ = 0;
  uint32_t write_offset_ = ahead_ * kStageBytes;
};

// Where the warps along k meet.
template <TileShape kShape>
using WarpSums = float[kShape.k_warps > 1 ? kShape.warp_atoms* kShape.tokens / 2 : 1][kShape.threads()];

// All threads call it, when no copy is in flight. The warps with the first part of k get the totals, and
// return true.
template <TileShape kShape>
__device__ __forceinline__ bool reduce_along_k(WarpAcc<kShape>& acc, WarpSums<kShape>& sums) {
  if constexpr (kShape.k_warps > 1) {
    constexpr int kGroups = kShape.tokens / kTokenGroup;
    constexpr int kPartThreads = kShape.row_warps() * kWarp;
    const auto for_each_acc = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kShape.warp_atoms * kGroups * 4; ++i)
        visit(i, acc[i / (kGroups * 4)][i / 4 % kGroups][i % 4]);
    };
    const bool is_first = thread_index() < kPartThreads;
    __syncthreads();
    if (!is_first) for_each_acc([&](int i, float& sum) { sums[i][thread_index()] = sum; });
    __syncthreads();
    if (!is_first) return false;
#pragma unroll
    for (int other = 1; other < kShape.k_warps; ++other)
      for_each_acc([&](int i, float& sum) { sum += sums[i][thread_index() + other * kPartThreads]; });
  }
  return true;
}

// Calls visit(sums, token, exists) for a lane's tokens, with its accumulators of kAtoms atoms from `atom` on,
// which are those of consecutive rows. Few branches lie between tokens, so that their latencies overlap.
template <TileShape kShape, int kAtoms, typename Visit>
__device__ __forceinline__ void for_each_token(const WarpAcc<kShape>& acc, int atom, int count, int thread,
                                               Visit visit) {
#pragma unroll
  for (int i = 0; i < kShape.tokens / kTokenGroup * 2; ++i) {
    if (i % 4 == 0 && i / 2 * kTokenGroup >= count) return;
    const int token = i / 2 * kTokenGroup + (thread & 3) * 2 + i % 2;
    float sums[2 * kAtoms];
#pragma unroll
    for (int row = 0; row < 2 * kAtoms; ++row) sums[row] = acc[atom + row / 2][i / 2][row % 2 * 2 + i % 2];
    visit(sums, token, token < count);
  }
}

}  // namespace billfish::cuda::sm80
