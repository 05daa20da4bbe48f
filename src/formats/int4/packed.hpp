// INT4's GPU layout.
#pragma once

#include "formats/packed_block.hpp"

namespace billfish::cuda {

template <DType, int>
class Int4Dequant;

// A row has one word of scales for 64 k. That is a float, or two 16-bit scales for 32 k each.
struct PackedInt4 : PackedBlock<PackedInt4> {
  template <DType kType, int kAtoms>
  using Dequant = Int4Dequant<kType, kAtoms>;
  static constexpr bool kTypedScales = true;

  // The type in which a matrix's scales are kept.
  BILLFISH_HOST_DEVICE static DType kept_type(const Encoding& encoding, DType published, int64_t k) {
    const bool two_in_a_word = encoding.block_k % kStepDepth != 0 && encoding.block_k < k;
    return published == BILLFISH_F32 && two_in_a_word ? BILLFISH_BF16 : published;
  }

  BILLFISH_HOST_DEVICE static WeightFault validate(const Encoding& encoding, const Matrix& matrix,
                                                   int64_t row) {
    if (kept_type(encoding, matrix.scales_dtype, matrix.k) == matrix.scales_dtype) return {};
    for (int64_t group = 0; group * encoding.block_k < matrix.k; ++group) {
      if ((load_unaligned<uint32_t>(scale_row(matrix, row), group) & 0xFFFF) != 0)
        return {WeightFault::kScaleWide, group};
    }
    return {};
  }

  BILLFISH_HOST_DEVICE void pack(const Encoding& encoding, const LaneSource& source, int64_t first_column,
                                 int atom, int lane) {
    Words4 words{};
    BILLFISH_CUDA_UNROLL()
    for (int i = 0; i < 16; ++i) {
      const int r = i % 4;
      const int64_t column = first_column + fragment_column(i / 4, r, lane);
      const uint32_t byte = source.holds(r % 2, column) ? source.values[r % 2][column / 2] : 0;
      words.word[i / 4] |= ((byte & 0xF) | (byte >> 4) << 16) << 4 * r;
    }
    codes[atom][lane] = words;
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
    row.for_each_pair(first_column, [&](int fragment, int r, int column) {
      const uint32_t pair = codes[row.atom][row.lane].word[fragment] >> 4 * r & 0x000F000FU;
      row.values()[column / 2] = static_cast<uint8_t>(pair | pair >> 12);
    });
    const int block = row.lane % 4;
    const DType type = kept_type(encoding, row.to.scales_dtype, row.to.k);
    if (block >= (type == BILLFISH_F32 ? 1 : 2)) return;
    row.store_block_scale({encoding.format, 1, encoding.block_k}, first_column + block * 32,
                          load_float(&scales[row.lane / 4][row.atom][row.half], type, block));
  }

  // [atom][lane]: one word for each 16 k. Register r of its fragment is nibble r of both halves.
  Words4 codes[kRowBlockAtoms][32];
  uint32_t scales[8][kRowBlockAtoms][2];  // [g][atom][half]
};

}  // namespace billfish::cuda
