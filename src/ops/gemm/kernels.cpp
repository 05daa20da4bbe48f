// The table of GEMMs on prepared weights, and their planners.
#include <algorithm>
#include <cmath>

#include "ops/gemm/op.hpp"
#include "ops/gemm/sm80/cost.hpp"
#include "ops/gemm/sm90/dense/tiles.hpp"

namespace billfish::cuda {
namespace {

// About the most that one expert gets, if routing is even.
int64_t busy_expert_slots(const GemmParams& params) {
  if (params.experts == 1) return params.slots;
  const double mean = static_cast<double>(params.slots) / params.experts;
  return std::min(params.slots, static_cast<int64_t>(std::ceil(mean + 2.5 * std::sqrt(mean))));
}

int64_t rows_of(const Projection& projection) { return projection.features * (projection.gated ? 2 : 1); }

// About how many thread blocks have work, if each takes these row blocks and tokens.
int64_t count_blocks(const GemmParams& params, int row_blocks, int tokens) {
  const int64_t token_tiles =
      std::max(std::min<int64_t>(params.slots, params.experts), ceil_div(params.slots, tokens));
  return token_tiles * ceil_div(rows_of(params.projection), kRowBlockRows * row_blocks);
}

sm80::Work work_of(const Device& device, const GemmParams& params) {
  const int64_t rows = rows_of(params.projection);
  const int64_t groups = std::clamp<int64_t>(params.slots, 1, params.experts);
  const bool is_int8 = params.packing == Packing::kInt8;
  const auto [weight_bytes, dequant, promotes] = with_packed(
      params.projection.encoding, params.packing, [&]<typename Packed>(std::type_identity<Packed>) {
        const double bytes = static_cast<double>(sizeof(Packed)) / (kRowBlockRows * Packed::kK);
        const double scaled = is_int8 ? 22 : (Packed::kPromotes ? 11 : (bytes < 1 ? 13 : 16));
        return std::tuple{bytes, Packed::kScaled ? scaled : 2, is_int8 || Packed::kPromotes};
      });
  return {.rows = rows,
          .k = params.projection.k,
          .groups = groups,
          .tokens = static_cast<double>(params.slots) / static_cast<double>(groups),
          .varies = params.experts > 1,
          .weight_bytes = weight_bytes,
          .dequant = dequant,
          .is_int8 = is_int8,
          .promotes = promotes,
          .most_splits = sm80::splits_within(split_bytes(device, params), params.slots, rows)};
}

}  // namespace

size_t split_bytes(const Device& device, const GemmParams& params) {
  if (!params.dense || params.batch_invariant) return 0;
  if (params.is_a8() && params.packing != Packing::kInt8) return 0;
  // The skinny kernel spreads a few tokens over the GPU without a second launch.
  if (params.slots <= kTokenGroup && !params.is_a8() && has_scales(params.projection.encoding)) return 0;
  return sm80::split_bytes(device.processors, params.slots, rows_of(params.projection));
}

Splits plan_splits(const Device& device, const GemmParams& params, const sm80::TileShape& shape) {
  return sm80::plan_splits(device, shape, work_of(device, params));
}

namespace sm80 {

class Int8Dequant;

namespace {

enum TileIndex : size_t { kFourAlongK, kTwoAlongK, kEightTokens, kSixteenTokens };

double blocks_per_sm(const Device& device, const GemmParams& params, const TileShape& shape) {
  return static_cast<double>(count_blocks(params, shape.row_blocks, shape.tokens)) / device.processors;
}

// Whether a dense GEMM has so few rows that only splitting k can occupy the GPU. A shared expert's down
// projection does better to keep the fused sum.
bool needs_splits(const Device& device, const GemmParams& params) {
  if (params.is_down) return false;
  return cuda::split_bytes(device, params) > 0 &&
         blocks_per_sm(device, params, kSmallTiles[kFourAlongK]) < 0.5;
}

// Memory bounds a GEMM whose experts have at most 16 tokens, and what counts is that all SMs keep loading.
size_t small_tile(const Device& device, const GemmParams& params) {
  if (busy_expert_slots(params) > kTokenGroup &&
      blocks_per_sm(device, params, kSmallTiles[kSixteenTokens]) >= 0.9)
    return kSixteenTokens;
  // Splitting k changes the order of the sums.
  if (params.batch_invariant) return kEightTokens;
  const bool deep = params.projection.k >= 1024;
  if (deep && blocks_per_sm(device, params, kSmallTiles[kFourAlongK]) <= 1.5) return kFourAlongK;
  return blocks_per_sm(device, params, kSmallTiles[kTwoAlongK]) <= (deep ? 18 : 6) ? kTwoAlongK
                                                                                   : kEightTokens;
}

template <billfish_format kFormat, DType kType>
std::optional<size_t> plan_a16(const Device& device, const GemmParams& params) {
  // Each of plain bf16's first two tiles stands in for two of the others', and splits k only if they do.
  constexpr size_t kStep = kFormat == BILLFISH_PLAIN_BF16 ? 2 : 1;
  // Block FP8's wider tiles keep running scales, which round differently from its tile of eight tokens.
  constexpr bool kHasRunningScales = kFormat == BILLFISH_FP8_BLOCK && kType == BILLFISH_BF16;
  constexpr size_t kFirstInvariant = kHasRunningScales ? kSixteenTokens : kEightTokens / kStep;
  const size_t first = params.batch_invariant ? kFirstInvariant : 0;
  if (busy_expert_slots(params) <= 16 && !needs_splits(device, params))
    return std::max(small_tile(device, params) / kStep, first);
  return fastest_tile(device, kA16Tiles<kFormat, kType>, first, work_of(device, params));
}

// Where even the smallest tile of whole row blocks would leave SMs idle, and k has work for every warp.
std::optional<size_t> plan_skinny(const Device& device, const GemmParams& params) {
  const bool deep = params.projection.k >= int64_t{kSkinnyShape.k_warps} * kStepDepth;
  if (params.batch_invariant || params.is_down || !deep) return std::nullopt;
  return blocks_per_sm(device, params, kSmallTiles[kFourAlongK]) <= 0.75 ? std::optional<size_t>(0)
                                                                         : std::nullopt;
}

std::optional<size_t> plan_a8(const Device& device, const GemmParams& params) {
  const int64_t tokens = busy_expert_slots(params);
  constexpr size_t kSmallestInOrder = 1;
  constexpr size_t kMostTokens = 4;
  size_t tile = kSmallestInOrder;
  while (tile < kMostTokens && kA8Tiles[tile].tokens < tokens) ++tile;
  // Where 99 KB hold only one block, the tile of eight warps keeps all four schedulers busier.
  if (tile == kMostTokens && device.shared_bytes_per_block <= kSharedLimit) ++tile;
  while (tile > kSmallestInOrder && blocks_per_sm(device, params, kA8Tiles[tile]) < 0.9) --tile;
  if (tile > kSmallestInOrder || tokens > kTokenGroup || params.batch_invariant) return tile;
  return blocks_per_sm(device, params, kA8Tiles[0]) <= 64 ? 0 : tile;
}

std::optional<size_t> plan_int8(const Device& device, const GemmParams& params) {
  if (busy_expert_slots(params) <= (params.dense ? kTokenGroup : 40) && !needs_splits(device, params))
    return plan_a8(device, params);
  return fastest_tile(device, kInt8Tiles, params.batch_invariant || params.slots > 16 ? 1 : 0,
                      work_of(device, params));
}

}  // namespace
}  // namespace sm80

namespace sm90 {
namespace {

enum TileIndex : size_t {
  kOneRowBlock,
  kSixteenTokens,
  kThirtyTwoTokens,
  kSixtyFourTokens,
  kFourRowBlocks,
  kWidest
};

// Wide enough that few experts need a second tile, which would decode their weights again.
size_t tile_for_load(const Device& device, const GemmParams& params) {
  const int64_t tokens = busy_expert_slots(params);
  if (tokens <= 16) {
    // Large work tiles decode with fewer waits, but finish unevenly unless there are many of them.
    const bool many_tiles = count_blocks(params, 4, 32) >= 16 * device.processors;
    return many_tiles && (tokens > 8 || !params.is_a8()) ? kThirtyTwoTokens : kSixteenTokens;
  }
  if (tokens <= 28) return kThirtyTwoTokens;
  if (tokens <= 64) return kSixtyFourTokens;
  // Three row blocks keep the tensor cores less busy than four, so the widest pays only where it saves a
  // tile.
  if (params.is_a8()) return tokens > 124 && tokens <= 156 ? kWidest : kFourRowBlocks;
  return tokens > 128 && tokens <= 240 ? kWidest : kFourRowBlocks;
}

// In clocks, for the multiprocessor with the most work. A step is bound by the tensor cores, by the bytes
// that one multiprocessor can take in, or by a consumer's chain of multiplying and then scaling.
double block_tile_time(const TileShape& shape, const Device& device, const GemmParams& params) {
  constexpr double kBytesPerClock = 48;
  constexpr double kChainLatency = 120;
  constexpr double kFinishingPerToken = 8;
  const auto width =
      static_cast<double>(round_up(std::min<int64_t>(busy_expert_slots(params), shape.tokens), 16));
  const double bytes = shape.row_blocks() * static_cast<double>(sizeof(PackedE4m3)) + width * kScaleGroup;
  const double chain =
      shape.consumer_row_blocks * (kChainLatency / shape.k_blocks + 3 * width) / shape.resident;
  const double step = std::max({2 * width * shape.row_blocks(), bytes / kBytesPerClock, chain});
  const double work_tile = step * static_cast<double>(ceil_div(params.projection.k, kScaleGroup)) +
                           kFinishingPerToken * width * shape.consumer_row_blocks;
  return work_tile * static_cast<double>(
                         ceil_div(count_blocks(params, shape.row_blocks(), shape.tokens), device.processors));
}

std::optional<size_t> plan_fp8(const Device& device, const GemmParams& params) {
  const auto time = [&](const TileShape& shape) { return block_tile_time(shape, device, params); };
  // While memory bounds a GEMM, the smallest work tiles finish most evenly.
  if (busy_expert_slots(params) <= kFp8Tiles[0].tokens) return 0;
  return std::ranges::min_element(kFp8Tiles, {}, time) - kFp8Tiles.begin();
}

std::optional<size_t> plan_dense_fp8(const Device& device, const GemmParams& params) {
  // Its wgmma takes 64 tokens, however few there are.
  if (params.slots <= kFp8Tiles[0].tokens) return std::nullopt;
  const auto time = [&](const dense::Tile& tile) {
    const int64_t waves =
        ceil_div(count_blocks(params, tile.shape.row_blocks, tile.shape.tokens()), device.processors);
    return waves *
           (tile.step_nanoseconds * ceil_div(params.projection.k, kScaleGroup) + tile.end_nanoseconds);
  };
  return std::ranges::min_element(dense::kTiles, {}, time) - dense::kTiles.begin();
}

// For weights that are dequantised in registers.
template <bool kFp8, typename Packed>
std::optional<size_t> plan_dequantized(const Device& device, const GemmParams& params) {
  constexpr const auto& kShapes = kTilesFor<kFp8, Packed>;
  // With a token or two for each expert, its many small blocks start and finish more evenly.
  if (!kFp8 && !params.batch_invariant && busy_expert_slots(params) <= 4) return std::nullopt;
  size_t tile = std::min(tile_for_load(device, params), kShapes.size() - 1);
  for (; tile > kOneRowBlock; --tile) {
    const TileShape& shape = kShapes[tile];
    if (count_blocks(params, shape.consumers, shape.tokens) >= 0.9 * device.processors * shape.resident)
      break;
  }
  return tile;
}

}  // namespace
}  // namespace sm90

namespace sm89 {
class Mxfp4Dequant;
class BlockDequant;
class RowDequant;
class Mxfp8Dequant;
}  // namespace sm89

namespace sm120 {
class Mxfp4Dequant;
class BlockDequant;
class Mxfp8Dequant;
}  // namespace sm120

namespace {

using ops::Gemm;
using Row = select::Kernel<Gemm>;

constexpr Gemm::Tile named_tile(const sm80::TileName& name, int tokens, bool can_sum, int k_warps = 1) {
  Gemm::Tile tile{.tokens = tokens, .k_warps = k_warps, .can_sum = can_sum};
  std::ranges::copy(name, tile.name);
  return tile;
}

template <const auto& kShapes>
constexpr auto mma_tiles(std::string_view prefix) {
  std::array<Gemm::Tile, sm80::count_with_splits(kShapes)> tiles{};
  for (size_t tile = 0; tile < tiles.size(); ++tile) {
    const sm80::TileShape& shape = kShapes[sm80::kernel_of_tile(kShapes, tile)];
    tiles[tile] =
        named_tile(sm80::tile_name(prefix, kShapes, tile), shape.tokens, shape.can_sum(), shape.k_warps);
    if (tile >= kShapes.size()) tiles[tile].splitting = &shape;
  }
  return tiles;
}

constexpr Gemm::Tile gemm_tile(std::string_view prefix, const sm90::TileShape& shape) {
  return named_tile(sm80::tile_name(prefix, shape.row_blocks() * kRowBlockRows, shape.tokens), shape.tokens,
                    shape.can_sum());
}

constexpr Gemm::Tile gemm_tile(std::string_view prefix, const sm90::dense::Tile& tile) {
  const int tokens = tile.shape.tokens();
  return named_tile(sm80::tile_name(prefix, tile.shape.row_blocks * kRowBlockRows, tokens), tokens, false);
}

template <typename Shape, size_t kCount>
constexpr auto gemm_tiles(std::string_view prefix, const std::array<Shape, kCount>& shapes) {
  std::array<Gemm::Tile, kCount> tiles{};
  for (size_t tile = 0; tile < kCount; ++tile) tiles[tile] = gemm_tile(prefix, shapes[tile]);
  return tiles;
}

template <billfish_format kFormat, DType kType>
constexpr auto kSm80Tiles = [] {
  auto tiles = mma_tiles<sm80::kA16Tiles<kFormat, kType>>("sm80/");
  if constexpr (BILLFISH_MMA_BUILT && kType == BILLFISH_BF16 &&
                (kFormat == BILLFISH_MXFP4 || kFormat == BILLFISH_NVFP4))
    tiles[sm80::kJointTile].launch_with_shared = sm80::launch_with_shared<kFormat>;
  return tiles;
}();
constexpr Gemm::Tile kSkinnyTiles[]{
    {.name = "sm80/16x8k16", .tokens = sm80::kSkinnyShape.tokens, .k_warps = sm80::kSkinnyShape.k_warps}};
constexpr auto kSm80Int8Tiles = mma_tiles<sm80::kInt8Tiles>("sm80/");
constexpr auto kSm89Tiles = mma_tiles<sm80::kE4m3Tiles>("sm89/");
constexpr auto kSm120Tiles = mma_tiles<sm80::kA8Tiles>("sm120/");
template <bool kFp8, typename Packed>
constexpr auto kSm90Tiles = gemm_tiles("sm90/", sm90::kTilesFor<kFp8, Packed>);
constexpr auto kSm90DenseTiles = gemm_tiles("sm90/dense", sm90::dense::kTiles);

template <DType kType, bool kWideScales = false>
const char* only_dtype(const GemmParams& params) {
  if (has_wide_scales(params.projection.encoding) != kWideScales) return "its scales have another width";
  if (params.dtype == kType) return nullptr;
  return kType == BILLFISH_BF16 ? "it takes bf16 activations only" : "it takes fp16 activations only";
}

const char* only_dense(const GemmParams& params) {
  if (!params.dense) return "its tokens must lie in order";
  if (params.defers_gating && params.projection.gated) return "it cannot store a gate and an up as they are";
  return params.has_fine_scales() ? "block FP8's scales are finer than 128 k" : nullptr;
}

// 16-bit activations on mma.sync.
template <billfish_format kFormat, DType kType>
constexpr Row a16_row(std::span<const Gemm::Tile> tiles = kSm80Tiles<kFormat, kType>,
                      decltype(Row::plan) plan = sm80::plan_a16<kFormat, kType>) {
  return {.family = select::kSm80,
          .layout = {.format = kFormat, .joins_grid = kFormat == BILLFISH_FP8_BLOCK},
          .unsupported = only_dtype<kType>,
          .tiles = tiles,
          .plan = plan,
          .launch = BILLFISH_MMA_BUILT ? sm80::launch_gemm<kFormat, kType> : nullptr};
}

template <billfish_format kFormat>
constexpr Row skinny_row() {
  Row row = a16_row<kFormat, BILLFISH_BF16>(kSkinnyTiles, sm80::plan_skinny);
  row.launch = BILLFISH_MMA_BUILT ? sm80::launch_skinny<kFormat> : nullptr;
  return row;
}

template <DType kType>
constexpr Row wide_int4_row() {
  Row row = a16_row<BILLFISH_INT4, BILLFISH_F16>();
  row.unsupported = only_dtype<kType, true>;
  row.launch = BILLFISH_MMA_BUILT ? sm80::launch_wide_int4<kType> : nullptr;
  return row;
}

// bf16 activations on wgmma.
template <billfish_format kFormat>
constexpr Row wgmma_row() {
  using Packed = PackedFor<kFormat>;
  return {.family = select::kSm90,
          .layout = {kFormat},
          .unsupported = only_dtype<BILLFISH_BF16>,
          .tiles = kSm90Tiles<false, Packed>,
          .plan = sm90::plan_dequantized<false, Packed>,
          .launch = BILLFISH_WGMMA_BUILT ? sm90::launch_gemm<false, Packed> : nullptr};
}

// One of MXFP8's rows, for the format that shares its layouts.
constexpr Row for_fp8_by_rows(Row row) {
  row.layout.format = BILLFISH_FP8_ROW;
  return row;
}

constexpr Row kSm120Mxfp8{
    .family = select::kSm120,
    .layout = {BILLFISH_MXFP8, Packing::kScaled, Rounding::kPowerOfTwoGroups},
    .tiles = kSm120Tiles,
    .plan = sm80::plan_a8,
    .launch = BILLFISH_SCALED_MMA_BUILT ? sm80::launch_a8_gemm<sm120::Mxfp8Dequant> : nullptr};

constexpr Gemm::Layout kRowsAsE4m3{BILLFISH_FP8_ROW, Packing::kE4m3, Rounding::kGroups};
constexpr Gemm::Layout kMxfp4AsE4m3{BILLFISH_MXFP4, Packing::kE4m3, Rounding::kFusedGroups};
constexpr Gemm::Layout kFp8AsE4m3{BILLFISH_FP8_BLOCK, Packing::kE4m3, Rounding::kGroups};

constexpr Row kGemmTable[] = {
    {.family = select::kSm120,
     .layout = {BILLFISH_MXFP4, Packing::kScaled, Rounding::kPowerOfTwoGroups},
     .tiles = kSm120Tiles,
     .plan = sm80::plan_a8,
     .launch = BILLFISH_SCALED_MMA_BUILT ? sm80::launch_a8_gemm<sm120::Mxfp4Dequant> : nullptr},
    {.family = select::kSm120,
     .layout = {.format = BILLFISH_FP8_BLOCK,
                .packing = Packing::kScaled,
                .rounding = Rounding::kPowerOfTwoGroups,
                .needs_power_of_two_scales = true},
     .tiles = kSm120Tiles,
     .plan = sm80::plan_a8,
     .launch = BILLFISH_SCALED_MMA_BUILT ? sm80::launch_a8_gemm<sm120::BlockDequant> : nullptr},
    kSm120Mxfp8,
    for_fp8_by_rows(kSm120Mxfp8),

    // Exact block FP8, plain bf16 and fp16 activations fall back on mma.sync. MXFP8 stays exact: scaling
    // after every e4m3 wgmma would take longer than the bf16 wgmmas do.
    wgmma_row<BILLFISH_MXFP4>(),
    wgmma_row<BILLFISH_NVFP4>(),
    wgmma_row<BILLFISH_INT4>(),
    wgmma_row<BILLFISH_MXFP8>(),
    for_fp8_by_rows(wgmma_row<BILLFISH_MXFP8>()),
    {.family = select::kSm90,
     .layout = kMxfp4AsE4m3,
     .tiles = kSm90Tiles<true, PackedMxfp4>,
     .plan = sm90::plan_dequantized<true, PackedMxfp4>,
     .launch = BILLFISH_WGMMA_BUILT ? sm90::launch_gemm<true, PackedMxfp4> : nullptr},
    {.family = select::kSm90,
     .layout = kFp8AsE4m3,
     .unsupported = only_dense,
     .tiles = kSm90DenseTiles,
     .plan = sm90::plan_dense_fp8,
     .launch = BILLFISH_WGMMA_BUILT ? sm90::dense::launch_gemm : nullptr},
    {.family = select::kSm90,
     .layout = kFp8AsE4m3,
     .tiles = kSm90Tiles<true, PackedE4m3>,
     .plan = sm90::plan_fp8,
     .launch = BILLFISH_WGMMA_BUILT ? sm90::launch_gemm<true, PackedE4m3> : nullptr},
    {.family = select::kSm90,
     .layout = kRowsAsE4m3,
     .unsupported = only_dense,
     .tiles = kSm90DenseTiles,
     .plan = sm90::plan_dense_fp8,
     .launch = BILLFISH_WGMMA_BUILT ? sm90::dense::launch_gemm_by_rows : nullptr},
    {.family = select::kSm90,
     .layout = kRowsAsE4m3,
     .tiles = kSm90Tiles<true, PackedE4m3Rows>,
     .plan = sm90::plan_fp8,
     .launch = BILLFISH_WGMMA_BUILT ? sm90::launch_gemm<true, PackedE4m3Rows> : nullptr},

    {.family = select::kSm89,
     .layout = kMxfp4AsE4m3,
     .tiles = kSm89Tiles,
     .plan = sm80::plan_a8,
     .launch = BILLFISH_E4M3_MMA_BUILT ? sm80::launch_a8_gemm<sm89::Mxfp4Dequant> : nullptr},
    {.family = select::kSm89,
     .layout = kFp8AsE4m3,
     .tiles = kSm89Tiles,
     .plan = sm80::plan_a8,
     .launch = BILLFISH_E4M3_MMA_BUILT ? sm80::launch_a8_gemm<sm89::BlockDequant> : nullptr},
    {.family = select::kSm89,
     .layout = kRowsAsE4m3,
     .tiles = kSm89Tiles,
     .plan = sm80::plan_a8,
     .launch = BILLFISH_E4M3_MMA_BUILT ? sm80::launch_a8_gemm<sm89::RowDequant> : nullptr},
    {.family = select::kSm89,
     .layout = {BILLFISH_MXFP8, Packing::kE4m3, Rounding::kGroups},
     .tiles = kSm89Tiles,
     .plan = sm80::plan_a8,
     .launch = BILLFISH_E4M3_MMA_BUILT ? sm80::launch_a8_gemm<sm89::Mxfp8Dequant> : nullptr},

    skinny_row<BILLFISH_MXFP4>(),
    skinny_row<BILLFISH_NVFP4>(),
    skinny_row<BILLFISH_FP8_BLOCK>(),
    a16_row<BILLFISH_MXFP4, BILLFISH_BF16>(),
    a16_row<BILLFISH_MXFP4, BILLFISH_F16>(),
    a16_row<BILLFISH_NVFP4, BILLFISH_BF16>(),
    a16_row<BILLFISH_NVFP4, BILLFISH_F16>(),
    a16_row<BILLFISH_FP8_BLOCK, BILLFISH_BF16>(),
    a16_row<BILLFISH_FP8_BLOCK, BILLFISH_F16>(),
    a16_row<BILLFISH_PLAIN_BF16, BILLFISH_BF16>(),
    a16_row<BILLFISH_PLAIN_BF16, BILLFISH_F16>(),
    skinny_row<BILLFISH_INT4>(),
    a16_row<BILLFISH_INT4, BILLFISH_BF16>(),
    a16_row<BILLFISH_INT4, BILLFISH_F16>(),
    wide_int4_row<BILLFISH_BF16>(),
    wide_int4_row<BILLFISH_F16>(),
    skinny_row<BILLFISH_MXFP8>(),
    a16_row<BILLFISH_MXFP8, BILLFISH_BF16>(),
    a16_row<BILLFISH_MXFP8, BILLFISH_F16>(),
    for_fp8_by_rows(skinny_row<BILLFISH_MXFP8>()),
    for_fp8_by_rows(a16_row<BILLFISH_MXFP8, BILLFISH_BF16>()),
    for_fp8_by_rows(a16_row<BILLFISH_MXFP8, BILLFISH_F16>()),
    {.family = select::kSm80,
     .layout = {BILLFISH_MXFP4, Packing::kInt8, Rounding::kInt8Groups},
     .tiles = kSm80Int8Tiles,
     .plan = sm80::plan_int8,
     .launch = BILLFISH_MMA_BUILT ? sm80::launch_a8_gemm<sm80::Int8Dequant> : nullptr},
};

}  // namespace
}  // namespace billfish::cuda

auto billfish::ops::Gemm::kernels() -> std::span<const select::Kernel<Gemm>> { return cuda::kGemmTable; }
