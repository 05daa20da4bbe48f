// A config's values by their dotted paths, and the checks that their readers make.
#pragma once

#include <array>
#include <map>
#include <set>
#include <vector>

#include "checkpoint/json.hpp"

namespace billfish::checkpoint {

inline constexpr size_t kMaxConfigBytes = size_t{16} << 20;

// A setting's spellings.
using ConfigKeys = std::array<std::string_view, 2>;

// Multimodal models nest their language model's settings, most often in text_config. This leaves out the keys
// that lead there.
JsonPath inside_text_config(JsonPath keys);

// Where settings are nested, keys are looked for only there, as the language model's code sees no others.
// Only is_null() tells a null from a key that is left out.
class Settings {
 public:
  explicit Settings(const std::filesystem::path& path);

  [[nodiscard]] const std::string& file() const { return file_; }
  [[nodiscard]] const JsonValue* find(std::string_view key) const;
  [[nodiscard]] bool is_null(std::string_view key) const;
  // Refuses a key that transformers' per_layer_config overrides for some layers.
  void require_uniform(std::string_view key) const;
  // The text of a key outside the nested settings.
  [[nodiscard]] std::string_view outer_text(std::string_view key) const;
  // The language model's own keys.
  [[nodiscard]] std::vector<std::string_view> keys() const;
  // The spelling that is present, or else `usual`. Two that disagree are refused. If the value is a list with
  // the same entry for every layer, this is the key of an entry.
  [[nodiscard]] std::string spelling(std::string_view usual, std::span<const std::string_view> others) const;

  // "key is value", to go in an error message.
  [[nodiscard]] std::string describe(std::string_view key) const;
  [[noreturn]] void refuse(std::string_view key, std::string_view expected,
                           billfish_status status = BILLFISH_BAD_DATA) const;

  [[nodiscard]] int integer(std::string_view key, int64_t least, int64_t most, int multiple = 1) const;
  [[nodiscard]] std::optional<int> optional_integer(std::string_view key, int64_t least, int64_t most) const;
  [[nodiscard]] std::optional<float> magnitude(std::string_view key, bool may_be_zero) const;
  [[nodiscard]] bool flag(std::string_view key, bool fallback) const;
  [[nodiscard]] std::string_view text(std::string_view key, std::string_view fallback = {}) const;
  // The keys of a list's elements; none if it is left out.
  [[nodiscard]] std::vector<std::string> elements(std::string_view key) const;

 private:
  void keep(JsonPath keys, const JsonValue& value);
  [[nodiscard]] const JsonValue* find_path(std::string_view path) const;
  [[nodiscard]] std::string path_of(std::string_view key) const;

  std::string file_;
  std::string prefix_;  // of the language model's keys
  std::map<std::string, JsonValue, std::less<>> values_;
  std::set<std::string, std::less<>> per_layer_;
};

std::string dotted(JsonPath keys);
// Changes only ASCII letters, whatever the locale.
std::string lower_case(std::string text);
// Empty words are padding, and never match.
bool contains_any(std::string_view text, std::span<const std::string_view> words);
inline bool contains(std::string_view text, std::string_view word) { return contains_any(text, {&word, 1}); }

}  // namespace billfish::checkpoint
