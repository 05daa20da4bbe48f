// A fragment is the few consecutive values of a row that one thread holds, as floats. Loads are kept apart
// from conversions, so that a kernel can issue all of its loads before it waits for any.
#pragma once

#include "cuda/pipeline/global.cuh"
#include "cuda/ptx/math.cuh"
#include "ops/kv_cache/entries.hpp"

namespace billfish::cuda::fragments {

using kv_cache::IndexKeys;
using kv_cache::Keys;
using kv_cache::kRotary;
using kv_cache::row_at;

template <int kCount>
using Fragment = float[kCount];

template <int kWords>
__device__ __forceinline__ Vector<kWords> load_words(const void* from) {
  return Vector<kWords>::load(static_cast<const uint8_t*>(from));
}

template <DType kType, int kCount>
__device__ __forceinline__ void widen(const Vector<kCount / 2>& pairs, Fragment<kCount>& values) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = ptx::widen_half<kType>(pairs.word[i / 2], i % 2);
}

template <int kCount>
__device__ __forceinline__ Vector<kCount / 2> to_bf16(const Fragment<kCount>& values) {
  Vector<kCount / 2> pairs;
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i)
    pairs.word[i] = ptx::round_to_pair<BILLFISH_BF16>(values[2 * i], values[2 * i + 1]);
  return pairs;
}

template <int kCount>
__device__ __forceinline__ void round_to_bf16(Fragment<kCount>& values) {
  widen<BILLFISH_BF16>(to_bf16(values), values);
}

// Values whose type is known only at run time. F32 takes both vectors, and the 16-bit types the first.
template <int kCount>
struct Loaded {
  __device__ __forceinline__ void load(const void* row, int column, DType dtype) {
    const bool is_wide = dtype == BILLFISH_F32;
    const uint8_t* from = row_at(row, column, is_wide ? 4 : 2);
    halves[0] = load_words<kCount / 2>(from);
    if (is_wide) halves[1] = load_words<kCount / 2>(from + 2 * kCount);
  }

  __device__ __forceinline__ void widen_to(Fragment<kCount>& values, DType dtype) const {
    if (dtype == BILLFISH_BF16) return widen<BILLFISH_BF16>(halves[0], values);
    if (dtype == BILLFISH_F16) return widen<BILLFISH_F16>(halves[0], values);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values[i] = float_from_bits(halves[2 * i / kCount].word[i % (kCount / 2)]);
  }

  Vector<kCount / 2> halves[2] = {};
};

// Over each aligned group of kLanes lanes.
template <int kLanes>
__device__ __forceinline__ float max_of_lanes(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2)
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

__device__ __forceinline__ float sum_of_warp(float value) {
  return warp_reduce(value, [](float a, float b) { return a + b; });
}

template <int kCount>
__device__ __forceinline__ float sum_of_squares(const Fragment<kCount>& values) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) sum = fmaf(values[i], values[i], sum);
  return sum;
}

template <int kCount>
__device__ __forceinline__ void apply_norm(Fragment<kCount>& values, float inverse_rms,
                                           const Loaded<kCount>& norm, DType dtype) {
  Fragment<kCount> weights;
  norm.widen_to(weights, dtype);
#pragma unroll
  for (int i = 0; i < kCount; ++i) values[i] = values[i] * inverse_rms * weights[i];
}

// RoPE for the fragment at `column` of a head of `size` values. It leaves other than the last 64 alone.
template <int kCount>
class Rotation {
 public:
  __device__ __forceinline__ Rotation(const float* rotations, int64_t token, int column, int size)
      : applies_(column >= size - kRotary) {
    if (!applies_) return;
    const float* cosines = rotations + token * kRotary + (column - (size - kRotary)) / 2;
    cosines_ = load_words<kCount / 2>(cosines);
    sines_ = load_words<kCount / 2>(cosines + kv_cache::kRotaryPairs);
  }

  __device__ __forceinline__ void apply(Fragment<kCount>& values) const {
    if (!applies_) return;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      kv_cache::rotate_pair(values[2 * i], values[2 * i + 1], float_from_bits(cosines_.word[i]),
                            float_from_bits(sines_.word[i]));
    }
  }

 private:
  bool applies_;
  Vector<kCount / 2> cosines_{};
  Vector<kCount / 2> sines_{};
};

// Rounds two bf16 values, times `inverse_scale`, to e4m3 in bytes 1 and 3. No finite product may exceed 448,
// and the others become NaN. SM80 has no such conversion, and this takes a third of float_to_e4m3's
// instructions.
//
// e4m3 times 2^-8 is fp16 without its last 7 bits, subnormals included, so integers can do the rounding. fp16
// holds each value that matters exactly, except the one just above half of e4m3's least, which the nudge
// keeps above.
__device__ __forceinline__ uint32_t bf16_pair_to_e4m3(uint32_t pair, float inverse_scale) {
  constexpr float kNudged = 0x1.00001p-8F;
  constexpr float kNan = 480 * 0x1p-8F;
  const auto magnitude = [&](int half) {
    return fminf(fabsf(ptx::widen_half<BILLFISH_BF16>(pair, half)) * (inverse_scale * kNudged), kNan);
  };
  const uint32_t halves = ptx::round_to_pair<BILLFISH_F16>(magnitude(0), magnitude(1));
  const uint32_t rounded = halves + 0x003F003FU + (halves >> 7 & 0x00010001U);
  return rounded << 1 | (pair & 0x80008000U);
}

// A fragment of a group of kGroup values that share a scale. All lanes construct one.
template <int kCount, int kGroup>
struct Quantized {
  __device__ __forceinline__ explicit Quantized(const Vector<kCount / 2>& pairs) {
    Fragment<kCount> values;
    widen<BILLFISH_BF16>(pairs, values);
    float greatest = 0;
#pragma unroll
    for (const float value : values) greatest = fmaxf(greatest, fabsf(value));
    scale_byte = kv_cache::scale_byte(max_of_lanes<kGroup / kCount>(greatest));
    const float factor = kv_cache::inverse_scale(scale_byte);
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) {
      codes.word[i] = ptx::permute_bytes(bf16_pair_to_e4m3(pairs.word[2 * i], factor),
                                         bf16_pair_to_e4m3(pairs.word[2 * i + 1], factor), 0x7531);
    }
  }

  Vector<kCount / 4> codes;
  uint8_t scale_byte;
};

// An entry is spread over consecutive threads: four warps for a key, and one for an index key.
inline constexpr int kEntryValues = 4;  // of each thread

template <typename Layout>
inline constexpr int kEntryThreads = Layout::kSize / kEntryValues;

// A thread's part of an entry, from normed values to the bytes in a page. All lanes construct one.
template <typename Layout>
class EntryPart {
 public:
  __device__ __forceinline__ EntryPart(Fragment<kEntryValues>& values, const Rotation<kEntryValues>& rotation)
      : pairs_(rotated(values, rotation)), quantized_(pairs_) {}

  __device__ __forceinline__ void store(const kv_cache::Destination& to, int column) const {
    if (!to) return;
    const bool is_quantized = !kIsKey || column < Keys::kQuantized;
    if (is_quantized) {
      quantized_.codes.store(to.values + column);
    } else {
      pairs_.store(to.values + Keys::kQuantized + 2 * (column - Keys::kQuantized));
    }
    if (column % kGroup != 0) return;
    if constexpr (kIsKey) {
      to.scales[column / kGroup] = is_quantized ? quantized_.scale_byte : 0;
    } else {
      *reinterpret_cast<float*>(to.scales) = kv_cache::scale_of(quantized_.scale_byte);
    }
  }

 private:
  static constexpr bool kIsKey = std::is_same_v<Layout, Keys>;
  static constexpr int kGroup = kIsKey ? Keys::kGroup : IndexKeys::kSize;

  static __device__ __forceinline__ Vector<2> rotated(Fragment<kEntryValues>& values,
                                                      const Rotation<kEntryValues>& rotation) {
    round_to_bf16(values);
    rotation.apply(values);
    return to_bf16(values);
  }

  Vector<2> pairs_;
  Quantized<kEntryValues, kGroup> quantized_;
};

}  // namespace billfish::cuda::fragments
