// What nvcc declares by itself. The build includes this before each kernel source.
#pragma once

#include <math.h>  // NOLINT(modernize-deprecated-headers): kernels use the global names

#include <bit>
#include <cstdint>
#include <cstring>
#include <utility>

#include "cuda/model/block.hpp"
#include "cuda/model/warp.hpp"

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

inline constexpr const auto& threadIdx = billfish::gpu_model::position.thread;
inline constexpr const auto& blockIdx = billfish::gpu_model::position.block;
inline constexpr const auto& blockDim = billfish::gpu_model::position.threads;
inline constexpr const auto& gridDim = billfish::gpu_model::position.blocks;

template <typename T>
T min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
T max(T a, T b) {
  return a < b ? b : a;
}

inline int __popcll(unsigned long long bits) { return std::popcount(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }

inline uint32_t __vmaxu2(uint32_t a, uint32_t b) {
  return max(a >> 16, b >> 16) << 16 | max(a & 0xFFFFU, b & 0xFFFFU);
}
