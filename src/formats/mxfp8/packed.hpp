// MXFP8's GPU layouts: for 16-bit MMAs, and for FP8 tensor cores. FP8 by rows takes them too, with block
// scales of 1, so that the two formats share their kernels.
#pragma once

#include "formats/e4m3_packed.hpp"
#include "formats/e8m0_packed.hpp"

namespace billfish::cuda {

// Of the two formats, only MXFP8 has e8m0 scales.
template <typename AnyMatrix>
BILLFISH_HOST_DEVICE bool is_mxfp8(const AnyMatrix& matrix) {
  return matrix.scales_dtype == BILLFISH_E8M0;
}

BILLFISH_HOST_DEVICE int mxfp8_scale(const LaneSource& source, int half, int64_t column) {
  return is_mxfp8(*source.rows[half].matrix) ? source.scales(half)[column / kMxBlock] : 127;
}

template <DType, int>
class Mxfp8Dequant;

struct PackedMxfp8 : PackedBlock<PackedMxfp8> {
  template <DType kType, int kAtoms>
  using Dequant = Mxfp8Dequant<kType, kAtoms>;
  using Multipliers = E8m0Multipliers<8, 120>;  // place_e4m3_pair gives values times 2^-120
  static constexpr bool kRowScales = true;

  BILLFISH_HOST_DEVICE static WeightFault validate(const Encoding& /*encoding*/, const Matrix& matrix,
                                                   int64_t row) {
    return is_mxfp8(matrix) ? Multipliers::validate(matrix, row) : WeightFault{};
  }

  BILLFISH_HOST_DEVICE static int shift_of(const Matrix& matrix, int64_t row, Packing /*packing*/) {
    return is_mxfp8(matrix) ? Multipliers::shift_of(matrix, row) : 0;
  }

  BILLFISH_HOST_DEVICE void pack(const Encoding& /*encoding*/, const LaneSource& source, int64_t first_column,
                                 int atom, int lane) {
    pack_e4m3(codes, source, first_column, atom, lane);
    if (lane % 4 != 0) return;
    scales[lane / 4][atom] = Multipliers::pack(
        source, first_column, [&](int half, int64_t column) { return mxfp8_scale(source, half, column); });
  }

  BILLFISH_HOST_DEVICE void unpack(const Encoding& /*encoding*/, const LaneRow& row, int first_column) const {
    unpack_e4m3(codes, row, first_column);
    if (is_mxfp8(row.to)) Multipliers::unpack(row, first_column, scales[row.lane / 4][row.atom]);
  }

  E4m3Pairs codes;
  uint32_t scales[8][kRowBlockAtoms];  // [g][atom], see pack_scales
};

// Block-scaled MMAs take the published scales. Elsewhere they are kept as the exact layout's exponents, which
// are shifted so that no partial sum overflows.
template <Packing kFor>
struct PackedMxfp8Raw : PackedBlock<PackedMxfp8, kFor> {
  using Multipliers = PackedMxfp8::Multipliers;
  static constexpr int kK = 2 * kStepDepth;
  static constexpr bool kRawE4m3 = true;
  static constexpr bool kRowScales = true;

  BILLFISH_HOST_DEVICE static int shift_of(const Matrix& matrix, int64_t row, Packing packing) {
    return kFor == Packing::kScaled ? 0 : PackedMxfp8::shift_of(matrix, row, packing);
  }

  // What is added to a row's published scales.
  BILLFISH_HOST_DEVICE static int offset_for(int shift) {
    return kFor == Packing::kScaled ? 0 : static_cast<int>(Multipliers::exponent(0, shift));
  }

  BILLFISH_HOST_DEVICE void pack(const Encoding& /*encoding*/, const LaneSource& source, int64_t first_column,
                                 int atom, int lane) {
    pack_e4m3(codes, source, first_column, atom, lane);
    const int64_t column = first_column + lane % 4 * kMxBlock;
    BILLFISH_CUDA_UNROLL()
    for (int half = 0; half < 2; ++half) {
      scales[lane / 4][half][atom][lane % 4] = static_cast<uint8_t>(
          source.holds(half, column) ? mxfp8_scale(source, half, column) + offset_for(source.shifts[half])
                                     : 0);
    }
  }

  BILLFISH_HOST_DEVICE void unpack(const Encoding& /*encoding*/, const LaneRow& row, int first_column) const {
    unpack_e4m3(codes, row, first_column);
    const int column = first_column + row.lane % 4 * kMxBlock;
    if (!is_mxfp8(row.to) || column >= row.to.k) return;
    row.scales()[column / kMxBlock] =
        static_cast<uint8_t>(scales[row.lane / 4][row.half][row.atom][row.lane % 4] - offset_for(row.shift));
  }

  SwizzledE4m3 codes;
  uint8_t scales[8][2][kRowBlockAtoms][4];  // [g][half][atom][32 k]
};
using PackedMxfp8E4m3 = PackedMxfp8Raw<Packing::kE4m3>;
using PackedMxfp8Scaled = PackedMxfp8Raw<Packing::kScaled>;

}  // namespace billfish::cuda
