#include "checkpoint/config.hpp"

#include <fmt/core.h>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/tensor_store.hpp"
#include "checkpoint/tiny_model.hpp"
#include "support/labels.hpp"
#include "support/real_data.hpp"

namespace billfish::testing {
namespace {

namespace fs = std::filesystem;
using checkpoint::read_config;

std::string summary(const fs::path& path) {
  const checkpoint::ModelConfig config = read_config(checkpoint::find_model_files(path));
  return fmt::format(
      "{} layers={}/{} {}x{} experts={}+{} top-{} {} {} limit={} scale={} block={}x{}",
      config.family->model_type, config.layers, config.hash_layers.value_or(std::vector<int>()).size(),
      config.hidden, config.width, config.experts, config.shared_experts, config.top_k,
      format_info(config.expert_format).name, checkpoint::score_name(config.score), config.limit.value_or(-1),
      config.routed_scale.value_or(-1), config.fp8_blocks[0].block_rows, config.fp8_blocks[0].block_k);
}

class Config : public ::testing::Test {
 protected:
  static constexpr const char* kClean =
      "deepseek_v4 layers=2/1 160x96 experts=5+1 top-2 mxfp4 sqrtsoftplus limit=1 scale=1.5 block=128x128";

  std::string summary_of(std::string_view text) {
    write_file(path_, text);
    return summary(path_);
  }

  [[nodiscard]] std::string with(const std::string& key, const std::string& value) const {
    TinyModel changed{model_.config};
    changed.config[key] = value;
    return changed.config_text();
  }

  Scratch scratch_;
  fs::path path_ = scratch_ / "config.json";
  TinyModel model_ = TinyModel::deepseek();
};

TEST_F(Config, IsTheSameHoweverItWasSaved) {
  std::string windows = "\xEF\xBB\xBF";
  for (const char character : model_.config_text()) {
    if (character == '\n') windows += '\r';
    windows += character;
  }
  for (const std::string& text :
       {model_.config_text(), windows, with("swiglu_limit", "1"), with("hidden_size", "160.0"),
        with("hidden_size", "1.6e2"), with("n_shared_experts", "null"),
        with("vision", R"({"hidden_size": 64})"), with("limits", R"([NaN,-Infinity, "a \" NaN", Infinity])"),
        with("limits", R"({"__float__": "Infinity"})")}) {
    EXPECT_EQ(summary_of(text), kClean);
  }
}

TEST_F(Config, InAnotherEncodingIsToldToBeUtf8) {
  std::string little_endian;
  std::string big_endian;
  std::string utf32("\xFF\xFE\0\0", 4);
  for (const char character : model_.config_text()) {
    little_endian += {character, '\0'};
    big_endian += {'\0', character};
    utf32 += {character, '\0', '\0', '\0'};
  }
  for (const std::string& text :
       {"\xFF\xFE" + little_endian, "\xFE\xFF" + big_endian, little_endian, big_endian, utf32}) {
    EXPECT_TRUE(refused([&] { summary_of(text); }, {path_.native(), "must be UTF-8", "is UTF-16 or UTF-32"}));
  }
  const std::string latin1 = "{\"author\": \"Ren\xE9\"}";
  EXPECT_TRUE(refused([&] { summary_of(latin1); }, {path_.native(), "must be UTF-8", "byte 17"}));
}

TEST_F(Config, NamesTheSettingThatIsWrong) {
  const std::vector<std::array<std::string, 3>> cases{
      {"hidden_size", "100", "hidden_size is 100, but must be a multiple of 32"},
      {"hidden_size", "160.5", "hidden_size is 160.5"},
      {"hidden_size", R"("160")", R"(hidden_size is "160")"},
      {"hidden_size", "4294967456", "hidden_size is 4294967456"},
      {"hidden_size", "null", "hidden_size is null"},
      {"n_routed_experts", "4097", "from 1 to 4096"},
      {"num_experts_per_tok", "6", "num_experts_per_tok is 6, but must be a whole number from 1 to 5"},
      {"num_hidden_layers", "true", "num_hidden_layers is true"},
      {"swiglu_limit", "-1", "swiglu_limit is -1"},
      {"swiglu_limit", "1e39", "swiglu_limit is 1e+39"},
      {"swiglu_limit", "NaN", "swiglu_limit is nan"},
      {"routed_scaling_factor", "0", "routed_scaling_factor is 0"},
      {"norm_topk_prob", R"("false")", "must be true or false"},
      {"quantization_config", R"({"weight_block_size": [128]})", "a list of two sizes"},
      {"quantization_config", R"({"weight_block_size": [128, 0]})", "weight_block_size.1 is 0"},
      {"padding", '"' + std::string(checkpoint::kMaxConfigBytes, ' ') + '"', "the limit is 16777216"}};
  for (const auto& test : cases) {
    EXPECT_TRUE(refused([&] { summary_of(with(test[0], test[1])); }, {path_.native(), test[2]}));
  }
  EXPECT_TRUE(refused([&] { summary_of(model_.config_text().substr(0, 50)); },
                      {path_.native(), "not valid JSON", "line"}));
  EXPECT_TRUE(refused([&] { summary_of("[]"); }, {"must be an object"}));
}

TEST_F(Config, SaysWhyItIsNotJson) {
  for (const auto& test : {std::pair<std::string, std::string>{"1, // one\n\"b\": 2", "a comment"},
                           {"[1,\r\n ]", "a trailing comma"},
                           {"None", "or None"}}) {
    const std::string text = with("a", test.first);
    EXPECT_TRUE(refused([&] { summary_of(text); }, {path_.native(), test.second, "line"}));
  }
}

TEST_F(Config, ARepeatedKeyReplacesAllOfTheEarlierValue) {
  write_file(path_, with("mlp_only_layers", R"([0, 1], "mlp_only_layers": [0])"));
  EXPECT_EQ(read_config(checkpoint::find_model_files(path_)).moe_layers, std::vector{1});
}

TEST_F(Config, RefusesArithmeticThatItDoesNotKnow) {
  for (const char* key : {"scoring_func", "hidden_act", "topk_method"}) {
    EXPECT_TRUE(refused([&] { summary_of(with(key, R"("other")")); }, {key, "other"}, BILLFISH_UNSUPPORTED));
  }
  EXPECT_TRUE(refused([&] { summary_of(with("gate_temp", "2")); }, {"gate_temp is 2"}, BILLFISH_UNSUPPORTED));
  EXPECT_EQ(summary_of(with("gate_temp", "1.0")), kClean);
}

TEST_F(Config, GroupsMustFitTheExperts) {
  model_ = TinyModel::deepseek_v3(Tool::kFp8);
  for (const char* groups : {"4", "6", "7", "null"})
    EXPECT_TRUE(refused([&] { summary_of(with("n_group", groups)); }, {"n_group is"}));
  for (const char* kept : {"1", "4", "null"})
    EXPECT_TRUE(refused([&] { summary_of(with("topk_group", kept)); }, {"topk_group is", "from 2 to 3"}));
}

TEST_F(Config, EachWayOfNamingDenseLayersIsRead) {
  model_.config["num_hidden_layers"] = "4";
  const auto moe_layers = [&](const std::string& key, const std::string& value) {
    write_file(path_, with(key, value));
    return read_config(checkpoint::find_model_files(path_)).moe_layers;
  };
  using Layers = std::vector<int>;
  EXPECT_EQ(moe_layers("first_k_dense_replace", "3"), Layers{3});
  EXPECT_EQ(moe_layers("moe_layer_freq", "2"), (Layers{0, 2}));
  EXPECT_EQ(moe_layers("moe_layer_freq", "[0, 1, 1, 0]"), (Layers{1, 2}));
  EXPECT_EQ(moe_layers("decoder_sparse_step", "2"), (Layers{1, 3}));
  EXPECT_EQ(moe_layers("mlp_only_layers", "[2, 0]"), (Layers{1, 3}));
  EXPECT_EQ(moe_layers("mlp_layer_types", R"(["sparse", "dense", "dense", "sparse"])"), (Layers{0, 3}));
  EXPECT_TRUE(refused([&] { moe_layers("moe_layer_freq", "[0, 1]"); }, {"each of the 4 layers"}));
  EXPECT_TRUE(refused([&] { moe_layers("mlp_only_layers", "2"); }, {"mlp_only_layers is 2"}));
}

TEST_F(Config, V41NestsItsSettings) {
  model_.config.erase("quantization_config");
  model_.config.erase("expert_dtype");
  const std::string text =
      fmt::format(R"({{"model_type": "deepseek_v41", "hidden_size": 64, "text_config": {},
      "quantization_config": {{"quant_method": "fp8", "weight_block_size": [32, 32], "expert_dtype": "fp4"}}}})",
                  with("model_type", R"("deepseek_v41_text")"));
  EXPECT_EQ(
      summary_of(text),
      "deepseek_v41 layers=2/1 160x96 experts=5+1 top-2 mxfp4 sqrtsoftplus limit=1 scale=1.5 block=32x32");
}

TEST_F(Config, EachToolsClaimIsRead) {
  model_ = TinyModel::qwen3(Tool::kPlain);
  const std::vector<std::array<std::string, 2>> cases{
      {"null", " bf16 "},
      {R"({"quant_method": "gptq", "bits": 4, "group_size": -1, "desc_act": true})", " int4 "},
      {R"({"quant_method": "fp8", "weight_block_size": [1, 32]})", " mxfp8 "},
      {R"({"quant_method": "mxfp8", "weight_block_size": [1, 32]})", " mxfp8 "},
      {R"({"quant_method": "fbgemm_fp8"})", " fp8_row "},
      {R"({"format": "float-quantized", "config_groups": {"a": {"weights": {"type": "float", "strategy": "channel"}}}})",
       " fp8_row "},
      {R"({"quant_method": "modelopt", "quant_algo": "NVFP4"})", " nvfp4 "},
      {R"({"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a.q_proj": {"quant_algo": "NVFP4"},
           "a.mlp.experts": {"quant_algo": "FP8"}, "a.k_proj": {"quant_algo": "W4A16_AWQ"}}})",
       " fp8_block "},
      {R"({"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"})", " mxfp4 "},
      {R"({"format": "float-quantized", "config_groups": {"a": {"weights": {"block_structure": [64, 128]}}}})",
       "block=64x128"},
      {R"({"quant_method": "intel/auto-round", "bits": 4, "rotation_config": {}})", " int4 "},
      {R"({"quant_method": "gptq", "bits": 4, "rotation": null})", " int4 "},
      {R"({"format": "float-quantized", "transform_config": {"config_groups": {"R1": {"apply": [
           {"location": "weight_output"}, {"location": "weight_input"}]}}}})",
       " fp8_block "},
      {R"({"expert_dtype": "fp4", "config_groups": {"a": {"targets": ["re:.*ffn.*_proj"],
           "weights": {"type": "float", "num_bits": 4, "group_size": 16}}}})",
       " nvfp4 "},
      {R"({"config_groups": {"a": {"targets": ["re:mtp.*experts.*", "re:.*shared_experts.*"],
           "weights": {"type": "int", "num_bits": 8}},
           "b": {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 4}}}})",
       " int4 "},
      {R"({"algo_config": [{"r1": true, "r4": false}], "global_quant_config": {"weight": [
           {"dtype": "fp4", "group_size": 16}, {"dtype": "fp8_e4m3"}]}})",
       " nvfp4 "},
      {R"({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}})", " mxfp4 "}};
  for (const auto& [settings, claim] : cases)
    EXPECT_TRUE(mentions(summary_of(with("quantization_config", settings)), {claim}));
}

TEST_F(Config, OtherIntegersAndRotationsAreRefusedByName) {
  model_ = TinyModel::qwen3(Tool::kPlain);
  const std::vector<std::array<std::string, 2>> cases{
      {R"({"quant_method": "awq", "bits": 4})", "awq"},
      {R"({"quant_method": "gptq", "bits": 8})", "bits is 8"},
      {R"({"quant_method": "gptq", "bits": 4, "sym": false})", "zero points"},
      {R"({"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": true})", "reordered groups"},
      {R"({"quant_method": "gptq", "bits": 4, "group_size": 16})", "group_size is 16"},
      {R"({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"})", "marlin"},
      {R"({"quant_method": "auto-round", "bits": 4, "packing_format": "auto_round:auto_awq"})", "auto_awq"},
      {R"({"quant_method": "fp8", "weight_block_size": [1, 128]})", "[1, 128]"},
      {R"({"quant_method": "fp8", "fmt": "e5m2"})", "e5m2"},
      {R"({"quant_algo": "NVFP4_AWQ"})", "AWQ"},
      {R"({"quant_method": "fp_quant", "format": "mxfp4"})", "fp_quant"},
      {R"({"config_groups": {"a": {"weights": {"type": "int", "num_bits": 4, "group_size": 32, "actorder": "group"}}}})",
       "actorder"},
      {R"({"config_groups": {"a": {"targets": ["re:.*experts.*"], "weights": {"type": "int", "num_bits": 8}},
           "b": {"weights": {"type": "float", "num_bits": 8}}}})",
       "a.weights.num_bits is 8"},
      {R"({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "uint4"}}})", "uint4"},
      {R"({"global_quant_config": {"weight": [{"dtype": "fp8_e4m3"}, {"dtype": "int4"}]}})", "int4"},
      {R"({"quant_method": "w4afp8"})", "w4afp8"},
      {R"({"group_size": 64, "bits": 4, "mode": "affine"})", "MLX"},
      {R"({"config_groups": {"a": {"weights": {"type": "int", "num_bits": 4, "symmetric": false}},
           "b": {"targets": ["re:.*attn.*"], "weights": {"type": "float", "num_bits": 8}}}})",
       "zero points"},
      {R"({"config_groups": {"a": {"targets": ["re:.*(shared_experts|experts).*"],
           "weights": {"type": "int", "num_bits": 8}}, "b": {"weights": {"type": "float"}}}})",
       "num_bits is 8"},
      {R"({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"})", "rotation is"},
      {R"({"quant_method": "auto-round", "bits": 4, "rotation_config": {"block_size": 32}})",
       "rotation_config"},
      {R"({"quant_method": "auto-round", "bits": 4, "spinquant_config": {"r4": true}})", "spinquant_config"},
      {R"({"quant_method": "quark", "algo_config": [{"name": "rotation", "r4": true}]})", "r4 is true"},
      {R"({"format": "nvfp4-pack-quantized", "transform_config": {"config_groups": {"R4": {"apply": [
           {"location": "weight_input"}, {"location": "input"}]}}}})",
       "R4"}};
  for (const auto& test : cases) {
    EXPECT_TRUE(refused([&] { summary_of(with("quantization_config", test[0])); }, {path_.native(), test[1]},
                        BILLFISH_UNSUPPORTED));
  }
  write_file(scratch_ / "hf_quant_config.json", R"({"quantization": {"quant_algo": "W4A8_AWQ"}})");
  EXPECT_TRUE(refused([&] { summary_of(model_.config_text()); }, {"hf_quant_config.json", "W4A8_AWQ"},
                      BILLFISH_UNSUPPORTED));
}

using PublishedFiles = RealDataTest;

TEST_F(PublishedFiles, EveryConfigIsUnderstood) {
  const std::string flash = "deepseek_v4 layers=43/3 4096x2048 experts=256+1 top-6 ";
  const std::string gpt_oss = "+0 top-4 mxfp4 softmax limit=7 scale=1";
  const std::string v3 = " layers=61/0 7168x2048 experts=256+1 top-8 ";
  const std::map<std::string, std::string> expected{
      {"deepseek-ai--DeepSeek-V3", "deepseek_v3" + v3 + "fp8_block sigmoid limit=0 scale=2.5"},
      {"deepseek-ai--DeepSeek-R1", "deepseek_v3" + v3 + "fp8_block sigmoid limit=0 scale=2.5"},
      {"deepseek-ai--DeepSeek-V3.2", "deepseek_v32" + v3 + "fp8_block sigmoid limit=0 scale=2.5"},
      {"nvidia--DeepSeek-V3.1-NVFP4", "deepseek_v3" + v3 + "nvfp4 sigmoid limit=0 scale=2.5"},
      {"Qwen--Qwen3-30B-A3B-FP8",
       "qwen3_moe layers=48/0 2048x768 experts=128+0 top-8 fp8_block softmax limit=0 scale=1"},
      {"nvidia--Qwen3-235B-A22B-NVFP4",
       "qwen3_moe layers=94/0 4096x1536 experts=128+0 top-8 nvfp4 softmax limit=0 scale=1"},
      {"deepseek-ai--DeepSeek-V4-Flash", flash + "mxfp4 sqrtsoftplus limit=10 scale=1.5"},
      {"deepseek-ai--DeepSeek-V4-Flash-0731", flash + "mxfp4 sqrtsoftplus limit=10 scale=1.5"},
      {"nvidia--DeepSeek-V4-Flash-NVFP4", flash + "nvfp4 sqrtsoftplus limit=10 scale=1.5"},
      {"sgl-project--DeepSeek-V4-Flash-FP8", flash + "fp8_block sqrtsoftplus limit=-1 scale=-1"},
      {"deepseek-ai--DeepSeek-V4-Pro",
       "deepseek_v4 layers=61/3 7168x3072 experts=384+1 top-6 mxfp4 sqrtsoftplus limit=10 scale=2.5"},
      {"openai--gpt-oss-120b", "gpt_oss layers=36/0 2880x2880 experts=128" + gpt_oss},
      {"openai--gpt-oss-20b", "gpt_oss layers=24/0 2880x2880 experts=32" + gpt_oss},
      {"openai--gpt-oss-20b_original", "gpt_oss layers=24/0 2880x2880 experts=32" + gpt_oss}};
  size_t seen = 0;
  for (const fs::directory_entry& file : fs::directory_iterator(data_path("configs"))) {
    std::string name = file.path().filename();
    const bool beside = name.ends_with("_hf_quant_config.json");
    name.resize(name.rfind(beside ? "_hf_quant" : "_config"));
    ASSERT_TRUE(expected.contains(name)) << name;
    EXPECT_EQ(summary(file.path()), expected.at(name) + " block=128x128");
    if (!beside) ++seen;
  }
  EXPECT_EQ(seen, expected.size());
}

TEST_F(PublishedFiles, EveryOtherFamilysConfigIsUnderstood) {
  const std::string minimax = "minimax_m2 layers=62/0 3072x1536 experts=256+0 top-8 ";
  const std::string glm = "glm_moe_dsa layers=78/0 6144x2048 experts=256+1 top-8 ";
  const std::map<std::string, std::string> expected{
      {"zai-org--GLM-5.2-FP8", glm + "fp8_block sigmoid limit=0 scale=2.5"},
      {"nvidia--GLM-5.1-NVFP4", glm + "nvfp4 sigmoid limit=0 scale=2.5"},
      {"XiaomiMiMo--MiMo-V2-Flash",
       "mimo_v2_flash layers=48/0 4096x2048 experts=256+0 top-8 fp8_block sigmoid limit=0 scale=1"},
      {"moonshotai--Kimi-K2-Instruct",
       "deepseek_v3 layers=61/0 7168x2048 experts=384+1 top-8 fp8_block sigmoid limit=0 scale=2.827"},
      {"nvidia--Kimi-K2.6-NVFP4",
       "deepseek_v3 layers=61/0 7168x2048 experts=384+1 top-8 nvfp4 sigmoid limit=0 scale=2.827"},
      {"Qwen--Qwen3-VL-30B-A3B-Instruct",
       "qwen3_vl_moe layers=48/0 2048x768 experts=128+0 top-8 bf16 softmax limit=0 scale=1"},
      {"MiniMaxAI--MiniMax-M2.5", minimax + "fp8_block sigmoid limit=0 scale=1"},
      {"nvidia--MiniMax-M2.5-NVFP4", minimax + "nvfp4 sigmoid limit=0 scale=1"},
      {"MiniMaxAI--MiniMax-M3",
       "minimax_m3 layers=60/0 6144x3072 experts=128+1 top-4 bf16 sigmoid limit=7 scale=2"},
      {"meta-llama--Llama-4-Scout-17B-16E-Instruct",
       "llama4 layers=48/0 5120x8192 experts=16+1 top-1 bf16 sigmoid limit=0 scale=1"},
      {"mistralai--Mixtral-8x7B-v0.1",
       "mixtral layers=32/0 4096x14336 experts=8+0 top-2 bf16 softmax limit=0 scale=1"},
      {"moonshotai--Kimi-K2.5",
       "deepseek_v3 layers=61/0 7168x2048 experts=384+1 top-8 int4 sigmoid limit=0 scale=2.827"},
      {"moonshotai--Kimi-K3",
       "kimi_k3 layers=93/0 7168x3072 experts=896+2 top-16 mxfp4 sigmoid limit=4 scale=1"},
      {"nvidia--Gemma-4-26B-A4B-NVFP4",
       "gemma4 layers=30/0 2816x704 experts=128+0 top-8 nvfp4 softmax limit=0 scale=1"},
      {"nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4",
       "nemotron_h layers=52/0 2688x1856 experts=128+1 top-6 nvfp4 sigmoid limit=0 scale=2.5"},
      {"nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
       "nemotron_h layers=88/0 4096x2688 experts=512+1 top-22 fp8_block sigmoid limit=0 scale=5"},
      {"nvidia--NVIDIA-Nemotron-3-Ultra-550B-A55B-NVFP4",
       "nemotron_h layers=108/0 8192x5120 experts=512+1 top-22 nvfp4 sigmoid limit=0 scale=5"},
      {"nvidia--Qwen3.5-122B-A10B-NVFP4",
       "qwen3_5_moe layers=48/0 3072x1024 experts=256+1 top-8 nvfp4 softmax limit=0 scale=1"},
      {"nvidia--Qwen3.6-35B-A3B-NVFP4",
       "qwen3_5_moe layers=40/0 2048x512 experts=256+1 top-8 nvfp4 softmax limit=0 scale=1"},
      {"stepfun-ai--Step-3.7-Flash-FP8",
       "step3p7 layers=45/0 4096x1280 experts=288+1 top-8 fp8_block sigmoid limit=0 scale=3"}};
  for (const auto& [name, text] : expected) {
    EXPECT_EQ(summary(data_path("more-configs/" + name + "_config.json")), text + " block=128x128");
  }
}

TEST_F(PublishedFiles, V3RoutesInGroupsAfterThreeDenseLayers) {
  const checkpoint::Checkpoint files(data_path("configs/deepseek-ai--DeepSeek-R1_config.json"));
  EXPECT_EQ(files.config().groups, 8);
  EXPECT_EQ(files.config().groups_kept, 4);
  EXPECT_EQ(files.config().moe_layers.front(), 3);
  EXPECT_EQ(files.config().moe_layers.size(), 58U);
}

LABELLED_TEST_F(PublishedFiles, GptOssIndexListsEveryTensorOfTheLayout, label::large()) {
  const Scratch scratch;
  fs::copy_file(data_path("configs/openai--gpt-oss-20b_config.json"), scratch / "config.json");
  fs::copy_file(data_path("index/gpt-oss-20b_model.safetensors.index.json"),
                scratch / "model.safetensors.index.json");
  const checkpoint::Checkpoint files(scratch.path());
  EXPECT_EQ(files.tensors().shards(), 3U);
  EXPECT_TRUE(refused([&] { (void)files.stored_moe(0); }, {"model-00000-of-00002.safetensors", "missing"}));

  const std::string original_names = read_file(data_path("index/gpt-oss-20b_original_dtypes.json"));
  for (const auto& [name, tensor] : TinyModel::gpt_oss(false).tensors)
    EXPECT_TRUE(files.tensors().lists(name)) << name;
  for (const auto& [name, tensor] : TinyModel::gpt_oss(true).tensors)
    EXPECT_TRUE(mentions(original_names, {'"' + name + '"'}));
}

}  // namespace
}  // namespace billfish::testing
