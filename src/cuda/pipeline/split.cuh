// Fp32 weights on bf16 tensor cores.
#pragma once

#include "cuda/ptx/math.cuh"

namespace billfish::cuda {

// Two floats as the sum of two bf16 pairs, which keeps 17 bits of each where TF32 would keep 11.
__device__ __forceinline__ void split_into_bf16(float first, float second, uint32_t& rounded,
                                                uint32_t& rest) {
  rounded = ptx::round_to_pair<BILLFISH_BF16>(first, second);
  rest = ptx::round_to_pair<BILLFISH_BF16>(first - ptx::widen_half<BILLFISH_BF16>(rounded, 0),
                                           second - ptx::widen_half<BILLFISH_BF16>(rounded, 1));
}

}  // namespace billfish::cuda
