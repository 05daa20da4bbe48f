#include "core/boundary.hpp"
#include "core/call_checks.hpp"
#include "core/struct_size.hpp"
#include "cuda/runtime/buffer.hpp"
#include "ops/dequantize/op.hpp"
#include "select/run.hpp"

namespace billfish {
namespace {

// Fills in the stride.
Region checked_scales_of(const Encoding& encoding, Matrix& matrix) {
  if (!has_scales(encoding)) return {"call.matrix.scales", nullptr, 0};
  require_pointer("call.matrix.scales", matrix.scales);
  if (!format_info(encoding).takes_scales(matrix.scales_dtype)) {
    fail(BILLFISH_INVALID_ARGUMENT, "call.matrix.scales_dtype is {}, which {} does not take",
         dtype_text(matrix.scales_dtype), format_name(encoding));
  }
  const int64_t row_bytes = scale_columns(encoding, matrix.k) * dtype_bytes(matrix.scales_dtype);
  matrix.scales_stride = aligned_stride("call.matrix.scales_stride", matrix.scales_stride, row_bytes, 1);
  return Region("call.matrix.scales", matrix.scales, scale_rows(encoding, matrix.features), row_bytes,
                matrix.scales_stride);
}

void dequantize_published(const billfish_dequantize_call& call) {
  check_named_device("call.device", call.device);
  require_dtype("call.dtype", call.dtype, {BILLFISH_BF16, BILLFISH_F16, BILLFISH_F32});
  const Encoding& encoding = call.encoding;
  require_range("call.encoding.format", encoding.format, 0, std::ssize(kFormats) - 1);
  require_range("call.encoding.block_rows", block_rows(encoding), 1, kMaxDimension);
  check_depth("call.encoding.block_k", block_k(encoding), kDequantizedRun);
  Matrix matrix = read_struct("call.matrix", call.matrix);
  require_range("call.matrix.reserved", matrix.reserved, 0, 0);
  require_range("call.matrix.features", matrix.features, 0, kMaxDimension);
  require_range("call.matrix.k", matrix.k, 0, kMaxDimension);
  require_multiple("call.matrix.k", matrix.k, kDequantizedRun);
  if (matrix.features == 0 || matrix.k == 0) return;

  const int64_t row_bytes = value_row_bytes(encoding, matrix.k);
  const int64_t alignment =
      call.device.kind == BILLFISH_CUDA ? value_row_bytes(encoding, kDequantizedRun) : 1;
  require_aligned("call.matrix.values", matrix.values, alignment);
  matrix.values_stride =
      aligned_stride("call.matrix.values_stride", matrix.values_stride, row_bytes, alignment);
  if (has_global_scale(encoding)) require_pointer("call.matrix.global_scale", matrix.global_scale);
  const std::initializer_list<Region> read = {
      Region("call.matrix.values", matrix.values, matrix.features, row_bytes, matrix.values_stride),
      checked_scales_of(encoding, matrix),
      Region("call.matrix.global_scale", has_global_scale(encoding) ? matrix.global_scale : nullptr,
             sizeof(float))};
  require_aligned("call.output", call.output, row_alignment_on(call.device, dtype_bytes(call.dtype)));
  const Region output("call.output", call.output, matrix.features * matrix.k * dtype_bytes(call.dtype));
  output.require_apart(read);

  const Device& device = select::device_of(call.device);
  const cuda::DeviceScope scope(device);
  require_reachable(device, call.stream, read);
  require_reachable(device, call.stream, {output});
  select::run<ops::Dequantize>({device, call.stream}, {encoding, matrix, call.dtype, call.output});
}

}  // namespace
}  // namespace billfish

billfish_status billfish_dequantize(const billfish_dequantize_call* call) {
  using namespace billfish;
  return profiled(__func__, [&] { dequantize_published(read_struct("call", call)); });
}
