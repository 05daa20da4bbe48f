// The router, on the CPU and on a GPU.
#include <algorithm>
#include <cmath>
#include <set>

#include "core/error.hpp"
#include "ops/router/op.hpp"
#include "ops/router/reference.hpp"
#include "select/scoped_variable.hpp"
#include "support/harness.hpp"
#include "support/real_data.hpp"

namespace billfish::testing {
namespace {

struct Place {
  billfish_device_kind kind;
};

Variant variant_of(const Place& place) {
  return {place.kind == BILLFISH_CPU ? "cpu" : "cuda", {label::device(place.kind)}};
}

std::vector<Place> places() {
  if (runs_on_gpu_model()) return {{BILLFISH_CUDA}};
  return {{BILLFISH_CPU}, {BILLFISH_CUDA}};
}

// A router whose arrays are on the host. Empty ones are left out.
struct HostRouter {
  Router settings;
  Bits weight;
  std::vector<float> logit_bias;
  std::vector<float> selection_bias;
  std::vector<int32_t> hash_table;
  std::vector<float> f32_weight;  // replaces `weight`

  template <typename Locate>
  [[nodiscard]] Router with_arrays(Locate locate) const {
    Router router = settings;
    router.struct_size = sizeof(Router);
    router.dtype = or_bf16(router.dtype);
    router.weight = locate(weight);
    if (!f32_weight.empty()) {
      router.weight = locate(f32_weight);
      router.weight_dtype = BILLFISH_F32;
    }
    router.logit_bias = logit_bias.empty() ? nullptr : locate(logit_bias);
    router.selection_bias = selection_bias.empty() ? nullptr : locate(selection_bias);
    router.hash_table = hash_table.empty() ? nullptr : locate(hash_table);
    router.vocabulary = std::ssize(hash_table) / settings.top_k;
    return router;
  }
};

HostRouter random_router(const Router& settings) {
  const float deviation = 1 / std::sqrt(static_cast<float>(settings.hidden));
  HostRouter router{
      settings, reference::random_normal(settings.experts * settings.hidden, BILLFISH_BF16, 7, deviation)};
  if (settings.weight_dtype == BILLFISH_F32) router.f32_weight = reference::with_f32_precision(router.weight);
  return router;
}

std::vector<float> random_bias(int experts, float deviation) {
  const auto wide =
      reference::widen(reference::random_normal(experts, BILLFISH_F16, 8, deviation), BILLFISH_F16);
  return {wide.begin(), wide.end()};
}

// The logits are `logits`, whatever the input.
HostRouter with_logits(Router settings, const std::vector<float>& logits) {
  settings.hidden = 32;
  settings.experts = static_cast<int>(logits.size());
  return {settings, Bits(logits.size() * 32), logits};
}

struct Chosen {
  std::vector<int32_t> ids;
  std::vector<float> weights;
};

class RouterHarness : public ::testing::WithParamInterface<Place> {
 protected:
  [[nodiscard]] Chosen run(const HostRouter& host, const Bits& input,
                           const std::vector<int64_t>& token_ids = {}, int64_t gap = 0) const {
    std::vector<Buffer> arrays;
    Router router = host.with_arrays([&]<typename T>(const std::vector<T>& array) {
      return arrays.emplace_back(device, array).template data<T>();
    });
    router.device = {device.kind, device.index};
    const int64_t tokens = std::ssize(input) / router.hidden;
    const Buffer rows(device, spread_rows(input, router.hidden, gap));
    const Buffer device_token_ids(device, token_ids);
    const GuardedBuffer ids(device, tokens * router.top_k * sizeof(int32_t));
    const GuardedBuffer weights(device, ids.size());
    const auto workspace = GuardedBuffer::workspace(device, api::route_workspace_bytes(router, tokens));
    api::route(router,
               {.struct_size = sizeof(Call),
                .tokens = tokens,
                .input = rows.data(),
                .input_stride = (router.hidden + gap) * 2,
                .workspace = workspace.data(),
                .workspace_bytes = workspace.size()},
               {device_token_ids.data<int64_t>(), reinterpret_cast<int32_t*>(ids.data()),
                reinterpret_cast<float*>(weights.data())});
    ids.expect_intact("ids");
    weights.expect_intact("weights");
    workspace.expect_intact("workspace");
    return {ids.read<int32_t>(), weights.read<float>()};
  }

  [[nodiscard]] std::vector<int32_t> ids_of(const HostRouter& host) const { return run(host, Bits(32)).ids; }

  // A token whose choice was too close for fp32 to call may differ from the oracle's, but few are.
  void check(const HostRouter& host, int64_t tokens, const std::vector<int64_t>& token_ids = {}) const {
    constexpr double kClosestCall = 2e-6;
    const Router router = host.with_arrays([](const auto& array) { return array.data(); });
    SCOPED_TRACE(::testing::Message() << tokens << " tokens, top " << router.top_k << " of " << router.experts
                                      << ", score " << router.score);
    const Bits input = reference::random_normal(tokens * router.hidden, router.dtype, tokens);
    const Chosen actual = run(host, input, token_ids);
    const auto [expected, margins] =
        reference::route(router, reference::widen(input, router.dtype), token_ids);
    EXPECT_LE(std::ranges::count_if(margins, [](double margin) { return margin < kClosestCall; }),
              tokens / 10);
    for (int64_t slot = 0; slot < tokens * router.top_k; ++slot) {
      if (margins[slot / router.top_k] < kClosestCall) continue;
      ASSERT_EQ(actual.ids[slot], expected.ids[slot]) << "in slot " << slot;
      ASSERT_NEAR(actual.weights[slot], expected.weights[slot], 1e-4 * std::abs(expected.weights[slot]))
          << "in slot " << slot;
    }
  }

  Device device;
};

class Routers : public ::testing::Test, public RouterHarness {
 protected:
  void SetUp() override { device = device_of(GetParam().kind); }
};

constexpr billfish_score kScores[] = {BILLFISH_SOFTMAX, BILLFISH_SIGMOID, BILLFISH_SQRT_SOFTPLUS};

TEST_P(Routers, MatchTheOracleWithEveryScoreAndBias) {
  for (const billfish_score score : kScores) {
    for (const int options : {0, 1, 2, 3}) {
      HostRouter router = random_router({.dtype = kDtypes[options % 2],
                                         .score = score,
                                         .hidden = 96,
                                         .experts = 37,
                                         .top_k = 4,
                                         .normalize = options / 2,
                                         .scale = options == 0 ? 0 : 2.5F});
      if (options == 1 || options == 3) router.logit_bias = random_bias(37, 1);
      if (options == 1 || options == 2) router.selection_bias = random_bias(37, 0.1F);
      check(router, 11);
    }
  }
}

TEST_P(Routers, TakeAnyShape) {
  check(random_router({.hidden = 32, .experts = 1, .top_k = 1}), 3);
  check(random_router({.hidden = 2880, .experts = 32, .top_k = 4}), 2);
  check(random_router({.hidden = 160, .experts = 5, .top_k = 5}), 9);
  check(random_router({.score = BILLFISH_SIGMOID, .hidden = 64, .experts = 385, .top_k = kMaxTopK}), 2);
  check(random_router({.score = BILLFISH_SIGMOID, .hidden = 32, .experts = kMaxExperts, .top_k = 10}), 2);
}

constexpr DType kWeightDtypes[] = {BILLFISH_BF16, BILLFISH_F32};

TEST_P(Routers, ChooseManyOfManyExperts) {
  for (const DType weight_dtype : kWeightDtypes) {
    for (const auto& [top_k, experts] : {std::pair{22, 512}, {16, 896}}) {
      HostRouter router = random_router({.score = BILLFISH_SIGMOID,
                                         .hidden = 64,
                                         .experts = experts,
                                         .top_k = top_k,
                                         .normalize = 1,
                                         .scale = 5,
                                         .weight_dtype = weight_dtype});
      router.selection_bias = random_bias(experts, 0.1F);
      check(router, 10);
    }
  }
}

// Each expert's logit is one weight, and the weights differ only in bits that one of three BF16 terms holds.
TEST_P(Routers, UseEveryBitOfAnF32Weight) {
  for (const DType dtype : kDtypes) {
    HostRouter router{.settings = {.dtype = dtype, .hidden = 32, .experts = 4, .top_k = 4}};
    for (const float weight : {1.0F, 1 + 0x1p-23F, 1 + 0x1p-8F, 1 + 0x1p-8F + 0x1p-23F})
      router.f32_weight.insert(router.f32_weight.end(), 32, weight);
    Bits input(32 * 32);
    for (int token = 0; token < 32; ++token) store_float(input.data(), dtype, token * 33, 1);
    const std::vector<int32_t> ids = run(router, input).ids;
    for (int slot = 0; slot < 32 * 4; ++slot) ASSERT_EQ(ids[slot], 3 - slot % 4) << "in slot " << slot;
  }
}

TEST_P(Routers, TakeAnyNumberOfTokens) {
  const HostRouter router = random_router({.hidden = 64, .experts = 20, .top_k = 3, .normalize = 1});
  for (const int64_t tokens : {1, 7, 8, 9, 17, 63, 64, 65, 300}) check(router, tokens);
  EXPECT_TRUE(run(router, {}).ids.empty());
}

// K ends inside a stage, and experts and tokens inside a tile.
TEST_P(Routers, TakeManyExpertsInLongBatches) {
  check(random_router({.dtype = BILLFISH_F16, .hidden = 96, .experts = 131, .top_k = 3}), 261);
}

// Only a GPU has tiles. K ends inside a stage, and experts and tokens inside a tile.
TEST_P(Routers, GiveTheSameBitsOnEveryTileWithF32Weights) {
  const HostRouter router =
      random_router({.hidden = 160, .experts = 131, .top_k = 3, .weight_dtype = BILLFISH_F32});
  check(router, 11);
  if (device.kind != BILLFISH_CUDA) return;
  const Bits input = reference::random_normal(11 * 160, BILLFISH_BF16, 1);
  const Chosen planned = run(router, input);
  for (const cuda::router::TileShape& tile : cuda::router::kTiles) {
    const ScopedVariable steering("BILLFISH_BACKEND", tile.name);
    const Chosen chosen = run(router, input);
    EXPECT_EQ(chosen.ids, planned.ids) << tile.name;
    EXPECT_EQ(chosen.weights, planned.weights) << tile.name;
  }
}

TEST_P(Routers, KeepOnlyTheBestGroups) {
  for (const auto& [groups, kept] : {std::pair{8, 4}, {3, 1}, {48, 5}, {4, 4}}) {
    HostRouter router = random_router({.score = BILLFISH_SIGMOID,
                                       .hidden = 64,
                                       .experts = 96,
                                       .top_k = 8,
                                       .groups = groups,
                                       .groups_kept = kept});
    check(router, 12);
    router.selection_bias = random_bias(96, 0.3F);
    check(router, 12);
    for (float& bias : router.selection_bias) bias -= 2;  // a dropped expert must lose even to a negative one
    check(router, 12);
  }
}

TEST_P(Routers, JudgeAGroupByItsTwoBestOnlyWithASelectionBias) {
  HostRouter router =
      with_logits({.score = BILLFISH_SIGMOID, .top_k = 2, .groups = 2, .groups_kept = 1}, {-9, 3, 1, 2});
  EXPECT_EQ(ids_of(router), (std::vector{1, 0}));
  router.selection_bias.assign(4, 0);
  EXPECT_EQ(ids_of(router), (std::vector{3, 2}));
}

TEST_P(Routers, GiveTiesToTheLowerId) {
  for (const billfish_score score : kScores) {
    std::vector<float> logits(70, 0.5F);
    logits[69] = logits[37] = logits[5] = 1;
    HostRouter router = with_logits({.score = score, .top_k = 5}, logits);
    EXPECT_EQ(ids_of(router), (std::vector{5, 37, 69, 0, 1}));
    router.settings.groups = 7;
    router.settings.groups_kept = 2;
    router.selection_bias.assign(70, 0.25F);
    EXPECT_EQ(ids_of(router), (std::vector{5, 37, 0, 1, 2}));
  }
}

TEST_P(Routers, SurviveExtremeLogits) {
  const std::vector<float> logits{-300, 200, 400, -200};
  const auto weights = [&](billfish_score score) {
    const Chosen chosen = run(with_logits({.score = score, .top_k = 4}, logits), Bits(32));
    EXPECT_EQ(chosen.ids, (std::vector{2, 1, 3, 0}));
    return chosen.weights;
  };
  EXPECT_EQ(weights(BILLFISH_SOFTMAX), (std::vector<float>{1, 0, 0, 0}));
  EXPECT_EQ(weights(BILLFISH_SIGMOID), (std::vector<float>{1, 1, 0, 0}));
  EXPECT_EQ(weights(BILLFISH_SQRT_SOFTPLUS), (std::vector<float>{20, std::sqrt(200.0F), 0, 0}));
  const HostRouter all_zero =
      with_logits({.score = BILLFISH_SIGMOID, .top_k = 2, .normalize = 1}, {-300, -300});
  EXPECT_EQ(run(all_zero, Bits(32)).weights, (std::vector<float>{0, 0}));
}

TEST_P(Routers, NormalizeByTheSumPlusTenToTheMinusTwenty) {
  constexpr float kLogit = -46.051702F;  // a score of 1e-20, so two scores and the constant have a third each
  for (const billfish_score score : {BILLFISH_SIGMOID, BILLFISH_SOFTMAX}) {
    HostRouter router = with_logits({.score = score, .top_k = 2, .normalize = 1}, {kLogit, kLogit, 0});
    router.selection_bias = {5, 4, 0};
    const Chosen chosen = run(router, Bits(32));
    EXPECT_EQ(chosen.ids, (std::vector{0, 1}));
    for (const float weight : chosen.weights) EXPECT_NEAR(weight, 1.0 / 3, 1e-5);
    check(router, 1);
  }
  const HostRouter faint = with_logits({.score = BILLFISH_SIGMOID, .top_k = 1, .normalize = 1}, {-70, -55});
  EXPECT_NEAR(run(faint, Bits(32)).weights[0], 1.299413e-4, 1e-9);  // e^-55 / (e^-55 + 1e-20)
}

// Tokens 3 and 4 have entries that are no expert.
HostRouter hashed_router() {
  HostRouter router = random_router({.score = BILLFISH_SQRT_SOFTPLUS,
                                     .hidden = 64,
                                     .experts = 40,
                                     .top_k = 3,
                                     .normalize = 1,
                                     .scale = 1.5F});
  router.hash_table = {39, 0, 7, 5, 5, 6, 33, 2, 1, 1, 40, 2, 1, -3, 2};
  return router;
}

TEST_P(Routers, FollowAHashTable) {
  check(hashed_router(), 4, {2, 0, 1, 0});
  EXPECT_EQ(run(hashed_router(), Bits(2 * 64), {2, 1}).ids, (std::vector{33, 2, 1, 5, 5, 6}));
}

TEST_P(Routers, RefuseOrGiveANanWhereTheHashTableHasNoAnswer) {
  for (const int64_t token_id : std::initializer_list<int64_t>{3, 4, 5, -1, int64_t{1} << 32}) {
    SCOPED_TRACE(token_id);
    try {
      const Chosen chosen = run(hashed_router(), Bits(2 * 64), {2, token_id});
      EXPECT_EQ(device.kind, BILLFISH_CUDA);
      for (const int slot : {0, 1, 2}) EXPECT_NEAR(chosen.weights[slot], 0.5, 1e-6);
      EXPECT_EQ(chosen.ids[4], 0);
      EXPECT_TRUE(std::isnan(chosen.weights[4]));
    } catch (const Failure& failure) {
      EXPECT_EQ(device.kind, BILLFISH_CPU);
      const bool is_in_table = token_id == 3 || token_id == 4;
      const std::string start = is_in_table ? fmt::format("router.hash_table gives token {} expert", token_id)
                                            : fmt::format("token_ids[1] is {}, but", token_id);
      EXPECT_TRUE(std::string_view(failure.what()).starts_with(start)) << failure.what();
    }
  }
}

TEST_P(Routers, KeepANanInItsTokenAndStillChooseRealExperts) {
  for (const billfish_score score : kScores) {
    HostRouter router = random_router(
        {.score = score, .hidden = 96, .experts = 40, .top_k = 4, .groups = 4, .groups_kept = 2});
    if (score != BILLFISH_SOFTMAX) router.selection_bias = random_bias(40, 0.1F);
    Bits input = reference::random_normal(3 * 96, BILLFISH_BF16, 1);
    const Chosen clean = run(router, input);
    input[96] = float_to_bf16(NAN);
    const Chosen chosen = run(router, input, {}, 8);
    for (const int slot : {0, 1, 2, 3, 8, 9, 10, 11}) {
      EXPECT_EQ(chosen.ids[slot], clean.ids[slot]);
      EXPECT_EQ(chosen.weights[slot], clean.weights[slot]);
    }
    const std::set ids(&chosen.ids[4], &chosen.ids[8]);
    EXPECT_TRUE(ids.size() == 4 && *ids.begin() >= 0 && *ids.rbegin() < 40);
    EXPECT_TRUE(std::isnan(chosen.weights[4]));
  }
}

BILLFISH_RUN_ON(Routers, places());

TEST(RouterPlan, TakesLargerTilesAsSmallerOnesOverfillTheGpu) {
  const select::Kernel<ops::Route>& kernel = ops::Route::kernels().front();
  const auto tile_for = [&](int64_t tokens) -> std::string {
    const Device gpu{.kind = BILLFISH_CUDA, .architecture = 90, .processors = 132};
    return kernel.tiles[kernel.plan(gpu, {{.hidden = 4096, .experts = 256}, {.tokens = tokens}}).value_or(0)]
        .name;
  };
  EXPECT_EQ(tile_for(16), "sm80/one_group");
  EXPECT_EQ(tile_for(17), "sm80/few_tokens");
  EXPECT_EQ(tile_for(256), "sm80/32x32");
  EXPECT_EQ(tile_for(1024), "sm80/many_tokens");
  EXPECT_EQ(tile_for(2048), "sm80/128x32");
  EXPECT_EQ(tile_for(4096), "sm80/128x64");
  EXPECT_EQ(tile_for(8192), "sm80/128x128");
}

class LargeRouters : public Routers {};

TEST_P(LargeRouters, MatchTheOracleAtRealWidths) {
  HostRouter router = random_router({.score = BILLFISH_SQRT_SOFTPLUS,
                                     .hidden = 4096,
                                     .experts = 256,
                                     .top_k = 6,
                                     .normalize = 1,
                                     .scale = 1.5F});
  router.selection_bias = random_bias(256, 0.1F);
  for (const int64_t tokens : {1, 33, 1025}) check(router, tokens);
}

TEST_P(LargeRouters, GiveATokenTheSameBitsInAnyBatch) {
  const HostRouter router = random_router({.hidden = 1056, .experts = 70, .top_k = 6, .normalize = 1});
  const Bits input = reference::random_normal(300 * 1056, BILLFISH_BF16, 1);
  const Chosen whole = run(router, input);
  for (const int64_t count : {1, 4, 16, 64, 257, 300}) {
    const int64_t first = (300 - count) / 3;
    const Chosen part = run(router, slice_rows(input, 1056, first, count));
    EXPECT_TRUE(std::equal(part.ids.begin(), part.ids.end(), &whole.ids[first * 6])) << count;
    EXPECT_TRUE(std::equal(part.weights.begin(), part.weights.end(), &whole.weights[first * 6])) << count;
  }
}

// On a GPU, these batches reach every tile.
TEST_P(LargeRouters, GiveATokenTheSameBitsInAPrefill) {
  const int64_t tokens = device.kind == BILLFISH_CUDA ? 16000 : 600;
  for (const DType dtype : kDtypes) {
    const HostRouter router = random_router({.dtype = dtype, .hidden = 1120, .experts = 200, .top_k = 6});
    const Bits input = reference::random_normal(tokens * 1120, dtype, 1);
    const Chosen whole = run(router, input, {}, 8);
    for (int64_t count = 7; count < tokens; count += count / 2) {
      const Chosen part = run(router, slice_rows(input, 1120, tokens - count, count));
      EXPECT_TRUE(std::equal(part.ids.rbegin(), part.ids.rend(), whole.ids.rbegin())) << count;
      EXPECT_TRUE(std::equal(part.weights.rbegin(), part.weights.rend(), whole.weights.rbegin())) << count;
    }
  }
}

TEST_P(LargeRouters, TakeMoreTokensThanAGridHasRows) {
  check(random_router({.hidden = 32, .experts = 8, .top_k = 2}), 70001);
}

BILLFISH_RUN_ON(LargeRouters, places(), label::large());

class PublishedRouter : public RealDataTest, public RouterHarness {
 protected:
  void SetUp() override {
    RealDataTest::SetUp();
    device = device_of(GetParam().kind);
  }
};

TEST_P(PublishedRouter, OfV4FlashGivesThePublishedChoice) {
  const std::string folder = "v4_flash_0731/v3_router_real/";
  const HostRouter router{.settings = {.score = BILLFISH_SQRT_SOFTPLUS,
                                       .hidden = 4096,
                                       .experts = 256,
                                       .top_k = 6,
                                       .normalize = 1,
                                       .scale = 1.5F},
                          .weight = read_data<uint16_t>(folder + "layer3-gate-weight.bf16.bin"),
                          .selection_bias = read_data<float>(folder + "layer3-gate-bias.f32.bin")};
  const Chosen chosen = run(router, read_data<uint16_t>(folder + "input.bf16.bin"));
  EXPECT_EQ(chosen.ids, read_data<int32_t>(folder + "learned-ids.u32.bin"));
  const std::vector<float> weights = read_data<float>(folder + "learned-weights.f32.bin");
  for (int place = 0; place < 6; ++place) EXPECT_NEAR(chosen.weights[place], weights.at(place), 1e-6);
}

BILLFISH_RUN_ON(PublishedRouter, places());

}  // namespace
}  // namespace billfish::testing
