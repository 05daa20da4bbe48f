// Which of a model's layers have experts. Families have many ways to say so, and each way means the same in
// all.
#include <charconv>

#include "checkpoint/config.hpp"

namespace billfish::checkpoint {
namespace {

constexpr auto kFirstKeys =
    std::to_array<std::string_view>({"first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"});
// The last layer of each run of this many has experts.
constexpr auto kStepKeys = std::to_array<std::string_view>(
    {"decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"});
constexpr auto kListKeys = std::to_array<std::string_view>({"moe_layers", "moe_layers_enum"});
constexpr auto kOtherKeys = std::to_array<std::string_view>(
    {"moe_layer_freq", "moe_layer_end_index", "expert_layer_period", "expert_layer_offset"});
constexpr std::string_view kTypesKey = "mlp_layer_types";

// The keys of a list that has an entry for each layer; none if it is left out.
std::vector<std::string> layer_entries(const Settings& settings, std::string_view key, int layers) {
  std::vector<std::string> entries = settings.elements(key);
  if (settings.find(key) != nullptr && std::ssize(entries) < layers) {
    settings.refuse(key, fmt::format("a list with an entry for each of the {} layers", layers));
  }
  return entries;
}

// By layer, whether a list of numbers has it. Step writes its list as text, such as "3,4,5".
std::vector<bool> layers_in(const Settings& settings, std::string_view key) {
  std::vector<bool> listed(kMaxLayers);
  const JsonValue* value = settings.find(key);
  if (value == nullptr || value->kind != JsonValue::kString) {
    for (const std::string& entry : settings.elements(key))
      listed[settings.integer(entry, 0, kMaxLayers - 1)] = true;
    return listed;
  }
  const std::string& text = value->text;
  for (size_t at = 0; (at = text.find_first_not_of(", ", at)) != std::string::npos;) {
    int layer = -1;
    at = std::from_chars(text.data() + at, text.data() + text.size(), layer).ptr - text.data();
    if (layer < 0 || layer >= kMaxLayers) settings.refuse(key, "layers' numbers with commas between");
    listed[layer] = true;
  }
  return listed;
}

bool has_any(const Settings& settings, std::span<const std::string_view> keys) {
  return std::ranges::any_of(keys, [&](auto key) { return settings.find(key) != nullptr; });
}

std::vector<int> moe_layers_of(const Settings& settings, const Family& family, int layers) {
  const auto number = [&](std::string_view key, int least, int fallback) {
    return settings.optional_integer(key, least, kMaxLayers).value_or(fallback);
  };
  std::vector<bool> dense = layers_in(settings, "mlp_only_layers");
  int frequency = 1;
  if (const JsonValue* value = settings.find("moe_layer_freq"); value && value->kind == JsonValue::kArray) {
    const std::vector<std::string> entries = layer_entries(settings, "moe_layer_freq", layers);
    for (int layer = 0; layer < layers; ++layer) {
      if (settings.integer(entries[layer], 0, 1) == 0) dense[layer] = true;
    }
  } else {
    frequency = number("moe_layer_freq", 1, 1);
  }
  const int first = number(settings.spelling(kFirstKeys[0], kFirstKeys), 0, 0);
  const int last = number("moe_layer_end_index", -1, -1);
  const int step = number(settings.spelling(kStepKeys[0], kStepKeys), 1, 1);
  const int period = number("expert_layer_period", 1, family.period);
  const int offset = number("expert_layer_offset", 0, 1 % period);
  // Models that have one of these lists use the numbers above only to make it.
  const std::vector<std::string> types = layer_entries(settings, kTypesKey, layers);
  const bool has_list = has_any(settings, kListKeys);
  const std::vector<bool> listed =
      layers_in(settings, kListKeys[settings.find(kListKeys[0]) != nullptr ? 0 : 1]);

  std::vector<int> found;
  for (int layer = 0; layer < layers; ++layer) {
    bool sparse =
        layer >= first && (last < 0 || layer <= last) && (layer + 1) % step == 0 && layer % period == offset;
    if (has_list) sparse = listed[layer];
    if (!types.empty()) sparse = settings.text(types[layer]) != "dense";
    if (sparse && !dense[layer] && layer % frequency == 0) found.push_back(layer);
  }
  return found;
}

std::optional<std::vector<int>> hash_layers_of(const Settings& settings, int layers) {
  const std::vector<std::string> types = layer_entries(settings, kTypesKey, layers);
  const std::optional<int> count = settings.optional_integer("num_hash_layers", 0, kMaxLayers);
  if (types.empty() && !count) return std::nullopt;
  std::vector<int> found;
  for (int layer = 0; layer < layers; ++layer) {
    if (types.empty() ? layer < count : settings.text(types[layer]) == "hash_moe") found.push_back(layer);
  }
  return found;
}

// Nemotron's list of layers, or its pattern with a letter for each. Either overrules num_hidden_layers.
void read_mixers(const Settings& settings, ModelConfig& config) {
  constexpr std::string_view kPattern = "hybrid_override_pattern";
  std::vector<std::string> types = settings.elements("layers_block_type");
  if (types.empty()) types = settings.elements("layer_types");
  const std::string_view pattern = settings.text(kPattern);
  const size_t layers = types.empty() ? pattern.size() : types.size();
  if (layers == 0 || layers > kMaxLayers) {
    settings.refuse(
        kPattern,
        fmt::format("a letter for each of 1 to {} layers, unless layers_block_type lists them", kMaxLayers));
  }
  config.layers = static_cast<int>(layers);
  for (int layer = 0; layer < config.layers; ++layer) {
    if (types.empty() ? pattern[layer] == 'E' : settings.text(types[layer]) == "moe")
      config.moe_layers.push_back(layer);
  }
}

}  // namespace

bool is_about_layers(std::string_view key) {
  const auto has = [key](std::span<const std::string_view> keys) {
    return std::ranges::find(keys, key) != keys.end();
  };
  return has(kFirstKeys) || has(kStepKeys) || has(kListKeys) || has(kOtherKeys);
}

void read_layers(const Settings& settings, ModelConfig& config) {
  const Family& family = *config.family;
  if (family.one_mixer) return read_mixers(settings, config);
  config.layers = settings.integer("num_hidden_layers", 1, kMaxLayers);
  if (!family.enable.empty() && !settings.flag(family.enable, false)) return;
  config.moe_layers = moe_layers_of(settings, family, config.layers);
  config.hash_layers = hash_layers_of(settings, config.layers);
  const bool has_list = settings.find("moe_layer_freq.0") != nullptr ||
                        settings.find("mlp_only_layers") != nullptr || settings.find(kTypesKey) != nullptr ||
                        has_any(settings, kListKeys);
  if (!has_list && !has_any(settings, kFirstKeys)) config.dense_by_default = family.dense_layers;
}

}  // namespace billfish::checkpoint
