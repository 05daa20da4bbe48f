// Every billfish_gating, for a float on a GPU and for a vector of them on a CPU. A CPU includes it between
// BILLFISH_BEGIN_TARGET and BILLFISH_END_TARGET.
#pragma once

#include "formats/shape.hpp"

namespace billfish {

// `Math` has the type Floats, exponential(), divide(), and at_most() and at_least(), which keep a NaN.
template <typename Math>
struct Activate {
  using Floats = typename Math::Floats;

  BILLFISH_HOST_DEVICE static Floats times_sigmoid(Floats value, Floats logit) {
    return Math::divide(value, 1.0F + Math::exponential(-logit));
  }

  // limit * tanh(value / limit). Near 0 the closed form cancels, so the series takes over.
  BILLFISH_HOST_DEVICE static Floats soft_clamp(Floats value, float limit) {
    const Floats x = value * (1 / limit);
    const Floats square = x * x;
    const Floats series = value * (1.0F + square * (square * (2.0F / 15) - 1.0F / 3));
    return square < 0.01F ? series : times_sigmoid(Floats{} + 2 * limit, x + x) - limit;
  }

  // By Abramowitz and Stegun's 7.1.26, which gives erfc to 1.5e-7.
  BILLFISH_HOST_DEVICE static Floats gelu(Floats value) {
    const Floats z = (value < 0.0F ? -value : value) * 0.70710678F;
    const Floats t = Math::divide(Floats{} + 1.0F, 1.0F + 0.3275911F * z);
    const Floats series =
        t *
        (0.254829592F + t * (-0.284496736F + t * (1.421413741F + t * (-1.453152027F + t * 1.061405429F))));
    const Floats tail = 0.5F * series * Math::exponential(-z * z);
    return value * (value < 0.0F ? tail : 1.0F - tail);
  }

  // Without a gate, `gate` is not used.
  BILLFISH_HOST_DEVICE static Floats apply(const Activation& activation, Floats gate, Floats up) {
    const Gating& constants = activation.constants;
    const Floats g = Math::at_most(gate, constants.limit);
    const Floats u = Math::at_least(Math::at_most(up, constants.limit), -constants.limit);
    switch (activation.function) {
      case BILLFISH_SWIGLU_STEP:
        return Math::at_most(times_sigmoid(gate, gate), constants.limit) * u;
      case BILLFISH_GEGLU:
        return gelu(g) * u;
      case BILLFISH_GEGLU_TANH:  // (1 + tanh(x)) / 2 is sigmoid(2 * x)
        return times_sigmoid(g, g * (1.59576912F + 0.0713548163F * g * g)) * u;
      case BILLFISH_SITU:
        return times_sigmoid(soft_clamp(gate, constants.limit), gate) * soft_clamp(up, activation.up_limit);
      case BILLFISH_RELU2:
        return Math::at_least(up, 0) * Math::at_least(up, 0);
      default:
        return times_sigmoid(g, constants.slope * g) * (u + constants.up_offset);
    }
  }
};

}  // namespace billfish
