// Plain bf16 is packed as MMA fragments, so its dequant only loads them.
#pragma once

#include "formats/dequant.cuh"

namespace billfish::cuda {

template <DType kDType, int kAtoms>
class Bf16Dequant {
 public:
  using Packed = PackedBf16;
  static constexpr DType kType = kDType;
  static constexpr bool kGivesBf16 = true;  // even where the activations are fp16
  static constexpr bool kScalesAccumulators = false;
  static constexpr float kLastFactor = 1;

  __device__ __forceinline__ Bf16Dequant(uint32_t packed, int first_atom, int lane)
      : address_(ptx::opaque(packed + first_atom * sizeof(Packed::fragments[0]) + lane * sizeof(Words4))) {}

  __device__ __forceinline__ void load(uint32_t offset) { offset_ = offset; }
  __device__ __forceinline__ void load_block(int block) { block_ = block; }

  __device__ __forceinline__ void dequantize(int atom, Fragment (&fragments)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      ptx::load_shared(fragments[i],
                       address_ + offset_ + (atom * 4 + block_ * 2 + i) * sizeof(Packed::fragments[0][0]));
    }
  }

 private:
  uint32_t address_;
  uint32_t offset_ = 0;
  int block_ = 0;
};

}  // namespace billfish::cuda
