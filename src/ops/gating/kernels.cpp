#include "ops/gating/op.hpp"

namespace billfish::ops {

std::span<const select::Kernel<ApplyGating>> ApplyGating::kernels() {
  static constexpr select::Kernel<ApplyGating> kTable[] = {
      {.family = select::kSm80, .launch = BILLFISH_TRAINING_BUILT ? cuda::launch_gating : nullptr},
      {.family = select::kCpu,
       .launch = [](const auto&, size_t, const Params& params) { cpu::run_gating(params); }},
  };
  return kTable;
}

}  // namespace billfish::ops
