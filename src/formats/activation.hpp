// Every billfish_gating with its derivatives, for a float or a vector of them. The compiler drops a
// derivative that is not used. A CPU's GEMM includes this between BILLFISH_BEGIN_TARGET and
// BILLFISH_END_TARGET.
#pragma once

#include "formats/shape.hpp"

namespace billfish {

// Throws unless the gating has just the constants that it needs. `owner` names the caller's struct.
void check_activation(const char* owner, const ExpertsShape& shape);

// `Math` has the type Floats, exponential(), divide(), and at_most() and at_least(), which keep a NaN.
template <typename Math>
struct Activate {
  using Floats = typename Math::Floats;

  // A function's value and its derivative.
  struct Dual {
    Floats value;
    Floats slope;
  };

  BILLFISH_HOST_DEVICE static Floats constant(float value) { return Floats{} + value; }

  BILLFISH_HOST_DEVICE static Floats times_sigmoid(Floats value, Floats logit) {
    return Math::divide(value, 1.0F + Math::exponential(-logit));
  }

  BILLFISH_HOST_DEVICE static Dual times_sigmoid(Dual factor, Dual logit) {
    const Floats sigmoid = times_sigmoid(constant(1), logit.value);
    return {times_sigmoid(factor.value, logit.value),
            sigmoid * (factor.slope + (1.0F - sigmoid) * factor.value * logit.slope)};
  }

  BILLFISH_HOST_DEVICE static Dual at_most(Dual x, float limit) {
    return {Math::at_most(x.value, limit), x.value > limit ? Floats{} : x.slope};
  }

  // limit * tanh(x / limit). Near 0 the closed form cancels, so the series takes over.
  BILLFISH_HOST_DEVICE static Dual soft_clamp(Floats x, float limit) {
    const Floats y = x * (1 / limit);
    const Floats square = y * y;
    const Floats series = y * (1.0F + square * (square * (2.0F / 15) - 1.0F / 3));
    const Floats tanh = square < 0.01F ? series : times_sigmoid(constant(2), y + y) - 1.0F;
    return {limit * tanh, 1.0F - tanh * tanh};
  }

  // With Abramowitz and Stegun's formula 26.2.17 for the normal distribution's tail, which is within 1e-7.
  BILLFISH_HOST_DEVICE static Dual gelu(Dual argument) {
    const Floats x = argument.value;
    const Floats density = 0.39894228F * Math::exponential(-0.5F * x * x);
    const Floats t = Math::divide(constant(1), 1.0F + 0.2316419F * (x < 0.0F ? -x : x));
    const Floats tail =
        density * t *
        (0.31938153F + t * (-0.35656378F + t * (1.7814779F + t * (-1.8212560F + t * 1.3302744F))));
    const Floats below = x < 0.0F ? tail : 1.0F - tail;
    return {x * below, (below + x * density) * argument.slope};
  }

  // Every activation is a function of the gate times a function of the up.
  BILLFISH_HOST_DEVICE static Dual of_gate(billfish_gating function, const Activation& activation,
                                           Floats value) {
    constexpr float kTanhScale = 1.5957691F;  // 2 * sqrt(2 / pi), since (1 + tanh(x)) / 2 is sigmoid(2 * x)
    constexpr float kCubic = 0.044715F * kTanhScale;
    const Gating& constants = activation.constants;
    const Dual gate{value, constant(1)};
    const Dual g = at_most(gate, constants.limit);
    const Floats square = g.value * g.value;
    switch (function) {
      case BILLFISH_RELU2:
        return {constant(1), Floats{}};
      case BILLFISH_SITU:
        return times_sigmoid(soft_clamp(value, constants.limit), gate);
      case BILLFISH_SWIGLU_STEP:
        return at_most(times_sigmoid(gate, gate), constants.limit);
      case BILLFISH_GEGLU:
        return gelu(g);
      case BILLFISH_GEGLU_TANH:
        return times_sigmoid(
            g, Dual{g.value * (kTanhScale + kCubic * square), g.slope * (kTanhScale + 3 * kCubic * square)});
      default:
        return times_sigmoid(g, Dual{constants.slope * g.value, constants.slope * g.slope});
    }
  }

  BILLFISH_HOST_DEVICE static Dual of_up(billfish_gating function, const Activation& activation, Floats up) {
    if (function == BILLFISH_SITU) return soft_clamp(up, activation.up_limit);
    if (function == BILLFISH_RELU2) {
      const Floats positive = Math::at_least(up, 0);
      return {positive * positive, positive + positive};
    }
    const Gating& constants = activation.constants;
    const Floats clamped = Math::at_least(Math::at_most(up, constants.limit), -constants.limit);
    return {clamped + constants.up_offset, clamped == up ? constant(1) : Floats{}};
  }

  // Without a gate, `gate` is not used.
  BILLFISH_HOST_DEVICE static Floats apply(const Activation& activation, Floats gate, Floats up) {
    return of_gate(activation.function, activation, gate).value *
           of_up(activation.function, activation, up).value;
  }
};

}  // namespace billfish
