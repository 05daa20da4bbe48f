#include "ops/attention/op.hpp"

namespace billfish {

// As many as give each SM one wave of CTAs.
int cuda::attention::plan_splits(const Device& device, size_t tile, const Params& params) {
  if (params.splits > 0) return params.splits;
  const TileShape& shape = kTiles[tile];
  const int64_t wave = int64_t{device.processors} * std::min(shape.blocks, 2);
  const int64_t unsplit = params.rows * ceil_div(params.heads, shape.heads);
  return static_cast<int>(std::clamp<int64_t>(wave / unsplit, 1, params.most_splits()));
}

namespace ops {
namespace {

std::optional<size_t> plan_attention(const Device& device, const attention::Params& params) {
  if (params.heads > 32 && params.rows * params.heads >= 8 * int64_t{device.processors}) return 4;
  return params.heads > 8 && params.rows > 2 ? 2 : 0;
}

}  // namespace

std::span<const select::Kernel<SparseAttention>> SparseAttention::kernels() {
  static constexpr select::Kernel<SparseAttention> kTable[] = {
      {.family = select::kSm80,
       .tiles = select::kTilesOf<SparseAttention, cuda::attention::kTiles>,
       .plan = plan_attention,
       .workspace_bytes = [](const Params& params) { return params.partials_bytes(params.most_splits()); },
       .launch = BILLFISH_ATTENTION_BUILT ? cuda::attention::launch_attention : nullptr},
      {.family = select::kCpu,
       .workspace_bytes =
           [](const Params& params) { return params.partials_bytes(cpu::attention_splits(params)); },
       .launch = [](const auto&, size_t, const Params& params) { cpu::run_attention(params); }},
  };
  return kTable;
}

}  // namespace ops
}  // namespace billfish
