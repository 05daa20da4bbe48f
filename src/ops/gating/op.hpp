// The activation between an expert's projections, with its gradients: billfish_apply_gating.
#pragma once

#include <billfish/gating.h>

#include "formats/activation.hpp"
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

// Nothing here branches or calls libm, so a CPU's loops over it vectorise.
struct PlainMath {
  using Floats = float;

  BILLFISH_HOST_DEVICE static float at_most(float a, float limit) { return a > limit ? limit : a; }
  BILLFISH_HOST_DEVICE static float at_least(float a, float limit) { return a < limit ? limit : a; }
  BILLFISH_HOST_DEVICE static float divide(float a, float b) { return a / b; }

  // 2^n * e^r with |r| <= ln(2) / 2. It keeps a NaN, is 0 below -87.7 and infinite above 88.4.
  BILLFISH_HOST_DEVICE static float exponential(float power) {
    constexpr float kRounder = 0x1.8p23F + 127;  // leaves the biased exponent in the low bits
    power = at_least(at_most(power, 89), -88);
    const float rounded = power * 1.442695F + kRounder;
    const float r = power - (rounded - kRounder) * 0.6931472F;
    const float series =
        1 + r * (1 + r * (0.5F + r * (1.0F / 6 + r * (1.0F / 24 + r * (1.0F / 120 + r * (1.0F / 720))))));
    return series * float_from_bits(float_bits(rounded) << 23);
  }
};

// Replaces `gate` and `up` with their gradients, and returns the activation, not yet weighted.
template <billfish_gating kFunction>
BILLFISH_HOST_DEVICE float differentiate(const Activation& activation, float gradient, float& gate,
                                         float& up) {
  const auto left = Activate<PlainMath>::of_gate(kFunction, activation, gate);
  const auto right = Activate<PlainMath>::of_up(kFunction, activation, up);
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
