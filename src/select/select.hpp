// Turns the caller's options into a device and a backend.
#pragma once

#include <functional>

#include "select/candidates.hpp"

namespace billfish::select {

// What there is to choose from. Tests describe machines that are not present.
struct Machine {
  Device cpu;
  std::span<const Backend* const> cpu_backends;  // fastest first
  // Throws a Failure that says why there is no such GPU. It is a function so that a layer on the CPU never
  // starts CUDA.
  std::function<Device(int index)> describe_gpu;
  std::span<const Backend* const> gpu_backends;
};

Machine this_machine();

struct Selection {
  Target target;
  const Backend* backend = nullptr;
  std::vector<Rejection> rejections;  // of everything that would have been preferred
};

// Takes checked arguments. Throws every rejection if nothing that the options allow can run the layer.
Selection choose(const Machine& machine, const billfish_options& options,
                 std::span<const Projection> projections);

}  // namespace billfish::select
