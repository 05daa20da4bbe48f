#include "formats/weight_faults.hpp"

#include "core/error.hpp"
#include "cpu/threads.hpp"

namespace billfish {

void report_fault(const Encoding& encoding, const Matrix& matrix, int64_t row, WeightFault fault) {
  if (fault.kind == WeightFault::kValueNan) {
    fail(BILLFISH_BAD_DATA, "{}: the value at row {}, column {} is {}", matrix.name, row, fault.column,
         has_scales(encoding) ? "NaN" : "NaN or infinite");
  }
  if (fault.kind == WeightFault::kGlobalScale) {
    fail(BILLFISH_BAD_DATA, "{}: the global scale must be positive and finite{}", matrix.global_scale_name,
         matrix.global_scale_divides != 0 ? ", and so must its reciprocal" : "");
  }
  if (fault.kind == WeightFault::kScaleSpread) {
    fail(BILLFISH_UNSUPPORTED,
         "{}: the scale at row {}, column {} is too far below its row's largest for this backend to apply "
         "exactly; the CPU backends take any scale",
         matrix.scales_name, row, fault.column);
  }
  if (fault.kind == WeightFault::kScaleSigned) {
    fail(BILLFISH_UNSUPPORTED,
         "{}: the scale at row {}, column {} has its sign bit set, which this backend has no room for; the "
         "CPU backends take any scale",
         matrix.scales_name, row, fault.column);
  }
  if (fault.kind == WeightFault::kScaleWide) {
    fail(BILLFISH_UNSUPPORTED,
         "{}: the scale at row {}, column {} needs more than 16 bits, so on this backend the encoding's "
         "block_rows must be BILLFISH_F32_SCALES",
         matrix.scales_name, row, fault.column);
  }
  fail(BILLFISH_BAD_DATA, "{}: the scale at row {}, column {} is {}", matrix.scales_name,
       row / block_rows(encoding), fault.column,
       matrix.scales_dtype == BILLFISH_E8M0 ? "NaN (byte 0xFF)" : "NaN or infinite");
}

void check_host_weights(const Projection& projection, const PackParams& params, RowFaultFinder find) {
  const auto check = [&](const Matrix& matrix) {
    const auto fault_in = [&](int64_t row) { return find(projection.encoding, matrix, row); };
    const int64_t first = parallel_find(
        matrix.features, matrix.k, [&](int64_t row) { return fault_in(row).kind != WeightFault::kNone; });
    if (first < matrix.features) report_fault(projection.encoding, matrix, first, fault_in(first));
  };
  check(params.first);
  if (projection.gated) check(params.second);
}

}  // namespace billfish
