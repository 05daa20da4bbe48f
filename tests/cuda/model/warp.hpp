// The instructions that move data between the lanes of a warp.
#pragma once

#include <cstdint>

namespace billfish::gpu_model {

// Only the full mask is modelled.
void synchronize_warp(uint32_t mask);
uint64_t shuffle(uint32_t mask, uint64_t value, int source_lane);
uint32_t ballot(uint32_t mask, bool vote);
uint32_t reduce_max(uint32_t mask, uint32_t value);

void ldmatrix_x4(uint32_t (&fragments)[4], uint32_t row_address);
uint32_t movmatrix(uint32_t pair);

}  // namespace billfish::gpu_model
