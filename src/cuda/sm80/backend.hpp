#pragma once

#include "layer/backend.hpp"

namespace billfish::cuda::sm80 {

const Backend& backend();

// The same, held to each tile configuration in turn.
std::span<const Backend* const> forced_backends();

}  // namespace billfish::cuda::sm80
