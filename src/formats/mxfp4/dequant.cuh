// MXFP4 to MMA fragments of 16 bits, or of e4m3.
#pragma once

#include "formats/dequant.cuh"

namespace billfish::cuda {

template <DType kDType, int kAtoms>
class Mxfp4Dequant {
 public:
  using Packed = PackedMxfp4;
  static constexpr DType kType = kDType;
  static constexpr bool kScalesAccumulators = kType == BILLFISH_F16;  // e8m0's range exceeds fp16's
  static constexpr float kLastFactor = 1;

  // `packed` is the first block's address in shared memory, to which `load` adds its offset.
  __device__ __forceinline__ Mxfp4Dequant(uint32_t packed, int first_atom, int lane)
      : codes_address_(ptx::opaque(packed + (first_atom * 32 + lane) * sizeof(Words4))),
        scales_address_(
            ptx::opaque(packed + offsetof(Packed, scales) + (lane / 4 * kRowBlockAtoms + first_atom) * 4)) {}

  __device__ __forceinline__ Mxfp4Dequant(LoneAtom copy, int atom, int lane)
      : codes_address_(copy.codes + lane * sizeof(Words4)),
        scales_address_(copy.scales + (lane / 4 * kRowBlockAtoms + atom) * 4) {}

  __device__ __forceinline__ void load(uint32_t offset) {
    ptx::load_shared(scales_, scales_address_ + offset);
#pragma unroll
    for (int atom = 0; atom < kAtoms; ++atom) {
      ptx::load_shared(codes_[atom], codes_address_ + offset + atom * sizeof(Packed::codes[0]));
    }
  }

  __device__ __forceinline__ void load_block(int block) { block_ = block; }
  __device__ __forceinline__ void load_factors(int /*block*/) const {}

  __device__ __forceinline__ void dequantize(int atom, Fragment (&fragments)[2]) const {
    const uint32_t multipliers = unpack_scales(scales_[atom], block_);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Fragment& pairs = fragments[i];
      unpack_e2m1(codes_[atom][2 * block_ + i], pairs);
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        if constexpr (kScalesAccumulators) {
          pairs[r] = e2m1_pair_as_f16(pairs[r]);
        } else {
          pairs[r] = r % 2 == 0 ? ptx::scale_pair<BILLFISH_BF16, 0>(pairs[r], multipliers)
                                : ptx::scale_pair<BILLFISH_BF16, 1>(pairs[r], multipliers);
        }
      }
    }
  }

  [[nodiscard]] __device__ __forceinline__ float factor(int atom, int half) const {
    return ptx::widen_half<BILLFISH_BF16>(unpack_scales(scales_[atom], block_), half) * 0x1p-112F;
  }

 private:
  uint32_t codes_address_;
  uint32_t scales_address_;
  uint32_t codes_[kAtoms][4] = {};
  uint32_t scales_[kAtoms] = {};
  int block_ = 0;
};

// A lane's codes in one atom of a block with fused scales, and the scale offsets of its two rows.
class FusedAtom {
 public:
  __device__ __forceinline__ FusedAtom(uint32_t packed, int atom, int lane)
      : codes_address_(ptx::opaque(packed + (atom * 32 + lane) * sizeof(Words4))),
        offsets_address_(
            ptx::opaque(packed + offsetof(PackedMxfp4E4m3, offsets) + (atom * 16 + lane / 2) * 2)) {}

  // `atom` counts from the constructor's.
  __device__ __forceinline__ void load(uint32_t offset, int atom = 0) {
    offsets_ = ptx::load_shared_half(offsets_address_ + offset + atom * sizeof(PackedMxfp4E4m3::offsets[0]));
    ptx::load_shared(codes_, codes_address_ + offset + atom * sizeof(PackedMxfp4E4m3::codes[0]));
  }

 protected:
  [[nodiscard]] __device__ __forceinline__ uint32_t codes(int fragment, int half) const {
    return codes_[2 * fragment + half];
  }
  [[nodiscard]] __device__ __forceinline__ uint32_t row_offset(int half) const {
    return half == 0 ? offsets_ & 0xFF : offsets_ >> 8;
  }

 private:
  uint32_t codes_address_;
  uint32_t offsets_address_;
  uint32_t codes_[4] = {};
  uint32_t offsets_ = 0;
};

// A scale as a table of e2m1's eight magnitudes in e4m3, times 2^(offset - 5). The offset is at most 11.
struct E4m3Magnitudes {
  __device__ __forceinline__ explicit E4m3Magnitudes(uint32_t offset)
      : low(offset * 0x08080800U + 0x14100800U), high(offset * 0x08080808U + 0x24201C18U) {}

  uint32_t low;   // 0, 0.5, 1 and 1.5
  uint32_t high;  // 2, 3, 4 and 6
};

// Gives two e4m3 fragments with the scales fused in, by table lookups with prmt.
class FusedDequant : public FusedAtom {
 public:
  using FusedAtom::FusedAtom;

  __device__ __forceinline__ void dequantize(int /*atom*/, Fragment (&fragments)[2]) const {
    constexpr uint32_t kSigns = 0x80808080U;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto [low, high] = E4m3Magnitudes(row_offset(half));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t word = codes(i, half);
        const uint32_t magnitudes = word & ~0x88888888U;
        fragments[i][half] = ptx::permute_bytes(low, high, magnitudes) | (word & kSigns);
        fragments[i][half + 2] = ptx::permute_bytes(low, high, magnitudes >> 16) | (word * 16 & kSigns);
      }
    }
  }
};

}  // namespace billfish::cuda
