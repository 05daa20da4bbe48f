// The epilogue: the row's shift, scale or global scale and its bias, then gating or the routing weight.
#pragma once

#include "cuda/ptx/math.cuh"
#include "formats/dequant.cuh"
#include "ops/gemm/arguments.hpp"

namespace billfish::cuda {

__device__ __forceinline__ float apply_gating(const Gating& gating, float gate, float up) {
  constexpr float kLog2E = 1.44269504F;
  gate = ptx::min_or_nan(gate, gating.limit);
  up = ptx::max_or_nan(ptx::min_or_nan(up, gating.limit), -gating.limit);
  const float sigmoid = ptx::fast_reciprocal(1.0F + ptx::fast_exp2(gate * (gating.slope * -kLog2E)));
  return gate * sigmoid * (up + gating.up_offset);
}

// Calls `body` with the output's type as a constant. An A8 kernel writes either bf16 or fp16.
template <typename Dequant, typename Body>
__device__ __forceinline__ auto with_output_type(const GemmArguments& gemm, Body body) {
  if constexpr (kServesA8<Dequant>) {
    if (gemm.output_dtype == BILLFISH_F16) return body(std::integral_constant<DType, BILLFISH_F16>{});
  }
  return body(std::integral_constant<DType, Dequant::kType>{});
}

// Finishes the four consecutive weight rows that a lane holds in two MMA atoms, one token at a time.
template <typename Dequant>
class RowFinisher {
 public:
  // `shifts` and `bias` start at `row`.
  __device__ __forceinline__ RowFinisher(const GemmArguments& gemm, int row,
                                         const RowShift<typename Dequant::Packed>* shifts, const float* bias,
                                         const float* global_factors, const HeaderPrefix& header)
      : gemm_(gemm), row_(row), output_(gemm.output + (gemm.gated ? row : 2 * row)) {
    const bool prepared = header.is_for(gemm.layout_hash);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      factors_[i] = kHasGlobalScale ? global_factors[i % 2] : shift_factor(shifts[i]);
      bias_[i] = gemm.layout.has_bias ? bias[i] : 0.0F;
      if (!prepared) bias_[i] = NAN;
    }
  }

  __device__ __forceinline__ void store_gated(const float (&acc)[4], int slot, bool exists = true) const {
    const float first = apply_gating(gemm_.gating, value(acc, 0), value(acc, 1));
    const float second = apply_gating(gemm_.gating, value(acc, 2), value(acc, 3));
    const uint32_t pair = ptx::round_to_pair<kType>(first, second);
    auto* output = reinterpret_cast<uint32_t*>(output_of(slot));
    if (exists) *output = pair;
  }

  // For the kernel that adds up the splits of k. Only the first split has the bias.
  __device__ __forceinline__ void store_split(const float (&acc)[4], int split, int slot) const {
    Words4 sums{};
#pragma unroll
    for (int i = 0; i < 4; ++i) sums.word[i] = float_bits(value(acc, i, split == 0));
    *reinterpret_cast<Words4*>(gemm_.splits.at(split, slot) + row_) = sums;
  }

  // Whether all four rows exist, and every slot's outputs can take one 8-byte store.
  [[nodiscard]] __device__ __forceinline__ bool is_aligned() const {
    return row_ + 4 <= gemm_.layout.rows &&
           (reinterpret_cast<uintptr_t>(gemm_.output) | gemm_.output_stride) % sizeof(uint64_t) == 0;
  }

  template <bool kAligned>
  __device__ __forceinline__ void store_plain(const float (&acc)[4], int slot, float weight,
                                              bool exists = true) const {
    const uint64_t outputs = with_output_type<Dequant>(gemm_, [&](auto type) {
      constexpr DType kOutput = decltype(type)::value;
      return ptx::round_to_pair<kOutput>(value(acc, 0) * weight, value(acc, 1) * weight) |
             uint64_t{ptx::round_to_pair<kOutput>(value(acc, 2) * weight, value(acc, 3) * weight)} << 32;
    });
    uint16_t* output = output_of(slot);
    if constexpr (kAligned) {
      if (exists) *reinterpret_cast<uint64_t*>(output) = outputs;
    } else if (exists) {
#pragma unroll 1
      for (int i = 0; i < min(4, gemm_.layout.rows - row_); ++i)
        output[i] = static_cast<uint16_t>(outputs >> 16 * i);
    }
  }

 private:
  static constexpr DType kType = Dequant::kType;
  static constexpr bool kHasGlobalScale = Dequant::Packed::kGlobalScale;
  static constexpr bool kHasFloatFactors = kHasGlobalScale || Dequant::Packed::kRowScales;

  static __device__ __forceinline__ float shift_factor(float factor) { return factor; }
  static __device__ __forceinline__ float shift_factor(uint8_t shift) {
    using Packed = typename Dequant::Packed;
    // int8 weights are twice the e2m1 values, to make them integers.
    if constexpr (Packed::kPacking == Packing::kInt8) return e8m0_to_float(shift) * 0.5F;
    return row_factor(shift, Packed::kFusedScales) * Dequant::kLastFactor;
  }
  [[nodiscard]] __device__ __forceinline__ float value(const float (&acc)[4], int i,
                                                       bool biased = true) const {
    // A scale may be any float, so merging the two factors could overflow.
    return fmaf(kHasFloatFactors ? acc[i] * Dequant::kLastFactor : acc[i], factors_[i],
                biased ? bias_[i] : 0);
  }
  [[nodiscard]] __device__ __forceinline__ uint16_t* output_of(uint32_t slot) const {
    return reinterpret_cast<uint16_t*>(output_ + slot * static_cast<uint64_t>(gemm_.output_stride));
  }

  const GemmArguments& gemm_;
  int row_;
  uint8_t* output_;  // of this row, for slot 0
  float factors_[4];
  float bias_[4];
};

}  // namespace billfish::cuda
