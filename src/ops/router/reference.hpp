// The router in float64.
#pragma once

#include "ops/moe/op.hpp"

namespace billfish::reference {

struct Routed {
  Choice choice;
  // For each token, by how much the closest decision (of a group, an expert or their order) was made. Where
  // this is within fp32's error, another choice is as right. Infinite for a hash table.
  std::vector<double> margins;
};

// Ignores the router's device and dtype.
Routed route(const Router& router, std::span<const double> input, std::span<const int64_t> token_ids = {});

// The same values with varied low 16 bits, which BF16 cannot hold.
std::vector<float> with_f32_precision(std::span<const uint16_t> bf16);

}  // namespace billfish::reference
