// Wrong calls of billfish_sparse_attention. Each is refused by name, before anything is written.
#include <billfish/attention.h>
#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <functional>

namespace billfish::testing {
namespace {

using Call = billfish_sparse_attention_call;
using Keys = billfish_keys;

// `spoil` gets the second source.
void expect_attention_refusal(const char* words, const std::function<void(Call&, Keys&)>& spoil) {
  alignas(16) const std::array<uint16_t, 2048> values{};
  const std::array<int32_t, 8> numbers{};
  alignas(16) std::array<uint16_t, 1024> output{};
  alignas(16) std::array<uint8_t, 8256> workspace{};
  const Keys source{.struct_size = sizeof source,
                    .cache = values.data(),
                    .dtype = BILLFISH_E4M3,
                    .page_entries = 2,
                    .pages = 3,
                    .indices = numbers.data(),
                    .width = 4,
                    .table = numbers.data(),
                    .table_sequences = 2,
                    .table_blocks = 3};
  std::array keys{source, source};
  Call call{.struct_size = sizeof call,
            .device = {BILLFISH_CPU},
            .rows = 2,
            .heads = 1,
            .scale = 1,
            .queries = values.data(),
            .keys = keys.data(),
            .key_sources = 2,
            .splits = 2,
            .output = output.data(),
            .workspace = workspace.data(),
            .workspace_bytes = workspace.size()};
  ASSERT_EQ(billfish_sparse_attention(&call), BILLFISH_OK) << billfish_last_error();
  output.fill(7);
  spoil(call, keys[1]);
  EXPECT_NE(billfish_sparse_attention(&call), BILLFISH_OK) << words;
  EXPECT_THAT(billfish_last_error(), ::testing::HasSubstr(words));
  EXPECT_THAT(output, ::testing::Each(7)) << words;
}

// NOLINTNEXTLINE(bugprone-macro-parentheses): a statement
#define EXPECT_REFUSAL(words, change) \
  expect_attention_refusal(words, []([[maybe_unused]] Call& call, [[maybe_unused]] Keys& keys) { change; })

TEST(AttentionArguments, NameTheSizeThatIsOutOfRange) {
  EXPECT_EQ(billfish_sparse_attention(nullptr), BILLFISH_INVALID_ARGUMENT);
  EXPECT_REFUSAL("call.struct_size is 0", call.struct_size = 0);
  EXPECT_REFUSAL("call.device.kind is AUTO", call.device.kind = BILLFISH_AUTO);
  EXPECT_REFUSAL("call.rows is -1", call.rows = -1);
  EXPECT_REFUSAL("call.heads is 0, but must be from 1 to 1024", call.heads = 0);
  EXPECT_REFUSAL("call.splits is 33", call.splits = 33);
  EXPECT_REFUSAL("call.scale is nan", call.scale = NAN);
  EXPECT_REFUSAL("call.key_sources is 3", call.key_sources = 3);
  EXPECT_REFUSAL("call.keys[1].struct_size is 16", keys.struct_size = 16);
  EXPECT_REFUSAL("call.keys[1].dtype is F16", keys.dtype = BILLFISH_F16);
  EXPECT_REFUSAL("call.keys[1].page_entries is 0", keys.page_entries = 0);
  EXPECT_REFUSAL("call.keys[1].pages is -1", keys.pages = -1);
  EXPECT_REFUSAL("call.keys[1].width is -1", keys.width = -1);
  EXPECT_REFUSAL("call.keys[1].table_sequences is 1", keys.table_sequences = 1);
  EXPECT_REFUSAL("call.workspace_bytes is 8255, but 8256 are needed", --call.workspace_bytes);
  EXPECT_REFUSAL("backend is 'sm80'", call.backend = "sm80");
}

TEST(AttentionArguments, NameThePointerOrStrideThatIsWrong) {
  EXPECT_REFUSAL("call.keys is null", call.keys = nullptr);
  EXPECT_REFUSAL("call.queries is null", call.queries = nullptr);
  EXPECT_REFUSAL("call.output is null", call.output = nullptr);
  EXPECT_REFUSAL("call.workspace is null", call.workspace = nullptr);
  EXPECT_REFUSAL("call.keys[1].cache is null", keys.cache = nullptr);
  EXPECT_REFUSAL("call.keys[1].indices is null", keys.indices = nullptr);
  EXPECT_REFUSAL("call.keys[1].table is null", keys.table = nullptr);
  EXPECT_REFUSAL("has both indices and starts", keys.starts = keys.indices);
  EXPECT_REFUSAL("must be aligned to 16 bytes", keys.cache = static_cast<const uint8_t*>(keys.cache) + 8);
  EXPECT_REFUSAL("call.keys[1].page_stride is 1152", keys.page_stride = 1152);
  EXPECT_REFUSAL("call.keys[1].page_stride is 584, but must be a multiple of 16", keys.page_entries = 1);
  EXPECT_REFUSAL("call.keys[1].indices_stride is 12", keys.indices_stride = 12);
  EXPECT_REFUSAL("call.queries_stride is 512", call.queries_stride = 512);
  EXPECT_REFUSAL("call.rotations_stride is 128", call.rotations_stride = 128);
  EXPECT_REFUSAL("call.output overlaps call.queries", call.queries = call.output);
  EXPECT_REFUSAL("call.output overlaps call.keys[1].cache", keys.cache = call.output);
  EXPECT_REFUSAL("call.lse overlaps call.output", call.lse = static_cast<float*>(call.output));
}

TEST(AttentionArguments, NeedNoArraysForNoRows) {
  const Keys keys{.struct_size = sizeof keys, .dtype = BILLFISH_BF16, .page_entries = 1, .width = 640};
  const Call call{
      .struct_size = sizeof call, .device = {BILLFISH_CPU}, .heads = 8, .keys = &keys, .key_sources = 1};
  size_t bytes = 1;
  EXPECT_EQ(billfish_sparse_attention_workspace_bytes(&call, &bytes), BILLFISH_OK) << billfish_last_error();
  EXPECT_EQ(bytes, 0);
  EXPECT_EQ(billfish_sparse_attention(&call), BILLFISH_OK) << billfish_last_error();
}

}  // namespace
}  // namespace billfish::testing
