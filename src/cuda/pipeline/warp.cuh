#pragma once

#include <cstdint>

#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/sizes.hpp"

namespace billfish::cuda {

inline constexpr uint32_t kAllLanes = 0xFFFFFFFFU;

__device__ __forceinline__ int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int block_index() { return static_cast<int>(blockIdx.x); }
__device__ __forceinline__ int block_threads() { return static_cast<int>(blockDim.x); }
__device__ __forceinline__ int lane_index() { return static_cast<int>(threadIdx.x % kWarp); }

// Lane 0's value. The shuffle shows ptxas that it is warp-uniform, so it can use a uniform register.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

__device__ __forceinline__ const uint8_t* uniform(const uint8_t* pointer) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): only integers can be shuffled
  return reinterpret_cast<const uint8_t*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(pointer), 0));
}

// thread_index(), in a way that keeps what follows from it out of the registers of enclosing loops.
__device__ __forceinline__ int fresh_thread_index() { return static_cast<int>(ptx::opaque(threadIdx.x)); }

__device__ __forceinline__ int warp_index() { return uniform(thread_index() / kWarp); }

// A butterfly reduction, so every lane gets the same bits.
template <typename T, typename Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Bit i is `low` of lane i, and bit 32 + i is its `high`.
__device__ __forceinline__ uint64_t ballot_64(bool low, bool high) {
  const uint64_t low_bits = __ballot_sync(kAllLanes, low);
  return low_bits | uint64_t{__ballot_sync(kAllLanes, high)} << kWarp;
}

}  // namespace billfish::cuda
