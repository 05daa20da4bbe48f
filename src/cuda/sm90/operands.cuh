// What both main loops need to hand operands to wgmma.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/shared.cuh"

namespace billfish::cuda::sm90 {

// A shared address as a descriptor holds it: in chunks, and without the block's place in a cluster.
__device__ __forceinline__ uint32_t wgmma_place(uint32_t address) {
  return address % (1 << 18) / kChunkBytes;
}

template <int kWidth>
__device__ __forceinline__ void hold_sums(float* sums) {
#pragma unroll
  for (int i = 0; i < kWidth / 2; ++i) ptx::hold(sums[i]);
}

}  // namespace billfish::cuda::sm90
