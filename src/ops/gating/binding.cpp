// The tensor binding of billfish_apply_gating. The input's gradient replaces the input.
#include "core/tensor_binding.hpp"
#include "ops/gating/op.hpp"

namespace billfish::binding {
namespace {

void apply_gating(Arguments& arguments) {
  const Tensor input = arguments.tensor("input");
  const Tensor bias = arguments.optional_tensor("bias");
  const Tensor bias_rows = arguments.optional_tensor("bias_rows");
  const Tensor weights = arguments.optional_tensor("weights");
  const Tensor output = arguments.optional_tensor("output");
  const Tensor output_gradient = arguments.optional_tensor("output_gradient");
  const Tensor weights_gradient = arguments.optional_tensor("weights_gradient");
  const auto function = arguments.choice<billfish_gating>("gating", kGatings);
  input.require_rank(2);
  const int64_t rows = input.size(0);
  const int64_t width = input.size(1) / (has_gate(function) ? 2 : 1);
  bias.require_shape({bias.size(0), input.size(1)});
  for (const Tensor* each : {&bias, &weights, &weights_gradient}) each->require_dtype({kFloat32});
  for (const Tensor* each : {&weights, &weights_gradient}) each->require_shape({rows});
  for (const Tensor* each : {&output, &output_gradient}) {
    each->require_dtype({input.dtype});
    each->require_shape({rows, width});
  }
  for (const Tensor* each : {&input, &bias, &weights, &output, &output_gradient, &weights_gradient}) {
    if (!each->is_contiguous()) each->refuse_strides("must be contiguous");
  }
  const billfish_gating_call call{.struct_size = sizeof call,
                                  .device = arguments.device(),
                                  .stream = arguments.stream(),
                                  .gating = function,
                                  .limit = static_cast<float>(arguments.real("limit")),
                                  .slope = static_cast<float>(arguments.real("slope")),
                                  .up_limit = static_cast<float>(arguments.real("up_limit")),
                                  .dtype = input.code(),
                                  .biases = static_cast<int32_t>(bias.size(0)),
                                  .rows = rows,
                                  .width = width,
                                  .input = input.data,
                                  .bias = bias.as<float>(),
                                  .bias_rows = bias ? bias_rows.make_indices(rows) : nullptr,
                                  .weights = weights.as<float>(),
                                  .output = output.data,
                                  .output_gradient = output_gradient.data,
                                  .input_gradient = input.data,
                                  .weights_gradient = weights_gradient.as<float>()};
  check(billfish_apply_gating(&call));
}

const Binding kGatingBinding("gating", apply_gating);

}  // namespace
}  // namespace billfish::binding
