// Chooses the kernel of a direct GEMM. The rules are estimates: no tile has been timed.
#include <string_view>

#include "cuda/direct/tiles.hpp"
#include "layer/error.hpp"

namespace billfish::cuda {
namespace published {
namespace {

int64_t rows_of_a_group(const direct::Gemm& job) {
  if (job.expected_rows > 0) return std::min<int64_t>(job.expected_rows, job.m);
  // Callers pad each group to 128 rows or so, and half of those are real.
  return job.stacks() == job.groups ? job.m : std::max<int64_t>(job.m / job.groups - 64, 32);
}

size_t planned_tile(const Device& device, const direct::Gemm& job) {
  const int64_t rows = rows_of_a_group(job);
  size_t tile = 1;
  while (tile + 1 < kTiles.size() && kTiles[tile].shape.tokens < rows) ++tile;
  const auto blocks = [&](const TileShape& shape) {
    return job.groups * ceil_div(rows, shape.tokens) * ceil_div(job.n, shape.rows());
  };
  while (tile > 0 && blocks(kTiles[tile].shape) < device.processors * 3 / 4) --tile;
  return tile;
}

size_t tile_of(const Device& device, const direct::Gemm& job) {
  const std::string_view name = job.backend == nullptr ? "sm80" : job.backend;
  if (name == "sm80") return planned_tile(device, job);
  for (size_t tile = 0; tile < kTiles.size(); ++tile) {
    if (name == kTiles[tile].name) return tile;
  }
  fail(BILLFISH_UNSUPPORTED, "call.backend is '{}', but on {} it must be sm80", name, device.name);
}

}  // namespace
}  // namespace published

void run_direct(const Queue& queue, const direct::Gemm& job) {
  const size_t tile = published::tile_of(queue.device, job);
  if (job.widens_input() && job.k > 0) published::launch_widen_input(queue, job);
  published::launch_gemm(queue, tile, job);
}

}  // namespace billfish::cuda
