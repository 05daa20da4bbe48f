// MXFP8's CPU decoder. simd.hpp decodes its e4m3 codes.
#pragma once

#include "formats/mxfp8/format.hpp"
#include "formats/simd.hpp"

namespace billfish::cpu {

template <typename Isa>
BILLFISH_INLINE typename Isa::Floats decode_scales(const Mxfp8::Step& step, int vector) {
  return decode_e8m0<Isa>(&step.scales[vector * kLanes<Isa>]);
}

}  // namespace billfish::cpu
