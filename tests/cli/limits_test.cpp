// What is past a limit is refused before it takes memory.
#include "cli/program_fixture.hpp"

namespace billfish::testing {
namespace {

namespace fs = std::filesystem;

class Limits : public Program {
 protected:
  static constexpr uintmax_t kHugeFile = uintmax_t{8} << 30;  // sparse

  void SetUp() override {
    if (BILLFISH_SANITIZED) GTEST_SKIP() << "a sanitizer needs terabytes of address space";
    Program::SetUp();
  }

  // The cap is on address space, so it counts the program, its libraries and any mapped file.
  [[nodiscard]] Outcome capped(const std::vector<std::string>& arguments) const {
    return billfish(arguments, R"(ulimit -v 262144; exec "$@")");
  }

  [[nodiscard]] ::testing::AssertionResult is_refused(std::initializer_list<std::string_view> parts) const {
    return ends_with_code(capped({"inspect", "model"}), 1, parts);
  }

  void write_header(const std::string& header) const {
    write_file(shard_, bytes_of(std::vector<uint64_t>{header.size()}) + header);
  }

  static std::string object_of(int members, std::string (*member)(int)) {
    std::string text = "{";
    for (int number = 0; number < members; ++number) text.append(member(number)).append(",");
    text.back() = '}';
    return text;
  }

  fs::path config_ = folder_ / "config.json";
  fs::path index_ = folder_ / "model.safetensors.index.json";
  fs::path shard_ = folder_ / "values-1.safetensors";
};

TEST_F(Limits, OnAFilesSize) {
  EXPECT_TRUE(ends_with_code(capped({"inspect", "model"}), 0));
  write_file(shard_, bytes_of(std::vector<uint64_t>{100'000'001}) + "{");
  fs::resize_file(shard_, kHugeFile);
  EXPECT_TRUE(is_refused({"values-1.safetensors", "limit of 100000000"}));
  fs::resize_file(index_, kHugeFile);
  EXPECT_TRUE(is_refused({"index.json", "the limit is 268435456"}));
  fs::resize_file(config_, kHugeFile);
  EXPECT_TRUE(is_refused({"config.json", "the limit is 16777216"}));
}

TEST_F(Limits, OnJsonsDepthAndNames) {
  const std::vector<std::pair<std::string, const char*>> cases{
      {R"({"__metadata__":)" + std::string(4'000'000, '['), "deeper than the limit of 64"},
      {"{\"" + std::string(4'000'000, 'k') +
           "\":" + object_of(9999, [](int n) { return fmt::format(R"("{}":0)", n); }) + "}",
       "has 4000000 bytes, and the limit is 1024"}};
  for (const auto& [text, cause] : cases) {
    model_.write_sharded(folder_);
    write_header(text);
    EXPECT_TRUE(is_refused({"values-1.safetensors", cause}));
    write_file(index_, text);
    EXPECT_TRUE(is_refused({"index.json", cause}));
    write_file(config_, text);
    EXPECT_TRUE(is_refused({"config.json", cause}));
  }
}

TEST_F(Limits, OnTensorsFilesAndSettings) {
  const std::string tensors =
      object_of(2'000'002, [](int n) { return '"' + std::to_string(n) + R"(":"a")"; });
  write_header(tensors);
  EXPECT_TRUE(is_refused({"values-1.safetensors", "more tensors than the limit of 2000000"}));
  write_file(index_, R"({"weight_map":)" + tensors + "}");
  EXPECT_TRUE(is_refused({"index.json", "more tensors than the limit of 2000000"}));
  const auto own_file = [](int n) { return fmt::format(R"("{0}":"{0}")", n); };
  write_file(index_, R"({"weight_map":)" + object_of(32'769, own_file) + "}");
  EXPECT_TRUE(is_refused({"index.json", "more files than the limit of 32768"}));
  write_file(config_, object_of(100'001, own_file));
  EXPECT_TRUE(is_refused({"config.json", "more settings than the limit of 100000"}));
}

TEST_F(Limits, OnAModelsShape) {
  model_.config["n_routed_experts"] = "4096";
  for (const auto& [key, value, limit] : {std::array{"n_routed_experts", "4097", "to 4096"},
                                          {"num_experts_per_tok", "65", "to 64"},
                                          {"num_hidden_layers", "2000000000", "to 4096"},
                                          {"hidden_size", "1048608", "to 1048576"}}) {
    TinyModel changed{model_.config};
    changed.config[key] = value;
    write_file(config_, changed.config_text());
    EXPECT_TRUE(is_refused({"config.json", key, value, limit}));
  }
}

TEST_F(Limits, OnTokens) {
  EXPECT_TRUE(ends_with_code(capped({"bench", "model", "--tokens=16777217"}), 2, {"to 16777216"}));
  constexpr int64_t kBytes = 16'777'217 * TinyModel::kHidden * 2;
  shard_ = scratch_ / "in";
  write_header(fmt::format(
      R"({{"hidden_states":{{"dtype":"BF16","shape":[16777217,160],"data_offsets":[0,{}]}}}})", kBytes));
  fs::resize_file(shard_, fs::file_size(shard_) + kBytes);
  // The input has to be mapped, so this cap is on memory that can be written.
  const Outcome outcome =
      billfish({"run", "model", "--layer=1", "--input=in", "--output=out"}, R"(ulimit -d 131072; exec "$@")");
  EXPECT_TRUE(ends_with_code(outcome, 1, {"has 16777217 tokens, and the limit is 16777216"}));
}

}  // namespace
}  // namespace billfish::testing
