// A consumer's main loop for block FP8 or FP8 by rows, and e4m3 tokens. gemm.cuh has the other warps.
//
// Tile:     one or two row blocks of 64 rows, by the work tile's tokens rounded up to 16. A k-block is 128 k,
//           or four k32 wgmmas with both operands in shared memory.
// Protocol: wait for stage.full, multiply each k-block into partial accumulators, and promote them: scale,
//           and add in fp32. Meanwhile the tensor core runs the stage's next k-block, or another consumer's.
//           Arrive at stage.empty after the last promotion, which reads its scales from the stage.
#pragma once

#include "cuda/pipeline/descriptors.cuh"
#include "cuda/pipeline/dispatch.cuh"
#include "ops/gemm/sm90/shared.cuh"

namespace billfish::cuda::sm90 {

template <TileShape kShape, typename Packed>
class Fp8Mainloop {
 public:
  using Shared = SharedStorage<kShape, true, Packed>;
  using Acc = float[kShape.consumer_row_blocks][kShape.tokens / 2];

  __device__ __forceinline__ Fp8Mainloop(const SharedAddresses<Shared>& addresses,
                                         PipelineState<Shared::kStages>& stage, int consumer,
                                         unsigned /*thread*/)
      : addresses_(addresses), stage_(stage), first_row_block_(consumer * kShape.consumer_row_blocks) {}

  __device__ __forceinline__ void run(const GemmArguments& gemm, const WorkHeader& work, Acc& acc) {
    const int stages = uniform(work.stages);
    if (gemm.fine_scales || uniform(work.correlated_signs) != 0) return multiply_promoting_each(acc, stages);
    with_width<1, kShape.tokens / kWidthStep>(ceil_div(uniform(work.count), kWidthStep), [&](auto steps) {
      multiply<decltype(steps)::value * kWidthStep>(acc, stages);
    });
  }

 private:
  using Scales = Fp8Scales<kShape>;
  static constexpr int kWidthStep = 2 * kTokenGroup;
  static constexpr int kKBlockMmas = 4;
  static_assert(kShape.k_blocks <= 2);

  // Each k-block of a stage has its own partial accumulators.
  template <int kWidth>
  __device__ __forceinline__ void multiply(Acc& acc, int stages) {
    float partial[kShape.k_blocks][kWidth / 2] = {};
#pragma unroll 1
    do {
      stage_.wait_full(addresses_.stage_full());
      if constexpr (kShape.consumers_fence) ptx::fence_async_proxy();
#pragma unroll
      for (int row_block = 0; row_block < kShape.consumer_row_blocks; ++row_block) {
#pragma unroll
        for (int k_block = 0; k_block < kShape.k_blocks; ++k_block)
          issue_mmas<kWidth, kKBlockMmas>(partial[k_block], row_block, k_block, 0);
        for_each_while<kShape.k_blocks>([&](auto k_block) {
          const float factors[2] = {weight_scale(row_block, k_block, 0, 0),
                                    weight_scale(row_block, k_block, 0, 1)};
          ptx::wgmma_wait<kShape.k_blocks - 1 - decltype(k_block)::value>();
          promote<kWidth>(acc[row_block], partial[k_block], k_block, factors);
          return true;
        });
      }
      ptx::mbarrier_arrive(stage_.barrier(addresses_.stage_empty()));
      stage_.advance();
    } while (--stages > 0);
  }

  // Rare path, so only the full width is compiled. For scales that change within 128 k, or correlated signs
  // (packing/signs.cuh). It promotes after every wgmma, in the order of k whatever the tile.
  __device__ __forceinline__ void multiply_promoting_each(Acc& acc, int stages) {
    float partial[kShape.tokens / 2] = {};
#pragma unroll 1
    for (; stages > 0; --stages, stage_.advance()) {
      stage_.wait_full(addresses_.stage_full());
      if constexpr (kShape.consumers_fence) ptx::fence_async_proxy();
#pragma unroll
      for (int row_block = 0; row_block < kShape.consumer_row_blocks; ++row_block) {
#pragma unroll 1
        for (int mma = 0; mma < kShape.k_blocks * kKBlockMmas; ++mma) {
          const int k_block = mma / kKBlockMmas;
          const int block = mma % kKBlockMmas;
          issue_mmas<kShape.tokens, 1>(partial, row_block, k_block, block);
          const float factors[2] = {weight_scale(row_block, k_block, block, 0),
                                    weight_scale(row_block, k_block, block, 1)};
          ptx::wgmma_wait<0>();
          promote<kShape.tokens>(acc[row_block], partial, k_block, factors);
        }
      }
      ptx::mbarrier_arrive(stage_.barrier(addresses_.stage_empty()));
    }
  }

  template <int kWidth, int kBlockMmas>
  __device__ __forceinline__ void issue_mmas(float* partial, int row_block, int k_block, int first) const {
    const uint32_t weights =
        wgmma_address(addresses_.weights()) + first * 2 +
        (stage_.index() * Shared::kWeightStageBytes +
         (first_row_block_ + row_block) * Shared::kRowBlockStageBytes + k_block * Shared::kPackedBytes) /
            kChunkBytes;
    const uint32_t tokens = wgmma_address(addresses_.tokens()) + first * 2 +
                            stage_.index() * (Shared::kTokenStageBytes / kChunkBytes) +
                            k_block * kShape.tokens * kSwizzleChunks;
    wgmma_k_block<kWidth, kBlockMmas>(partial, weights, tokens);
  }

  [[nodiscard]] __device__ __forceinline__ float weight_scale(int row_block, int k_block, int block,
                                                              int half) const {
    if (Packed::kRowScales) return 1;
    const int packed = (first_row_block_ + row_block) * kShape.k_blocks + k_block;
    const int pair = thread_index() % kWarpgroup / (2 * kWarp);
    uint32_t bits[1];
    ptx::load_shared(bits, addresses_.scales(stage_.index()) +
                               (((packed * 2 + pair) * 2 + half) * 4 + block) * sizeof(float));
    return float_from_bits(bits[0]);
  }

  template <int kWidth>
  __device__ __forceinline__ void promote(float* acc, float* partial, int k_block,
                                          const float (&factors)[2]) const {
    const uint32_t own = addresses_.scales(stage_.index()) + offsetof(Scales, tokens) +
                         (k_block * kShape.tokens + lane_index() % 4 * 4) * sizeof(float);
    fence_acc<kWidth>(partial);
#pragma unroll
    for (int first = 0; first < kWidth; first += kWidthStep) {
      uint32_t scales[4];
      ptx::load_shared(scales, own + first * sizeof(float));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float scale = factors[i / 2 % 2] * float_from_bits(scales[i / 4 * 2 + i % 2]);
        acc[first / 2 + i] = fmaf(partial[first / 2 + i], scale, acc[first / 2 + i]);
      }
    }
  }

  const SharedAddresses<Shared>& addresses_;
  PipelineState<Shared::kStages>& stage_;
  int first_row_block_;
};

}  // namespace billfish::cuda::sm90
