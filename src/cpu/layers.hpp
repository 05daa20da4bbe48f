// The loops of every CPU backend, around any Kernel. Each output is summed by one thread in a fixed order, so
// its bits depend neither on the number of threads nor on the other tokens.
#pragma once

#include "cpu/kernel.hpp"
#include "layer/backend.hpp"

namespace billfish::cpu {

size_t experts_workspace_bytes(const Target& target, const ExpertsShape& shape, int64_t tokens);
void run_experts(const Kernel& kernel, const Target& target, const ExpertsShape& shape,
                 const PreparedExperts& weights, const Call& call, const Routing& routing);

size_t linear_workspace_bytes(const LinearShape& shape, int64_t tokens);
void run_linear(const Kernel& kernel, DType dtype, const LinearShape& shape, const uint8_t* weights,
                const Call& call);

}  // namespace billfish::cpu
