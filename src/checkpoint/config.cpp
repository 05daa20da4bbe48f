#include "checkpoint/config.hpp"

#include <limits>
#include <map>

#include "checkpoint/json.hpp"
#include "layer/error.hpp"
#include "layer/limits.hpp"

namespace billfish::checkpoint {
namespace {

constexpr std::array<std::string_view, 3> kScoreNames{"softmax", "sigmoid", "sqrtsoftplus"};
constexpr int kUsualFp8Block = 128;
constexpr size_t kMaxSettings = 100'000;

// A config's values by their dotted paths. A null counts as left out.
class Settings {
 public:
  explicit Settings(const std::filesystem::path& path) : file_(path) {
    visit_json_file(path, kMaxConfigBytes, [&](JsonPath keys, const JsonValue& value) { keep(keys, value); });
  }

  [[nodiscard]] const std::string& file() const { return file_; }

  [[nodiscard]] const JsonValue* find(std::string_view key) const {
    const auto found = values_.find(key);
    return found == values_.end() || found->second.kind == JsonValue::kNull ? nullptr : &found->second;
  }

  [[noreturn]] void refuse(std::string_view key, std::string_view expected,
                           billfish_status status = BILLFISH_BAD_DATA) const {
    const JsonValue* value = find(key);
    fail(status, "{}: {} is {}, but must be {}", file_, key, value != nullptr ? value->describe() : "missing",
         expected);
  }

  [[nodiscard]] int integer(std::string_view key, int64_t least, int64_t most, int multiple = 1) const {
    const JsonValue* value = find(key);
    const int64_t number = value != nullptr ? value->integer.value_or(least - 1) : least - 1;
    if (number < least || number > most || number % multiple != 0) {
      const std::string kind = multiple == 1 ? "a whole number" : fmt::format("a multiple of {}", multiple);
      refuse(key, fmt::format("{} from {} to {}", kind, least, most));
    }
    return static_cast<int>(number);
  }

  [[nodiscard]] int depth(std::string_view key) const {
    return integer(key, kDepthMultiple, kMaxDimension, kDepthMultiple);
  }

  [[nodiscard]] std::optional<int> optional_integer(std::string_view key, int64_t least, int64_t most) const {
    if (find(key) == nullptr) return std::nullopt;
    return integer(key, least, most);
  }

  [[nodiscard]] std::optional<float> magnitude(std::string_view key, bool may_be_zero) const {
    const JsonValue* value = find(key);
    if (value == nullptr) return std::nullopt;
    const bool positive = value->number >= std::numeric_limits<float>::min() &&
                          value->number <= std::numeric_limits<float>::max();
    if (value->kind != JsonValue::kNumber || !(positive || (may_be_zero && value->number == 0))) {
      refuse(key, may_be_zero ? "0 or a positive 32-bit float" : "a positive 32-bit float");
    }
    return static_cast<float>(value->number);
  }

  [[nodiscard]] bool flag(std::string_view key, bool fallback) const {
    const JsonValue* value = find(key);
    if (value == nullptr) return fallback;
    if (value->kind != JsonValue::kBool) refuse(key, "true or false");
    return value->number != 0;
  }

  [[nodiscard]] std::string_view text(std::string_view key, std::string_view fallback = {}) const {
    const JsonValue* value = find(key);
    if (value == nullptr) return fallback;
    if (value->kind != JsonValue::kString) refuse(key, "text");
    return value->text;
  }

  // The first spelling that is present, or else the usual one.
  [[nodiscard]] std::string_view spelling(const ConfigKeys& keys) const {
    return find(keys[0]) == nullptr && !keys[1].empty() && find(keys[1]) != nullptr ? keys[1] : keys[0];
  }

 private:
  // Only a few objects hold settings, and some of the others are large.
  void keep(JsonPath keys, const JsonValue& value) {
    const bool wanted = keys.size() == 1 || (keys.size() == 2 && keys[0] == "architectures") ||
                        (keys[0] == "quantization_config" &&
                         (keys.size() == 2 || (keys.size() == 3 && keys[1] == "weight_block_size")));
    if (!wanted) return;
    std::string path = keys[0];
    for (const std::string& key : keys.subspan(1)) path.append(".").append(key);
    values_[path] = value;
    if (values_.size() > kMaxSettings) {
      fail(BILLFISH_BAD_DATA, "{}: the config has more settings than the limit of {}", file_, kMaxSettings);
    }
  }

  std::string file_;
  std::map<std::string, JsonValue, std::less<>> values_;
};

const Family& family_of(const Settings& settings) {
  const std::string_view model_type = settings.text("model_type");
  const std::string_view architecture = settings.text("architectures.0");
  std::string known;
  for (const Family& family : kFamilies) {
    if (model_type == family.model_type || architecture == family.architecture) return family;
    if (model_type.empty() && architecture.empty() && !family.signature[0].empty() &&
        settings.find(family.signature[0]) != nullptr && settings.find(family.signature[1]) != nullptr) {
      return family;
    }
    known.append(known.empty() ? "" : " or ").append(family.model_type);
  }
  settings.refuse("model_type", known, BILLFISH_UNSUPPORTED);
}

billfish_score score_of(const Settings& settings, const Family& family) {
  const std::string_view name = settings.text("scoring_func", score_name(family.score));
  for (const billfish_score score : {BILLFISH_SOFTMAX, BILLFISH_SIGMOID, BILLFISH_SQRT_SOFTPLUS}) {
    if (name == score_name(score)) return score;
  }
  settings.refuse("scoring_func", "softmax, sigmoid or sqrtsoftplus", BILLFISH_UNSUPPORTED);
}

billfish_encoding fp8_encoding_of(const Settings& settings) {
  const std::string key = "quantization_config.weight_block_size";
  if (settings.find(key) == nullptr) return {BILLFISH_FP8_BLOCK, kUsualFp8Block, kUsualFp8Block};
  if (settings.find(key + ".1") == nullptr || settings.find(key + ".2") != nullptr) {
    settings.refuse(key, "a list of two sizes");
  }
  return {BILLFISH_FP8_BLOCK, settings.depth(key + ".0"), settings.depth(key + ".1")};
}

std::string_view expert_format_of(const Settings& settings, const Family& family) {
  if (settings.text("quantization_config.moe_quant_algo") == "NVFP4" ||
      settings.text("quantization_config.quant_algo") == "NVFP4") {
    return "nvfp4";
  }
  const std::string_view dtype =
      settings.text("expert_dtype", settings.text("quantization_config.expert_dtype"));
  return dtype == "fp4" ? "mxfp4" : family.expert_format;
}

}  // namespace

std::optional<std::string> ModelConfig::gap() const {
  if (limit && routed_scale) return std::nullopt;
  std::string missing = limit ? "" : "swiglu_limit";
  if (!routed_scale) missing.append(missing.empty() ? "" : " and ").append("routed_scaling_factor");
  return fmt::format("{}: a MoE layer cannot run without {}, which the original model's config has", file,
                     missing);
}

ModelConfig read_config(const std::filesystem::path& path) {
  const Settings settings(path);
  const Family& family = family_of(settings);
  for (const FixedSetting& fixed : family.fixed) {
    if (!fixed.key.empty() && settings.text(fixed.key, fixed.value) != fixed.value) {
      settings.refuse(fixed.key, fixed.value, BILLFISH_UNSUPPORTED);
    }
  }

  ModelConfig config{.file = settings.file(), .family = &family};
  config.layers = settings.integer("num_hidden_layers", 1, kMaxLayers);
  config.hash_layers = settings.optional_integer("num_hash_layers", 0, kMaxLayers);
  config.hidden = settings.depth("hidden_size");
  config.width = settings.depth(settings.spelling(family.width));
  config.experts = settings.integer(settings.spelling(family.experts), 1, kMaxExperts);
  config.top_k = settings.integer(settings.spelling(family.top_k), 1, std::min(config.experts, kMaxTopK));
  const int64_t most_shared = family.shared_experts == 0 ? 0 : kMaxDimension / config.width;
  config.shared_experts =
      settings.optional_integer("n_shared_experts", 0, most_shared).value_or(family.shared_experts);
  config.vocabulary = settings.optional_integer("vocab_size", 1, INT32_MAX);
  config.score = score_of(settings, family);
  config.normalize = settings.flag("norm_topk_prob", true);
  config.limit = settings.magnitude("swiglu_limit", /*may_be_zero=*/true);
  if (!config.limit) config.limit = family.limit;
  config.routed_scale = settings.magnitude("routed_scaling_factor", /*may_be_zero=*/false);
  if (!config.routed_scale) config.routed_scale = family.routed_scale;
  config.fp8 = fp8_encoding_of(settings);
  config.expert_format = expert_format_of(settings, family);
  config.random_weights = settings.flag(kRandomWeightsKey, false);
  return config;
}

std::string_view score_name(billfish_score score) { return kScoreNames.at(score); }

}  // namespace billfish::checkpoint
