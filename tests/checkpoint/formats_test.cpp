// Weights as each tool writes them.
#include <fmt/core.h>

#include "checkpoint/tiny_model.hpp"

namespace billfish::testing {
namespace {

using checkpoint::Checkpoint;
using checkpoint::Dimensions;

constexpr const char* kMoe = "model.layers.1.mlp.";
constexpr const char* kWeight = "model.layers.1.mlp.experts.2.up_proj";

class Formats : public ::testing::Test {
 protected:
  Checkpoint written(std::string_view family = {}) {
    model_.write_single(scratch_.path());
    return Checkpoint(scratch_.path(), family);
  }

  StoredTensor& part(const std::string& ending) { return model_.tensors[kWeight + ending]; }

  void set_part(const std::string& ending, const std::string& dtype, const Dimensions& shape) {
    part(ending) = {dtype, shape,
                    std::string(checkpoint::tensor_bytes({"", dtype, shape}).value_or(0), '\0')};
  }

  ::testing::AssertionResult layer_refused(std::initializer_list<std::string_view> parts,
                                           billfish_status status = BILLFISH_BAD_DATA) {
    return refused([&] { (void)written().moe_layer(1); }, parts, status);
  }

  Scratch scratch_;
  TinyModel model_ = TinyModel::deepseek_v3(Tool::kModelOptNvfp4);
};

TEST_F(Formats, TensorsAloneTellEachTools) {
  for (const Tool tool : {Tool::kPlain, Tool::kFp8, Tool::kModelOptNvfp4, Tool::kCompressedNvfp4,
                          Tool::kCompressedMxfp4, Tool::kCompressedFp8, Tool::kQuarkMxfp4}) {
    for (const TinyModel& model : {TinyModel::qwen3(tool), TinyModel::deepseek_v3(tool),
                                   TinyModel::deepseek_v3(Tool::kModelOptNvfp4, tool)}) {
      model.write_sharded(scratch_ / "model");
      expect_layer(Checkpoint(scratch_ / "model"), model, 1);
    }
  }
}

TEST_F(Formats, OnlyNvfp4AndPlainWeightsMayBe80Wide) {
  model_ = TinyModel::deepseek_v3(Tool::kCompressedNvfp4, Tool::kPlain, 80);
  expect_layer(written(), model_, 1);
  model_.tensors.erase(std::string(kMoe) + "experts.0.down_proj.weight_global_scale");
  model_.tensors[std::string(kMoe) + "experts.0.down_proj.weight_scale"].dtype = "U8";
  EXPECT_TRUE(
      layer_refused({"experts.0.down_proj.weight_packed", "80 values", "MXFP4 needs a multiple of 32"}));
}

TEST_F(Formats, V4RunsWithNvfp4ExpertsAndAnFp8SharedOne) {
  const TinyModel nvfp4 = TinyModel::qwen3(Tool::kModelOptNvfp4);
  model_ = TinyModel::deepseek();
  std::erase_if(model_.tensors,
                [](const auto& entry) { return entry.first.starts_with("layers.1.ffn.experts."); });
  const std::map<std::string, std::string> names{
      {".gate_proj.", ".w1."}, {".up_proj.", ".w3."}, {".down_proj.", ".w2."}};
  for (const auto& [name, tensor] : nvfp4.tensors) {
    for (const auto& [from, to] : names) {
      if (!name.starts_with(kMoe) || !mentions(name, {from})) continue;
      std::string renamed = "layers.1.ffn." + name.substr(std::string_view(kMoe).size());
      model_.tensors[renamed.replace(renamed.find(from), from.size(), to)] = tensor;
    }
  }
  model_.layers[1].experts = nvfp4.layers[1].experts;
  model_.layers[1].shape.encoding = {BILLFISH_NVFP4};
  expect_layer(written(), model_, 0);
  expect_layer(written(), model_, 1);
}

TEST_F(Formats, V4IsReadAsTransformersSavesIt) {
  const TinyModel published = TinyModel::deepseek();
  model_ = {published.config, {}, published.layers};
  model_.config.erase("num_hash_layers");
  for (const auto& [name, tensor] : published.tensors) model_.tensors["model." + name] = tensor;
  expect_layer(written(), model_, 0);
  expect_layer(written(), model_, 1);
}

TEST_F(Formats, V41HasFineBlocksAndABiasForImages) {
  model_ = TinyModel::deepseek();
  model_.config["model_type"] = R"("deepseek_v41")";
  model_.config.erase("quantization_config");
  model_.tensors["layers.1.ffn.gate.bias_vl"] = {"F32", {5}, bytes_of(std::vector<float>{9, 0, 0, 0, 0})};
  TrueLayer& layer = model_.layers[1];
  layer.shape.shared_encoding = {BILLFISH_FP8_BLOCK, 32, 32};
  layer.shared = reference::random_expert(layer.shape, BILLFISH_SHARED_EXPERT, 1);
  for (const auto& [name, matrix] :
       {std::pair{"w1", layer.shared.gate}, {"w3", layer.shared.up}, {"w2", layer.shared.down}}) {
    const std::string stem = fmt::format("layers.1.ffn.shared_experts.{}", name);
    model_.tensors[stem + ".weight"].bytes = bytes_of(matrix.values);
    model_.tensors[stem + ".scale"] = {
        "F8_E8M0", {matrix.features / 32, matrix.k / 32}, bytes_of(matrix.scales)};
  }
  EXPECT_TRUE(layer_refused({"gate.bias_vl", "image tokens", "deepseek_v41_text"}, BILLFISH_UNSUPPORTED));
  expect_layer(written("deepseek_v41_text"), model_, 1);
}

TEST_F(Formats, AMissingOrUnusableGlobalScaleIsNamed) {
  set_part(".weight_scale_2", "F32", {2});
  EXPECT_TRUE(layer_refused({kWeight, "weight_scale_2 has shape [2]"}));
  set_part(".weight_scale_2", "I32", {});
  EXPECT_TRUE(layer_refused({kWeight, "weight_scale_2 has dtype I32"}));
  set_part(".weight_scale_2", "F32", {});
  set_part(".weight_global_scale", "F32", {1});
  EXPECT_TRUE(layer_refused({kWeight, "both", "weight_scale_2", "weight_global_scale"}));
  for (const char* ending : {".weight_scale_2", ".weight_global_scale"})
    model_.tensors.erase(kWeight + std::string(ending));
  EXPECT_TRUE(layer_refused({kWeight + std::string(".weight_scale_2 is missing")}));
}

TEST_F(Formats, AnFp8WeightWithoutScalesIsNotTakenAsUnscaled) {
  model_ = TinyModel::qwen3(Tool::kFp8);
  model_.tensors.erase(kWeight + std::string(".weight_scale_inv"));
  EXPECT_TRUE(layer_refused({kWeight + std::string(".weight_scale_inv is missing")}));
}

TEST_F(Formats, APlainWeightWithScalesIsRefused) {
  model_ = TinyModel::qwen3(Tool::kPlain);
  set_part(".weight_scale", "F32", {1, 2});
  EXPECT_TRUE(layer_refused({kWeight, "BF16", "weight_scale"}));
}

TEST_F(Formats, TensorsThatChangeTheProductAreNotIgnored) {
  for (const char* ending : {".pre_quant_scale", ".weight_zero_point", ".bias"}) {
    set_part(ending, "F32", {96});
    EXPECT_TRUE(layer_refused({kWeight + std::string(ending)}, BILLFISH_UNSUPPORTED));
    model_.tensors.erase(kWeight + std::string(ending));
  }
}

TEST_F(Formats, OtherIntegersAreToldFromTheirTensors) {
  model_ = TinyModel::qwen3(Tool::kQuarkMxfp4);
  set_part(".weight_scale", "BF16", {96, 1});
  EXPECT_TRUE(layer_refused({kWeight, "integer"}, BILLFISH_UNSUPPORTED));
  set_part(".weight", "I32", {96, 20});
  EXPECT_TRUE(layer_refused({kWeight, "I32", "integer"}, BILLFISH_UNSUPPORTED));
}

TEST_F(Formats, TheShapeOfItsScalesTellsTheKindOfFp8) {
  model_ = TinyModel::qwen3(Tool::kCompressedFp8);
  const auto format = [&] { return written().linear(kWeight).shape.encoding.format; };
  set_part(".weight_scale", "U8", {96, 5});
  EXPECT_EQ(format(), BILLFISH_MXFP8);
  for (const Dimensions& shape : {Dimensions{96, 1}, Dimensions{96}}) {
    set_part(".weight_scale", "F32", shape);
    EXPECT_EQ(format(), BILLFISH_FP8_ROW);
  }
  set_part(".weight_scale", "F32", {96, 2});
  EXPECT_TRUE(layer_refused({kWeight, "groups of other than 32"}, BILLFISH_UNSUPPORTED));
}

TEST_F(Formats, ARouterIsF32OnlyWhereBf16WouldRoundIt) {
  const std::vector<double> wide = reference::widen(model_.layers[1].router.weight, BILLFISH_BF16);
  std::vector<float> values(wide.begin(), wide.end());
  StoredTensor& router = model_.tensors[std::string(kMoe) + "gate.weight"];
  router = {"F32", router.shape, bytes_of(values)};
  EXPECT_EQ(written().moe_layer(1).router.weight, model_.layers[1].router.weight);
  values[7] = 0.1F;
  router.bytes = bytes_of(values);
  const checkpoint::RouterWeights read = written().moe_layer(1).router;
  EXPECT_EQ(read.f32_weight, values);
  EXPECT_EQ(read.view().weight, read.f32_weight.data());
  EXPECT_EQ(read.view().weight_dtype, BILLFISH_F32);
}

TEST_F(Formats, ScalesThatFitTwoOfTheConfigsBlocksAreRefused) {
  model_ = TinyModel::qwen3(Tool::kCompressedFp8);
  const auto with_second_block = [&](const char* block) {
    model_.config["quantization_config"] = fmt::format(R"({{"format": "mixed-precision", "config_groups": {{
        "a": {{"weights": {{"block_structure": {}}}}}, "b": {{"weights": {{"block_structure": [128, 128]}}}}}}}})",
                                                       block);
  };
  with_second_block("[32, 32]");
  expect_layer(written(), model_, 1);
  with_second_block("[96, 96]");
  EXPECT_TRUE(layer_refused({"weight_scale", "96 x 96", "128 x 128"}, BILLFISH_UNSUPPORTED));
}

}  // namespace
}  // namespace billfish::testing
