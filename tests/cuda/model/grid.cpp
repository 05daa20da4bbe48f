#include "cuda/model/grid.hpp"

#include <optional>
#include <random>

#include "core/error.hpp"
#include "cuda/model/barriers.hpp"
#include "cuda/model/block.hpp"
#include "cuda/model/runtime.hpp"
#include "cuda/model/shared_memory.hpp"
#include "cuda/model/tensor_core.hpp"

namespace billfish::gpu_model {
namespace {

std::mt19937 orders;
bool has_waited = false;
bool grid_fences = false;
std::optional<bool> block_0_fenced;  // in its first launch_dependents

bool toss() { return orders() % 2 != 0; }

}  // namespace

void run_grid(const Device& device, const cuda::Grid& grid, const std::function<void()>& kernel) {
  if (grid.blocks < 1 || grid.blocks > INT32_MAX || grid.threads < 1 || grid.threads > kMaxThreads ||
      grid.threads % kLanes != 0 || grid.shared_bytes > device.shared_bytes_per_block) {
    fail(BILLFISH_DEVICE_ERROR, "{} cannot launch {} blocks of {} threads with {} bytes of shared memory",
         device.name, grid.blocks, grid.threads, grid.shared_bytes);
  }
  if (DryRun::is_active()) return DryRun::grids().push_back(grid);

  const auto blocks = static_cast<unsigned>(grid.blocks);
  position.blocks.x = blocks;
  position.threads.x = grid.threads;
  has_waited = grid_fences = false;
  block_0_fenced.reset();
  const bool last_block_first = toss();
  for (unsigned turn = 0; turn < blocks; ++turn) {
    position.block.x = last_block_first ? blocks - 1 - turn : turn;
    reset_shared(grid.shared_bytes);
    reset_barriers();
    run_block(kernel, {toss(), toss()});
    if (is_any_wgmma_in_flight()) fault("a block ended with a wgmma in flight");
  }
  if (!has_waited) fault("a grid ended without waiting for its predecessor");
  if (grid_fences && block_0_fenced != true) fault("block 0 released the successor without a fence");
}

void pdl_wait() { has_waited = true; }

void pdl_launch_dependents(bool fenced) {
  grid_fences |= fenced;
  if (position.block.x == 0 && !block_0_fenced) block_0_fenced = fenced;
}

void restart_orders() { orders.seed(); }

}  // namespace billfish::gpu_model
