// The instructions that a whole warp executes together.
#pragma once

#include <cstdint>

#include "format/dtype.hpp"

namespace billfish::gpu_model {

// Only the full mask is modelled.
void synchronize_warp(uint32_t mask);
uint64_t shuffle(uint32_t mask, uint64_t value, int source_lane);
uint32_t ballot(uint32_t mask, bool vote);
uint32_t reduce_max(uint32_t mask, uint32_t value);

void load_matrices(uint32_t (&fragments)[4], uint32_t row_address);

// m16n8k16. Each sum is rounded once, to nearest; a tensor core may differ in the last bits.
void mma(DType type, float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

}  // namespace billfish::gpu_model
