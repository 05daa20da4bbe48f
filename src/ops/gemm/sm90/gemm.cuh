// The grouped GEMM on wgmma, for prepared weights: persistent and warp-specialised. Weights are the wgmma's A
// operand; tokens are its N, chosen at run time for each tile. Every accumulator runs over all of k in order,
// whatever the tile, so a token's bits do not depend on the other tokens.
//
// Tile:     1 to 4 row blocks (64 weight rows each) by one expert's tile of tokens. A work tile is one or
//           more such passes over the same tokens. CTAs take them by atomic counter, or round-robin.
// Warps:    1 to 4 consumer warpgroups, each with its own row blocks, run one of mainloop_*.cuh and the
//           epilogue. The last warpgroup produces (producers.cuh): warp 0 schedules, warp 1 loads weights by
//           cp.async.bulk, and warps 2 and 3 gather tokens and their scales by cp.async.
// Barriers: one mbarrier pipeline of two work tiles, and one of operand stages.
//           header_full  scheduler -> weight warp    the work tile's expert and row blocks are known
//           slots_full   scheduler -> gather warps   so are its tokens
//           work.full    scheduler -> consumers      the expert's header and trailer have been read
//           work.empty   all others -> scheduler
//           stage.full   weight warp (expect_tx) and 64 gather threads -> consumers
//           stage.empty  every consumer thread -> weight and gather warps
//           Consumer i's epilogue uses named barrier 1 + i.
#pragma once

#include "cuda/pipeline/global.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/gemm/sm90/epilogue.cuh"
#include "ops/gemm/sm90/mainloop_a16.cuh"
#include "ops/gemm/sm90/mainloop_fp8.cuh"
#include "ops/gemm/sm90/mainloop_int4.cuh"
#include "ops/gemm/sm90/mainloop_mxfp4_a8.cuh"
#include "ops/gemm/sm90/producers.cuh"
#include "ops/gemm/sum.cuh"

namespace billfish::cuda::sm90 {

template <TileShape kShape, bool kFp8, typename Packed>
class Consumer {
 public:
  using Shared = SharedStorage<kShape, kFp8, Packed>;

  __device__ __forceinline__ Consumer(const GemmArguments& gemm, Shared& shared, int index)
      : gemm_(gemm),
        shared_(shared),
        addresses_(shared),
        index_(index),
        writer_(gemm, shared.staging[index], index) {}

  __device__ __forceinline__ void run() {
    for (uint32_t number = 0;; ++number) {
      const PipelineState<kWorkStages> work_stage(number);
      work_stage.wait_full(addresses_.work_full());
      const auto& work = shared_.work_tiles[work_stage.index()];
      if (uniform(work.header.count) == 0) return;
      for (int first = uniform(work.header.first_row_block); first < uniform(work.header.end_row_block);
           first += kShape.row_blocks()) {
        const int own = first + index_ * kShape.consumer_row_blocks;
        if (own < uniform(work.header.end_row_block)) {
          compute_row_blocks(work, own);
        } else {
          skip_pass(uniform(work.header.stages));
        }
      }
      ptx::mbarrier_arrive(work_stage.barrier(addresses_.work_empty()));
    }
  }

 private:
  using A16Loop = std::conditional_t<Packed::kPromotes, Int4Mainloop<kShape>, A16Mainloop<kShape, Packed>>;
  using Loop = std::conditional_t<kIsE4m3<Packed>, Fp8Mainloop<kShape, Packed>,
                                  std::conditional_t<kFp8, Mxfp4A8Mainloop<kShape>, A16Loop>>;
  using Writer = RowBlockWriter<kShape.tokens, kShape.staged_tokens, kFp8, Packed>;

  // ptxas keeps all that derives from threadIdx in registers throughout, and A8 MXFP4 has none to spare.
  static __device__ __forceinline__ unsigned consumer_thread() {
    return kFp8 && !kIsE4m3<Packed> ? fresh_thread_index() : threadIdx.x;
  }

  __device__ __forceinline__ void compute_row_blocks(const WorkTile<kShape.tokens>& work, int first) {
    unsigned thread = consumer_thread();
    RowConstants<Packed> constants[kShape.consumer_row_blocks];
#pragma unroll
    for (int i = 0; i < kShape.consumer_row_blocks; ++i) {
      if (i > 0 && first + i >= work.header.end_row_block) break;
      constants[i] = {gemm_.layout, work.header.weights,
                      (first + i) * kRowBlockRows + Writer::lane_row(thread)};
    }
    float acc[kShape.consumer_row_blocks][kShape.tokens / 2] = {};
    Loop(addresses_, stage_, index_, thread).run(gemm_, work.header, acc);
    thread = consumer_thread();
    for_each_while<kShape.consumer_row_blocks>([&](auto i) {
      finish_row_block(work, first + i, acc[i], constants[i], thread);
      return first + i + 1 < work.header.end_row_block;
    });
  }

  __device__ __forceinline__ void finish_row_block(const WorkTile<kShape.tokens>& work, int row_block,
                                                   const float (&acc)[kShape.tokens / 2],
                                                   const RowConstants<Packed>& constants, unsigned thread) {
    if (gemm_.gated) {
      writer_.template write<true>(acc, work, row_block, constants, thread);
    } else {
      writer_.template write<false>(acc, work, row_block, constants, thread);
    }
    if constexpr (kShape.can_sum()) {
      if (gemm_.arrivals != nullptr && !gemm_.gated) sum_row_block(row_block, work.header.count);
    }
  }

  __device__ __forceinline__ void sum_row_block(int row_block, int count) {
    const auto barrier = [&] { writer_.synchronize(); };
    if (kFp8 && gemm_.output_dtype == BILLFISH_F16) {
      sum_if_last<BILLFISH_F16>(gemm_, row_block, count, thread_index(), kWarpgroup, shared_.arrived,
                                barrier);
    } else {
      sum_if_last<BILLFISH_BF16>(gemm_, row_block, count, thread_index(), kWarpgroup, shared_.arrived,
                                 barrier);
    }
  }

  // A consumer with no row block in this pass still has to release its stages.
  __device__ __forceinline__ void skip_pass(int stages) {
#pragma unroll 1
    for (; stages > 0; --stages, stage_.advance()) {
      stage_.wait_full(addresses_.stage_full());
      ptx::mbarrier_arrive(stage_.barrier(addresses_.stage_empty()));
    }
  }

  const GemmArguments& gemm_;
  Shared& shared_;
  SharedAddresses<Shared> addresses_;
  int index_;
  Writer writer_;
  PipelineState<Shared::kStages> stage_;
};

template <size_t kTile, bool kFp8, typename Packed>
inline constexpr TileShape kShapeOf = kTilesFor<kFp8, Packed>[kTile];

template <size_t kTile, bool kFp8, typename Packed>
__global__ void __launch_bounds__(kShapeOf<kTile, kFp8, Packed>.threads(),
                                  kShapeOf<kTile, kFp8, Packed>.resident)
    gemm_kernel(const __grid_constant__ KernelArguments arguments) {
  constexpr TileShape kShape = kShapeOf<kTile, kFp8, Packed>;
  using Shared = SharedStorage<kShape, kFp8, Packed>;
  static_assert(sizeof(Shared) <= kShape.shared_bytes() && Shared::kStages >= 3);
  const GemmArguments& gemm = arguments.gemm;
  auto& shared = ptx::shared_storage<Shared>();
  shared.initialize_barriers();
  __syncthreads();
  prefetch_share(gemm.prefetch);
  if (gemm.pdl == Pdl::kEverything) ptx::pdl_wait();
  if (gemm.pdl != Pdl::kInput) ptx::pdl_fence_and_launch_dependents();

  const int warp = warp_index();
  if (warp / kWarpgroupWarps < kShape.consumers) {
    if constexpr (kShape.moves_registers()) ptx::setmaxnreg_inc<kShape.consumer_registers()>();
    if (gemm.arrivals != nullptr && gemm.gated && block_index() == 0 && warp == 0) {
      clear_arrivals(gemm, lane_index(), kWarp);
    }
    Consumer<kShape, kFp8, Packed>(gemm, shared, kShape.consumers == 1 ? 0 : warp / kWarpgroupWarps).run();
  } else {
    if constexpr (kShape.moves_registers()) ptx::setmaxnreg_dec<kShape.producer_registers>();
    if (warp % kWarpgroupWarps == 0) {
      schedule_work(arguments, shared);
    } else if (warp % kWarpgroupWarps == 1) {
      load_weights(gemm, shared);
    } else {
      gather_tokens(gemm, shared, thread_index() % kGatherThreads);
    }
  }
}

// With a short k, a work tile gets several passes, so that it takes longer than scheduling the next one.
inline int passes_per_work_tile(const GemmArguments& gemm, const TileShape& shape, int64_t blocks) {
  constexpr int kWantedSteps = 32;
  constexpr int kMinWorkTilesPerBlock = 6;
  const int64_t passes = int64_t{gemm.tile_count} * ceil_div(gemm.layout.row_blocks, shape.row_blocks());
  const int64_t allowed = passes / (blocks * kMinWorkTilesPerBlock);
  return static_cast<int>(std::max<int64_t>(1, std::min<int64_t>(allowed, kWantedSteps / gemm.layout.steps)));
}

template <bool kFp8, typename Packed>
void launch_gemm(const Stream& stream, size_t tile, const GemmArguments& gemm) {
  const TileShape shape = kTilesFor<kFp8, Packed>[tile];
  const int64_t resident = int64_t{stream.device.processors} * shape.resident;
  const int work_row_blocks = shape.row_blocks() * passes_per_work_tile(gemm, shape, resident);
  const KernelArguments arguments{gemm, work_row_blocks, ceil_div(gemm.layout.row_blocks, work_row_blocks)};
  const int64_t work_tiles = int64_t{gemm.tile_count} * arguments.work_columns;
  with_index<kTilesFor<kFp8, Packed>.size()>(tile, [&](auto index) {
    constexpr size_t kTile = decltype(index)::value;
    const Grid grid{std::min(work_tiles, resident), shape.threads(),
                    sizeof(SharedStorage<kShapeOf<kTile, kFp8, Packed>, kFp8, Packed>)};
    launch<gemm_kernel<kTile, kFp8, Packed>>(stream, grid, arguments);
  });
}

}  // namespace billfish::cuda::sm90
