// A weight matrix as published, for host and device.
#pragma once

#include "format/dtype.hpp"

namespace billfish {

using Encoding = billfish_encoding;
// Inside the library a Matrix has been checked against its layer, and its strides are filled in.
using Matrix = billfish_matrix;

BILLFISH_HOST_DEVICE constexpr int64_t value_row_bytes(const Encoding& encoding, int64_t k) {
  return encoding.format == BILLFISH_MXFP4 ? k / 2 : k;
}

// The rows and columns of weights that share one scale.
BILLFISH_HOST_DEVICE constexpr int block_rows(const Encoding& encoding) {
  return encoding.format == BILLFISH_MXFP4 ? 1 : encoding.block_rows;
}
BILLFISH_HOST_DEVICE constexpr int block_k(const Encoding& encoding) {
  return encoding.format == BILLFISH_MXFP4 ? kMxBlock : encoding.block_k;
}

BILLFISH_HOST_DEVICE constexpr int64_t scale_rows(const Encoding& encoding, int64_t features) {
  return ceil_div(features, block_rows(encoding));
}
BILLFISH_HOST_DEVICE constexpr int64_t scale_columns(const Encoding& encoding, int64_t k) {
  return ceil_div(k, block_k(encoding));
}

BILLFISH_HOST_DEVICE const uint8_t* value_row(const Matrix& matrix, int64_t row) {
  return static_cast<const uint8_t*>(matrix.values) + row * matrix.values_stride;
}

// `row` counts rows of the scale grid.
BILLFISH_HOST_DEVICE const uint8_t* scale_row(const Matrix& matrix, int64_t row) {
  return static_cast<const uint8_t*>(matrix.scales) + row * matrix.scales_stride;
}

BILLFISH_HOST_DEVICE float bias_at(const Matrix& matrix, int64_t row) {
  if (matrix.bias == nullptr) return 0;
  return load_float(static_cast<const uint8_t*>(matrix.bias) + row * matrix.bias_stride, matrix.bias_dtype);
}

struct ExpertMatrices {
  Matrix gate;
  Matrix up;
  Matrix down;
};

}  // namespace billfish
