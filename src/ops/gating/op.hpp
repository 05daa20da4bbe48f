// The activation between an expert's projections, with its gradients: billfish_apply_gating.
#pragma once

#include <billfish/gating.h>

#include "formats/shape.hpp"
#include "select/kernel.hpp"

namespace billfish {

struct GatingParams : billfish_gating_call {
  [[nodiscard]] ExpertsShape as_shape() const {
    return {.gating = gating, .limit = limit, .slope = slope, .up_limit = up_limit};
  }
  [[nodiscard]] BILLFISH_HOST_DEVICE int64_t up_column() const { return has_gate(gating) ? width : 0; }
  [[nodiscard]] BILLFISH_HOST_DEVICE int64_t columns() const { return up_column() + width; }
  [[nodiscard]] BILLFISH_HOST_DEVICE bool has_bias_for(int64_t row) const {
    return bias != nullptr && bias_rows[row] >= 0 && bias_rows[row] < biases;
  }
  [[nodiscard]] BILLFISH_HOST_DEVICE float weight_of(int64_t row) const {
    return weights == nullptr ? 1 : weights[row];
  }
};

namespace gating {

// A function's value and its derivative. Nothing here branches or calls libm, so loops over it vectorise.
struct Dual {
  float value;
  float slope;
};

// 2^n * e^r with |r| <= ln(2) / 2. It keeps a NaN, is 0 below -87.7 and infinite above 88.4.
BILLFISH_HOST_DEVICE float exponential(float power) {
  constexpr float kRounder = 0x1.8p23F + 127;  // leaves the biased exponent in the low bits
  power = power > 89 ? 89 : power;
  power = power < -88 ? -88 : power;
  const float rounded = power * 1.442695F + kRounder;
  const float r = power - (rounded - kRounder) * 0.6931472F;
  const float series =
      1 + r * (1 + r * (0.5F + r * (1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720))))));
  return series * float_from_bits(float_bits(rounded) << 23);
}

BILLFISH_HOST_DEVICE float logistic(float x) { return 1 / (1 + exponential(-x)); }

// x * sigmoid(inner), where `inner` is a function of x.
BILLFISH_HOST_DEVICE Dual times_sigmoid(float x, Dual inner) {
  const float sigmoid = logistic(inner.value);
  return {x * sigmoid, sigmoid + sigmoid * (1 - sigmoid) * x * inner.slope};
}

// With Abramowitz and Stegun's formula 26.2.17 for the normal distribution's tail, which is within 1e-7.
BILLFISH_HOST_DEVICE Dual gelu(float x) {
  const float density = 0.39894228F * exponential(-0.5F * x * x);
  const float t = 1 / (1 + 0.2316419F * (x < 0 ? -x : x));
  const float tail =
      density * t *
      (0.31938153F + t * (-0.35656378F + t * (1.7814779F + t * (-1.8212560F + t * 1.3302744F))));
  const float below = x < 0 ? tail : 1 - tail;
  return {x * below, below + x * density};
}

// limit * tanh(x / limit). Near 0 the sigmoid's form would cancel.
BILLFISH_HOST_DEVICE Dual soft_clamp(float x, float limit) {
  const float y = x / limit;
  const float tanh =
      y * y < 0.01F ? y * (1 + y * y * (-1.0F / 3 + y * y * (2.0F / 15))) : 2 * logistic(2 * y) - 1;
  return {limit * tanh, 1 - tanh * tanh};
}

// Every activation is a function of the gate times a function of the up.
template <billfish_gating kFunction>
BILLFISH_HOST_DEVICE Dual of_gate(const Activation& activation, float gate) {
  const float limit = activation.constants.limit;
  if constexpr (kFunction == BILLFISH_RELU2) {
    return {1, 0};
  } else if constexpr (kFunction == BILLFISH_SITU) {
    const Dual soft = soft_clamp(gate, limit);
    const float sigmoid = logistic(gate);
    return {soft.value * sigmoid, sigmoid * (soft.slope + soft.value * (1 - sigmoid))};
  } else if constexpr (kFunction == BILLFISH_SWIGLU_STEP) {
    const Dual silu = times_sigmoid(gate, {gate, 1});
    return {silu.value > limit ? limit : silu.value, silu.value > limit ? 0 : silu.slope};
  } else {
    constexpr float kTanhScale = 1.5957691F;  // 2 * sqrt(2 / pi)
    constexpr float kCubic = 0.044715F * kTanhScale;
    const float g = gate > limit ? limit : gate;
    const float slope = activation.constants.slope;
    const Dual result =
        kFunction == BILLFISH_GEGLU ? gelu(g)
        : kFunction == BILLFISH_GEGLU_TANH
            ? times_sigmoid(g, {g * (kTanhScale + kCubic * g * g), kTanhScale + 3 * kCubic * g * g})
            : times_sigmoid(g, {slope * g, slope});
    return {result.value, gate > limit ? 0 : result.slope};
  }
}

template <billfish_gating kFunction>
BILLFISH_HOST_DEVICE Dual of_up(const Activation& activation, float up) {
  if constexpr (kFunction == BILLFISH_RELU2) {
    const float positive = up < 0 ? 0 : up;
    return {positive * positive, 2 * positive};
  } else if constexpr (kFunction == BILLFISH_SITU) {
    return soft_clamp(up, activation.up_limit);
  } else {
    const float limit = activation.constants.limit;
    const float below = up > limit ? limit : up;
    const float clamped = below < -limit ? -limit : below;
    return {clamped + activation.constants.up_offset, clamped == up ? 1.0F : 0.0F};
  }
}

// Replaces `gate` and `up` with their gradients, and returns the activation, not yet weighted.
template <billfish_gating kFunction>
BILLFISH_HOST_DEVICE float differentiate(const Activation& activation, float gradient, float& gate,
                                         float& up) {
  const Dual left = of_gate<kFunction>(activation, gate);
  const Dual right = of_up<kFunction>(activation, up);
  gate = gradient * left.slope * right.value;
  up = gradient * left.value * right.slope;
  return left.value * right.value;
}

// Calls body<function>(). The two SwiGLUs differ only in their constants.
template <typename Body>
void with_function(billfish_gating function, const Body& body) {
  switch (function) {
    case BILLFISH_SWIGLU:
    case BILLFISH_SWIGLU_GPT_OSS:
      return body.template operator()<BILLFISH_SWIGLU>();
    case BILLFISH_SWIGLU_STEP:
      return body.template operator()<BILLFISH_SWIGLU_STEP>();
    case BILLFISH_GEGLU:
      return body.template operator()<BILLFISH_GEGLU>();
    case BILLFISH_GEGLU_TANH:
      return body.template operator()<BILLFISH_GEGLU_TANH>();
    case BILLFISH_SITU:
      return body.template operator()<BILLFISH_SITU>();
    case BILLFISH_RELU2:
      return body.template operator()<BILLFISH_RELU2>();
  }
}

}  // namespace gating

namespace ops {
struct ApplyGating : select::Operation<GatingParams> {
  static constexpr const char* kName = "gating";
  static std::span<const select::Kernel<ApplyGating>> kernels();
  static void samples(select::Samples<Params>& samples);
};
}  // namespace ops

namespace cpu {
void run_gating(const GatingParams& params);
}

namespace cuda {
void launch_gating(const Stream& stream, size_t tile, const GatingParams& params);
}

}  // namespace billfish
