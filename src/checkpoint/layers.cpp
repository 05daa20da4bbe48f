#include "checkpoint/layers.hpp"

#include <algorithm>

#include "formats/quantizing.hpp"

namespace billfish::checkpoint {

std::vector<Matrix> MoeLayer::each(Matrix ExpertMatrices::*role, bool then_shared) const {
  std::vector<Matrix> matrices(experts.size());
  std::ranges::transform(experts, matrices.begin(), role);
  if (then_shared && shared) matrices.push_back((*shared).*role);
  return matrices;
}

bool has_power_of_two_scales(const Encoding& encoding, const Matrix& matrix) {
  if (!format_info(encoding).can_requantize || matrix.scales_dtype == BILLFISH_E8M0) return true;
  for (int64_t row = 0; row < scale_rows(encoding, matrix.features); ++row) {
    for (int64_t column = 0; column < scale_columns(encoding, matrix.k); ++column) {
      if (!is_e8m0(load_float(scale_row(matrix, row), matrix.scales_dtype, column))) return false;
    }
  }
  return true;
}

bool has_power_of_two_scales(const MoeLayer& layer) {
  bool all = true;
  for_each_matrix(layer, [&](const Encoding& encoding, const Matrix& matrix) {
    all = all && has_power_of_two_scales(encoding, matrix);
  });
  return all;
}

}  // namespace billfish::checkpoint
