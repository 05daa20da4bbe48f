// INT4's GPU layouts. A layer's size is fixed before it sees its weights, and few models have F32 scales for
// each 32 k, so only an encoding that asks gets the room for those.
#pragma once

#include "formats/packed_block.hpp"

namespace billfish::cuda {

BILLFISH_HOST_DEVICE constexpr bool has_wide_scales(const Encoding& encoding) {
  return encoding.format == BILLFISH_INT4 && encoding.block_rows == BILLFISH_F32_SCALES &&
         encoding.block_k % kStepDepth != 0;
}

// A lane's four fragments of one atom, a word for each. Register r is nibble r of both halves of its word.
BILLFISH_HOST_DEVICE Words4 pack_int4(const LaneSource& source, int64_t first_column, int lane) {
  Words4 words{};
  BILLFISH_CUDA_UNROLL()
  for (int i = 0; i < 16; ++i) {
    const int r = i % 4;
    const int64_t column = first_column + fragment_column(i / 4, r, lane);
    const uint32_t byte = source.holds(r % 2, column) ? source.values[r % 2][column / 2] : 0;
    words.word[i / 4] |= ((byte & 0xF) | (byte >> 4) << 16) << 4 * r;
  }
  return words;
}

BILLFISH_HOST_DEVICE void unpack_int4(const LaneRow& row, int first_column, const Words4& words) {
  row.for_each_pair(first_column, [&](int fragment, int r, int column) {
    const uint32_t pair = words.word[fragment] >> 4 * r & 0x000F000FU;
    row.values()[column / 2] = static_cast<uint8_t>(pair | pair >> 12);
  });
}

template <DType, int>
class Int4Dequant;
template <DType, int>
class WideInt4Dequant;

// A row has one word of scales for 64 k. That is a float, or two 16-bit scales for 32 k each.
struct PackedInt4 : PackedBlock<PackedInt4> {
  template <DType kType, int kAtoms>
  using Dequant = Int4Dequant<kType, kAtoms>;
  static constexpr bool kTypedScales = true;
  static constexpr bool kPromotes = true;
  static constexpr float kRebias = 0x1p6F;  // in bf16

  static constexpr bool holds(const Encoding& encoding) { return !has_wide_scales(encoding); }

  // The type in which a matrix's scales are kept.
  BILLFISH_HOST_DEVICE static DType kept_type(const Encoding& encoding, DType published, int64_t k) {
    const bool two_in_a_word = encoding.block_k % kStepDepth != 0 && encoding.block_k < k;
    return published == BILLFISH_F32 && two_in_a_word ? BILLFISH_BF16 : published;
  }

  BILLFISH_HOST_DEVICE static WeightFault validate(const Encoding& encoding, const Matrix& matrix,
                                                   int64_t row) {
    if (has_wide_scales(encoding) ||
        kept_type(encoding, matrix.scales_dtype, matrix.k) == matrix.scales_dtype)
      return {};
    for (int64_t group = 0; group * encoding.block_k < matrix.k; ++group) {
      if ((load_unaligned<uint32_t>(scale_row(matrix, row), group) & 0xFFFF) != 0)
        return {WeightFault::kScaleWide, group};
    }
    return {};
  }

  BILLFISH_HOST_DEVICE void pack(const Encoding& encoding, const LaneSource& source, int64_t first_column,
                                 int atom, int lane) {
    codes[atom][lane] = pack_int4(source, first_column, lane);
    if (lane % 4 != 0) return;
    BILLFISH_CUDA_UNROLL()
    for (int half = 0; half < 2; ++half) {
      uint32_t word = 0;
      if (const Matrix* matrix = source.rows[half].matrix; matrix != nullptr) {
        const DType type = kept_type(encoding, matrix->scales_dtype, source.k);
        for (int block = 0; block < (type == BILLFISH_F32 ? 1 : 2); ++block)
          restore_float(&word, type, block, source.block_scale(encoding, half, first_column + block * 32));
      }
      scales[lane / 4][atom][half] = word;
    }
  }

  BILLFISH_HOST_DEVICE void unpack(const Encoding& encoding, const LaneRow& row, int first_column) const {
    unpack_int4(row, first_column, codes[row.atom][row.lane]);
    const int block = row.lane % 4;
    const DType type = kept_type(encoding, row.to.scales_dtype, row.to.k);
    if (block >= (type == BILLFISH_F32 ? 1 : 2)) return;
    row.store_block_scale({encoding.format, 1, encoding.block_k}, first_column + block * 32,
                          load_float(&scales[row.lane / 4][row.atom][row.half], type, block));
  }

  Words4 codes[kRowBlockAtoms][32];       // [atom][lane], see pack_int4
  uint32_t scales[8][kRowBlockAtoms][2];  // [g][atom][half]
};

// A float for each 32 k of a row.
struct PackedWideInt4 : PackedBlock<PackedWideInt4> {
  template <DType kType, int kAtoms>
  using Dequant = WideInt4Dequant<kType, kAtoms>;
  static constexpr bool kPromotes = true;
  static constexpr float kRebias = PackedInt4::kRebias;

  static constexpr bool holds(const Encoding& encoding) { return has_wide_scales(encoding); }

  BILLFISH_HOST_DEVICE void pack(const Encoding& encoding, const LaneSource& source, int64_t first_column,
                                 int atom, int lane) {
    codes[atom][lane] = pack_int4(source, first_column, lane);
    const int block = lane % 4;
    if (block >= 2) return;
    BILLFISH_CUDA_UNROLL()
    for (int half = 0; half < 2; ++half)
      scales[block][lane / 4][atom][half] = source.block_scale(encoding, half, first_column + block * 32);
  }

  BILLFISH_HOST_DEVICE void unpack(const Encoding& encoding, const LaneRow& row, int first_column) const {
    unpack_int4(row, first_column, codes[row.atom][row.lane]);
    const int block = row.lane % 4;
    if (block >= 2) return;
    row.store_block_scale({encoding.format, 1, encoding.block_k}, first_column + block * 32,
                          scales[block][row.lane / 4][row.atom][row.half]);
  }

  Words4 codes[kRowBlockAtoms][32];
  float scales[2][8][kRowBlockAtoms][2];  // [32 k][g][atom][half]
};

}  // namespace billfish::cuda
