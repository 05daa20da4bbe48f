#pragma once

namespace billfish::cuda {

// What a kernel needs from the one before it, where the two can overlap. A kernel lets its successor start
// only when its own inputs are complete, so everything older than the predecessor is always visible.
enum class Dependence {
  kEverything,
  kInput,  // weights are fetched while it runs
  kNothing,
};

}  // namespace billfish::cuda
