#include "core/boundary.hpp"
#include "core/call_checks.hpp"
#include "core/struct_size.hpp"
#include "cuda/runtime/buffer.hpp"
#include "ops/gating/op.hpp"
#include "select/run.hpp"

namespace billfish {
namespace {

void apply_checked_gating(const GatingParams& params) {
  check_named_device("call.device", params.device);
  check_activation("call", params.as_shape());
  require_dtype("call.dtype", params.dtype, {BILLFISH_BF16, BILLFISH_F16, BILLFISH_F32});
  require_range("call.rows", params.rows, 0, kMaxDirectRows);
  check_depth("call.width", params.width, kLeastKMultiple);
  if (params.rows == 0) return;
  const bool has_bias = params.bias != nullptr;
  const bool is_backward = params.output_gradient != nullptr;
  if (has_bias) require_range("call.biases", params.biases, 1, kMaxExperts);

  const auto rows_of = [&](const char* name, const void* array, bool is_used, int64_t values, DType dtype) {
    if (is_used) require_aligned(name, array, row_alignment_on(params.device, dtype_bytes(dtype)));
    return Region(name, is_used ? array : nullptr, values * dtype_bytes(dtype));
  };
  const auto one_each = [&](const char* name, const void* array, bool is_used) {
    return is_used ? check_array(name, array, params.rows, 4) : Region(name, nullptr, 0);
  };
  const int64_t inputs = params.rows * params.columns();
  const int64_t outputs = params.rows * params.width;
  const Region input = rows_of("call.input", params.input, true, inputs, params.dtype);
  const std::initializer_list<Region> read = {
      rows_of("call.bias", params.bias, has_bias, params.biases * params.columns(), BILLFISH_F32),
      one_each("call.bias_rows", params.bias_rows, has_bias),
      one_each("call.weights", params.weights, params.weights != nullptr),
      rows_of("call.output_gradient", params.output_gradient, is_backward, outputs, params.dtype)};
  const Region output =
      rows_of("call.output", params.output, params.output != nullptr, outputs, params.dtype);
  const Region input_gradient =
      rows_of("call.input_gradient", params.input_gradient, is_backward, inputs, params.dtype);
  const Region weights_gradient = one_each("call.weights_gradient", params.weights_gradient, is_backward);
  for (const Region* written : {&output, &input_gradient, &weights_gradient}) written->require_apart(read);
  output.require_apart({input, input_gradient, weights_gradient});
  weights_gradient.require_apart({input, input_gradient});
  if (params.input_gradient != params.input) input_gradient.require_apart({input});

  const Device& device = select::device_of(params.device);
  const cuda::DeviceScope scope(device);
  require_reachable(device, params.stream, read);
  require_reachable(device, params.stream, {input, output, input_gradient, weights_gradient});
  select::run<ops::ApplyGating>({device, params.stream}, params);
}

}  // namespace
}  // namespace billfish

billfish_status billfish_apply_gating(const billfish_gating_call* call) {
  using namespace billfish;
  return profiled(__func__, [&] { apply_checked_gating({read_struct("call", call)}); });
}
