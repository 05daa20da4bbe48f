// Running and routing: what is refused, and what callers may rely on.
#include <cmath>
#include <future>

#include "api/small_layers.hpp"
#include "support/errors.hpp"

namespace billfish::testing {
namespace {

TEST(Running, TheSharedEncodingIsIgnoredWithoutASharedExpert) {
  const auto run_with = [](billfish_encoding shared_encoding) {
    billfish_experts_shape shape = kExpertsShape;
    shape.shared_width = 0;
    shape.shared_encoding = shared_encoding;
    Layer layer = Layer::experts(shape, kOnCpu);
    for (int expert = 0; expert < kExperts; ++expert) {
      const reference::OwnedExpert weights = reference::random_expert(shape, expert, 1);
      layer.prepare_expert(expert, weights.gate.view(), weights.up.view(), weights.down.view());
    }
    return Arguments(layer, 4).run(layer);
  };
  EXPECT_EQ(run_with({static_cast<billfish_format>(99)}), run_with({}));
}

TEST(Running, AWholeLayerIsItsRouterAndThenItsExperts) {
  const Layer layer = random_experts();
  const RandomRouter router({});
  size_t bytes = 0;
  ASSERT_EQ(billfish_moe_workspace_bytes(layer.get(), &router.view, 5, &bytes), BILLFISH_OK);
  for (const int32_t offset : {0, 3}) {
    Arguments apart({}, 5, bytes);
    route(router.view, apart.call, nullptr, apart.ids.data<int32_t>(), apart.weights.data<float>());
    apart.routing.expert_offset = offset;
    const Arguments whole({}, 5, bytes);
    ASSERT_EQ(billfish_moe_run(layer.get(), &router.view, &whole.call, nullptr, offset), BILLFISH_OK);
    EXPECT_EQ(whole.output.to_host<uint16_t>(), apart.run(layer));
  }

  Arguments wrong({}, 5, bytes);
  const auto run = [&](const billfish_router* with) {
    return billfish_moe_run(layer.get(), with, &wrong.call, nullptr, 0);
  };
  EXPECT_TRUE(refused(run(nullptr), "the layer has none of its own"));
  billfish_router other = router.view;
  other.top_k = 3;
  EXPECT_TRUE(refused(run(&other), "router.top_k is 3"));
  wrong.call.output = wrong.call.workspace;
  EXPECT_TRUE(refused(run(&router.view), "overlaps"));
  wrong.call.output = wrong.output.data();
  wrong.call.workspace_bytes -= 1;
  EXPECT_TRUE(refused(run(&router.view), "call.workspace_bytes"));
  EXPECT_TRUE(wrong.output_untouched());
  EXPECT_EQ(wrong.workspace.to_host<uint8_t>(), std::vector(bytes, kPoison));
}

TEST(Running, AWrongCallIsRefusedBeforeAnyOutputIsWritten) {
  const Layer experts = random_experts();
  const Layer linear = random_linear();
  const Fault<Arguments> call_faults[] = {
      {[](auto& a) { a.call.tokens = -1; }, "call.tokens is -1, but must be from 0 to 16777216"},
      {[](auto& a) { a.call.input = nullptr; }, "call.input is null"},
      {[](auto& a) { a.call.input = a.input.data() + 1; }, "must be aligned to 2 bytes"},
      {[](auto& a) { a.call.input_stride = 510; }, "call.input_stride is 510, but a row takes 512 bytes"},
      {[](auto& a) { a.call.output_stride = -512; }, "call.output_stride is -512, but a row takes 512 bytes"},
      {[](auto& a) { a.call.output_stride = int64_t{1} << 62; }, "4 rows overflow a 64-bit offset"},
      {[](auto& a) { a.call.input = a.output.data() + kRowBytes; }, "call.output overlaps call.input"},
      {[](auto& a) { a.call.storage = a.input.data() + 128; }, "must be aligned to 256 bytes"}};
  for (const auto& [spoil, message] : call_faults) {
    Arguments a({}, 4, experts.workspace_bytes(4) + linear.workspace_bytes(4));
    spoil(a);
    EXPECT_TRUE(refused(billfish_experts_run(experts.get(), &a.call, &a.routing), message));
    EXPECT_TRUE(refused(billfish_linear_run(linear.get(), &a.call), message));
    EXPECT_TRUE(a.output_untouched()) << message;
  }

  const Fault<Arguments> experts_faults[] = {
      {[](auto& a) { --a.call.workspace_bytes; }, "call.workspace_bytes is"},
      {[](auto& a) { a.call.output = a.workspace.data(); }, "call.output overlaps call.workspace"},
      {[](auto& a) { a.routing.ids = a.workspace.data(); }, "call.workspace overlaps routing.ids"},
      {[](auto& a) { a.routing.weights = nullptr; }, "routing.weights is null"},
      {[](auto& a) { a.routing.ids_dtype = BILLFISH_BF16; },
       "routing.ids_dtype is BF16, but must be I32 or I64"},
      {[](auto& a) { a.routing.expert_map = &kTopK; }, "routing.expert_map_size is 0, but must be from 1"},
      {[](auto& a) { a.routing.expected_slots = -1; }, "routing.expected_slots is -1"},
      {[](auto& a) { a.routing.skip_padding = 1; }, "but top_k is 2 and shared_width is 128"},
      {[](auto& a) { a.call.input_scales = a.output.template data<float>(); },
       "call.output overlaps call.input_scales"},
      {[](auto& a) {
         a.call.input_scales = a.weights.template data<float>(), a.call.input_scales_stride = 6;
       },
       "call.input_scales_stride is 6, but must be a multiple of 4"},
      {[](auto& a) { a.routing.expert_map_size = 8; }, "routing.expert_map is null"}};
  for (const auto& [spoil, message] : experts_faults) {
    Arguments a(experts, 4);
    spoil(a);
    EXPECT_TRUE(refused(billfish_experts_run(experts.get(), &a.call, &a.routing), message));
    EXPECT_TRUE(a.output_untouched()) << message;
  }
}

TEST(Running, RefusesTheWrongKindOfLayer) {
  const Layer linear = random_linear();
  const Arguments a(linear, 1);
  billfish_router router{.struct_size = sizeof router};
  EXPECT_TRUE(refused(billfish_experts_run(linear.get(), &a.call, &a.routing), "layer is a linear layer"));
  EXPECT_TRUE(refused(billfish_layer_router(linear.get(), &router), "layer has no router"));
}

TEST(Running, OnlyExpertsTakeAnE4m3Input) {
  const Layer linear = random_linear();
  Arguments a(linear, 1);
  a.call.input_scales = a.weights.data<float>();
  const RandomRouter router({});
  EXPECT_TRUE(refused(billfish_linear_run(linear.get(), &a.call), "only experts", BILLFISH_UNSUPPORTED));
  EXPECT_TRUE(
      refused(billfish_route(&router.view, &a.call, nullptr, a.ids.data<int32_t>(), a.output.data<float>()),
              "only experts", BILLFISH_UNSUPPORTED));
}

TEST(Running, NoTokensNeedNoBuffers) {
  const Layer experts = random_experts();
  EXPECT_EQ(experts.workspace_bytes(0), 0U);
  EXPECT_NO_THROW(experts.run({}, {}));
  EXPECT_NO_THROW(random_linear().run({}));
  EXPECT_NO_THROW(route(RandomRouter({}).view, {}, nullptr, nullptr, nullptr));
}

TEST(Running, WorkspaceNeverShrinksAsTokensGrow) {
  for (const billfish_options& options : {kOnCpu, billfish_options{}}) {
    for (const Layer& layer :
         {Layer::experts(kExpertsShape, options), Layer::linear(kLinearShape, options)}) {
      for (int64_t tokens = 0; tokens < 5000; ++tokens) {
        ASSERT_LE(layer.workspace_bytes(tokens), layer.workspace_bytes(tokens + 1)) << tokens;
      }
    }
  }
}

TEST(Running, TheOutputMayBeTheInputOrOtherColumnsOfItsBuffer) {
  constexpr int64_t kTokens = 5;
  const Layer layer = random_experts();
  Arguments a(layer, kTokens);
  const std::vector<uint16_t> expected = a.run(layer);
  for (const int64_t output_column : {int64_t{0}, kRowBytes}) {
    Buffer wide({}, kTokens * 2 * kRowBytes);
    for (int64_t row = 0; row < kTokens; ++row) {
      wide.write(2 * row * kRowBytes, a.input.data() + row * kRowBytes, kRowBytes);
    }
    a.call.input = wide.data();
    a.call.output = wide.data() + output_column;
    a.call.input_stride = a.call.output_stride = 2 * kRowBytes;
    layer.run(a.call, a.routing);
    std::vector<uint16_t> actual(expected.size());
    for (int64_t row = 0; row < kTokens; ++row) {
      wide.read(2 * row * kRowBytes + output_column, &actual[row * kHidden], kRowBytes);
    }
    EXPECT_TRUE(actual == expected) << output_column;
  }
}

TEST(Running, ThreadsShareALayer) {
  const Layer layer = random_experts();
  const auto run = [&](int64_t tokens) { return Arguments(layer, tokens).run(layer); };
  std::vector<std::future<bool>> threads;
  for (const int64_t tokens : {1, 7, 16, 33}) {
    threads.push_back(std::async(std::launch::async, [&run, tokens, alone = run(tokens)] {
      bool same = true;
      for (int repeat = 0; repeat < 20; ++repeat) same &= run(tokens) == alone;
      return same;
    }));
  }
  for (std::future<bool>& same : threads) EXPECT_TRUE(same.get());
}

TEST(Running, ADtypeThatWasLeftOutIsNamed) {
  const Layer experts = random_experts();
  Arguments a(experts, 2);
  a.routing.weights_dtype = {};
  EXPECT_TRUE(refused(billfish_experts_run(experts.get(), &a.call, &a.routing), "weights_dtype is not set"));
  a.routing.ids_dtype = {};
  EXPECT_TRUE(refused(billfish_experts_run(experts.get(), &a.call, &a.routing), "ids_dtype is not set"));

  billfish_linear_shape shape = kLinearShape;
  shape.encoding = {BILLFISH_FP8_BLOCK, 128, 128};
  shape.bias = 1;
  const Layer linear = Layer::linear(shape, kOnCpu);
  const reference::OwnedMatrix weight = reference::random_matrix(projection_of(shape), 1, BILLFISH_F32);
  billfish_matrix matrix = weight.view();
  matrix.bias_dtype = {};
  EXPECT_TRUE(refused(billfish_linear_prepare(linear.get(), &matrix, nullptr), "bias_dtype is not set"));
  matrix.scales_dtype = {};
  EXPECT_TRUE(refused(billfish_linear_prepare(linear.get(), &matrix, nullptr), "scales_dtype is not set"));
}

TEST(Running, PdlIsOnUntilItIsTurnedOff) {
  EXPECT_TRUE(set_pdl(false));
  EXPECT_FALSE(set_pdl(true));
}

TEST(Running, AWrongRouterIsRefusedBeforeAnyOutputIsWritten) {
  const RandomRouter valid({});
  const Fault<billfish_router> faults[] = {
      {[](auto& r) { r.device.kind = BILLFISH_AUTO; }, "router.device.kind is AUTO"},
      {[](auto& r) { r.top_k = 9; }, "router.top_k is 9, but only 8 experts compete"},
      {[](auto& r) { r.groups = r.groups_kept = 3; },
       "router.groups is 3, which does not divide the 8 experts"},
      {[](auto& r) { r.groups = 4; }, "router.groups_kept is 0, but must be from 1 to 4"},
      {[](auto& r) { r.scale = INFINITY; }, "router.scale is inf, but must be finite"},
      {[](auto& r) { r.weight = nullptr; }, "router.weight is null"},
      {[](auto& r) { r.vocabulary = 1, r.hash_table = &kTopK; }, "token_ids is null"}};
  for (const auto& [spoil, message] : faults) {
    const Arguments a({}, 4, route_workspace_bytes(valid.view, 4));
    billfish_router router = valid.view;
    spoil(router);
    auto* weights = reinterpret_cast<float*>(a.output.data() + kRowBytes);
    EXPECT_TRUE(
        refused(billfish_route(&router, &a.call, nullptr, a.output.data<int32_t>(), weights), message));
    EXPECT_TRUE(a.output_untouched()) << message;
  }
}

}  // namespace
}  // namespace billfish::testing
