// What every planner must keep to, on GPUs that need not be present.
#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <set>

#include "core/gpus.hpp"
#include "ops/moe/gpu_backend.hpp"
#include "ops/moe/op.hpp"

namespace billfish::cuda {
namespace {

std::vector<Target> targets() {
  std::vector<Target> all;
  for (const auto& [architecture, processors, shared_kib] : {std::tuple{80, 108, 163},
                                                             {86, 10, 99},
                                                             {89, 128, 99},
                                                             {90, 132, 227},
                                                             {90, 16, 227},
                                                             {100, 148, 227},
                                                             {120, 170, 99},
                                                             {121, 48, 99}}) {
    Device device = typical_gpu(architecture);
    device.processors = processors;
    device.shared_bytes_per_block = shared_kib * size_t{1024};
    for (const DType dtype : {BILLFISH_BF16, BILLFISH_F16}) {
      for (const auto activations :
           {BILLFISH_ACTIVATIONS_EXACT, BILLFISH_ACTIVATIONS_FP8, BILLFISH_ACTIVATIONS_INT8}) {
        for (const bool batch_invariant : {false, true}) {
          all.push_back({device, dtype, activations, batch_invariant});
        }
      }
    }
  }
  return all;
}

std::vector<GemmParams> problems() {
  std::vector<GemmParams> all;
  for (const Encoding encoding : {Encoding{BILLFISH_MXFP4},
                                  {BILLFISH_FP8_BLOCK, 128, 128},
                                  {BILLFISH_NVFP4},
                                  {BILLFISH_PLAIN_BF16},
                                  {BILLFISH_INT4, 0, 32},
                                  {BILLFISH_INT4, BILLFISH_F32_SCALES, 32},
                                  {BILLFISH_FP8_ROW},
                                  {BILLFISH_MXFP8}}) {
    for (const Projection projection : {Projection{encoding, 1, 32},
                                        {encoding, 2048, 4096, true},
                                        {encoding, 4096, 256},
                                        {encoding, 2880, 2880, false, true},
                                        {encoding, kMaxDimension, kMaxDimension, true}}) {
      for (const int experts : {1, 2, 32, 256, kMaxExperts}) {
        for (int64_t slots = 1; slots < kMaxTokens; slots += 1 + slots / 2) {
          all.push_back({projection, slots, experts});
          if (experts == 1) all.push_back({projection, slots, experts, true});
        }
        for (const int64_t slots :
             {int64_t{kMaxUngroupedSlots}, int64_t{kMaxUngroupedSlots + 1}, kMaxTokens * kMaxTopK}) {
          all.push_back({projection, slots, experts});
        }
      }
    }
  }
  return all;
}

std::string describe(const Target& target, const GemmParams& problem) {
  return fmt::format("SM{}, dtype {}, activations {}, format {}, [{}, {}], {} slots, {} experts",
                     target.device.architecture, int{target.dtype}, int{target.activations},
                     int{problem.projection.encoding.format}, problem.projection.features,
                     problem.projection.k, problem.slots, problem.experts);
}

// Null if no kernel takes it.
const ops::Gemm::Tile* tile_of(const Backend* backend, const Target& target, GemmParams problem) {
  const auto [kernel, tile] = dynamic_cast<const GpuBackend&>(*backend).plan(target, problem);
  return kernel != nullptr && tile < kernel->tiles.size() ? &kernel->tiles[tile] : nullptr;
}

// So whatever is planned has also been through the backends' cases by itself.
bool can_be_forced(const ops::Gemm::Tile* tile, const Target& target, const GemmParams& problem) {
  const auto forced = std::ranges::find(forced_backends(), std::string_view(tile->name), &Backend::name);
  return forced != forced_backends().end() && tile_of(*forced, target, problem) == tile;
}

TEST(Plan, HasAValidTileForEveryProblem) {
  const std::vector<GemmParams> all = problems();
  int planned = 0;
  for (const Backend* backend : backends()) {
    SCOPED_TRACE(backend->name());
    for (const Target& target : targets()) {
      for (const GemmParams& problem : all) {
        if (backend->unsupported(target, problem.projection)) continue;
        const ops::Gemm::Tile* tile = tile_of(backend, target, problem);
        ASSERT_TRUE(tile != nullptr && can_be_forced(tile, target, problem)) << describe(target, problem);
        // The workspace holds the tiles of one group each.
        ASSERT_TRUE(tile->tokens > 0 && tile->tokens % kTokenGroup == 0) << describe(target, problem);
        ++planned;
      }
    }
  }
  EXPECT_GT(planned, 0);
}

// The division of k among warps sets the order of the sums.
TEST(Plan, DividesKAlikeForEveryBatchOnRequest) {
  const std::vector<GemmParams> all = problems();
  for (const Target& target : targets()) {
    if (!target.batch_invariant) continue;
    for (const Backend* backend : backends()) {
      for (const GemmParams& problem : all) {
        if (backend->unsupported(target, problem.projection)) continue;
        ASSERT_EQ(tile_of(backend, target, problem)->k_warps,
                  tile_of(backend, target, {problem.projection, 1, problem.experts})->k_warps)
            << describe(target, problem);
        ASSERT_EQ(tile_of(backend, target, problem)->splitting, nullptr) << describe(target, problem);
      }
    }
  }
}

// Its tiles of one group scale each product, and the wider ones their accumulators.
TEST(Plan, ScalesBlockFp8AlikeForEveryBatchOnRequest) {
  const Backend* sm80 = *std::ranges::find(backends(), std::string_view("sm80"), &Backend::name);
  const Target target{typical_gpu(80), BILLFISH_BF16, BILLFISH_ACTIVATIONS_EXACT, true};
  for (const GemmParams& problem : problems()) {
    if (problem.projection.encoding.format != BILLFISH_FP8_BLOCK) continue;
    ASSERT_GT(tile_of(sm80, target, problem)->tokens, kTokenGroup) << describe(target, problem);
  }
}

std::string_view sm80_tile(const Device& device, const GemmParams& problem,
                           billfish_activations activations = BILLFISH_ACTIVATIONS_EXACT) {
  const Backend* sm80 = *std::ranges::find(backends(), std::string_view("sm80"), &Backend::name);
  return tile_of(sm80, {device, BILLFISH_BF16, activations}, problem)->name;
}

TEST(Plan, SplitsKOnlyWhereTilesWouldLeaveAGpuIdle) {
  const Projection projection{{BILLFISH_FP8_BLOCK, 128, 128}, 1024, 8192};
  for (const int architecture : {80, 86, 89, 90, 120}) {
    Device device = typical_gpu(architecture);
    SCOPED_TRACE(device.name);
    EXPECT_TRUE(sm80_tile(device, {projection, 128, 1, true}).ends_with('s'));
    EXPECT_FALSE(sm80_tile(device, {projection, 8192, 1, true}).ends_with('s'));
    device.processors = 4;
    EXPECT_FALSE(sm80_tile(device, {projection, 128, 1, true}).ends_with('s'));
  }
}

TEST(Plan, SpreadsAFewTokensOfASmallMatrixOverTheGpu) {
  for (const int architecture : {80, 86, 89, 90, 120}) {
    const Device device = typical_gpu(architecture);
    SCOPED_TRACE(device.name);
    const auto problem = [](billfish_format format) { return GemmParams{{{format}, 640, 5120}, 3, 1, true}; };
    EXPECT_EQ(sm80_tile(device, problem(BILLFISH_NVFP4)), "sm80/16x8k16");
    EXPECT_TRUE(sm80_tile(device, problem(BILLFISH_PLAIN_BF16)).ends_with('s'));
    EXPECT_TRUE(sm80_tile(device, problem(BILLFISH_MXFP4), BILLFISH_ACTIVATIONS_INT8).ends_with('s'));
  }
}

TEST(Plan, KeepsSplitsWithinTheWorkspace) {
  int split = 0;
  for (const Target& target : {Target{typical_gpu(80)},
                               {typical_gpu(80), BILLFISH_BF16, BILLFISH_ACTIVATIONS_INT8},
                               {typical_gpu(86)},
                               {typical_gpu(120)}}) {
    const Device& device = target.device;
    for (const Backend* backend : forced_backends()) {
      if (!std::string_view(backend->name()).ends_with('s')) continue;
      for (GemmParams problem : problems()) {
        const auto& gpu = dynamic_cast<const GpuBackend&>(*backend);
        problem.packing = gpu.layout_for(target, problem.projection.encoding).packing;
        const sm80::TileShape* shape = tile_of(backend, target, problem)->splitting;
        if (shape == nullptr) continue;
        const Splits splits = plan_splits(device, problem, *shape);
        if (splits.count == 1) continue;
        ASSERT_LE(sizeof(float) * splits.count * splits.tokens * splits.row_floats,
                  split_bytes(device, problem));
        // No split is empty.
        ASSERT_EQ(splits.count, ceil_div(problem.projection.k, int64_t{splits.steps} * kStepDepth));
        ++split;
      }
    }
  }
  EXPECT_GT(split, 0);
}

TEST(Plan, TellsBlockScaledLayoutsFromFusedOnes) {
  const Target target{
      {BILLFISH_CUDA, 0, "a GPU", 120, 170, 99 << 10}, BILLFISH_BF16, BILLFISH_ACTIVATIONS_FP8};
  const Projection projection{{BILLFISH_MXFP4}, 64, 128};
  std::set<int> variants;
  for (const Backend* backend : backends()) {
    if (!backend->unsupported(target, projection))
      variants.insert(backend->layout_variant(target, projection));
  }
  EXPECT_EQ(variants.size(), 2);
}

TEST(Plan, NamesEachTileOnce) {
  std::set<std::string> names;
  for (const auto list : {backends(), forced_backends()}) {
    for (const Backend* backend : list) EXPECT_TRUE(names.insert(backend->name()).second) << backend->name();
  }
}

}  // namespace
}  // namespace billfish::cuda
