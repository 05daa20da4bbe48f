// The A8 kernels on e4m3 mma.sync: `Dequant`s for sm80's main loop. The tensor core accumulates with fewer
// bits than fp32, so each k-block is promoted.
#include "ops/gemm/sm80/gemm.cuh"

namespace billfish::cuda::sm89 {

// For weights that the main loop does not scale. `Fragments` loads them.
template <typename Packed, typename Fragments>
class UnscaledDequant : public sm80::A8Dequant<Packed>, public Fragments {
 public:
  static constexpr const auto& kTiles = sm80::kE4m3Tiles;

  using Fragments::Fragments;

  template <bool kPromoteEach>
  __device__ __forceinline__ void multiply(float (&acc)[4], int atom,
                                           const sm80::TokenFragments& tokens) const {
    constexpr int kBlockMmas = kPromoteEach ? 1 : sm80::kKBlockMmas;
#pragma unroll
    for (int first = 0; first < sm80::kKBlockMmas; first += kBlockMmas) {
      float partial[4] = {};
#pragma unroll
      for (int mma = first; mma < first + kBlockMmas; ++mma)
        ptx::mma_e4m3(partial, this->fragment(atom, mma), tokens.word(mma, 0), tokens.word(mma, 1));
#pragma unroll
      for (int i = 0; i < 4; ++i) acc[i] = fmaf(partial[i], tokens.scale(i), acc[i]);
    }
  }
};

// MXFP4, with its scales fused into e4m3.
class Mxfp4Dequant : public UnscaledDequant<PackedMxfp4E4m3, sm80::Mxfp4Fragments<FusedDequant>> {
  using UnscaledDequant::UnscaledDequant;
};

// FP8 by rows, whose scales wait for the epilogue.
class RowDequant : public UnscaledDequant<PackedE4m3Rows, sm80::E4m3Fragments> {
  using UnscaledDequant::UnscaledDequant;
};

// Block FP8 with any scales, which are applied in fp32.
class BlockDequant : public sm80::A8Dequant<PackedE4m3> {
 public:
  static constexpr const auto& kTiles = sm80::kE4m3Tiles;

  __device__ __forceinline__ BlockDequant(uint32_t packed, int first_atom, int lane)
      : weights_(packed, first_atom, lane) {}

  __device__ __forceinline__ void load(uint32_t offset) {
    weights_.load(offset);
#pragma unroll
    for (int half = 0; half < 2; ++half) weights_.load_scales(scales_[half], offset, half);
  }

  // The two scales are applied in turn, since their product could leave the range of a float.
  template <bool kPromoteEach>
  __device__ __forceinline__ void multiply(float (&acc)[4], int atom,
                                           const sm80::TokenFragments& tokens) const {
    constexpr int kBlockMmas = kPromoteEach ? 1 : sm80::kKBlockMmas;
#pragma unroll
    for (int first = 0; first < sm80::kKBlockMmas; first += kBlockMmas) {
      float partial[4] = {};
#pragma unroll
      for (int mma = first; mma < first + kBlockMmas; ++mma)
        ptx::mma_e4m3(partial, weights_.fragment(atom, mma), tokens.word(mma, 0), tokens.word(mma, 1));
#pragma unroll
      for (int i = 0; i < 4; ++i)
        acc[i] = fmaf(partial[i] * tokens.scale(i), float_from_bits(scales_[i / 2][first]), acc[i]);
    }
  }

 private:
  sm80::E4m3Fragments weights_;
  uint32_t scales_[2][sm80::kKBlockMmas] = {};
};

// MXFP8. Each MMA has its own scale for each row, and the tokens' scales are applied once for all four.
class Mxfp8Dequant : public sm80::A8Dequant<PackedMxfp8E4m3> {
 public:
  static constexpr const auto& kTiles = sm80::kE4m3Tiles;
  static constexpr bool kAlwaysPromotesEach = true;

  __device__ __forceinline__ Mxfp8Dequant(uint32_t packed, int first_atom, int lane)
      : weights_(packed, first_atom, lane),
        scales_address_(ptx::opaque(packed + offsetof(Packed, scales) +
                                    (lane / 4 * 2 * kRowBlockAtoms + first_atom) * 4)) {}

  __device__ __forceinline__ void load(uint32_t offset) {
    weights_.load(offset);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t words[2];
      ptx::load_shared(words, scales_address_ + offset + half * sizeof(Packed::scales[0][0]));
#pragma unroll
      for (int i = 0; i < 2 * sm80::kKBlockMmas; ++i) {
        const uint32_t exponent = words[i % 2] >> i / 2 * 8 & 0xFF;
        scales_[i % 2][half][i / 2] = float_from_bits(exponent << 23) * 0x1p-120F;
      }
    }
  }

  template <bool kPromoteEach>
  __device__ __forceinline__ void multiply(float (&acc)[4], int atom,
                                           const sm80::TokenFragments& tokens) const {
    float sums[4] = {};
#pragma unroll
    for (int mma = 0; mma < sm80::kKBlockMmas; ++mma) {
      float partial[4] = {};
      ptx::mma_e4m3(partial, weights_.fragment(atom, mma), tokens.word(mma, 0), tokens.word(mma, 1));
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = fmaf(partial[i], scales_[atom][i / 2][mma], sums[i]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) acc[i] = fmaf(sums[i], tokens.scale(i), acc[i]);
  }

 private:
  sm80::E4m3Fragments weights_;
  uint32_t scales_address_;
  float scales_[2][2][sm80::kKBlockMmas] = {};  // [atom][half][MMA]
};

}  // namespace billfish::cuda::sm89

namespace billfish::cuda::sm80 {

template void launch_a8_gemm<sm89::Mxfp4Dequant>(const Stream&, size_t, const GemmArguments&);
template void launch_a8_gemm<sm89::BlockDequant>(const Stream&, size_t, const GemmArguments&);
template void launch_a8_gemm<sm89::RowDequant>(const Stream&, size_t, const GemmArguments&);
template void launch_a8_gemm<sm89::Mxfp8Dequant>(const Stream&, size_t, const GemmArguments&);

}  // namespace billfish::cuda::sm80
