#include "checkpoint/config.hpp"

#include <fmt/core.h>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/tensor_store.hpp"
#include "checkpoint/tiny_model.hpp"
#include "support/real_data.hpp"

namespace billfish::testing {
namespace {

namespace fs = std::filesystem;
using checkpoint::read_config;

std::string summary(const fs::path& path) {
  const checkpoint::ModelConfig config = read_config(path);
  return fmt::format("{} layers={}/{} {}x{} experts={}+{} top-{} {} {} limit={} scale={} block={}x{}",
                     config.family->model_type, config.layers, config.hash_layers.value_or(0), config.hidden,
                     config.width, config.experts, config.shared_experts, config.top_k, config.expert_format,
                     checkpoint::score_name(config.score), config.limit.value_or(-1),
                     config.routed_scale.value_or(-1), config.fp8.block_rows, config.fp8.block_k);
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
  std::string little_endian = "\xFF\xFE";
  std::string big_endian = "\xFE\xFF";
  for (const char character : model_.config_text()) {
    if (character == '\n') windows += '\r';
    windows += character;
    little_endian += {character, '\0'};
    big_endian += {'\0', character};
  }
  for (const std::string& text :
       {model_.config_text(), windows, little_endian, big_endian, with("swiglu_limit", "1"),
        with("hidden_size", "160.0"), with("hidden_size", "1.6e2"), with("n_shared_experts", "null"),
        with("vision", R"({"hidden_size": 64})")}) {
    EXPECT_EQ(summary_of(text), kClean);
  }
}

TEST_F(Config, NamesTheSettingThatIsWrong) {
  const std::vector<std::array<std::string, 3>> cases{
      {"hidden_size", "100", "hidden_size is 100, but must be a multiple of 32"},
      {"hidden_size", "160.5", "hidden_size is 160.5"},
      {"hidden_size", R"("160")", R"(hidden_size is "160")"},
      {"hidden_size", "4294967456", "hidden_size is 4294967456"},
      {"hidden_size", "null", "hidden_size is missing"},
      {"n_routed_experts", "4097", "from 1 to 4096"},
      {"num_experts_per_tok", "6", "num_experts_per_tok is 6, but must be a whole number from 1 to 5"},
      {"num_hidden_layers", "true", "num_hidden_layers is true"},
      {"swiglu_limit", "-1", "swiglu_limit is -1"},
      {"swiglu_limit", "1e39", "swiglu_limit is 1e+39"},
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

TEST_F(Config, RefusesArithmeticThatItDoesNotKnow) {
  for (const char* key : {"model_type", "scoring_func", "hidden_act", "topk_method"}) {
    EXPECT_TRUE(refused([&] { summary_of(with(key, R"("other")")); }, {key, "other"}, BILLFISH_UNSUPPORTED));
  }
}

using PublishedFiles = RealDataTest;

TEST_F(PublishedFiles, EveryV4AndGptOssConfigIsUnderstood) {
  const std::string flash = "deepseek_v4 layers=43/3 4096x2048 experts=256+1 top-6 ";
  const std::string gpt_oss = "+0 top-4 mxfp4 softmax limit=7 scale=1";
  const std::map<std::string, std::string> expected{
      {"deepseek-ai--DeepSeek-V4-Flash", flash + "mxfp4 sqrtsoftplus limit=10 scale=1.5"},
      {"deepseek-ai--DeepSeek-V4-Flash-0731", flash + "mxfp4 sqrtsoftplus limit=10 scale=1.5"},
      {"nvidia--DeepSeek-V4-Flash-NVFP4", flash + "nvfp4 sqrtsoftplus limit=10 scale=1.5"},
      {"sgl-project--DeepSeek-V4-Flash-FP8", flash + "fp8_block sqrtsoftplus limit=-1 scale=-1"},
      {"deepseek-ai--DeepSeek-V4-Pro",
       "deepseek_v4 layers=61/3 7168x3072 experts=384+1 top-6 mxfp4 sqrtsoftplus limit=10 scale=2.5"},
      {"openai--gpt-oss-120b", "gpt_oss layers=36/0 2880x2880 experts=128" + gpt_oss},
      {"openai--gpt-oss-20b", "gpt_oss layers=24/0 2880x2880 experts=32" + gpt_oss},
      {"openai--gpt-oss-20b_original", "gpt_oss layers=24/0 2880x2880 experts=32" + gpt_oss}};
  for (const auto& [name, line] : expected) {
    EXPECT_EQ(summary(data_path("configs/" + name + "_config.json")), line + " block=128x128");
  }
}

TEST_F(PublishedFiles, OtherFamiliesAreRefusedByName) {
  EXPECT_TRUE(refused([&] { read_config(data_path("configs/deepseek-ai--DeepSeek-V3_config.json")); },
                      {"deepseek_v3"}, BILLFISH_UNSUPPORTED));
}

TEST_F(PublishedFiles, GptOssIndexListsEveryTensorOfTheLayout) {
  const Scratch scratch;
  fs::copy_file(data_path("configs/openai--gpt-oss-20b_config.json"), scratch / "config.json");
  fs::copy_file(data_path("index/gpt-oss-20b_model.safetensors.index.json"),
                scratch / "model.safetensors.index.json");
  const checkpoint::Checkpoint files(scratch.path());
  EXPECT_EQ(files.tensors().shards(), 3U);
  EXPECT_TRUE(refused([&] { (void)files.moe_shape(0); }, {"model-00000-of-00002.safetensors", "missing"}));

  const std::string original_names = read_file(data_path("index/gpt-oss-20b_original_dtypes.json"));
  for (const auto& [name, tensor] : TinyModel::gpt_oss(false).tensors)
    EXPECT_TRUE(files.tensors().lists(name)) << name;
  for (const auto& [name, tensor] : TinyModel::gpt_oss(true).tensors)
    EXPECT_TRUE(mentions(original_names, {'"' + name + '"'}));
}

}  // namespace
}  // namespace billfish::testing
