// DeepSeek-V4's paged FP8 caches, for the ops that write and read them. A page of P entries has every entry's
// values, and then every entry's scales. A slot is page * P + the entry's index in its page.
#pragma once

#include "core/numbers.hpp"

namespace billfish::kv_cache {

// Where an entry's two parts are, in bytes from the start of page 0.
struct Offsets {
  int64_t values;
  int64_t scales;
};

template <int kValues, int kScales>
struct PageLayout {
  static constexpr int kValueBytes = kValues;
  static constexpr int kScaleBytes = kScales;
  static constexpr int kEntryBytes = kValues + kScales;

  static BILLFISH_HOST_DEVICE constexpr Offsets offsets(int64_t page, int64_t entry, int64_t page_entries,
                                                        int64_t page_stride) {
    const int64_t start = page * page_stride;
    return {start + entry * kValueBytes, start + page_entries * kValueBytes + entry * kScaleBytes};
  }
};

// Attention's keys, which are also its values. Values: 448 e4m3 bytes, then 64 rotary values in bf16. Scales:
// an e8m0 byte for each 64 of the e4m3 values, then a byte of padding.
struct Keys : PageLayout<576, 8> {
  static constexpr int kSize = 512;
  static constexpr int kRotary = 64;
  static constexpr int kQuantized = kSize - kRotary;  // also the offset of the rotary values
  static constexpr int kGroup = 64;                   // values that share a scale
  static constexpr int kGroups = kQuantized / kGroup;
};

// The indexer's keys: 128 e4m3 bytes, and an fp32 scale that is a power of two.
struct IndexKeys : PageLayout<128, 4> {
  static constexpr int kSize = 128;
};

// The scale of a group, as an e8m0 byte: the least power of two that is at least max(amax, 1e-4) / 448.
// Since 448 is 1.75 * 2^8, that needs no division. It is from 105 to 247, even if `amax` is not finite.
BILLFISH_HOST_DEVICE uint8_t scale_byte(float amax) {
  constexpr float kLeast = 1e-4F;
  constexpr uint32_t kLargestFinite = 0x7F7FFFFFU;
  constexpr uint32_t kCarryAbove175 = 0x001FFFFFU;
  const uint32_t bits = float_bits(amax > kLeast ? amax : kLeast);
  return static_cast<uint8_t>((((bits < kLargestFinite ? bits : kLargestFinite) + kCarryAbove175) >> 23) - 8);
}

// What values are multiplied by before they are rounded to e4m3, for a byte that scale_byte() gave.
BILLFISH_HOST_DEVICE float inverse_scale(uint8_t byte) { return float_from_bits((254U - byte) << 23); }

}  // namespace billfish::kv_cache
