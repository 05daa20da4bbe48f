// Block FP8 to MMA fragments of 16 bits.
#pragma once

#include "formats/dequant.cuh"

namespace billfish::cuda {

inline constexpr uint32_t kE4m3Rebias = 0x7B807B80U;  // a bf16 pair of 2^120

// The low or the high two bytes of a word: in bf16 times 2^-120, or in fp16 times 2^-8. A NaN becomes 480.
template <DType kType>
__device__ __forceinline__ uint32_t place_e4m3_pair(uint32_t word, int pair) {
  // Each is sign-extended to 16 bits, then moved to the bottom of the wider exponent.
  const uint32_t bytes = ptx::permute_bytes(word, 0, pair == 0 ? 0x9180 : 0xB3A2);
  return kType == BILLFISH_F16 ? (bytes << 7) & 0xBF80BF80U : (bytes << 4) & 0x87F087F0U;
}

template <DType kDType, int kAtoms>
class Fp8Dequant {
 public:
  static_assert(kAtoms <= 2, "a pair of atoms shares its scales");
  using Packed = PackedFp8;
  static constexpr DType kType = kDType;
  static constexpr bool kScalesAccumulators = true;                  // a scale may be any float
  static constexpr int kScaleRows = kType == BILLFISH_BF16 ? 2 : 0;  // see ops/gemm/sm80/running_scales.cuh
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
    }
  }

  // For factor().
  __device__ __forceinline__ void load_factors(int block) {
    ptx::load_shared(scales_, scales_address_ + offset_ + block * sizeof(Packed::scales[0][0]));
  }

  __device__ __forceinline__ void dequantize(int atom, Fragment (&fragments)[2],
                                             uint32_t multipliers = kE4m3Rebias) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) fragments[i / 4][i % 4] = place_e4m3_pair<kType>(codes_[atom][i / 2], i % 2);
    if constexpr (kType == BILLFISH_BF16) scale_fragments(fragments, multipliers);
  }

  // Of both halves of 32 k.
  __device__ __forceinline__ void load_scales(float (&first)[2], float (&second)[2]) const {
    uint32_t bits[4];
    ptx::load_shared(bits, scales_address_ + offset_);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      first[half] = float_from_bits(bits[half]);
      second[half] = float_from_bits(bits[2 + half]);
    }
  }

  [[nodiscard]] __device__ __forceinline__ float factor(int /*atom*/, int half) const {
    return float_from_bits(scales_[half]);
  }

 private:
  uint32_t codes_address_;
  uint32_t scales_address_;
  uint32_t offset_ = 0;
  uint32_t codes_[kAtoms][4] = {};
  uint32_t scales_[2] = {};
};

}  // namespace billfish::cuda
