#include "ops/dequantize/op.hpp"

namespace billfish::ops {

std::span<const select::Kernel<Dequantize>> Dequantize::kernels() {
  static constexpr select::Kernel<Dequantize> kTable[] = {
      {.family = select::kSm80, .launch = BILLFISH_TRAINING_BUILT ? cuda::launch_dequantize : nullptr},
      {.family = select::kCpu,
       .launch = [](const auto&, size_t, const Params& params) { cpu::dequantize(params); }},
  };
  return kTable;
}

std::span<const select::Kernel<DequantizePrepared>> DequantizePrepared::kernels() {
  static constexpr select::Kernel<DequantizePrepared> kTable[] = {
      {.family = select::kSm80,
       .launch = BILLFISH_TRAINING_BUILT ? cuda::launch_dequantize_prepared : nullptr},
      {.family = select::kCpu,
       .launch = [](const auto&, size_t, const Params& params) { cpu::dequantize(params); }},
  };
  return kTable;
}

}  // namespace billfish::ops
