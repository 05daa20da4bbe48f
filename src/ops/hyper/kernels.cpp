#include "ops/hyper/op.hpp"

namespace billfish::ops {
namespace {

// Few tokens wait for fn, so every SM should load a part of it. Many are bound by the streams, and by the
// sums that each slice adds to them.
std::optional<size_t> plan_hyper(const Device& /*device*/, const HyperParams& params) {
  if (params.tokens <= 32 && params.width <= 4096) return 0;
  if (params.tokens <= 16) return 1;
  if (params.tokens <= 128) return 2;
  return params.tokens <= 1024 ? 3 : 4;
}

size_t hyper_workspace_on_gpu(const HyperParams& params) {
  using namespace cuda::hyper;
  return std::max(
      HyperParams::sums_bytes(std::min(params.tokens, kMostNarrowTokens),
                              ceil_div(params.width, kTiles[0].columns)),
      HyperParams::sums_bytes(params.tokens, ceil_div(params.width, kTiles[kFirstWideTile].columns)));
}

}  // namespace

std::span<const select::Kernel<Hyper>> Hyper::kernels() {
  static constexpr select::Kernel<Hyper> kTable[] = {
      {.family = select::kSm80,
       .tiles = select::kTilesOf<Hyper, cuda::hyper::kTiles>,
       .plan = plan_hyper,
       .workspace_bytes = hyper_workspace_on_gpu,
       .launch = BILLFISH_HYPER_BUILT ? cuda::hyper::launch_hyper : nullptr},
      {.family = select::kCpu,
       .workspace_bytes = cpu::hyper_workspace_bytes,
       .launch = [](const auto&, size_t, const Params& params) { cpu::run_hyper(params); }},
  };
  return kTable;
}

}  // namespace billfish::ops
