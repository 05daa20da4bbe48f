// The grouped GEMM on mma.sync, for row-major weights. Weights are the MMA's A operand, dequantised to bf16
// in registers; tokens are its N, in bf16 (widen_input.cu converts e4m3 ones first).
//
// ops/gemm/sm80/mainloop.cuh has the tile, the warp roles and the barriers. A CTA has a window of consecutive
// tokens, and multiplies each run of one group's tokens in it in turn. Callers align groups, so one run is
// usual. The widening kernel starts this one only when all earlier ones are complete, so after it the first
// weights load before pdl_wait().
#include <algorithm>
#include <cmath>

#include "cuda/pipeline/global.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/gemm/row_major/groups.cuh"
#include "ops/gemm/row_major/sm80/dequant.cuh"
#include "ops/gemm/sm80/a16_mma.cuh"
#include "ops/gemm/sm80/mainloop.cuh"
#include "ops/gemm/splits.cuh"

namespace billfish::cuda::row_major {
namespace {

struct MmaArguments {
  RowMajorParams params;
  Splits splits;  // whose tokens are those of all the stacks
  bool has_most_stages;
};

// A run of one group's tokens, and the first of the weight rows that the CTA multiplies it by.
struct WorkTile {
  int stack;
  int group;
  int first_token;
  int tokens;
  int first_row;
  int split;
};

template <TileShape kShape, typename Dequant>
struct SharedStorage {
  struct Stage {
    alignas(128) sm80::StageTokens<kShape> tokens;
    typename Dequant::Block weights[kShape.stage_k_blocks()];
  };
  static constexpr sm80::StageCounts kStages =
      kShape.stage_counts(sizeof(Stage), kShape.tokens * sizeof(int) + sizeof(WorkTile));
  using Loop = sm80::MainLoop<kShape, sizeof(Stage), kShape.stage_k_blocks(), kStages.fewest, kStages.most>;

  static constexpr size_t bytes(bool has_most_stages) {
    return sizeof(SharedStorage) - (has_most_stages ? 0 : (kStages.most - kStages.fewest) * sizeof(Stage));
  }

  int groups[kShape.tokens];
  WorkTile work;  // the main loop has no registers for it
  union {
    Stage stages[kStages.most];
    sm80::WarpSums<kShape> warp_sums;
  };
};

// A stride as two 32-bit factors, so that a row's address takes one multiply-add.
struct FactoredStride {
  __device__ __forceinline__ explicit FactoredStride(int64_t stride)
      : unit(stride >> 36 == 0 ? kChunkBytes : 2 * kChunkBytes),
        units(static_cast<uint32_t>(stride >> (stride >> 36 == 0 ? 4 : 5))) {}

  int unit;
  uint32_t units;
};

// Past the last row the weights repeat it. Past the end of k values are zero, and scales repeat the last.
template <TileShape kShape, typename Dequant>
class WeightLoader {
 public:
  using Block = typename Dequant::Block;

  __device__ __forceinline__ WeightLoader(const RowMajorParams& params, const WorkTile& work, int column,
                                          uint32_t first_block, int thread)
      : params_(params) {
    const Operand& weights = params.weights;
    const int last_row = static_cast<int>(params.n) - 1 - work.first_row;
    const int chunk = thread % kRowChunks;
    const int byte = column / kStepDepth * kBlockBytes + chunk * kChunkBytes;
    from_ = weights.row(work.group, work.first_row) + byte;
    left_ = static_cast<int>(params.k) / kDepthMultiple * (kBlockBytes / 2) - byte;
    const FactoredStride stride(weights.stride);
    stride_ = stride.units;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = thread / kRowChunks + pass * kPassRows;
      rows_[pass] = min(row_at(row), last_row) * stride.unit;
      to_[pass] = kPassRows % 8 == 0 && pass > 0
                      ? to_[0] + pass * kPassRows * kBlockBytes
                      : ptx::opaque(first_block + chunk / Block::kChunks * sizeof(Block) +
                                    Block::offset_of(row, chunk % Block::kChunks));
    }
    if constexpr (Dequant::kScaleWords > 0) {
      const int k_block = thread % kKBlocks;
      column_ = column + k_block * kStepDepth;
      scales_to_ =
          ptx::opaque(first_block + k_block * sizeof(Block) + Block::scale_offset(0, thread / kKBlocks));
#pragma unroll
      for (int pass = 0; pass < kScalePasses; ++pass) {
        const int row = thread / kKBlocks + pass * kScalePassRows;
        scales_[pass] = weights.row_scales(work.group, work.first_row + min(row, last_row));
      }
    }
  }

  __device__ __forceinline__ void load_next(uint32_t stage_offset) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      ptx::cp_async_zfill(to_[pass] + stage_offset, ptx::row_address(from_, rows_[pass], stride_), left_ > 0);
    from_ += kRowChunks * kChunkBytes;
    left_ -= kRowChunks * kChunkBytes;
    if constexpr (Dequant::kScaleWords > 0) {
      load_scales(stage_offset);
      column_ += kKBlocks * kStepDepth;
    }
  }

 private:
  static constexpr int kKBlocks = kShape.stage_k_blocks();
  static constexpr int kBlockBytes = Block::kChunks * kChunkBytes;
  static constexpr int kRowChunks = kKBlocks * Block::kChunks;
  static constexpr int kPassRows = kShape.threads() / kRowChunks;
  static constexpr int kPasses = kShape.rows() / kPassRows;
  static constexpr int kScalePassRows = kShape.threads() / kKBlocks;
  static constexpr int kScalePasses = ceil_div(kShape.rows(), kScalePassRows);
  static_assert(kShape.threads() % kRowChunks == 0 && kShape.rows() % kPassRows == 0);

  // The weight row at a row of the stage. The permutation gives a lane accumulators of consecutive rows.
  static constexpr int row_at(int stage_row) {
    constexpr int kWarpRows = 16 * kShape.warp_atoms;
    return stage_row / kWarpRows * kWarpRows + stage_row % 8 * Dequant::kRows + stage_row % kWarpRows / 8;
  }

  __device__ __forceinline__ void load_scales(uint32_t stage_offset) const {
    if (kScalePassRows > kShape.rows() && thread_index() / kKBlocks >= kShape.rows()) return;
    const Operand& weights = params_.weights;
    const int last_column = static_cast<int>(params_.k) - 1;
    const int64_t to_second = column_ + kDepthMultiple <= last_column ? weights.scales_word_stride : 0;
#pragma unroll
    for (int pass = 0; pass < kScalePasses; ++pass) {
      const uint32_t to = scales_to_ + stage_offset + pass * kScalePassRows * 4;
      const auto* first =
          reinterpret_cast<const uint8_t*>(weights.word_of(scales_[pass], min(column_, last_column)));
      ptx::cp_async_word(to, first);
      if (weights.word_shift() == 5) ptx::cp_async_word(to + kShape.rows() * 4, first + to_second);
    }
  }

  const RowMajorParams& params_;
  const uint8_t* from_;
  uint32_t stride_;
  int left_;
  int rows_[kPasses];
  uint32_t to_[kPasses];
  const uint8_t* scales_[kScalePasses] = {};
  uint32_t scales_to_ = 0;
  int column_ = 0;
};

template <TileShape kShape, int kWords>
__device__ __forceinline__ void spread_nans(const E4m3Reader<kShape, kWords>& dequant,
                                            sm80::WarpAcc<kShape>& acc) {
#pragma unroll
  for (int row = 0; row < 2 * kShape.warp_atoms; ++row) {
    const uint32_t lanes = __ballot_sync(kAllLanes, dequant.met_nan(row));
    if (lanes == 0) continue;
    const bool poisoned = (lanes >> lane_index() / 4 * 4 & 15) != 0;
#pragma unroll
    for (int i = 0; i < kShape.tokens / 4; ++i) {
      float& sum = acc[row / 2][i / 2][row % 2 * 2 + i % 2];
      sum = poisoned ? NAN : sum;
    }
  }
}

template <TileShape kShape>
__device__ __forceinline__ void store_run(const MmaArguments& arguments, const WorkTile& work,
                                          const sm80::WarpAcc<kShape>& acc, int thread) {
  constexpr int kAtoms = kShape.warp_atoms;
  constexpr int kRows = 2 * kAtoms;
  const RowMajorParams& params = arguments.params;
  const int row = work.first_row + kShape.first_atom(thread / kWarp) * 16 + thread % kWarp / 4 * kRows;
  const int rows = min(kRows, static_cast<int>(params.n) - row);
  if (rows <= 0) return;
  const auto store = [&](auto visit) {
    sm80::for_each_token<kShape, kAtoms>(acc, 0, work.tokens, thread, visit);
  };
  const auto alignment =
      reinterpret_cast<uintptr_t>(params.output) | params.output_stride | params.output_group_stride;
  if (kShape.can_split && arguments.splits.count > 1) {
    const int first_token = work.stack * static_cast<int>(params.m) + work.first_token;
    store([&](const float(&sums)[kRows], int token, bool exists) {
      Vector<kRows> bits{};
#pragma unroll
      for (int i = 0; i < kRows; ++i) bits.word[i] = float_bits(sums[i]);
      if (exists)
        bits.store(reinterpret_cast<uint8_t*>(arguments.splits.at(work.split, first_token + token) + row));
    });
  } else if (rows == kRows && params.output_dtype == BILLFISH_BF16 && params.addend == nullptr &&
             alignment % sizeof(Vector<kAtoms>) == 0) {
    uint8_t* output =
        static_cast<uint8_t*>(params.output) + params.output_offset(work.stack, work.first_token) + row * 2;
    store([&](const float(&sums)[kRows], int token, bool exists) {
      Vector<kAtoms> pairs{};
#pragma unroll
      for (int i = 0; i < kAtoms; ++i)
        pairs.word[i] = ptx::round_to_pair<BILLFISH_BF16>(sums[2 * i], sums[2 * i + 1]);
      if (exists) pairs.store(output + token * params.output_stride);
    });
  } else {
    store([&](const float(&sums)[kRows], int token, bool exists) {
      const int64_t offset = params.output_offset(work.stack, work.first_token + token);
#pragma unroll 1
      for (int own = 0; exists && own < rows; ++own) {
        const float even = own < 2 ? sums[0] : sums[kRows - 2];
        const float odd = own < 2 ? sums[1] : sums[kRows - 1];
        params.store(offset, row + own, own % 2 == 0 ? even : odd);
      }
    });
  }
}

template <TileShape kShape, typename Dequant>
__device__ __forceinline__ void multiply_run(const MmaArguments& arguments, WorkTile& work,
                                             SharedStorage<kShape, Dequant>& shared) {
  using Shared = SharedStorage<kShape, Dequant>;
  const RowMajorParams& params = arguments.params;
  const int k = static_cast<int>(params.k);
  const int column = work.split * arguments.splits.steps * kStepDepth;
  typename Shared::Loop loop(min(arguments.splits.steps, ceil_div(k - column, kStepDepth)),
                             arguments.has_most_stages);
  typename Shared::Stage& first = shared.stages[0];
  const int thread = fresh_thread_index();
  WeightLoader<kShape, Dequant> weights(params, work, column, ptx::shared_address(first.weights), thread);
  const FactoredStride stride(params.widens_input() ? params.k * 2 : params.input.stride);
  sm80::TokenLoader<kShape, true> tokens(
      params.bf16_row(work.stack, work.first_token) + column * 2, stride.units, (k - column) * 2, work.tokens,
      [&](int token) { return token * stride.unit; }, first.tokens, thread);
  const auto load_weights = [&](uint32_t offset, int, sm80::TokenBounds) { weights.load_next(offset); };
  const auto load_tokens = [&](uint32_t offset, int, sm80::TokenBounds bounds) {
    tokens.load_next(offset, bounds);
  };
  const auto load = [&](uint32_t offset, int left, sm80::TokenBounds bounds) {
    load_weights(offset, left, bounds);
    load_tokens(offset, left, bounds);
  };
  loop.template fill<false>(load_weights);
  const int warp = uniform(thread / kWarp);
  const int lane = thread & (kWarp - 1);
  const int k_warp = kShape.k_warp(warp);
  const Dequant dequant(params,
                        {ptx::shared_address(first.weights + k_warp), work.group, work.first_row,
                         kShape.first_atom(warp), column + k_warp * kStepDepth},
                        lane);
  ptx::pdl_wait();
  loop.template fill<true>(load_tokens);
  if (thread_index() == 0) shared.work = work;
  __syncthreads();

  sm80::A16Mma<kShape, Dequant, sizeof(typename Dequant::Block)> mma(
      dequant, first.tokens[k_warp], lane,
      Dequant::kScaleWords > 0 && params.weights.encoding.block_k == kDepthMultiple);
  sm80::WarpAcc<kShape> acc = {};
  const int groups = uniform(ceil_div(work.tokens, kTokenGroup));
  mma.run(acc, groups, [&](auto multiply) { loop.run(load, multiply); });
  work = shared.work;
  if constexpr (Dequant::kScalesAccumulators) spread_nans(mma.dequant(), acc);
  const int storing_thread = fresh_thread_index();
  if (sm80::reduce_along_k<kShape>(acc, shared.warp_sums))
    store_run<kShape>(arguments, work, acc, storing_thread);
  __syncthreads();
}

template <TileShape kShape>
__device__ __forceinline__ void zero_run(const RowMajorParams& params, const WorkTile& work) {
  const int row = work.first_row + thread_index();
  if (thread_index() >= kShape.rows() || row >= params.n) return;
#pragma unroll 1
  for (int token = work.first_token; token < work.first_token + work.tokens; ++token)
    store_float(static_cast<uint8_t*>(params.output) + params.output_offset(0, token), params.output_dtype,
                row, 0);
}

// `work` starts at the window's first token.
template <TileShape kShape, typename Dequant>
__device__ __forceinline__ void run_window(const MmaArguments& arguments, WorkTile work,
                                           SharedStorage<kShape, Dequant>& shared) {
  if (const int thread = fresh_thread_index(); thread < kShape.tokens)
    shared.groups[thread] = arguments.params.group_of(work.stack, work.first_token + thread);
  __syncthreads();
#pragma unroll 1
  do {
    const int first = work.first_token % kShape.tokens;
    work.group = shared.groups[first];
    work.tokens = run_length(shared.groups, first);
    if (work.group == RowMajorParams::kZeroedGap) zero_run<kShape>(arguments.params, work);
    if (work.group >= 0) multiply_run(arguments, work, shared);
    work.first_token += work.tokens;
  } while (work.first_token % kShape.tokens != 0);
  __syncthreads();
}

template <size_t kTile>
constexpr TileShape kShapeOf = kTiles[kTile];

// Block FP8's running scales leave no registers for a third CTA of a wide tile.
template <TileShape kShape, typename Dequant>
constexpr int kMinBlocks = std::min(kShape.min_blocks,
                                    sm80::TakesMultipliers<Dequant>&& kShape.tokens >= 64 ? 2 : 3);

template <size_t kTile, template <TileShape> typename Dequant>
__global__ void __launch_bounds__(kShapeOf<kTile>.threads(),
                                  kMinBlocks<kShapeOf<kTile>, Dequant<kShapeOf<kTile>>>)
    row_major_kernel(const __grid_constant__ MmaArguments arguments) {
  constexpr TileShape kShape = kShapeOf<kTile>;
  using Shared = SharedStorage<kShape, Dequant<kShape>>;
  static_assert(Shared::bytes(false) <= sm80::kSharedLimit && Shared::bytes(true) <= sm80::kLargeSharedLimit);
  const RowMajorParams& params = arguments.params;
  auto& shared = ptx::shared_storage<Shared>();
  if (!params.widens_input() || params.k == 0) ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const auto columns = ceil_div(static_cast<int>(params.n), kShape.rows());
  for_each_window<kShape.tokens>(
      params,
      columns * arguments.splits.count, [&](int stack, int window, int part) __attribute__((always_inline)) {
        const int split = kShape.can_split ? part / columns : 0;
        run_window(arguments,
                   {.stack = stack,
                    .first_token = window,
                    .first_row = (part - split * columns) * kShape.rows(),
                    .split = split},
                   shared);
      });
  ptx::pdl_wait();  // even without work, so that the next kernel's wait covers the widening
}

__global__ void __launch_bounds__(kSplitThreads)
    add_row_major_splits_kernel(const __grid_constant__ MmaArguments arguments) {
  const RowMajorParams& params = arguments.params;
  add_splits(arguments.splits, [&](int token, int row, const float(&sums)[4]) {
    const auto m = static_cast<int>(params.m);
    const int64_t offset = params.output_offset(token / m, token % m);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (row + i < params.n) params.store(offset, row + i, sums[i]);
    }
  });
}

template <template <TileShape> typename Dequant>
void launch_tile(const Stream& stream, size_t tile, const MmaArguments& arguments) {
  with_index<kTiles.size()>(sm80::kernel_of_tile(kTiles, tile), [&](auto index) {
    constexpr size_t kTile = decltype(index)::value;
    constexpr TileShape kShape = kShapeOf<kTile>;
    const int64_t columns = ceil_div(arguments.params.n, kShape.rows()) * arguments.splits.count;
    launch<row_major_kernel<kTile, Dequant>>(
        stream,
        {window_blocks(stream.device, arguments.params, kShape.tokens, columns), kShape.threads(),
         SharedStorage<kShape, Dequant<kShape>>::bytes(arguments.has_most_stages)},
        arguments);
  });
}

}  // namespace

void launch_gemm(const Stream& stream, size_t tile, const RowMajorParams& params, const Splits& splits) {
  const MmaArguments arguments{params, splits, sm80::has_most_stages(stream.device)};
  const billfish_encoding& encoding = params.weights.encoding;
  if (encoding.format == BILLFISH_MXFP4) {
    launch_tile<E2m1RowDequant>(stream, tile, arguments);
  } else if (encoding.format == BILLFISH_PLAIN_BF16) {
    launch_tile<Bf16RowDequant>(stream, tile, arguments);
  } else if (encoding.block_k == 128 && encoding.block_rows % 32 == 0) {
    launch_tile<E4m3BlockDequant>(stream, tile, arguments);
  } else {
    launch_tile<E4m3RowDequant>(stream, tile, arguments);
  }
  if (splits.count > 1) launch<add_row_major_splits_kernel>(stream, grid_for(splits), arguments);
}

}  // namespace billfish::cuda::row_major
