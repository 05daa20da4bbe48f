// The layers' own float64 activation, differentiated by central differences.
#include <cmath>

#include "formats/random_weights.hpp"
#include "ops/gating/op.hpp"
#include "ops/moe/op.hpp"
#include "select/samples.hpp"

namespace billfish {
namespace {

void check_gating_sample(select::Samples<GatingParams>& samples, GatingParams params) {
  constexpr double kStep = 1e-7;
  const std::vector<float> weights{0.75F, -2};
  const std::vector<int32_t> bias_rows{1, 0};
  params.rows = params.biases = 2;
  const DType narrow = params.dtype == BILLFISH_F32 ? BILLFISH_F16 : params.dtype;
  const auto random = [&](int64_t columns, uint64_t seed) {
    return reference::random_normal(params.rows * columns, narrow, seed, 1.5F);
  };
  const auto floats = [&](const std::vector<double>& wide) {
    return samples.input(std::vector<float>(wide.begin(), wide.end()));
  };
  const auto upload = [&](const std::vector<uint16_t>& bits) -> const void* {
    if (params.dtype == BILLFISH_F32) return floats(reference::widen(bits, narrow));
    return samples.input(bits);
  };
  const auto input_bits = random(params.columns(), 1);
  const auto gradient_bits = random(params.width, 2);
  const std::vector<double> input = reference::widen(input_bits, narrow);
  const std::vector<double> gradient = reference::widen(gradient_bits, narrow);
  const std::vector<double> bias = reference::widen(random(params.columns(), 3), narrow);

  const ExpertsShape shape = params.as_shape();
  const auto gated = [&](double gate, double up) {
    return reference::gated(shape, gate, up, 1, reference::Arithmetic::kExact);
  };
  std::vector<double> output(gradient.size());
  std::vector<double> input_gradient(input.size());
  std::vector<double> weights_gradient(params.rows);
  for (int64_t i = 0; i < std::ssize(output); ++i) {
    const int64_t row = i / params.width;
    const int64_t place = row * params.columns() + i % params.width;
    const int64_t bias_place = bias_rows[row] * params.columns() + i % params.width;
    const double gate = input[place] + bias[bias_place];
    const double up = input[place + params.up_column()] + bias[bias_place + params.up_column()];
    const double factor = gradient[i] * weights[row] / (2 * kStep);
    output[i] = weights[row] * gated(gate, up);
    weights_gradient[row] += gradient[i] * gated(gate, up);
    input_gradient[place] = factor * (gated(gate + kStep, up) - gated(gate - kStep, up));
    input_gradient[place + params.up_column()] = factor * (gated(gate, up + kStep) - gated(gate, up - kStep));
  }

  const auto rounded = [&](const char* name, const std::vector<double>& expected) {
    const double relative = params.dtype == BILLFISH_BF16  ? 0x1p-8
                            : params.dtype == BILLFISH_F16 ? 0x1p-11
                                                           : 0;
    std::vector<double> tolerances(expected.size());
    std::ranges::transform(expected, tolerances.begin(),
                           [&](double value) { return std::abs(value) * relative + 1e-4; });
    return samples.output(name, params.dtype, expected, tolerances);
  };
  params.input = upload(input_bits);
  params.bias = floats(bias);
  params.bias_rows = samples.input(bias_rows);
  params.weights = samples.input(weights);
  params.output = rounded("output", output);
  params.output_gradient = upload(gradient_bits);
  params.input_gradient = rounded("input_gradient", input_gradient);
  params.weights_gradient =
      static_cast<float*>(samples.output("weights_gradient", BILLFISH_F32, weights_gradient, 2e-3));
  samples.check(params);

  // A forward pass without biases or weights.
  for (int64_t i = 0; i < std::ssize(output); ++i) {
    const int64_t place = i / params.width * params.columns() + i % params.width;
    output[i] = gated(input[place], input[place + params.up_column()]);
  }
  params.input = upload(input_bits);
  params.output = rounded("output", output);
  params.bias = params.weights = nullptr;
  params.output_gradient = nullptr;
  samples.check(params);
}

}  // namespace

void ops::ApplyGating::samples(select::Samples<Params>& samples) {
  constexpr std::array kTypes{BILLFISH_BF16, BILLFISH_F16, BILLFISH_F32};
  for (int function = BILLFISH_SWIGLU; function <= BILLFISH_RELU2; ++function) {
    // No sum of the samples is at this limit. The first row is too long for one pass of any kernel.
    check_gating_sample(samples, {{.device = samples.device(),
                                   .gating = static_cast<billfish_gating>(function),
                                   .limit = function == BILLFISH_RELU2 ? 0 : 2.3F,
                                   .up_limit = function == BILLFISH_SITU ? 5.0F : 0,
                                   .dtype = kTypes[function % 3],
                                   .width = function == 0 ? 1040 : 80}});
  }
}

}  // namespace billfish
