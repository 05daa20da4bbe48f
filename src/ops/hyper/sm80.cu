// The order of the GPU's launches, and the merge alone, in which a thread has eight columns of a token.
#include "ops/hyper/sm80.cuh"

namespace billfish::cuda::hyper {
namespace {

constexpr int kMergeThreads = 128;

__global__ void __launch_bounds__(kMergeThreads)
    merge_kernel(const __grid_constant__ SlicedArguments arguments) {
  const HyperParams& params = arguments.params;
  const int token = block_index() / arguments.slices;
  const int column = block_index() % arguments.slices * arguments.columns + thread_index() * 8;
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
  if (column >= params.width) return;
  Update update;
  Columns columns;
  columns.load(params, token, column);
  update.load(params, token);
  update.apply(columns);
  columns.store(params, token, column);
}

SlicedArguments in_slices_of(int columns, const HyperParams& params) {
  return {params, columns, static_cast<int>(ceil_div(params.width, columns))};
}

}  // namespace

void launch_hyper(const Stream& stream, size_t tile, const HyperParams& params) {
  if (params.features == 0) {
    const SlicedArguments arguments = in_slices_of(kMergeThreads * 8, params);
    return launch<merge_kernel>(
        stream, {.blocks = params.tokens * arguments.slices, .threads = kMergeThreads}, arguments);
  }
  const TileShape& shape = kTiles[params.tokens > kMostNarrowTokens ? std::max(tile, kFirstWideTile) : tile];
  const SlicedArguments arguments = in_slices_of(shape.columns, params);
  (shape.is_staged ? launch_staged : launch_direct)(stream, shape, arguments);
  launch_collapse(stream, arguments);
}

}  // namespace billfish::cuda::hyper
