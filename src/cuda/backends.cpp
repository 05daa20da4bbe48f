#include "cuda/backends.hpp"

#include <array>
#include <vector>

#include "cuda/sm120/backend.hpp"
#include "cuda/sm80/backend.hpp"
#include "cuda/sm89/backend.hpp"
#include "cuda/sm90/backend.hpp"

namespace billfish::cuda {

std::span<const Backend* const> backends() {
  static const std::array all{sm120::variants().front(), sm90::variants().front(), sm89::variants().front(),
                              sm80::variants().front()};
  return all;
}

std::span<const Backend* const> forced_backends() {
  static const auto all = [] {
    std::vector<const Backend*> forced;
    for (const auto variants : {sm120::variants(), sm90::variants(), sm89::variants(), sm80::variants()}) {
      forced.insert(forced.end(), variants.begin() + 1, variants.end());
    }
    return forced;
  }();
  return all;
}

}  // namespace billfish::cuda
