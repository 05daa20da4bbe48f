#include "cuda/backends.hpp"

#include <array>
#include <vector>

#include "cuda/sm80/backend.hpp"
#include "cuda/sm90/backend.hpp"

namespace billfish::cuda {

std::span<const Backend* const> backends() {
  static const std::array all{sm90::variants().front(), sm80::variants().front()};
  return all;
}

std::span<const Backend* const> forced_backends() {
  static const auto all = [] {
    std::vector<const Backend*> forced;
    for (const auto variants : {sm90::variants(), sm80::variants()}) {
      forced.insert(forced.end(), variants.begin() + 1, variants.end());
    }
    return forced;
  }();
  return all;
}

}  // namespace billfish::cuda
