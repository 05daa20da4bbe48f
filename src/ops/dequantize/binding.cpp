// The tensor bindings of billfish_dequantize and billfish_layer_dequantize.
#include "core/call_checks.hpp"
#include "core/tensor_binding.hpp"
#include "ops/dequantize/op.hpp"

namespace billfish::binding {
namespace {

// It takes a stack of matrices.
void dequantize(Arguments& arguments) {
  const Tensor values = arguments.tensor("values");
  const Tensor scales = arguments.optional_tensor("scales");
  const Tensor global_scale = arguments.optional_tensor("global_scale");
  const Encoding encoding = arguments.encoding();
  const int32_t divides = arguments.int32("global_scale_divides");
  const char* dtype = arguments.text("dtype");
  if (values.rank() < 2) values.require_rank(2);
  const int64_t matrices = product(values.leading(2));
  const int64_t features = values.size(-2);
  const int64_t row_bytes = values.size(-1) * values.element_bytes;
  const int64_t k = row_bytes * 8 / format_info(encoding).element.bits;
  require_range("block[0]", block_rows(encoding), 1, kMaxDimension);
  require_range("block[1]", block_k(encoding), 1, kMaxDimension);
  scales.require_shape(values.leading(2), {scale_rows(encoding, features), scale_columns(encoding, k)});
  global_scale.require_dtype({kFloat32});
  if (global_scale.numel() != (has_global_scale(encoding) ? matrices : 0)) {
    fail(BILLFISH_INVALID_ARGUMENT, "global_scale has {} entries, but {} has {} for each matrix",
         global_scale.numel(), format_name(encoding), has_global_scale(encoding) ? "one" : "none");
  }
  values.make_contiguous(kGpuLoadBytes);
  scales.make_contiguous();
  global_scale.make_contiguous();

  Matrix matrix{.struct_size = sizeof matrix,
                .features = features,
                .k = k,
                .scales_dtype = scales.code(),
                .global_scale_divides = divides};
  billfish_dequantize_call call{.struct_size = sizeof call,
                                .device = arguments.device(),
                                .stream = arguments.stream(),
                                .encoding = encoding,
                                .dtype = dtype_of("dtype", dtype),
                                .matrix = &matrix};
  auto* output = static_cast<uint8_t*>(arguments.output(dtype, values.leading(), k));
  for (int64_t index = 0; index < matrices; ++index) {
    const auto share = [&](const Tensor& stack) {
      return stack.data + index * (stack.numel() / matrices) * stack.element_bytes;
    };
    matrix.values = share(values);
    matrix.scales = share(scales);
    matrix.global_scale = share(global_scale);
    call.output = output + index * features * k * dtype_bytes(call.dtype);
    check(billfish_dequantize(&call));
  }
}

// `output` is [count, rows, columns].
void dequantize_layer(Arguments& arguments) {
  const Tensor storage = arguments.tensor("storage");
  const Tensor experts = arguments.optional_tensor("experts");
  const Tensor output = arguments.tensor("output");
  const Tensor bias = arguments.optional_tensor("bias");
  const auto* layer = arguments.handle<billfish_layer>("layer");
  const int64_t storage_bytes = arguments.int64("storage_bytes");
  if (!storage.is_contiguous() || storage.numel() * storage.element_bytes < storage_bytes)
    fail(BILLFISH_INVALID_ARGUMENT, "storage must be {} contiguous bytes", storage_bytes);
  storage.make_aligned_in_place();
  output.require_rank(3);
  bias.require_dtype({kFloat32});
  bias.require_shape(output.leading(), {});
  for (const Tensor* written : {&output, &bias}) {
    if (!written->is_contiguous()) written->refuse_strides("must be contiguous");
  }
  const billfish_layer_dequantize_call call{
      .struct_size = sizeof call,
      .storage = storage.data,
      .stream = arguments.stream(),
      .first = arguments.int32("first"),
      .count = static_cast<int32_t>(output.size(0)),
      .experts = experts ? experts.make_indices(output.size(0)) : nullptr,
      .projection = arguments.int32("projection"),
      .dtype = output.code(),
      .first_column = arguments.int64("first_column"),
      .columns = output.size(2),
      .output = output.data,
      .output_bytes = static_cast<size_t>(output.numel() * output.element_bytes),
      .bias = bias.as<float>()};
  check(billfish_layer_dequantize(layer, &call));
}

const std::array kDequantizeBindings{Binding("dequantize", dequantize),
                                     Binding("dequantize_layer", dequantize_layer)};

}  // namespace
}  // namespace billfish::binding
