#include "core/limits.hpp"
#include "ops/router/op.hpp"

namespace billfish::ops {
namespace {

std::optional<size_t> plan_route(const Device& device, const RouteParams& params) {
  using namespace cuda::router;
  const int64_t tokens = params.call.tokens;
  const auto waves = [&](size_t tile) {
    return ceil_div(
        ceil_div(tokens, kTiles[tile].groups * 8) * ceil_div(params.router.experts, kTiles[tile].experts),
        device.processors);
  };
  if (tokens <= 8 || waves(0) == 1) return 0;
  // The time of one CTA on each SM, in microseconds on Hopper for a hidden size of 4096. Only ratios matter.
  constexpr size_t kFirst = 1;
  constexpr std::array<int, kTiles.size() - kFirst> kWaveTimes{4, 13, 20, 30, 40, 66};
  const auto time = [&](size_t tile) { return waves(tile) * kWaveTimes[tile - kFirst]; };
  size_t best = kFirst;
  for (size_t tile = kFirst + 1; tile <= last_tile(params.router.weight_dtype); ++tile) {
    if (time(tile) < time(best)) best = tile;
  }
  return best;
}

}  // namespace

std::span<const select::Kernel<Route>> Route::kernels() {
  static constexpr select::Kernel<Route> kTable[] = {
      {.family = select::kSm80,
       .tiles = select::kTilesOf<Route, cuda::router::kTiles>,
       .plan = plan_route,
       .workspace_bytes = [](const Params& params) -> size_t {  // the logits
         return round_up(params.call.tokens * params.router.experts * sizeof(float), kBufferAlignment);
       },
       .launch = BILLFISH_SMALL_BUILT ? cuda::router::launch_router : nullptr},
      {.family = select::kCpu,
       .workspace_bytes =
           [](const Params& params) { return cpu::route_workspace_bytes(params.router, params.call.tokens); },
       .launch = [](const auto&, size_t,
                    const Params& params) { cpu::route(params.router, params.call, params.choice); }},
  };
  return kTable;
}

}  // namespace billfish::ops
