// The first pass for many tokens, which is bound by memory. A CTA splits its part of fn only once.
//
// Tile:     a CTA keeps one slice of fn in shared memory, and shares the tokens with the slice's other CTAs.
// Warps:    each takes its own groups of eight tokens through the whole slice, with 64 columns in flight.
// Barriers: one __syncthreads(), after fn is stored.
#include "ops/hyper/sm80.cuh"

namespace billfish::cuda::hyper {
namespace {

constexpr int kStagedThreads = 512;  // on an SM
constexpr int kBlocksInFlight = 2;   // a cache line of each row

// A block of fn as A fragments.
struct BlockWeights {
  Vector<4> fragments[kStreams][kAtoms][2][kWarp];
};

// Columns past the width, and the features that the head lacks, are zeros.
__device__ __forceinline__ void stage_weights(const SlicedArguments& arguments, int first_column,
                                              BlockWeights* weights) {
  // A load is four floats. Eight make a block's row, and 96 rows a block.
  constexpr unsigned kRows = kStreams * HyperParams::kFeatures;
  constexpr int kLoads = 6;
  const HyperParams& params = arguments.params;
  const auto width = static_cast<unsigned>(params.width);
  const unsigned rows = params.features * kStreams;
  const unsigned quad = threadIdx.x % 8;
  const unsigned step = blockDim.x / 8;
#pragma unroll 1
  for (unsigned first = threadIdx.x / 8; first < arguments.columns / kBlock * kRows; first += kLoads * step) {
    Vector<4> floats[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const unsigned row = first + i * step;
      const unsigned column = first_column + row / kRows * kBlock + quad * 4;
      if (column < width && row % kRows < rows)
        floats[i] = *reinterpret_cast<const Vector<4>*>(params.fn + (row % kRows * width + column));
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const unsigned row = first + i * step;
      const unsigned feature = row % kRows / kStreams;
      weights[row / kRows].fragments[row % kStreams][feature / 8][quad % 2][feature % 8 * 4 + quad / 2] =
          fragment_of(floats[i]);
    }
  }
}

__device__ __forceinline__ void store_sums(const SlicedArguments& arguments, const GroupAcc& acc,
                                           int first_token, int slice) {
#pragma unroll
  for (int which = 0; which < 2; ++which) {
    const int token = first_token + lane_index() % 4 * 2 + which;
    if (token >= arguments.params.tokens) continue;
    float* sums =
        arguments.params.sums_of(token, arguments.slices) + (slice * HyperParams::kSums + lane_index() / 4);
#pragma unroll
    for (int atom = 0; atom <= kAtoms; ++atom) sums[atom * 8] = acc.sum(atom, which);
  }
}

// Tokens and columns past the last repeat it, and are never used.
__global__ void __launch_bounds__(kStagedThreads, 1)
    staged_kernel(const __grid_constant__ SlicedArguments arguments) {
  if (only_fences()) return;
  const HyperParams& params = arguments.params;
  const int width = static_cast<int>(params.width);
  const int tokens = static_cast<int>(params.tokens);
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
  Columns blocks[kBlocksInFlight];
  int block_column = first_column;
  const auto column_of = [&](int block) { return block_column + block * kBlock + lane_index() % 4 * 8; };
  const auto load = [&] {
    const int token = min(first_token + lane_index() / 4, tokens - 1);
#pragma unroll
    for (int i = 0; i < kBlocksInFlight; ++i)
      blocks[i].load(params, token, min(column_of(i), end_column - 8));
    if (params.y != nullptr && block_column == first_column) update.load(params, token);
  };
  if (first_token < tokens) load();
  auto* weights = &ptx::shared_storage<BlockWeights>();
  stage_weights(arguments, first_column, weights);
  __syncthreads();

  GroupAcc acc;
#pragma unroll 1
  while (first_token < tokens) {
    const int token = first_token + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < kBlocksInFlight; ++i) {
      if (params.y != nullptr) {
        update.apply(blocks[i]);
        if (token < tokens && column_of(i) < end_column) blocks[i].store(params, token, column_of(i));
      }
      if (column_of(i) >= end_column) blocks[i] = {};
      const BlockWeights& block = weights[(block_column - first_column) / kBlock + i];
#pragma unroll
      for (int stream = 0; stream < kStreams; ++stream) {
        acc.add(blocks[i].streams[stream],
                [&](int atom, int half) { return block.fragments[stream][atom][half][lane_index()]; });
      }
    }
    block_column += kBlocksInFlight * kBlock;
    if (block_column >= end_column) {
      store_sums(arguments, acc, first_token, slice);
      acc = {};
      block_column = first_column;
      first_token += tokens_step;
    }
    if (first_token < tokens) load();
  }
}

}  // namespace

void launch_staged(const Stream& stream, const TileShape& tile, const SlicedArguments& arguments) {
  // As many CTAs for each slice as are resident at once, or as have tokens.
  const int threads = tile.warps * kWarp;
  const int resident = stream.device.processors * (kStagedThreads / threads);
  const int64_t ctas =
      std::clamp<int64_t>(resident / arguments.slices, 1, ceil_div(arguments.params.tokens, kGroup));
  const Grid grid{.blocks = 1 + ctas * arguments.slices,
                  .threads = threads,
                  .shared_bytes = tile.columns / kBlock * sizeof(BlockWeights),
                  .needs_l1 = true};
  launch<staged_kernel>(stream, grid, arguments);
}

}  // namespace billfish::cuda::hyper
