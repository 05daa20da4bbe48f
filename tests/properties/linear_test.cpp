#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "properties/layouts.hpp"

namespace billfish::testing {
namespace {

reference::OwnedMatrix draw_weight(bool bias) {
  const Encoding encoding = draw_encoding();
  const Projection projection{encoding, draw("features", 1, 200), draw_depth("k", encoding, 416), false,
                              bias};
  const uint64_t seed = draw_seed();
  return reference::random_matrix(projection, seed, draw_scales_dtype());
}

Bits linear_output(const reference::OwnedMatrix& weight, const billfish_options& options, const Bits& input,
                   Spacing spacing = {}) {
  Layer layer = Layer::linear({.features = weight.features,
                               .k = weight.k,
                               .encoding = weight.encoding,
                               .bias = weight.bias.empty() ? 0 : 1},
                              options);
  SpacedMatrices matrices(spacing);
  layer.prepare_linear(matrices.add(weight));
  return output_of(layer, input, spacing);
}

// Every block gets a scale of its own, from as wide a range as keeps a weight among bf16's normal numbers.
void scatter_scales(reference::OwnedMatrix& weight) {
  const bool f16 = weight.scales_dtype == BILLFISH_F16;
  const int64_t most = f16 ? 15 : 100;
  const int64_t least = draw("least exponent", f16 ? -24 : -100, most);
  const int64_t spread = draw("exponents", 1, most + 1 - least);
  std::mt19937_64 random(draw_seed());
  const auto any_scale = [&] {
    const float significand = 1 + static_cast<float>(random() % 128) / 128;
    return std::ldexp(significand, static_cast<int>(least + static_cast<int64_t>(random() % spread)));
  };
  for (int64_t index = 0; index < std::ssize(weight.scales) / dtype_bytes(weight.scales_dtype); ++index) {
    if (weight.scales_dtype == BILLFISH_E4M3) {
      weight.scales[index] = random() % 0x7F;  // zero and subnormals too
    } else if (weight.scales_dtype == BILLFISH_E8M0) {
      weight.scales[index] = 127 + std::ilogb(any_scale());
    } else {
      store_float(weight.scales.data(), weight.scales_dtype, index, any_scale());
    }
  }
  for (float& global : weight.global_scale) global = any_scale();
}

TEST(LinearProperty, AnyShapeMatchesTheOracle) {
  check_property([] {
    const reference::OwnedMatrix weight = draw_weight(draw_flag("bias"));
    const billfish_options common = draw_options();
    const Bits input = reference::random_normal(draw("tokens", 0, 40) * weight.k, common.dtype, 1);
    const Spacing spacing = draw_spacing();
    const auto expected =
        reference::linear(weight.encoding, weight.view(), reference::widen(input, common.dtype));
    for (const billfish_options& options : on_each_backend(common)) {
      demand_close(reference::widen(linear_output(weight, options, input, spacing), options.dtype), expected,
                   weight.features, reference::kGemmTolerance, options.backend);
    }
  });
}

TEST(LinearProperty, StridesAndAlignmentChangeNoBit) {
  check_property([] {
    const reference::OwnedMatrix weight = draw_weight(draw_flag("bias"));
    billfish_options common = draw_options();
    common.activations = draw_one(
        "activations", {BILLFISH_ACTIVATIONS_EXACT, BILLFISH_ACTIVATIONS_FP8, BILLFISH_ACTIVATIONS_INT8});
    const Bits input = reference::random_normal(draw("tokens", 1, 20) * weight.k, common.dtype, 1);
    const Spacing spacing = draw_spacing();
    for (const billfish_options& options : on_each_backend(common)) {
      demand(linear_output(weight, options, input, spacing) == linear_output(weight, options, input),
             options.backend);
    }
  });
}

// A token with a single 1 reads out a column, so that a small weight cannot hide beside large ones.
TEST(LinearProperty, EachWeightGetsItsOwnScale) {
  check_property([] {
    reference::OwnedMatrix weight = draw_weight(false);
    scatter_scales(weight);
    billfish_options common = draw_options();
    common.dtype = BILLFISH_BF16;
    const int64_t tokens = draw("tokens", 1, 20);
    Bits input(tokens * weight.k);
    for (int64_t token = 0; token < tokens; ++token) {
      input[token * weight.k + draw("column", 0, weight.k - 1)] = float_to_bf16(1);
    }
    const auto expected =
        reference::linear(weight.encoding, weight.view(), reference::widen(input, common.dtype));
    for (const billfish_options& options : on_each_backend(common)) {
      demand_close(reference::widen(linear_output(weight, options, input), options.dtype), expected, 1,
                   reference::kGemmTolerance, options.backend);
    }
  });
}

}  // namespace
}  // namespace billfish::testing
