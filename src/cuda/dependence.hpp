#pragma once

#include <cstdint>

namespace billfish::cuda {

// What a kernel needs from the one before it, where the two can overlap. A kernel lets its successor start
// only when its own inputs are complete, so everything older than the predecessor is always visible.
enum class Dependence {
  kEverything,
  kInput,  // weights are fetched while it runs
  kNothing,
};

// Weights that depend on no routing. A call's first kernel asks L2 for them while it waits, since memory
// would be idle during the router.
struct Prefetch {
  const uint8_t* from;
  uint32_t bytes;
};

}  // namespace billfish::cuda
