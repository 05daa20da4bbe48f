#include "ops/attention/op.hpp"

namespace billfish {

// Enough for a CTA on each SM. More cost traffic for their partial results, so an SM gets a second only if
// the first would have many keys. Lengths are on the device, and a graph's table is far wider than they are.
int cuda::attention::plan_splits(const Device& device, size_t tile, const Params& params) {
  constexpr int64_t kManyKeys = 128;
  constexpr int64_t kUsualKeys = 640;
  if (params.splits > 0) return params.splits;
  const TileShape& shape = kTiles[tile];
  const int64_t unsplit = params.rows * ceil_div(params.heads, shape.heads);
  int64_t splits = device.processors / unsplit;
  if (shape.blocks > 1 && std::min(params.most_keys(), kUsualKeys) > splits * kManyKeys)
    splits = 2 * int64_t{device.processors} / unsplit;
  splits = std::clamp<int64_t>(splits, 1, params.most_splits());
  // Fewer do as well if the longest gets no longer.
  const int64_t steps = std::max<int64_t>(ceil_div(int64_t{params.sources[0].most_keys()}, shape.keys) +
                                              ceil_div(int64_t{params.sources[1].most_keys()}, shape.keys),
                                          1);
  return static_cast<int>(ceil_div(steps, ceil_div(steps, splits)));
}

namespace ops {
namespace {

// A tile with more heads reads and widens each key fewer times, but needs more splits to fill the GPU.
std::optional<size_t> plan_attention(const Device& device, const attention::Params& params) {
  enum Tile : uint8_t { k8x32, k8x16, k16x32, k64x16 };
  const int64_t heads_for_each_sm = params.rows * params.heads / device.processors;
  if (params.heads > 32 && heads_for_each_sm >= 12) return k64x16;
  if (params.heads > 8 && heads_for_each_sm >= 3) return k16x32;
  // Where an SM has several CTAs, shorter steps let more of them fit its shared memory.
  const bool is_short_of_memory = params.has_bf16() || device.shared_bytes_per_block < size_t{200} * 1024;
  return is_short_of_memory && heads_for_each_sm > 2 ? k8x16 : k8x32;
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
