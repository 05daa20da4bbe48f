#pragma once

#include "layer/backend.hpp"

namespace billfish::cpu {

Device describe_device();

// Fastest first. One whose instructions this CPU lacks is listed, and refuses.
std::span<const Backend* const> backends();
// The same kernels and the same bits, with no copy of the weights. Their storage holds the addresses of the
// published values and scales, which must stay where they are, unchanged, for as long as it is used.
std::span<const Backend* const> in_place_backends();

size_t route_workspace_bytes(const Router& router, int64_t tokens);
void route(const Router& router, const Call& call, const RouterChoice& choice);

}  // namespace billfish::cpu
