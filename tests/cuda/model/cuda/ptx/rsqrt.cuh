// The host model of src/cuda/ptx/rsqrt.cuh.
#pragma once

#include "cuda/ptx/math.cuh"

namespace billfish::cuda::ptx {

inline float fast_rsqrt(float value) { return 1 / std::sqrt(gpu_model::flush_subnormal(value)); }

}  // namespace billfish::cuda::ptx
