// The grouped GEMM on wgmma: persistent and warp-specialised. Weights are the MMA's A operand, decoded in
// registers; tokens are its N, chosen for each tile.
//
// A stage is several groups of MMAs, and one is decoded while the one before it runs. Every sum runs over all
// of k in order, whatever the tile, so a token's bits do not depend on the other tokens.
#pragma once

#include "cuda/decode.cuh"
#include "cuda/dispatch.cuh"
#include "cuda/launch.cuh"
#include "cuda/prefetch.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/producers.cuh"
#include "cuda/sum.cuh"

namespace billfish::cuda::sm90 {

template <TileShape kShape, bool kFp8, typename Slab>
class Consumer {
 public:
  using Shared = SharedStorage<kShape, kFp8, Slab>;

  __device__ __forceinline__ Consumer(const GemmArguments& gemm, Shared& shared, int index)
      : gemm_(gemm),
        shared_(shared),
        addresses_(shared),
        index_(index),
        writer_(gemm, shared.staging[index], index) {}

  __device__ __forceinline__ void run() {
    for (RingCursor<kUnits> cursor;; cursor.advance()) {
      cursor.wait_until_filled(addresses_.unit_ready());
      const auto& unit = shared_.units[cursor.index()];
      if (uniform(unit.header.count) == 0) return;
      for (int first = uniform(unit.header.first_strip); first < uniform(unit.header.end_strip);
           first += kShape.consumers) {
        if (first + index_ < uniform(unit.header.end_strip)) {
          compute_strip(unit, first + index_);
        } else {
          skip_pass(uniform(unit.header.stages));
        }
      }
      ptx::arrive(cursor.barrier(addresses_.unit_done()));
    }
  }

 private:
  // ptxas refuses an instruction that outgrows the registers at launch, so the widest tiles take two.
  static constexpr int kWidestMma = kShape.tokens > 192 ? kShape.tokens / 2 : kShape.tokens;
  // Each width is a loop to compile. NVFP4's wide tiles have half as many, for four idle columns on average.
  static constexpr int kWidthStep = kIsNvfp4<Slab> && kShape.tokens > 32 ? 2 * kTokenGroup : kTokenGroup;

  using ExactDecoder = DecoderFor<kIsNvfp4<Slab> ? BILLFISH_NVFP4 : BILLFISH_MXFP4, BILLFISH_BF16, 1>;
  using Sums = float[kShape.tokens / 2];
  using Group = Fragment[kShape.group_pairs][2];
  static constexpr int kGroups = 2 * kShape.lines / kShape.group_pairs;  // a line takes four MMAs
  using Writer = StripWriter<kShape.tokens, kShape.staged_tokens, kFp8, Slab>;

  __device__ __forceinline__ void compute_strip(const Unit<kShape.tokens>& unit, int strip) {
    const RowConstants constants(gemm_.layout, unit.header.weights, strip * kStripRows + Writer::lane_row());
    const int stages = uniform(unit.header.stages);
    Sums sums = {};
    if (kFp8 && uniform(unit.header.folded) == 0) {
      multiply<kShape.tokens, false>(sums, stages);  // rare, so one width serves
    } else {
      with_width<1, kShape.tokens / kWidthStep>(
          ceil_div(uniform(unit.header.count), kWidthStep),
          [&](auto steps) { multiply<decltype(steps)::value * kWidthStep, kFp8>(sums, stages); });
    }
    if (gemm_.gated) {
      writer_.template write<true>(sums, unit, strip, constants);
    } else {
      writer_.template write<false>(sums, unit, strip, constants);
    }
    if constexpr (kShape.can_sum()) {
      if (gemm_.arrivals != nullptr && !gemm_.gated) sum_strip(strip, unit.header.count);
    }
  }

  __device__ __forceinline__ void sum_strip(int strip, int count) {
    const auto barrier = [&] { writer_.synchronize(); };
    if (kFp8 && gemm_.output_dtype == BILLFISH_F16) {
      sum_if_last<BILLFISH_F16>(gemm_, strip, count, thread_index(), kWarpgroup, shared_.arrived, barrier);
    } else {
      sum_if_last<BILLFISH_BF16>(gemm_, strip, count, thread_index(), kWarpgroup, shared_.arrived, barrier);
    }
  }

  // No MMA is in flight from one turn of the loop to the next. If one were, ptxas would set aside its
  // operands for the whole kernel, and do so for every width.
  template <int kWidth, bool kFolded>
  __device__ __forceinline__ void multiply(Sums& sums, int stages) {
    std::conditional_t<kFolded, FoldedDecoder, ExactDecoder> decoder(
        addresses_.slabs() + index_ * Shared::kStripStageBytes, thread_index() % kWarpgroup / kWarp,
        lane_index());
    Group weights[2];
    const auto begin_stage = [&] {
      stage_.wait_until_filled(addresses_.stage_full());
      decode<kFolded>(decoder, 0, weights[0]);
    };
    begin_stage();
    hold_sums<kWidth>(sums);
#pragma unroll 1
    do {
      start_mmas<kWidth, kFolded>(sums, 0, weights[0]);
#pragma unroll
      for (int group = 1; group < kGroups; ++group) {
        if (group > 1) ptx::wgmma_wait<1>();
        decode<kFolded>(decoder, group, weights[group % 2]);
        start_mmas<kWidth, kFolded>(sums, group, weights[group % 2]);
      }
      const uint32_t empty = stage_.barrier(addresses_.stage_empty());
      stage_.advance();
      ptx::wgmma_wait<1>();
      if (--stages > 0) begin_stage();
      ptx::wgmma_wait<0>();
      arrive_as_warp(empty);
    } while (stages > 0);
    hold_sums<kWidth>(sums);
  }

  template <bool kFolded, typename Decoder>
  __device__ __forceinline__ void decode(Decoder& decoder, int group, Group& weights) const {
    constexpr int kSlabPairs = kFolded ? 1 : 2;
#pragma unroll
    for (int i = 0; i < kShape.group_pairs; ++i) {
      const int pair = group * kShape.group_pairs + i;
      if (pair % kSlabPairs == 0) {
        decoder.load(stage_.index() * Shared::kSlabStageBytes + pair / kSlabPairs * Shared::kSlabBytes);
      }
      if constexpr (!kFolded) decoder.load_block(pair % kSlabPairs);
      decoder.decode(0, weights[i]);
#pragma unroll
      for (int r = 0; r < 8; ++r) ptx::hold(weights[i][r / 4][r % 4]);
    }
  }

  template <int kWidth, bool kFolded>
  __device__ __forceinline__ void start_mmas(Sums& sums, int group, Group& weights) const {
    const uint32_t tokens = addresses_.tokens() % (1 << 18) / kChunkBytes +
                            stage_.index() * (Shared::kTokenStageBytes / kChunkBytes);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * kShape.group_pairs; ++i) {
      const int mma = 2 * group * kShape.group_pairs + i;
      const uint32_t place = tokens + mma / 4 * kShape.tokens * kLineChunks + mma % 4 * 2;
      ptx::Wgmma<std::min(kWidth, kWidestMma)>::template run<kFolded>(sums, weights[i / 2][i % 2], place);
      if constexpr (kWidth > kWidestMma) {
        ptx::Wgmma<kWidth - kWidestMma>::template run<kFolded>(sums + kWidestMma / 2, weights[i / 2][i % 2],
                                                               place + kWidestMma * kLineChunks);
      }
    }
    ptx::wgmma_commit();
  }

  template <int kWidth>
  static __device__ __forceinline__ void hold_sums(float* sums) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) ptx::hold(sums[i]);
  }

  __device__ __forceinline__ void skip_pass(int stages) {
#pragma unroll 1
    for (; stages > 0; --stages, stage_.advance()) {
      stage_.wait_until_filled(addresses_.stage_full());
      arrive_as_warp(stage_.barrier(addresses_.stage_empty()));
    }
  }

  const GemmArguments& gemm_;
  Shared& shared_;
  SharedAddresses<Shared> addresses_;
  int index_;
  Writer writer_;
  RingCursor<Shared::kStages> stage_;
};

template <size_t kTile, bool kFp8, typename Slab>
__global__ void __launch_bounds__(kTiles[kTile].shape.threads(), kTiles[kTile].shape.resident)
    gemm_kernel(const __grid_constant__ KernelArguments arguments) {
  constexpr TileShape kShape = kTiles[kTile].shape_for(kFp8, kIsNvfp4<Slab>);
  using Shared = SharedStorage<kShape, kFp8, Slab>;
  static_assert(sizeof(Shared) <= kShape.shared_bytes() && Shared::kStages >= 3);
  const GemmArguments& gemm = arguments.gemm;
  auto& shared = ptx::shared_storage<Shared>();
  shared.initialize_barriers();
  __syncthreads();
  prefetch_share(gemm.prefetch);
  if (gemm.dependence == Dependence::kEverything) ptx::wait_for_predecessor();
  if (gemm.dependence != Dependence::kInput) ptx::release_successor();

  constexpr int kGroupWarps = kWarpgroup / kWarp;
  const int warp = warp_index();
  if (warp / kGroupWarps < kShape.consumers) {
    ptx::take_registers<kShape.consumer_registers()>();
    if (gemm.arrivals != nullptr && gemm.gated && block_index() == 0 && warp == 0) {
      clear_arrivals(gemm, lane_index(), kWarp);
    }
    Consumer<kShape, kFp8, Slab>(gemm, shared, kShape.consumers == 1 ? 0 : warp / kGroupWarps).run();
  } else {
    ptx::give_up_registers<kShape.producer_registers>();
    if (warp % kGroupWarps == 0) {
      schedule_units(arguments, shared);
    } else if (warp % kGroupWarps == 1) {
      stream_weights(gemm, shared);
    } else {
      gather_tokens(gemm, shared, thread_index() % kGatherThreads);
    }
  }
}

// A short k gives a unit several passes, so that describing the next unit takes less time than doing this
// one.
inline int passes_per_unit(const GemmArguments& gemm, const TileShape& shape, int64_t blocks) {
  constexpr int kWantedSteps = 32;
  constexpr int kMinUnitsPerBlock = 6;
  const int64_t passes = int64_t{gemm.tile_count} * ceil_div(gemm.layout.strips, shape.consumers);
  const int64_t allowed = passes / (blocks * kMinUnitsPerBlock);
  return static_cast<int>(std::max<int64_t>(1, std::min<int64_t>(allowed, kWantedSteps / gemm.layout.steps)));
}

template <bool kFp8, typename Slab>
void launch_gemm(const Queue& queue, size_t tile, const GemmArguments& gemm) {
  const TileShape& shape = kTiles[tile].shape;
  const int64_t resident = int64_t{queue.device.processors} * shape.resident;
  const int unit_strips = shape.consumers * passes_per_unit(gemm, shape, resident);
  const KernelArguments arguments{gemm, unit_strips, ceil_div(gemm.layout.strips, unit_strips)};
  const int64_t units = int64_t{gemm.tile_count} * arguments.tile_units;
  with_index<kTiles.size()>(tile, [&](auto index) {
    constexpr size_t kTile = decltype(index)::value;
    const Grid grid{std::min(units, resident), shape.threads(),
                    sizeof(SharedStorage<kTiles[kTile].shape_for(kFp8, kIsNvfp4<Slab>), kFp8, Slab>)};
    launch<gemm_kernel<kTile, kFp8, Slab>>(queue, grid, arguments);
  });
}

}  // namespace billfish::cuda::sm90
