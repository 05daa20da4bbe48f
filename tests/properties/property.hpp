// Seeded properties, on RapidCheck. Only property.cpp includes its headers, which are slow to compile.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>

namespace billfish::testing {

// Runs `property` on many draws. A failure is shrunk, and fails the current test.
void check_property(const std::function<void()>& property);

// These are for use inside a property. Both ends are included, and a draw shrinks towards `least`.
int64_t draw(const char* name, int64_t least, int64_t most);
void demand(bool holds, const std::string& fault);

template <typename T>
T draw_one(const char* name, std::initializer_list<T> choices) {
  return choices.begin()[draw(name, 0, std::ssize(choices) - 1)];
}

inline bool draw_flag(const char* name) { return draw(name, 0, 1) != 0; }
inline uint64_t draw_seed() { return draw("seed", 0, INT32_MAX); }

}  // namespace billfish::testing
