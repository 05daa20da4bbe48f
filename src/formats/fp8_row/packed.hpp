// The layout of FP8 by rows for FP8 tensor cores that apply no scales. Its other layouts are MXFP8's.
#pragma once

#include "formats/fp8_block/packed.hpp"
#include "formats/mxfp8/packed.hpp"

namespace billfish::cuda {

// Block FP8's, with block scales of 1, so that it takes the same main loops.
struct PackedE4m3Rows : PackedBlock<PackedMxfp8, Packing::kE4m3> {
  static constexpr int kK = PackedE4m3::kK;
  static constexpr bool kRawE4m3 = true;
  static constexpr bool kRowScales = true;

  BILLFISH_HOST_DEVICE void pack(const Encoding& /*encoding*/, const LaneSource& source, int64_t first_column,
                                 int atom, int lane) {
    pack_e4m3(codes, source, first_column, atom, lane);
    if (lane < 4) scales[atom / 2][atom % 2][lane] = 1;
  }

  BILLFISH_HOST_DEVICE void unpack(const Encoding& /*encoding*/, const LaneRow& row, int first_column) const {
    unpack_e4m3(codes, row, first_column);
  }

  SwizzledE4m3 codes;
  decltype(PackedE4m3::scales) scales;
};
static_assert(sizeof(PackedE4m3Rows) == sizeof(PackedE4m3));

}  // namespace billfish::cuda
