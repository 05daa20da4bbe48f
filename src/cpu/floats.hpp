// What the CPU's kernels share: conversions to and from fp32, and a dot product.
#pragma once

#include <array>

#include "core/call.hpp"

namespace billfish::cpu {

inline const std::array<float, 256>& e4m3_floats() {
  static const auto table = [] {
    std::array<float, 256> floats{};
    for (size_t byte = 0; byte < floats.size(); ++byte)
      floats[byte] = e4m3_to_float(static_cast<uint8_t>(byte));
    return floats;
  }();
  return table;
}

inline void decode_bf16_run(const uint8_t* row, int first, int count, float* to) {
  for (int i = 0; i < count; ++i) to[i] = bf16_to_float(load_unaligned<uint16_t>(row, first + i));
}

// These two take `count` BF16, F16 or F32 values from index `first` on. Each type has its own loop, to
// vectorise.
inline void load_floats(const void* array, DType dtype, int64_t first, int count, float* __restrict values) {
  if (dtype == BILLFISH_BF16) {
    for (int i = 0; i < count; ++i) values[i] = load_float(array, BILLFISH_BF16, first + i);
  } else if (dtype == BILLFISH_F16) {
    for (int i = 0; i < count; ++i) values[i] = load_float(array, BILLFISH_F16, first + i);
  } else {
    for (int i = 0; i < count; ++i) values[i] = load_float(array, BILLFISH_F32, first + i);
  }
}

inline void store_floats(void* array, DType dtype, int64_t first, int count, const float* __restrict values) {
  if (dtype == BILLFISH_BF16) {
    for (int i = 0; i < count; ++i) store_float(array, BILLFISH_BF16, first + i, values[i]);
  } else if (dtype == BILLFISH_F16) {
    for (int i = 0; i < count; ++i) store_float(array, BILLFISH_F16, first + i, values[i]);
  } else {
    for (int i = 0; i < count; ++i) store_float(array, BILLFISH_F32, first + i, values[i]);
  }
}

// These two take a row of a call. Bf16 has loops of its own, which the compiler vectorises.
inline void load_input(const Call& call, DType dtype, int64_t token, int64_t columns, float* values) {
  const uint8_t* row = static_cast<const uint8_t*>(call.input) + token * call.input_stride;
  if (call.input_scales != nullptr) {
    for (int64_t column = 0; column < columns; ++column)
      values[column] = e4m3_to_float(row[column]) * input_scale(call, token, column / kInputGroup);
  } else if (dtype == BILLFISH_BF16) {
    for (int64_t column = 0; column < columns; ++column)
      values[column] = load_float(row, BILLFISH_BF16, column);
  } else {
    for (int64_t column = 0; column < columns; ++column) values[column] = load_float(row, dtype, column);
  }
}

inline void store_output(const Call& call, DType dtype, int64_t token, int64_t first_column, int64_t columns,
                         const float* values) {
  uint8_t* row =
      static_cast<uint8_t*>(call.output) + token * call.output_stride + first_column * dtype_bytes(dtype);
  if (dtype == BILLFISH_BF16) {
    for (int64_t column = 0; column < columns; ++column)
      store_float(row, BILLFISH_BF16, column, values[column]);
  } else {
    for (int64_t column = 0; column < columns; ++column) store_float(row, dtype, column, values[column]);
  }
}

// `count` is a multiple of 16. The order of the sum is fixed, and any compiler can vectorise it.
inline float dot_product(const float* left, const float* right, int count) {
  constexpr int kLanes = 16;
  float sums[kLanes] = {};
  for (int first = 0; first < count; first += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += left[first + lane] * right[first + lane];
  }
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) sums[lane] += sums[lane + half];
  }
  return sums[0];
}

}  // namespace billfish::cpu
