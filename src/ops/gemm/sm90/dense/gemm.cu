// The dense GEMM on wgmma, for block FP8 or FP8 by rows, and consecutive e4m3 tokens, which TMA can load:
// persistent and warp-specialised. It reads the same packed blocks as the grouped kernel, and does the same
// arithmetic in the same order.
//
// Tile:     64 to 256 tokens (the wgmma's M) by 64 to 192 weight rows (its N). Clusters of 1 or 2 CTAs take
//           tiles round-robin, and every warp works out the order for itself.
// Warps:    1 or 2 consumer warpgroups, each with its own tokens, run mainloop.cuh and store from registers.
//           The last warpgroup produces: warp 0 loads weights by cp.async.bulk, warp 1 tokens by TMA
//           (multicast in a pair), and warps 2 and 3 scales by cp.async. Past the last token or the end of k,
//           tokens are zero, and weights and scales repeat the last ones, which are finite.
// Barriers: stage.full   warps 0 and 1 (expect_tx) and 64 scale threads -> consumers
//           stage.empty  every consumer thread, and a lane of each consumer warp of the peer -> producers
#include "cuda/pipeline/cluster.cuh"
#include "cuda/pipeline/global.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/sm90/dense/mainloop.cuh"

namespace billfish::cuda::sm90::dense {
namespace {

constexpr int kCodesBytes = sizeof(PackedE4m3::codes);
constexpr int kScaleThreads = 2 * kWarp;

struct KernelArguments {
  ptx::TmaDescriptor tokens;  // in boxes of half a tile
  GemmArguments gemm;
  int cluster_size;
  int cluster_columns;  // how many clusters' tiles cover the weights
};

// Calls `body(first_token, first_row_block)` for each tile of this CTA. Row blocks may lie past the last.
template <TileShape kShape, typename Body>
__device__ __forceinline__ void for_each_tile(const KernelArguments& arguments, Body body) {
  const unsigned shift = arguments.cluster_size - 1;
  const unsigned token_tiles = arguments.gemm.tile_count;
#pragma unroll 1
  for (unsigned number = blockIdx.x >> shift; number < token_tiles * arguments.cluster_columns;
       number += gridDim.x >> shift) {
    const TileCoordinates tile =
        rasterize<kShape.tokens()>(number, token_tiles, arguments.cluster_columns, arguments.cluster_size);
    body(static_cast<int>(tile.token_tile) * kShape.tokens(),
         static_cast<int>(tile.column) * kShape.row_blocks);
  }
}

template <TileShape kShape>
struct SharedStorage {
  using Scales = StageScales<kShape.k_blocks, kShape.row_blocks * kRowBlockRows, kShape.tokens()>;

  static constexpr int kTokenBytes = kShape.tokens() * kSwizzleBytes;
  static constexpr int kWeightBytes = kShape.row_blocks * kCodesBytes;
  static constexpr int kStages =
      227 * 1024 / (kShape.k_blocks * (kTokenBytes + kWeightBytes) + sizeof(Scales) + 16);

  // Both in the 128-byte swizzle.
  alignas(1024) uint8_t tokens[kStages][kShape.k_blocks][kTokenBytes];
  uint8_t weights[kStages][kShape.k_blocks][kWeightBytes];
  Scales scales[kStages];
  StageBarriers<kStages> stage;

  __device__ __forceinline__ void initialize_barriers(int cluster_size) {
    if (const int i = thread_index(); i < kStages)
      initialize_cluster_stage(stage, i, 2 + kScaleThreads, cluster_size, kShape.consumers);
    ptx::fence_async_proxy();
  }
};

__device__ __forceinline__ const uint8_t* row_block_of(const GemmArguments& gemm, int row_block) {
  return gemm.weights +
         int64_t{min(row_block, gemm.layout.row_blocks - 1)} * (gemm.layout.steps * sizeof(PackedE4m3));
}

// The weights do not depend on the previous kernel, so they can load while it runs.
template <TileShape kShape>
__device__ __forceinline__ void load_weights(const KernelArguments& arguments,
                                             SharedStorage<kShape>& shared) {
  using Shared = SharedStorage<kShape>;
  const GemmArguments& gemm = arguments.gemm;
  const SharedAddresses addresses(shared);
  const uint64_t policy = ptx::cache_policy(gemm.tile_count == 1);
  PipelineState<Shared::kStages> stage;
  for_each_tile<kShape>(arguments, [&](int /*first_token*/, int first_row_block) {
#pragma unroll 1
    for (int step = 0; step < gemm.layout.steps; step += kShape.k_blocks, stage.advance()) {
      stage.wait_empty(addresses.stage_empty());
      if (!ptx::elect_one()) continue;
      const uint32_t barrier = stage.barrier(addresses.stage_full());
      ptx::mbarrier_arrive_expect_tx(barrier, sizeof shared.weights[0]);
#pragma unroll
      for (int i = 0; i < kShape.k_blocks * kShape.row_blocks; ++i) {
        ptx::cp_async_bulk(addresses.weights() + stage.index() * sizeof shared.weights[0] + i * kCodesBytes,
                           row_block_of(gemm, first_row_block + i % kShape.row_blocks) +
                               min(step + i / kShape.row_blocks, gemm.layout.steps - 1) * sizeof(PackedE4m3),
                           kCodesBytes, barrier, policy);
      }
    }
  });
  producer_tail(arguments.cluster_size, stage, addresses.stage_empty());
}

template <TileShape kShape>
__device__ __forceinline__ void load_tokens(const KernelArguments& arguments, SharedStorage<kShape>& shared) {
  using Shared = SharedStorage<kShape>;
  constexpr int kHalf = kShape.tokens() / 2;
  const SharedAddresses addresses(shared);
  PipelineState<Shared::kStages> stage;
  for_each_tile<kShape>(arguments, [&](int first_token, int /*first_row_block*/) {
#pragma unroll 1
    for (int step = 0; step < arguments.gemm.layout.steps; step += kShape.k_blocks, stage.advance()) {
      wait_cluster_empty(stage, addresses.stage_empty());
      if (!ptx::elect_one()) continue;
      const uint32_t barrier = stage.barrier(addresses.stage_full());
      ptx::mbarrier_arrive_expect_tx(barrier, sizeof shared.tokens[0]);
#pragma unroll
      for (int k_block = 0; k_block < kShape.k_blocks; ++k_block) {
        const uint32_t to =
            addresses.tokens() + stage.index() * sizeof shared.tokens[0] + k_block * Shared::kTokenBytes;
        const int byte = (step + k_block) * kSwizzleBytes;
        if (arguments.cluster_size == 2) {
          const int own = block_index() % 2 * kHalf;
          ptx::tma_load_multicast(to + own * kSwizzleBytes, arguments.tokens, {byte, first_token + own},
                                  barrier);
        } else {
          ptx::tma_load(to, arguments.tokens, {byte, first_token}, barrier);
          ptx::tma_load(to + kHalf * kSwizzleBytes, arguments.tokens, {byte, first_token + kHalf}, barrier);
        }
      }
    }
  });
}

// Scales are copied a word at a time, so that the tokens' scales may have any strides.
template <TileShape kShape>
__device__ __forceinline__ void gather_scales(const KernelArguments& arguments, SharedStorage<kShape>& shared,
                                              int thread) {
  using Shared = SharedStorage<kShape>;
  using Scales = typename Shared::Scales;
  constexpr int kThreadTokens = kShape.tokens() / kScaleThreads;
  constexpr int kWeightScales = 4 * kShape.row_blocks;
  const GemmArguments& gemm = arguments.gemm;
  const SharedAddresses addresses(shared);
  PipelineState<Shared::kStages> stage;
  for_each_tile<kShape>(arguments, [&](int first_token, int first_row_block) {
    const float* tokens[kThreadTokens];
#pragma unroll
    for (int i = 0; i < kThreadTokens; ++i) {
      tokens[i] = gemm.quantized.scale(min(first_token + i * kScaleThreads + thread, gemm.slots - 1), 0);
    }
    const uint8_t* weights = row_block_of(gemm, first_row_block + thread / 4) + offsetof(PackedE4m3, scales) +
                             thread % 4 * sizeof(PackedE4m3::scales[0][0]);
#pragma unroll 1
    for (int step = 0; step < gemm.layout.steps; step += kShape.k_blocks, stage.advance()) {
      const uint32_t own = addresses.scales(stage.index()) + thread * sizeof(float);
      stage.wait_empty(addresses.stage_empty());
#pragma unroll
      for (int k_block = 0; k_block < kShape.k_blocks; ++k_block) {
        const auto group = static_cast<uint32_t>(min(step + k_block, gemm.layout.steps - 1));
#pragma unroll
        for (int i = 0; i < kThreadTokens; ++i) {
          ptx::cp_async_word(own + offsetof(Scales, tokens) +
                                 (k_block * kShape.tokens() + i * kScaleThreads) * sizeof(float),
                             tokens[i] + uint64_t{group} * gemm.quantized.scale_group_step);
        }
        if (thread >= kWeightScales) continue;
        ptx::cp_async_word(own + k_block * kWeightScales * sizeof(float),
                           weights + group * sizeof(PackedE4m3));
      }
      ptx::cp_async_mbarrier_arrive(stage.barrier(addresses.stage_full()));
    }
  });
  ptx::cp_async_wait_all();
}

// The order of a packed block's rows gives a lane runs of eight consecutive outputs, with no transposition.
template <TileShape kShape, bool kGated, bool kRowScales>
class Consumer {
 public:
  using Shared = SharedStorage<kShape>;

  __device__ __forceinline__ Consumer(const KernelArguments& arguments, Shared& shared, int index)
      : arguments_(arguments), loop_(shared, index) {}

  __device__ __forceinline__ void run() {
    const GemmArguments& gemm = arguments_.gemm;
    const bool correlated = trailer_of(gemm.layout, gemm.weights).has_correlated_signs != 0;
    const bool prepared = kGated || header_of(gemm, gemm.weights).is_for(gemm.layout_hash);
    for_each_tile<kShape>(arguments_, [&](int first_token, int first_row_block) {
      Acc acc[kShape.passes] = {};
      if (uniform(correlated) != 0) {
        loop_.multiply_promoting_each(acc, gemm.layout.steps, arguments_.cluster_size);
      } else {
        loop_.multiply(acc, gemm.layout.steps, arguments_.cluster_size);
      }
      if (kGated || gemm.output_dtype == BILLFISH_BF16) {
        store<BILLFISH_BF16>(acc, first_token, first_row_block, prepared);
      } else if constexpr (!kGated) {
        store<BILLFISH_F16>(acc, first_token, first_row_block, prepared);
      }
    });
  }

 private:
  using Loop = Mainloop<Shared, kShape.passes, kGated ? 2 : 1>;
  using Acc = typename Loop::Acc;                       // [pair of atoms][atom][half][token][2 g]
  static constexpr int kPairs = 2 * kShape.row_blocks;  // of MMA atoms

  template <DType kType>
  __device__ __forceinline__ void store(const Acc (&acc)[kShape.passes], int first_token, int first_row_block,
                                        bool prepared) const {
    const GemmArguments& gemm = arguments_.gemm;
#pragma unroll
    for (int pair = 0; pair < kPairs; ++pair) {
      const int row = first_row_block * kRowBlockRows + row_block_row(2 * pair, lane_index() % 4 * 2, 0);
      if (row >= gemm.layout.rows) return;
      float bias[8];
#pragma unroll
      for (float& each : bias) each = prepared ? 0.0F : NAN;
#pragma unroll
      for (int i = 0; i < 8 && gemm.layout.has_bias && prepared; ++i)
        bias[i] = reinterpret_cast<const float*>(gemm.weights + gemm.layout.bias_offset)[row + i];
      float factors[8];
#pragma unroll
      for (int i = 0; i < 8; ++i)
        factors[i] = kRowScales
                         ? reinterpret_cast<const float*>(gemm.weights + gemm.layout.shifts_offset)[row + i]
                         : 1;
#pragma unroll
      for (int own = 0; own < 2 * kShape.passes; ++own) {
        const int token = first_token + loop_.lane_token(own / 2) + own % 2 * 8;
        if (token >= gemm.slots) break;
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float sum = acc[own / 2][pair * 16 + i % 4 * 4 + own % 2 * 2 + i / 4];
          values[i] = kRowScales ? fmaf(sum, factors[i], bias[i]) : sum + bias[i];
        }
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
  Loop loop_;
};

constexpr int kProducerRegisters = 40;
constexpr int kConsumerRegisters = 232;

template <size_t kTile>
constexpr TileShape kShapeOf = kTiles[kTile].shape;

template <size_t kTile, bool kGated, bool kRowScales>
__global__ void __launch_bounds__(kShapeOf<kTile>.threads(), 1)
    dense_kernel(const __grid_constant__ KernelArguments arguments) {
  constexpr TileShape kShape = kShapeOf<kTile>;
  const GemmArguments& gemm = arguments.gemm;
  auto& shared = ptx::shared_storage<SharedStorage<kShape>>();
  shared.initialize_barriers(arguments.cluster_size);
  if (thread_index() == kWarp) ptx::prefetch_tma_descriptor(arguments.tokens);
  __syncthreads();
  if (arguments.cluster_size == 2) ptx::cluster_sync();
  prefetch_share(gemm.prefetch);
  if (gemm.pdl == Pdl::kEverything) ptx::pdl_wait();

  const int warp = warp_index();
  if (warp / kWarpgroupWarps < kShape.consumers) {
    if constexpr (kShape.consumers > 1) ptx::setmaxnreg_inc<kConsumerRegisters>();
    Consumer<kShape, kGated, kRowScales>(arguments, shared,
                                         kShape.consumers == 1 ? 0 : warp / kWarpgroupWarps)
        .run();
  } else {
    if constexpr (kShape.consumers > 1) ptx::setmaxnreg_dec<kProducerRegisters>();
    if (warp % kWarpgroupWarps == 0) return load_weights(arguments, shared);
    ptx::pdl_wait();
    ptx::pdl_fence_and_launch_dependents();
    if (warp % kWarpgroupWarps == 1) return load_tokens(arguments, shared);
    gather_scales(arguments, shared, thread_index() % kScaleThreads);
  }
}

template <bool kRowScales>
void launch_tile(const Stream& stream, size_t tile, const GemmArguments& gemm) {
  const TileShape& shape = kTiles[tile].shape;
  const int columns = ceil_div(gemm.layout.row_blocks, shape.row_blocks);
  // The CTAs of a pair wait for each other, so multicast pays only where L2 is the bottleneck.
  const int cluster_size = stream.device.has_clusters && columns > 1 && gemm.slots >= 512 ? 2 : 1;
  const QuantizedRows& rows = gemm.quantized;
  const KernelArguments arguments{
      ptx::make_tma_descriptor({rows.values, rows.row_bytes, gemm.slots, rows.stride}, shape.tokens() / 2),
      gemm, cluster_size, ceil_div(columns, cluster_size)};
  const int64_t clusters = std::min<int64_t>(int64_t{gemm.tile_count} * arguments.cluster_columns,
                                             stream.device.processors / cluster_size);
  with_index<kTiles.size()>(tile, [&](auto index) {
    constexpr size_t kTile = decltype(index)::value;
    const Grid grid{clusters * cluster_size, shape.threads(), sizeof(SharedStorage<kShapeOf<kTile>>),
                    cluster_size};
    if (gemm.gated) return launch<dense_kernel<kTile, true, kRowScales>>(stream, grid, arguments);
    launch<dense_kernel<kTile, false, kRowScales>>(stream, grid, arguments);
  });
}

}  // namespace

void launch_gemm(const Stream& stream, size_t tile, const GemmArguments& gemm) {
  launch_tile<false>(stream, tile, gemm);
}

void launch_gemm_by_rows(const Stream& stream, size_t tile, const GemmArguments& gemm) {
  launch_tile<true>(stream, tile, gemm);
}

}  // namespace billfish::cuda::sm90::dense
