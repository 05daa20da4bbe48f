// What a model's configs say about how it was quantised. The tensors have the last word.
#include <algorithm>
#include <utility>

#include "checkpoint/config.hpp"
#include "checkpoint/format_names.hpp"

namespace billfish::checkpoint {
namespace {

constexpr std::array kPublishedFp8Blocks{128, 32};
constexpr size_t kMaxBlockSizes = 16;

// How directly a setting speaks of the routed experts' format. A later one overrules an earlier. Experts
// are the first weights to be narrowed to four bits, and tools that do so keep the original's expert_dtype.
enum Standing {
  kMethod,
  kSomeLayers,
  kExpertDtype,
  kFourBitLayers,
  kWholeModel,
  kExpertLayers,
  kUnknownMethod
};

struct Claim {
  Standing standing;
  std::optional<billfish_format> format;  // empty for one that Billfish lacks
  std::string source;
  std::string_view meaning = "a format that Billfish lacks";
};

// Names of tools and containers, which leave the format to other settings.
constexpr auto kOpenWords = std::to_array<std::string_view>(
    {"modelopt", "compressed", "quark", "mixed", "dense", "naive", "float", "none"});
// These add a step to a format that would otherwise be ours, or change its numbers.
constexpr auto kForeignWords = std::to_array<std::string_view>({"awq", "svd", "e5m2", "fnuz", "w4afp8"});

// Of two claims of one standing, the format that is listed first wins.
auto preference(const Claim& claim) {
  return claim.format
             ? kFormatNames.end() - std::ranges::find(kFormatNames, *claim.format, &FormatNames::format)
             : 0;
}

// `name` is a module's, or a pattern. Neither shared experts nor the draft layers' count.
bool names_routed_experts(std::string_view name) {
  constexpr std::string_view kWord = "experts";
  if (contains(name, "mtp")) return false;
  for (size_t at = name.find(kWord); at != name.npos; at = name.find(kWord, at + 1)) {
    if (!name.substr(0, at).ends_with("shared_")) return true;
  }
  return false;
}

// Whether the weights are right only for activations that are rotated at run time. No tensor need show it.
// `keys` start inside the quantisation settings, here and below.
bool rotates_activations(JsonPath keys, const JsonValue& value) {
  const bool is_on = value.number != 0 || !value.text.empty();
  if (keys[0] == "transform_config") {
    // compressed-tensors multiplies a transform at these two places into the weight before it saves.
    return keys.back() == "location" && value.text != "weight_input" && value.text != "weight_output";
  }
  if (keys[0] == "algo_config") {  // Quark's
    return is_on && (keys.back() == "online_r1_rotation" || keys.back() == "r3" || keys.back() == "r4");
  }
  // GPTQModel's, and AutoRound's.
  if (keys[0] == "rotation" || (keys[0] == "meta" && keys.back() == "rotation")) return is_on;
  return keys.size() > 1 &&
         (keys[0] == "rotation_config" || keys[0] == "spinquant_config" || keys[0] == "hadamard_config");
}

std::optional<Standing> standing_of(JsonPath keys) {
  const std::string& last = keys.back();
  if (keys.size() == 1) {
    if (last == "quant_method") return kMethod;
    if (last == "expert_dtype") return kExpertDtype;
    if (last == "quant_algo" || last == "format") return kWholeModel;
    if (last == "moe_quant_algo") return kExpertLayers;
  } else if (keys[0] == "quantized_layers" && last == "quant_algo") {
    return names_routed_experts(keys[1]) ? kExpertLayers : kSomeLayers;
  } else if (keys[0] == "config_groups" && keys.size() == 3 && last == "format") {
    return kSomeLayers;
  }
  return std::nullopt;
}

bool names_block(JsonPath keys) {
  if (keys.size() == 1) return keys[0] == "weight_block_size";
  const std::string& owner = keys[keys.size() - 2];
  return (owner == "weights" && keys.back() == "block_structure") ||
         (owner == "weight" && keys.back() == "block_size");
}

// The settings that together describe one kind of weights: a group of compressed-tensors, Quark's global one,
// or the top level, where GPTQ has its own.
class Scheme {
 public:
  static constexpr auto kKeys = std::to_array<std::string_view>(
      {"type", "num_bits", "strategy", "symmetric", "actorder", "group_size", "dtype", "qscheme",
       "quant_method", "bits", "sym", "desc_act", "static_groups", "checkpoint_format", "format",
       "packing_format", "data_type", "fmt"});

  void take(JsonPath path, const JsonValue& value) {
    if (std::ranges::find(kKeys, path.back()) == kKeys.end()) return;
    prefix_ = dotted(path.first(path.size() - 1));
    values_[path.back()] = value;
  }

  [[nodiscard]] bool has(std::string_view key) const { return values_.contains(key); }
  [[nodiscard]] const JsonValue& operator[](std::string_view key) const {
    static const JsonValue kAbsent;
    return has(key) ? values_.find(key)->second : kAbsent;
  }
  [[nodiscard]] std::string text(std::string_view key) const { return lower_case((*this)[key].text); }
  [[nodiscard]] bool is_false(std::string_view key) const { return has(key) && (*this)[key].number == 0; }
  [[nodiscard]] bool is_true(std::string_view key) const { return (*this)[key].number != 0; }
  [[nodiscard]] std::string describe(std::string_view key) const {
    return fmt::format("{}.{} is {}", prefix_, key, has(key) ? (*this)[key].describe() : "missing");
  }

 private:
  std::string prefix_;
  std::map<std::string, JsonValue, std::less<>> values_;
};

// Values are taken as they pass, because a mixed-precision config may list every expert of every layer.
class Reader {
 public:
  explicit Reader(ModelConfig& config) : config_(config) {}

  void read(const std::filesystem::path& path) {
    file_ = path;
    visit_json_file(path, kMaxConfigBytes, [&](JsonPath keys, const JsonValue& value) { take(keys, value); });
    finish_block();
    finish_group();
    finish_top_level();
  }

  // Empty if the configs name none.
  [[nodiscard]] std::optional<billfish_format> expert_format() const {
    if (!best_) return std::nullopt;
    if (best_->format) return best_->format;
    fail(BILLFISH_UNSUPPORTED, "{}, which means {}; Billfish reads {}", best_->source, best_->meaning,
         kFormatList);
  }

 private:
  void take(JsonPath path, const JsonValue& value) {
    JsonPath keys = inside_text_config(path);
    if (keys.size() == 1 && keys[0] == "expert_dtype") claim_by_name(kExpertDtype, path, value);
    if (keys.size() < 2 || (keys[0] != "quantization_config" && keys[0] != "quantization")) return;
    keys = keys.subspan(1);
    if (keys.size() > 1 && names_block(keys.first(keys.size() - 1))) return add_side(path, value);
    if (value.kind == JsonValue::kNull) return;
    if (keys.size() == 1) top_level_.take(path, value);
    if (names_block(keys)) {
      finish_block();
      block_key_ = dotted(path);
    } else if (rotates_activations(keys, value)) {
      fail(BILLFISH_UNSUPPORTED, "{}: {} is {}, but Billfish does not rotate activations", file_,
           dotted(path), value.describe());
    } else if (const auto standing = standing_of(keys)) {
      claim_by_name(*standing, path, value);
    } else if (keys[0] == "config_groups") {
      if (keys.size() == 2) finish_group();
      if (keys.size() == 4 && keys[2] == "weights") group_.take(path, value);
      if (keys.size() == 4 && keys[2] == "targets") group_has_experts_ |= names_routed_experts(value.text);
    } else if (keys[0] == "global_quant_config") {
      if (keys.size() == 1) finish_group();
      if (keys.size() == 3 && keys[1] == "weight") group_.take(path, value);
      // In a list of stages, a later one either rounds the scales to floats or the weights to integers.
      if (keys.size() == 4 && keys[1] == "weight" &&
          (keys[2] == "0" || (keys[3] == "dtype" && contains(value.text, "int"))))
        group_.take(path, value);
    }
  }

  void claim(Claim next) {
    if (!best_ ||
        std::pair(next.standing, preference(next)) > std::pair(best_->standing, preference(*best_))) {
      best_ = std::move(next);
    }
  }

  static std::optional<billfish_format> format_called(const std::string& name) {
    const auto* names = std::ranges::find_if(
        kFormatNames, [&](const FormatNames& each) { return contains_any(name, each.words); });
    if (names == kFormatNames.end() || contains_any(name, kForeignWords)) return std::nullopt;
    return names->format;
  }

  void claim_by_name(Standing standing, JsonPath path, const JsonValue& value) {
    if (value.kind == JsonValue::kNull) return;
    Claim next{standing, std::nullopt, fmt::format("{}: {} is {}", file_, dotted(path), value.describe())};
    if (value.kind != JsonValue::kString) fail(BILLFISH_BAD_DATA, "{}, but must be text", next.source);
    const std::string name = lower_case(value.text);
    next.format = format_called(name);
    if (name == "pack-quantized" || name == "float-quantized") {
      // These hold several formats, and the groups say which.
      next = {kMethod, name == "pack-quantized" ? BILLFISH_INT4 : BILLFISH_FP8_BLOCK};
    } else if (!next.format) {
      if (contains_any(name, kOpenWords) || is_gptq(name)) return;
      if (standing == kMethod) next.standing = kUnknownMethod;
      if (contains(name, "awq")) next.meaning = "AWQ, with its zero points or scaled inputs";
    }
    claim(std::move(next));
  }

  // AutoRound can write GPTQ's tensors.
  static bool is_auto_round(std::string_view name) { return name.ends_with("auto-round"); }
  static bool is_gptq(std::string_view name) { return name.starts_with("gptq") || is_auto_round(name); }

  [[nodiscard]] Claim refusal(Standing standing, const Scheme& scheme, std::string_view key,
                              std::string_view meaning = Claim{}.meaning) const {
    return {standing, std::nullopt, fmt::format("{}: {}", file_, scheme.describe(key)), meaning};
  }

  // `reorders` is the key that asks for groups of scattered columns, if one does.
  Claim integer_claim(Standing standing, const Scheme& scheme, std::string_view bits,
                      std::string_view symmetric, std::string_view reorders) {
    if (scheme[bits].integer != 4)
      return refusal(standing, scheme, bits, "integers that are not 4 bits wide");
    if (scheme.is_false(symmetric)) return refusal(standing, scheme, symmetric, "zero points");
    const int64_t group = scheme["group_size"].integer.value_or(-1);
    if (group <= 0) return {standing, BILLFISH_INT4};
    if (!reorders.empty()) return refusal(standing, scheme, reorders, "reordered groups");
    if (group % kDepthMultiple != 0 || group > kMaxDimension)
      return refusal(standing, scheme, "group_size", "groups that are no multiple of 32");
    std::vector<int>& groups = config_.int4_groups;
    if (std::ranges::count(groups, group) == 0 && groups.size() < kMaxBlockSizes)
      groups.push_back(static_cast<int>(group));
    return {standing, BILLFISH_INT4};
  }

  [[nodiscard]] Claim float_claim(Standing standing, const Scheme& scheme) const {
    const int64_t bits = scheme["num_bits"].integer.value_or(8);
    const int64_t group = scheme["group_size"].integer.value_or(0);
    if (bits != 4 && bits != 8) return refusal(standing, scheme, "num_bits");
    if (group == kMxBlock) return {standing, bits == 4 ? BILLFISH_MXFP4 : BILLFISH_MXFP8};
    if (bits == 4 ? group != kNvBlock : group > 0) return refusal(standing, scheme, "group_size");
    if (bits == 4) return {standing, BILLFISH_NVFP4};
    return {standing, scheme.text("strategy") == "channel" ? BILLFISH_FP8_ROW : BILLFISH_FP8_BLOCK};
  }

  [[nodiscard]] Claim quark_claim(const Scheme& scheme) const {
    std::optional<billfish_format> format = format_called(scheme.text("dtype"));
    if (!format) return refusal(kWholeModel, scheme, "dtype");
    const bool fp8 = format_info(*format).element == kE4m3;
    if (fp8 && scheme.text("qscheme") == "per_channel") format = BILLFISH_FP8_ROW;
    if (fp8 && scheme["group_size"].integer == kMxBlock) format = BILLFISH_MXFP8;
    if (is_e2m1({*format}) && scheme["group_size"].integer == kNvBlock) format = BILLFISH_NVFP4;
    return {kWholeModel, format};
  }

  void finish_group() {
    const Scheme group = std::exchange(group_, {});
    Standing standing = group["num_bits"].integer == 4 ? kFourBitLayers : kSomeLayers;
    if (std::exchange(group_has_experts_, false)) standing = kExpertLayers;
    if (group.text("type") == "int") {
      const std::string order = group.text("actorder");
      const bool reorders = order == "group" || order == "dynamic" || group.is_true("actorder");
      claim(integer_claim(standing, group, "num_bits", "symmetric", reorders ? "actorder" : ""));
    } else if (group.text("type") == "float") {
      claim(float_claim(standing, group));
    } else if (group.has("type")) {
      claim(refusal(standing, group, "type"));
    } else if (group.has("dtype")) {
      claim(quark_claim(group));
    }
  }

  void finish_top_level() {
    const Scheme top = std::exchange(top_level_, {});
    if (contains_any(top.text("fmt"), kForeignWords)) claim(refusal(kWholeModel, top, "fmt"));
    if (top.has("bits") && !top.has("quant_method") && !top.has("sym") && !top.has("desc_act"))
      return claim(refusal(kWholeModel, top, "quant_method", "MLX's layout, or another that Billfish lacks"));
    if (!is_gptq(top.text("quant_method"))) return;
    const std::string_view packing =
        is_auto_round(top.text("quant_method")) ? "packing_format" : "checkpoint_format";
    if (top.has(packing) && !contains(top.text(packing), "gptq"))
      return claim(refusal(kUnknownMethod, top, packing));
    if (top.has("data_type") && !top.text("data_type").starts_with("int"))
      return claim(refusal(kUnknownMethod, top, "data_type"));
    if (top.text("checkpoint_format") == "gptq_v2" || top.text("format") == "gptq_v2")
      config_.gptq_zero = kInt4Zero;
    const bool reorders = top.is_true("desc_act") && !top.is_true("static_groups");
    claim(integer_claim(kWholeModel, top, "bits", "sym", reorders ? "desc_act" : ""));
  }

  void add_side(JsonPath path, const JsonValue& value) {
    const int64_t side = value.integer.value_or(0);
    if (side < 1 || side > kMaxDimension || (side % kDepthMultiple != 0 && !(side == 1 && sides_.empty()))) {
      fail(BILLFISH_BAD_DATA, "{}: {} is {}, but must be a multiple of {} from {} to {}", file_, dotted(path),
           value.describe(), kDepthMultiple, kDepthMultiple, kMaxDimension);
    }
    sides_.push_back(static_cast<int32_t>(side));
  }

  void finish_block() {
    if (block_key_.empty()) return;
    if (sides_.size() != 2) fail(BILLFISH_BAD_DATA, "{}: {} must be a list of two sizes", file_, block_key_);
    std::vector<Encoding>& blocks = config_.fp8_blocks;
    const auto is_it = [&](const Encoding& block) {
      return block.block_rows == sides_[0] && block.block_k == sides_[1];
    };
    if (sides_[0] == 1) {
      claim({kSomeLayers, sides_[1] == kMxBlock ? std::optional(BILLFISH_MXFP8) : std::nullopt,
             fmt::format("{}: {} is [1, {}]", file_, block_key_, sides_[1])});
    } else if (std::ranges::none_of(blocks, is_it)) {
      blocks.push_back({BILLFISH_FP8_BLOCK, sides_[0], sides_[1]});
    }
    if (blocks.size() > kMaxBlockSizes) {
      fail(BILLFISH_BAD_DATA, "{}: there are more block sizes than the limit of {}", file_, kMaxBlockSizes);
    }
    block_key_.clear();
    sides_.clear();
  }

  ModelConfig& config_;
  std::string file_;
  std::optional<Claim> best_;
  Scheme top_level_;
  Scheme group_;  // that is being read
  bool group_has_experts_ = false;
  std::string block_key_;  // of the list that is being read
  std::vector<int32_t> sides_;
};

}  // namespace

void read_quantization(const ModelFiles& files, ModelConfig& config) {
  Reader reader(config);
  reader.read(files.config);
  if (!files.quant_config.empty()) reader.read(files.quant_config);
  config.quant_file = files.quant_config;
  config.expert_format = reader.expert_format().value_or(config.family->expert_format);
  if (!config.fp8_blocks.empty()) return;
  const int usual = config.family->fp8_block;
  config.fp8_blocks.push_back({BILLFISH_FP8_BLOCK, usual, usual});
  for (const int side : kPublishedFp8Blocks) {
    if (side != usual) config.fp8_blocks.push_back({BILLFISH_FP8_BLOCK, side, side});
  }
}

}  // namespace billfish::checkpoint
