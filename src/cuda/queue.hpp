#pragma once

#include "layer/device.hpp"

namespace billfish::cuda {

// Where kernels are launched.
struct Queue {
  const Device& device;
  void* stream;
};

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  int cluster_blocks = 1;
  bool needs_l1 = false;  // which holds its loads while they are in flight
};

}  // namespace billfish::cuda
