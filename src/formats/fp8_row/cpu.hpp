// The CPU decoder of FP8 by rows. simd.hpp decodes its e4m3 codes, and its scales wait for the finished sums.
#pragma once

#include "formats/fp8_row/format.hpp"
#include "formats/simd.hpp"

namespace billfish::cpu {

template <typename Isa>
BILLFISH_INLINE typename Isa::Floats decode_scales(const Fp8Row::Step& /*step*/, int /*vector*/) {
  return splat<typename Isa::Floats>(1.0F);
}

}  // namespace billfish::cpu
