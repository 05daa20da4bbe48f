#include "cuda/sm80/plan.hpp"

#include "cuda/sm80/tiles.hpp"

namespace billfish::cuda::sm80 {

size_t choose_tile(const Target& target, const GemmProblem& problem) {
  const int64_t mean = ceil_div(problem.slots, problem.experts);
  if (problem.slots <= kMaxUngroupedSlots && mean <= 8 && !target.batch_invariant) return 2;
  if (mean <= 2) return 3;
  if (mean <= 8) return 4;
  if (mean <= 16) return 6;
  return 7;
}

}  // namespace billfish::cuda::sm80
