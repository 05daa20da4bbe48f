// The host model of src/cuda/ptx/math.cuh.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "core/dtype.hpp"
#include "cuda/model/tensor_core.hpp"

namespace billfish::gpu_model {

inline float flush_subnormal(float value) {
  return std::fabs(value) < FLT_MIN ? std::copysign(0.0F, value) : value;
}

}  // namespace billfish::gpu_model

namespace billfish::cuda::ptx {

inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    const uint32_t nibble = selector >> 4 * i;
    const uint32_t byte = bytes >> (nibble & 7) * 8 & 0xFF;
    result |= ((nibble & 8) == 0 ? byte : (byte >> 7) * 0xFF) << 8 * i;
  }
  return result;
}

template <DType kType>
uint32_t round_to_pair(float first, float second) {
  constexpr auto kRound = kType == BILLFISH_BF16 ? float_to_bf16 : float_to_f16;
  return kRound(first) | uint32_t{kRound(second)} << 16;
}

inline uint32_t round_to_e4m3_pair(float first, float second) {
  return float_to_e4m3(first) | float_to_e4m3(second) << 8;
}

inline float widen_finite_e4m3(uint32_t pair, int byte) {
  const auto code = static_cast<uint8_t>(pair >> 8 * byte);
  return e4m3_is_nan(code) ? 480 : e4m3_to_float(code);
}

template <DType kType>
float widen_half(uint32_t pair, int half) {
  const auto bits = static_cast<uint16_t>(half == 0 ? pair : pair >> 16);
  return kType == BILLFISH_BF16 ? bf16_to_float(bits) : f16_to_float(bits);
}

inline uint32_t f16_pair_to_e4m3(uint32_t halves) {
  return round_to_e4m3_pair(widen_half<BILLFISH_F16>(halves, 0), widen_half<BILLFISH_F16>(halves, 1));
}

// fp32 holds exactly any product that does not round to zero or infinity in bf16, so this rounds once.
template <DType kType, int kHalf>
uint32_t scale_pair(uint32_t pair, uint32_t factors) {
  const float factor = widen_half<kType>(factors, kHalf);
  return round_to_pair<kType>(widen_half<kType>(pair, 0) * factor, widen_half<kType>(pair, 1) * factor);
}

// fp32 has more than twice the precision, so rounding a sum twice changes nothing.
inline uint32_t add_bf16_pairs(uint32_t a, uint32_t b) {
  return round_to_pair<BILLFISH_BF16>(widen_half<BILLFISH_BF16>(a, 0) + widen_half<BILLFISH_BF16>(b, 0),
                                      widen_half<BILLFISH_BF16>(a, 1) + widen_half<BILLFISH_BF16>(b, 1));
}

// It rounds twice, which shows only where the result is not exact in fp32.
template <DType kType>
uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto of_half = [=](int half) {
    return std::fma(widen_half<kType>(a, half), widen_half<kType>(b, half), widen_half<kType>(c, half));
  };
  return round_to_pair<kType>(of_half(0), of_half(1));
}

inline uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) { return (word & mask) | bits; }

// The sequence that GPUs before SM89 use, since that is the one that could be wrong.
inline void widen_e4m3_word(uint32_t word, uint32_t (&pairs)[2]) {
  for (int i = 0; i < 2; ++i)
    pairs[i] = scale_pair<BILLFISH_F16, 0>(e4m3_pair_as_f16(permute_bytes(word, 0, i == 0 ? 0x9180 : 0xB3A2)),
                                           0x5C005C00U);
}

inline float min_or_nan(float a, float b) { return std::isunordered(a, b) ? NAN : std::fmin(a, b); }
inline float max_or_nan(float a, float b) { return std::isunordered(a, b) ? NAN : std::fmax(a, b); }

inline float fast_exp2(float value) { return gpu_model::flush_subnormal(std::exp2(value)); }

inline float fast_reciprocal(float value) {
  return gpu_model::flush_subnormal(1 / gpu_model::flush_subnormal(value));
}

template <DType kType>
void mma(float (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  gpu_model::mma(kType, acc, a, b0, b1);
}

inline void mma_int8(uint32_t (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  gpu_model::mma_int8(acc, a, b0, b1);
}

inline void mma_e4m3(float (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  gpu_model::mma(BILLFISH_E4M3, acc, a, b0, b1);
}

template <bool kE2m1, int kByte>
void mma_scaled(float (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, uint32_t row_scales,
                uint32_t column_scale) {
  gpu_model::mma_scaled(kE2m1, acc, a, b0, b1,
                        {static_cast<uint8_t>(row_scales >> 8 * kByte), static_cast<uint8_t>(column_scale)});
}

}  // namespace billfish::cuda::ptx
