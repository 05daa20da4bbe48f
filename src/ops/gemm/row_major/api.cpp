#include "core/boundary.hpp"
#include "core/call_checks.hpp"
#include "core/struct_size.hpp"
#include "formats/table.hpp"
#include "ops/gemm/row_major/op.hpp"
#include "select/run.hpp"

namespace billfish {
namespace {

// Groups may lie between each other's rows, as the heads of an einsum do.
int64_t group_stride_of(Name name, int64_t stride, int64_t groups, int64_t dense, int64_t alignment) {
  require_range(name, stride, 0, INT64_MAX / 2 / groups);
  require_multiple(name, stride, alignment);
  if (stride == 0) require_range(name, dense, 0, INT64_MAX / 2 / groups);
  return stride == 0 ? dense : stride;
}

// One matrix leaves the gaps between its rows free. Several take all that lies between them.
Region stacked_region(Name name, const void* start, size_t groups, size_t group_stride, size_t rows,
                      size_t stride, size_t row_bytes) {
  if (groups == 1) return {name, start, rows, row_bytes, stride};
  return {name, start, (groups - 1) * group_stride + (rows - 1) * stride + row_bytes};
}

void check_operand_encoding(const char* name, const billfish_operand& operand) {
  const billfish_encoding& encoding = operand.encoding;
  if (encoding.format == BILLFISH_PLAIN_BF16) return;
  if (encoding.format != BILLFISH_FP8_BLOCK && encoding.format != BILLFISH_MXFP4) {
    fail(BILLFISH_UNSUPPORTED, "{}.encoding.format is {}, but must be block FP8, MXFP4 or plain bf16", name,
         static_cast<int>(encoding.format));
  }
  require_range({name, ".encoding.block_rows"}, encoding.block_rows, 1, INT32_MAX);
  if (encoding.block_k != 32 && encoding.block_k != 128)
    fail(BILLFISH_UNSUPPORTED, "{}.encoding.block_k is {}, but must be 32 or 128", name, encoding.block_k);
}

RowMajorParams gemm_shape(const billfish_gemm_call& call, const billfish_operand& input,
                          const billfish_operand& weights) {
  RowMajorParams params{call, {input}, {weights}};
  require_range("call.groups", call.groups, 0, kMaxExperts);
  params.groups = std::max(call.groups, 1);
  require_range("call.grouping", call.grouping, BILLFISH_GROUPS_STACKED, BILLFISH_GROUPS_BY_END);
  require_range("call.m", call.m, 0, kMaxDirectRows / params.stacks());
  require_range("call.n", call.n, 0, kMaxDimension);
  require_range("call.k", call.k, 0, kMaxDimension);
  require_multiple("call.k", call.k, kDepthMultiple);
  check_operand_encoding("input", input);
  check_operand_encoding("weights", weights);
  if (input.encoding.format !=
      (weights.encoding.format == BILLFISH_PLAIN_BF16 ? BILLFISH_PLAIN_BF16 : BILLFISH_FP8_BLOCK))
    fail(BILLFISH_UNSUPPORTED, "the input must be bf16 for bf16 weights, and block FP8 for others");
  return params;
}

// Fills in its strides, and returns the memory of its values.
Region check_operand(const char* name, Operand& operand, const RowMajorParams& params, int64_t groups,
                     int64_t rows) {
  const int64_t row_bytes = value_row_bytes(operand.encoding, params.k);
  const int64_t alignment = row_alignment_on(params.device, 1);
  require_aligned({name, ".values"}, operand.values, alignment);
  operand.stride = aligned_stride({name, ".stride"}, operand.stride, row_bytes, alignment);
  operand.group_stride = group_stride_of({name, ".group_stride"}, operand.group_stride, groups,
                                         rows * operand.stride, alignment);
  if (has_scales(operand.encoding)) {
    require_dtype({name, ".scales_dtype"}, operand.scales_dtype, {BILLFISH_F32, BILLFISH_E8M0});
    require_aligned({name, ".scales"}, operand.scales, 4);
    for (const auto& [field, stride] : {std::pair{".scales_row_stride", operand.scales_row_stride},
                                        {".scales_word_stride", operand.scales_word_stride},
                                        {".scales_group_stride", operand.scales_group_stride}}) {
      require_range({name, field}, stride, 0, kMaxDirectStride);
      require_multiple({name, field}, stride, 4);
    }
  }
  return stacked_region({name, ".values"}, operand.values, groups, operand.group_stride, rows, operand.stride,
                        row_bytes);
}

Region check_gemm_output(RowMajorParams& params) {
  require_dtype("call.output_dtype", params.output_dtype, {BILLFISH_BF16, BILLFISH_F32});
  const int64_t element = dtype_bytes(params.output_dtype);
  const int64_t row_bytes = params.n * element;
  require_aligned("call.output", params.output, element);
  if (params.addend != nullptr) require_aligned("call.addend", params.addend, element);
  params.output_stride = aligned_stride("call.output_stride", params.output_stride, row_bytes, element);
  params.output_group_stride = group_stride_of("call.output_group_stride", params.output_group_stride,
                                               params.stacks(), params.m * params.output_stride, element);
  const bool follow = params.output_group_stride >= params.output_offset(0, params.m - 1) + row_bytes;
  const bool interleave = params.output_group_stride >= row_bytes &&
                          params.output_stride >= params.output_offset(params.stacks() - 1, 0) + row_bytes;
  if (params.stacks() > 1 && !follow && !interleave)
    fail(BILLFISH_INVALID_ARGUMENT, "call.output_group_stride is {}, so the groups' outputs overlap",
         params.output_group_stride);
  return stacked_region("call.output", params.output, params.stacks(), params.output_group_stride, params.m,
                        params.output_stride, row_bytes);
}

// Nothing if there is no output, and then it looks at no pointer.
std::optional<RowMajorParams> checked_params(const billfish_gemm_call& call, const billfish_operand& input,
                                             const billfish_operand& weights) {
  RowMajorParams params = gemm_shape(call, input, weights);
  row_alignment_on(params.device, 1);
  require_range("call.expected_rows", params.expected_rows, 0, INT32_MAX);
  if (params.grouping == BILLFISH_GROUPS_BY_END)
    require_range("call.row_alignment", params.row_alignment, 1, INT32_MAX);
  if (params.m == 0 || params.n == 0) return std::nullopt;
  if (params.layout != nullptr || params.grouping != BILLFISH_GROUPS_STACKED)
    require_aligned("call.layout", params.layout, 4);
  const Region output = check_gemm_output(params);
  if (params.addend != params.output && params.stacks() == 1)
    output.require_apart({Region("call.addend", params.addend, params.m,
                                 params.n * dtype_bytes(params.output_dtype), params.output_stride)});
  if (params.k == 0) return params;

  const Region rows = check_operand("input", params.input, params, params.stacks(), params.m);
  const Region matrices = check_operand("weights", params.weights, params, params.groups, params.n);
  require_bytes("call.workspace_bytes", params.workspace_bytes, params.widened_bytes());
  const size_t needed = std::min(params.workspace_bytes, params.widened_bytes() + params.split_bytes());
  if (needed > 0) require_aligned("call.workspace", params.workspace, 16);
  const Region workspace("call.workspace", needed > 0 ? params.workspace : nullptr, needed);
  output.require_apart({rows, matrices, workspace});
  workspace.require_apart({rows, matrices});
  return params;
}

}  // namespace
}  // namespace billfish

billfish_status billfish_gemm_workspace_bytes(const billfish_gemm_call* call, const billfish_operand* input,
                                              const billfish_operand* weights, size_t* bytes) {
  using namespace billfish;
  return guarded([&] {
    require_pointer("bytes", bytes);
    const RowMajorParams params =
        gemm_shape(read_struct("call", call), read_struct("input", input), read_struct("weights", weights));
    *bytes = params.widened_bytes() + params.split_bytes();
  });
}

billfish_status billfish_gemm(const billfish_gemm_call* call, const billfish_operand* input,
                              const billfish_operand* weights) {
  using namespace billfish;
  return profiled(__func__, [&] {
    if (const auto params = checked_params(read_struct("call", call), read_struct("input", input),
                                           read_struct("weights", weights)))
      select::run<ops::RowMajorGemm>({select::device_of(params->device), params->stream}, *params,
                                     params->backend);
  });
}
