// Whether MXFP4 weights are exact in e4m3 or int8 under one scale for each row, as 8-bit activations need.
// Every backend must agree, or the same layer would round differently on a CPU and on a GPU.
#pragma once

#include "formats/matrix.hpp"

namespace billfish {

// Every e2m1 value times 2^(offset - 5) is a normal e4m3 number for these offsets.
inline constexpr int kMaxFusedOffset = 11;
// Twice an e2m1 value is an integer up to 12, which int8 holds with this shift.
inline constexpr int kMaxInt8Offset = 3;

struct ScaleRange {
  int smallest = 255;
  int largest = 0;

  [[nodiscard]] BILLFISH_HOST_DEVICE bool fuses(int max_offset = kMaxFusedOffset) const {
    return largest - smallest <= max_offset;
  }
};

// The scales of blocks of zeros are left out where that decides whether the row fuses.
BILLFISH_HOST_DEVICE ScaleRange scale_range(const Matrix& matrix, int64_t row,
                                            int max_offset = kMaxFusedOffset) {
  const uint8_t* scales = scale_row(matrix, row);
  ScaleRange range;
  for (int pass = 0; pass < 2; ++pass) {
    range = {};
    for (int64_t block = 0; block < matrix.k / kMxBlock; ++block) {
      if (pass == 1 && is_zero_block<4>(matrix, row, block)) continue;
      range.smallest = scales[block] < range.smallest ? scales[block] : range.smallest;
      range.largest = scales[block] > range.largest ? scales[block] : range.largest;
    }
    if (range.fuses(max_offset)) break;
  }
  return range;
}

}  // namespace billfish
