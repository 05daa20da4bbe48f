// Block FP8's scales without a second set of accumulators.
//
// A scale is a power of two times a `unit`, which is its significand unless the scale is extreme. The power
// goes into the weights, by the multiply that also rebiases them, and they stay exact. The accumulators hold
// the sums divided by the current unit, and are rescaled in place when it changes. So a scale that is a power
// of two costs nothing, and any other one multiply for each accumulator.
#pragma once

#include "formats/dequant.cuh"

namespace billfish::cuda::sm80 {

// For a lane's kRows rows that can have scales of their own. Row r is half r % 2 of atom r / 2, or of every
// atom if there are only two.
template <int kRows>
class RunningScales {
 public:
  using Scales = float[kRows];

  __device__ __forceinline__ RunningScales() {
#pragma unroll
    for (float& unit : units_) unit = 1;
  }

  static __device__ __forceinline__ bool same(const Scales& a, const Scales& b) {
    uint32_t differences = 0;
#pragma unroll
    for (int row = 0; row < kRows; ++row) differences |= float_bits(a[row]) ^ float_bits(b[row]);
    return differences == 0;
  }

  // Whether multipliers() alone can apply them.
  static __device__ __forceinline__ bool are_small(const Scales& scales) {
    bool small = true;
#pragma unroll
    for (const float scale : scales) small &= fabsf(scale) < 0x1p8F;
    return small;
  }

  // All lanes call it. The result does not depend on how often it is called with the same scales.
  // Only kWidth groups of tokens are in use.
  template <int kWidth, int kAtoms, int kGroups>
  __device__ __forceinline__ void change_to(const Scales& scales, float (&acc)[kAtoms][kGroups][4]) {
    Scales units;
    uint32_t multipliers[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      scales_[row] = scales[row];
      const uint32_t power = power_of(scales[row]);
      const bool is_zero = scales[row] == 0;
      units[row] = is_zero ? units_[row] : scales[row] * float_from_bits(2 * kOne - power);
      multipliers[row] = is_zero ? 0 : min(power, kLargestSmall) + (120U << 23);
    }
#pragma unroll
    for (int pair = 0; pair < kRows / 2; ++pair)
      multipliers_[pair] = ptx::permute_bytes(multipliers[2 * pair], multipliers[2 * pair + 1], 0x7632);
    if (__ballot_sync(kAllLanes, !same(units, units_)) == 0) return;
    Scales ratios;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      // The correction by the remainder makes it exact wherever the quotient is a float, as 1 is.
      const float reciprocal = ptx::fast_reciprocal(units[row]);
      const float estimate = units_[row] * reciprocal;
      ratios[row] = fmaf(fmaf(-estimate, units[row], units_[row]), reciprocal, estimate);
      units_[row] = units[row];
    }
    multiply<kWidth>(acc, ratios);
  }

  // For an atom's two rows, as a bf16 pair: 2^120 times the power, as far as that fits.
  [[nodiscard]] __device__ __forceinline__ uint32_t multipliers(int atom) const {
    return multipliers_[atom % (kRows / 2)];
  }

  // The rest of the power, which is 1 for a small scale.
  [[nodiscard]] __device__ __forceinline__ uint32_t second_multipliers(int atom) const {
    const auto rest = [&](int half) {
      return max(power_of(scales_[(2 * atom + half) % kRows]), kLargestSmall) - kLargestSmall + kOne;
    };
    return ptx::permute_bytes(rest(0), rest(1), 0x7632);
  }

  template <int kAtoms, int kGroups>
  __device__ __forceinline__ void finish(float (&acc)[kAtoms][kGroups][4]) const {
    multiply<kGroups>(acc, units_);
  }

 private:
  // Powers of two, as the bits of floats.
  static constexpr uint32_t kOne = 127U << 23;
  static constexpr uint32_t kLargestSmall = kOne + (7U << 23);

  // Every e4m3 value times 2^-124 to 2^119 is a bf16. Below that the weights round to bf16's subnormals,
  // since a unit under 1 could overflow the accumulators. The bits 0 stand for 2^-127.
  static __device__ __forceinline__ uint32_t power_of(float scale) {
    return min(float_bits(scale) & 0x7F800000U, kOne + (119U << 23));
  }

  template <int kWidth, int kAtoms, int kGroups>
  static __device__ __forceinline__ void multiply(float (&acc)[kAtoms][kGroups][4], const Scales& factors) {
#pragma unroll
    for (int i = 0; i < kAtoms * kWidth * 4; ++i) {
      const int atom = i / (kWidth * 4);
      acc[atom][i / 4 % kWidth][i % 4] *= factors[(2 * atom + i % 4 / 2) % kRows];
    }
  }

  Scales scales_ = {};
  Scales units_;
  uint32_t multipliers_[kRows / 2] = {};
};

}  // namespace billfish::cuda::sm80
