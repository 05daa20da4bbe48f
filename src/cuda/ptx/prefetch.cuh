#pragma once

namespace billfish::cuda::ptx {

// prefetch_to_l2 for one address in each lane. It too is safe before pdl_wait(), and empty before SM90.
__device__ __forceinline__ void prefetch_line_to_l2([[maybe_unused]] const void* address) {
#if __CUDA_ARCH__ >= 900
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

}  // namespace billfish::cuda::ptx
