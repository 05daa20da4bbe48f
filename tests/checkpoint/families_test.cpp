// What each family's own code makes of a setting or a tensor, and models of no known family.
#include <fmt/core.h>

#include "checkpoint/tiny_model.hpp"

namespace billfish::testing {
namespace {

class Families : public ::testing::Test {
 protected:
  checkpoint::Checkpoint written(std::string_view family = {}) {
    model_.write_single(scratch_.path());
    return checkpoint::Checkpoint(scratch_.path(), family);
  }

  ::testing::AssertionResult is_unsupported(std::initializer_list<std::string_view> parts,
                                            std::string_view family = {}) {
    return refused([&] { (void)written(family).moe_layer(1); }, parts, BILLFISH_UNSUPPORTED);
  }

  Router& true_router() { return model_.layers[1].router.settings; }

  Scratch scratch_;
  TinyModel model_;
  const TinyModel v3_ = TinyModel::deepseek_v3(Tool::kFp8);
  const TinyModel v4_ = TinyModel::deepseek();
  const TinyModel qwen3_ = TinyModel::qwen3(Tool::kFp8);
  const TinyModel gpt_oss_ = TinyModel::gpt_oss(false);
};

TEST_F(Families, ASettingThatTheModelsCodeLacksIsRefused) {
  const std::vector<std::tuple<const TinyModel*, std::string, std::string>> cases{
      {&qwen3_, "swiglu_alpha", "2"},
      {&qwen3_, "moe_latent_size", "64"},
      {&qwen3_, "mlp_bias", "true"},
      {&qwen3_, "use_routing_bias", "true"},
      {&qwen3_, "hidden_act", R"("relu")"},
      {&qwen3_, "moe_top_k", "1"},
      {&v3_, "router_scaling_factor", "7"},
      {&v3_, "moe_router_logit_softcapping", "30"},
      {&v3_, "moe_apply_router_weight_on_input", "true"},
      {&v3_, "shared_expert_intermediate_size", "32"},
      {&gpt_oss_, "norm_topk_prob", "false"},
      {&gpt_oss_, "routed_scaling_factor", "2"},
      {&gpt_oss_, "scoring_func", R"("sigmoid")"},
      {&qwen3_, "routed_scaling_factor", "2.5"},
      {&qwen3_, "swiglu_limit", "7"},
      {&qwen3_, "scoring_func", R"("sigmoid")"},
      {&qwen3_, "topk_method", R"("noaux_tc")"},
      {&qwen3_, "n_shared_experts", "1"},
      {&v3_, "swiglu_limit", "10"},
      {&v3_, "scoring_func", R"("softmax")"},
      {&v4_, "norm_topk_prob", "false"},
      {&v4_, "scoring_func", R"("softmax")"}};
  for (const auto& [model, key, value] : cases) {
    model_ = *model;
    model_.config[key] = value;
    EXPECT_TRUE(is_unsupported({fmt::format("{} is {}", key, value)}));
  }
}

TEST_F(Families, AListMustGiveEveryLayerTheSame) {
  model_ = qwen3_;
  model_.config["num_experts_per_tok"] = "[2, 2]";
  expect_layer(written(), model_, 1);
  model_.config["num_experts_per_tok"] = "[2, 1]";
  EXPECT_TRUE(is_unsupported({"num_experts_per_tok.1 is 1"}));
  model_ = qwen3_;
  model_.config["swiglu_limits"] = "[0, 7]";
  EXPECT_TRUE(is_unsupported({"swiglu_limits.1 is 7"}));
}

TEST_F(Families, SuchASettingMayHaveItsUsualValue) {
  model_ = gpt_oss_;
  model_.config.insert(
      {{"swiglu_alpha", "1.702"}, {"norm_topk_prob", "null"}, {"routed_scaling_factor", "1"}});
  expect_layer(written(), model_, 1);
}

TEST_F(Families, DefaultsAreThoseOfEachModelsConfigClass) {
  model_ = v3_;
  model_.config["n_routed_experts"] = "64";
  model_.config["num_hidden_layers"] = "5";
  for (const char* key : {"n_group", "topk_group", "routed_scaling_factor", "first_k_dense_replace"})
    model_.config.erase(key);
  model_.tensors.clear();
  for (const auto& [type, groups, kept, scale, first] : {std::tuple{"deepseek_v3", 8, 4, 2.5F, 3},
                                                         {"deepseek_v32", 8, 4, 2.5F, 3},
                                                         {"kimi_k2", 8, 4, 2.5F, 3},
                                                         {"glm4_moe", 1, 1, 1.0F, 1},
                                                         {"glm4_moe_lite", 1, 1, 1.8F, 1},
                                                         {"glm_moe_dsa", 1, 1, 2.5F, 3}}) {
    model_.config["model_type"] = '"' + std::string(type) + '"';
    const checkpoint::ModelConfig config = written().config();
    EXPECT_EQ(std::tuple(config.groups, config.groups_kept, config.routed_scale, config.moe_layers.front()),
              std::tuple(groups, kept, std::optional(scale), first))
        << type;
  }
}

TEST_F(Families, ALayerWithARouterIsNotDenseByDefault) {
  model_ = v3_;
  model_.config.erase("first_k_dense_replace");
  EXPECT_EQ(written().config().moe_layers, std::vector{1});
}

TEST_F(Families, NullIsWhatItIsToPython) {
  model_ = v3_;
  model_.config["norm_topk_prob"] = "null";
  true_router().normalize = 0;
  expect_layer(written(), model_, 1);
  for (const auto& [model, key] :
       {std::pair{&v3_, "n_shared_experts"}, {&v3_, "routed_scaling_factor"}, {&gpt_oss_, "swiglu_limit"}}) {
    model_ = *model;
    model_.config[key] = "null";
    EXPECT_TRUE(refused([&] { (void)written().moe_layer(1); },
                        {model_.config.contains("n_group") ? key : "swiglu_limit is null"}));
  }
}

TEST_F(Families, AnInfiniteLimitClampsNothingAndZeroIsNoLimitOfGptOss) {
  model_ = gpt_oss_;
  model_.layers[1].shape.limit = 0;
  for (const char* infinity : {"Infinity", R"({"__float__": "Infinity"})"}) {
    model_.config["swiglu_limit"] = infinity;
    expect_layer(written(), model_, 1);
  }
  for (const char* wrong : {"0", "NaN", "-Infinity"}) {
    model_.config["swiglu_limit"] = wrong;
    EXPECT_TRUE(refused([&] { written(); }, {"swiglu_limit is"})) << wrong;
  }
}

TEST_F(Families, TransformersGptOssDoesNotReadExpertsPerToken) {
  model_ = gpt_oss_;
  model_.config["experts_per_token"] = "3";
  expect_layer(written(), model_, 1);
  model_.config.erase("num_experts_per_tok");
  EXPECT_TRUE(refused([&] { written(); }, {"num_experts_per_tok is missing"}));
}

TEST_F(Families, TheListOfLayerTypesComesBeforeTheCountsThatMakeIt) {
  model_ = v3_;
  model_.config["model_type"] = R"("deepseek_v32")";
  model_.config["first_k_dense_replace"] = "3";
  model_.config["mlp_layer_types"] = R"(["dense", "sparse"])";
  expect_layer(written(), model_, 1);
  model_ = v4_;
  model_.config["num_hash_layers"] = "2";
  model_.config["mlp_layer_types"] = R"(["hash_moe", "moe"])";
  expect_layer(written(), model_, 0);
  expect_layer(written(), model_, 1);
}

TEST_F(Families, SettingsForSingleLayersAreRefusedWhereTheyMatter) {
  model_ = qwen3_;
  model_.config["per_layer_config"] = R"({"1": {"sliding_window": 8}})";
  expect_layer(written(), model_, 1);
  model_.config["per_layer_config"] = R"({"1": {"num_experts_per_tok": 1}})";
  EXPECT_TRUE(is_unsupported({"per_layer_config", "num_experts_per_tok"}));
}

TEST_F(Families, ALanguageModelInsideAnotherSeesOnlyItsOwnSettings) {
  TinyModel inner = qwen3_;
  inner.config.erase("norm_topk_prob");
  for (const std::string prefix : {"language_model.model.", "model.language_model."}) {
    model_ = {
        {{"model_type", R"("seeing")"}, {"norm_topk_prob", "true"}, {"text_config", inner.config_text()}},
        {},
        inner.layers};
    for (const auto& [name, tensor] : inner.tensors) model_.tensors[prefix + name.substr(6)] = tensor;
    true_router().normalize = 0;
    expect_layer(written(), model_, 1);
    model_.config["model_type"] = R"("qwen3_vl_moe")";  // whose code always normalises
    true_router().normalize = 1;
    expect_layer(written(), model_, 1);
  }
}

TEST_F(Families, V2sTopkMethodChoosesGroups) {
  model_ = v3_;
  model_.config["model_type"] = R"("deepseek_v2")";
  model_.config.erase("scoring_func");
  EXPECT_TRUE(is_unsupported({"norm_topk_prob is true"}));
  model_.config["norm_topk_prob"] = "false";
  model_.tensors.erase("model.layers.1.mlp.gate.e_score_correction_bias");
  model_.layers[1].router.selection_bias.clear();
  true_router().normalize = 0;
  true_router().score = BILLFISH_SOFTMAX;
  model_.config["topk_method"] = R"("group_limited_greedy")";
  expect_layer(written(), model_, 1);
  model_.config.erase("topk_method");
  true_router().groups = true_router().groups_kept = 1;
  expect_layer(written(), model_, 1);
  model_.config["topk_method"] = R"("noaux_tc")";
  EXPECT_TRUE(is_unsupported({"topk_method"}));
}

TEST_F(Families, NoTensorOfALayerIsPassedOver) {
  const std::string mlp = "model.layers.1.mlp.";
  const std::vector<std::pair<const TinyModel*, std::string>> cases{
      {&qwen3_, mlp + "shared_expert_gate.weight"},
      {&qwen3_, mlp + "shared_expert.up_proj.weight"},
      {&qwen3_, mlp + "gate.e_score_correction_bias"},
      {&qwen3_, mlp + "gate.bias"},
      {&qwen3_, mlp + "gate.weight_scale_inv"},
      {&qwen3_, mlp + "experts.5.up_proj.weight"},
      {&qwen3_, mlp + "experts.03.up_proj.weight"},
      {&qwen3_, mlp + "experts.gate_up_proj"},
      {&v3_, mlp + "experts.3.norm.weight"},
      {&v3_, mlp + "experts.3.up_proj"},
      {&v4_, "layers.1.ffn.gate.tid2eid"},
      {&gpt_oss_, mlp + "experts.gate_up_proj_lora"},
      {&qwen3_, "model.layers.1.shared_mlp.output_linear.weight"},
      {&gpt_oss_, mlp + "shared_experts.up_proj.weight"}};
  for (const auto& [model, name] : cases) {
    model_ = *model;
    model_.tensors[name] = {"F32", {1}, "abcd"};
    EXPECT_TRUE(is_unsupported({name}));
  }
}

TEST_F(Families, CalibrationAndGptOsssNormAreNoPartOfALayer) {
  model_ = qwen3_;
  model_.tensors["model.layers.1.mlp.gate.input_scale"] = {"F32", {1}, "abcd"};
  expect_layer(written(), model_, 1);
  model_ = TinyModel::gpt_oss(true);
  model_.tensors["block.1.mlp.norm.scale"] = {"F32", {1}, "abcd"};
  expect_layer(written(), model_, 1);
}

TEST_F(Families, AnUnknownModelRunsOnlyAsTheFamilyThatIsNamed) {
  for (const auto& [model, family] :
       {std::pair{&v3_, "deepseek_v3"}, {&qwen3_, "qwen3_moe"}, {&v4_, "deepseek_v4"}}) {
    model_ = *model;
    model_.config["model_type"] = R"("novel")";
    EXPECT_TRUE(is_unsupported({"novel", "--family", family}));
    expect_layer(written(family), model_, 1);
  }
  EXPECT_TRUE(
      refused([&] { written("qwen3"); }, {R"(family is "qwen3")", "qwen3_moe"}, BILLFISH_INVALID_ARGUMENT));
}

TEST_F(Families, NamingAFamilyExcusesNoSignOfOtherArithmetic) {
  const auto stranger_with = [&](const std::string& key, const std::string& value) {
    model_ = qwen3_;
    model_.config["model_type"] = R"("novel")";
    model_.config[key] = value;
  };
  for (const auto& [key, value] : {std::pair{"router_aux_loss_coef", "8"},
                                   {"moe_router_dtype", "8"},
                                   {"shared_expert_intermediate_size", "0"}}) {
    stranger_with(key, value);
    expect_layer(written("qwen3_moe"), model_, 1);
  }
  for (const auto& [key, value] : {std::pair{"hidden_act", R"("situ")"},
                                   {"swiglu_alpha", "1.702"},
                                   {"swiglu_limit", "10"},
                                   {"n_group", "5"},
                                   {"routed_expert_hidden_size", "64"}}) {
    stranger_with(key, value);
    EXPECT_TRUE(is_unsupported({key}, "qwen3_moe"));
  }
}

}  // namespace
}  // namespace billfish::testing
