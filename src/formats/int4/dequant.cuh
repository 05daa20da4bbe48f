// INT4 to MMA fragments of 16 bits.
#pragma once

#include "formats/dequant.cuh"

namespace billfish::cuda {

// Gives each code less 8, over kLastFactor. A code times its scale needs more than 16 bits, so the scale is
// left to the accumulators.
template <DType kDType, int kAtoms>
class Int4Codes {
 public:
  static constexpr DType kType = kDType;
  static constexpr bool kScalesAccumulators = true;
  static constexpr float kLastFactor = kType == BILLFISH_BF16 ? PackedInt4::kRebias : 0x1p9F;

  __device__ __forceinline__ explicit Int4Codes(uint32_t address) : address_(address) {}

  __device__ __forceinline__ void load_block(int block) { block_ = block; }

  // Nine instructions for a word. Either nibble of a half's low byte is a subnormal, or in bf16 at most in
  // the first binade, and so proportional to its code. One FMA scales that up and takes off the 8, exactly.
  __device__ __forceinline__ void dequantize(int atom, Fragment (&fragments)[2]) const {
    constexpr bool kIsBf16 = kType == BILLFISH_BF16;
    constexpr uint32_t kForLowNibbles = kIsBf16 ? 0x7F007F00U : 0x78007800U;   // 2^127, or 2^15
    constexpr uint32_t kForHighNibbles = kIsBf16 ? 0x7D007D00U : 0x68006800U;  // 2^123, or 2^11
    constexpr uint32_t kMinusZeroCode = kIsBf16 ? 0xBE00BE00U : 0xA400A400U;   // -8 / kLastFactor
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t bytes = codes_[atom][2 * block_ + i / 4] >> i % 4 / 2 * 8;
      fragments[i / 4][i % 4] =
          i % 2 == 0 ? ptx::multiply_add_pairs<kType>(bytes & 0x000F000FU, kForLowNibbles, kMinusZeroCode)
                     : ptx::multiply_add_pairs<kType>(bytes & 0x00F000F0U, kForHighNibbles, kMinusZeroCode);
    }
  }

 protected:
  __device__ __forceinline__ void load_codes(uint32_t offset) {
#pragma unroll
    for (int atom = 0; atom < kAtoms; ++atom)
      ptx::load_shared(codes_[atom], address_ + offset + atom * sizeof(PackedInt4::codes[0]));
  }

 private:
  uint32_t address_;
  uint32_t codes_[kAtoms][4] = {};
  int block_ = 0;
};

template <DType kDType, int kAtoms>
class Int4Dequant : public Int4Codes<kDType, kAtoms> {
 public:
  using Packed = PackedInt4;

  __device__ __forceinline__ Int4Dequant(uint32_t packed, int first_atom, int lane)
      : Int4Codes<kDType, kAtoms>(ptx::opaque(packed + (first_atom * 32 + lane) * sizeof(Words4))),
        scales_address_(
            ptx::opaque(packed + offsetof(Packed, scales) + (lane / 4 * kRowBlockAtoms + first_atom) * 8)) {}

  __device__ __forceinline__ Int4Dequant(LoneAtom copy, int atom, int lane)
      : Int4Codes<kDType, kAtoms>(copy.codes + lane * sizeof(Words4)),
        scales_address_(copy.scales + (lane / 4 * kRowBlockAtoms + atom) * 8) {}

  // With Trailer::scale_types.
  __device__ __forceinline__ void use_scale_types(uint32_t types) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const DType type = scale_type(types, half);
      is_f16_[half] = type == BILLFISH_F16;
      shifts_[half] = type == BILLFISH_F32 ? 0 : 16;
      masks_[half] = type == BILLFISH_F32 ? 0xFFFFFFFFU : 0xFFFF0000U;
    }
  }

  __device__ __forceinline__ void load(uint32_t offset) {
#pragma unroll
    for (int atom = 0; atom < kAtoms; atom += 2) {
      ptx::load_shared(scales_[atom / 2], scales_address_ + offset + atom * 8);
    }
    this->load_codes(offset);
  }

  __device__ __forceinline__ void load_factors(int block) {
#pragma unroll
    for (int row = 0; row < 2 * kAtoms; ++row) {
      const uint32_t word = scales_[row / 4][row % 4];
      const int half = row % 2;
      factors_[row] = float_from_bits(block == 0 ? word << shifts_[half] : word & masks_[half]);
      if (is_f16_[half]) factors_[row] = ptx::widen_half<BILLFISH_F16>(word, block);
    }
  }

  [[nodiscard]] __device__ __forceinline__ float factor(int atom, int half) const {
    return factors_[2 * atom + half];
  }

 private:
  uint32_t scales_address_;
  uint32_t scales_[(kAtoms + 1) / 2][kAtoms == 1 ? 2 : 4] = {};
  float factors_[2 * kAtoms] = {};
  // How each half's word of scales is read. A gate's and an up's may differ.
  bool is_f16_[2] = {};
  uint32_t shifts_[2] = {};
  uint32_t masks_[2] = {};
};

template <DType kDType, int kAtoms>
class WideInt4Dequant : public Int4Codes<kDType, kAtoms> {
 public:
  static_assert(kAtoms <= 2, "one load gives all its factors");
  using Packed = PackedWideInt4;

  __device__ __forceinline__ WideInt4Dequant(uint32_t packed, int first_atom, int lane)
      : Int4Codes<kDType, kAtoms>(ptx::opaque(packed + (first_atom * 32 + lane) * sizeof(Words4))),
        scales_address_(
            ptx::opaque(packed + offsetof(Packed, scales) + (lane / 4 * kRowBlockAtoms + first_atom) * 8)) {}

  __device__ __forceinline__ void load(uint32_t offset) {
    offset_ = offset;
    this->load_codes(offset);
  }

  __device__ __forceinline__ void load_factors(int block) {
    ptx::load_shared(factors_, scales_address_ + offset_ + block * sizeof(Packed::scales[0]));
  }

  [[nodiscard]] __device__ __forceinline__ float factor(int atom, int half) const {
    return float_from_bits(factors_[2 * atom + half]);
  }

 private:
  uint32_t scales_address_;
  uint32_t offset_ = 0;
  uint32_t factors_[2 * kAtoms] = {};
};

}  // namespace billfish::cuda
