// A weight matrix as published, for host and device.
#pragma once

#include "core/dtype.hpp"
#include "core/limits.hpp"

namespace billfish {

using Encoding = billfish_encoding;
// Inside the library a Matrix has been checked against its layer, and its strides are filled in.
using Matrix = billfish_matrix;
using Destination = billfish_destination;  // likewise

BILLFISH_HOST_DEVICE const uint8_t* value_row(const Matrix& matrix, int64_t row) {
  return static_cast<const uint8_t*>(matrix.values) + row * matrix.values_stride;
}

// `row` counts rows of the scale grid.
BILLFISH_HOST_DEVICE const uint8_t* scale_row(const Matrix& matrix, int64_t row) {
  return static_cast<const uint8_t*>(matrix.scales) + row * matrix.scales_stride;
}

// Of an MX format whose codes have kBits, the top one being the sign.
template <int kBits>
BILLFISH_HOST_DEVICE bool is_zero_block(const Matrix& matrix, int64_t row, int64_t block) {
  constexpr int kBytes = kMxBlock * kBits / 8;
  for (int byte = 0; byte < kBytes; ++byte) {
    if ((value_row(matrix, row)[block * kBytes + byte] & (kBits == 4 ? 0x77 : 0x7F)) != 0) return false;
  }
  return true;
}

BILLFISH_HOST_DEVICE float bias_at(const Matrix& matrix, int64_t row) {
  if (matrix.bias == nullptr) return 0;
  return load_float(static_cast<const uint8_t*>(matrix.bias) + row * matrix.bias_stride, matrix.bias_dtype);
}

// What a global scale multiplies the accumulators by, before the bias is added.
BILLFISH_HOST_DEVICE float global_factor(const Matrix& matrix) {
  const auto scale = load_unaligned<float>(matrix.global_scale);
  return matrix.global_scale_divides != 0 ? 1 / scale : scale;
}

// The same memory, to be read.
BILLFISH_HOST_DEVICE Matrix as_matrix(const Destination& to) {
  return {sizeof(Matrix), nullptr,          nullptr,       to.features,      to.k,
          to.values,      to.values_stride, to.scales,     to.scales_stride, to.bias,
          to.bias_stride, to.scales_dtype,  to.bias_dtype, to.global_scale};
}

struct ExpertDestinations {
  Destination gate;
  Destination up;
  Destination down;
};

struct ExpertMatrices {
  Matrix gate;
  Matrix up;
  Matrix down;
};

}  // namespace billfish
