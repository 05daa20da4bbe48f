// The warps that fill a direct GEMM's stages. Past the last row or the end of k values are zero, and scales
// repeat the last ones.
#pragma once

#include "cuda/sm90/direct/shared.cuh"

namespace billfish::cuda::sm90::in_place {

// One warp streams tokens and weights.
template <TileShape kShape>
__device__ __forceinline__ void stream_values(const KernelArguments& arguments,
                                              SharedStorage<kShape>& shared) {
  using Shared = SharedStorage<kShape>;
  constexpr int kBoxTokens = kShape.box_tokens();
  const SharedAddresses addresses(shared);
  RingCursor<Shared::kStages> stage;
  for_each_unit(shared, [&](const Work& unit) {
    const int boxes = ceil_div(uniform(unit.tokens), kBoxTokens);
    const uint64_t policy = ptx::cache_policy(uniform(unit.read_once) != 0);
    BoxPlace tokens{0, uniform(unit.first_token), uniform(unit.stack)};
    BoxPlace weights{0, uniform(unit.first_row), uniform(unit.group)};
#pragma unroll 1
    for (; tokens.byte < arguments.job.k; stage.advance()) {
      stage.wait_until_vacant(addresses.stage_empty());
      if (ptx::elect_one()) {
        const uint32_t barrier = stage.barrier(addresses.stage_full());
        ptx::arrive_expecting(barrier,
                              sizeof shared.slabs[0] + boxes * kShape.lines * kBoxTokens * kLineBytes);
#pragma unroll
        for (int line = 0; line < Shared::kWeightLines; ++line) {
          ptx::copy_box(
              addresses.slabs() + stage.index() * sizeof shared.slabs[0] + line * sizeof shared.slabs[0][0],
              arguments.weights, {weights.byte + line * kLineBytes, weights.row, weights.stack}, barrier,
              policy);
        }
#pragma unroll
        for (int i = 0; i < kShape.lines * kShape.tokens / kBoxTokens; ++i) {
          const int box = i / kShape.lines;
          const int line = i % kShape.lines;
          if (box >= boxes) break;
          const uint32_t to = addresses.tokens() + stage.index() * sizeof shared.tokens[0] +
                              (line * kShape.tokens + box * kBoxTokens) * kLineBytes;
          const BoxPlace from{tokens.byte + line * kLineBytes, tokens.row + box * kBoxTokens, tokens.stack};
          if (kShape.mxfp4 || arguments.team == 1) {
            ptx::copy_box(to, arguments.tokens, from, barrier);
          } else if (box % 2 == block_index() % 2) {
            ptx::copy_box_to_pair(to, arguments.tokens, from, barrier);
          }
        }
      }
      tokens.byte += kShape.lines * kLineBytes;
      weights.byte += Shared::kWeightLines * kLineBytes;
    }
  });
  outlast_partner(arguments.team, stage, addresses.stage_empty());
}

// Two warps take stages in turn, and leave their scales as floats, a word at a time so that any strides will
// do.
template <TileShape kShape>
class ScaleGatherer {
 public:
  using Shared = SharedStorage<kShape>;
  using Scales = typename Shared::Scales;

  __device__ __forceinline__ ScaleGatherer(const direct::Gemm& job, Shared& shared)
      : job_(job), shared_(shared) {}

  __device__ __forceinline__ void run(bool has_turn) {
    const SharedAddresses addresses(shared_);
    RingCursor<Shared::kStages> stage;
    for_each_unit(shared_, [&](const Work& unit) {
#pragma unroll 1
      for (int column = 0; column < job_.k;
           column += kShape.lines * kLineDepth, stage.advance(), has_turn = !has_turn) {
        if (!has_turn) continue;
        stage.wait_until_vacant(addresses.stage_empty());
        Scales& scales = shared_.scales[stage.index()];
        if constexpr (!kShape.mxfp4) gather_weights(unit, column, scales);
#pragma unroll 1
        for (int first = 0; first << job_.input.block_shift() < kShape.lines * kLineDepth;
             first += kShape.lines)
          gather_tokens(unit, column + (first << job_.input.block_shift()), scales.tokens + first);
        ptx::arrive_after_copies(stage.barrier(addresses.stage_full()));
        ptx::arrive(stage.barrier(addresses.stage_full()));
      }
    });
    ptx::wait_for_all_copies();
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int clamped(int column) const {
    return min(column, static_cast<int>(job_.k) - 1);
  }

  __device__ __forceinline__ void gather_weights(const Work& unit, int first_column, Scales& scales) const {
    constexpr int kBlocks = kShape.rows / dense::kScaleRows;
    if (lane_index() >= kShape.lines * kBlocks) return;
    const int line = lane_index() / kBlocks;
    const int block = lane_index() % kBlocks;
    const int column = clamped(first_column + line * kLineDepth);
    const int row = min(unit.first_row + block * dense::kScaleRows, static_cast<int>(job_.n) - 1);
    const uint32_t* word = job_.weights.word_of(job_.weights.row_scales(unit.group, row), column);
    float& to = scales.weights[line][block][0];
    if (job_.weights.scales_dtype == BILLFISH_F32)
      return ptx::copy_word_async(ptx::shared_address(&to), word);
    to = job_.weights.scale_in(*word, column);
  }

  // Of kShape.lines blocks.
  __device__ __forceinline__ void gather_tokens(const Work& unit, int first_column,
                                                float (*to)[kShape.tokens]) const {
    constexpr int kRounds = ceil_div(kShape.tokens, kWarp);
    constexpr int kWords = kShape.lines * kRounds;
    if (lane_index() >= kShape.tokens) return;
    const direct::Operand& input = job_.input;
    const uint8_t* rows = input.row_scales(unit.stack, 0) + unit.first_token * input.scales_row_stride;
    const int last = unit.tokens - 1;
    const auto column = [&](int i) { return clamped(first_column + (i / kRounds << input.block_shift())); };
    const auto source = [&](int i) {
      return input.word_of(rows + min(i % kRounds * kWarp + lane_index(), last) * input.scales_row_stride,
                           column(i));
    };
    const int place = kShape.mxfp4 ? scale_place(lane_index()) : lane_index();
    const auto target = [&](int i) { return &to[i / kRounds][i % kRounds * kWarp + place]; };
    if (input.scales_dtype == BILLFISH_F32) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) ptx::copy_word_async(ptx::shared_address(target(i)), source(i));
      return;
    }
    uint32_t words[kWords];
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = *source(i);
#pragma unroll
    for (int i = 0; i < kWords; ++i) *target(i) = input.scale_in(words[i], column(i));
  }

  const direct::Gemm& job_;
  Shared& shared_;
};

}  // namespace billfish::cuda::sm90::in_place
