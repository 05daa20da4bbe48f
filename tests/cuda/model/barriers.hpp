// Hopper's transaction barriers, which lie in shared memory, and the numbered barriers of part of a block.
#pragma once

#include <cstdint>

namespace billfish::gpu_model {

// For a new block.
void reset_barriers();

void initialize_barrier(uint32_t address, int arrivals);
// A phase is complete when all have arrived and the bytes announced (positive) and landed (negative) cancel.
void update_barrier(uint32_t address, int arrivals, int64_t bytes);
void wait_for_phase(uint32_t address, uint32_t parity);

void meet_threads(int barrier, int threads);

}  // namespace billfish::gpu_model
