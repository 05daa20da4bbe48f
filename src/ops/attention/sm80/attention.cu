// Sparse attention with SM80's instructions. A CTA takes a tile of one row's heads, and one split of its
// keys. narrow.cuh and wide.cuh have the main loops. If there are several splits, a second kernel combines
// them.
#include "cuda/pipeline/dispatch.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/attention/sm80/narrow.cuh"
#include "ops/attention/sm80/wide.cuh"

namespace billfish::cuda::attention {
namespace {

constexpr size_t kSharedLimit = size_t{99} * 1024;

template <int kSplits, int kWarps>
void launch_combine(const Stream& stream, const Arguments& arguments) {
  const int64_t warps = arguments.params.rows * arguments.params.heads * kCombiningWarps;
  launch<combine_kernel<kSplits, kWarps>>(stream, {.blocks = warps / kWarps, .threads = kWarps * kWarp},
                                          arguments);
}

}  // namespace

void launch_attention(const Stream& stream, size_t tile, const Params& params) {
  const int splits = plan_splits(stream.device, tile, params);
  Arguments arguments{params, params.partials(splits), splits, ceil_div(params.heads, kTiles[tile].heads)};
  const int64_t blocks = params.rows * splits * arguments.head_tiles;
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
  // Many splits mean few heads, whose loads are better spread over more SMs.
  if (splits > 12) return launch_combine<kMaxSplits, 1>(stream, arguments);
  if (splits > 4) return launch_combine<12, 4>(stream, arguments);
  if (splits > 1) launch_combine<4, 4>(stream, arguments);
}

}  // namespace billfish::cuda::attention
