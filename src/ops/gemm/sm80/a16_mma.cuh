// One warp's MMAs on 16-bit activations (A16). For bf16, a word of eight prepared weights takes 13
// instructions to dequantise from MXFP4, 14.5 from NVFP4, 11 from INT4, 16 from block FP8 or 17 from MXFP8,
// and then one MMA for each group of 8 tokens. INT4 adds two FMAs to each MMA.
//
// Each number of groups has a main loop of its own, in which a k-block takes one of two paths. The fast one
// is straight-line code. The general one skips absent groups, and takes any scales. Both give the same bits.
#pragma once

#include "cuda/pipeline/arithmetic.cuh"
#include "ops/gemm/sm80/running_scales.cuh"
#include "ops/gemm/sm80/tokens.cuh"

namespace billfish::cuda::sm80 {

// Block FP8 in bf16, which can take its scales as RunningScales. It has kScaleRows, load_scales(), and a
// dequantize() that is given multipliers.
template <typename Dequant>
concept TakesMultipliers = Dequant::kScaleRows >
0;

// Row-major MXFP4, whose scales no packing has put in range. It has is_general() and dequantize_general().
template <typename Dequant>
concept HasGeneralScales = Dequant::kHasGeneralScales;

// A warp's k-blocks lie kKBlockBytes apart in a stage.
template <TileShape kShape, typename Dequant, uint32_t kKBlockBytes>
class A16Mma {
 public:
  using Acc = WarpAcc<kShape>;

  // Both are the warp's first in stage 0. Without `fine_scales`, block FP8's change only with every other
  // k-block, from the first on.
  __device__ __forceinline__ A16Mma(const Dequant& dequant,
                                    const Words4 (&tokens)[kShape.tokens][kSwizzleChunks], int lane,
                                    bool fine_scales)
      : dequant_(dequant), tokens_(tokens, lane), fine_scales_(fine_scales) {}

  // main_loop(multiply) calls multiply(stage_offset, copy) for each stage.
  template <typename Loop>
  __device__ __forceinline__ void run(Acc& acc, int groups, Loop main_loop) {
    const auto run_at = [&](auto width) {
      constexpr int kWidth = decltype(width)::value;
      main_loop([&](uint32_t offset, auto copy) {
#pragma unroll
        for (int k_block = 0; k_block < kShape.stage_k_blocks(); k_block += kShape.k_warps) {
          dequant_.load(offset + k_block * kKBlockBytes);
          dequant_.load_block(0);
          if (kHasFastPath && takes_fast_path<kWidth>(acc)) {
            multiply_k_block<kWidth, false>(acc, offset, k_block, groups, copy);
          } else {
            multiply_k_block<kWidth, true>(acc, offset, k_block, groups, copy);
          }
        }
      });
    };
    if constexpr (kHasFastPath) {
      with_groups<kShape>(groups, run_at);
    } else {
      run_at(std::integral_constant<int, kGroups>{});
    }
    if constexpr (kRuns) scales_.finish(acc);
  }

  [[nodiscard]] __device__ __forceinline__ const Dequant& dequant() const { return dequant_; }

 private:
  static constexpr int kAtoms = kShape.warp_atoms;
  static constexpr int kGroups = kShape.tokens / kTokenGroup;
  // A warp that takes only a part of each stage would change its scales every time. For one group of tokens,
  // changing them takes longer than scaling each product.
  static constexpr bool kRuns = TakesMultipliers<Dequant> && kShape.k_warps == 1 && kGroups > 1;
  static constexpr bool kScalesAccumulators = Dequant::kScalesAccumulators && !kRuns;
  static constexpr bool kChoosesPath = kRuns || HasGeneralScales<Dequant>;
  // In straight-line code ptxas would issue every MMA before it scales any, and run out of registers. For
  // rarely used kernels, one body also keeps the build short.
  static constexpr bool kHasFastPath =
      kGroups <= 2 || !(kScalesAccumulators || Dequant::kType == BILLFISH_F16 || kStandsIn<Dequant>);
  static constexpr bool kReadsPairs = kHasFastPath && kGroups >= 8;
  static constexpr int kScaleRows = [] {
    if constexpr (kRuns) return Dequant::kScaleRows;
    return 2;
  }();
  using Scales = RunningScales<kScaleRows>;

  template <int kWidth>
  __device__ __forceinline__ bool takes_fast_path(Acc& acc) {
    if constexpr (kRuns) {
      is_second_ = !is_second_;
      if (is_small_ && is_second_ && !fine_scales_) return true;
      float first[kScaleRows];
      float second[kScaleRows];
      dequant_.load_scales(first, second);
      is_small_ = __ballot_sync(kAllLanes, !Scales::same(first, second) || !Scales::are_small(first)) == 0;
      if (is_small_) scales_.template change_to<kWidth>(first, acc);
      return is_small_;
    } else if constexpr (HasGeneralScales<Dequant>) {
      return __ballot_sync(kAllLanes, dequant_.is_general()) == 0;
    } else {
      return true;
    }
  }

  template <int kWidth, bool kGeneral, typename Copy>
  __device__ __forceinline__ void multiply_k_block(Acc& acc, uint32_t stage_offset, int k_block, int groups,
                                                   Copy copy) {
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      if (block == 1) dequant_.load_block(block);
      if constexpr (kScalesAccumulators) dequant_.load_factors(block);
      if constexpr (kRuns && kGeneral) {
        float scales[2][kScaleRows];
        dequant_.load_scales(scales[0], scales[1]);
        scales_.template change_to<kWidth>(scales[block], acc);
      }
      Fragment weights[kAtoms][2];
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom) dequantize<kGeneral>(atom, weights[atom]);
      if constexpr (kReadsPairs) {
        multiply_pairs<kWidth, kGeneral>(acc, weights, stage_offset, k_block, block, groups);
      } else {
#pragma unroll
        for (int group = 0; group < kWidth; ++group) {
          if (kGeneral && group % 2 == 0 && group > 0 && group >= groups) break;
          uint32_t tokens[4];
          tokens_.load(tokens, stage_offset, k_block, group, block);
#pragma unroll
          for (int atom = 0; atom < kAtoms; ++atom)
            multiply_block(acc[atom][group], atom, weights[atom], tokens);
        }
      }
      if (block == 0 && k_block == 0)
        copy(TokenBounds{kGeneral ? 0 : (kWidth - 2) * kTokenGroup + 1, kWidth * kTokenGroup});
    }
  }

  template <int kWidth, bool kGeneral>
  __device__ __forceinline__ void multiply_pairs(Acc& acc, const Fragment (&weights)[kAtoms][2],
                                                 uint32_t stage_offset, int k_block, int block, int groups) {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      // Never taken. Without a branch here, ptxas loads so many fragments ahead that the widest tile spills.
      if (!kGeneral && kWidth > 16 && block + step > 0 && groups <= -2 * block - step) return;
#pragma unroll
      for (int group = 0; group < kWidth; group += 2) {
        if (kGeneral && group % 4 == 0 && group > 0 && group >= groups) break;
        uint32_t tokens[4];
        tokens_.load(tokens, stage_offset, k_block, group, 2 * block + step);
#pragma unroll
        for (int i = 0; i < 2 * kAtoms; ++i) {
          if (group + i / kAtoms == kWidth) break;
          ptx::mma<Dequant::kType>(acc[i % kAtoms][group + i / kAtoms], weights[i % kAtoms][step],
                                   tokens[i / kAtoms * 2], tokens[i / kAtoms * 2 + 1]);
        }
      }
    }
  }

  template <bool kGeneral>
  __device__ __forceinline__ void dequantize(int atom, Fragment (&fragments)[2]) {
    if constexpr (kRuns) {
      dequant_.dequantize(atom, fragments, scales_.multipliers(atom));
      if (kGeneral) scale_fragments(fragments, scales_.second_multipliers(atom));
    } else if constexpr (kGeneral && HasGeneralScales<Dequant>) {
      dequant_.dequantize_general(atom, fragments);
    } else {
      dequant_.dequantize(atom, fragments);
    }
  }

  __device__ __forceinline__ void multiply_block(float (&acc)[4], int atom, const Fragment (&weights)[2],
                                                 const uint32_t (&tokens)[4]) {
    float unscaled[4] = {};
    float(&target)[4] = kScalesAccumulators ? unscaled : acc;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (requires { Dequant::kGivesBf16; }) {
        multiply_by_bf16<Dequant::kType>(target, weights[i], tokens[2 * i], tokens[2 * i + 1]);
      } else {
        ptx::mma<Dequant::kType>(target, weights[i], tokens[2 * i], tokens[2 * i + 1]);
      }
    }
    if constexpr (kScalesAccumulators) {
#pragma unroll
      for (int i = 0; i < 4; ++i) acc[i] = fmaf(unscaled[i], dequant_.factor(atom, i / 2), acc[i]);
    }
  }

  Dequant dequant_;
  std::conditional_t<kReadsPairs, GroupPairReader<kShape>, TokenReader<kShape>> tokens_;
  Scales scales_;
  bool fine_scales_;
  bool is_second_ = true;  // of two k-blocks
  bool is_small_ = false;  // the last k-block took the fast path
};

}  // namespace billfish::cuda::sm80
