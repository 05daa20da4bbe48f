// A consumer's main loop for bf16 tokens (A16), and weights whose scales fit into bf16. gemm.cuh has the
// other warps.
//
// Tile:     one row block (16 rows for each warp) by the work tile's tokens rounded up to 8. A k-block is 64
//           k, or four k16 wgmmas with A in registers.
// Protocol: wait for stage.full, then dequantise one commit group of wgmmas while the previous one runs.
//           Arrive at stage.empty when the stage's last group is complete; the next stage's first is
//           dequantised meanwhile.
#pragma once

#include "cuda/pipeline/descriptors.cuh"
#include "cuda/pipeline/dispatch.cuh"
#include "formats/dequant.cuh"
#include "ops/gemm/sm90/shared.cuh"

namespace billfish::cuda::sm90 {

template <TileShape kShape, typename Packed>
class A16Mainloop {
 public:
  using Shared = SharedStorage<kShape, false, Packed>;
  using Acc = float[kShape.tokens / 2];

  __device__ __forceinline__ A16Mainloop(const SharedAddresses<Shared>& addresses,
                                         PipelineState<Shared::kStages>& stage, int consumer,
                                         unsigned /*thread*/)
      : addresses_(addresses), stage_(stage), index_(consumer) {}

  __device__ __forceinline__ void run(const GemmArguments& /*gemm*/, const WorkHeader& work, Acc (&acc)[1]) {
    const int stages = uniform(work.stages);
    with_width<1, kShape.tokens / kTokenGroup>(ceil_div(uniform(work.count), kTokenGroup), [&](auto steps) {
      multiply<decltype(steps)::value * kTokenGroup>(acc[0], stages);
    });
  }

 private:
  // ptxas refuses a wgmma with more registers than the kernel has at launch, so the widest tiles use two.
  static constexpr int kWidestMma = kShape.tokens > 192 ? kShape.tokens / 2 : kShape.tokens;

  using Dequant = typename Packed::template Dequant<BILLFISH_BF16, 1>;
  using Group = Fragment[kShape.group_pairs][2];
  static constexpr int kGroups = 2 * kShape.k_blocks / kShape.group_pairs;  // a k-block takes four wgmmas

  // No wgmma is in flight from one iteration to the next. If one were, ptxas would reserve its operands'
  // registers for the whole kernel, and do so for every width.
  template <int kWidth>
  __device__ __forceinline__ void multiply(Acc& acc, int stages) {
    Dequant dequant(addresses_.weights() + index_ * Shared::kRowBlockStageBytes,
                    thread_index() % kWarpgroup / kWarp, lane_index());
    Group weights[2];
    const auto begin_stage = [&] {
      stage_.wait_full(addresses_.stage_full());
      dequantize(dequant, 0, weights[0]);
    };
    begin_stage();
    fence_acc<kWidth>(acc);
#pragma unroll 1
    do {
      issue_mmas<kWidth>(acc, 0, weights[0]);
#pragma unroll
      for (int group = 1; group < kGroups; ++group) {
        if (group > 1) ptx::wgmma_wait<1>();
        dequantize(dequant, group, weights[group % 2]);
        issue_mmas<kWidth>(acc, group, weights[group % 2]);
      }
      const uint32_t empty = stage_.barrier(addresses_.stage_empty());
      stage_.advance();
      ptx::wgmma_wait<1>();
      if (--stages > 0) begin_stage();
      ptx::wgmma_wait<0>();
      ptx::mbarrier_arrive(empty);
    } while (stages > 0);
    fence_acc<kWidth>(acc);
  }

  __device__ __forceinline__ void dequantize(Dequant& dequant, int group, Group& weights) const {
#pragma unroll
    for (int i = 0; i < kShape.group_pairs; ++i) {
      const int pair = group * kShape.group_pairs + i;
      if (pair % 2 == 0) {
        dequant.load(stage_.index() * Shared::kWeightStageBytes + pair / 2 * Shared::kPackedBytes);
      }
      dequant.load_block(pair % 2);
      dequant.dequantize(0, weights[i]);
#pragma unroll
      for (int r = 0; r < 8; ++r) ptx::fence_operand(weights[i][r / 4][r % 4]);
    }
  }

  template <int kWidth>
  __device__ __forceinline__ void issue_mmas(Acc& acc, int group, Group& weights) const {
    const uint32_t tokens =
        wgmma_address(addresses_.tokens()) + stage_.index() * (Shared::kTokenStageBytes / kChunkBytes);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * kShape.group_pairs; ++i) {
      const int mma = 2 * group * kShape.group_pairs + i;
      const uint32_t b = tokens + mma / 4 * kShape.tokens * kSwizzleChunks + mma % 4 * kMmaChunks;
      ptx::Wgmma<std::min(kWidth, kWidestMma)>::template rs<false>(acc, weights[i / 2][i % 2], b);
      if constexpr (kWidth > kWidestMma) {
        ptx::Wgmma<kWidth - kWidestMma>::template rs<false>(acc + kWidestMma / 2, weights[i / 2][i % 2],
                                                            b + kWidestMma * kSwizzleChunks);
      }
    }
    ptx::wgmma_commit();
  }

  const SharedAddresses<Shared>& addresses_;
  PipelineState<Shared::kStages>& stage_;
  int index_;
};

}  // namespace billfish::cuda::sm90
