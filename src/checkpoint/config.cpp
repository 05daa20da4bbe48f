#include "checkpoint/config.hpp"

#include <cmath>

#include "core/limits.hpp"

namespace billfish::checkpoint {
namespace {

// ---- Every family's spellings of each setting ----

using Keys = std::span<const std::string_view>;

template <typename... Key>
constexpr auto keys(Key... each) {
  return std::array{std::string_view(each)...};
}

constexpr auto kExpertsKeys = keys("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts");
constexpr auto kTopKKeys =
    keys("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_top_k", "moe_topk", "moe_k");
constexpr auto kSharedExpertsKeys =
    keys("n_shared_experts", "num_shared_experts", "num_shared_expert", "moe_num_shared_experts");
constexpr auto kSharedWidthKeys =
    keys("shared_expert_intermediate_size", "shared_experts_intermediate_size", "shared_intermediate_size",
         "moe_shared_expert_intermediate_size", "share_expert_dim", "share_expert_dims");
constexpr auto kLatentKeys = keys("moe_latent_size", "routed_expert_hidden_size");
constexpr auto kActivationKeys = keys("hidden_act", "hidden_activation", "mlp_hidden_act");
constexpr auto kLimitKeys = keys("swiglu_limit");
constexpr auto kLayerLimitKeys = keys("swiglu_limits", "swiglu_limits_shared", "expert_swiglu_limit_list",
                                      "share_expert_swiglu_limit_list");
constexpr auto kSlopeKeys = keys("swiglu_alpha");
constexpr auto kOnInputKeys = keys("moe_apply_router_weight_on_input");
constexpr auto kScoreKeys = keys("scoring_func", "score_func", "score_function", "moe_router_activation",
                                 "moe_router_activation_func");
constexpr auto kSelectionBiasKeys = keys("use_routing_bias", "use_moe_router_bias", "use_expert_bias",
                                         "moe_router_enable_expert_bias", "moe_use_aux_free");
constexpr auto kNormalizeKeys = keys("norm_topk_prob", "moe_renormalize", "norm_expert_weight", "route_norm");
constexpr auto kScaleKeys = keys("routed_scaling_factor", "router_scaling_factor",
                                 "moe_router_scaling_factor", "moe_routed_scaling_factor", "route_scale");
constexpr auto kGroupsKeys = keys("n_group", "num_expert_group");

// Steps that Billfish lacks, with the value that leaves each out.
constexpr auto kAbsentSteps =
    std::to_array<std::pair<std::string_view, float>>({{"gate_temp", 1},
                                                       {"swiglu_beta", 1},
                                                       {"moe_router_logit_softcapping", 0},
                                                       {"zero_expert_num", 0},
                                                       {"moe_norm_min", 1e-12F}});

constexpr std::array<Keys, 15> kAllKeys{
    kExpertsKeys,    kTopKKeys,          kSharedExpertsKeys, kSharedWidthKeys, kLatentKeys,
    kActivationKeys, kLimitKeys,         kLayerLimitKeys,    kSlopeKeys,       kOnInputKeys,
    kScoreKeys,      kSelectionBiasKeys, kNormalizeKeys,     kScaleKeys,       kGroupsKeys};

bool is_among(std::string_view key, Keys all) { return std::ranges::find(all, key) != all.end(); }

// ---- Which family a config belongs to ----

// A key with one of these words is about the MoE layer.
constexpr auto kMoeWords =
    keys("expert", "moe", "rout", "scoring", "score_", "swiglu", "hidden_act", "activation");
// With one of these, it is about training, storage, another block or what a forward pass returns.
constexpr auto kHarmlessWords =
    keys("loss", "jitter", "dtype", "output_router", "projector", "mamba", "overlap", "mtp_");

bool is_off(const JsonValue& value) {
  return (value.kind == JsonValue::kBool || value.kind == JsonValue::kNumber) && value.number == 0;
}

bool is_understood(std::string_view key, const Family& family) {
  return std::ranges::any_of(kAllKeys, [key](Keys all) { return is_among(key, all); }) ||
         is_about_layers(key) ||
         is_among(key,
                  std::array{Family{}.width, family.enable, family.limit.keys[0], family.up_limit.keys[0]});
}

// The first setting that may change the layer in a way that we do not know; empty if there is none.
std::string_view strange_key(const Settings& settings, const Family& family) {
  for (const std::string_view key : settings.keys()) {
    if (contains_any(key, kMoeWords) && !contains_any(key, kHarmlessWords) && !is_off(*settings.find(key)) &&
        !is_understood(key, family)) {
      return key;
    }
  }
  return {};
}

bool has_all(const Settings& settings, std::span<const std::string_view> keys) {
  return std::ranges::all_of(keys, [&](auto key) { return !key.empty() && settings.find(key) != nullptr; });
}

const Family* family_with(std::string_view Family::*field, std::string_view name) {
  const auto found = std::ranges::find(families(), name, field);
  return name.empty() || found == families().end() ? nullptr : &*found;
}

// A multimodal model's language model has its name with "_text" after it.
const Family* family_of_type(std::string_view name) {
  constexpr std::string_view kText = "_text";
  for (const Family& each : families()) {
    if (!name.empty() && is_among(name, each.other_types)) return &each;
  }
  const Family* family = family_with(&Family::model_type, name);
  if (family != nullptr || !name.ends_with(kText)) return family;
  return family_with(&Family::model_type, name.substr(0, name.size() - kText.size()));
}

std::string family_list() {
  std::string list;
  for (const Family& family : families()) {
    if (family.signature[0].empty()) list.append(list.empty() ? "" : ", ").append(family.model_type);
  }
  return list;
}

// What the config calls the model. The whole model's names come before its language model's.
std::array<std::string_view, 4> names_in(const Settings& settings) {
  const auto inner_text = [&](std::string_view key) {
    const JsonValue* value = settings.find(key);
    return value != nullptr ? value->text : std::string_view();
  };
  return {settings.outer_text("model_type"), settings.outer_text("architectures.0"), inner_text("model_type"),
          inner_text("architectures.0")};
}

std::string_view first_name(const Settings& settings) {
  for (const std::string_view name : names_in(settings)) {
    if (!name.empty()) return name;
  }
  return {};
}

// Null if the config names none.
const Family* known_family(const Settings& settings) {
  for (const std::string_view name : names_in(settings)) {
    if (const Family* family = family_of_type(name)) return family;
    if (const Family* family = family_with(&Family::architecture, name)) return family;
  }
  const auto found = std::ranges::find_if(
      families(), [&](const Family& family) { return has_all(settings, family.signature); });
  return first_name(settings).empty() && found != families().end() ? &*found : nullptr;
}

// Fills in the file, the family and the model's name. Refuses an unknown model unless the user has `named`
// its family: part of a model's arithmetic is only in its code, so its keys cannot tell.
ModelConfig recognise(const Settings& settings, const Family* named) {
  const std::string name(first_name(settings));
  const Family* known = known_family(settings);
  if (known != nullptr && (named == nullptr || named->model_type == known->model_type)) {
    return {.file = settings.file(),
            .family = known,
            .model_type = name.empty() ? std::string(known->model_type) : name};
  }
  const std::string model =
      fmt::format("{}: model_type is {}", settings.file(), name.empty() ? "missing" : json_string(name));
  const std::string_view key =
      known == nullptr ? strange_key(settings, named != nullptr ? *named : Family{}) : "";
  if (!key.empty()) {
    fail(BILLFISH_UNSUPPORTED, "{}, and Billfish does not know the arithmetic of a model whose {}", model,
         settings.describe(key));
  }
  if (named != nullptr)
    return {.file = settings.file(), .family = named, .model_type = name, .by_likeness = true};
  if (std::ranges::none_of(kTopKKeys, [&](auto each) { return settings.find(each) != nullptr; })) {
    fail(BILLFISH_UNSUPPORTED, "{}, and the config lacks the router keys of a MoE model", model);
  }
  fail(BILLFISH_UNSUPPORTED,
       "{}, which Billfish does not know. If its MoE layer is that of a known family, name that family with "
       "--family, family= or billfish_checkpoint_open_as. They are {}",
       model, family_list());
}

// ---- What it says about the layers ----

constexpr auto kScoreNames = keys("softmax", "sigmoid", "sqrtsoftplus");

// What an activation's name means where the code applies it to the gate and has no limit.
constexpr auto kFreeActivations =
    std::to_array<std::pair<std::string_view, billfish_gating>>({{"silu", BILLFISH_SWIGLU},
                                                                 {"swish", BILLFISH_SWIGLU},
                                                                 {"gelu", BILLFISH_GEGLU},
                                                                 {"gelu_pytorch_tanh", BILLFISH_GEGLU_TANH},
                                                                 {"gelu_new", BILLFISH_GEGLU_TANH},
                                                                 {"gelu_fast", BILLFISH_GEGLU_TANH}});

// The configs of gpt-oss say silu, and its code does not look.
ConfigKeys activation_names(billfish_gating gating) {
  switch (gating) {
    case BILLFISH_SWIGLU_GPT_OSS:
      return {"swigluoai", "silu"};
    case BILLFISH_GEGLU:
      return {"gelu"};
    case BILLFISH_GEGLU_TANH:
      return {"gelu_pytorch_tanh", "gelu_new"};
    case BILLFISH_SITU:
      return {"situ"};
    case BILLFISH_RELU2:
      return {"relu2"};
    default:
      return {"silu", "swish"};
  }
}

class ConfigReader {
 public:
  ConfigReader(const Settings& settings, ModelConfig& config)
      : settings_(settings), family_(*config.family), config_(config) {}

  void read_sizes() const {
    const std::string experts = settings_.spelling(family_.experts, kExpertsKeys);
    const JsonValue* count = settings_.find(experts);
    if (count == nullptr ? config_.moe_layers.empty() : is_off(*count)) {
      fail(BILLFISH_UNSUPPORTED, "{}: {}, so the model has no MoE layer", config_.file,
           settings_.describe(experts));
    }
    config_.experts = settings_.integer(experts, 1, kMaxExperts);
    config_.top_k = settings_.integer(settings_.spelling(family_.top_k, kTopKKeys), 1,
                                      std::min(config_.experts, kMaxTopK));
    config_.hidden = settings_.integer("hidden_size", kDepthMultiple, kMaxDimension, kDepthMultiple);
    config_.width = settings_.integer(settings_.spelling(family_.width, {}), kLeastKMultiple, kMaxDimension,
                                      kLeastKMultiple);
    config_.vocabulary = settings_.optional_integer("vocab_size", 1, INT32_MAX);
    config_.latent = read(family_.latent, kLatentKeys, size(kDepthMultiple));
  }

  void read_shared_experts() const {
    const auto count = [&](std::string_view key) { return settings_.optional_integer(key, 0, kMaxExperts); };
    // To the code of V2 and V3, null means no shared expert. V4's has one whatever the config says.
    const bool none = is_null(family_.shared_experts) && !family_.hash_layers;
    const int experts = none ? 0 : own(family_.shared_experts, count);
    const int64_t each =
        family_.shared_width.is_read() ? own(family_.shared_width, size(kLeastKMultiple)) : config_.width;
    config_.shared_width = experts * each;
    config_.shared_experts = each > 0 ? experts : 0;
    if (config_.shared_width > kMaxDimension)
      settings_.refuse(key_of(family_.shared_experts), fmt::format("at most {}", kMaxDimension / each));
    if (each % kLeastKMultiple != 0) settings_.refuse(key_of(family_.shared_width), "given");
    require_unread(family_.shared_experts.keys, kSharedExpertsKeys, config_.shared_experts, count);
    require_unread(family_.shared_width.keys, kSharedWidthKeys, config_.shared_width, size(1));
  }

  void read_activation() const {
    config_.gating = family_.gating;
    const bool is_free = !family_.limit.is_read() && !family_.activation.empty() &&
                         (family_.gating == BILLFISH_SWIGLU || family_.gating == BILLFISH_GEGLU_TANH);
    if (const JsonValue* name = is_free ? settings_.find(family_.activation) : nullptr) {
      const auto* found =
          std::ranges::find(kFreeActivations, name->text, [](const auto& each) { return each.first; });
      if (found == kFreeActivations.end())
        settings_.refuse(family_.activation, "silu, gelu or gelu_pytorch_tanh", BILLFISH_UNSUPPORTED);
      config_.gating = found->second;
    }
    const ConfigKeys names = activation_names(config_.gating);
    for (const std::string_view key : kActivationKeys) {
      settings_.require_uniform(key);
      if (is_free && key == family_.activation) continue;
      const std::string_view name = settings_.text(key, names[0]);
      if (name.empty() || !is_among(name, names)) refuse_unread(key, names[0]);
    }
    config_.slope = read(family_.slope, kSlopeKeys, positive());
    require_unread({}, kOnInputKeys, family_.weights_on_input, flag());
    // ERNIE calls it use_bias, which to other models means the biases of other blocks.
    const bool ernie = settings_.find("moe_k") != nullptr;
    require_unread({}, keys("mlp_bias", ernie ? "use_bias" : "mlp_bias"), false, flag());
  }

  void read_limits() const {
    if (family_.gating == BILLFISH_SITU) {
      config_.limit = required(family_.limit);
      config_.up_limit = required(family_.up_limit);
    } else {
      // To V4's code a limit of 0 means none, as it does to ours. Others would clamp to it, and fail on null.
      const bool must_be_positive = family_.limit.is_read() && !family_.states_constants;
      if (must_be_positive && is_null(family_.limit))
        settings_.refuse(key_of(family_.limit), "a positive number");
      config_.limit = read(family_.limit, kLimitKeys, limit(!must_be_positive));
      if (family_.states_constants && settings_.find(key_of(family_.limit)) == nullptr) config_.limit.reset();
    }
    for (const std::string_view key : kLayerLimitKeys) {
      const std::vector<std::string> entries = settings_.elements(key);
      const bool shared = is_among(key, family_.shared_layer_limits);
      if (!shared && !is_among(key, family_.layer_limits)) {
        for (const std::string& entry : entries) require_unread({}, keys(entry), 0.0F, limit(true));
      } else if (!entries.empty()) {
        std::vector<float>& limits = shared ? config_.shared_layer_limits : config_.layer_limits;
        if (std::ssize(entries) < config_.layers || !limits.empty())
          settings_.refuse(key,
                           fmt::format("the only list of these limits, with one for each of the {} layers",
                                       config_.layers));
        for (const std::string& entry : entries) limits.push_back(limit(true)(entry).value_or(0));
      }
    }
  }

  void read_router() const {
    read_score();
    for (const auto& [key, value] : kAbsentSteps) require_unread({}, {&key, 1}, value, limit(true));
    config_.selection_bias = read(family_.selection_bias, kSelectionBiasKeys, flag());

    // Python's `if` takes null for false.
    config_.normalize = !is_null(family_.normalize) && own(family_.normalize, flag());
    require_unread(family_.normalize.keys, kNormalizeKeys, config_.normalize, flag());

    // No model's code takes null for a factor other than 1.
    const float scale = own(family_.routed_scale, positive());
    if (scale > 0 && (scale == 1 || !is_null(family_.routed_scale))) {
      config_.routed_scale = scale;
      require_unread(family_.routed_scale.keys, kScaleKeys, scale, positive());
    }

    settings_.require_uniform("topk_method");
    const std::string_view usual = config_.selection_bias ? "noaux_tc" : "greedy";
    const std::string_view method = settings_.text("topk_method", usual);
    if (method != usual && !family_.groups_by_method) refuse_unread("topk_method", usual);
    if (method != usual && method != "group_limited_greedy")
      settings_.refuse("topk_method", "greedy or group_limited_greedy", BILLFISH_UNSUPPORTED);
    if (family_.other_groups || (config_.by_likeness && !family_.groups.is_read())) {
      require_unread({}, kGroupsKeys, 1, size(1));
    } else if (family_.groups.is_read() && method != "greedy") {
      read_groups();
    }
  }

 private:
  // ---- Each of these reads one kind of value by its key, and gives none if it is left out ----

  [[nodiscard]] std::function<std::optional<int>(std::string_view)> size(int multiple) const {
    return [this, multiple](std::string_view key) {
      return settings_.find(key) == nullptr
                 ? std::nullopt
                 : std::optional(settings_.integer(key, 0, kMaxDimension, multiple));
    };
  }
  [[nodiscard]] std::function<std::optional<bool>(std::string_view)> flag() const {
    return [this](std::string_view key) {
      return settings_.find(key) == nullptr ? std::nullopt : std::optional(settings_.flag(key, false));
    };
  }
  [[nodiscard]] std::function<std::optional<float>(std::string_view)> positive() const {
    return [this](std::string_view key) { return settings_.magnitude(key, /*may_be_zero=*/false); };
  }
  // Infinity gives 0.
  [[nodiscard]] std::function<std::optional<float>(std::string_view)> limit(bool may_be_zero) const {
    return [this, may_be_zero](std::string_view key) {
      const JsonValue* value = settings_.find(key);
      return value != nullptr && value->number == INFINITY ? 0.0F : settings_.magnitude(key, may_be_zero);
    };
  }

  template <typename Value>
  [[nodiscard]] std::string key_of(const Setting<Value>& setting) const {
    return settings_.spelling(setting.keys[0], setting.keys);
  }

  template <typename Value>
  [[nodiscard]] bool is_null(const Setting<Value>& setting) const {
    return setting.is_read() && settings_.find(key_of(setting)) == nullptr &&
           std::ranges::any_of(setting.keys,
                               [&](auto key) { return !key.empty() && settings_.is_null(key); });
  }

  // What the family's code makes of a setting.
  template <typename Value, typename Reader>
  [[nodiscard]] Value own(const Setting<Value>& setting, const Reader& reader) const {
    return setting.is_read() ? reader(key_of(setting)).value_or(setting.fallback) : setting.fallback;
  }

  [[nodiscard]] float required(const Setting<float>& setting) const {
    const float value = own(setting, positive());
    if (value == 0) settings_.refuse(key_of(setting), "a positive number");
    return value;
  }

  template <typename Value>
  [[noreturn]] void refuse_unread(std::string_view key, const Value& usual) const {
    settings_.refuse(key, fmt::format("{} in the family {}", usual, family_.model_type),
                     BILLFISH_UNSUPPORTED);
  }

  // Some engines would apply a spelling that this family's code does not read, so it must change nothing.
  template <typename Value, typename Reader>
  void require_unread(const ConfigKeys& own_keys, Keys all, Value value, const Reader& reader) const {
    for (const std::string_view each : all) {
      if (is_among(each, own_keys)) continue;
      const std::string key = settings_.spelling(each, {});
      if (const auto given = reader(key); given && *given != value) refuse_unread(key, value);
    }
  }

  template <typename Value, typename Reader>
  [[nodiscard]] Value read(const Setting<Value>& setting, Keys all, const Reader& reader) const {
    const Value value = own(setting, reader);
    require_unread(setting.keys, all, value, reader);
    return value;
  }

  void read_score() const {
    const auto text = [&](std::string_view key) {
      return settings_.find(key) == nullptr ? std::nullopt : std::optional(settings_.text(key));
    };
    const billfish_score usual = family_.score.fallback;
    const std::string_view name =
        read(Setting<std::string_view>{family_.score.keys, score_name(usual)}, kScoreKeys, text);
    // Only V4 has a choice, and its code would not normalise a softmax.
    if (name != score_name(usual) && name != score_name(BILLFISH_SIGMOID))
      settings_.refuse(key_of(family_.score), "sigmoid or sqrtsoftplus", BILLFISH_UNSUPPORTED);
    config_.score = name == score_name(usual) ? usual : BILLFISH_SIGMOID;
  }

  void read_groups() const {
    const std::string key = key_of(family_.groups);
    settings_.require_uniform("topk_group");
    if (family_.groups.fallback > 1 && is_null(family_.groups)) settings_.refuse(key, "a whole number");
    config_.groups = settings_.optional_integer(key, 1, config_.experts).value_or(family_.groups.fallback);
    require_unread(family_.groups.keys, kGroupsKeys, config_.groups, size(1));
    if (config_.groups == 1) return;
    const int each = config_.experts / config_.groups;
    // With a selection bias, a group counts as its two best.
    if (config_.experts % config_.groups != 0 || (each == 1 && config_.selection_bias)) {
      settings_.refuse(key, fmt::format("a number that splits {} experts into equal groups of two or more",
                                        config_.experts));
    }
    const auto least = static_cast<int>(ceil_div(config_.top_k, each));
    const bool by_default = settings_.find("topk_group") == nullptr && !settings_.is_null("topk_group") &&
                            family_.groups_kept >= least && family_.groups_kept <= config_.groups;
    config_.groups_kept =
        by_default ? family_.groups_kept : settings_.integer("topk_group", least, config_.groups);
  }

  const Settings& settings_;
  const Family& family_;
  ModelConfig& config_;
};

}  // namespace

const Family* family_called(std::string_view name) {
  const Family* family = family_with(&Family::model_type, name);
  if (family != nullptr || name.empty()) return family;
  fail(BILLFISH_INVALID_ARGUMENT, "family is {}, but must be one of {}", json_string(name), family_list());
}

std::optional<std::string> ModelConfig::gap() const {
  if (limit && routed_scale) return std::nullopt;
  std::string missing = limit ? "" : "swiglu_limit";
  if (!routed_scale) missing.append(missing.empty() ? "" : " and ").append(family->routed_scale.keys[0]);
  return fmt::format("{}: a MoE layer cannot run without {}, which the original model's config has", file,
                     missing);
}

ExpertsShape ModelConfig::shape_of(int layer) const {
  const bool whole = family->routed_only.empty();
  ExpertsShape shape{.struct_size = sizeof(ExpertsShape),
                     .hidden = whole || latent == 0 ? hidden : latent,
                     .width = width,
                     .shared_width = whole ? shared_width : 0,
                     .experts = experts,
                     .top_k = top_k,
                     .gating = gating,
                     .limit = layer_limits.empty() ? limit.value_or(0) : layer_limits[layer],
                     .gate_up_bias = family->biases ? 1 : 0,
                     .down_bias = family->biases ? 1 : 0,
                     .slope = slope == family->slope.fallback ? 0 : slope,
                     .up_limit = up_limit,
                     .weights_on_input = family->weights_on_input ? 1 : 0,
                     .latent = whole ? latent : 0};
  shape.shared_gate = family->shared_gate && shape.shared_width > 0 ? 1 : 0;
  float shared_limit = family->limits_shared ? limit.value_or(0) : 0;
  if (!shared_layer_limits.empty()) shared_limit = shared_layer_limits[layer];
  if (shape.shared_width > 0 && shared_limit != shape.limit)
    shape.shared_limit = shared_limit > 0 ? shared_limit : INFINITY;
  // Without a limit the two are the same, and GEMMs apply this one themselves.
  if (gating == BILLFISH_SWIGLU_STEP && shape.limit == 0 && shape.shared_limit == 0)
    shape.gating = BILLFISH_SWIGLU;
  return shape;
}

int ModelConfig::last_moe_layer() const {
  if (moe_layers.empty()) fail(BILLFISH_BAD_DATA, "{}: every layer is dense, so there is no MoE layer", file);
  return moe_layers.back();
}

ModelConfig read_linear_config(const ModelFiles& files, const Family* named) {
  const Settings settings(files.config);
  const Family* family = named != nullptr ? named : known_family(settings);
  static constexpr Family kUsualNames;
  ModelConfig config{.file = settings.file(), .family = family != nullptr ? family : &kUsualNames};
  read_quantization(files, config);
  return config;
}

ModelConfig read_config(const ModelFiles& files, const Family* named) {
  const Settings settings(files.config);
  ModelConfig config = recognise(settings, named);
  read_layers(settings, config);
  const ConfigReader reader(settings, config);
  reader.read_sizes();
  reader.read_shared_experts();
  reader.read_activation();
  reader.read_limits();
  reader.read_router();
  read_quantization(files, config);
  config.random_weights = settings.flag(kRandomWeightsKey, false);
  return config;
}

std::string_view score_name(billfish_score score) { return kScoreNames.at(score); }

}  // namespace billfish::checkpoint
