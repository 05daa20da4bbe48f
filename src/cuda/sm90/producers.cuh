// The three roles of the producer warpgroup. Each runs ahead of the consumers as far as its ring allows.
#pragma once

#include "cuda/sm90/shared.cuh"
#include "cuda/token_tiles.cuh"

namespace billfish::cuda::sm90 {

struct KernelArguments {
  GemmArguments gemm;
  int unit_strips;  // a multiple of the consumers
  int tile_units;
};

// One warp claims units and describes them, so that nobody else waits for a chain of dependent loads.
template <TileShape kShape, bool kFp8>
__device__ __forceinline__ void schedule_units(const KernelArguments& arguments,
                                               SharedStorage<kShape, kFp8>& shared) {
  const GemmArguments& gemm = arguments.gemm;
  const SharedAddresses addresses(shared);
  RingCursor<kUnits> cursor;
  for (int number = block_index(); number / arguments.tile_units < gemm.tile_count;) {
    const TileFinder tile(gemm, number / arguments.tile_units, kShape.tokens);
    if (tile.count() == 0 && gemm.source == TileSource::kGrouped) break;
    if (tile.count() > 0) {
      auto& unit = shared.units[cursor.index()];
      if (lane_index() == 0) {
        const uint8_t* weights = gemm.weights + gemm.expert_bytes * tile.expert();
        const int first_strip = number % arguments.tile_units * arguments.unit_strips;
        const bool folded = kFp8 && weights[gemm.layout.folded_offset] != 0;
        unit.header = {.weights = weights,
                       .first_strip = first_strip,
                       .end_strip = min(first_strip + arguments.unit_strips, gemm.layout.strips),
                       .count = tile.count(),
                       .stages = folded ? ceil_div(gemm.layout.steps, slabs_per_stage(kShape, true))
                                        : ceil_div(gemm.layout.steps, slabs_per_stage(kShape, false)),
                       .folded = folded,
                       .read_once = tile.is_only()};
        ptx::arrive(cursor.barrier(addresses.unit_placed()));
      }
#pragma unroll 1
      for (int token = lane_index(); token < tile.count(); token += kWarp) {
        const int slot = tile.slot(token);
        unit.slots[token] = slot;
        unit.input_rows[token] = slot / gemm.slots_per_input_row;
        unit.slot_weights[token] = gemm.weighted ? weight_of_slot(gemm.routing, slot) : 1.0F;
      }
      arrive_as_warp(cursor.barrier(addresses.unit_ready()));
      cursor.advance();
      cursor.wait_until_vacant(addresses.unit_done());
    }
    if (!kShape.persistent) break;
    if (gemm.claims != nullptr)
      number = __shfl_sync(kAllLanes, lane_index() == 0 ? atomicAdd(gemm.claims, 1) : 0, 0);
    number += static_cast<int>(gridDim.x);
  }
  if (lane_index() != 0) return;
  shared.units[cursor.index()].header.count = 0;
  ptx::arrive(cursor.barrier(addresses.unit_placed()));
  ptx::arrive(cursor.barrier(addresses.unit_ready()));
}

// One thread streams the weights. They do not depend on the kernel before, so it never waits for that.
template <TileShape kShape, bool kFp8>
__device__ __forceinline__ void stream_weights(const GemmArguments& gemm,
                                               SharedStorage<kShape, kFp8>& shared) {
  using Shared = SharedStorage<kShape, kFp8>;
  const SharedAddresses addresses(shared);
  if (lane_index() != 0) return;
  const int strip_bytes = gemm.layout.steps * kSlabBytes;
  RingCursor<Shared::kStages> stage;
  for (RingCursor<kUnits> cursor;; cursor.advance()) {
    cursor.wait_until_filled(addresses.unit_placed());
    const UnitHeader unit = shared.units[cursor.index()].header;
    if (unit.count == 0) return;
    const int stage_bytes = slabs_per_stage(kShape, kFp8 && unit.folded) * kSlabBytes;
    const uint64_t policy = ptx::cache_policy(unit.read_once);
    for (int first = unit.first_strip; first < unit.end_strip; first += kShape.consumers) {
      const int strips = min(kShape.consumers, unit.end_strip - first);
      const uint8_t* from = unit.weights + int64_t{first} * strip_bytes;
#pragma unroll 1
      for (int left = strip_bytes; left > 0; left -= stage_bytes, from += stage_bytes, stage.advance()) {
        stage.wait_until_vacant(addresses.stage_empty());
        const uint32_t full = stage.barrier(addresses.stage_full());
        ptx::arrive_expecting(full, strips * stage_bytes);
#pragma unroll 1
        for (int strip = 0; strip < strips; ++strip) {
          const uint32_t to =
              addresses.slabs() + stage.index() * Shared::kSlabStageBytes + strip * Shared::kStripStageBytes;
          const uint8_t* slabs = from + int64_t{strip} * strip_bytes;
          ptx::copy_bulk(to, slabs, min(left, stage_bytes), full, policy);
          // Past the end of k the tokens are zero, and any finite weights will do.
#pragma unroll 1
          for (int filled = left; filled < stage_bytes; filled += kSlabBytes) {
            ptx::copy_bulk(to + filled, slabs, kSlabBytes, full, policy);
          }
        }
      }
    }
  }
}

// Two warps gather the tokens' rows. Places past a tile's last token keep whatever they held: a column of an
// MMA affects no other, and those columns are never stored.
template <TileShape kShape, bool kFp8>
__device__ __forceinline__ void gather_tokens(const GemmArguments& gemm, SharedStorage<kShape, kFp8>& shared,
                                              int thread) {
  using Shared = SharedStorage<kShape, kFp8>;
  constexpr int kRowChunks = kShape.lines * kLineChunks;
  // A thread takes neighbouring tokens, to read their row numbers in one load.
  constexpr int kNeighbours = kShape.tokens * kRowChunks >= 4 * kGatherThreads ? 4 : 2;
  constexpr int kRoundTokens = kGatherThreads / kRowChunks * kNeighbours;
  const SharedAddresses addresses(shared);
  const int chunk = thread % kRowChunks;
  const int first_token = thread / kRowChunks * kNeighbours;
  const uint32_t first_place =
      ptx::pinned(addresses.tokens() + (chunk / kLineChunks * kShape.tokens + first_token) * kLineBytes +
                  (chunk ^ first_token) % kLineChunks * kChunkBytes);

  RingCursor<Shared::kStages> stage;
  for (RingCursor<kUnits> cursor;; cursor.advance()) {
    cursor.wait_until_filled(addresses.unit_ready());
    auto& unit = shared.units[cursor.index()];
    const int count = unit.header.count;
    if (count == 0) break;
    if (gemm.dependence == Dependence::kInput) {
      ptx::wait_for_predecessor();
      ptx::release_successor();
    }
    const bool folded = kFp8 && unit.header.folded;
    if (folded) {
#pragma unroll 1
      for (int token = thread; token < count; token += kGatherThreads) {
        ptx::copy_word_async(ptx::shared_address(unit.input_scales + token),
                             gemm.quantized.scales + unit.input_rows[token]);
      }
    }
    const uint8_t* input = folded ? gemm.quantized.values : gemm.input;
    const uint32_t stride = folded ? gemm.quantized.stride : gemm.input_stride;
    const int row_bytes = folded ? static_cast<int>(gemm.quantized.stride) : gemm.k * 2;
    const uint32_t rows_address = ptx::shared_address(unit.input_rows + first_token);

    for (int strips = unit.header.end_strip - unit.header.first_strip; strips > 0;
         strips -= kShape.consumers) {
#pragma unroll 1
      for (int offset = 0; offset < row_bytes; offset += kRowChunks * kChunkBytes, stage.advance()) {
        const bool within_k = offset + chunk * kChunkBytes < row_bytes;
        const uint8_t* from = input + (offset + chunk * kChunkBytes);
        const uint32_t place = first_place + stage.index() * Shared::kTokenStageBytes;
        stage.wait_until_vacant(addresses.stage_empty());
#pragma unroll
        for (int round = 0; round < kShape.tokens; round += kRoundTokens) {
          if (round >= count) break;
          uint32_t rows[kNeighbours];
          ptx::load_shared(rows, rows_address + round * sizeof(int));
#pragma unroll
          for (int i = 0; i < kNeighbours; ++i) {
            if (round + i >= count - first_token) continue;
            ptx::copy_async_or_zero((place ^ i * kChunkBytes) + (round + i) * kLineBytes,
                                    from + uint64_t{rows[i]} * stride, within_k);
          }
        }
        ptx::arrive_after_copies(stage.barrier(addresses.stage_full()));
      }
    }
  }
  ptx::wait_for_all_copies();
  if (block_index() == 0) ptx::wait_for_predecessor();
}

}  // namespace billfish::cuda::sm90
