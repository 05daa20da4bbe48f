// `billfish sample`
#include <algorithm>
#include <atomic>
#include <csignal>
#include <map>

#include "checkpoint/config.hpp"
#include "checkpoint/safetensors.hpp"
#include "common.hpp"
#include "formats/random_weights.hpp"
#include "json.hpp"

namespace billfish::cli {
namespace {

namespace fs = std::filesystem;
using checkpoint::SafetensorsWriter;
using checkpoint::TensorSpec;

// DeepSeek-V4-Flash.
constexpr const checkpoint::Family& kFamily = checkpoint::kDeepSeekV4;
constexpr const checkpoint::Layout& kLayout = kFamily.layout;
constexpr int64_t kHidden = 4096;
constexpr int64_t kWidth = 2048;
constexpr int64_t kKeyValueWidth = 512;
constexpr int64_t kVocabulary = 129280;
constexpr int kTopK = 6;
constexpr int kHashLayers = 3;
constexpr Encoding kRoutedEncoding{BILLFISH_MXFP4};
constexpr Encoding kDenseEncoding{BILLFISH_FP8_BLOCK, 128, 128};

constexpr int kExpertsInAShard = 64;

int top_k_of(const SampleOptions& options) { return std::min(kTopK, options.experts); }
int hash_layers_of(const SampleOptions& options) { return std::min(kHashLayers, options.layers / 2); }

std::atomic<int> pending_signal{0};  // the handler may run on any of OpenMP's threads

// Holds back the signals that end a program, so that the command can first remove what it has half written.
// One that came meanwhile is delivered when this is destroyed.
class DeferredInterruption {
 public:
  DeferredInterruption() {
    for (size_t index = 0; index < kSignals.size(); ++index) {
      earlier_[index] = std::signal(kSignals[index], [](int number) { pending_signal = number; });
      if (earlier_[index] == SIG_IGN) std::signal(kSignals[index], SIG_IGN);  // as under nohup
    }
  }

  ~DeferredInterruption() {
    for (size_t index = 0; index < kSignals.size(); ++index) std::signal(kSignals[index], earlier_[index]);
    if (const int number = pending_signal.exchange(0)) std::raise(number);
  }

  DeferredInterruption(const DeferredInterruption&) = delete;
  DeferredInterruption& operator=(const DeferredInterruption&) = delete;

  static void throw_if_pending() {
    if (pending_signal != 0) throw std::runtime_error("interrupted");
  }

 private:
  static constexpr std::array kSignals{SIGHUP, SIGINT, SIGTERM};
  std::array<void (*)(int), kSignals.size()> earlier_{};
};

// Tensors whose bytes are made only as they are written.
struct Shard {
  std::vector<TensorSpec> tensors;
  std::vector<std::function<void(SafetensorsWriter&, uint64_t seed)>> makers;

  void add_weight(const std::string& name, const Encoding& encoding, int64_t features, int64_t k) {
    tensors.push_back(
        {name + ".weight", is_e2m1(encoding) ? "I8" : "F8_E4M3", {features, value_row_bytes(encoding, k)}});
    tensors.push_back({name + std::string(kLayout.scales),
                       "F8_E8M0",
                       {scale_rows(encoding, features), scale_columns(encoding, k)}});
    makers.emplace_back([=](SafetensorsWriter& writer, uint64_t seed) {
      const reference::OwnedMatrix matrix = reference::random_matrix({encoding, features, k}, seed);
      writer.write(matrix.values);
      writer.write(matrix.scales);
    });
  }

  void add_expert(const std::string& prefix, const Encoding& encoding) {
    add_weight(prefix + std::string(kLayout.projections.gate), encoding, kWidth, kHidden);
    add_weight(prefix + std::string(kLayout.projections.up), encoding, kWidth, kHidden);
    add_weight(prefix + std::string(kLayout.projections.down), encoding, kHidden, kWidth);
  }
};

// Every expert gets the same share of the tokens, and no token gets one twice.
std::vector<int64_t> even_hash_table(int experts, int top_k) {
  std::vector<int64_t> table(kVocabulary * top_k);
  for (int64_t slot = 0; slot < std::ssize(table); ++slot) {
    table[slot] = (slot / top_k + slot % top_k * (experts / top_k)) % experts;
  }
  return table;
}

// All of a layer but its routed experts.
Shard resident_shard(const SampleOptions& options, int layer) {
  const std::string prefix = kLayout.moe_prefix(layer);
  const int experts = options.experts;
  const int top_k = top_k_of(options);
  Shard shard;
  if (layer < hash_layers_of(options)) {
    shard.tensors.push_back({prefix + std::string(checkpoint::kHashTable), "I64", {kVocabulary, top_k}});
    shard.makers.emplace_back(
        [=](SafetensorsWriter& writer, uint64_t) { writer.write(even_hash_table(experts, top_k)); });
  } else {
    shard.tensors.push_back({prefix + std::string(kLayout.selection_bias), "F32", {experts}});
    shard.makers.emplace_back([=](SafetensorsWriter& writer, uint64_t seed) {
      const auto bias =
          reference::widen(reference::random_normal(experts, BILLFISH_BF16, seed, 0.05F), BILLFISH_BF16);
      writer.write(std::vector<float>(bias.begin(), bias.end()));
    });
  }
  shard.tensors.push_back({prefix + std::string(kLayout.router_weight), "BF16", {experts, kHidden}});
  shard.makers.emplace_back([=](SafetensorsWriter& writer, uint64_t seed) {
    writer.write(
        reference::random_normal(experts * kHidden, BILLFISH_BF16, seed, 1 / std::sqrt(float{kHidden})));
  });
  shard.add_expert(prefix + std::string(kLayout.shared), kDenseEncoding);
  shard.add_weight(fmt::format("{}{}.attn.wkv", kLayout.layers, layer), kDenseEncoding, kKeyValueWidth,
                   kHidden);
  return shard;
}

std::vector<Shard> layer_shards(const SampleOptions& options, int layer) {
  std::vector<Shard> shards{resident_shard(options, layer)};
  for (int expert = 0; expert < options.experts; ++expert) {
    if (expert % kExpertsInAShard == 0) shards.emplace_back();
    shards.back().add_expert(
        fmt::format("{}{}{}.", kLayout.moe_prefix(layer), checkpoint::kRoutedPrefix, expert),
        kRoutedEncoding);
  }
  return shards;
}

int64_t bytes_of(const std::vector<Shard>& shards) {
  int64_t bytes = 0;
  for (const Shard& shard : shards) {
    for (const TensorSpec& tensor : shard.tensors) bytes += checkpoint::tensor_bytes(tensor).value_or(0);
  }
  return bytes;
}

Json config_of(const SampleOptions& options) {
  return {{checkpoint::kRandomWeightsKey, true},
          {"model_type", kFamily.model_type},
          {"num_hidden_layers", options.layers},
          {"num_hash_layers", hash_layers_of(options)},
          {"hidden_size", kHidden},
          {"moe_intermediate_size", kWidth},
          {"n_routed_experts", options.experts},
          {"n_shared_experts", 1},
          {"num_experts_per_tok", top_k_of(options)},
          {"vocab_size", kVocabulary},
          {"scoring_func", checkpoint::score_name(kFamily.score.fallback)},
          {"norm_topk_prob", true},
          {"routed_scaling_factor", 1.5},
          {"swiglu_limit", 10},
          {"expert_dtype", "fp4"},
          {"quantization_config",
           {{"quant_method", "fp8"},
            {"weight_block_size", std::vector{kDenseEncoding.block_rows, kDenseEncoding.block_k}}}}};
}

// A folder that was new or empty. Unless it is kept, what was put into it is removed again.
class FreshFolder {
 public:
  explicit FreshFolder(const std::string& name) : path_(name) {
    std::error_code error;
    for (fs::path folder = path_; !folder.empty() && !checkpoint::is_present(folder);
         folder = folder.parent_path()) {
      made_.insert(made_.begin(), folder);
    }
    fs::create_directories(path_, error);
    const bool empty = !error && fs::is_empty(path_, error);
    if (error) checkpoint::fail_io(name, "make a folder", error.value());
    if (!empty)
      fail(BILLFISH_INVALID_ARGUMENT, "{} is not empty; a sample needs a new or empty folder", name);
  }
  ~FreshFolder() {
    std::error_code ignored;
    for (; !made_.empty(); made_.pop_back()) fs::remove(made_.back(), ignored);
  }
  FreshFolder(const FreshFolder&) = delete;
  FreshFolder& operator=(const FreshFolder&) = delete;

  void require_space(int64_t bytes) const {
    std::error_code unknown;
    const uintmax_t available = fs::space(path_, unknown).available;
    if (unknown || available >= static_cast<uintmax_t>(bytes)) return;
    fail(BILLFISH_IO_ERROR, "{}: the sample takes {}, and only {} is free", path_.native(),
         readable_bytes(bytes), readable_bytes(static_cast<int64_t>(available)));
  }

  fs::path add(std::string_view name) { return made_.emplace_back(path_ / name); }

  void add_json(std::string_view name, const Json& json) {
    const std::string text = json_text(json) + "\n";
    checkpoint::OutputFile file(add(name));
    file.write(text.data(), text.size());
    file.commit();
  }

  void keep() { made_.clear(); }

 private:
  fs::path path_;
  std::vector<fs::path> made_;
};

// Returns the file of each tensor.
std::map<std::string, std::string> write_shards(const SampleOptions& options, FreshFolder& folder) {
  const int64_t files = options.layers * std::ssize(layer_shards(options, 0));
  std::map<std::string, std::string> weight_map;
  Progress progress("Writing shards");
  int64_t written = 0;
  uint64_t seed = 0;
  for (int layer = 0; layer < options.layers; ++layer) {
    for (const Shard& shard : layer_shards(options, layer)) {
      const std::string name = fmt::format("model-{:05}-of-{:05}.safetensors", written + 1, files);
      SafetensorsWriter writer(folder.add(name), shard.tensors);
      for (const auto& make : shard.makers) {
        DeferredInterruption::throw_if_pending();
        progress.update(written, files);
        make(writer, seed++);
      }
      writer.commit();
      ++written;
      for (const TensorSpec& tensor : shard.tensors) weight_map[tensor.name] = name;
    }
  }
  return weight_map;
}

}  // namespace

int run_sample(const SampleOptions& options) {
  const DeferredInterruption until_cleaned_up;
  FreshFolder folder(options.folder);
  const int hashed = hash_layers_of(options);
  const int64_t bytes = hashed * bytes_of(layer_shards(options, 0)) +
                        (options.layers - hashed) * bytes_of(layer_shards(options, hashed));
  folder.require_space(bytes);

  const auto weight_map = write_shards(options, folder);
  folder.add_json(checkpoint::kIndexName,
                  {{"metadata", {{"total_size", bytes}}}, {"weight_map", weight_map}});
  // Last, so that a folder left by a killed process is not taken for a model.
  folder.add_json(checkpoint::kConfigName, config_of(options));
  folder.keep();
  print_message("Wrote {} layer(s) of {} experts to {}: {} of random weights.", options.layers,
                options.experts, options.folder, readable_bytes(bytes));
  return kExitSuccess;
}

}  // namespace billfish::cli
