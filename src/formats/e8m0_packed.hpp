// The e8m0 scales of MXFP4 and MXFP8 in a packed block for 16-bit MMAs.
#pragma once

#include "formats/packed_block.hpp"

namespace billfish::cuda {

// From scale bytes [k][half], rotated so that the first two lie in the exponents of a bf16 pair.
BILLFISH_HOST_DEVICE constexpr uint32_t pack_scales(const uint32_t (&exponents)[2][2]) {
  return rotate_right(exponents[0][0] | exponents[1][0] << 8 | exponents[0][1] << 16 | exponents[1][1] << 24,
                      25);
}

// The multipliers of a lane's two rows for one block of 32 k, as a bf16 pair.
BILLFISH_HOST_DEVICE constexpr uint32_t unpack_scales(uint32_t word, int block) {
  return (block == 0 ? word : rotate_right(word, 8)) & 0x7F807F80U;
}

// A dequant places codes of kBits so that they mean their values times 2^-kRebias. One bf16 multiplier both
// undoes that and applies the scale. A row whose scales are too large for it is shifted down as a whole, and
// the shift is put back in fp32.
template <int kBits, int kRebias>
struct E8m0Multipliers {
  static constexpr int kLargestUnshifted = 254 - kRebias;
  // In a shifted row, a block further below the largest than this could underflow, and is refused.
  static constexpr int kMaxShiftedSpread = 100;

  BILLFISH_HOST_DEVICE static constexpr int row_shift(int largest_scale) {
    return largest_scale > kLargestUnshifted ? largest_scale - kLargestUnshifted : 0;
  }

  // No shift exceeds kRebias, so this fits a byte for any scale, and can be undone.
  BILLFISH_HOST_DEVICE static constexpr uint32_t exponent(int scale, int shift) {
    return scale + kRebias - shift;
  }

  BILLFISH_HOST_DEVICE static int shift_of(const Matrix& matrix, int64_t row) {
    const uint8_t* scales = scale_row(matrix, row);
    int largest = 0;
    for (int64_t block = 0; block < matrix.k / kMxBlock; ++block) {
      largest = scales[block] > largest ? scales[block] : largest;
    }
    return row_shift(largest);
  }

  BILLFISH_HOST_DEVICE static WeightFault validate(const Matrix& matrix, int64_t row) {
    const int shift = shift_of(matrix, row);
    if (shift == 0) return {};
    for (int64_t block = 0; block < matrix.k / kMxBlock; ++block) {
      if (scale_row(matrix, row)[block] + kMaxShiftedSpread >= kLargestUnshifted + shift) continue;
      if (!is_zero_block<kBits>(matrix, row, block)) return {WeightFault::kScaleSpread, block};
    }
    return {};
  }

  // The word for a lane's two rows. scale_at(half, column) gives a published byte.
  template <typename ScaleAt>
  BILLFISH_HOST_DEVICE static uint32_t pack(const LaneSource& source, int64_t first_column,
                                            ScaleAt scale_at) {
    uint32_t exponents[2][2] = {};
    BILLFISH_CUDA_UNROLL()
    for (int i = 0; i < 4; ++i) {
      const int half = i % 2;
      const int64_t column = first_column + i / 2 * kMxBlock;
      if (source.holds(half, column))
        exponents[i / 2][half] = exponent(scale_at(half, column), source.shifts[half]);
    }
    return pack_scales(exponents);
  }

  BILLFISH_HOST_DEVICE static void unpack(const LaneRow& row, int first_column, uint32_t word) {
    const int block = row.lane % 4;
    const int column = first_column + block * kMxBlock;
    if (block >= 2 || column >= row.to.k) return;
    const uint32_t kept = unpack_scales(word, block) >> (16 * row.half + 7) & 0xFF;
    row.scales()[column / kMxBlock] = static_cast<uint8_t>(kept + row.shift - kRebias);
  }
};

}  // namespace billfish::cuda
