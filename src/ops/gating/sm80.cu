// The activation and its gradients, in one pass over memory.
//
// Tile:     a row.
// Warps:    four. Each thread takes eight neighbouring columns at a time.
// Barriers: a __syncthreads() at the end, after which the warps' shares of the weight's gradient are added.
#include <cmath>

#include "cuda/pipeline/floats.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/gating/op.hpp"

namespace billfish::cuda {
namespace {

constexpr int kGatingWarps = 4;

struct GatingArguments {
  GatingParams params;
  Activation activation;
};

struct WarpSums {
  float of_warp[kGatingWarps];
};

template <billfish_gating kFunction>
__global__ void __launch_bounds__(kGatingWarps* kWarp)
    gating_kernel(const __grid_constant__ GatingArguments arguments) {
  const GatingParams& params = arguments.params;
  const int64_t row = block_index();
  const bool is_backward = params.output_gradient != nullptr;
  ptx::pdl_wait();
  const float weight = params.weight_of(row);
  const float* bias =
      params.has_bias_for(row) ? params.bias + params.bias_rows[row] * params.columns() : nullptr;
  const auto load = [&](int64_t column, float(&values)[8]) {
    load_eight(params.input, params.dtype, row * params.columns() + column, values);
    if (params.bias == nullptr) return;
    float added[8] = {NAN, NAN, NAN, NAN, NAN, NAN, NAN, NAN};
    if (bias != nullptr) load_eight(bias, BILLFISH_F32, column, added);
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] += added[i];
  };

  float sum = 0;
  for (int column = thread_index() * 8; column < params.width; column += kGatingWarps * kWarp * 8) {
    float gate[8] = {};
    float up[8];
    float gradient[8] = {};
    if (has_gate(kFunction)) load(column, gate);
    load(params.up_column() + column, up);
    if (is_backward) load_eight(params.output_gradient, params.dtype, row * params.width + column, gradient);
    float output[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float gated =
          gating::differentiate<kFunction>(arguments.activation, gradient[i] * weight, gate[i], up[i]);
      sum += gradient[i] * gated;
      output[i] = gated * weight;
    }
    if (params.output != nullptr)
      store_eight(params.output, params.dtype, row * params.width + column, output);
    if (!is_backward) continue;
    const int64_t first = row * params.columns() + column;
    if (has_gate(kFunction)) store_eight(params.input_gradient, params.dtype, first, gate);
    store_eight(params.input_gradient, params.dtype, first + params.up_column(), up);
  }
  if (!is_backward) return;

  float(&sums)[kGatingWarps] = ptx::shared_storage<WarpSums>().of_warp;
  sum = warp_reduce(sum, [](float a, float b) { return a + b; });
  if (lane_index() == 0) sums[thread_index() / kWarp] = sum;
  __syncthreads();
  if (thread_index() == 0) params.weights_gradient[row] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

}  // namespace

void launch_gating(const Stream& stream, size_t /*tile*/, const GatingParams& params) {
  const GatingArguments arguments{params, activation_of(params.as_shape(), false)};
  const Grid grid{.blocks = params.rows,
                  .threads = kGatingWarps * kWarp,
                  .shared_bytes = sizeof(WarpSums),
                  .needs_l1 = true};
  gating::with_function(params.gating, [&]<billfish_gating kFunction>() {
    launch<gating_kernel<kFunction>>(stream, grid, arguments);
  });
}

}  // namespace billfish::cuda
