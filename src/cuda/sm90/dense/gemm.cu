// Block FP8 times e4m3 rows that lie in order, which is what lets whole boxes of them be copied at once. It
// reads the same slabs as the grouped kernel, and does the same arithmetic in the same order.
#include "cuda/launch.cuh"
#include "cuda/prefetch.cuh"
#include "cuda/sm90/dense/consumer.cuh"
#include "cuda/sm90/dense/producers.cuh"

namespace billfish::cuda::sm90::dense {
namespace {

constexpr int kProducerRegisters = 40;
constexpr int kConsumerRegisters = 232;

template <size_t kTile, bool kGated>
constexpr TileShape kShapeOf = kTiles[kTile].shape.with_gating(kGated);

template <size_t kTile, bool kGated>
__global__ void __launch_bounds__(kShapeOf<kTile, kGated>.threads(), 1)
    dense_kernel(const __grid_constant__ KernelArguments arguments) {
  constexpr TileShape kShape = kShapeOf<kTile, kGated>;
  constexpr int kGroupWarps = kWarpgroup / kWarp;
  const GemmArguments& gemm = arguments.gemm;
  auto& shared = ptx::shared_storage<SharedStorage<kShape>>();
  shared.initialize_barriers(arguments.team);
  if (thread_index() == kWarp) ptx::prefetch_map(arguments.tokens);
  __syncthreads();
  if (arguments.team == 2) ptx::synchronize_pair();
  prefetch_share(gemm.prefetch);
  if (gemm.dependence == Dependence::kEverything) ptx::wait_for_predecessor();

  const int warp = warp_index();
  if (warp / kGroupWarps < kShape.consumers) {
    if constexpr (kShape.consumers > 1) ptx::take_registers<kConsumerRegisters>();
    Consumer<kShape, kGated>(arguments, shared, kShape.consumers == 1 ? 0 : warp / kGroupWarps).run();
  } else {
    if constexpr (kShape.consumers > 1) ptx::give_up_registers<kProducerRegisters>();
    if (warp % kGroupWarps == 0) return stream_weights(arguments, shared);
    ptx::wait_for_predecessor();
    ptx::release_successor();
    if (warp % kGroupWarps == 1) return stream_tokens(arguments, shared);
    gather_scales(arguments, shared, thread_index() % kScaleThreads);
  }
}

template <size_t kTile, bool kGated>
void launch_tile(const Queue& queue, int64_t teams, const KernelArguments& arguments) {
  constexpr TileShape kShape = kShapeOf<kTile, kGated>;
  launch<dense_kernel<kTile, kGated>>(
      queue, {teams * arguments.team, kShape.threads(), sizeof(SharedStorage<kShape>), arguments.team},
      arguments);
}

}  // namespace

void launch_gemm(const Queue& queue, size_t tile, const GemmArguments& gemm) {
  const TileShape& shape = kTiles[tile].shape;
  const int columns = ceil_div(gemm.layout.strips, shape.strips);
  // Pairs wait for each other, which pays only where L2 is busy.
  const int team = queue.device.has_clusters && columns > 1 && gemm.slots >= 512 ? 2 : 1;
  const QuantizedRows& rows = gemm.quantized;
  const int64_t output_bytes = int64_t{gemm.layout.rows} * 2;
  const bool stores_boxes =
      shape.with_gating(gemm.gated).stages_outputs &&
      (reinterpret_cast<uintptr_t>(gemm.output) | gemm.output_stride | output_bytes) % kChunkBytes == 0;
  const KernelArguments arguments{
      .tokens = ptx::map_rows({rows.values, rows.row_bytes, gemm.slots, rows.stride}, shape.tokens() / 2),
      .output = stores_boxes
                    ? ptx::map_rows({gemm.output, output_bytes, gemm.slots, gemm.output_stride}, kWarpRows)
                    : ptx::RowMap{},
      .gemm = gemm,
      .team = team,
      .team_columns = ceil_div(columns, team),
      .stores_boxes = stores_boxes};
  const int64_t teams =
      std::min<int64_t>(int64_t{gemm.tile_count} * arguments.team_columns, queue.device.processors / team);
  with_index<kTiles.size()>(tile, [&](auto index) {
    constexpr size_t kTile = decltype(index)::value;
    if (gemm.gated) return launch_tile<kTile, true>(queue, teams, arguments);
    launch_tile<kTile, false>(queue, teams, arguments);
  });
}

}  // namespace billfish::cuda::sm90::dense
