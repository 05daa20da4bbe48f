// Wrong calls of hyper.h. Each is refused by name, before anything is written.
#include <billfish/hyper.h>
#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <functional>

namespace billfish::testing {
namespace {

using HyperCall = billfish_hyper_call;

void expect_refusal(const char* words, const std::function<void(HyperCall&)>& spoil,
                    billfish_status (*entry)(const HyperCall*) = billfish_hyper_connect) {
  const std::array<float, 768> zeros{};
  alignas(256) std::array<float, 320> outputs{};
  HyperCall call{.struct_size = sizeof call,
                 .device = {BILLFISH_CPU},
                 .tokens = 2,
                 .width = 8,
                 .streams = zeros.data(),
                 .y = zeros.data(),
                 .update_post = zeros.data(),
                 .update_comb = zeros.data(),
                 .updated = outputs.data(),
                 .fn = zeros.data(),
                 .scale = zeros.data(),
                 .base = zeros.data(),
                 .norm = zeros.data(),
                 .norm_dtype = BILLFISH_F32,
                 .features = 24,
                 .eps = 1e-6F,
                 .norm_eps = 1e-6F,
                 .iterations = 20,
                 .x = &outputs[64],
                 .post = &outputs[128],
                 .comb = &outputs[192],
                 .workspace = &outputs[256],
                 .workspace_bytes = 256};
  ASSERT_EQ(entry(&call), BILLFISH_OK) << billfish_last_error();
  outputs.fill(7);
  spoil(call);
  EXPECT_NE(entry(&call), BILLFISH_OK) << words;
  EXPECT_THAT(billfish_last_error(), ::testing::HasSubstr(words));
  EXPECT_THAT(outputs, ::testing::Each(7)) << words;
}

TEST(HyperArguments, NameTheNumberThatIsOutOfRange) {
  EXPECT_EQ(billfish_hyper_connect(nullptr), BILLFISH_INVALID_ARGUMENT);
  expect_refusal("call.struct_size is 0", [](HyperCall& call) { call.struct_size = 0; });
  expect_refusal("call.device.kind is AUTO", [](HyperCall& call) { call.device.kind = BILLFISH_AUTO; });
  expect_refusal("call.tokens is -1", [](HyperCall& call) { call.tokens = -1; });
  expect_refusal("call.width is 12, but must be a multiple of 8", [](HyperCall& call) { call.width = 12; });
  expect_refusal("call.width is 262152", [](HyperCall& call) { call.width = 262152; });
  expect_refusal("call.features is 8, but must be 24, or 4", [](HyperCall& call) { call.features = 8; });
  expect_refusal("call.eps is 0, but must be from 1e-12 to 0.5", [](HyperCall& call) { call.eps = 0; });
  expect_refusal("call.norm_eps is nan", [](HyperCall& call) { call.norm_eps = NAN; });
  expect_refusal("call.iterations is 0", [](HyperCall& call) { call.iterations = 0; });
  expect_refusal("call.norm_dtype is I32", [](HyperCall& call) { call.norm_dtype = BILLFISH_I32; });
  expect_refusal("call.workspace_bytes is 255, but 256", [](HyperCall& call) { call.workspace_bytes = 255; });
  expect_refusal("sm80", [](HyperCall& call) { call.backend = "sm80"; });
}

TEST(HyperArguments, NameTheStrideOrPointerThatIsWrong) {
  expect_refusal("call.streams is null", [](HyperCall& call) { call.streams = nullptr; });
  expect_refusal("call.update_comb is null", [](HyperCall& call) { call.update_comb = nullptr; });
  expect_refusal("call.updated is null", [](HyperCall& call) { call.updated = nullptr; });
  expect_refusal("call.base is null", [](HyperCall& call) { call.base = nullptr; });
  expect_refusal("call.post is null", [](HyperCall& call) { call.post = nullptr; });
  expect_refusal(
      "call.y is null", [](HyperCall& call) { call.y = nullptr; }, billfish_hyper_merge);
  expect_refusal("call.workspace is at", [](HyperCall& call) { call.workspace = call.comb + 32; });
  expect_refusal("call.streams_stride is 62, but a row takes 64",
                 [](HyperCall& call) { call.streams_stride = 62; });
  expect_refusal("call.x_stride is 17, but must be a multiple of 2",
                 [](HyperCall& call) { call.x_stride = 17; });
}

TEST(HyperArguments, NameTheArraysThatOverlap) {
  const auto in_place = [](HyperCall& call) { call.streams = call.updated; };
  expect_refusal("call.updated overlaps call.streams", in_place);
  expect_refusal("call.updated overlaps call.streams", in_place, billfish_hyper_merge);
  expect_refusal("call.x overlaps call.y", [](HyperCall& call) { call.y = call.x; });
  expect_refusal("call.comb overlaps call.update_comb",
                 [](HyperCall& call) { call.update_comb = call.comb + 31; });
  expect_refusal("call.workspace overlaps call.x", [](HyperCall& call) { call.x = call.workspace; });
}

// A caller may size it once, for its longest batch.
TEST(HyperWorkspace, NeverShrinksWithMoreTokensAndStaysAnEighthOfLongBatches) {
  HyperCall call{.struct_size = sizeof call, .device = {BILLFISH_CUDA}, .width = 4096};
  size_t bytes = 0;
  for (call.tokens = 0; call.tokens <= 8192; ++call.tokens) {
    const size_t before = bytes;
    ASSERT_EQ(billfish_hyper_workspace_bytes(&call, &bytes), BILLFISH_OK);
    ASSERT_GE(bytes, before);
  }
  EXPECT_EQ(bytes, size_t{8192} * 4 * 4096 * 2 / 8);
}

}  // namespace
}  // namespace billfish::testing
