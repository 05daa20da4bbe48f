// The command line itself, and inspect, check and sample.
#include "cli/program_fixture.hpp"

namespace billfish::testing {
namespace {

namespace fs = std::filesystem;

TEST_F(Program, HelpAndVersionSucceed) {
  const Outcome help = billfish({"--help"});
  EXPECT_TRUE(ends_with_code(help, 0));
  EXPECT_TRUE(mentions(help.out, {"inspect", "run", "check", "bench", "doctor", "sample"}));
  const Outcome version = billfish({"--version"});
  EXPECT_TRUE(ends_with_code(version, 0));
  EXPECT_EQ(version.out, std::string("billfish ") + billfish_version() + "\n");
}

TEST_F(Program, AWrongCallExitsWithTwo) {
  const std::vector<std::pair<std::vector<std::string>, std::string>> cases{
      {{}, "Usage"},
      {{"fly"}, "\"fly\", but must be one of bench, check, doctor, inspect, run, sample"},
      {{"inspect"}, "CHECKPOINT"},
      {{"inspect", "model", "--fast"}, "--fast"},
      {{"run", "model", "--input", "a", "--output", "b"}, "--layer N or --linear NAME"},
      {{"run", "model", "--input", "a", "--output", "b", "--layer", "0", "--linear", "c"}, "excludes"},
      {{"run", "model", "--layer", "0", "--input", "a"}, "--output"},
      {{"check", "model", "--layer", "2"}, "layers 0 to 1"},
      {{"check", "model", "--layer", "010"}, "no layer 10"},
      {{"check", "model", "--layer=-1"}, "--layer"},
      {{"check", "model", "--layer", "1.5"}, "--layer"},
      {{"check", "model", "--device", "tpu"}, "--device"},
      {{"check", "model", "--device", "cuda:x"}, "cuda:N"},
      {{"check", "model", "--activations", "fp4"}, "exact|fp8|int8"},
      {{"bench"}, "--model"},
      {{"bench", "model", "--model", "gpt-oss-20b"}, "excludes"},
      {{"bench", "--model", "none"}, "deepseek-v4-flash"},
      {{"bench", "model", "--tokens", "1,,2"}, "--tokens"},
      {{"bench", "model", "--tokens", "16777217"}, "16777216"},
      {{"sample", "new", "--experts", "4097"}, "4096"},
      {{"sample", "model"}, "not empty"}};
  for (const auto& [arguments, cause] : cases) {
    const Outcome outcome = billfish(arguments);
    EXPECT_TRUE(ends_with_code(outcome, 2, {cause}));
    EXPECT_EQ(outcome.out, "");
  }
}

TEST_F(Program, AFailureExitsWithOne) {
  EXPECT_TRUE(ends_with_code(billfish({"inspect", "absent"}), 1, {"absent", "No such file"}));
  EXPECT_TRUE(ends_with_code(billfish({"inspect", "."}), 1, {"config.json", "missing"}));
  EXPECT_TRUE(ends_with_code(billfish({"check", "model", "--device", "cuda:999"}), 1));
}

TEST_F(Program, InspectAccountsForEveryByte) {
  for (const TinyModel& model :
       {TinyModel::deepseek(), TinyModel::gpt_oss(false), TinyModel::gpt_oss(true)}) {
    model.write_sharded(folder_);
    size_t total = 0;
    size_t routed = 0;
    for (const auto& [name, tensor] : model.tensors) {
      total += tensor.bytes.size();
      if (mentions(name, {".experts."}) || mentions(name, {".mlp.mlp"})) routed += tensor.bytes.size();
    }
    const Outcome outcome = billfish({"inspect", "model", "--json"});
    ASSERT_TRUE(ends_with_code(outcome, 0));
    auto json = outcome.json();
    EXPECT_EQ(json["expert_format"], R"("mxfp4")");
    EXPECT_EQ(json["complete_layers.1"], "1");
    EXPECT_EQ(json["per_rank.0.total_bytes"], std::to_string(total));
    EXPECT_EQ(json["per_rank.1.routed_expert_bytes"], std::to_string(routed / 2));
    size_t grouped = 0;
    for (std::string group = "groups.0"; json.contains(group); ++group.back()) {
      EXPECT_NE(json[group + ".group"], R"("other")");
      if (json[group + ".group"] == R"("routed experts")") grouped += std::stoul(json[group + ".bytes"]);
    }
    EXPECT_EQ(grouped, routed);
  }
}

TEST_F(Program, InspectTrustsTheTensorsOverTheConfig) {
  TinyModel::deepseek(BILLFISH_FP8_BLOCK).write_sharded(folder_);
  EXPECT_TRUE(mentions(billfish({"inspect", "model"}).out, {"deepseek_v4", "5 routed (fp8_block)"}));
}

TEST_F(Program, InspectGivesAModelsSizeFromItsConfigAlone) {
  model_.config["num_hidden_layers"] = "43";
  model_.config["n_routed_experts"] = "256";
  model_.config["hidden_size"] = "4096";
  model_.config["moe_intermediate_size"] = "2048";
  write_file(scratch_ / "flash.json", model_.config_text());
  const Outcome outcome = billfish({"inspect", "flash.json", "--json"});
  ASSERT_TRUE(ends_with_code(outcome, 0));
  EXPECT_EQ(outcome.json()["per_rank.0.routed_expert_bytes"], "147169738752");  // as in V4-Flash's headers
  EXPECT_EQ(outcome.json()["per_rank.0.total_bytes"], "null");
}

TEST_F(Program, InspectSaysWhetherAModelFitsACard) {
  // DeepSeek-V4-Flash, whose headers have 156.0 GB outside the draft layers.
  for (const auto& [key, value] : std::map<std::string, int>{{"num_hidden_layers", 43},
                                                             {"n_routed_experts", 256},
                                                             {"hidden_size", 4096},
                                                             {"moe_intermediate_size", 2048},
                                                             {"vocab_size", 129280},
                                                             {"num_attention_heads", 64},
                                                             {"head_dim", 512},
                                                             {"q_lora_rank", 1024},
                                                             {"o_lora_rank", 1024},
                                                             {"o_groups", 8}}) {
    model_.config[key] = std::to_string(value);
  }
  write_file(scratch_ / "flash.json", model_.config_text());
  auto json =
      billfish({"inspect", "flash.json", "--card", "NVIDIA A800-SXM4-80GB", "--ranks", "4", "--json"}).json();
  EXPECT_NEAR(std::stod(json["fit.bytes_per_rank"]), 156.0e9 / 4, 1.56e9 / 4);
  EXPECT_EQ(json["fit.estimated"], "true");
  EXPECT_EQ(json["fit.fits"], "true");
  EXPECT_EQ(json["fit.least_ranks"], "3");
  EXPECT_TRUE(mentions(billfish({"inspect", "flash.json", "--card", "dgx spark"}).out,
                       {"does not fit", "at least 2"}));
  EXPECT_TRUE(mentions(billfish({"inspect", "flash.json", "--card", "4090", "--ranks", "8"}).out,
                       {"8 x RTX 4090: it fits"}));
  for (const auto& [name, card] : {std::pair{"NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada"},
                                   {"NVIDIA GH200 480GB", "GH200"},
                                   {"NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000"}}) {
    EXPECT_TRUE(mentions(billfish({"inspect", "model", "--card", name}).out, {card}));
  }
  json = billfish({"inspect", "model", "--card", "1GiB", "--json"}).json();
  EXPECT_EQ(json["fit.bytes_per_rank"], json["per_rank.0.total_bytes"]);
  EXPECT_TRUE(ends_with_code(billfish({"inspect", "model", "--card", "Voodoo"}), 2, {"Voodoo", "H200"}));
}

TEST_F(Program, InspectRefusesALayerThatNoDownloadWouldComplete) {
  model_.tensors.erase("layers.1.ffn.gate.bias");
  model_.write_sharded(folder_);
  EXPECT_TRUE(ends_with_code(billfish({"inspect", "model"}), 1, {"layers.1.ffn.gate.bias is missing"}));
}

TEST_F(Program, InspectRefusesWeightsWhoseConfigLacksAConstant) {
  model_.config["swiglu_limit"] = "null";
  model_.write_sharded(folder_);
  EXPECT_TRUE(ends_with_code(billfish({"inspect", "model"}), 1, {"cannot run without swiglu_limit"}));
}

TEST_F(Program, CheckTakesARanksShare) {
  EXPECT_TRUE(
      mentions(billfish({"check", "model", "--tensor-parallel", "1/2", "--expert-parallel", "1/2"}).out,
               {"3 experts of width 32", "2 layer(s) passed"}));
  for (const char* wrong : {"2/2", "1", "0/0", "0/4"})
    EXPECT_TRUE(ends_with_code(billfish({"check", "model", "--tensor-parallel", wrong}), 2)) << wrong;
}

TEST_F(Program, InspectTellsAPartialDownloadFromDamage) {
  fs::remove(folder_ / "values-0.safetensors");
  const Outcome partial = billfish({"inspect", "model", "--json"});
  EXPECT_TRUE(ends_with_code(partial, 0, {"values-0.safetensors"}));
  EXPECT_EQ(partial.json()["complete_layers.0"], "1");
  fs::resize_file(folder_ / "values-1.safetensors", 5000);
  EXPECT_TRUE(ends_with_code(billfish({"inspect", "model"}), 1, {"values-1.safetensors", "truncated"}));
}

TEST_F(Program, NamesFromFilesStayPlainText) {
  write_file(folder_ / "model.safetensors.index.json", R"({"weight_map": {"a": "\u001b[2J\n\u202e\""}})");
  const Outcome outcome = billfish({"inspect", "model", "--json"});
  EXPECT_EQ(outcome.json()["missing_files.0"], R"("model/\u001b[2J\n\u202e\"")");
  EXPECT_TRUE(mentions(outcome.err, {R"(model/\x1b[2J\n\u202e")"}));
  EXPECT_EQ((outcome.out + outcome.err).find('\x1b'), std::string::npos);
}

TEST_F(Program, CheckPassesOnEveryLayout) {
  for (const TinyModel& model :
       {TinyModel::deepseek(), TinyModel::gpt_oss(false), TinyModel::gpt_oss(true)}) {
    model.write_sharded(folder_);
    const Outcome outcome = billfish({"check", "model", "--json", "--batch-invariant"});
    ASSERT_TRUE(ends_with_code(outcome, 0));
    auto json = outcome.json();
    EXPECT_EQ(json["passed"], "true");
    EXPECT_EQ(json["random_weights"], "false");
    EXPECT_EQ(json["layers.1.tolerance"], "0.01");
    EXPECT_EQ(json["layers.1.exact_matrices"], "0");
    EXPECT_GT(std::stod(json["layers.1.error"]), 0);
  }
}

TEST_F(Program, CheckFailsWhenOneExpertOverflows) {
  std::string& scales = model_.tensors.at("layers.1.ffn.experts.4.w2.scale").bytes;
  scales.assign(scales.size(), '\xFE');
  model_.write_sharded(folder_);
  const Outcome outcome = billfish({"check", "model", "--device", "cpu"});
  EXPECT_TRUE(ends_with_code(outcome, 1));
  EXPECT_TRUE(mentions(outcome.out, {"Layer 0 passed", "Layer 1 FAILED"}));
}

TEST_F(Program, CheckDoesNotCountAnUnreadableLayerAsPassed) {
  fs::remove(folder_ / "values-0.safetensors");
  const Outcome outcome = billfish({"check", "model", "--json"});
  EXPECT_TRUE(ends_with_code(outcome, 1, {"values-0.safetensors"}));
  EXPECT_EQ(outcome.json()["passed"], "false");
  EXPECT_EQ(outcome.json()["layers.1.passed"], "true");
  EXPECT_TRUE(ends_with_code(billfish({"check", "model", "--layer", "1"}), 0));
}

TEST_F(Program, CheckCoversTheWeightsOutsideMoeLayers) {
  model_.tensors["norm.weight"] = {"F32", {2}, bytes_of(std::vector<float>{1, 2}), "rest.safetensors"};
  model_.tensors["head.weight"] = {"F8_E5M2", {1, 32}, std::string(32, 'x'), "rest.safetensors"};
  model_.write_sharded(folder_);
  Outcome outcome = billfish({"check", "model", "--json"});
  EXPECT_TRUE(ends_with_code(outcome, 0, {"Not checked: head", "F8_E5M2"}));
  auto json = outcome.json();
  EXPECT_EQ(json["linear_layers.0.passed"], "false");
  EXPECT_EQ(json["linear_layers.1.name"], R"("layers.1.attn.wkv")");
  EXPECT_GT(std::stod(json["linear_layers.1.error"]), 0);
  EXPECT_EQ(json["unquantized_weights"], "1");

  const auto with_bytes = [&](const std::string& name, char byte, const char* flag = "--device=cpu") {
    TinyModel damaged = model_;
    std::ranges::fill(damaged.tensors.at(name).bytes, byte);
    damaged.write_sharded(folder_);
    return billfish({"check", "model", flag});
  };
  const std::string scale = "layers.1.attn.wkv.scale";
  EXPECT_TRUE(ends_with_code(with_bytes("norm.weight", '\xFF'), 1, {"norm.weight", "NaN"}));
  EXPECT_TRUE(ends_with_code(with_bytes(scale, '\xFE'), 1, {"layers.1.attn.wkv FAILED"}));
  EXPECT_TRUE(ends_with_code(with_bytes(scale, '\xFF'), 1, {scale, "NaN"}));
  EXPECT_TRUE(ends_with_code(with_bytes(scale, '\xFF', "--layer=1"), 1, {scale, "NaN"}));
  EXPECT_TRUE(ends_with_code(with_bytes(scale, '\xFF', "--layer=0"), 0));
}

TEST_F(Program, TheActivationsVariableStandsInForTheFlag) {
  const auto input = reference::random_normal(TinyModel::kHidden, BILLFISH_BF16, 1);
  write_tensors(scratch_ / "in", {{"hidden_states", {"BF16", {1, TinyModel::kHidden}, bytes_of(input)}}});
  const auto with = [&](const std::string& value, std::vector<std::string> call) {
    call.emplace_back("--device=cpu");
    return billfish(call, "BILLFISH_ACTIVATIONS=" + value + R"( exec "$@")");
  };
  EXPECT_EQ(with("fp8", {"check", "model", "--json"}).json()["activations"], R"("fp8")");
  EXPECT_EQ(with("", {"check", "model", "--json"}).json()["activations"], R"("exact")");
  EXPECT_EQ(with("fp8", {"check", "model", "--json", "--activations=int8"}).json()["activations"],
            R"("int8")");
  EXPECT_EQ(with("int8", {"bench", "model", "--tokens=1", "--json"}).json()["rows.0.activations"],
            R"("int8")");
  EXPECT_TRUE(ends_with_code(with("fp4", {"check", "model"}), 2, {"BILLFISH_ACTIVATIONS", "fp4"}));

  const auto output = [&](const std::string& value, const char* flag) {
    EXPECT_TRUE(
        ends_with_code(with(value, {"run", "model", "--layer=1", "--input=in", "--output=out", flag}), 0));
    return read_file(scratch_ / "out");
  };
  EXPECT_EQ(output("fp8", "--batch-invariant"), output("", "--activations=fp8"));
  EXPECT_NE(output("fp8", "--batch-invariant"), output("", "--batch-invariant"));
}

TEST_F(Program, BenchTimesACheckpointAtTheGivenCounts) {
  const Outcome outcome =
      billfish({"bench", "model", "--tokens", "1,3", "--routing", "zipf", "--dtype", "f16", "--json"});
  ASSERT_TRUE(ends_with_code(outcome, 0));
  EXPECT_EQ(outcome.json()["routing"], R"("zipf")");
  EXPECT_EQ(outcome.json()["rows.1.tokens"], "3");
  EXPECT_TRUE(outcome.json().contains("rows.0.layer_us"));
  const auto routed = billfish({"bench", "model", "--tokens", "1", "--routed-only", "--json"}).json();
  EXPECT_TRUE(routed.contains("rows.0.us") && !routed.contains("rows.0.layer_us"));
}

TEST_F(Program, ASampleIsAWholeModelThatSaysItIsRandom) {
  ASSERT_TRUE(
      ends_with_code(billfish({"sample", "new/sample", "--experts", "1", "--layers", "2"}), 0, {"random"}));
  auto json = billfish({"inspect", "new/sample", "--json"}).json();
  EXPECT_EQ(json["random_weights"], "true");
  EXPECT_EQ(json["hash_layers"], "1");
  EXPECT_EQ(json["complete_layers.1"], "1");
  EXPECT_EQ(json["per_rank.0.routed_expert_bytes"], std::to_string(2 * 13'369'344));
  EXPECT_TRUE(mentions(billfish({"inspect", "new/sample"}).out, {"random"}));
  EXPECT_TRUE(ends_with_code(billfish({"check", "new/sample", "--layer", "0"}), 0, {"random"}));
}

TEST_F(Program, ASampleThatCannotFitIsRefusedAtOnce) {
  if (fs::space(scratch_.path()).available >> 46 != 0)
    GTEST_SKIP() << "this file system has 64 TiB or more free";
  EXPECT_TRUE(ends_with_code(billfish({"sample", "huge", "--experts", "4096", "--layers", "4096"}), 1,
                             {"TiB", "is free"}));
  EXPECT_FALSE(fs::exists(scratch_ / "huge"));
}

}  // namespace
}  // namespace billfish::testing
