// The grouped GEMM on mma.sync. Weights are the MMA's A operand, decoded in registers; tokens are its N.
//
// A block multiplies some strips of one expert by one tile of tokens. Every thread both copies and
// multiplies. Warps split the rows first and then each stage's k; the latter meet once, at the end, in a
// fixed order. One __syncthreads() for each stage both publishes that stage and frees the one before it. For
// bf16, a word of eight weights costs 13 instructions in MXFP4 or 14.5 in NVFP4, and one MMA for each group
// of 8 tokens.
#pragma once

#include "cuda/bf16_product.cuh"
#include "cuda/decode.cuh"
#include "cuda/dispatch.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/prefetch.cuh"
#include "cuda/sm80/pipeline.cuh"
#include "cuda/sum.cuh"
#include "cuda/token_tiles.cuh"

namespace billfish::cuda::sm80 {

// Scaling the sums in fp32 takes registers, and so does the longer way to fp16.
template <typename Decoder>
inline constexpr bool kNeedsMoreRegisters = Decoder::kScalesSums || Decoder::kType == BILLFISH_F16;

// One warp's part of a tile.
template <TileShape kShape, typename Decoder>
class WarpTile {
 public:
  using Slab = typename Decoder::Slab;
  using Shared = SharedStorage<kShape, Slab>;

  __device__ __forceinline__ WarpTile(const Stage<kShape, Slab>& first_stage, int warp, int lane)
      : first_panel_(warp % kShape.row_warps() * kPanels),
        k_warp_(kShape.k_warps == 1 ? 0 : warp / kShape.row_warps()),
        decoder_(ptx::shared_address(&first_stage.slabs[first_panel_ / kStripPanels][k_warp_]),
                 first_panel_ % kStripPanels, lane) {
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      token_addresses_[block] = ptx::pinned(
          ptx::shared_address(&first_stage.tokens[k_warp_][lane % 8][(block * 4 + lane / 8) ^ lane % 8]));
    }
  }

  __device__ __forceinline__ void multiply(uint32_t stage_offset, int groups) {
    with_width<kBranchesInside ? kGroups : 1, kGroups>(groups, [&](auto width) {
#pragma unroll
      for (int step = 0; step < kShape.stage_steps(); step += kShape.k_warps) {
        multiply_step<decltype(width)::value>(stage_offset, step, groups);
      }
    });
  }

  // Leaves the whole sums in the first warp along k, and tells whether this is one. All threads call it.
  __device__ __forceinline__ bool reduce_along_k(Shared& shared) {
    if constexpr (kShape.k_warps > 1) {
      __syncthreads();
      if (k_warp_ > 0) for_each_sum([&](int i, float& sum) { shared.partial_sums[i][thread_index()] = sum; });
      __syncthreads();
      if (k_warp_ > 0) return false;
#pragma unroll
      for (int other = 1; other < kShape.k_warps; ++other) {
        const int thread = thread_index() + other * kShape.row_warps() * kWarp;
        for_each_sum([&](int i, float& sum) { sum += shared.partial_sums[i][thread]; });
      }
    }
    return true;
  }

  __device__ __forceinline__ void store(const GemmArguments& gemm, const Shared& shared, int first_row,
                                        int count) {
#pragma unroll
    for (int panel = 0; panel < kPanels; panel += 2) {
      const int row = strip_row(first_panel_ + panel, lane_index() / 4, 0);
      if (first_row + row >= gemm.layout.rows) continue;
      const RowFinisher<Decoder> finisher(gemm, first_row + row, shared.shifts + row, shared.bias + row,
                                          shared.global_factors);
      if (gemm.gated) {
        for_each_token(panel, count, [&](const float(&sums)[4], int token) {
          finisher.store_gated(sums, shared.slots[token]);
        });
      } else if (finisher.is_aligned()) {
        for_each_token(panel, count, [&](const float(&sums)[4], int token) {
          finisher.template store_plain<true>(sums, shared.slots[token], shared.slot_weights[token]);
        });
      } else {
        for_each_token(panel, count, [&](const float(&sums)[4], int token) {
          finisher.template store_plain<false>(sums, shared.slots[token], shared.slot_weights[token]);
        });
      }
    }
  }

 private:
  static constexpr int kPanels = kShape.warp_panels;
  static constexpr int kGroups = kShape.tokens / kTokenGroup;
  // In straight-line code ptxas would start every MMA before it scales any, and run out of registers.
  // For fp16, which few models use, one width also keeps the build short.
  static constexpr bool kBranchesInside = kNeedsMoreRegisters<Decoder> && kGroups > 2;

  template <int kWidth>
  __device__ __forceinline__ void multiply_step(uint32_t stage_offset, int step, int groups) {
    decoder_.load(stage_offset + step * sizeof(Slab));
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      decoder_.load_block(block);
      Fragment weights[kPanels][2];
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) decoder_.decode(panel, weights[panel]);
#pragma unroll
      for (int group = 0; group < kWidth; ++group) {
        if (kBranchesInside && group % 2 == 0 && group > 0 && group >= groups) break;
        uint32_t tokens[4];
        const int row = step * kShape.tokens + group * kTokenGroup;
        ptx::load_matrices(tokens, token_addresses_[block] + stage_offset + row * kStepChunks * kChunkBytes);
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) multiply_block(panel, group, weights[panel], tokens);
      }
    }
  }

  __device__ __forceinline__ void multiply_block(int panel, int group, const Fragment (&weights)[2],
                                                 const uint32_t (&tokens)[4]) {
    float(&sums)[4] = sums_[panel][group];
    float unscaled[4] = {};
    float(&target)[4] = Decoder::kScalesSums ? unscaled : sums;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (std::is_same_v<Slab, Bf16Slab>) {
        multiply_by_bf16<Decoder::kType>(target, weights[i], tokens[2 * i], tokens[2 * i + 1]);
      } else {
        ptx::mma<Decoder::kType>(target, weights[i], tokens[2 * i], tokens[2 * i + 1]);
      }
    }
    if constexpr (Decoder::kScalesSums) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = fmaf(unscaled[i], decoder_.factor(panel, i / 2), sums[i]);
    }
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_sum(Visit visit) {
#pragma unroll
    for (int i = 0; i < Shared::kThreadSums; ++i) visit(i, sums_[i / (kGroups * 4)][i / 4 % kGroups][i % 4]);
  }

  // Visits this lane's tokens with their sums in a pair of panels, in row order.
  template <typename Visit>
  __device__ __forceinline__ void for_each_token(int panel, int count, Visit visit) const {
#pragma unroll
    for (int i = 0; i < kGroups * 2; ++i) {
      const int token = i / 2 * kTokenGroup + lane_index() % 4 * 2 + i % 2;
      if (token >= count) return;
      const float(&first)[4] = sums_[panel][i / 2];
      const float(&second)[4] = sums_[panel + 1][i / 2];
      const float sums[4] = {first[i % 2], first[i % 2 + 2], second[i % 2], second[i % 2 + 2]};
      visit(sums, token);
    }
  }

  float sums_[kPanels][kGroups][4] = {};
  int first_panel_;
  int k_warp_;
  Decoder decoder_;
  uint32_t token_addresses_[2];
};

template <TileShape kShape, typename Decoder>
__device__ __forceinline__ void run_block(const GemmArguments& gemm, int block) {
  using Slab = typename Decoder::Slab;
  using Shared = SharedStorage<kShape, Slab>;
  constexpr uint32_t kStageBytes = sizeof(Stage<kShape, Slab>);
  static_assert(sizeof(Shared) <= kSharedLimit && Shared::kStages >= 2);
  auto& shared = ptx::shared_storage<Shared>();

  prefetch_share(gemm.prefetch);
  if (gemm.dependence == Dependence::kEverything) ptx::wait_for_predecessor();
  if (gemm.dependence != Dependence::kInput) ptx::release_successor();
  if (gemm.arrivals != nullptr && gemm.gated && block == 0) {
    clear_arrivals(gemm, thread_index(), kShape.threads());
  }

  // One tile's blocks are neighbours, and so are one expert's tiles: both find their operands in L2.
  const int blocks_per_tile = ceil_div(gemm.layout.strips, kShape.strips);
  const int first_strip = block % blocks_per_tile * kShape.strips;
  const TileFinder tile(gemm, block / blocks_per_tile, kShape.tokens);
  const int count = tile.count();
  if (count == 0) {
    if (block == 0) ptx::wait_for_predecessor();
    return;
  }

  const uint8_t* weights = gemm.weights + gemm.expert_bytes * tile.expert();
  WeightLoader<kShape, Slab> weight_loader(gemm.layout, weights, first_strip, shared.stages[0]);
  const int slot = thread_index() < count ? tile.slot(thread_index()) : -1;
#pragma unroll
  for (int stage = 0; stage < Shared::kStages - 1; ++stage) {
    const int steps = gemm.layout.steps - stage * kShape.stage_steps();
    if (steps > 0) weight_loader.load_next(stage * kStageBytes, steps);
  }
  load_row_constants(gemm.layout, weights, first_strip, shared);
  if (slot >= 0) shared.slots[thread_index()] = slot;
  __syncthreads();

  TokenLoader<kShape, Slab> token_loader(gemm, shared.slots, count, shared.stages[0]);
  if (gemm.dependence == Dependence::kInput) {
    ptx::wait_for_predecessor();
    ptx::release_successor();
  }
#pragma unroll
  for (int stage = 0; stage < Shared::kStages - 1; ++stage) {
    if (gemm.layout.steps > stage * kShape.stage_steps()) token_loader.load_next(stage * kStageBytes);
    ptx::commit_copies();
  }
  if (slot >= 0)
    shared.slot_weights[thread_index()] = gemm.weighted ? weight_of_slot(gemm.routing, slot) : 1.0F;

  WarpTile<kShape, Decoder> warp_tile(shared.stages[0], warp_index(), lane_index());
  const int groups = ceil_div(count, kTokenGroup);
  uint32_t ready = 0;
  uint32_t vacant = (Shared::kStages - 1) * kStageBytes;
#pragma unroll 1
  for (int steps = gemm.layout.steps; steps > 0; steps -= kShape.stage_steps()) {
    ptx::wait_copies<Shared::kStages - 2>();
    __syncthreads();
    const int unloaded = steps - (Shared::kStages - 1) * kShape.stage_steps();
    if (unloaded > 0) {
      weight_loader.load_next(vacant, unloaded);
      token_loader.load_next(vacant);
    }
    ptx::commit_copies();
    warp_tile.multiply(ready, groups);
    vacant = ready;
    ready = ready == (Shared::kStages - 1) * kStageBytes ? 0 : ready + kStageBytes;
  }

  if (warp_tile.reduce_along_k(shared)) warp_tile.store(gemm, shared, first_strip * kStripRows, count);
  if constexpr (kShape.can_sum()) {
    if (gemm.arrivals != nullptr && !gemm.gated) {
      sum_if_last<Decoder::kType>(gemm, first_strip, count, thread_index(), kShape.threads(), shared.arrived,
                                  [] { __syncthreads(); });
    }
  }
  if (gemm.dependence == Dependence::kNothing && block == 0) ptx::wait_for_predecessor();
}

}  // namespace billfish::cuda::sm80
