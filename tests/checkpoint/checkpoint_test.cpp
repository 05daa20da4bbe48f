#include "checkpoint/checkpoint.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <thread>

#include "checkpoint/tensor_store.hpp"
#include "checkpoint/tiny_model.hpp"
#include "support/labels.hpp"

namespace billfish::testing {
namespace {

namespace fs = std::filesystem;
using checkpoint::Checkpoint;

TEST(Layouts, EachGivesTheLayerThatWasWritten) {
  for (const TinyModel& model : {TinyModel::deepseek(), TinyModel::deepseek(BILLFISH_FP8_BLOCK),
                                 TinyModel::gpt_oss(false), TinyModel::gpt_oss(true)}) {
    const Scratch scratch;
    model.write_sharded(scratch / "sharded");
    model.write_single(scratch / "single");
    for (const int layer : {0, 1}) {
      expect_layer(Checkpoint(scratch / "sharded"), model, layer);
      expect_layer(Checkpoint(scratch / "single"), model, layer);
    }
  }
}

class Files : public ::testing::Test {
 protected:
  void SetUp() override { model_.write_sharded(folder_); }

  ::testing::AssertionResult layer_refused(int layer, std::initializer_list<std::string_view> parts,
                                           billfish_status status = BILLFISH_BAD_DATA) {
    return refused([&] { (void)Checkpoint(folder_).moe_layer(layer); }, parts, status);
  }

  Scratch scratch_;
  fs::path folder_ = scratch_ / "model";
  fs::path index_ = folder_ / "model.safetensors.index.json";
  TinyModel model_ = TinyModel::deepseek();
};

TEST_F(Files, AnyOfAModelsFilesMayBeThePath) {
  for (const fs::path& path :
       {folder_ / "", folder_ / "config.json", index_, folder_ / "scales-0.safetensors"}) {
    expect_layer(Checkpoint(path), model_, 1);
  }
  fs::rename(folder_ / "config.json", folder_ / "CONFIG.JSON");
  expect_layer(Checkpoint(folder_ / "CONFIG.JSON"), model_, 1);
}

TEST_F(Files, AFileOutsideTheIndexIsReadOnItsOwn) {
  const TinyModel other = TinyModel::deepseek(BILLFISH_FP8_BLOCK);
  write_tensors(folder_ / "other.safetensors", other.tensors);
  expect_layer(Checkpoint(folder_ / "other.safetensors"), other, 1);
  expect_layer(Checkpoint(folder_), model_, 1);
  fs::remove(index_);
  EXPECT_TRUE(layer_refused(1, {"other.safetensors", "values-1.safetensors", "no index"}));
}

TEST_F(Files, AModelSavedAgainWholeComesBeforeItsOldIndex) {
  const TinyModel newer = TinyModel::deepseek(BILLFISH_FP8_BLOCK);
  write_tensors(folder_ / "model.safetensors", newer.tensors);
  expect_layer(Checkpoint(folder_), newer, 1);
  expect_layer(Checkpoint(folder_ / "config.json"), newer, 1);
  expect_layer(Checkpoint(index_), model_, 1);
  expect_layer(Checkpoint(folder_ / "values-1.safetensors"), model_, 1);
  fs::remove(folder_ / "values-1.safetensors");
  expect_layer(Checkpoint(folder_), newer, 1);
}

TEST_F(Files, TheConfigMayNameTheWeights) {
  TinyModel other = TinyModel::deepseek(BILLFISH_FP8_BLOCK);
  write_tensors(folder_ / "tuned.safetensors", other.tensors);
  other.config["transformers_weights"] = R"("tuned.safetensors")";
  write_file(folder_ / "config.json", other.config_text());
  expect_layer(Checkpoint(folder_), other, 1);
  expect_layer(Checkpoint(index_), model_, 1);
  other.config["transformers_weights"] = R"("../tuned.safetensors")";
  write_file(folder_ / "config.json", other.config_text());
  EXPECT_TRUE(layer_refused(1, {"transformers_weights", "not a file inside"}));
}

TEST_F(Files, AnIndexMayHaveModelSafetensorsAmongItsShards) {
  for (auto& [name, tensor] : model_.tensors) {
    if (tensor.file == "values-1.safetensors") tensor.file = "model.safetensors";
  }
  model_.write_sharded(scratch_ / "mixed");
  ASSERT_TRUE(fs::exists(scratch_ / "mixed/model.safetensors"));
  expect_layer(Checkpoint(scratch_ / "mixed"), model_, 1);
}

TEST_F(Files, AHubCacheOfLinksIsRead) {
  const fs::path snapshot = scratch_ / "hub/snapshots/0abc";
  fs::create_directories(snapshot);
  fs::create_directories(scratch_ / "hub/blobs");
  int number = 0;
  for (const fs::directory_entry& file : fs::directory_iterator(folder_)) {
    const std::string blob = "blobs/" + std::to_string(++number);
    fs::copy_file(file, scratch_ / "hub" / blob);
    fs::create_symlink("../../" + blob, snapshot / file.path().filename());
  }
  expect_layer(Checkpoint(snapshot), model_, 0);
  expect_layer(Checkpoint(snapshot / "config.json"), model_, 1);
  EXPECT_TRUE(refused([&] { Checkpoint(scratch_ / "hub"); }, {"hub/snapshots"}));
}

TEST_F(Files, ALayerNeedsOnlyItsOwnShards) {
  fs::remove(folder_ / "values-0.safetensors");
  expect_layer(Checkpoint(folder_), model_, 1);
  EXPECT_TRUE(layer_refused(0, {"values-0.safetensors", "missing"}));

  fs::resize_file(folder_ / "scales-0.safetensors", 100);
  write_file(folder_ / "._values-1.safetensors", "a resource fork");
  fs::remove(index_);
  expect_layer(Checkpoint(folder_), model_, 1);
  EXPECT_TRUE(layer_refused(0, {"scales-0.safetensors", "truncated"}));
}

TEST_F(Files, ThreadsShareACheckpoint) {
  const Checkpoint files(folder_);
  std::array<std::jthread, 4> threads;
  for (int number = 0; number < std::ssize(threads); ++number) {
    threads[number] = std::jthread([&, number] { expect_layer(files, model_, number % 2); });
  }
}

TEST_F(Files, ALayerTouchesNoOtherLayersBytes) {
  model_.write_single(scratch_ / "single");
  const Checkpoint files(scratch_ / "single");
  // The tensors lie in the order of their names, so all that comes before layer 1 is layer 0 and the header.
  const auto* begin = files.tensors().at(model_.tensors.begin()->first).data;
  const auto* end = files.tensors().at(model_.tensors.lower_bound("layers.1.")->first).data;
  const size_t page = getpagesize();
  begin += -reinterpret_cast<uintptr_t>(begin) % page;
  const size_t bytes = (end - begin) / page * page;
  ASSERT_GT(bytes, 0U);
  ASSERT_EQ(mprotect(const_cast<uint8_t*>(begin), bytes, PROT_NONE), 0);
  expect_layer(files, model_, 1);
}

TEST_F(Files, AnIndexCannotNameAFileOutsideItsFolder) {
  fs::copy_file(folder_ / "values-1.safetensors", scratch_ / "outside");
  for (const std::string& file : {std::string("../outside"), std::string("a/../../outside"),
                                  (scratch_ / "outside").native(), std::string("a\\u0000b"), std::string()}) {
    write_file(index_, R"({"weight_map": {"layers.1.ffn.gate.weight": ")" + file + "\"}}");
    EXPECT_TRUE(layer_refused(1, {index_.native(), "layers.1.ffn.gate.weight", "not a file inside"})) << file;
  }
}

TEST_F(Files, AWrongIndexIsNamed) {
  write_file(index_, R"({"weight_map": ["a"]})");
  EXPECT_TRUE(layer_refused(1, {index_.native(), "no weight_map"}));
  write_file(index_, R"({"weight_map": {"layers.1.ffn.gate.weight": "values-0.safetensors"}})");
  EXPECT_TRUE(layer_refused(1, {"values-0.safetensors", "layers.1.ffn.gate.weight is missing"}));
  fs::resize_file(index_, checkpoint::kMaxIndexBytes + 1);
  EXPECT_TRUE(layer_refused(1, {index_.native(), "the limit is 268435456"}));
}

TEST_F(Files, AnIndexsLastWordOnATensorCounts) {
  std::string text = read_file(index_);
  write_file(index_, text.insert(text.rfind('{') + 1,
                                 R"("z": "values-1.safetensors", "layers.1.ffn.gate.bias": "old",)"));
  expect_layer(Checkpoint(folder_), model_, 1);
}

LABELLED_TEST_F(Files, AnIndexOfHalfAMillionTensorsIsRead, label::large()) {
  std::string entries;
  for (int number = 0; number < 500'000; ++number)
    entries += fmt::format(R"("mtp.{}.weight": "m{}",)", number, number % 99);
  std::string text = read_file(index_);
  write_file(index_, text.insert(text.rfind('{') + 1, entries));
  const Checkpoint files(folder_);
  EXPECT_TRUE(files.tensors().lists("mtp.499999.weight"));
  expect_layer(files, model_, 1);
}

LABELLED_TEST_F(Files, EveryTensorOfALayerIsChecked, label::large()) {
  for (TinyModel model : {TinyModel::deepseek(), TinyModel::gpt_oss(false)}) {
    for (auto& entry : model.tensors) {
      const std::string& name = entry.first;
      StoredTensor& tensor = entry.second;
      if (name.starts_with(TinyModel::kLinear)) continue;
      const int layer = name[name.find_first_of("01")] - '0';
      const auto is_named = [&] {
        model.write_single(scratch_ / "changed");
        return refused([&] { (void)Checkpoint(scratch_ / "changed").stored_moe(layer); },
                       {"model.safetensors", name},
                       tensor.dtype == "F8_E5M2" && (name.ends_with(".weight") || name.ends_with("blocks"))
                           ? BILLFISH_UNSUPPORTED
                           : BILLFISH_BAD_DATA);
      };
      const StoredTensor clean = tensor;
      tensor.shape.push_back(1);
      EXPECT_TRUE(is_named());
      tensor = clean;
      const std::map<int, std::string> other_dtype{{8, "F8_E5M2"}, {16, "I16"}, {32, "I32"}, {64, "F64"}};
      tensor.dtype = other_dtype.at(checkpoint::dtype_bits(clean.dtype).value_or(0));
      EXPECT_TRUE(is_named());
      tensor = clean;
    }
  }
}

TEST_F(Files, AConfigThatDisagreesWithTheTensorsIsRefused) {
  const std::vector<std::array<std::string, 3>> cases{
      {"n_routed_experts", "4", "gate.weight has shape [5, 160], but must have shape [4, 160]"},
      {"moe_intermediate_size", "64", "experts.0.w1.weight has shape [96, 80]"},
      {"num_experts_per_tok", "3", "tid2eid has shape [11, 2]"},
      {"num_hash_layers", "0", "layers.0.ffn.gate.bias is missing"},
      {"n_shared_experts", "0", "n_shared_experts is 0"},
      {"quantization_config", R"({"weight_block_size": [32, 32]})",
       "shared_experts.w1.scale has shape [1, 2]"},
      {"swiglu_limit", "null", "cannot run without swiglu_limit"}};
  for (const auto& [key, value, cause] : cases) {
    TinyModel changed{model_.config};
    changed.config[key] = value;
    write_file(folder_ / "config.json", changed.config_text());
    EXPECT_TRUE(layer_refused(0, {cause}));
  }
}

TEST_F(Files, ExpertsOfOneLayerShareAFormat) {
  const std::string name = "layers.1.ffn.experts.3.w2";
  TinyModel other = TinyModel::deepseek(BILLFISH_FP8_BLOCK);
  for (const char* ending : {".weight", ".scale"})
    model_.tensors[name + ending] = other.tensors[name + ending];
  model_.write_sharded(folder_);
  EXPECT_TRUE(layer_refused(1, {name, "FP8 in 128 x 128 blocks", "MXFP4"}, BILLFISH_UNSUPPORTED));
}

TEST_F(Files, DamagedRoutersAndBiasesAreRefused) {
  const auto damaged = [&](TinyModel model, const std::string& name, int layer, std::string_view cause) {
    std::string& bytes = model.tensors.at(name).bytes;
    bytes.replace(bytes.size() - 2, 2, "\xFF\x7F");
    model.write_sharded(folder_);
    return layer_refused(layer, {name, cause});
  };
  EXPECT_TRUE(damaged(model_, "layers.1.ffn.gate.weight", 1, "element 799 is NaN"));
  EXPECT_TRUE(damaged(model_, "layers.1.ffn.gate.bias", 1, "element 4 is NaN"));
  EXPECT_TRUE(damaged(model_, "layers.0.ffn.gate.tid2eid", 0, "row 10 names expert"));
  EXPECT_TRUE(damaged(TinyModel::gpt_oss(true), "block.1.mlp.gate.bias", 1, "NaN"));
  EXPECT_TRUE(damaged(TinyModel::gpt_oss(true), "block.1.mlp.mlp2_bias", 1, "NaN"));
}

TEST_F(Files, OtherSpellingsOfMxfp4GiveTheSameLayer) {
  model_.tensors["layers.1.ffn.experts.0.w1.weight"].dtype = "U8";
  model_.tensors["layers.1.ffn.experts.0.w1.scale"].dtype = "U8";
  model_.tensors["layers.1.ffn.experts.1.w1.weight"].dtype = "F4";
  model_.tensors["layers.1.ffn.experts.1.w1.weight"].shape[1] *= 2;
  model_.write_sharded(folder_);
  expect_layer(Checkpoint(folder_), model_, 1);
}

TEST_F(Files, LayersAreFoundByNumberAndByName) {
  const Checkpoint files(folder_);
  for (const int layer : {-1, 2})
    EXPECT_TRUE(layer_refused(layer, {"layers 0 to 1"}, BILLFISH_INVALID_ARGUMENT));
  const LinearShape shape = files.linear("layers.0.ffn.experts.0.w2").shape;
  EXPECT_EQ(shape.features, TinyModel::kHidden);
  EXPECT_EQ(shape.k, TinyModel::kWidth);
  EXPECT_TRUE(
      refused([&] { (void)files.linear("layers.1.attn.wq"); }, {"layers.1.attn.wq.weight is missing"}));
  EXPECT_TRUE(refused([&] { (void)files.linear("layers.1.attn.wkv.weight"); }, {"leaves out"},
                      BILLFISH_INVALID_ARGUMENT));
  const LinearShape router = files.linear("layers.1.ffn.gate").shape;
  EXPECT_EQ(router.encoding.format, BILLFISH_PLAIN_BF16);
  EXPECT_EQ(router.bias, 0) << "gate.bias only steers the choice";
}

TEST_F(Files, ALinearLayerNeedsOnlyTheQuantisationSettings) {
  const std::vector<std::array<std::string, 2>> faults{
      {"hidden_size", "100"},      {"n_shared_experts", "-1"}, {"n_routed_experts", "[4]"},
      {"hidden_act", R"("gelu")"}, {"swiglu_limit", "NaN"},    {"mlp_only_layers", "3"}};
  for (const auto& [key, value] : faults) {
    TinyModel changed{model_.config};
    changed.config[key] = value;
    write_file(folder_ / "config.json", R"({"text_config": )" + changed.config_text() + "}");
    const Checkpoint files(folder_, "", /*any_model=*/true);
    EXPECT_EQ(files.linear(TinyModel::kLinear).shape.encoding.block_k, 128) << key;
    EXPECT_EQ(files.linear("layers.1.ffn.gate").shape.bias, 0) << key;
    EXPECT_THROW((void)files.moe_layer(1), Failure) << key;
  }
}

TEST_F(Files, ShardsMayLieInASubfolder) {
  for (auto& [name, tensor] : model_.tensors) tensor.file = "parts/" + tensor.file;
  fs::create_directories(scratch_ / "nested/parts");
  model_.write_sharded(scratch_ / "nested");
  expect_layer(Checkpoint(scratch_ / "nested"), model_, 1);
}

TEST(OtherFolders, AGgufFileIsNamed) {
  const Scratch scratch;
  write_file(scratch / "model.gguf", "GGUF\x03 and so on");
  for (const fs::path& path : {scratch.path(), scratch / "model.gguf"}) {
    EXPECT_TRUE(
        refused([&] { const Checkpoint files(path); }, {"model.gguf", "GGUF file"}, BILLFISH_UNSUPPORTED));
  }
}

}  // namespace
}  // namespace billfish::testing
