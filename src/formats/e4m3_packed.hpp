// The two orders of e4m3 codes in a packed block, which the 8-bit formats share.
#pragma once

#include "formats/packed_block.hpp"

namespace billfish::cuda {

// ---- For 16-bit MMAs: [atom][32 k][lane], the bytes of two fragments in MMA order ----

using E4m3Pairs = Words4[kRowBlockAtoms][2][32];

BILLFISH_HOST_DEVICE void pack_e4m3(E4m3Pairs& codes, const LaneSource& source, int64_t first_column,
                                    int atom, int lane) {
  BILLFISH_CUDA_UNROLL()
  for (int block = 0; block < 2; ++block) {
    Words4 words{};
    BILLFISH_CUDA_UNROLL()
    for (int i = 0; i < 16; ++i) {
      const int half = i / 2 % 2;
      const int64_t column = first_column + block * 32 + i / 4 * 8 + lane % 4 * 2 + i % 2;
      if (source.holds(half, column)) words.word[i / 4] |= uint32_t{source.values[half][column]} << i % 4 * 8;
    }
    codes[atom][block][lane] = words;
  }
}

BILLFISH_HOST_DEVICE void unpack_e4m3(const E4m3Pairs& codes, const LaneRow& row, int first_column) {
  row.for_each_pair(first_column, [&](int fragment, int r, int column) {
    const uint32_t word = codes[row.atom][fragment / 2][row.lane].word[fragment % 2 * 2 + r / 2];
    store_unaligned(row.values() + column, static_cast<uint16_t>(word >> 16 * row.half));
  });
}

// ---- For FP8 tensor cores: [atom][half][g][16 k ^ g], which is wgmma's 128-byte swizzle ----

using SwizzledE4m3 = Words4[kRowBlockAtoms][2][8][8];

// Lane 4 * g + q takes k from 32 * q to 32 * q + 31.
BILLFISH_HOST_DEVICE void pack_e4m3(SwizzledE4m3& codes, const LaneSource& source, int64_t first_column,
                                    int atom, int lane) {
  const int g = lane / 4;
  BILLFISH_CUDA_UNROLL()
  for (int i = 0; i < 4; ++i) {
    const int half = i / 2;
    const int chunk = lane % 4 * 2 + i % 2;
    const int64_t column = first_column + chunk * 16;
    codes[atom][half][g][chunk ^ g] =
        source.holds(half, column) ? load_unaligned<Words4>(source.values[half], column / 16) : Words4{};
  }
}

BILLFISH_HOST_DEVICE void unpack_e4m3(const SwizzledE4m3& codes, const LaneRow& row, int first_column) {
  const int g = row.lane / 4;
  for (int chunk = row.lane % 4 * 2; chunk < row.lane % 4 * 2 + 2; ++chunk) {
    const int column = first_column + chunk * 16;
    if (column < row.to.k) store_unaligned(row.values() + column, codes[row.atom][row.half][g][chunk ^ g]);
  }
}

}  // namespace billfish::cuda
