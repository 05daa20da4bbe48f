// The first pass: merges the streams, and multiplies them by fn on mma.sync. An fp32 weight is split into two
// bf16 terms, which are rows g and g + 8 of the MMA. The sums of squares are the diagonal of the tokens times
// themselves. The merge alone is here too.
//
// Tile:     a CTA keeps one slice of fn in shared memory: 32 to 256 columns of each stream. Eight tokens are
//           the MMA's N, and a lane has eight neighbouring columns of one token in each block of 32.
// Warps:    each takes its own groups of eight tokens through the whole slice, from global memory to
// registers. Barriers: one __syncthreads(), after fn is stored.
#include "cuda/pipeline/global.cuh"
#include "cuda/pipeline/split.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/hyper/mixing.hpp"

namespace billfish::cuda::hyper {
namespace {

using mixing::kStreams;

constexpr int kBlock = 32;  // columns
constexpr int kGroup = 8;   // tokens
constexpr int kAtoms = HyperParams::kFeatures / 8;
constexpr int kMostProjectThreads = 512;

// A block of fn as the MMA's A fragments. A lane's eight columns take two MMAs.
struct BlockWeights {
  Vector<4> fragments[kStreams][kAtoms][2][kWarp];
};

struct ProjectArguments {
  HyperParams params;
  int columns;  // in a slice
  int slices;
};

// Eight columns of a token.
struct Columns {
  __device__ __forceinline__ void load(const HyperParams& params, int token, int column) {
    const int width = static_cast<int>(params.width);
#pragma unroll
    for (int i = 0; i < kStreams; ++i)
      streams[i] = Vector<4>::load(params.streams_of(token) + (i * width + column) * 2);
    if (params.y != nullptr) y = Vector<4>::load(params.y_of(token) + column * 2);
  }

  __device__ __forceinline__ void store(const HyperParams& params, int token, int column) const {
    const int width = static_cast<int>(params.width);
#pragma unroll
    for (int i = 0; i < kStreams; ++i) streams[i].store(params.updated_of(token) + (i * width + column) * 2);
  }

  Vector<4> streams[kStreams];
  Vector<4> y;
};

// A token's post and comb from the sublayer before.
class Update {
 public:
  __device__ __forceinline__ void load(const HyperParams& params, int token) {
    post_ = reinterpret_cast<const Vector<4>*>(params.update_post)[token];
#pragma unroll
    for (int i = 0; i < kStreams; ++i)
      comb_[i] = reinterpret_cast<const Vector<4>*>(params.update_comb)[token * kStreams + i];
  }

  __device__ __forceinline__ void apply(Columns& columns) const {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      float sums[kStreams][2];
#pragma unroll
      for (int i = 0; i < 2 * kStreams; ++i) {
        const int to = i / 2;
        const int half = i % 2;
        float sum =
            float_from_bits(post_.word[to]) * ptx::widen_half<BILLFISH_BF16>(columns.y.word[word], half);
#pragma unroll
        for (int from = 0; from < kStreams; ++from) {
          sum = fmaf(float_from_bits(comb_[from].word[to]),
                     ptx::widen_half<BILLFISH_BF16>(columns.streams[from].word[word], half), sum);
        }
        sums[to][half] = sum;
      }
#pragma unroll
      for (int to = 0; to < kStreams; ++to)
        columns.streams[to].word[word] = ptx::round_to_pair<BILLFISH_BF16>(sums[to][0], sums[to][1]);
    }
  }

 private:
  Vector<4> post_;
  Vector<4> comb_[kStreams];
};

class GroupAcc {
 public:
  __device__ __forceinline__ void add(const BlockWeights& weights, const Columns& columns) {
#pragma unroll
    for (int i = 0; i < 2 * kStreams; ++i) {
      const uint32_t first = columns.streams[i / 2].word[i % 2 * 2];
      const uint32_t second = columns.streams[i / 2].word[i % 2 * 2 + 1];
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom) {
        const Vector<4> fragment = weights.fragments[i / 2][atom][i % 2][lane_index()];
        ptx::mma<BILLFISH_BF16>(acc_[atom], fragment.word, first, second);
      }
      const uint32_t tokens[4] = {first, 0, second, 0};
      ptx::mma<BILLFISH_BF16>(acc_[kAtoms], tokens, first, second);
    }
  }

  // Of a token's last eight sums, number token % 8 is its sum of squares. The rest are never used.
  __device__ __forceinline__ void store(const ProjectArguments& arguments, int first_token, int slice) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = first_token + lane_index() % 4 * 2 + i;
      if (token >= arguments.params.tokens) continue;
      float* sums =
          arguments.params.sums_of(token, arguments.slices) + slice * HyperParams::kSums + lane_index() / 4;
#pragma unroll
      for (int atom = 0; atom <= kAtoms; ++atom) sums[atom * 8] = acc_[atom][i] + acc_[atom][i + 2];
    }
  }

 private:
  float acc_[kAtoms + 1][4] = {};
};

// Columns past the width, and the features that the head lacks, are zeros.
template <int kLoads>
__device__ __forceinline__ void stage_weights(const ProjectArguments& arguments, int first_column,
                                              BlockWeights* weights) {
  // A load is four floats. Eight make a block's row, and 96 rows a block.
  constexpr int kRows = kStreams * HyperParams::kFeatures;
  const HyperParams& params = arguments.params;
  const int width = static_cast<int>(params.width);
  const int quad = thread_index() % 8;
  const int step = block_threads() / 8;
#pragma unroll 1
  for (int first = thread_index() / 8; first < arguments.columns / kBlock * kRows; first += kLoads * step) {
    Vector<4> floats[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const unsigned row = first + i * step;
      const int column = first_column + static_cast<int>(row / kRows) * kBlock + quad * 4;
      if (column < width && static_cast<int>(row % kRows) < params.features * kStreams)
        floats[i] = *reinterpret_cast<const Vector<4>*>(params.fn + (row % kRows * width + column));
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const unsigned row = first + i * step;
      const unsigned feature = row % kRows / kStreams;
      Vector<4> fragment;
#pragma unroll
      for (int pair = 0; pair < 4; pair += 2) {
        split_into_bf16(float_from_bits(floats[i].word[pair]), float_from_bits(floats[i].word[pair + 1]),
                        fragment.word[pair], fragment.word[pair + 1]);
      }
      weights[row / kRows].fragments[row % kStreams][feature / 8][quad % 2][feature % 8 * 4 + quad / 2] =
          fragment;
    }
  }
}

// A warp has kBlocks blocks in flight. Tokens past the last repeat it, and are never stored.
template <int kBlocks>
__global__ void __launch_bounds__(kMostProjectThreads, 1)
    project_kernel(const __grid_constant__ ProjectArguments arguments) {
  const HyperParams& params = arguments.params;
  const int width = static_cast<int>(params.width);
  const int tokens = static_cast<int>(params.tokens);
  // CTA 0 only fences for the second pass, which would delay any work that it had.
  if (block_index() == 0) {
    ptx::pdl_wait();
    return ptx::pdl_fence_and_launch_dependents();
  }
  const int slice = (block_index() - 1) % arguments.slices;
  const int first_column = slice * arguments.columns;
  const int end_column = min(first_column + arguments.columns, width);
  const int ctas = static_cast<int>(gridDim.x - 1) / arguments.slices;  // that share the slice
  const int tokens_step = ctas * block_threads() / kWarp * kGroup;
  int first_token = (warp_index() * ctas + (block_index() - 1) / arguments.slices) * kGroup;
  if (thread_index() < params.features * kStreams && block_index() <= arguments.slices)
    ptx::prefetch_to_l2(params.fn + (thread_index() * width + first_column), (end_column - first_column) * 4);
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  Update update;
  Columns blocks[kBlocks];
  int block_column = first_column;
  const auto column_of = [&](int block) { return block_column + block * kBlock + lane_index() % 4 * 8; };
  const auto load = [&] {
    const int token = min(first_token + lane_index() / 4, tokens - 1);
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) blocks[i].load(params, token, min(column_of(i), end_column - 8));
    if (params.y != nullptr && block_column == first_column) update.load(params, token);
  };
  if (first_token < tokens) load();
  auto* weights = &ptx::shared_storage<BlockWeights>();
  stage_weights<3 * kBlocks>(arguments, first_column, weights);
  __syncthreads();

  GroupAcc acc;
#pragma unroll 1
  while (first_token < tokens) {
    const int token = first_token + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      if (params.y != nullptr) {
        update.apply(blocks[i]);
        if (token < tokens && column_of(i) < end_column) blocks[i].store(params, token, column_of(i));
      }
      if (column_of(i) >= end_column) blocks[i] = {};
      acc.add(weights[(block_column - first_column) / kBlock + i], blocks[i]);
    }
    block_column += kBlocks * kBlock;
    if (block_column >= end_column) {
      acc.store(arguments, first_token, slice);
      acc = {};
      block_column = first_column;
      first_token += tokens_step;
    }
    if (first_token < tokens) load();
  }
}

constexpr int kMergeThreads = 128;

__global__ void __launch_bounds__(kMergeThreads) merge_kernel(const __grid_constant__ HyperParams params) {
  const int width = static_cast<int>(params.width);
  const int ctas = ceil_div(width, kMergeThreads * 8);  // for each token
  const int token = block_index() / ctas;
  const int column = (block_index() % ctas * kMergeThreads + thread_index()) * 8;
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  if (column >= width) return;
  Update update;
  Columns columns;
  columns.load(params, token, column);
  update.load(params, token);
  update.apply(columns);
  columns.store(params, token, column);
}

}  // namespace

void launch_hyper(const Stream& stream, size_t tile, const HyperParams& params) {
  if (params.features == 0) {
    const int64_t blocks = params.tokens * ceil_div(params.width, kMergeThreads * 8);
    return launch<merge_kernel>(stream, {.blocks = blocks, .threads = kMergeThreads}, params);
  }
  const TileShape& shape = kTiles[params.tokens > kMostNarrowTokens ? std::max(tile, kFirstWideTile) : tile];
  const ProjectArguments arguments{params, shape.columns,
                                   static_cast<int>(ceil_div(params.width, shape.columns))};
  // As many CTAs for each slice as are resident at once, or as have tokens.
  const int threads = shape.warps * kWarp;
  const int resident = stream.device.processors * (kMostProjectThreads / threads);
  const int64_t ctas = std::clamp<int64_t>(resident / arguments.slices, 1, ceil_div(params.tokens, kGroup));
  const Grid grid{.blocks = 1 + ctas * arguments.slices,
                  .threads = threads,
                  .shared_bytes = shape.columns / kBlock * sizeof(BlockWeights),
                  .needs_l1 = params.tokens > kMostNarrowTokens};
  if (tile < kFirstWideTile && params.tokens <= kMostNarrowTokens) {
    launch<project_kernel<1>>(stream, grid, arguments);
  } else {
    launch<project_kernel<2>>(stream, grid, arguments);
  }
  launch_collapse(stream, arguments.slices, params);
}

}  // namespace billfish::cuda::hyper
