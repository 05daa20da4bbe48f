#pragma once

namespace billfish::cuda::ptx {

// 1 / sqrt(value), to 2^-22. A subnormal counts as zero.
__device__ __forceinline__ float fast_rsqrt(float value) {
  float result;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

}  // namespace billfish::cuda::ptx
