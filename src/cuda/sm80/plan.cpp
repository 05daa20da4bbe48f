#include "cuda/sm80/plan.hpp"

#include "cuda/sm80/tiles.hpp"

namespace billfish::cuda::sm80 {

size_t choose_tile(const Device& /*device*/, int64_t slots, int experts) {
  const int64_t mean = ceil_div(slots, experts);
  if (slots <= kMaxUngroupedSlots && mean <= 8) return 2;
  if (mean <= 2) return 4;
  if (mean <= 8) return 6;
  if (mean <= 16) return 8;
  return 11;
}

}  // namespace billfish::cuda::sm80
