// MXFP8, and so FP8 by rows, to MMA fragments of 16 bits.
#pragma once

#include "formats/fp8_block/dequant.cuh"

namespace billfish::cuda {

template <DType kDType, int kAtoms>
class Mxfp8Dequant {
 public:
  using Packed = PackedMxfp8;
  static constexpr DType kType = kDType;
  static constexpr bool kScalesAccumulators = kType == BILLFISH_F16;  // e8m0's range exceeds fp16's
  static constexpr float kLastFactor = kType == BILLFISH_F16 ? 0x1p8F : 1;

  __device__ __forceinline__ Mxfp8Dequant(uint32_t packed, int first_atom, int lane)
      : codes_address_(ptx::opaque(packed + (first_atom * 64 + lane) * sizeof(Words4))),
        scales_address_(
            ptx::opaque(packed + offsetof(Packed, scales) + (lane / 4 * kRowBlockAtoms + first_atom) * 4)) {}

  __device__ __forceinline__ Mxfp8Dequant(LoneAtom copy, int atom, int lane)
      : codes_address_(copy.codes + lane * sizeof(Words4)),
        scales_address_(copy.scales + (lane / 4 * kRowBlockAtoms + atom) * 4) {}

  __device__ __forceinline__ void load(uint32_t offset) {
    offset_ = offset;
    ptx::load_shared(scales_, scales_address_ + offset);
  }

  __device__ __forceinline__ void load_block(int block) {
    block_ = block;
#pragma unroll
    for (int atom = 0; atom < kAtoms; ++atom) {
      ptx::load_shared(codes_[atom],
                       codes_address_ + offset_ + (atom * 2 + block) * sizeof(Packed::codes[0][0]));
    }
  }

  __device__ __forceinline__ void load_factors(int /*block*/) const {}

  __device__ __forceinline__ void dequantize(int atom, Fragment (&fragments)[2]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) fragments[i / 4][i % 4] = place_e4m3_pair<kType>(codes_[atom][i / 2], i % 2);
    if constexpr (!kScalesAccumulators) scale_fragments(fragments, unpack_scales(scales_[atom], block_));
  }

  [[nodiscard]] __device__ __forceinline__ float factor(int atom, int half) const {
    return ptx::widen_half<BILLFISH_BF16>(unpack_scales(scales_[atom], block_), half) * 0x1p-120F;
  }

 private:
  uint32_t codes_address_;
  uint32_t scales_address_;
  uint32_t offset_ = 0;
  uint32_t codes_[kAtoms][4] = {};
  uint32_t scales_[kAtoms] = {};
  int block_ = 0;
};

}  // namespace billfish::cuda
