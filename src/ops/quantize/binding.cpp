// The tensor bindings of quantize.h. Python allocates their outputs, with the function that torch.compile
// traces.
#include <billfish/quantize.h>

#include "core/call_checks.hpp"
#include "core/tensor_binding.hpp"
#include "formats/table.hpp"

namespace billfish::binding {
namespace {

constexpr std::array<std::string_view, 3> kScaleLayouts{"grid", "sm90", "sm100"};

// Matrices of [rows, k] under any leading dimensions. Reads the encoding.
billfish_stack stack_of(Arguments& arguments, Sizes leading, int64_t rows, int64_t k) {
  return {.struct_size = sizeof(billfish_stack),
          .device = arguments.device(),
          .stream = arguments.stream(),
          .matrices = product(leading),
          .rows = product(leading) == 0 ? 0 : rows,  // to the C entries, no matrices would mean 1
          .k = k,
          .encoding = arguments.encoding()};
}

billfish_quantized quantized(void* values, const Tensor& scales, billfish_scale_layout layout) {
  return {.struct_size = sizeof(billfish_quantized),
          .values = values,
          .scales = scales.data,
          .scales_dtype = layout == BILLFISH_SCALES_SM100 ? BILLFISH_E8M0 : scales.code(),
          .scales_layout = layout};
}

// Checks the scales of [rows, k] matrices, and has them copied unless they have the layout's strides.
void make_layout(const Tensor& scales, billfish_scale_layout layout, const billfish_stack& stack,
                 Sizes leading, int64_t rows) {
  const int64_t blocks = scale_columns(stack.encoding, stack.k);
  if (layout == BILLFISH_SCALES_GRID) {
    scales.require_shape(leading, {scale_rows(stack.encoding, rows), blocks});
    return scales.make_contiguous();
  }
  const bool packed = layout == BILLFISH_SCALES_SM100;
  const int64_t columns = packed ? ceil_div(blocks, 4) : blocks;
  scales.require_shape(leading, {rows, columns});
  scales.require_dtype({packed ? kInt32 : kFloat32});
  std::vector<int64_t> strides = contiguous_strides(joined(leading, {columns, round_up(rows, int64_t{4})}));
  std::swap(strides[leading.size()], strides[leading.size() + 1]);
  if (!scales.has_strides(strides)) scales.copy_with(strides);
}

void quantize(Arguments& arguments) {
  const Tensor input = arguments.tensor("the input");
  const Tensor values = arguments.tensor("values");
  const Tensor scales = arguments.tensor("scales");
  const Tensor global_scales = arguments.tensor("global_scales");
  const billfish_stack stack = stack_of(arguments, input.leading(2), input.size(-2), input.size(-1));
  billfish_quantized to =
      quantized(values.data, scales, arguments.choice<billfish_scale_layout>("the layout", kScaleLayouts));
  if (global_scales.numel() > 0) to.global_scales = global_scales.as<float>();
  const billfish_unquantized from{.struct_size = sizeof from,
                                  .values = input.data,
                                  .stride = input.make_rows(kGpuLoadBytes),
                                  .dtype = input.code(),
                                  .power_of_two_scales = arguments.int32("power_of_two_scales"),
                                  .least_error = arguments.int32("least_error")};
  check(billfish_quantize(&stack, &from, &to));
}

void requantize(Arguments& arguments) {
  const Tensor values = arguments.tensor("values");
  const Tensor scales = arguments.tensor("scales");
  const Tensor new_values = arguments.tensor("the new values");
  const Tensor new_scales = arguments.tensor("the new scales");
  const Tensor loss = arguments.tensor("loss");
  const billfish_stack stack = stack_of(arguments, values.leading(2), values.size(-2), values.size(-1));
  if (values.dtype != kFloat8)
    fail(BILLFISH_INVALID_ARGUMENT, "the values are {}, but only block FP8 is requantised", values.dtype);
  for (const Tensor* each : {&new_values, &new_scales}) {
    if (!each->is_contiguous()) each->refuse_strides("must be contiguous to be written in place");
  }
  values.make_contiguous();
  make_layout(scales, BILLFISH_SCALES_GRID, stack, values.leading(2), values.size(-2));
  const billfish_quantized from = quantized(values.data, scales, BILLFISH_SCALES_GRID);
  const billfish_quantized to = quantized(new_values.data, new_scales, BILLFISH_SCALES_GRID);
  size_t bytes = 0;
  check(billfish_requantize_workspace_bytes(&stack, &bytes));
  check(billfish_requantize(&stack, &from, &to, loss.as<billfish_loss>(), arguments.workspace(bytes), bytes));
}

void convert_scales(Arguments& arguments) {
  const Tensor scales = arguments.tensor("scales");
  const Tensor converted = arguments.tensor("the converted scales");
  const int64_t rows = arguments.int64("rows");
  const int64_t k = arguments.int64("k");
  const billfish_stack stack = stack_of(arguments, scales.leading(2), rows, k);
  const auto source = arguments.choice<billfish_scale_layout>("the layout", kScaleLayouts);
  const auto target = arguments.choice<billfish_scale_layout>("the layout", kScaleLayouts);
  const bool checked = arguments.int32("checked") != 0;
  make_layout(scales, source, stack, scales.leading(2), rows);
  const billfish_quantized from = quantized(nullptr, scales, source);
  const billfish_quantized to = quantized(nullptr, converted, target);
  check((checked ? billfish_scales_convert : billfish_scales_convert_unchecked)(&stack, &from, &to));
}

const Binding kQuantizeBinding("quantize", quantize);
const Binding kRequantizeBinding("requantize", requantize);
const Binding kConvertScalesBinding("convert_scales", convert_scales);

}  // namespace
}  // namespace billfish::binding
