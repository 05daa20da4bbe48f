// The parts of the program that its output does not show enough of.
#include "bench/ceilings.hpp"
#include "checkpoint/checkpoint.hpp"
#include "checkpoint/tiny_model.hpp"
#include "comparison.hpp"
#include "core/error.hpp"
#include "ops/router/reference.hpp"

namespace billfish::testing {
namespace {

TEST(PlainText, KeepsLettersAndEscapesTheRest) {
  EXPECT_EQ(plain_text("modèle 模型 \U0001F41F"), "modèle 模型 \U0001F41F");
  EXPECT_EQ(plain_text("\r\x1b\x7f\xc2\x9b"), R"(\r\x1b\x7f\x9b)");
  EXPECT_EQ(plain_text("\xd8\x9c\xe2\x80\x8e\xe2\x80\xa8"), R"(\u061c\u200e\u2028)");
  EXPECT_EQ(plain_text(R"("a\x1b" 'b' \)"), R"("a\x1b" 'b' \)");
  EXPECT_EQ(plain_text("\x9b\xc0\x9b\xed\xa0\x80\xe6\xa8"), R"(\x9b\xc0\x9b\xed\xa0\x80\xe6\xa8)");
}

TEST(ReadableBytes, UsesBinaryUnits) {
  EXPECT_EQ(cli::readable_bytes(1023), "1023 B");
  EXPECT_EQ(cli::readable_bytes((1 << 20) - 1), "1.0 MiB");
  EXPECT_EQ(cli::readable_bytes(147169738752), "137.1 GiB");
}

// Every instruction set multiplies at least twice as many bytes as wider numbers.
TEST(CpuPeak, IsHigherForInt8) {
  const double exact = cli::cpu_operations_per_microsecond(BILLFISH_ACTIVATIONS_EXACT);
  EXPECT_GT(exact, 0);
  EXPECT_GT(cli::cpu_operations_per_microsecond(BILLFISH_ACTIVATIONS_INT8), 1.1 * exact);
}

TEST(RouterComparison, ExcusesOnlyAFewNearTies) {
  constexpr int kTokens = 8;
  reference::Routed expected{{std::vector<int32_t>(kTokens), std::vector<double>(kTokens, 1)},
                             std::vector<double>(kTokens, 0.1)};
  cli::HostRouting actual{std::vector<int32_t>(kTokens), std::vector<float>(kTokens, 1)};
  const auto passes = [&] { return cli::compare_routing(actual, expected, 1).passed(); };
  EXPECT_TRUE(passes());
  actual.weights[7] = 1.01F;
  EXPECT_FALSE(passes());
  actual.ids[7] = 1;
  EXPECT_FALSE(passes());
  expected.margins.assign(kTokens, 1e-7);
  EXPECT_TRUE(passes());
  actual.ids[6] = 1;
  EXPECT_FALSE(passes());
}

TEST(Expected, ExcusesNothingWhenTheNarrowArithmeticOverflows) {
  const auto accuracy_beside = [](double narrow) {
    const auto oracle = [=](reference::Arithmetic arithmetic) {
      return std::vector<double>{arithmetic == reference::Arithmetic::kExact ? 1 : narrow};
    };
    return cli::Expected(oracle, BILLFISH_ACTIVATIONS_FP8, 1, 0)
        .judge(std::vector{float_to_bf16(1.25F)}, BILLFISH_BF16);
  };
  EXPECT_TRUE(accuracy_beside(1.25).passed());
  EXPECT_FALSE(accuracy_beside(1.125).passed());
  EXPECT_FALSE(accuracy_beside(HUGE_VAL).passed());
}

TEST(PublicCheckpoint, ListsLayersAndGivesAnyTensor) {
  TinyModel model = TinyModel::qwen3(Tool::kFp8);
  const Scratch scratch;
  model.write_sharded(scratch.path());
  const Checkpoint files(scratch.path());
  const billfish_checkpoint_info info = files.info();
  EXPECT_STREQ(info.family, "qwen3_moe");
  EXPECT_EQ(info.layers, 2);
  EXPECT_EQ(std::vector(info.moe_layers, info.moe_layers + info.moe_layer_count), std::vector{1});
  EXPECT_EQ(files.tensor_names().size(), model.tensors.size());
  for (const char* name : files.tensor_names()) {
    const billfish_tensor tensor = files.tensor(name);
    const StoredTensor& written = model.tensors.at(name);
    EXPECT_EQ(tensor.dtype, written.dtype);
    EXPECT_EQ(std::vector(tensor.shape, tensor.shape + tensor.dimensions), written.shape);
    EXPECT_EQ(std::string_view(static_cast<const char*>(tensor.data), tensor.bytes), written.bytes);
  }
  EXPECT_THROW((void)files.tensor("absent"), Error);

  model.config["model_type"] = R"("novel")";
  write_file(scratch / "config.json", model.config_text());
  const Checkpoint unknown(scratch.path());
  EXPECT_THROW((void)unknown.info(), Error);
  EXPECT_EQ(unknown.tensor_names().size(), model.tensors.size());
}

TEST(LayerComparison, NoticesOneWrongExpertThatTheRouterNeverChooses) {
  TinyModel model = TinyModel::deepseek();
  model.tensors.at("layers.1.ffn.gate.bias").bytes = bytes_of(std::vector<float>{0, 0, 0, 0, -100});
  const Scratch scratch;
  model.write_single(scratch.path());
  const Layer layer = Checkpoint(scratch.path()).load_moe(1);
  const checkpoint::Checkpoint files(scratch.path());
  checkpoint::MoeLayer published = files.moe_layer(1);
  cli::Progress progress("Comparing");
  for (const auto activations : {BILLFISH_ACTIVATIONS_EXACT, BILLFISH_ACTIVATIONS_FP8}) {
    EXPECT_TRUE(cli::compare(layer, published, activations, progress).passed());
    std::swap(published.experts[4].gate, published.experts[4].up);
    EXPECT_FALSE(cli::compare(layer, published, activations, progress).passed());
    std::swap(published.experts[4].gate, published.experts[4].up);
  }
}

}  // namespace
}  // namespace billfish::testing
