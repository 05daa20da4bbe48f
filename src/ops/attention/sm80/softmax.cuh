// The online softmax of both main loops, and where their results go.
#pragma once

#include <functional>

#include "ops/attention/sm80/keys.cuh"

namespace billfish::cuda::attention {

__device__ __forceinline__ int64_t partial_of(const Arguments& arguments, const Work& work, int head) {
  return (int64_t{work.row} * arguments.params.heads + head) * arguments.splits.value() + work.split;
}

struct Larger {
  __device__ __forceinline__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// warp_reduce among the lanes that are from kNearest to kFarthest apart, in powers of two.
template <int kNearest, int kFarthest, typename Combine>
__device__ __forceinline__ float reduce_lanes(float value, Combine combine) {
#pragma unroll
  for (int distance = kNearest; distance <= kFarthest; distance *= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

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
    const float base = fmaxf(softmax.base, reduce_lanes<kNearest, kFarthest>(softmax.maximum, Larger{}));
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
    const Softmax whole{heads_[head].base, reduce_lanes<kNearest, kFarthest>(heads_[head].sum, std::plus{}),
                        reduce_lanes<kNearest, kFarthest>(heads_[head].maximum, Larger{})};
    if (number >= params.heads) return 0;
    if (arguments.splits.value() > 1) {
      if (stores) arguments.partials.softmaxes[partial_of(arguments, work, number)] = whole;
      return 1;
    }
    if (stores) params.store_statistics(work.row, number, whole);
    return ptx::fast_reciprocal(Params::denominator(whole, params.sink_of(number)));
  }

 private:
  Softmax heads_[2];
};

template <int kCount>
struct alignas(kCount < 4 ? 4 * kCount : 16) Floats {
  float at[kCount];
};

// Writes kValues neighbouring values of any of a row's heads, after the inverse RoPE.
template <int kValues>
class OutputColumns {
 public:
  __device__ __forceinline__ OutputColumns(const Params& params, int row, int first)
      : output_(params.output_at(row, 0) + first * sizeof(uint16_t)), is_rotated_(params.is_rotated(first)) {
    if (!is_rotated_) return;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) rotations_[i] = params.rotation_of(row, first + 2 * i);
  }

  __device__ __forceinline__ void store(int head, Floats<kValues> values) const {
    Vector<kPairs> pairs;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (is_rotated_) rotations_[i].turn_back(values.at[2 * i], values.at[2 * i + 1]);
      pairs.word[i] = ptx::round_to_pair<BILLFISH_BF16>(values.at[2 * i], values.at[2 * i + 1]);
    }
    pairs.store(output_ + ptrdiff_t{head} * kHeadBytes);
  }

 private:
  static constexpr int kPairs = kValues / 2;

  uint8_t* output_;
  bool is_rotated_;
  Params::Rotation rotations_[kPairs];
};

// The same for a split's numerators.
template <int kValues>
class PartialColumns {
 public:
  __device__ __forceinline__ PartialColumns(const Arguments& arguments, const Work& work, int first)
      : values_(arguments.partials.values + partial_of(arguments, work, 0) * kHeadSize + first),
        head_step_(arguments.splits.value() * kHeadSize) {}

  __device__ __forceinline__ void store(int head, const Floats<kValues>& values) const {
    *reinterpret_cast<Floats<kValues>*>(values_ + ptrdiff_t{head} * head_step_) = values;
  }

 private:
  float* values_;
  int head_step_;
};

// Calls `body` with a function from a lane's first value to the columns that its results go to.
template <int kValues, typename Body>
__device__ __forceinline__ void with_columns(const Arguments& arguments, const Work& work, Body body) {
  if (arguments.splits.value() > 1) {
    body([&](int first) { return PartialColumns<kValues>(arguments, work, first); });
  } else {
    body([&](int first) { return OutputColumns<kValues>(arguments.params, work.row, first); });
  }
}

}  // namespace billfish::cuda::attention
