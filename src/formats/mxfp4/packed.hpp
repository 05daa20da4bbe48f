// MXFP4's GPU layouts: for 16-bit MMAs, for 8-bit MMAs with the scales fused in, and for block-scaled MMAs.
#pragma once

#include "formats/e2m1_packed.hpp"
#include "formats/e8m0_packed.hpp"
#include "formats/mxfp4/fused_scales.hpp"

namespace billfish::cuda {

template <DType, int>
class Mxfp4Dequant;

struct PackedMxfp4 : PackedBlock<PackedMxfp4> {
  template <DType kType, int kAtoms>
  using Dequant = Mxfp4Dequant<kType, kAtoms>;
  using Multipliers = E8m0Multipliers<4, 126>;  // unpack_e2m1 gives values times 2^-126

  BILLFISH_HOST_DEVICE static WeightFault validate(const Encoding& /*encoding*/, const Matrix& matrix,
                                                   int64_t row) {
    return Multipliers::validate(matrix, row);
  }

  BILLFISH_HOST_DEVICE static int shift_of(const Matrix& matrix, int64_t row, Packing /*packing*/) {
    return Multipliers::shift_of(matrix, row);
  }

  BILLFISH_HOST_DEVICE void pack(const Encoding& /*encoding*/, const LaneSource& source, int64_t first_column,
                                 int atom, int lane) {
    codes[atom][lane] = pack_codes(source, first_column, lane);
    if (lane % 4 != 0) return;
    scales[lane / 4][atom] = Multipliers::pack(source, first_column, [&](int half, int64_t column) {
      return source.scales(half)[column / kMxBlock];
    });
  }

  BILLFISH_HOST_DEVICE void unpack(const Encoding& /*encoding*/, const LaneRow& row, int first_column) const {
    unpack_codes(row, first_column, codes[row.atom][row.lane]);
    Multipliers::unpack(row, first_column, scales[row.lane / 4][row.atom]);
  }

  Words4 codes[kRowBlockAtoms][32];    // [atom][lane]: one word for each 16 k, see pack_e2m1
  uint32_t scales[8][kRowBlockAtoms];  // [g][atom], see pack_scales
};

// ---- With the scales fused into e4m3 or int8 ----

// The widest spread of scales that a row may have.
BILLFISH_HOST_DEVICE constexpr int max_offset(Packing packing) {
  if (packing == Packing::kE4m3) return kMaxFusedOffset;
  return packing == Packing::kInt8 ? kMaxInt8Offset : 255;
}

BILLFISH_HOST_DEVICE bool row_fits(Packing packing, const Matrix& mxfp4, int64_t row) {
  return scale_range(mxfp4, row, max_offset(packing)).fuses(max_offset(packing));
}

// Only a block of zeros can be out of range. Its offset wraps, and is kept for export: zero decodes as zero
// under any byte.
BILLFISH_HOST_DEVICE constexpr uint8_t fused_offset(int scale, int shift) {
  return static_cast<uint8_t>(scale - shift);
}

// Eight published codes, with the signs moved to where the dequant's bytes need them.
BILLFISH_HOST_DEVICE constexpr uint32_t fuse_e2m1(uint32_t codes) {
  uint32_t word = codes & 0x77777777U;
  for (int i = 0; i < 8; ++i) word |= (codes >> (4 * i + 3) & 1) << (i % 4 * 8 + (i < 4 ? 7 : 3));
  return word;
}

BILLFISH_HOST_DEVICE constexpr uint32_t unfuse_e2m1(uint32_t word) {
  uint32_t codes = word & 0x77777777U;
  for (int i = 0; i < 8; ++i) codes |= (word >> (i % 4 * 8 + (i < 4 ? 7 : 3)) & 1) << (4 * i + 3);
  return codes;
}

// Where the MMA expects an activation: each 64 are transposed as a 4 x 4 matrix of runs of four.
// It is its own inverse.
BILLFISH_HOST_DEVICE constexpr int fused_position(int column) {
  return (column & ~0x3C) | (column & 0x30) >> 2 | (column & 0x0C) << 2;
}

// Lane 4 * g + q holds k from 16 * q to 16 * q + 15, so it needs one scale for each row. For int8, the codes
// stay as published.
template <Packing kFor>
struct PackedMxfp4Fused : PackedBlock<PackedMxfp4, kFor> {
  static constexpr bool kFusedScales = true;

  BILLFISH_HOST_DEVICE static int shift_of(const Matrix& matrix, int64_t row, Packing packing) {
    const int spread = max_offset(packing);
    return std::max(scale_range(matrix, row, spread).largest - spread, 0);
  }

  BILLFISH_HOST_DEVICE void pack(const Encoding& /*encoding*/, const LaneSource& source, int64_t first_column,
                                 int atom, int lane) {
    const int64_t column = first_column + lane % 4 * 16;
    Words4 words{};
    BILLFISH_CUDA_UNROLL()
    for (int half = 0; half < 2; ++half) {
      uint8_t offset = 0;
      if (source.holds(half, column)) {
        BILLFISH_CUDA_UNROLL()
        for (int i = 0; i < 2; ++i) {
          const auto word = load_unaligned<uint32_t>(source.values[half], column / 8 + i);
          words.word[half + 2 * i] = kFor == Packing::kInt8 ? word : fuse_e2m1(word);
        }
        offset = fused_offset(source.scales(half)[column / kMxBlock], source.shifts[half]);
      }
      if (lane % 2 == 0) offsets[atom][lane / 4][lane % 4 / 2][half] = offset;
    }
    codes[atom][lane] = words;
  }

  BILLFISH_HOST_DEVICE void unpack(const Encoding& /*encoding*/, const LaneRow& row, int first_column) const {
    const int column = first_column + row.lane % 4 * 16;
    if (column >= row.to.k) return;
    const Words4& words = codes[row.atom][row.lane];
    for (int i = 0; i < 2; ++i) {
      const uint32_t word = words.word[row.half + 2 * i];
      store_unaligned(row.values() + column / 2 + 4 * i, kFor == Packing::kInt8 ? word : unfuse_e2m1(word));
    }
    if (column % kMxBlock != 0) return;
    row.scales()[column / kMxBlock] =
        static_cast<uint8_t>(offsets[row.atom][row.lane / 4][row.lane % 4 / 2][row.half] + row.shift);
  }

  Words4 codes[kRowBlockAtoms][32];          // [atom][lane]: words [8 k][half], see fuse_e2m1
  uint8_t offsets[kRowBlockAtoms][8][2][2];  // [atom][g][32 k][half], see fused_offset
};
using PackedMxfp4E4m3 = PackedMxfp4Fused<Packing::kE4m3>;
using PackedMxfp4Int8 = PackedMxfp4Fused<Packing::kInt8>;

// ---- For block-scaled MMAs, which apply the scales themselves and so need k in its published order ----

// They take each code in bits 2 to 5 of a byte.
inline constexpr uint32_t kScaledCodeMask = 0x3C3C3C3CU;

// From two runs of four published codes. The first is under the mask, and the second once rotated by 4 bits.
BILLFISH_HOST_DEVICE constexpr uint32_t spread_e2m1(uint32_t first, uint32_t second) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= ((first >> 4 * i & 0xF) | (second >> 4 * i & 0xF) << 4) << 8 * i;
  return rotate_right(word, 30);
}

BILLFISH_HOST_DEVICE constexpr uint16_t published_e2m1_run(uint32_t word, int run) {
  uint32_t codes = 0;
  for (int i = 0; i < 4; ++i) codes |= (rotate_right(word, 2 + 4 * run) >> 8 * i & 0xF) << 4 * i;
  return static_cast<uint16_t>(codes);
}

struct PackedMxfp4Scaled : PackedBlock<PackedMxfp4, Packing::kScaled> {
  BILLFISH_HOST_DEVICE void pack(const Encoding& /*encoding*/, const LaneSource& source, int64_t first_column,
                                 int atom, int lane) {
    Words4 words{};
    BILLFISH_CUDA_UNROLL()
    for (int i = 0; i < 4; ++i) {
      const int half = i % 2;
      const int64_t column = first_column + i / 2 * kMxBlock + lane % 4 * 4;
      uint8_t scale = 0;
      if (source.holds(half, column)) {
        words.word[i] = spread_e2m1(load_unaligned<uint16_t>(source.values[half], column / 4),
                                    load_unaligned<uint16_t>(source.values[half], column / 4 + 4));
        scale = source.scales(half)[column / kMxBlock];
      }
      if (lane % 4 == 0) scales[atom][lane / 4][half][i / 2] = scale;
    }
    codes[atom][lane] = words;
  }

  BILLFISH_HOST_DEVICE void unpack(const Encoding& /*encoding*/, const LaneRow& row, int first_column) const {
    for (int block = 0; block < 2; ++block) {
      const int column = first_column + block * kMxBlock + row.lane % 4 * 4;
      if (column >= row.to.k) return;
      const uint32_t word = codes[row.atom][row.lane].word[2 * block + row.half];
      for (int run = 0; run < 2; ++run)
        store_unaligned(row.values() + column / 2 + 8 * run, published_e2m1_run(word, run));
      if (row.lane % 4 == 0)
        row.scales()[column / kMxBlock] = scales[row.atom][row.lane / 4][row.half][block];
    }
  }

  Words4 codes[kRowBlockAtoms][32];         // [atom][lane]: words [32 k][half], see spread_e2m1
  uint8_t scales[kRowBlockAtoms][8][2][2];  // [atom][g][half][32 k], as published
};

// A matrix whose scales do not fuse takes the exact layout in the same bytes.
static_assert(sizeof(PackedMxfp4E4m3) == sizeof(PackedMxfp4) &&
              sizeof(PackedMxfp4Scaled) == sizeof(PackedMxfp4));

}  // namespace billfish::cuda
