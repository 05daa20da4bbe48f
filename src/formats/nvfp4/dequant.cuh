// NVFP4 to MMA fragments of 16 bits.
#pragma once

#include "formats/dequant.cuh"

namespace billfish::cuda {

// Gives each weight divided by Packed::kRebias, and without its global scale.
template <DType kDType, int kAtoms>
class Nvfp4Dequant {
 public:
  using Packed = PackedNvfp4;
  static constexpr DType kType = kDType;
  static constexpr bool kScalesAccumulators = false;
  static constexpr float kLastFactor = Packed::kRebias;

  __device__ __forceinline__ Nvfp4Dequant(uint32_t packed, int first_atom, int lane)
      : codes_address_(ptx::opaque(packed + (first_atom * 32 + lane) * sizeof(Words4))),
        scales_address_(
            ptx::opaque(packed + offsetof(Packed, scales) + (lane / 4 * kRowBlockAtoms + first_atom) * 8)) {}

  __device__ __forceinline__ Nvfp4Dequant(LoneAtom copy, int atom, int lane)
      : codes_address_(copy.codes + lane * sizeof(Words4)),
        scales_address_(copy.scales + (lane / 4 * kRowBlockAtoms + atom) * 8) {}

  __device__ __forceinline__ void load(uint32_t offset) {
    offset_ = offset;
    load_scales();
#pragma unroll
    for (int atom = 0; atom < kAtoms; ++atom) {
      ptx::load_shared(codes_[atom], codes_address_ + offset + atom * sizeof(Packed::codes[0]));
    }
  }

  __device__ __forceinline__ void load_block(int block) {
    block_ = block;
    // Holding four atoms' scales for the second block would spill registers.
    if (kAtoms == 4 && block == 1) load_scales();
  }

  __device__ __forceinline__ void dequantize(int atom, Fragment (&fragments)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t factors = multipliers(scales_[atom / 2][atom % 2 * 2 + block_], i);
      Fragment& pairs = fragments[i];
      unpack_e2m1(codes_[atom][2 * block_ + i], pairs);
#pragma unroll
      for (int r = 0; r < 4; ++r)
        pairs[r] = r % 2 == 0 ? scale<0>(pairs[r], factors) : scale<1>(pairs[r], factors);
    }
  }

 private:
  __device__ __forceinline__ void load_scales() {
#pragma unroll
    for (int atom = 0; atom < kAtoms; atom += 2) {
      ptx::load_shared(scales_[atom / 2], scales_address_ + offset_ + atom * 8);
    }
  }

  // Two rows' scales, times 2^7 in fp16 or 2^119 in bf16.
  static __device__ __forceinline__ uint32_t multipliers(uint32_t word, int fragment) {
    if constexpr (kType == BILLFISH_F16) {
      return align_e5m3(word, fragment, 7) & 0x7F807F80U;
    } else {
      // Byte 0 becomes 2^97, and the next in use 2^110. So subtracting 2^97 changes only the former.
      constexpr uint32_t kTwoTo97 = 0x70007000U;
      return ptx::add_bf16_pairs(ptx::mask_and_set(align_e5m3(word, fragment, 4), 0x0FF00FF0U, kTwoTo97),
                                 kTwoTo97 | 0x80008000U);
    }
  }

  template <int kHalf>
  static __device__ __forceinline__ uint32_t scale(uint32_t pair, uint32_t factors) {
    return ptx::scale_pair<kType, kHalf>(kType == BILLFISH_F16 ? e2m1_pair_as_f16(pair) : pair, factors);
  }

  uint32_t codes_address_;
  uint32_t scales_address_;
  uint32_t offset_ = 0;
  uint32_t codes_[kAtoms][4] = {};
  uint32_t scales_[(kAtoms + 1) / 2][kAtoms == 1 ? 2 : 4] = {};
  int block_ = 0;
};

}  // namespace billfish::cuda
