// The environment variables that steer selection.
#pragma once

#include <cstdlib>
#include <string>
#include <vector>

namespace billfish::select {

inline constexpr const char* kDemandVariable = "BILLFISH_BACKEND";
inline constexpr const char* kDisableVariable = "BILLFISH_DISABLE";

// Empty if it is not set.
inline std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

inline std::vector<std::string> disabled_backends() {
  constexpr const char* kSeparators = ", ";
  const std::string list = variable(kDisableVariable);
  std::vector<std::string> names;
  for (size_t start = list.find_first_not_of(kSeparators); start != std::string::npos;) {
    const size_t end = list.find_first_of(kSeparators, start);
    names.push_back(list.substr(start, end - start));
    start = list.find_first_not_of(kSeparators, end);
  }
  return names;
}

}  // namespace billfish::select
