// What the kernels that add up the splits of k share. A thread takes four neighbouring sums of one token.
#pragma once

#include "cuda/pipeline/warp.cuh"
#include "cuda/ptx/memory.cuh"
#include "ops/gemm/arguments.hpp"

namespace billfish::cuda {

inline constexpr int kSplitThreads = 128;

inline Grid grid_for(const Splits& splits) {
  return {ceil_div(int64_t{splits.tokens} * splits.row_floats / 4, kSplitThreads), kSplitThreads};
}

// Calls finish(token, first_row, sums), unless the thread has none. All threads call it.
template <typename Finish>
__device__ __forceinline__ void add_splits(const Splits& splits, Finish finish) {
  constexpr int kInFlight = 8;
  ptx::pdl_fence_and_launch_dependents();
  const int first = (block_index() * kSplitThreads + thread_index()) * 4;
  const int token = first / splits.row_floats;
  const int row = first % splits.row_floats;
  ptx::pdl_wait();
  if (token >= splits.tokens) return;
  float sums[4] = {};
#pragma unroll 1
  for (int split = 0; split < splits.count; split += kInFlight) {
    uint32_t bits[kInFlight][4] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (split + i < splits.count) ptx::load_global_cg(bits[i], splits.at(split + i, token) + row);
    }
#pragma unroll
    for (int i = 0; i < 4 * kInFlight; ++i) sums[i % 4] += float_from_bits(bits[i / 4][i % 4]);
  }
  finish(token, row, sums);
}

}  // namespace billfish::cuda
