// A consumer's main loop for INT4 weights and bf16 tokens. A code times its scale is no bf16, so the wgmmas
// multiply the codes alone. gemm.cuh has the other warps.
//
// Tile:     one row block (16 rows for each warp) by the work tile's tokens rounded up to 8, or above 64 to
//           16. A pair of k16 wgmmas, with A in registers, takes the 32 k that share a scale.
// Protocol: wait for stage.full, multiply each pair into partial accumulators, and promote them with the
//           rows' scales. Arrive at stage.empty after the stage's last wgmma. While one warpgroup promotes
//           and dequantises, the others have the tensor core.
#pragma once

#include "cuda/pipeline/descriptors.cuh"
#include "cuda/pipeline/dispatch.cuh"
#include "formats/int4/dequant.cuh"
#include "ops/gemm/sm90/shared.cuh"

namespace billfish::cuda::sm90 {

template <TileShape kShape>
class Int4Mainloop {
 public:
  using Shared = SharedStorage<kShape, false, PackedInt4>;
  using Acc = float[kShape.tokens / 2];

  __device__ __forceinline__ Int4Mainloop(const SharedAddresses<Shared>& addresses,
                                          PipelineState<Shared::kStages>& stage, int consumer,
                                          unsigned /*thread*/)
      : addresses_(addresses), stage_(stage), index_(consumer) {}

  __device__ __forceinline__ void run(const GemmArguments& /*gemm*/, const WorkHeader& work, Acc (&acc)[1]) {
    Dequant dequant(addresses_.weights() + index_ * Shared::kRowBlockStageBytes,
                    thread_index() % kWarpgroup / kWarp, lane_index());
    dequant.use_scale_types(uniform(work.scale_types));
    const int stages = uniform(work.stages);
    // Wider tiles go in two parts, which must be equal, or ptxas gives each its own partial accumulators.
    constexpr int kWhole = kWidestPart / kTokenGroup;
    constexpr auto kIndexOf = [](int groups) {
      return groups <= kWhole ? groups : (kWhole + groups + 1) / 2;
    };
    with_width<1, kIndexOf(kShape.tokens / kTokenGroup)>(
        kIndexOf(ceil_div(uniform(work.count), kTokenGroup)), [&](auto index) {
          constexpr int kIndex = decltype(index)::value;
          multiply<std::max(kIndex, 2 * kIndex - kWhole) * kTokenGroup>(dequant, acc[0], stages);
        });
  }

 private:
  using Dequant = Int4Dequant<BILLFISH_BF16, 1>;
  static constexpr int kWidestPart = 64;  // tokens in one wgmma, so that the partial accumulators fit

  struct Pair {
    Fragment weights[2];
    float factors[2];
  };

  // No wgmma is in flight from one iteration to the next: ptxas would reserve its registers for the whole
  // kernel.
  template <int kWidth>
  __device__ __forceinline__ void multiply(Dequant& dequant, Acc& acc, int stages) {
    constexpr int kParts = ceil_div(kWidth, kWidestPart);
    constexpr int kPart = kWidth / kParts;
    // Narrow wgmmas are short beside their latency, so two pairs share a commit group and its wait.
    constexpr int kPairs = kWidth <= 2 * kTokenGroup ? kShape.group_pairs : 1;
    constexpr int kGroups = 2 * kShape.k_blocks / kPairs;
    static_assert(kGroups % 2 == 0, "a stage's last group and the next one's first are live together");
    Pair pairs[2][kPairs];
    float partial[kPairs][kPart / 2] = {};
    const auto begin_stage = [&] {
      stage_.wait_full(addresses_.stage_full());
      dequantize(dequant, 0, pairs[0]);
    };
    begin_stage();
#pragma unroll 1
    do {
      const uint32_t tokens =
          wgmma_address(addresses_.tokens()) + stage_.index() * (Shared::kTokenStageBytes / kChunkBytes);
      const uint32_t empty = stage_.barrier(addresses_.stage_empty());
      for_each_while<kGroups * kParts>([&](auto step) {
        constexpr int kGroup = decltype(step)::value / kParts;
        constexpr int kFirst = decltype(step)::value % kParts * kPart;
        constexpr bool kEndsGroup = kFirst + kPart == kWidth;
        constexpr bool kEndsStage = kEndsGroup && kGroup + 1 == kGroups;
        issue_mmas<kPart>(partial, kGroup, pairs[kGroup % 2], tokens + kFirst * kSwizzleChunks);
        if constexpr (kEndsStage) {
          stage_.advance();
          if (--stages > 0) begin_stage();
        } else if constexpr (kEndsGroup) {
          dequantize(dequant, kGroup + 1, pairs[(kGroup + 1) % 2]);
        }
        ptx::wgmma_wait<0>();
        if constexpr (kEndsStage) ptx::mbarrier_arrive(empty);
#pragma unroll
        for (int i = 0; i < kPairs; ++i) promote<kPart>(acc + kFirst / 2, partial[i], pairs[kGroup % 2][i]);
        return true;
      });
    } while (stages > 0);
  }

  template <int kPairs>
  __device__ __forceinline__ void dequantize(Dequant& dequant, int group, Pair (&pairs)[kPairs]) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int pair = group * kPairs + i;
      if (pair % 2 == 0)
        dequant.load(stage_.index() * Shared::kWeightStageBytes + pair / 2 * Shared::kPackedBytes);
      dequant.load_block(pair % 2);
      dequant.load_factors(pair % 2);
      dequant.dequantize(0, pairs[i].weights);
#pragma unroll
      for (int half = 0; half < 2; ++half) pairs[i].factors[half] = dequant.factor(0, half);
#pragma unroll
      for (int r = 0; r < 8; ++r) ptx::fence_operand(pairs[i].weights[r / 4][r % 4]);
    }
  }

  // Issues and commits partial = A * B for each pair of a group.
  template <int kTokens, int kPairs, int kSums>
  static __device__ __forceinline__ void issue_mmas(float (&partial)[kPairs][kSums], int group,
                                                    Pair (&pairs)[kPairs], uint32_t tokens) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) fence_acc<kTokens>(partial[i]);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const int pair = group * kPairs + i;
      const uint32_t b = tokens + pair / 2 * kShape.tokens * kSwizzleChunks + pair % 2 * 2 * kMmaChunks;
      ptx::Wgmma<kTokens>::template rs<false, false>(partial[i], pairs[i].weights[0], b);
      ptx::Wgmma<kTokens>::template rs<false>(partial[i], pairs[i].weights[1], b + kMmaChunks);
    }
    ptx::wgmma_commit();
  }

  template <int kTokens>
  static __device__ __forceinline__ void promote(float* acc, float* partial, const Pair& pair) {
    fence_acc<kTokens>(partial);
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) acc[i] = fmaf(partial[i], pair.factors[i / 2 % 2], acc[i]);
  }

  const SharedAddresses<Shared>& addresses_;
  PipelineState<Shared::kStages>& stage_;
  int index_;
};

}  // namespace billfish::cuda::sm90
