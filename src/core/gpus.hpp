// GPUs as planners see them: from what the driver reports, or from a data sheet.
#pragma once

#include <vector>

#include "core/device.hpp"

namespace billfish {

struct GpuSheet {
  std::string name;
  int architecture;
  int processors;
  size_t shared_bytes_per_block;
  size_t cache_bytes;
  double megahertz;  // the boost clock
  double gigabytes_per_second;
};

Device describe_gpu(const GpuSheet& sheet);

// One well-known card of each architecture, oldest first, such as an A100, RTX 3090, RTX 4090 or RTX 5090.
std::vector<Device> typical_gpus();
// Throws for an architecture that has none.
Device typical_gpu(int architecture);

}  // namespace billfish
