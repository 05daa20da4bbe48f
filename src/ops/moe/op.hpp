// Layers: routed experts with an optional shared one, and linear layers. They have no kernel table. A backend
// sequences the steps of other ops.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "ops/gemm/op.hpp"
#include "select/select.hpp"

namespace billfish {

namespace cpu {
// Fastest first. One whose instructions this CPU lacks is listed, and says so.
std::span<const Backend* const> backends();
}  // namespace cpu

namespace cuda {
// One for each family of the GEMM's table, fastest first. Empty in a build without CUDA.
std::span<const Backend* const> backends();

// One for each tile of that table, for tests and tuning. A GEMM whose kernel has no such tile is planned as
// usual.
std::span<const Backend* const> forced_backends();
// Whether one of those has its tile for these weights.
bool forces_tile(const Backend& backend, const Target& target, const Encoding& encoding);
}  // namespace cuda

namespace select {

// Its probes are remembered for the life of the process. The environment is read on each call.
Machine this_machine();
// This build, with one GPU that is typical of an architecture. Throws for one that is not in typical_gpus().
Machine imagined_machine(int architecture);

// Prepares a tiny layer, runs it, and compares with the known answer. It launches nothing that the backend
// does not support.
Probe run_probe(const Backend& backend, const Target& target, const Projection& projection);
Probe cached_probe(ProbeCache& cache, const Backend& backend, const Target& target,
                   const Projection& projection);

}  // namespace select
}  // namespace billfish

namespace billfish::reference {

// Experts in float64, on the decoded weights. Inputs and results are dense, row-major and in host memory.

inline constexpr double kLayerTolerance = 1e-2;  // of a row's norm, with exact activations

// Gives an expert's matrices, or those of a part whose number is below 0. They must stay valid until
// the next call. Each expert in use is asked for once.
using ExpertSource = std::function<ExpertMatrices(int expert)>;

struct Choice {
  std::vector<int32_t> ids;  // [tokens, top_k]; an id outside [0, experts) adds nothing
  std::vector<double> weights;
};

// One input of a down projection. V4's arithmetic applies the routing weight here; exact arithmetic, after
// the down projection and its bias.
double gated(const ExpertsShape& shape, double gate, double up, double routing_weight, Arithmetic arithmetic,
             bool shared = false);

std::vector<double> experts(const ExpertsShape& shape, const ExpertSource& source,
                            std::span<const double> input, const Choice& choice,
                            Arithmetic arithmetic = Arithmetic::kExact);

}  // namespace billfish::reference
