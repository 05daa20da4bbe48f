// Builds the one object that --json prints.
#pragma once

#include <fmt/core.h>

#include <cmath>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "checkpoint/json.hpp"

namespace billfish::cli {

class JsonObject {
 public:
  // `value` is text, a number, a bool, a JsonObject, or an optional or a vector of these.
  // An empty optional and a number that is not finite become null.
  template <typename T>
  JsonObject& add(std::string_view key, const T& value) {
    if (!members_.empty()) members_ += ", ";
    members_.append(encode(key)).append(": ").append(encode(value));
    return *this;
  }

  [[nodiscard]] std::string text() const { return "{" + members_ + "}"; }

 private:
  static std::string encode(std::string_view text) { return checkpoint::json_string(text); }
  static std::string encode(const JsonObject& object) { return object.text(); }

  template <typename T>
  static std::enable_if_t<std::is_arithmetic_v<T>, std::string> encode(T number) {
    return std::isfinite(static_cast<double>(number)) ? fmt::format("{}", number) : "null";
  }

  template <typename T>
  static std::string encode(const std::optional<T>& value) {
    return value ? encode(*value) : "null";
  }

  template <typename T>
  static std::string encode(const std::vector<T>& values) {
    std::string items;
    for (const T& value : values) items.append(items.empty() ? "" : ", ").append(encode(value));
    return "[" + items + "]";
  }

  std::string members_;
};

}  // namespace billfish::cli
