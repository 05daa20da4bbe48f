// MXFP4's CPU decoder. simd.hpp decodes its e2m1 codes.
#pragma once

#include "formats/mxfp4/format.hpp"
#include "formats/simd.hpp"

namespace billfish::cpu {

template <typename Isa>
BILLFISH_INLINE typename Isa::Floats decode_scales(const Mxfp4::Step& step, int vector) {
  return decode_e8m0<Isa>(&step.scales[vector * kLanes<Isa>]);
}

}  // namespace billfish::cpu
