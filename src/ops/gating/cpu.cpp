#include <cmath>

#include "cpu/clones.hpp"
#include "cpu/floats.hpp"
#include "cpu/threads.hpp"
#include "ops/gating/op.hpp"

namespace billfish::cpu {
namespace {

constexpr int kGatedColumns = 256;  // at a time

void load_with_bias(const GatingParams& params, int64_t row, int64_t column, int count, float* values) {
  load_floats(params.input, params.dtype, row * params.columns() + column, count, values);
  if (params.has_bias_for(row)) {
    const float* bias = params.bias + params.bias_rows[row] * params.columns() + column;
    for (int i = 0; i < count; ++i) values[i] += bias[i];
  } else if (params.bias != nullptr) {
    std::fill_n(values, count, NAN);
  }
}

BILLFISH_FOR_EACH_WIDTH void gate_row(const GatingParams& params, const Activation activation, int64_t row) {
  const float weight = params.weight_of(row);
  const bool is_backward = params.output_gradient != nullptr;
  float gate[kGatedColumns] = {};
  float up[kGatedColumns];
  float gradient[kGatedColumns] = {};
  float gated[kGatedColumns];
  float weight_gradient = 0;
  for (int64_t column = 0; column < params.width; column += kGatedColumns) {
    const auto count = static_cast<int>(std::min<int64_t>(kGatedColumns, params.width - column));
    if (has_gate(params.gating)) load_with_bias(params, row, column, count, gate);
    load_with_bias(params, row, params.up_column() + column, count, up);
    if (is_backward)
      load_floats(params.output_gradient, params.dtype, row * params.width + column, count, gradient);
    gating::with_function(params.gating, [&]<billfish_gating kFunction>() {
      for (int i = 0; i < count; ++i)
        gated[i] = gating::differentiate<kFunction>(activation, gradient[i] * weight, gate[i], up[i]);
    });
    if (is_backward) {
      weight_gradient += dot_product(gradient, gated, count);
      const int64_t first = row * params.columns() + column;
      if (has_gate(params.gating)) store_floats(params.input_gradient, params.dtype, first, count, gate);
      store_floats(params.input_gradient, params.dtype, first + params.up_column(), count, up);
    }
    if (params.output == nullptr) continue;
    for (int i = 0; i < count; ++i) gated[i] *= weight;
    store_floats(params.output, params.dtype, row * params.width + column, count, gated);
  }
  if (is_backward) params.weights_gradient[row] = weight_gradient;
}

}  // namespace

void run_gating(const GatingParams& params) {
  constexpr int kWorkForValue = 16;  // in multiply-adds
  const Activation activation = activation_of(params.as_shape(), false);
  parallel_for(
      threads_for(params.rows * params.width * kWorkForValue), params.rows,
      [&](int64_t row) { gate_row(params, activation, row); }, grain_for(params.width));
}

}  // namespace billfish::cpu
