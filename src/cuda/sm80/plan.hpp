#pragma once

#include "cuda/slab_backend.hpp"

namespace billfish::cuda::sm80 {

// An index into kTiles.
size_t choose_tile(const Target& target, const GemmProblem& problem);

// An index into kNarrowTiles.
size_t choose_narrow_tile(const Target& target, const GemmProblem& problem);

}  // namespace billfish::cuda::sm80
