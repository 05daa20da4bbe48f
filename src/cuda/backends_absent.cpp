// backends.hpp in a build without CUDA.
#include "cuda/backends.hpp"
#include "cuda/runtime.hpp"
#include "layer/error.hpp"

namespace billfish::cuda {

std::span<const Backend* const> backends() { return {}; }
std::span<const Backend* const> forced_backends() { return {}; }

size_t route_workspace_bytes(const Router& /*router*/, int64_t /*tokens*/) { return 0; }

void route(const Device& /*device*/, const Router& /*router*/, const Call& /*call*/,
           const RouterChoice& /*choice*/) {
  fail(BILLFISH_UNSUPPORTED, "cannot route on a GPU: {}", *unavailable());
}

}  // namespace billfish::cuda
