// The activation between an expert's two projections.
#pragma once

#include "formats/activation.hpp"
#include "formats/simd.hpp"
#include "ops/gemm/cpu/target.hpp"

namespace billfish::cpu {

template <typename Isa>
struct Gate {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;

  // Both keep a NaN.
  BILLFISH_INLINE static Floats at_most(Floats values, float limit) {
    return values > limit ? splat<Floats>(limit) : values;
  }
  BILLFISH_INLINE static Floats at_least(Floats values, float limit) {
    return values < limit ? splat<Floats>(limit) : values;
  }

  // 2^n * e^r with |r| <= ln(2) / 2, where eight terms of the series are exact to fp32. Infinite from 88.4.
  BILLFISH_INLINE static Floats exponential(Floats powers) {
    constexpr float kRounder = 0x1.8p23F + 127;  // leaves the biased exponent in the low bits
    constexpr float kLn2High = 0x1.63p-1F;       // short, so that its products are exact
    constexpr auto kLn2Low = static_cast<float>(0.6931471805599453 - kLn2High);
    powers = at_least(at_most(powers, 89), -87);
    const Floats rounded = powers * 1.442695F + kRounder;
    const Floats whole = rounded - kRounder;
    const Floats rest = powers - whole * kLn2High - whole * kLn2Low;
    auto series = splat<Floats>(1.0F / 5040);
    for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
      series = Isa::multiply_add(series, rest, splat<Floats>(term));
    }
    return series * as<Floats>(as<Words>(rounded) << 23);
  }

  BILLFISH_INLINE static Floats divide(Floats dividend, Floats divisor) { return dividend / divisor; }

  static void apply(const Activation& activation, std::span<const PanelValues> acc, int columns, float* gated,
                    int64_t stride) {
    const int first_up = has_gate(activation.function) ? kHalfRows : 0;
    for (size_t input = 0; input < acc.size(); ++input) {
      for (int row = 0; row < columns; row += kLanes<Isa>) {
        store(Activate<Gate>::apply(activation, load<Floats>(&acc[input][row]),
                                    load<Floats>(&acc[input][first_up + row])),
              gated + input * stride + row);
      }
    }
  }
};

}  // namespace billfish::cpu
