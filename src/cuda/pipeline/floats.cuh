// Eight neighbouring BF16, F16 or F32 values in memory, as floats. The address is aligned to 16 bytes.
#pragma once

#include "cuda/pipeline/global.cuh"
#include "cuda/ptx/math.cuh"

namespace billfish::cuda {

__device__ __forceinline__ void load_eight(const void* array, DType dtype, int64_t index,
                                           float (&values)[8]) {
  const uint8_t* from = static_cast<const uint8_t*>(array) + index * (dtype == BILLFISH_F32 ? 4 : 2);
  const Vector<4> first = Vector<4>::load(from);
  if (dtype == BILLFISH_F32) {
    const Vector<4> second = Vector<4>::load(from + sizeof first);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = float_from_bits((i < 4 ? first : second).word[i % 4]);
  } else if (dtype == BILLFISH_BF16) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = ptx::widen_half<BILLFISH_BF16>(first.word[i / 2], i % 2);
  } else {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = ptx::widen_half<BILLFISH_F16>(first.word[i / 2], i % 2);
  }
}

__device__ __forceinline__ void store_eight(void* array, DType dtype, int64_t index,
                                            const float (&values)[8]) {
  uint8_t* to = static_cast<uint8_t*>(array) + index * (dtype == BILLFISH_F32 ? 4 : 2);
  Vector<4> words{};
  if (dtype == BILLFISH_F32) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words.word[i] = float_bits(values[4 + i]);
    words.store(to + sizeof words);
#pragma unroll
    for (int i = 0; i < 4; ++i) words.word[i] = float_bits(values[i]);
  } else if (dtype == BILLFISH_BF16) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      words.word[i] = ptx::round_to_pair<BILLFISH_BF16>(values[2 * i], values[2 * i + 1]);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      words.word[i] = ptx::round_to_pair<BILLFISH_F16>(values[2 * i], values[2 * i + 1]);
  }
  words.store(to);
}

}  // namespace billfish::cuda
