// Adds the splits of each head, in a fixed order. It has no barrier, and issues every load before it uses
// any.
//
// Lane s of each warp weighs split s. A warp is kParts sets of lanes, each of which adds kEach splits for the
// same values, four to a lane. Many splits mean few heads, so more parts give more warps with less to do.
#pragma once

#include "ops/attention/sm80/softmax.cuh"

namespace billfish::cuda::attention {

inline constexpr int kCombiningThreads = kHeadSize / 4;  // a head has kParts CTAs

template <int kParts, int kEach>
__global__ __launch_bounds__(kCombiningThreads) void combine_kernel(
    const __grid_constant__ Arguments arguments) {
  constexpr int kPartLanes = kWarp / kParts;
  const Params& params = arguments.params;
  const int splits = arguments.splits.value();
  const int lane = lane_index();
  const int item = block_index() / kParts;
  const int row = arguments.heads.quotient(item);
  const int head = arguments.heads.remainder(item);
  const int warp = (block_index() % kParts * kCombiningThreads + thread_index()) / kWarp;
  const int first_value = (warp * kPartLanes + lane % kPartLanes) * 4;
  const int first_split = lane / kPartLanes * kEach;
  const int64_t first_partial = int64_t{item} * splits;
  const float* values = arguments.partials.values + (first_partial + first_split) * kHeadSize + first_value;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  Softmax own;
  if (lane < splits) own = arguments.partials.softmaxes[first_partial + lane];
  Floats<4> parts[kEach] = {};
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (first_split + i < splits)
      parts[i] = *reinterpret_cast<const Floats<4>*>(values + ptrdiff_t{i} * kHeadSize);
  }
  const float sink = params.sink_of(head);
  const OutputColumns<4> output(params, row, first_value);

  const float base = warp_reduce(own.base, Larger{});
  const float weight = ptx::fast_exp2(own.base - base);
  Floats<4> sums{};
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const float split_weight = __shfl_sync(kAllLanes, weight, first_split + i);
#pragma unroll
    for (int j = 0; j < 4; ++j) sums.at[j] += parts[i].at[j] * split_weight;
  }
  const Softmax whole{base, warp_reduce(own.sum * weight, std::plus{}), warp_reduce(own.maximum, Larger{})};
  const float factor = ptx::fast_reciprocal(Params::denominator(whole, sink));
#pragma unroll
  for (float& sum : sums.at) sum = reduce_lanes<kPartLanes, kWarp / 2>(sum, std::plus{}) * factor;
  if (lane < kPartLanes) output.store(head, sums);
  if (warp == 0 && lane == 0) params.store_statistics(row, head, whole);
}

}  // namespace billfish::cuda::attention
