// Copies of tensors whose layout or dtype is not the one that the library takes.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "checkpoint/safetensors.hpp"

namespace billfish::checkpoint {

// Elements at any strides, which are in bytes.
struct Grid {
  const uint8_t* data;
  int64_t rows;
  int64_t columns;
  int64_t element_bytes;
  int64_t row_stride;
  int64_t column_stride;
  std::shared_ptr<const void> copy;  // owns `data`, unless that is in a file
};

// Each of these gives `grid` itself if it has nothing to change.

// With each row's elements next to each other. They have 1, 2 or 4 bytes.
Grid with_dense_rows(Grid grid);
// Refuses a number that `to` cannot hold exactly. The rows must be dense.
Grid converted(Grid grid, DType from, DType to, const Tensor& tensor);
// Element [i, j] of the result is [rows[i], columns[j]] of `grid`. Both lists are sorted, and leave nothing
// out.
Grid repeated(Grid grid, std::span<const int64_t> rows, std::span<const int64_t> columns);

}  // namespace billfish::checkpoint
