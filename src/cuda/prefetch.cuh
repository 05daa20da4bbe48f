#pragma once

#include "cuda/dependence.hpp"
#include "cuda/ptx/memory.cuh"
#include "cuda/warp.cuh"

namespace billfish::cuda {

// This block's part. All threads call it, before they wait for the kernel before.
__device__ __forceinline__ void prefetch_share(const Prefetch& prefetch) {
  if (prefetch.bytes == 0 || thread_index() != 0) return;
  constexpr uint32_t kPiece = 16 * 1024;
  for (uint64_t offset = uint64_t{blockIdx.x} * kPiece; offset < prefetch.bytes;
       offset += uint64_t{gridDim.x} * kPiece) {
    ptx::prefetch_to_l2(prefetch.from + offset, min(kPiece, prefetch.bytes - static_cast<uint32_t>(offset)));
  }
}

}  // namespace billfish::cuda
