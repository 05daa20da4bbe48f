#include "cuda/combine.hpp"

#include "cuda/launch.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/slabs.hpp"
#include "cuda/warp.cuh"

namespace billfish::cuda {
namespace {

constexpr int kCombineThreads = 128;
constexpr int kThreadFeatures = 8;
constexpr int kBlockFeatures = kCombineThreads * kThreadFeatures;
constexpr int kRowsInFlight = 8;

template <DType kType>
__device__ __forceinline__ void add_row(float (&sums)[kThreadFeatures], const Words4& row) {
#pragma unroll
  for (int i = 0; i < kThreadFeatures; ++i) sums[i] += ptx::widen_half<kType>(row.word[i / 2], i % 2);
}

template <DType kType>
__global__ void __launch_bounds__(kCombineThreads)
    combine_kernel(const __grid_constant__ CombineArguments arguments) {
  ptx::release_successor();
  const int blocks_per_token = ceil_div(arguments.hidden, kBlockFeatures);
  const int64_t token = block_index() / blocks_per_token;
  const int feature = block_index() % blocks_per_token * kBlockFeatures + thread_index() * kThreadFeatures;
  const int64_t first_slot = token * arguments.top_k;
  const auto is_live = [&](int choice) {
    return choice < arguments.top_k &&
           expert_of_slot(arguments.routing, arguments.experts, first_slot + choice) >= 0;
  };
  const uint64_t live = ballot_64(is_live(lane_index()), is_live(lane_index() + kWarp));
  ptx::wait_for_predecessor();
  if (feature >= arguments.hidden) return;

  const auto row_of = [&](const uint16_t* rows, int64_t row) {
    return *reinterpret_cast<const Words4*>(rows + row * arguments.hidden + feature);
  };
  const Words4 shared =
      arguments.shared_outputs == nullptr ? Words4{} : row_of(arguments.shared_outputs, token);
  float sums[kThreadFeatures] = {};
  for (int first = 0; first < arguments.top_k; first += kRowsInFlight) {
    Words4 rows[kRowsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kRowsInFlight; ++i) {
      if ((live >> (first + i) & 1) != 0) rows[i] = row_of(arguments.slot_outputs, first_slot + first + i);
    }
#pragma unroll
    for (const Words4& row : rows) add_row<kType>(sums, row);
  }
  add_row<kType>(sums, shared);

  Words4 result{};
#pragma unroll
  for (int i = 0; i < 4; ++i) result.word[i] = ptx::round_to_pair<kType>(sums[2 * i], sums[2 * i + 1]);
  uint16_t* output =
      reinterpret_cast<uint16_t*>(arguments.output + token * arguments.output_stride) + feature;
  if (reinterpret_cast<uintptr_t>(output) % sizeof(Words4) == 0) {
    *reinterpret_cast<Words4*>(output) = result;
    return;
  }
#pragma unroll
  for (int i = 0; i < kThreadFeatures; ++i)
    output[i] = static_cast<uint16_t>(result.word[i / 2] >> i % 2 * 16);
}

}  // namespace

void launch_combine(const Queue& queue, DType dtype, int64_t tokens, const CombineArguments& arguments) {
  const Grid grid{tokens * ceil_div(arguments.hidden, kBlockFeatures), kCombineThreads};
  if (dtype == BILLFISH_BF16) {
    launch<combine_kernel<BILLFISH_BF16>>(queue, grid, arguments);
  } else {
    launch<combine_kernel<BILLFISH_F16>>(queue, grid, arguments);
  }
}

}  // namespace billfish::cuda
