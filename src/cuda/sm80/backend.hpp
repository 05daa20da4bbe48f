#pragma once

#include "cuda/slab_backend.hpp"

namespace billfish::cuda::sm80 {

// The planned one, then one for each tile configuration.
std::span<const Backend* const> variants();

// For the problems that a later architecture has no better main loop for.
GemmKernel planned_kernel(const Target& target, const GemmProblem& problem);

}  // namespace billfish::cuda::sm80
