// Arithmetic, SM80 and later. A "pair" is two 16-bit values in a word, the first in the low half.
#pragma once

#include <cstdint>

#include "core/dtype.hpp"

namespace billfish::cuda::ptx {

// prmt: each nibble of `selector` picks a byte of {high, low}. If its top bit is set, that byte's sign fills
// the result's byte instead.
__device__ __forceinline__ uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// Multiplies a pair by one half of `factors`, keeping subnormals. Picking the half costs no instruction.
template <DType kType, int kHalf>
__device__ __forceinline__ uint32_t scale_pair(uint32_t pair, uint32_t factors) {
  uint32_t result;
  uint16_t halves[2];
  uint32_t factor;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(factors));
  asm("mov.b32 %0, {%1, %1};" : "=r"(factor) : "h"(halves[kHalf]));
  if constexpr (kType == BILLFISH_F16) {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(pair), "r"(factor));
    return result;
  }
#if __CUDA_ARCH__ >= 900
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(pair), "r"(factor));
#else
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(pair), "r"(factor), "r"(0x80008000U));
#endif
  return result;
}

__device__ __forceinline__ uint32_t add_bf16_pairs(uint32_t a, uint32_t b) {
  uint32_t result;
#if __CUDA_ARCH__ >= 900
  asm("add.rn.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
#else
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(0x3F803F80U), "r"(b));
#endif
  return result;
}

// a * b + c, rounded once, keeping subnormals.
template <DType kType>
__device__ __forceinline__ uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  if constexpr (kType == BILLFISH_F16) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

// (word & mask) | bits. Given two constants, the compiler would spend an instruction on each.
__device__ __forceinline__ uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
}

template <DType kType>
__device__ __forceinline__ uint32_t round_to_pair(float first, float second) {
  uint32_t pair;
  if constexpr (kType == BILLFISH_BF16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

// Two e4m3 bytes, the first in the low one. Saturates, and keeps a NaN.
__device__ __forceinline__ uint32_t round_to_e4m3_pair(float first, float second) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
  return pair;
#else
  return float_to_e4m3(first) | float_to_e4m3(second) << 8;
#endif
}

// round_to_e4m3_pair from an fp16 pair. SM89 and later.
__device__ __forceinline__ uint32_t f16_pair_to_e4m3(uint32_t halves) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f16x2 %0, %1;" : "=h"(pair) : "r"(halves));
  return pair;
}

// Byte 0 or 1 of `pair`. Before SM89 a NaN comes out as 480.
__device__ __forceinline__ float widen_finite_e4m3(uint32_t pair, int byte) {
#if __CUDA_ARCH__ >= 890
  uint32_t halves;
  float value;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<uint16_t>(pair)));
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(halves >> (16 * byte))));
  return value;
#else
  const int spread = static_cast<int>(pair << (24 - 8 * byte)) >> 4;
  return __uint_as_float(spread & 0x87F00000U) * 0x1p120F;
#endif
}

// Four e4m3 bytes to two fp16 pairs, exactly, NaNs included.
__device__ __forceinline__ void widen_e4m3_word(uint32_t word, uint32_t (&pairs)[2]) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pairs[i]) : "h"(static_cast<uint16_t>(word >> (16 * i))));
#else
    constexpr uint32_t kTwoTo8 = 0x5C005C00U;
    pairs[i] = scale_pair<BILLFISH_F16, 0>(e4m3_pair_as_f16(permute_bytes(word, 0, i == 0 ? 0x9180 : 0xB3A2)),
                                           kTwoTo8);
#endif
  }
}

template <DType kType>
__device__ __forceinline__ float widen_half(uint32_t pair, int half) {
  if constexpr (kType == BILLFISH_BF16) {
    return __uint_as_float(half == 0 ? pair << 16 : pair & 0xFFFF0000U);
  } else {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(pair >> (16 * half))));
    return value;
  }
}

// Unlike fminf and fmaxf these keep a NaN, so that a clamp cannot hide one.
__device__ __forceinline__ float min_or_nan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

__device__ __forceinline__ float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

__device__ __forceinline__ float fast_exp2(float value) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

__device__ __forceinline__ float fast_reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

// mma.sync m16n8k16: acc (16 x 8) += a (16 x 16) * b (16 x 8).
template <DType kType>
__device__ __forceinline__ void mma(float (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define BILLFISH_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kType == BILLFISH_BF16) {
    BILLFISH_MMA("bf16");
  } else {
    BILLFISH_MMA("f16");
  }
#undef BILLFISH_MMA
}

// The 8-bit MMAs are m16n8k32.
__device__ __forceinline__ void mma_int8(uint32_t (&acc)[4], const uint32_t (&a)[4], uint32_t b0,
                                         uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, "
      "%1, %2, %3};"
      : "+r"(acc[0]), "+r"(acc[1]), "+r"(acc[2]), "+r"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// SM89 and later. Only SM89 and SM12x have it in hardware; elsewhere ptxas emits several instructions.
__device__ __forceinline__ void mma_e4m3(float (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// sm_120a and sm_121a. A is e2m1, in bits 2 to 5 of each byte, or else e4m3; B is e4m3. Lane 4 * g + h gives
// the e8m0 scale of row g + 8 * h in byte kByte of `row_scales`, and lane 4 * g that of column g.
template <bool kE2m1, int kByte>
__device__ __forceinline__ void mma_scaled(float (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1,
                                           uint32_t row_scales, uint32_t column_scale) {
#define BILLFISH_MMA(type)                                                                                   \
  asm("mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32." type                 \
      ".e4m3.f32.ue8m0 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {%12, 0}, %11, " \
      "{0, 0};"                                                                                              \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                                               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(row_scales), "r"(column_scale),    \
        "n"(kByte))
  if constexpr (kE2m1) {
    BILLFISH_MMA("e2m1");
  } else {
    BILLFISH_MMA("e4m3");
  }
#undef BILLFISH_MMA
}

}  // namespace billfish::cuda::ptx
