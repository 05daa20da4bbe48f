// The three roles of the producer warpgroup. Each runs ahead of the consumers as far as its pipeline allows.
#pragma once

#include "ops/gemm/sm90/shared.cuh"
#include "ops/gemm/token_tiles.cuh"

namespace billfish::cuda::sm90 {

struct KernelArguments {
  GemmArguments gemm;
  int work_row_blocks;  // a multiple of the tile's
  int work_columns;
};

// The scheduler warp takes work tiles and describes them in shared memory, so that no other warp waits for
// the chain of dependent loads from tile to expert to slots.
template <TileShape kShape, bool kFp8, typename Packed>
__device__ __forceinline__ void schedule_work(const KernelArguments& arguments,
                                              SharedStorage<kShape, kFp8, Packed>& shared) {
  const GemmArguments& gemm = arguments.gemm;
  const SharedAddresses addresses(shared);
  PipelineState<kWorkStages> work_stage;
  for (int number = block_index(); number / arguments.work_columns < gemm.tile_count;) {
    const TileFinder tile(gemm, number / arguments.work_columns, kShape.tokens);
    if (tile.count() == 0 && gemm.source == TileSource::kGrouped) break;
    if (tile.count() > 0) {
      auto& work = shared.work_tiles[work_stage.index()];
      const uint8_t* weights = gemm.weights + gemm.expert_bytes * tile.expert();
      // These loads may miss L2, so they are issued first and used last, once weights and tokens are on their
      // way.
      const uint64_t header_word =
          gemm.gated ? 0 : reinterpret_cast<const uint64_t*>(&header_of(gemm, weights))[lane_index() % 2];
      const uint8_t correlated_signs = kFp8 ? trailer_of(gemm.layout, weights).has_correlated_signs : 0;
      const uint8_t scale_types = Packed::kTypedScales ? trailer_of(gemm.layout, weights).scale_types : 0;
      if (lane_index() == 0) {
        const int first_row_block = number % arguments.work_columns * arguments.work_row_blocks;
        const bool a8 =
            kIsE4m3<Packed> || (kFp8 && trailer_of(gemm.layout, weights).packing != Packing::kExact);
        work.header = {
            .weights = weights,
            .first_row_block = first_row_block,
            .end_row_block = min(first_row_block + arguments.work_row_blocks, gemm.layout.row_blocks),
            .count = tile.count(),
            .stages = a8 ? ceil_div(gemm.layout.steps, packed_blocks_per_stage<Packed>(kShape, true))
                         : ceil_div(gemm.layout.steps, packed_blocks_per_stage<Packed>(kShape, false)),
            .input_stride = a8 ? gemm.quantized.stride : gemm.input_stride,
            .a8 = a8,
            .read_once = tile.is_only()};
        ptx::mbarrier_arrive(work_stage.barrier(work_header_full(addresses)));
      }
      if (Packed::kGlobalScale && lane_index() < 2) {
        work.global_factors[lane_index()] = trailer_of(gemm.layout, weights).global_factors[lane_index()];
      }
#pragma unroll 1
      for (int token = lane_index(); token < tile.count(); token += kWarp) {
        const int slot = tile.slot(token);
        work.slots[token] = slot;
        work.input_rows[GatherOrder<kShape.tokens>::index(token)] = slot / gemm.slots_per_input_row;
        work.slot_weights[token] = gemm.weighted ? weight_of_slot(gemm.routing, slot) : 1.0F;
      }
      ptx::mbarrier_arrive(work_stage.barrier(work_slots_full(addresses)));
      if (kFp8 && lane_index() == 0) work.header.correlated_signs = correlated_signs != 0;
      if (Packed::kTypedScales && lane_index() == 0) work.header.scale_types = scale_types;
      const uint64_t wanted_word = lane_index() % 2 == 0 ? kHeaderMagic : gemm.layout_hash;
      if (!gemm.gated && __ballot_sync(kAllLanes, header_word != wanted_word) != 0) {
#pragma unroll 1
        for (int token = lane_index(); token < tile.count(); token += kWarp) work.slot_weights[token] = NAN;
      }
      ptx::mbarrier_arrive(work_stage.barrier(addresses.work_full()));
      work_stage.advance();
      work_stage.wait_empty(addresses.work_empty());
    }
    if (gemm.work_counter != nullptr)
      number = __shfl_sync(kAllLanes, lane_index() == 0 ? atomicAdd(gemm.work_counter, 1) : 0, 0);
    number += static_cast<int>(gridDim.x);
  }
  if (lane_index() == 0) {
    shared.work_tiles[work_stage.index()].header.count = 0;
    ptx::mbarrier_arrive(work_stage.barrier(work_header_full(addresses)));
  }
  ptx::mbarrier_arrive(work_stage.barrier(work_slots_full(addresses)));
  ptx::mbarrier_arrive(work_stage.barrier(addresses.work_full()));
}

// One thread issues a stage's bulk copies: `bytes` of each of `row_blocks` row blocks. Past the end of k the
// tokens are zero, so any finite weights will do, and the stage's first are repeated.
template <TileShape kShape, bool kFp8, typename Packed>
__device__ __forceinline__ void load_weight_stage(
    const SharedAddresses<SharedStorage<kShape, kFp8, Packed>>& addresses, int stage, uint32_t barrier,
    uint64_t policy, const uint8_t* from, int row_blocks, int row_block_bytes, int bytes, int stage_bytes) {
  using Shared = SharedStorage<kShape, kFp8, Packed>;
  const auto copy = [&](uint32_t to, int pitch, const uint8_t* first, int count) {
#pragma unroll
    for (int row_block = 0; row_block < kShape.row_blocks(); ++row_block, first += row_block_bytes) {
      if (row_block > 0 && row_block >= row_blocks) break;
      ptx::cp_async_bulk(to + row_block * pitch, first, count, barrier, policy);
    }
  };
  const uint32_t to = addresses.weights() + stage * Shared::kWeightStageBytes;
  ptx::mbarrier_arrive_expect_tx(barrier, row_blocks * stage_bytes);
  if constexpr (kIsE4m3<Packed>) {
    constexpr int kScaleBytes = sizeof(PackedE4m3::scales);
#pragma unroll
    for (int k_block = 0; k_block < kShape.k_blocks; ++k_block) {
      const uint8_t* packed =
          from + (k_block * static_cast<int>(sizeof(Packed)) < bytes ? k_block * sizeof(Packed) : 0);
      copy(to + k_block * Shared::kPackedBytes, Shared::kRowBlockStageBytes, packed, Shared::kPackedBytes);
      copy(addresses.scales(stage) + k_block * kScaleBytes, kShape.k_blocks * kScaleBytes,
           packed + Shared::kPackedBytes, kScaleBytes);
    }
  } else {
    copy(to, Shared::kRowBlockStageBytes, from, bytes);
    if constexpr (Shared::kRowBlockStageBytes > Shared::kPackedBytes) {
#pragma unroll 1
      for (; bytes < stage_bytes; bytes += Shared::kPackedBytes)
        copy(to + bytes, Shared::kRowBlockStageBytes, from, Shared::kPackedBytes);
    }
  }
}

// One warp loads the weights. They do not depend on the previous kernel, so they can load while it runs. A
// bulk copy takes uniform operands, and is several times slower to issue unless ptxas can see that they are.
template <TileShape kShape, bool kFp8, typename Packed>
__device__ __forceinline__ void load_weights(const GemmArguments& gemm,
                                             SharedStorage<kShape, kFp8, Packed>& shared) {
  using Shared = SharedStorage<kShape, kFp8, Packed>;
  const SharedAddresses addresses(shared);
  constexpr int kPackedBytes = sizeof(Packed);
  const int row_block_bytes = gemm.layout.steps * kPackedBytes;
  PipelineState<Shared::kStages> stage;
  for (PipelineState<kWorkStages> work_stage;; work_stage.advance()) {
    work_stage.wait_full(work_header_full(addresses));
    const WorkHeader& work = shared.work_tiles[work_stage.index()].header;
    if (uniform(work.count) == 0) return;
    const int stage_bytes =
        packed_blocks_per_stage<Packed>(kShape, kFp8 && uniform(work.a8) != 0) * kPackedBytes;
    const uint64_t policy = ptx::cache_policy(uniform(work.read_once) != 0);
    const uint8_t* weights = uniform(work.weights);
    const int end_row_block = uniform(work.end_row_block);
    for (int first = uniform(work.first_row_block); first < end_row_block; first += kShape.row_blocks()) {
      const int row_blocks = min(kShape.row_blocks(), end_row_block - first);
      const uint8_t* from = weights + int64_t{first} * row_block_bytes;
#pragma unroll 1
      for (int left = row_block_bytes; left > 0; left -= stage_bytes, from += stage_bytes, stage.advance()) {
        stage.wait_empty(addresses.stage_empty());
        if (!ptx::elect_one()) continue;
        ptx::fence_async_proxy();  // orders the copies after the consumers' loads from this stage
        load_weight_stage(addresses, stage.index(), stage.barrier(addresses.stage_full()), policy, from,
                          row_blocks, row_block_bytes, min(left, stage_bytes), stage_bytes);
      }
    }
    ptx::mbarrier_arrive(work_stage.barrier(addresses.work_empty()));
  }
}

// A stage's token scales, from k-block `first_group` on. Past the end of k they repeat the last, finite one.
template <TileShape kShape, typename Scales>
__device__ __forceinline__ void gather_scales(const GemmArguments& gemm, const WorkTile<kShape.tokens>& work,
                                              uint32_t scales, int first_group, int count, int thread) {
  const int last_group = gemm.quantized.row_bytes / kSwizzleBytes - 1;
  // Not unrolled where setmaxnreg leaves the producers only 32 registers.
#pragma unroll(kShape.producer_registers < 40 ? 1 : 2)
  for (int first = 0; first < kShape.tokens; first += kGatherThreads) {
    const int token = first + thread;
    if (token >= count) break;
    const int row = work.input_rows[GatherOrder<kShape.tokens>::index(token)];
#pragma unroll
    for (int k_block = 0; k_block < kShape.k_blocks; ++k_block) {
      ptx::cp_async_word(
          scales + offsetof(Scales, tokens) + (k_block * kShape.tokens + scale_index(token)) * sizeof(float),
          gemm.quantized.scale(row, min(first_group + k_block, last_group)));
    }
  }
}

// wgmma may read what cp.async wrote only after a proxy fence. So a gather thread waits for a stage's copies,
// fences, and then arrives at `full`. Meanwhile it keeps about half of the stages in flight.
template <int kStages>
class GatheredStages {
 public:
  __device__ __forceinline__ explicit GatheredStages(Barriers full) : full_(full) {}

  // `stage` is the one whose copies have just started.
  __device__ __forceinline__ void add(const PipelineState<kStages>& stage) {
    ptx::cp_async_commit();
    if (pending_ < kInFlight) {
      ++pending_;
      return;
    }
    ptx::cp_async_wait<kInFlight>();
    ptx::fence_async_proxy();
    ptx::mbarrier_arrive(stage.earlier_barrier(full_, kInFlight));
  }

  __device__ __forceinline__ void finish(const PipelineState<kStages>& next) {
    ptx::cp_async_wait_all();
    ptx::fence_async_proxy();
#pragma unroll 1
    for (; pending_ > 0; --pending_) ptx::mbarrier_arrive(next.earlier_barrier(full_, pending_));
  }

 private:
  static constexpr int kInFlight = std::max((kStages - 1) / 2, 1);

  Barriers full_;
  int pending_ = 0;
};

// Two warps gather the tokens' rows. Rows of the stage past the last token keep stale data: one column of an
// MMA affects no other, and those columns are never stored.
template <TileShape kShape, bool kFp8, typename Packed>
__device__ __forceinline__ void gather_tokens(const GemmArguments& gemm,
                                              SharedStorage<kShape, kFp8, Packed>& shared, int thread) {
  using Shared = SharedStorage<kShape, kFp8, Packed>;
  using Order = GatherOrder<kShape.tokens>;
  constexpr int kStageBytes = kShape.k_blocks * kSwizzleBytes;
  const SharedAddresses addresses(shared);
  const int chunk = thread % kSwizzleChunks;
  const int first_token = thread / kSwizzleChunks;
  const uint32_t first_address =
      ptx::opaque(addresses.tokens() + first_token * kSwizzleBytes + (chunk ^ first_token) * kChunkBytes);
  // Before the loop, so that CTA 0 fences once, and even if it gets no work tile.
  if (gemm.pdl == Pdl::kInput && block_index() == 0) {
    ptx::pdl_wait();
    ptx::pdl_fence_and_launch_dependents();
  }

  PipelineState<Shared::kStages> stage;
  for (PipelineState<kWorkStages> work_stage;; work_stage.advance()) {
    work_stage.wait_full(work_slots_full(addresses));
    auto& work = shared.work_tiles[work_stage.index()];
    const int count = uniform(work.header.count);
    if (count == 0) break;
    if (gemm.pdl == Pdl::kInput) {
      ptx::pdl_wait();
      ptx::pdl_launch_dependents();
    }
    const bool a8 = kFp8 && uniform(work.header.a8) != 0;
    const uint8_t* input = (a8 ? gemm.quantized.values : gemm.input) + chunk * kChunkBytes;
    const uint32_t stride = work.header.input_stride;
    const int row_bytes = a8 ? gemm.quantized.row_bytes : gemm.k * 2;
    const uint32_t rows_address =
        ptx::opaque(ptx::shared_address(work.input_rows + Order::index(first_token)));

    GatheredStages<Shared::kStages> gathered(addresses.stage_full());
    for (int row_blocks = uniform(work.header.end_row_block - work.header.first_row_block); row_blocks > 0;
         row_blocks -= kShape.row_blocks()) {
      const uint8_t* from = input;
#pragma unroll 1
      for (int left = row_bytes; left > 0; left -= kStageBytes, from += kStageBytes, stage.advance()) {
        const uint32_t address = first_address + stage.index() * Shared::kTokenStageBytes;
        stage.wait_empty(addresses.stage_empty());
#pragma unroll
        for (int round = 0; round < kShape.tokens; round += Order::kRoundTokens) {
          if (round > 0 && round >= count) break;
          uint32_t rows[Order::kRoundGroups];
          ptx::load_shared(rows, rows_address + round * sizeof(int));
#pragma unroll
          for (int i = 0; i < Order::kRoundGroups * kShape.k_blocks; ++i) {
            const int k_block = i % kShape.k_blocks;
            const int token = round + i / kShape.k_blocks * kTokenGroup;
            const uint32_t to = address + (k_block * kShape.tokens + token) * kSwizzleBytes;
            const uint8_t* first_row = from + k_block * kSwizzleBytes;
            const bool present = k_block * kSwizzleBytes + chunk * kChunkBytes < left;
            // cp_async_gather is faster, but the widest A16 tiles have no registers for it.
            if constexpr (kFp8) {
              ptx::cp_async_gather(to, first_row, rows[i / kShape.k_blocks], stride, present,
                                   token < count - first_token);
            } else if (token < count - first_token) {
              ptx::cp_async_zfill(to, first_row + uint64_t{rows[i / kShape.k_blocks]} * stride, present);
            }
          }
        }
        if constexpr (kFp8) {
          if (kIsE4m3<Packed> || a8) {
            gather_scales<kShape, typename Shared::Scales>(gemm, work, addresses.scales(stage.index()),
                                                           (gemm.quantized.row_bytes - left) / kSwizzleBytes,
                                                           count, thread);
          }
        }
        if constexpr (kShape.consumers_fence) {
          ptx::cp_async_mbarrier_arrive(stage.barrier(addresses.stage_full()));
        } else {
          gathered.add(stage);
        }
      }
    }
    if constexpr (!kShape.consumers_fence) gathered.finish(stage);
    ptx::mbarrier_arrive(work_stage.barrier(addresses.work_empty()));
  }
  if constexpr (kShape.consumers_fence) ptx::cp_async_wait_all();
  if (block_index() == 0) ptx::pdl_wait();
}

}  // namespace billfish::cuda::sm90
