// What each format's dequant.cuh shares. A dequant turns packed blocks in shared memory into MMA fragments in
// registers, and every weight that it gives is exact.
//
// It serves one lane, for kAtoms neighbouring MMA atoms: `load` a packed block, then for each of its halves
// of 32 k `load_block`, and `dequantize` each atom's two fragments. Where 16 bits cannot hold a weight times
// its scale (kScalesAccumulators), the caller does `load_factors` and multiplies that half's fp32
// accumulators by `factor` instead. The epilogue multiplies every accumulator by kLastFactor. Under
// kTypedScales, the caller starts with `use_scale_types`.
#pragma once

#include "cuda/ptx/math.cuh"
#include "cuda/ptx/memory.cuh"
#include "formats/packed.hpp"

namespace billfish::cuda {

using Fragment = uint32_t[4];

// Where a kernel has copied one atom's codes, and its packed block's scales, in place of the whole block.
struct LoneAtom {
  uint32_t codes;
  uint32_t scales;
};

// A kernel's source includes the dequant.cuh of each format that it names here.
template <billfish_format kFormat, DType kType, int kAtoms>
using DequantFor = typename PackedFor<kFormat>::template Dequant<kType, kAtoms>;

// Whether a dequant is an A8 kernel's fallback, for weights whose scales do not fuse.
template <typename Dequant>
inline constexpr bool kStandsIn = requires {
  Dequant::kStandsIn;
};

template <typename Dequant>
inline constexpr bool kServesA8 = kIsA8<typename Dequant::Packed> || kStandsIn<Dequant>;

// Multiplies an atom's bf16 fragments by a pair, which has a factor for each of a lane's two rows.
__device__ __forceinline__ void scale_fragments(Fragment (&fragments)[2], uint32_t factors) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    uint32_t& pair = fragments[i / 4][i % 4];
    pair = i % 2 == 0 ? ptx::scale_pair<BILLFISH_BF16, 0>(pair, factors)
                      : ptx::scale_pair<BILLFISH_BF16, 1>(pair, factors);
  }
}

// From a pair of unpack_e2m1. Moving the magnitudes up three bits gives fp16 values times 2^-14.
__device__ __forceinline__ uint32_t e2m1_pair_as_f16(uint32_t pair) {
  return pair + (pair & 0x01C001C0U) * 7;
}

}  // namespace billfish::cuda
