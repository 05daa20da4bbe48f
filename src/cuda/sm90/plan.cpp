#include "cuda/sm90/plan.hpp"

#include "cuda/sm90/tiles.hpp"

namespace billfish::cuda::sm90 {

size_t choose_tile(const Target& /*target*/, const GemmProblem& problem) {
  const int64_t mean = ceil_div(problem.slots, problem.experts);
  if (problem.slots <= kMaxUngroupedSlots && mean <= 8) return 0;
  if (mean <= 8) return 2;
  if (mean <= 32) return 3;
  if (mean <= 112) return 4;
  return 5;
}

}  // namespace billfish::cuda::sm90
