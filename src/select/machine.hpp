// What there is to choose from: the machine at hand, or one with an imagined GPU.
#pragma once

#include <functional>
#include <vector>

#include "select/probe.hpp"

namespace billfish::select {

struct Machine {
  Device cpu;
  std::span<const Backend* const> cpu_backends;  // fastest first
  // Throws a Failure that says why there is no such GPU. It is a function so that a layer on the CPU never
  // starts CUDA.
  std::function<Device(int index)> describe_gpu;
  std::span<const Backend* const> gpu_backends;
  std::function<Probe(const Backend&, const Target&, const Projection&)> probe;  // empty if nothing can run
  std::string demanded;                                                          // BILLFISH_BACKEND
  std::vector<std::string> disabled;                                             // BILLFISH_DISABLE
};

// Its probes are remembered for the life of the process. The environment is read on each call.
Machine this_machine();

// This build, with one GPU that is typical of an architecture. Throws for one that is not in imagined_gpus().
Machine imagined_machine(int architecture);
std::vector<Device> imagined_gpus();

}  // namespace billfish::select
