// MXFP4 on integer tensor cores.
#include "ops/gemm/sm80/gemm.cuh"

namespace billfish::cuda::sm80 {

// Dequantises to two int8 fragments: twice the e2m1 values, shifted left by their scale offsets.
class Int8Atom : public FusedAtom {
 public:
  using FusedAtom::FusedAtom;

  __device__ __forceinline__ void dequantize(int /*atom*/, Fragment (&fragments)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t low = 0x03020100U << row_offset(half) % 32;
      const uint32_t high = 0x0C080604U << row_offset(half) % 32;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        // prmt gives 0 where a code's sign bit is set. So one lookup finds the positive weights, and one with
        // the signs flipped finds the negative ones.
        const uint32_t word = codes(i / 2, half) >> i % 2 * 16;
        const uint32_t positive = ptx::permute_bytes(low, high, word);
        const uint32_t negative = ptx::permute_bytes(low, high, word ^ 0x8888U);
        constexpr uint32_t kNoBorrow = 0x80808080U;
        fragments[i / 2][half + i % 2 * 2] = (kNoBorrow + positive - negative) ^ kNoBorrow;
      }
    }
  }
};

class Int8Dequant : public A8Dequant<PackedMxfp4Int8>, public Mxfp4Fragments<Int8Atom> {
 public:
  static constexpr const auto& kTiles = kInt8Tiles;

  using Mxfp4Fragments::Mxfp4Fragments;

  // The MMAs accumulate onto the bits of the float 1.5 * 2^23, where adding an integer below 2^22 adds its
  // value. An int-to-float conversion would be four times slower.
  template <bool kPromoteEach>
  __device__ __forceinline__ void multiply(float (&acc)[4], int atom, const TokenFragments& tokens) const {
    constexpr float kAnchor = 0x1.8p23F;
    uint32_t bits[4] = {float_bits(kAnchor), float_bits(kAnchor), float_bits(kAnchor), float_bits(kAnchor)};
#pragma unroll
    for (int mma = 0; mma < kKBlockMmas; ++mma)
      ptx::mma_int8(bits, fragment(atom, mma), tokens.word(mma, 0), tokens.word(mma, 1));
#pragma unroll
    for (int i = 0; i < 4; ++i) acc[i] = fmaf(float_from_bits(bits[i]) - kAnchor, tokens.scale(i), acc[i]);
  }
};

template void launch_a8_gemm<Int8Dequant>(const Stream&, size_t, const GemmArguments&);

}  // namespace billfish::cuda::sm80
