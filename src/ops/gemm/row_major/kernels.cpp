// The table of GEMMs on row-major weights, and their planners.
#include <algorithm>

#include "ops/gemm/row_major/sm80/tiles.hpp"
#include "ops/gemm/row_major/sm90/tiles.hpp"
#include "ops/gemm/sm80/cost.hpp"

namespace billfish::cuda::row_major {
namespace {

namespace wgmma = sm90::row_major;

// How many groups probably have rows, and how many rows the busier of them have.
struct Load {
  explicit Load(const RowMajorParams& params) : groups(params.groups), usual(params.m), rows(params.m) {
    if (params.layout == nullptr) return;
    if (params.expected_rows > 0) usual = params.expected_rows;
    if (params.grouping != BILLFISH_GROUPS_STACKED) {
      // Callers pad each group to a multiple of 128 rows. Only empty groups show that the others are small.
      groups = std::min<int64_t>(groups, ceil_div(params.m, 128));
      if (params.expected_rows == 0)
        usual = groups < params.groups * 9 / 10 ? 16 : std::max<int64_t>(params.m / groups - 64, 96);
    }
    rows = std::min(usual + usual / 4, params.m);
    usual = std::min(usual, params.m);
  }

  [[nodiscard]] int64_t blocks(const RowMajorParams& params, int tile_rows, int tile_tokens) const {
    return groups * ceil_div(rows, tile_tokens) * ceil_div(params.n, tile_rows);
  }

  int64_t groups;
  int64_t usual;
  int64_t rows;
};

sm80::Work work_of(const RowMajorParams& params) {
  const Load load(params);
  const billfish_format format = params.weights.encoding.format;
  const bool is_bf16 = format == BILLFISH_PLAIN_BF16;
  const size_t spare = params.workspace_bytes - std::min(params.workspace_bytes, params.widened_bytes());
  return {.rows = params.n,
          .k = params.k,
          .groups = load.groups,
          .tokens = static_cast<double>(params.layout == nullptr ? load.rows : load.usual),
          .varies = params.layout != nullptr,
          .weight_bytes = is_bf16 ? 2 : (format == BILLFISH_MXFP4 ? 17.0 / 32 : 1),
          .dequant = is_bf16 ? 2.0 : 21.0,
          .most_splits = sm80::splits_within(std::min(spare, params.split_bytes()),
                                             params.stacks() * params.m, params.n)};
}

std::optional<size_t> planned_mma_tile(const Device& device, const RowMajorParams& params) {
  const Load load(params);
  // Its many CTAs keep the most loads in flight, and need no second kernel.
  if (load.rows <= kTiles[0].tokens && load.blocks(params, 128, kTiles[0].tokens) < device.processors * 3 / 4)
    return 0;
  sm80::Work work = work_of(params);
  // Groups that are each padded to 128 rows may have any number up to that.
  if (params.grouping != BILLFISH_GROUPS_STACKED && params.expected_rows == 0 &&
      params.m <= 128 * load.groups)
    work.tokens = std::min(work.tokens, 48.0);
  return sm80::fastest_tile(device, kTiles, 0, work);
}

std::optional<size_t> planned_fp8_tile(const Device& device, const RowMajorParams& params) {
  constexpr int kBytesPerNanosecond = 24;  // one multiprocessor's share of memory
  const Load load(params);
  const auto time = [&](const wgmma::Tile& tile) {
    const wgmma::TileShape& shape = tile.shape;
    // A window of rows that are given one by one may hold two groups.
    const int tokens = params.grouping == BILLFISH_GROUPS_BY_ROW && load.rows < 2048
                           ? std::min(shape.tokens, 128)
                           : shape.tokens;
    const int64_t waves = ceil_div(load.blocks(params, shape.rows, tokens), device.processors);
    const int64_t reading =
        int64_t{shape.rows} * wgmma::kKBlockDepth / kBytesPerNanosecond / ceil_div(load.rows, tokens);
    const int64_t sum = (std::max<int64_t>(tile.step_nanoseconds, reading) + tile.step_nanoseconds / 8) *
                        ceil_div(params.k, wgmma::kKBlockDepth);
    // Only the first tile's start and the last one's stores have nothing to hide behind.
    return waves * (sum + tile.end_nanoseconds / 2) + int64_t{2} * tile.end_nanoseconds;
  };
  return std::ranges::min_element(wgmma::kFp8Tiles, {}, time) - wgmma::kFp8Tiles.begin();
}

std::optional<size_t> planned_mxfp4_tile(const Device& device, const RowMajorParams& params) {
  const Load load(params);
  const auto shape = [](size_t tile) { return wgmma::kMxfp4Tiles[tile].shape; };
  size_t tile = 1;
  while (tile + 1 < wgmma::kMxfp4Tiles.size() && shape(tile).tokens < load.rows) ++tile;
  while (tile > 0 && load.blocks(params, shape(tile).rows, shape(tile).tokens) <
                         device.processors * shape(tile).resident * 3 / 4)
    --tile;
  return tile;
}

const char* unsupported_on_wgmma(const RowMajorParams& params) {
  if (params.k == 0) return "k is 0";
  const int64_t stack_stride =
      params.stacks() > 1 ? std::max(params.input.group_stride, params.output_group_stride) : 0;
  if (std::max(stack_stride, params.groups > 1 ? params.weights.group_stride : 0) >= int64_t{1} << 40)
    return "its groups lie 2^40 bytes or more apart";
  if (!params.widens_input()) return "the weights are bf16";
  return params.input.encoding.block_rows == 1 ? nullptr : "the input's rows share scales";
}

const char* mxfp4_unsupported_on_wgmma(const RowMajorParams& params) {
  if (const char* reason = unsupported_on_wgmma(params)) return reason;
  const Operand& weights = params.weights;
  if (weights.encoding.format != BILLFISH_MXFP4) return "the weights are not MXFP4";
  if (std::max(weights.scales_row_stride, weights.scales_word_stride) > UINT32_MAX)
    return "MXFP4's scales lie 4 GiB or more apart";
  const bool usual = weights.scales_dtype == BILLFISH_E8M0 && weights.encoding.block_rows == 1 &&
                     weights.encoding.block_k == kMxBlock;
  return usual ? nullptr : "MXFP4's scales are not e8m0, one for each 32 weights";
}

const char* fp8_unsupported_on_wgmma(const RowMajorParams& params) {
  if (const char* reason = unsupported_on_wgmma(params)) return reason;
  const billfish_encoding& weights = params.weights.encoding;
  if (weights.format != BILLFISH_FP8_BLOCK) return "the weights are not block FP8";
  if (weights.block_k != 128 || params.input.encoding.block_k != 128)
    return "block FP8's scales are finer than 128 k";
  return weights.block_rows % 32 == 0 ? nullptr : "the weights' blocks are not a multiple of 32 rows";
}

// The wgmma kernels skip rows whose group is given as padding.
template <auto kLaunch>
void launch_on_wgmma(const Stream& stream, size_t tile, const RowMajorParams& params) {
  if constexpr (BILLFISH_WGMMA_BUILT) {
    kLaunch(stream, tile, params);
    if (params.grouping == BILLFISH_GROUPS_BY_ROW && params.zero_gaps != 0)
      launch_zero_padding(stream, params);
  }
}

void launch_on_mma(const Stream& stream, size_t tile, const RowMajorParams& params) {
  if constexpr (BILLFISH_ROW_MAJOR_BUILT) {
    if (params.widens_input() && params.k > 0) launch_widen_input(stream, params);
    Splits splits{.steps = static_cast<int>(ceil_div(params.k, kStepDepth))};
    if (tile >= kTiles.size()) {
      splits = sm80::plan_splits(stream.device, kTiles[sm80::kernel_of_tile(kTiles, tile)], work_of(params));
      splits.sums =
          reinterpret_cast<float*>(static_cast<uint8_t*>(params.workspace) + params.widened_bytes());
    }
    launch_gemm(stream, tile, params, splits);
  }
}

size_t widened_bytes(const RowMajorParams& params) { return params.widened_bytes(); }

using ops::RowMajorGemm;

constexpr auto kMmaTiles = [] {
  std::array<RowMajorGemm::Tile, kTileNames.size()> tiles{};
  for (size_t tile = 0; tile < tiles.size(); ++tile) tiles[tile].name = kTileNames[tile].data();
  return tiles;
}();

constexpr select::Kernel<RowMajorGemm> kRowMajorTable[] = {
    {.family = select::kSm90,
     .unsupported = fp8_unsupported_on_wgmma,
     .tiles = select::kTilesOf<RowMajorGemm, wgmma::kFp8Tiles>,
     .plan = planned_fp8_tile,
     .launch = BILLFISH_WGMMA_BUILT ? launch_on_wgmma<wgmma::launch_fp8> : nullptr},
    {.family = select::kSm90,
     .unsupported = mxfp4_unsupported_on_wgmma,
     .tiles = select::kTilesOf<RowMajorGemm, wgmma::kMxfp4Tiles>,
     .plan = planned_mxfp4_tile,
     .workspace_bytes = widened_bytes,  // the rescaled input is smaller
     .launch = BILLFISH_WGMMA_BUILT ? launch_on_wgmma<wgmma::launch_mxfp4> : nullptr},
    {.family = select::kSm80,
     .tiles = kMmaTiles,
     .plan = planned_mma_tile,
     .workspace_bytes = widened_bytes,
     .launch = BILLFISH_ROW_MAJOR_BUILT ? launch_on_mma : nullptr},
    {.family = select::kCpu,
     .workspace_bytes = widened_bytes,
     .launch = [](const auto&, size_t, const RowMajorParams& params) { cpu::run_row_major(params); }},
};

}  // namespace
}  // namespace billfish::cuda::row_major

size_t billfish::RowMajorParams::split_bytes() const {
  // The size is asked for without touching a GPU, so it is that for the most multiprocessors.
  constexpr int kProcessors = 192;
  const bool is_dense = grouping == BILLFISH_GROUPS_STACKED && layout == nullptr;
  // Up to one group of tokens, warps along k do better.
  if (device.kind != BILLFISH_CUDA || !is_dense || stacks() * m <= cuda::kTokenGroup) return 0;
  return cuda::sm80::split_bytes(kProcessors, stacks() * m, n);
}

auto billfish::ops::RowMajorGemm::kernels() -> std::span<const select::Kernel<RowMajorGemm>> {
  return cuda::row_major::kRowMajorTable;
}
