// The host model of src/cuda/launch.cuh.
#pragma once

#include "cuda/model/grid.hpp"

namespace billfish::cuda {

template <auto kKernel, typename Arguments>
void launch(const Queue& queue, const Grid& grid, const Arguments& arguments) {
  gpu_model::run_grid(queue.device, grid, [&] { kKernel(arguments); });
}

}  // namespace billfish::cuda
