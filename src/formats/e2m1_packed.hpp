// The order of e2m1 codes in a packed block for 16-bit MMAs, which MXFP4 and NVFP4 share.
#pragma once

#include "formats/packed_block.hpp"

namespace billfish::cuda {

// An e2m1 code's sign and magnitude at the bottom of bf16's exponent mean its value times 2^-126.
inline constexpr uint32_t kE2m1PairMask = 0x81C081C0U;

// The four registers of an MMA's A fragment, in eight integer instructions. Three pairs are whole bit
// fields. The multiply maps the bits that they leave over one-to-one onto the fourth pair's codes.
BILLFISH_HOST_DEVICE constexpr void unpack_e2m1(uint32_t word, uint32_t (&pairs)[4]) {
  const uint32_t turned = rotate_right(word, 6);
  pairs[0] = word & kE2m1PairMask;
  pairs[1] = turned & kE2m1PairMask;
  pairs[2] = (turned * 8) & kE2m1PairMask;
  pairs[3] = ((word & 0x001B001BU) * 0x888U) & kE2m1PairMask;
}

BILLFISH_HOST_DEVICE constexpr uint32_t place_e2m1_pair(uint32_t byte) {
  const uint32_t codes = (byte & 0xF) | (byte >> 4) << 16;
  return (codes & 0x00080008U) << 12 | (codes & 0x00070007U) << 6;
}

// The inverse of place_e2m1_pair.
BILLFISH_HOST_DEVICE constexpr uint8_t published_e2m1_pair(uint32_t pair) {
  const uint32_t codes = (pair >> 12 & 0x00080008U) | (pair >> 6 & 0x00070007U);
  return static_cast<uint8_t>(codes | codes >> 12);
}

// Nibble c holds the four spare bits (0, 1, 3 and 4) that unpack_e2m1 multiplies into code c.
inline constexpr uint64_t kSpareBitsOfCode = [] {
  uint64_t table = 0;
  for (uint32_t packed = 0; packed < 16; ++packed) {
    const uint32_t product = ((packed & 3) | (packed & 12) << 1) * 0x888U;
    table |= uint64_t{packed} << 4 * ((product >> 12 & 8) | (product >> 6 & 7));
  }
  return table;
}();

// The inverse of unpack_e2m1, from the published byte of each pair.
BILLFISH_HOST_DEVICE constexpr uint32_t pack_e2m1(const uint32_t (&bytes)[4]) {
  const auto spare = static_cast<uint32_t>((kSpareBitsOfCode >> 4 * (bytes[3] & 0xF) & 0xF) |
                                           (kSpareBitsOfCode >> 4 * (bytes[3] >> 4) & 0xF) << 16);
  return place_e2m1_pair(bytes[0]) | rotate_right(place_e2m1_pair(bytes[1]), 26) |
         rotate_right(place_e2m1_pair(bytes[2]), 29) | (spare & 0x00030003U) | (spare & 0x000C000CU) << 1;
}

// A lane's four fragments of one atom.
BILLFISH_HOST_DEVICE Words4 pack_codes(const LaneSource& source, int64_t first_column, int lane) {
  Words4 codes{};
  BILLFISH_CUDA_UNROLL()
  for (int fragment = 0; fragment < 4; ++fragment) {
    uint32_t bytes[4];
    BILLFISH_CUDA_UNROLL()
    for (int r = 0; r < 4; ++r) {
      const int64_t column = first_column + fragment_column(fragment, r, lane);
      bytes[r] = source.holds(r % 2, column) ? source.values[r % 2][column / 2] : 0;
    }
    codes.word[fragment] = pack_e2m1(bytes);
  }
  return codes;
}

BILLFISH_HOST_DEVICE void unpack_codes(const LaneRow& row, int first_column, const Words4& codes) {
  row.for_each_pair(first_column, [&](int fragment, int r, int column) {
    uint32_t pairs[4];
    unpack_e2m1(codes.word[fragment], pairs);
    row.values()[column / 2] = published_e2m1_pair(pairs[r]);
  });
}

}  // namespace billfish::cuda
