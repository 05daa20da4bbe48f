// A MoE layer's experts, as matrices. Only headers are read.
#pragma once

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/tensor.hpp"

namespace billfish::checkpoint {

// A MoE layer without its router, checked against the config. `biases` gets the tensors that hold biases.
MoeLayer find_experts(const Checkpoint& checkpoint, int layer, std::vector<const Tensor*>& biases);

// `bias` holds one number for each row.
void attach_bias(Matrix& matrix, const Tensor& bias);

}  // namespace billfish::checkpoint
