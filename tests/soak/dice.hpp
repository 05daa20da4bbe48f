#pragma once

#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <random>

namespace billfish::soak {

// The standard distributions differ between libraries, and a seed should mean the same everywhere.
class Dice {
 public:
  explicit Dice(uint64_t seed) : engine_(seed) {}

  uint64_t seed() { return engine_(); }
  int below(size_t count) { return static_cast<int>(engine_() % count); }
  bool one_in(int count) { return below(count) == 0; }

  // From `least` to `most`, with each order of magnitude as likely as any other.
  int spread(int least, int most) {
    return static_cast<int>(least * std::pow((most + 1.0) / least, below(1 << 20) * 0x1p-20));
  }

  template <typename T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace billfish::soak
