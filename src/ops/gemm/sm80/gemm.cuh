// The grouped GEMM on mma.sync, for prepared weights. Weights are the MMA's A operand, dequantised in
// registers (a16_mma.cuh, a8_mma.cuh); tokens are its N.
//
// mainloop.cuh has the tile, the warp roles and the barriers. A CTA takes 1 to 4 row blocks (64 weight rows
// each) of one expert. Under Pdl::kInput, the first weights load before pdl_wait(), and the tokens after.
// A persistent CTA takes several tiles of rows for the same tokens, and loads the next during an epilogue.
#pragma once

#include "cuda/pipeline/global.cuh"
#include "cuda/runtime/launch.cuh"
#include "formats/fp8_block/dequant.cuh"
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/sm80/a16_mma.cuh"
#include "ops/gemm/sm80/a8_mma.cuh"
#include "ops/gemm/sum.cuh"
#include "ops/gemm/token_tiles.cuh"

namespace billfish::cuda::sm80 {

template <TileShape kShape, typename Dequant>
__device__ __forceinline__ void store_tile(const GemmArguments& gemm, const WarpAcc<kShape>& acc,
                                           const SharedStorage<kShape, typename Dequant::Packed>& shared,
                                           int thread) {
  const TilePlace place = shared.place;
#pragma unroll
  for (int atom = 0; atom < kShape.warp_atoms; atom += 2) {
    const int row = row_block_row(kShape.first_atom(thread >> 5) + atom, thread >> 2 & 7, 0);
    const int weight_row = place.weight_row<kShape>(row, gemm.layout.row_blocks);
    if (weight_row >= gemm.layout.rows) continue;
    const RowFinisher<Dequant> finisher(gemm, weight_row, shared.shifts + row, shared.bias + row,
                                        shared.trailer.global_factors, shared.header);
    const auto store = [&](auto visit) { for_each_token<kShape, 2>(acc, atom, place.count, thread, visit); };
    if (kShape.can_split && gemm.splits.count > 1) {
      store([&](const float(&sums)[4], int token, bool exists) {
        if (exists) finisher.store_split(sums, place.split, shared.slots[token]);
      });
    } else if (gemm.gated) {
      store([&](const float(&sums)[4], int token, bool exists) {
        finisher.store_gated(sums, shared.slots[token], exists);
      });
    } else if (finisher.is_aligned()) {
      store([&](const float(&sums)[4], int token, bool exists) {
        finisher.template store_plain<true>(sums, shared.slots[token], shared.slot_weights[token], exists);
      });
    } else {
      store([&](const float(&sums)[4], int token, bool exists) {
        finisher.template store_plain<false>(sums, shared.slots[token], shared.slot_weights[token], exists);
      });
    }
  }
}

// One warp's MMAs for a tile. run(multiply) runs the main loop, and returns the offset of its last stage.
template <TileShape kShape, typename Dequant, typename Shared, typename Run>
__device__ __forceinline__ void multiply_tile(const GemmArguments& gemm, const Shared& shared, int count,
                                              uint32_t scale_types, Run run, int thread,
                                              WarpAcc<kShape>& acc) {
  using Packed = typename Dequant::Packed;
  const int warp = uniform(thread >> 5);
  const int lane = thread & (kWarp - 1);
  const int first_atom = kShape.first_atom(warp);
  const int k_warp = kShape.k_warp(warp);
  const int groups = uniform(ceil_div(count, kTokenGroup));
  const Stage<kShape, Packed>& first = shared.stages[0];
  if constexpr (kIsA8<Packed>) {
    A8Mma<kShape, Dequant> mma(first, first_atom, k_warp, lane);
    mma.finish(acc, run([&](uint32_t offset, auto copy) {
                 mma.multiply(gemm, shared.trailer, acc, offset, groups, copy);
               }));
  } else {
    Dequant dequant(ptx::shared_address(&first.weights[first_atom / kRowBlockAtoms][k_warp]),
                    first_atom % kRowBlockAtoms, lane);
    if constexpr (Packed::kTypedScales) dequant.use_scale_types(scale_types);
    A16Mma<kShape, Dequant, sizeof(Packed)> mma(dequant, first.tokens[k_warp], lane, gemm.fine_scales);
    mma.run(acc, groups, run);
  }
}

template <TileShape kShape, typename Dequant>
__device__ __forceinline__ void run_tile(const GemmArguments& gemm, const TileFinder& tile,
                                         const uint8_t* weights, int first_row_block, int split) {
  using Packed = typename Dequant::Packed;
  using Shared = SharedStorage<kShape, Packed>;
  static_assert(Shared::bytes(false) <= kSharedLimit && Shared::bytes(true) <= kLargeSharedLimit);
  auto& shared = ptx::shared_storage<Shared>();

  const int count = tile.count();
  const bool is_split = kShape.can_split && gemm.splits.count > 1;
  const int first_step = is_split ? split * gemm.splits.steps : 0;
  const int steps = is_split ? min(gemm.splits.steps, gemm.layout.steps - first_step) : gemm.layout.steps;
  const int tiles =
      min(kShape.tiles_for(steps), ceil_div(gemm.layout.row_blocks - first_row_block, kShape.row_blocks));
  const TilePlace place{first_row_block, count, split, kShape.most_tiles > 1 ? tiles : 1};
  typename Shared::Loop loop(steps * place.tiles, gemm.has_most_stages);
  WeightLoader<kShape, Packed> weight_loader(gemm.layout, weights, place, first_step, shared.stages[0],
                                             tile.is_only());
  const auto load_weights = [&](uint32_t offset, int left, TokenBounds /*tokens*/) {
    weight_loader.load_next(offset, left);
  };
  const auto slot_at = [&](int token) { return token < count ? tile.slot(token) : -1; };
  const int slot = slot_at(thread_index());
  const int second_slot = kShape.tokens > kShape.threads() ? slot_at(thread_index() + kShape.threads()) : -1;
  static_assert(kShape.tokens <= 2 * kShape.threads());
  const auto for_own_slots = [&](auto visit) {
    if (slot >= 0) visit(thread_index(), slot);
    if (second_slot >= 0) visit(thread_index() + kShape.threads(), second_slot);
  };
  const uint32_t scale_types = Packed::kTypedScales ? trailer_of(gemm.layout, weights).scale_types : 0;
  loop.template fill<false>(load_weights);
  load_row_constants(gemm, weights, place, shared, thread_index());
  for_own_slots([&](int token, int own) { shared.slots[token] = own; });
  if (thread_index() == 0) shared.place = place;
  __syncthreads();

  const int first_byte = first_step * kStepDepth * (kIsA8<Packed> ? 1 : 2);
  TokenLoader<kShape> token_loader(
      (kIsA8<Packed> ? gemm.quantized.values : gemm.input) + first_byte,
      kIsA8<Packed> ? gemm.quantized.stride : gemm.input_stride,
      (kIsA8<Packed> ? gemm.quantized.row_bytes : gemm.k * 2) - first_byte, count,
      [&](int token) { return shared.slots[token] / gemm.slots_per_input_row; }, shared.stages[0].tokens);
  ScaleLoader<kShape, Packed> scale_loader(gemm, slot, first_step);
  const auto load_tokens = [&](uint32_t offset, int left, TokenBounds tokens) {
    token_loader.load_next(offset, tokens);
    scale_loader.load_next(gemm, shared.stages[0], offset, left);
  };
  if (gemm.pdl == Pdl::kInput) {
    ptx::pdl_wait();
    ptx::pdl_fence_and_launch_dependents();
  }
  loop.template fill<true>(load_tokens);
  for_own_slots([&](int token, int own) {
    shared.slot_weights[token] = gemm.weighted ? weight_of_slot(gemm.routing, own) : 1.0F;
  });

  const auto load = [&](uint32_t offset, int left, TokenBounds tokens) {
    load_weights(offset, left, tokens);
    load_tokens(offset, left, tokens);
  };
  if constexpr (kShape.most_tiles > 1) {
    static_assert(!kIsA8<Packed> && kShape.stage_k_blocks() == 1 && kShape.copies == Copies::kMidway &&
                  !kShape.can_split);
    if (thread_index() == 0) shared.weights = weights;
#pragma unroll 1
    for (int later_steps = steps * (place.tiles - 1);; later_steps -= steps) {
      const auto run = [&](auto multiply) {
#pragma unroll 1
        for (int stop = later_steps; stop >= later_steps - loop.steps_ahead(); stop -= loop.steps_ahead()) {
          loop.run_until(stop, load, multiply);
          if (stop == later_steps && stop > 0) token_loader.rewind(steps);
        }
      };
      WarpAcc<kShape> acc = {};
      multiply_tile<kShape, Dequant>(gemm, shared, shared.place.count, scale_types, run, fresh_thread_index(),
                                     acc);
      const int thread = fresh_thread_index();
      store_tile<kShape, Dequant>(gemm, acc, shared, thread);
      if (later_steps == 0) return loop.drain();
      TilePlace next = shared.place;
      ++next.tile;
      __syncthreads();
      if (thread == 0) shared.place.tile = next.tile;
      load_row_constants(gemm, shared.weights, next, shared, thread);
    }
  } else {
    WarpAcc<kShape> acc = {};
    multiply_tile<kShape, Dequant>(
        gemm, shared, count, scale_types, [&](auto multiply) { return loop.run(load, multiply); },
        thread_index(), acc);
    if (reduce_along_k<kShape>(acc, shared.warp_sums))
      store_tile<kShape, Dequant>(gemm, acc, shared, thread_index());
  }
  if constexpr (kShape.can_sum()) {
    if (gemm.arrivals == nullptr || gemm.gated) return;
    with_output_type<Dequant>(gemm, [&](auto type) {
      sum_if_last<decltype(type)::value>(gemm, first_row_block, count, thread_index(), kShape.threads(),
                                         shared.arrived, [] { __syncthreads(); });
    });
  }
}

// An A8 kernel's bf16 fallback, for an expert whose MXFP4 scales could not be fused into 8-bit weights.
template <int kAtoms>
struct UnfusedDequant : Mxfp4Dequant<BILLFISH_BF16, kAtoms> {
  using Mxfp4Dequant<BILLFISH_BF16, kAtoms>::Mxfp4Dequant;
  static constexpr bool kStandsIn = true;
};

template <typename Dequant>
inline constexpr bool kMayBeUnfused = Dequant::Packed::kFusedScales;

template <TileShape kShape, typename Dequant>
constexpr size_t block_shared_bytes(bool has_most_stages) {
  const size_t bytes = SharedStorage<kShape, typename Dequant::Packed>::bytes(has_most_stages);
  if constexpr (kMayBeUnfused<Dequant>)
    return std::max(bytes, SharedStorage<kShape, PackedMxfp4>::bytes(has_most_stages));
  return bytes;
}

template <TileShape kShape, typename Dequant>
__device__ __forceinline__ void run_block(const GemmArguments& gemm, int block) {
  prefetch_share(gemm.prefetch);
  if (gemm.pdl == Pdl::kEverything) ptx::pdl_wait();
  if (gemm.pdl != Pdl::kInput) ptx::pdl_fence_and_launch_dependents();
  if (gemm.arrivals != nullptr && gemm.gated && block == 0) {
    clear_arrivals(gemm, thread_index(), kShape.threads());
  }

  // A token tile's CTAs are neighbours, and so are an expert's token tiles, so both operands hit in L2.
  const int row_blocks = kShape.row_blocks * kShape.tiles_for(gemm.layout.steps);
  const int blocks_per_tile = ceil_div(gemm.layout.row_blocks, row_blocks);
  const int first_row_block = block % blocks_per_tile * row_blocks;
  const int tile_and_split = block / blocks_per_tile;
  const int split = kShape.can_split && gemm.splits.count > 1 ? tile_and_split / gemm.tile_count : 0;
  const TileFinder tile(gemm, tile_and_split - split * gemm.tile_count, kShape.tokens);
  if (tile.count() == 0) {
    if (block != 0) return;
    ptx::pdl_wait();
    return ptx::pdl_fence_and_launch_dependents();
  }

  const uint8_t* weights = gemm.weights + gemm.expert_bytes * tile.expert();
  if (!kMayBeUnfused<Dequant> || trailer_of(gemm.layout, weights).packing != Packing::kExact) {
    run_tile<kShape, Dequant>(gemm, tile, weights, first_row_block, split);
  } else if constexpr (kMayBeUnfused<Dequant>) {
    run_tile<kShape, UnfusedDequant<kShape.warp_atoms>>(gemm, tile, weights, first_row_block, split);
  }
  if (gemm.pdl == Pdl::kNothing && block == 0) ptx::pdl_wait();
}

// `Tiles` has the list, as kTiles.
template <typename Tiles, size_t kTile>
inline constexpr TileShape kShapeOf = Tiles::kTiles[kTile];

template <billfish_format kFormat, DType kType>
struct A16Tiles {
  static constexpr const auto& kTiles = kA16Tiles<kFormat, kType>;
};

template <typename Tiles, size_t kTile, typename Dequant>
__global__ void __launch_bounds__(kShapeOf<Tiles, kTile>.threads(), kShapeOf<Tiles, kTile>.min_blocks)
    gemm_kernel(const __grid_constant__ GemmArguments gemm) {
  run_block<kShapeOf<Tiles, kTile>, Dequant>(gemm, block_index());
}

template <typename Tiles, size_t kTile, typename Dequant>
void launch_tile(const Stream& stream, GemmArguments gemm) {
  constexpr TileShape kShape = kShapeOf<Tiles, kTile>;
  gemm.has_most_stages = has_most_stages(stream.device);
  const int row_blocks = kShape.row_blocks * kShape.tiles_for(gemm.layout.steps);
  const int64_t blocks =
      int64_t{gemm.tile_count} * ceil_div(gemm.layout.row_blocks, row_blocks) * gemm.splits.count;
  launch<gemm_kernel<Tiles, kTile, Dequant>>(
      stream, {blocks, kShape.threads(), block_shared_bytes<kShape, Dequant>(gemm.has_most_stages)}, gemm);
  if constexpr (kShape.can_split) {
    if (gemm.splits.count > 1)
      launch_add_splits(stream, gemm.gated ? Dequant::kType : gemm.output_dtype, gemm);
  }
}

template <billfish_format kFormat, DType kType>
void launch_gemm(const Stream& stream, size_t tile, const GemmArguments& gemm) {
  using Tiles = A16Tiles<kFormat, kType>;
  with_index<Tiles::kTiles.size()>(kernel_of_tile(Tiles::kTiles, tile), [&](auto index) {
    constexpr size_t kTile = decltype(index)::value;
    launch_tile<Tiles, kTile, DequantFor<kFormat, kType, kShapeOf<Tiles, kTile>.warp_atoms>>(stream, gemm);
  });
}

struct JointArguments {
  GemmArguments routed;
  GemmArguments shared;
};

inline constexpr TileShape kJointShape = kSmallTiles[kJointTile];

// The routed experts and a block-FP8 shared expert in one grid. Both kinds of CTA have the same number of
// stages, so memory serves them in proportion and they finish together.
template <billfish_format kFormat>
__global__ void __launch_bounds__(kJointShape.threads(), kJointShape.min_blocks)
    joint_kernel(const __grid_constant__ JointArguments arguments) {
  constexpr int kAtoms = kJointShape.warp_atoms;
  const int shared_blocks = arguments.shared.layout.row_blocks;
  if (block_index() < shared_blocks) {
    run_block<kJointShape, Fp8Dequant<BILLFISH_BF16, kAtoms>>(arguments.shared, block_index());
  } else {
    run_block<kJointShape, DequantFor<kFormat, BILLFISH_BF16, kAtoms>>(arguments.routed,
                                                                       block_index() - shared_blocks);
  }
}

template <billfish_format kFormat>
void launch_with_shared(const Stream& stream, const GemmArguments& routed, const GemmArguments& shared) {
  static_assert(kJointShape.row_blocks == 1 && kJointShape.tokens == kTokenGroup);
  const int64_t blocks = int64_t{routed.tile_count} * routed.layout.row_blocks + shared.layout.row_blocks;
  launch<joint_kernel<kFormat>>(
      stream, {blocks, kJointShape.threads(), sizeof(SharedStorage<kJointShape, PackedFp8>)},
      JointArguments{routed, shared});
}

template <typename Dequant>
void launch_a8_gemm(const Stream& stream, size_t tile, const GemmArguments& gemm) {
  with_index<Dequant::kTiles.size()>(kernel_of_tile(Dequant::kTiles, tile), [&](auto index) {
    launch_tile<Dequant, decltype(index)::value, Dequant>(stream, gemm);
  });
}

}  // namespace billfish::cuda::sm80
