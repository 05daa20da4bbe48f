// Timing on a device: a call, and what the device can do at best.
#pragma once

#include <algorithm>
#include <functional>

#include "core/device.hpp"

namespace billfish::cli {

using TimedCall = std::function<void(int index, void* stream)>;

inline constexpr int kMostRounds = 21;

// Repeats a round of `calls` calls, and gives the median time of one call. On a GPU a round is one replay of
// a CUDA graph.
double median_microseconds(const Device& device, int calls, const TimedCall& call,
                           int most_rounds = kMostRounds);

struct Work {
  double bytes = 0;
  double operations = 0;
};

struct Ceilings {
  double bytes_per_microsecond = 0;
  double operations_per_microsecond = 0;

  [[nodiscard]] double floor_microseconds(const Work& work) const {
    return std::max(work.bytes / bytes_per_microsecond, work.operations / operations_per_microsecond);
  }
};

// The CPU's peak, from loops that only multiply: on all of OpenMP's threads, with the fastest instruction
// that a backend has for such activations.
double cpu_operations_per_microsecond(billfish_activations activations);

Ceilings measure_cpu_ceilings(const Device& device,
                              billfish_activations activations = BILLFISH_ACTIVATIONS_EXACT);
Ceilings measure_gpu_ceilings(const Device& device, billfish_activations activations);

inline Ceilings measure_ceilings(const Device& device, billfish_activations activations) {
#if BILLFISH_CUDA_BUILT
  if (device.kind == BILLFISH_CUDA) return measure_gpu_ceilings(device, activations);
#endif
  return measure_cpu_ceilings(device, activations);
}

}  // namespace billfish::cli
