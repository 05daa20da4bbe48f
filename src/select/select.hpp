// Turns the caller's options into a device and a backend, and says why the others were passed over.
#pragma once

#include <tuple>

#include "select/backend.hpp"
#include "select/probe.hpp"

namespace billfish::select {

// All of a projection that matters to a probe. A gated one is probed with experts, any other as a linear
// layer.
using ProbeKind = std::tuple<billfish_format, int, int, bool>;

inline ProbeKind probe_kind(const Projection& projection) {
  const Encoding& encoding = projection.encoding;
  const int rows = cuda::has_wide_scales(encoding) ? BILLFISH_F32_SCALES : block_rows(encoding);
  return {encoding.format, rows, block_k(encoding), projection.gated};
}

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
  // A backend for each tile, which is considered only if it is named, and whether that is for these weights.
  std::span<const Backend* const> gpu_tiles;
  bool (*has_tile)(const Backend&, const Target&, const Encoding&) = nullptr;
};

struct Selection {
  Target target;
  const Backend* backend = nullptr;  // null if none was chosen
  std::vector<Finding> report;       // every backend, and a GPU's once for each GPU that was considered
};

// Both take checked arguments, and the projections as published. They throw for a device or a backend that
// was named and does not exist, and if a probe cannot be judged or has ruined its device.
Selection plan(const Machine& machine, const billfish_options& options,
               std::span<const Projection> projections);
// Also throws, with the reasons, if no backend was chosen.
Selection choose(const Machine& machine, const billfish_options& options,
                 std::span<const Projection> projections);

}  // namespace billfish::select
