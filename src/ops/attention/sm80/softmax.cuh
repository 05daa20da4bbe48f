// The online softmax of both main loops, their epilogue, and the kernel that combines splits.
#pragma once

#include <functional>

#include "ops/attention/sm80/keys.cuh"

namespace billfish::cuda::attention {

__device__ __forceinline__ int64_t partial_of(const Arguments& arguments, const Work& work, int head) {
  return (int64_t{work.row} * arguments.params.heads + head) * arguments.splits + work.split;
}

struct Larger {
  __device__ __forceinline__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// A lane's part of the softmaxes of two heads. Lanes kNearest to kFarthest apart have the same heads and
// other keys. They share a base, and each has its own sum and maximum until finish().
template <int kNearest, int kFarthest>
class LaneSoftmax {
 public:
  __device__ __forceinline__ void note(int head, float logit) {
    heads_[head].maximum = fmaxf(heads_[head].maximum, logit);
  }

  // A base may lag its maximum by a factor of 256, which costs no precision. So after the first step this is
  // rarely true, and most steps neither shuffle nor rescale. The whole warp gets the same answer.
  [[nodiscard]] __device__ __forceinline__ bool is_behind() const {
    constexpr float kLag = 8;
    const bool behind =
        heads_[0].maximum > heads_[0].base + kLag || heads_[1].maximum > heads_[1].base + kLag;
    return __ballot_sync(kAllLanes, behind) != 0;
  }

  // Returns what the head's numerators must be multiplied by.
  __device__ __forceinline__ float catch_up(int head) {
    Softmax& softmax = heads_[head];
    const float base = fmaxf(softmax.base, reduce(softmax.maximum, Larger{}));
    const float factor = ptx::fast_exp2(softmax.base - base);
    softmax.base = base;
    softmax.sum *= factor;
    return factor;
  }

  __device__ __forceinline__ float weigh(int head, float logit) {
    const float weight = ptx::fast_exp2(logit - heads_[head].base);
    heads_[head].sum += weight;
    return weight;
  }

  // For the call's head `number`, which may be past its last. Returns the numerators' last factor.
  __device__ __forceinline__ float finish(int head, const Arguments& arguments, const Work& work, int number,
                                          bool stores) const {
    const Params& params = arguments.params;
    const Softmax whole{heads_[head].base, reduce(heads_[head].sum, std::plus{}),
                        reduce(heads_[head].maximum, Larger{})};
    if (number >= params.heads) return 0;
    if (arguments.splits > 1) {
      if (stores) arguments.partials.softmaxes[partial_of(arguments, work, number)] = whole;
      return 1;
    }
    if (stores) params.store_statistics(work.row, number, whole);
    return ptx::fast_reciprocal(Params::denominator(whole, params.sink_of(number)));
  }

 private:
  template <typename Combine>
  __device__ __forceinline__ static float reduce(float value, Combine combine) {
#pragma unroll
    for (int distance = kNearest; distance <= kFarthest; distance *= 2)
      value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
    return value;
  }

  Softmax heads_[2];
};

struct alignas(16) Floats4 {
  float at[4];
};

struct alignas(8) Floats2 {
  float at[2];
};

// Writes four neighbouring values of any of a row's heads, after the inverse RoPE.
class OutputColumns {
 public:
  __device__ __forceinline__ OutputColumns(const Params& params, int row, int first)
      : output_(params.output_at(row, 0) + first * sizeof(uint16_t)), is_rotated_(params.is_rotated(first)) {
    if (!is_rotated_) return;
    rotations_[0] = params.rotation_of(row, first);
    rotations_[1] = params.rotation_of(row, first + 2);
  }

  __device__ __forceinline__ void store(int head, Floats4 values) const {
    Vector<2> pairs;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (is_rotated_) rotations_[i].turn_back(values.at[2 * i], values.at[2 * i + 1]);
      pairs.word[i] = ptx::round_to_pair<BILLFISH_BF16>(values.at[2 * i], values.at[2 * i + 1]);
    }
    pairs.store(output_ + static_cast<ptrdiff_t>(head * kHeadBytes));
  }

 private:
  uint8_t* output_;
  bool is_rotated_;
  Params::Rotation rotations_[2];
};

// A warp's results for kHeads heads and kValues of their values. They pass through shared memory, so that its
// stores are coalesced whatever the layout of its accumulators.
template <int kHeads, int kValues, int kPadding>
struct alignas(16) StagedResults {
  static constexpr int kHeadLanes = kValues / 4;

  __device__ __forceinline__ static int lane_value() { return lane_index() % kHeadLanes * 4; }

  // `first_value` + lane_value() is the first of `output`'s columns.
  __device__ __forceinline__ void store(const Arguments& arguments, const Work& work, int first_head,
                                        int first_value, const OutputColumns& output) const {
    __syncwarp();
#pragma unroll 4
    for (int i = 0; i < kHeads; i += kWarp / kHeadLanes) {
      const int head = i + lane_index() / kHeadLanes;
      const Floats4 own = *reinterpret_cast<const Floats4*>(&values[head][lane_value()]);
      if (first_head + head >= arguments.params.heads) continue;
      if (arguments.splits == 1) {
        output.store(first_head + head, own);
      } else {
        float* partial =
            arguments.partials.values + partial_of(arguments, work, first_head + head) * kHeadSize;
        *reinterpret_cast<Floats4*>(partial + first_value + lane_value()) = own;
      }
    }
    __syncwarp();
  }

  float values[kHeads][kValues + kPadding];
};

inline constexpr int kCombiningWarps = kHeadSize / (4 * kWarp);  // for each head

// Adds up to kSplits splits, in order. A warp has 128 values of one head, and its lane s weighs split s.
// Every load is issued before any is used. It has no barrier.
template <int kSplits, int kWarps>
__global__ __launch_bounds__(kWarps* kWarp) void combine_kernel(const __grid_constant__ Arguments arguments) {
  const Params& params = arguments.params;
  const int lane = lane_index();
  const uint32_t warp = blockIdx.x * kWarps + threadIdx.x / kWarp;
  const uint32_t item = warp / kCombiningWarps;
  const auto row = static_cast<int>(item / params.heads);
  const auto head = static_cast<int>(item % params.heads);
  const int first_value = (static_cast<int>(warp % kCombiningWarps) * kWarp + lane) * 4;
  const int64_t first_partial = int64_t{item} * arguments.splits;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  Softmax own;
  if (lane < arguments.splits) own = arguments.partials.softmaxes[first_partial + lane];
  const float* values = arguments.partials.values + first_partial * kHeadSize + first_value;
  Floats4 parts[kSplits] = {};
#pragma unroll
  for (int64_t split = 0; split < kSplits; ++split) {
    if (split < arguments.splits)
      parts[split] = *reinterpret_cast<const Floats4*>(values + split * kHeadSize);
  }
  const float sink = params.sink_of(head);
  const OutputColumns output(params, row, first_value);

  const float base = warp_reduce(own.base, Larger{});
  const float weight = ptx::fast_exp2(own.base - base);
  const Softmax whole{base, warp_reduce(own.sum * weight, std::plus{}), warp_reduce(own.maximum, Larger{})};
  const float factor = weight * ptx::fast_reciprocal(Params::denominator(whole, sink));
  Floats4 sums{};
#pragma unroll
  for (int split = 0; split < kSplits; ++split) {
    const float split_factor = __shfl_sync(kAllLanes, factor, split);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums.at[i] += parts[split].at[i] * split_factor;
  }
  output.store(head, sums);
  if (first_value == 0) params.store_statistics(row, head, whole);
}

}  // namespace billfish::cuda::attention
