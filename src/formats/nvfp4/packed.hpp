// NVFP4's GPU layout.
#pragma once

#include "formats/e2m1_packed.hpp"
#include "formats/e8m0_packed.hpp"

namespace billfish::cuda {

// A scale is kept as unsigned e5m3: the exponent and mantissa, in fp16, of this much times it. Every scale
// but zero is then a normal number, which is all that the move to bf16 can handle. The dequant gives weights
// that much too small.
inline constexpr float kNvfp4Rebias = 0x1p7F;

BILLFISH_HOST_DEVICE uint32_t e4m3_to_e5m3(uint8_t scale) {
  return float_to_f16(e4m3_to_float(scale) * kNvfp4Rebias) >> 7;
}

BILLFISH_HOST_DEVICE uint8_t e5m3_to_e4m3(uint32_t byte) {
  return float_to_e4m3(f16_to_float(static_cast<uint16_t>(byte << 7)) * (1 / kNvfp4Rebias));
}

// From bytes [16 k][half]. The first two lie where bf16 needs them.
BILLFISH_HOST_DEVICE constexpr uint32_t pack_e5m3(const uint32_t (&bytes)[2][2]) {
  return rotate_right(pack_scales(bytes), 3);
}

// Brings the bytes of a lane's two rows for one fragment to bit `bit` of each half. Other bits need masking.
BILLFISH_HOST_DEVICE constexpr uint32_t align_e5m3(uint32_t word, int fragment, int bit) {
  const int turn = (36 + 8 * fragment - bit) % 32;
  return turn == 0 ? word : rotate_right(word, turn);
}

template <DType, int>
class Nvfp4Dequant;

struct PackedNvfp4 : PackedBlock<PackedNvfp4> {
  template <DType kType, int kAtoms>
  using Dequant = Nvfp4Dequant<kType, kAtoms>;
  static constexpr int kKMultiple = kNvBlock;
  static constexpr bool kGlobalScale = true;
  static constexpr float kRebias = kNvfp4Rebias;

  BILLFISH_HOST_DEVICE static WeightFault validate(const Encoding& /*encoding*/, const Matrix& matrix,
                                                   int64_t row) {
    for (int64_t block = 0; block < matrix.k / kNvBlock; ++block) {
      if (scale_row(matrix, row)[block] >= 0x80) return {WeightFault::kScaleSigned, block};
    }
    return {};
  }

  BILLFISH_HOST_DEVICE void pack(const Encoding& /*encoding*/, const LaneSource& source, int64_t first_column,
                                 int atom, int lane) {
    codes[atom][lane] = pack_codes(source, first_column, lane);
    const int block = lane % 4;
    if (block >= 2) return;
    uint32_t bytes[2][2] = {};
    BILLFISH_CUDA_UNROLL()
    for (int i = 0; i < 4; ++i) {
      const int64_t column = first_column + (block * 2 + i / 2) * kNvBlock;
      if (source.holds(i % 2, column))
        bytes[i / 2][i % 2] = e4m3_to_e5m3(source.scales(i % 2)[column / kNvBlock]);
    }
    scales[lane / 4][atom][block] = pack_e5m3(bytes);
  }

  BILLFISH_HOST_DEVICE void unpack(const Encoding& /*encoding*/, const LaneRow& row, int first_column) const {
    unpack_codes(row, first_column, codes[row.atom][row.lane]);
    const int fragment = row.lane % 4;
    const int column = first_column + fragment * kNvBlock;
    if (column >= row.to.k) return;
    const uint32_t bytes = align_e5m3(scales[row.lane / 4][row.atom][fragment / 2], fragment % 2, 0);
    row.scales()[column / kNvBlock] = e5m3_to_e4m3(bytes >> 16 * row.half & 0xFF);
  }

  Words4 codes[kRowBlockAtoms][32];       // [atom][lane]: one word for each 16 k, see pack_e2m1
  uint32_t scales[8][kRowBlockAtoms][2];  // [g][atom][32 k], see pack_e5m3
};

}  // namespace billfish::cuda
