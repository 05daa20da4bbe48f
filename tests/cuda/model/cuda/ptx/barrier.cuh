// The host model of src/cuda/ptx/barrier.cuh.
#pragma once

#include <cstdint>

#include "cuda/model/barriers.hpp"
#include "cuda/ptx/memory.cuh"

namespace billfish::cuda::ptx {

inline void initialize_barrier(uint32_t barrier, int arrivals) {
  gpu_model::initialize_barrier(barrier, arrivals);
}

inline void fence_async_proxy() {}

inline void arrive(uint32_t barrier) { gpu_model::update_barrier(barrier, 1, 0); }

inline void arrive_expecting(uint32_t barrier, uint32_t bytes) {
  gpu_model::update_barrier(barrier, 1, bytes);
}

inline void arrive_after_copies(uint32_t barrier) {
  wait_for_all_copies();
  arrive(barrier);
}

inline void wait_for_phase(uint32_t barrier, uint32_t parity) { gpu_model::wait_for_phase(barrier, parity); }

// Not lane 0, which the instruction does not promise.
inline bool elect_one() {
  __syncwarp();
  return threadIdx.x % gpu_model::kLanes == 5;
}

inline void copy_bulk(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier, uint64_t /*policy*/) {
  gpu_model::copy_bulk(to, from, bytes);
  gpu_model::update_barrier(barrier, 0, -int64_t{bytes});
}

inline void synchronize_threads(int barrier, int threads) { gpu_model::meet_threads(barrier, threads); }

template <int kRegisters>
void give_up_registers() {}

template <int kRegisters>
void take_registers() {}

}  // namespace billfish::cuda::ptx
