// A consumer of the dense kernel. Tokens are the rows of its wgmma, so a lane has two tokens' scales to
// apply, and ends with runs of eight consecutive outputs that it stores as they are.
#pragma once

#include "cuda/dispatch.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/sm90/dense/shared.cuh"
#include "cuda/sm90/operands.cuh"

namespace billfish::cuda::sm90::dense {

template <TileShape kShape, bool kGated>
class Consumer {
 public:
  using Shared = SharedStorage<kShape>;

  __device__ __forceinline__ Consumer(const KernelArguments& arguments, Shared& shared, int index)
      : arguments_(arguments), addresses_(shared), first_token_(index * kShape.passes * kPassTokens) {}

  __device__ __forceinline__ void run() {
    for_each_tile<kShape>(arguments_, [&](int first_token, int first_strip) {
      Sums sums[kShape.passes] = {};
      multiply(sums);
      if (kGated || arguments_.gemm.output_dtype == BILLFISH_BF16) {
        store<BILLFISH_BF16>(sums, first_token, first_strip);
      } else if constexpr (!kGated) {
        store<BILLFISH_F16>(sums, first_token, first_strip);
      }
    });
  }

 private:
  using Scales = typename Shared::Scales;
  static constexpr int kWidth = kShape.strips * kStripRows;
  static constexpr int kPairs = 2 * kShape.strips;  // of panels
  static constexpr int kHalves = kGated ? 2 : 1;    // with scales of their own
  using Sums = float[kWidth / 2];                   // [pair][panel][half][token][2 g]
  using Factors = float[kPairs][kHalves][2];        // the last is the token

  // The first of this lane's two tokens in the tile. The other is 8 further.
  [[nodiscard]] __device__ __forceinline__ int lane_token(int pass) const {
    return first_token_ + pass * kPassTokens + thread_index() % kWarpgroup / kWarp * 16 + lane_index() / 4;
  }

  __device__ __forceinline__ void multiply(Sums (&sums)[kShape.passes]) {
    Sums partial[kShape.lines] = {};
    stage_.wait_until_filled(addresses_.stage_full());
#pragma unroll 1
    for (int left = arguments_.gemm.layout.steps; left > 0; left -= kShape.lines) {
      RingCursor<Shared::kStages> next = stage_;
      next.advance();
#pragma unroll
      for (int pass = 0; pass < kShape.passes; ++pass) {
        const bool last = pass == kShape.passes - 1;
        Factors factors[kShape.lines];
#pragma unroll
        for (int line = 0; line < kShape.lines; ++line) load_factors(factors[line], pass, line);
#pragma unroll
        for (int line = 0; line < kShape.lines; ++line) start_mmas(partial[line], pass, line);
        // Behind the MMAs, this costs nothing.
        if (last && left > kShape.lines) next.wait_until_filled(addresses_.stage_full());
        for_each_while<kShape.lines>([&](auto line) {
          ptx::wgmma_wait<kShape.lines - 1 - decltype(line)::value>();
          hold_sums<kWidth>(partial[line]);
          if (last && line == kShape.lines - 1) release_stage();
#pragma unroll
          for (int i = 0; i < kWidth / 2; ++i) {
            sums[pass][i] =
                fmaf(partial[line][i], factors[line][i / 16][i / 4 % kHalves][i / 2 % 2], sums[pass][i]);
          }
          return true;
        });
      }
      stage_ = next;
    }
  }

  __device__ __forceinline__ void start_mmas(Sums& partial, int pass, int line) const {
    const uint32_t place = stage_.index() * kShape.lines + line;
    const uint32_t tokens = wgmma_place(addresses_.tokens()) +
                            place * (Shared::kTokenLineBytes / kChunkBytes) +
                            (first_token_ + pass * kPassTokens) * kLineChunks;
    const uint32_t weights = wgmma_place(addresses_.slabs()) + place * (Shared::kSlabLineBytes / kChunkBytes);
    hold_sums<kWidth>(partial);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      ptx::Wgmma<kWidth>::run_from_shared(partial, tokens + i * 2, weights + i * 2, i > 0);
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void load_factors(Factors& factors, int pass, int line) const {
    const uint32_t scales = addresses_.scales(stage_.index());
    uint32_t tokens[2][1];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      ptx::load_shared(tokens[i], scales + offsetof(Scales, tokens) +
                                      (line * kShape.tokens() + lane_token(pass) + i * 8) * sizeof(float));
    }
#pragma unroll
    for (int strip = 0; strip < kShape.strips; ++strip) {
      uint32_t weights[4];
      ptx::load_shared(weights, scales + (line * kShape.strips + strip) * sizeof weights);
#pragma unroll
      for (int i = 0; i < 4 * kHalves; ++i) {
        const int pair = i / (2 * kHalves);
        const int half = i / 2 % kHalves;
        float& factor = factors[strip * 2 + pair][half][i % 2];
        factor = float_from_bits(weights[pair * 2 + half]) * float_from_bits(tokens[i % 2][0]);
        ptx::hold(factor);  // so that it is ready before the MMAs are
      }
    }
  }

  __device__ __forceinline__ void release_stage() const {
    __syncwarp();
    if (lane_index() < arguments_.team)
      ptx::arrive_in_cluster(stage_.barrier(addresses_.stage_empty()), lane_index());
  }

  template <DType kType>
  __device__ __forceinline__ void store(const Sums (&sums)[kShape.passes], int first_token,
                                        int first_strip) const {
    const GemmArguments& gemm = arguments_.gemm;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const int row = first_strip * kStripRows + strip_row(2 * pair, lane_index() % 4 * 2, 0);
      if (row >= gemm.layout.rows) return;
      float bias[8] = {};
#pragma unroll
      for (int i = 0; i < 8 && gemm.layout.has_bias; ++i)
        bias[i] = reinterpret_cast<const float*>(gemm.weights + gemm.layout.bias_offset)[row + i];
#pragma unroll
      for (int own = 0; own < 2 * kShape.passes; ++own) {
        const int token = first_token + lane_token(own / 2) + own % 2 * 8;
        if (token >= gemm.slots) break;
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i)
          values[i] = sums[own / 2][pair * 16 + i % 4 * 4 + own % 2 * 2 + i / 4] + bias[i];
        store_run<kType>(values, reinterpret_cast<uint16_t*>(gemm.output + token * gemm.output_stride), row);
      }
    }
  }

  template <DType kType>
  __device__ __forceinline__ void store_run(const float (&values)[8], uint16_t* output, int row) const {
    const GemmArguments& gemm = arguments_.gemm;
    if constexpr (kGated) {
      const auto gated = [&](int i) { return apply_gating(gemm.gating, values[2 * i], values[2 * i + 1]); };
      *reinterpret_cast<uint64_t*>(output + row / 2) = ptx::round_to_pair<kType>(gated(0), gated(1)) |
                                                       uint64_t{ptx::round_to_pair<kType>(gated(2), gated(3))}
                                                           << 32;
    } else {
      Words4 pairs{};
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs.word[i] = ptx::round_to_pair<kType>(values[2 * i], values[2 * i + 1]);
      if (row + 8 <= gemm.layout.rows &&
          (reinterpret_cast<uintptr_t>(gemm.output) | gemm.output_stride) % sizeof pairs == 0) {
        *reinterpret_cast<Words4*>(output + row) = pairs;
        return;
      }
#pragma unroll 1
      for (int i = 0; i < min(8, gemm.layout.rows - row); ++i) {
        const uint32_t low = i % 4 < 2 ? pairs.word[0] : pairs.word[1];
        const uint32_t high = i % 4 < 2 ? pairs.word[2] : pairs.word[3];
        output[row + i] = static_cast<uint16_t>((i < 4 ? low : high) >> i % 2 * 16);
      }
    }
  }

  const KernelArguments& arguments_;
  SharedAddresses<Shared> addresses_;
  int first_token_;  // in the tile
  RingCursor<Shared::kStages> stage_;
};

}  // namespace billfish::cuda::sm90::dense
