// Sparse attention with SM80's instructions. A CTA takes a tile of one row's heads, and one split of its
// keys. narrow.cuh and wide.cuh have the main loops. If there are several splits, a second kernel combines
// them.
#include "cuda/pipeline/dispatch.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/attention/sm80/combine.cuh"
#include "ops/attention/sm80/narrow.cuh"
#include "ops/attention/sm80/wide.cuh"

namespace billfish::cuda::attention {
namespace {

constexpr size_t kSharedLimit = size_t{99} * 1024;

template <int kParts, int kEach>
void launch_combine(const Stream& stream, const Arguments& arguments) {
  const int64_t blocks = arguments.params.rows * arguments.params.heads * kParts;
  launch<combine_kernel<kParts, kEach>>(stream, {blocks, kCombiningThreads}, arguments);
}

}  // namespace

void launch_attention(const Stream& stream, size_t tile, const Params& params) {
  const int splits = plan_splits(stream.device, tile, params);
  const int head_tiles = ceil_div(params.heads, kTiles[tile].heads);
  Arguments arguments{params, params.partials(splits), IndexDivisor(splits), IndexDivisor(head_tiles),
                      IndexDivisor(params.heads)};
  arguments.scale = params.scale * kLog2E;
  for (int i = 0; i < params.key_sources; ++i) {
    arguments.page_entries[i] = IndexDivisor(params.sources[i].page_entries);
    arguments.most_keys[i] = params.sources[i].most_keys();
  }
  const int64_t blocks = params.rows * splits * head_tiles;
  if (tile == kTiles.size() - 1) {
    static_assert(sizeof(wide::SharedStorage) <= kSharedLimit);
    launch<wide::wide_kernel>(stream, {blocks, wide::kThreads, sizeof(wide::SharedStorage)}, arguments);
  } else {
    with_index<kTiles.size() - 1>(tile, [&](auto index) {
      using Kernel = Narrow<decltype(index)::value>;
      static_assert(Kernel::shared_bytes(true) <= kSharedLimit);
      arguments.stage_bytes = Kernel::stage_bytes(params.has_bf16());
      launch<narrow_kernel<decltype(index)::value>>(
          stream, {blocks, Kernel::kThreads, Kernel::shared_bytes(params.has_bf16())}, arguments);
    });
  }
  if (splits > 10) return launch_combine<4, kMaxSplits / 4>(stream, arguments);
  if (splits > 4) return launch_combine<1, 10>(stream, arguments);
  if (splits > 1) launch_combine<1, 4>(stream, arguments);
}

}  // namespace billfish::cuda::attention
