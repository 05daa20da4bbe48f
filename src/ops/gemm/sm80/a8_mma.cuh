// One warp's MMAs on 8-bit activations (A8). It dequantises a k-block, 128 k, of two MMA atoms, and then
// multiplies each group of 8 tokens by all of it.
//
// A `Dequant` chooses the instruction. Its `load(offset)` reads a k-block of weights, and
// `multiply<kPromoteEach>(acc, atom, tokens)` adds one atom's product. kPromoteEach asks for promotion to
// fp32 after every MMA: the weights' scales change within the k-block, or their signs are correlated.
#pragma once

#include "formats/mxfp4/dequant.cuh"
#include "ops/gemm/sm80/pipeline.cuh"

namespace billfish::cuda::sm80 {

inline constexpr int kKBlockMmas = 4;

// The base of every A8 `Dequant`: what the epilogue and the launch need to know.
template <typename PackedType>
struct A8Dequant {
  using Packed = PackedType;
  static constexpr DType kType = BILLFISH_BF16;  // of gated outputs
  static constexpr float kLastFactor = 1;
  // If so, the MMA applies the exponent of a token's scale. The significand is the same for all of k, and is
  // applied once at the end.
  static constexpr bool kHardwareScales = false;
  static constexpr bool kAlwaysPromotesEach = false;

  static constexpr const auto& kTiles = kA8Tiles;
};

// The B fragments of one group of tokens, for one k-block.
struct TokenFragments {
  uint32_t words[2][4];
  // The bits of the scales of the two tokens in a lane's accumulators. With kHardwareScales, the first is
  // instead the exponent of the token whose scale this lane gives to the MMA.
  uint32_t scales[2];

  [[nodiscard]] __device__ __forceinline__ uint32_t word(int mma, int i) const {
    return words[mma / 2][mma % 2 * 2 + i];
  }
  [[nodiscard]] __device__ __forceinline__ float scale(int sum) const {
    return float_from_bits(scales[sum % 2]);
  }
};

template <TileShape kShape, typename Dequant>
class A8Mma {
 public:
  using Packed = typename Dequant::Packed;
  using Acc = WarpAcc<kShape>;

  __device__ __forceinline__ A8Mma(const Stage<kShape, Packed>& first_stage, int first_atom, int k_warp,
                                   int lane)
      : dequant_(ptx::shared_address(
                     &first_stage.weights[first_atom / kRowBlockAtoms][k_warp * kPackedPerKBlock<Packed>]),
                 first_atom % kRowBlockAtoms, lane),
        tokens_(first_stage.tokens[k_warp], lane),
        scales_address_(
            ptx::opaque(ptx::shared_address(first_stage.token_scales[k_warp] + scaled_token(lane)))) {}

  template <typename Copy>
  __device__ __forceinline__ void multiply(const GemmArguments& gemm, const Trailer& trailer, Acc& acc,
                                           uint32_t stage_offset, int groups, Copy copy) {
    if constexpr (Packed::kPacking != Packing::kInt8 && !Dequant::kHardwareScales &&
                  !Dequant::kAlwaysPromotesEach) {
      if ((kIsE4m3<Packed> && gemm.fine_scales) || uniform(trailer.has_correlated_signs) != 0)
        return multiply_groups<true>(acc, stage_offset, groups, copy);
    }
    multiply_groups<Dequant::kAlwaysPromotesEach>(acc, stage_offset, groups, copy);
  }

  __device__ __forceinline__ void finish(Acc& acc, uint32_t last_stage_offset) const {
#pragma unroll
    for (int group = 0; Dequant::kHardwareScales && group < kGroups; ++group) {
      uint32_t scales[2];
      load_scales(scales, last_stage_offset + (lane_index() % 4 * 2 - scaled_token(lane_index())) * 4, group);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        acc[i / 4][group][i % 4] *= float_from_bits((scales[i % 2] & 0x7FFFFFU) | 0x3F800000U);
    }
  }

 private:
  static constexpr int kGroups = kShape.tokens / kTokenGroup;
  static_assert(kShape.warp_atoms == 2 && kShape.warp_k_blocks == 1);

  // Two groups at a time give the tensor core four independent MMA chains. With kPromoteEach, one has eight.
  template <bool kPromoteEach, typename Copy>
  __device__ __forceinline__ void multiply_groups(Acc& acc, uint32_t stage_offset, int groups, Copy copy) {
    // Where there are registers for it, a group loads before the branch that may skip it.
    constexpr bool kLoadsAhead = Packed::kPacking == Packing::kInt8 && kGroups > 8;
    dequant_.load(stage_offset);
    TokenFragments next{};
    if constexpr (kLoadsAhead) next = load_group(stage_offset, 0);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if ((kPromoteEach || group % 2 == 0) && group > 0 && group >= groups) break;
      const TokenFragments tokens = kLoadsAhead ? next : load_group(stage_offset, group);
      if (kLoadsAhead && group + 1 < kGroups) next = load_group(stage_offset, group + 1);
#pragma unroll
      for (int atom = 0; atom < 2; ++atom)
        dequant_.template multiply<kPromoteEach>(acc[atom][group], atom, tokens);
      if (group == (kLoadsAhead ? 1 : 0)) copy(kAnyTokens<kShape>);
    }
  }

  [[nodiscard]] __device__ __forceinline__ TokenFragments load_group(uint32_t stage_offset, int group) const {
    TokenFragments tokens{};
#pragma unroll
    for (int half = 0; half < 2; ++half) tokens_.load(tokens.words[half], stage_offset, 0, group, half);
    if constexpr (Dequant::kHardwareScales) {
      uint32_t bits[1];
      load_scales(bits, stage_offset, group);
      tokens.scales[0] = bits[0] >> 23;
    } else {
      load_scales(tokens.scales, stage_offset, group);
    }
    return tokens;
  }

  // The first token of a group whose scale a lane needs in the loop.
  static __device__ __forceinline__ int scaled_token(int lane) {
    return Dequant::kHardwareScales ? lane / 4 : lane % 4 * 2;
  }

  template <int kCount>
  __device__ __forceinline__ void load_scales(uint32_t (&scales)[kCount], uint32_t offset, int group) const {
    ptx::load_shared(scales, scales_address_ + offset + group * kTokenGroup * sizeof(float));
  }

  Dequant dequant_;
  TokenReader<kShape> tokens_;
  uint32_t scales_address_;
};

// The A fragments of two atoms of MXFP4 for one k-block. `Atom` dequantises one packed block at a time.
template <typename Atom>
class Mxfp4Fragments {
 public:
  __device__ __forceinline__ Mxfp4Fragments(uint32_t packed, int first_atom, int lane)
      : atom_(packed, first_atom, lane) {}

  __device__ __forceinline__ void load(uint32_t offset) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      atom_.load(offset + i / 2 * sizeof(PackedMxfp4E4m3), i % 2);
      atom_.dequantize(0, fragments_[i % 2][i / 2]);
    }
  }

  [[nodiscard]] __device__ __forceinline__ const Fragment& fragment(int atom, int mma) const {
    return fragments_[atom][mma / 2][mma % 2];
  }

 private:
  Atom atom_;
  Fragment fragments_[2][2][2] = {};
};

// The A fragments of two atoms of e4m3 weights for one k-block, straight from ldmatrix.
class E4m3Fragments {
 public:
  __device__ __forceinline__ E4m3Fragments(uint32_t packed, int first_atom, int lane)
      : scales_address_(packed + offsetof(PackedE4m3, scales) +
                        first_atom / 2 * sizeof(PackedE4m3::scales[0])) {
#pragma unroll
    for (int mma = 0; mma < kKBlockMmas; ++mma) {
      const int chunk = (2 * mma + lane / 16) ^ lane % 8;
      addresses_[mma] =
          ptx::opaque(packed + ((first_atom * 16 + lane % 16) * kSwizzleChunks + chunk) * kChunkBytes);
    }
  }

  __device__ __forceinline__ void load(uint32_t offset) {
#pragma unroll
    for (int i = 0; i < 2 * kKBlockMmas; ++i) {
      ptx::ldmatrix_x4(fragments_[i % 2][i / 2],
                       addresses_[i / 2] + offset + i % 2 * sizeof(PackedE4m3::codes[0]));
    }
  }

  // Block FP8's: one for each MMA, shared by both atoms' rows g (half 0) or g + 8 (half 1).
  __device__ __forceinline__ void load_scales(uint32_t (&scales)[kKBlockMmas], uint32_t offset,
                                              int half) const {
    ptx::load_shared(scales, scales_address_ + offset + half * sizeof scales);
  }

  [[nodiscard]] __device__ __forceinline__ const Fragment& fragment(int atom, int mma) const {
    return fragments_[atom][mma];
  }

 private:
  uint32_t scales_address_;
  uint32_t addresses_[kKBlockMmas] = {};
  Fragment fragments_[2][kKBlockMmas] = {};
};

}  // namespace billfish::cuda::sm80
