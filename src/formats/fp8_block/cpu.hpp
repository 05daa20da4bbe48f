// Block FP8's CPU decoder. simd.hpp decodes its e4m3 codes.
#pragma once

#include "formats/fp8_block/format.hpp"
#include "formats/simd.hpp"

namespace billfish::cpu {

template <typename Isa>
BILLFISH_INLINE typename Isa::Floats decode_scales(const Fp8Block::Step& step, int vector) {
  return splat<typename Isa::Floats>(step.scales[vector * kLanes<Isa> / kHalfRows]);
}

}  // namespace billfish::cpu
