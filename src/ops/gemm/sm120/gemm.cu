// The A8 kernels on block-scaled mma.sync: `Dequant`s for sm80's main loop. Each k-block is promoted to fp32,
// since PTX does not say how many bits the tensor core keeps.
#include "ops/gemm/sm80/gemm.cuh"

namespace billfish::cuda::sm120 {

// MXFP4 with any scales. A word of eight weights takes three instructions.
class Mxfp4Dequant : public sm80::A8Dequant<PackedMxfp4Scaled> {
 public:
  static constexpr bool kHardwareScales = true;

  __device__ __forceinline__ Mxfp4Dequant(uint32_t packed, int first_atom, int lane)
      : codes_address_(ptx::opaque(packed + (first_atom * 32 + lane) * sizeof(Words4))),
        scales_address_(ptx::opaque(packed + offsetof(Packed, scales) +
                                    ((first_atom * 8 + lane / 4) * 2 + lane % 2) * 2)) {}

  __device__ __forceinline__ void load(uint32_t offset) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int atom = i % 2;
      const uint32_t packed = offset + i / 2 * sizeof(Packed);
      scales_[atom][i / 2] =
          ptx::load_shared_half(scales_address_ + packed + atom * sizeof(Packed::scales[0]));
      uint32_t words[4];
      ptx::load_shared(words, codes_address_ + packed + atom * sizeof(Packed::codes[0]));
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        Fragment& fragment = fragments_[atom][i / 2 * 2 + word / 2];
        fragment[word % 2] = words[word] & kScaledCodeMask;
        fragment[word % 2 + 2] = rotate_right(words[word], 4) & kScaledCodeMask;
      }
    }
  }

  template <bool kPromoteEach>
  __device__ __forceinline__ void multiply(float (&acc)[4], int atom,
                                           const sm80::TokenFragments& tokens) const {
    float partial[4] = {};
    for_each_while<sm80::kKBlockMmas>([&](auto mma) {
      ptx::mma_scaled<true, decltype(mma)::value % 2>(partial, fragments_[atom][mma], tokens.word(mma, 0),
                                                      tokens.word(mma, 1), scales_[atom][mma / 2],
                                                      tokens.scales[0]);
      return true;
    });
#pragma unroll
    for (int i = 0; i < 4; ++i) acc[i] += partial[i];
  }

 private:
  uint32_t codes_address_;
  uint32_t scales_address_;
  Fragment fragments_[2][sm80::kKBlockMmas] = {};
  uint32_t scales_[2][2] = {};  // [atom][packed block]
};

// Block FP8 whose scales are powers of two, so that their exponents are their e8m0 bytes.
class BlockDequant : public sm80::A8Dequant<PackedE4m3> {
 public:
  static constexpr bool kHardwareScales = true;

  __device__ __forceinline__ BlockDequant(uint32_t packed, int first_atom, int lane)
      : weights_(packed, first_atom, lane) {}

  __device__ __forceinline__ void load(uint32_t offset) {
    weights_.load(offset);
    weights_.load_scales(scales_, offset, lane_index() % 2);
#pragma unroll
    for (uint32_t& scale : scales_) scale >>= 23;
  }

  template <bool kPromoteEach>
  __device__ __forceinline__ void multiply(float (&acc)[4], int atom,
                                           const sm80::TokenFragments& tokens) const {
    float partial[4] = {};
#pragma unroll
    for (int mma = 0; mma < sm80::kKBlockMmas; ++mma) {
      ptx::mma_scaled<false, 0>(partial, weights_.fragment(atom, mma), tokens.word(mma, 0),
                                tokens.word(mma, 1), scales_[mma], tokens.scales[0]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) acc[i] += partial[i];
  }

 private:
  sm80::E4m3Fragments weights_;
  uint32_t scales_[sm80::kKBlockMmas] = {};
};

// MXFP8, whose operands and scales are the instruction's own, and FP8 by rows in the same layout.
class Mxfp8Dequant : public sm80::A8Dequant<PackedMxfp8Scaled> {
 public:
  static constexpr bool kHardwareScales = true;

  __device__ __forceinline__ Mxfp8Dequant(uint32_t packed, int first_atom, int lane)
      : weights_(packed, first_atom, lane),
        scales_address_(ptx::opaque(packed + offsetof(Packed, scales) +
                                    ((lane / 4 * 2 + lane % 2) * kRowBlockAtoms + first_atom) * 4)) {}

  __device__ __forceinline__ void load(uint32_t offset) {
    weights_.load(offset);
    ptx::load_shared(scales_, scales_address_ + offset);
  }

  template <bool kPromoteEach>
  __device__ __forceinline__ void multiply(float (&acc)[4], int atom,
                                           const sm80::TokenFragments& tokens) const {
    float partial[4] = {};
    for_each_while<sm80::kKBlockMmas>([&](auto mma) {
      ptx::mma_scaled<false, decltype(mma)::value>(partial, weights_.fragment(atom, mma), tokens.word(mma, 0),
                                                   tokens.word(mma, 1), scales_[atom], tokens.scales[0]);
      return true;
    });
#pragma unroll
    for (int i = 0; i < 4; ++i) acc[i] += partial[i];
  }

 private:
  sm80::E4m3Fragments weights_;
  uint32_t scales_address_;
  uint32_t scales_[2] = {};  // [atom]: a byte for each MMA
};

}  // namespace billfish::cuda::sm120

namespace billfish::cuda::sm80 {

template void launch_a8_gemm<sm120::Mxfp4Dequant>(const Stream&, size_t, const GemmArguments&);
template void launch_a8_gemm<sm120::BlockDequant>(const Stream&, size_t, const GemmArguments&);
template void launch_a8_gemm<sm120::Mxfp8Dequant>(const Stream&, size_t, const GemmArguments&);

}  // namespace billfish::cuda::sm80
