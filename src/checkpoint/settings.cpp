#include "checkpoint/settings.hpp"

#include <algorithm>
#include <limits>

namespace billfish::checkpoint {
namespace {

constexpr size_t kMaxSettings = 100'000;
constexpr std::string_view kPerLayerConfig = "per_layer_config";
constexpr auto kNestingKeys =
    std::to_array<std::string_view>({"thinker_config", "text_config", "llm_config", "language_config"});

}  // namespace

JsonPath inside_text_config(JsonPath keys) {
  for (const std::string_view key : kNestingKeys) {
    if (!keys.empty() && keys[0] == key) keys = keys.subspan(1);
  }
  return keys;
}

std::string dotted(JsonPath keys) {
  std::string path = keys[0];
  for (const std::string& key : keys.subspan(1)) path.append(".").append(key);
  return path;
}

std::string lower_case(std::string text) {
  for (char& letter : text) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return text;
}

bool contains_any(std::string_view text, std::span<const std::string_view> words) {
  return std::ranges::any_of(words,
                             [text](auto word) { return !word.empty() && text.find(word) != text.npos; });
}

Settings::Settings(const std::filesystem::path& path) : file_(path) {
  visit_json_file(path, kMaxConfigBytes, [&](JsonPath keys, const JsonValue& value) { keep(keys, value); });
  for (const std::string_view key : kNestingKeys) {
    const JsonValue* nested = find(key);
    if (nested != nullptr && nested->kind == JsonValue::kObject) prefix_.append(key).append(".");
  }
}

// Settings are single values and flat lists. What lies deeper can be large.
void Settings::keep(JsonPath keys, const JsonValue& value) {
  const JsonPath own = inside_text_config(keys);
  if (own.size() == 3 && own[0] == kPerLayerConfig) per_layer_.insert(own[2]);
  if (own.size() > 2) return;
  if (own.size() == 2 && own[1] == kFloatTag && (value.text == "Infinity" || value.text == "NaN")) {
    values_[dotted(keys.first(keys.size() - 1))] = {JsonValue::kNumber, std::stod(value.text)};
    return;
  }
  const std::string path = dotted(keys);
  // As in Python, a repeated key replaces all of the earlier value. '/' comes after '.'.
  if (!values_.insert_or_assign(path, value).second) {
    values_.erase(values_.lower_bound(path + '.'), values_.lower_bound(path + '/'));
  }
  if (values_.size() + per_layer_.size() > kMaxSettings) {
    fail(BILLFISH_BAD_DATA, "{}: the config has more settings than the limit of {}", file_, kMaxSettings);
  }
}

const JsonValue* Settings::find_path(std::string_view path) const {
  const auto found = values_.find(path);
  return found == values_.end() || found->second.kind == JsonValue::kNull ? nullptr : &found->second;
}

std::string Settings::path_of(std::string_view key) const { return prefix_ + std::string(key); }

const JsonValue* Settings::find(std::string_view key) const { return find_path(path_of(key)); }

bool Settings::is_null(std::string_view key) const {
  return find(key) == nullptr && values_.contains(path_of(key));
}

void Settings::require_uniform(std::string_view key) const {
  if (!per_layer_.contains(key)) return;
  fail(BILLFISH_UNSUPPORTED, "{}: {} gives some layers their own {}, but all must have the same", file_,
       path_of(kPerLayerConfig), key);
}

std::string_view Settings::outer_text(std::string_view key) const {
  const JsonValue* value = find_path(key);
  return value != nullptr ? value->text : std::string_view();
}

std::vector<std::string_view> Settings::keys() const {
  std::vector<std::string_view> found;
  for (const auto& [path, value] : values_) {
    if (!path.starts_with(prefix_) || value.kind == JsonValue::kNull) continue;
    const std::string_view key = std::string_view(path).substr(prefix_.size());
    if (key.find('.') == std::string_view::npos) found.push_back(key);
  }
  return found;
}

std::string Settings::spelling(std::string_view usual, std::span<const std::string_view> others) const {
  std::string found;
  const auto take = [&](const std::string& key) {
    if (found.empty()) found = key;
    const JsonValue* value = find(key);
    if (value == nullptr || value->describe() != find(found)->describe())
      refuse(key, fmt::format("the same as {}", path_of(found)), BILLFISH_UNSUPPORTED);
  };
  const auto look_at = [&](std::string_view key) {
    if (key.empty() || find(key) == nullptr) return;
    require_uniform(key);
    if (find(fmt::format("{}.0", key)) == nullptr) return take(std::string(key));
    std::ranges::for_each(elements(key), take);
  };
  look_at(usual);
  std::ranges::for_each(others, look_at);
  require_uniform(usual);
  return found.empty() ? std::string(usual) : found;
}

std::string Settings::describe(std::string_view key) const {
  const JsonValue* value = find(key);
  return fmt::format("{} is {}", path_of(key),
                     value != nullptr ? value->describe() : (is_null(key) ? "null" : "missing"));
}

void Settings::refuse(std::string_view key, std::string_view expected, billfish_status status) const {
  fail(status, "{}: {}, but must be {}", file_, describe(key), expected);
}

int Settings::integer(std::string_view key, int64_t least, int64_t most, int multiple) const {
  const JsonValue* value = find(key);
  const int64_t number = value != nullptr ? value->integer.value_or(least - 1) : least - 1;
  if (number < least || number > most || number % multiple != 0) {
    const std::string kind = multiple == 1 ? "a whole number" : fmt::format("a multiple of {}", multiple);
    refuse(key, fmt::format("{} from {} to {}", kind, least, most));
  }
  return static_cast<int>(number);
}

std::optional<int> Settings::optional_integer(std::string_view key, int64_t least, int64_t most) const {
  if (find(key) == nullptr) return std::nullopt;
  return integer(key, least, most);
}

std::optional<float> Settings::magnitude(std::string_view key, bool may_be_zero) const {
  const JsonValue* value = find(key);
  if (value == nullptr) return std::nullopt;
  const bool positive = value->number >= std::numeric_limits<float>::min() &&
                        value->number <= std::numeric_limits<float>::max();
  if (value->kind != JsonValue::kNumber || !(positive || (may_be_zero && value->number == 0))) {
    refuse(key, may_be_zero ? "0 or a positive 32-bit float" : "a positive 32-bit float");
  }
  return static_cast<float>(value->number);
}

bool Settings::flag(std::string_view key, bool fallback) const {
  const JsonValue* value = find(key);
  if (value == nullptr) return fallback;
  if (value->kind != JsonValue::kBool) refuse(key, "true or false");
  return value->number != 0;
}

std::string_view Settings::text(std::string_view key, std::string_view fallback) const {
  const JsonValue* value = find(key);
  if (value == nullptr) return fallback;
  if (value->kind != JsonValue::kString) refuse(key, "text");
  return value->text;
}

std::vector<std::string> Settings::elements(std::string_view key) const {
  std::vector<std::string> found;
  const JsonValue* list = find(key);
  if (list == nullptr) return found;
  if (list->kind != JsonValue::kArray) refuse(key, "a list");
  for (;;) {
    std::string element = fmt::format("{}.{}", key, found.size());
    if (!values_.contains(path_of(element))) return found;
    found.push_back(std::move(element));
  }
}

}  // namespace billfish::checkpoint
