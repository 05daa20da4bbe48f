// INT4's CPU decoders.
#pragma once

#include "formats/int4/format.hpp"
#include "formats/simd.hpp"

namespace billfish::cpu {

// With its top bit flipped a code is in two's complement, and an arithmetic shift extends its sign.
template <typename Isa>
BILLFISH_INLINE void decode_weights(const Int4::Step& step, int run, int place, int vector,
                                    typename Isa::Floats* to) {
  const auto words = load<typename Isa::Words>(&step.codes[run][vector * kLanes<Isa>]) ^ 0x88888888U;
  BILLFISH_UNROLL
  for (int i = 0; i < Int4::Step::kPlacesAtOnce; ++i) {
    const auto at_top = as<typename Isa::Ints>(words << (28 - 4 * column_at(place + i)));
    to[i] = __builtin_convertvector(at_top >> 28, typename Isa::Floats);
  }
}

template <typename Isa>
BILLFISH_INLINE typename Isa::Floats decode_scales(const Int4::Step& step, int vector) {
  return load<typename Isa::Floats>(&step.scales[vector * kLanes<Isa>]);
}

template <typename Isa>
BILLFISH_INLINE typename Isa::Bytes decode_integers(const Int4::Step& /*step*/, typename Isa::Bytes codes) {
  return codes + static_cast<uint8_t>(Isa::kBias - kInt4Zero);
}

}  // namespace billfish::cpu
