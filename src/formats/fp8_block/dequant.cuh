// Block FP8 to MMA fragments of 16 bits.
#pragma once

#include "formats/dequant.cuh"

namespace billfish::cuda {

// The low or the high two bytes of a word: in bf16 as they are, and in fp16 times 2^-8. A NaN becomes 480.
template <DType kType>
__device__ __forceinline__ uint32_t widen_e4m3_pair(uint32_t word, int pair) {
  constexpr uint32_t kTwoTo120 = 0x7B807B80U;
  // Each is sign-extended to 16 bits, then moved to the bottom of the wider exponent.
  const uint32_t bytes = ptx::permute_bytes(word, 0, pair == 0 ? 0x9180 : 0xB3A2);
  return kType == BILLFISH_F16 ? (bytes << 7) & 0xBF80BF80U
                               : ptx::scale_pair<BILLFISH_BF16, 0>((bytes << 4) & 0x87F087F0U, kTwoTo120);
}

template <DType kDType, int kAtoms>
class Fp8Dequant {
 public:
  using Packed = PackedFp8;
  static constexpr DType kType = kDType;
  static constexpr bool kScalesAccumulators = true;  // a scale may be any float
  // Left to the epilogue, since it would overflow the largest scales.
  static constexpr float kLastFactor = kType == BILLFISH_F16 ? 0x1p8F : 1;

  __device__ __forceinline__ Fp8Dequant(uint32_t packed, int first_atom, int lane)
      : codes_address_(ptx::opaque(packed + (first_atom * 64 + lane) * sizeof(Words4))),
        scales_address_(packed + offsetof(Packed, scales) + first_atom / 2 * sizeof(Packed::scales[0])) {}

  __device__ __forceinline__ Fp8Dequant(LoneAtom copy, int atom, int lane)
      : codes_address_(copy.codes + lane * sizeof(Words4)),
        scales_address_(copy.scales + atom / 2 * sizeof(Packed::scales[0])) {}

  __device__ __forceinline__ void load(uint32_t offset) { offset_ = offset; }

  __device__ __forceinline__ void load_block(int block) {
#pragma unroll
    for (int atom = 0; atom < kAtoms; ++atom) {
      ptx::load_shared(codes_[atom],
                       codes_address_ + offset_ + (atom * 2 + block) * sizeof(Packed::codes[0][0]));
      if (atom % 2 != 0) continue;
      ptx::load_shared(scales_[atom / 2],
                       scales_address_ + offset_ + (atom + block) * sizeof(Packed::scales[0][0]));
    }
  }

  __device__ __forceinline__ void dequantize(int atom, Fragment (&fragments)[2]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) fragments[i / 4][i % 4] = widen_e4m3_pair<kType>(codes_[atom][i / 2], i % 2);
  }

  [[nodiscard]] __device__ __forceinline__ float factor(int atom, int half) const {
    return float_from_bits(scales_[atom / 2][half]);
  }

 private:
  uint32_t codes_address_;
  uint32_t scales_address_;
  uint32_t offset_ = 0;
  uint32_t codes_[kAtoms][4] = {};
  uint32_t scales_[(kAtoms + 1) / 2][2] = {};
};

}  // namespace billfish::cuda
