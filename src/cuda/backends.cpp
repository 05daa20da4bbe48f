#include "cuda/backends.hpp"

#include <array>

#include "cuda/sm80/backend.hpp"

namespace billfish::cuda {

std::span<const Backend* const> backends() {
  static const std::array all{&sm80::backend()};
  return all;
}

std::span<const Backend* const> forced_backends() { return sm80::forced_backends(); }

}  // namespace billfish::cuda
