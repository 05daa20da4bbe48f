// The checks of billfish_layer_dequantize.
#include "api/storage.hpp"
#include "core/call_checks.hpp"
#include "cuda/runtime/buffer.hpp"
#include "ops/dequantize/op.hpp"
#include "select/run.hpp"

namespace billfish::api {
namespace {

// Returns their count.
int64_t checked_columns(const billfish_layer_dequantize_call& call, int64_t k) {
  require_range("call.first_column", call.first_column, 0, k - 1);
  require_multiple("call.first_column", call.first_column, kDequantizedRange);
  const int64_t left = k - call.first_column;
  require_range("call.columns", call.columns, 0, left);
  if (call.columns != left) require_multiple("call.columns", call.columns, kDequantizedRange);
  return call.columns == 0 ? left : call.columns;
}

}  // namespace

void Storage::dequantize(int first_part, const billfish_layer_dequantize_call& call) const {
  const Layout& layout = layout_of(first_part);
  require_range("call.projection", call.projection, 0, std::ssize(layout.projections) - 1);
  require_dtype("call.dtype", call.dtype, {BILLFISH_BF16, BILLFISH_F16, BILLFISH_F32});
  if (call.experts != nullptr && call.first != 0)
    fail(BILLFISH_INVALID_ARGUMENT, "call.first is {}, but must be 0 with call.experts", call.first);
  const Projection& projection = layout.projections[call.projection];
  const int64_t columns = checked_columns(call, projection.k);
  if (call.count == 0) return;
  const uint8_t* base = for_run(call.storage);
  DequantizePreparedParams params{call,
                                  projection,
                                  base + start_of(first_part),
                                  layout.bytes,
                                  std::max(experts_ - first_part, 1),
                                  layout.offsets[call.projection],
                                  layout.hash,
                                  backend_->layout_variant(target_, projection),
                                  target_.weights_in_place};
  params.columns = columns;

  const Device& device = target_.device;
  const int64_t rows = call.count * params.rows();
  const int64_t element_bytes = dtype_bytes(call.dtype);
  require_bytes("call.output_bytes", call.output_bytes, rows * columns * element_bytes);
  require_aligned("call.output", call.output, row_alignment_on({device.kind}, element_bytes));
  const Region output("call.output", call.output, rows * columns * element_bytes);
  const Region bias = check_optional_array("call.bias", call.bias, rows, sizeof(float));
  const Region experts = check_optional_array("call.experts", call.experts, call.count, sizeof(int32_t));
  const Region storage("call.storage", base, bytes_);
  output.require_apart({bias, experts, storage});
  bias.require_apart({experts, storage});
  const cuda::DeviceScope scope(device);
  require_reachable(device, call.stream, {output, bias, experts, storage});
  for (int index = 0; device.kind == BILLFISH_CPU && index < call.count; ++index) {
    require_range("an entry of call.experts", params.expert_at(index), 0, params.parts_left - 1);
    check_in_run(base, first_part + params.expert_at(index));
  }
  select::run<ops::DequantizePrepared>({device, call.stream}, params);
}

}  // namespace billfish::api
