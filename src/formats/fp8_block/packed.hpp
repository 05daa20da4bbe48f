// Block FP8's GPU layouts: for 16-bit MMAs, and for FP8 tensor cores.
#pragma once

#include "formats/e4m3_packed.hpp"

namespace billfish::cuda {

template <DType, int>
class Fp8Dequant;

// Blocks are multiples of 32 rows, so one lane's scales serve a whole pair of atoms.
struct PackedFp8 : PackedBlock<PackedFp8> {
  template <DType kType, int kAtoms>
  using Dequant = Fp8Dequant<kType, kAtoms>;

  BILLFISH_HOST_DEVICE void pack(const Encoding& encoding, const LaneSource& source, int64_t first_column,
                                 int atom, int lane) {
    pack_e4m3(codes, source, first_column, atom, lane);
    if (lane >= 2 || atom % 2 != 0) return;
    BILLFISH_CUDA_UNROLL()
    for (int half = 0; half < 2; ++half)
      scales[atom / 2][lane][half] = source.block_scale(encoding, half, first_column + lane * 32);
  }

  BILLFISH_HOST_DEVICE void unpack(const Encoding& encoding, const LaneRow& row, int first_column) const {
    unpack_e4m3(codes, row, first_column);
    const int block = row.lane % 4;
    if (block < 2)
      row.store_block_scale(encoding, first_column + block * 32, scales[row.atom / 2][block][row.half]);
  }

  E4m3Pairs codes;
  float scales[2][2][2];  // [pair of atoms][32 k][half]
};

struct PackedE4m3 : PackedBlock<PackedFp8, Packing::kE4m3> {
  static constexpr int kK = 2 * kStepDepth;
  static constexpr bool kRawE4m3 = true;

  static constexpr bool serves(Packing packing) {
    return packing == Packing::kE4m3 || packing == Packing::kScaled;
  }

  BILLFISH_HOST_DEVICE void pack(const Encoding& encoding, const LaneSource& source, int64_t first_column,
                                 int atom, int lane) {
    pack_e4m3(codes, source, first_column, atom, lane);
    if (lane >= 4 || atom % 2 != 0) return;
    BILLFISH_CUDA_UNROLL()
    for (int half = 0; half < 2; ++half)
      scales[atom / 2][half][lane] = source.block_scale(encoding, half, first_column + lane * 32);
  }

  BILLFISH_HOST_DEVICE void unpack(const Encoding& encoding, const LaneRow& row, int first_column) const {
    unpack_e4m3(codes, row, first_column);
    const int block = row.lane % 4;
    row.store_block_scale(encoding, first_column + block * 32, scales[row.atom / 2][row.half][block]);
  }

  SwizzledE4m3 codes;
  float scales[2][2][4];  // [pair of atoms][half][32 k]
};

}  // namespace billfish::cuda
