// The 8-bit codes that block FP8, FP8 by rows and MXFP8 share.
#pragma once

#include "formats/panel.hpp"
#include "formats/reference.hpp"

namespace billfish {

struct E4m3Codes {
  static double value(int code) { return reference::e4m3_value(code); }
  static uint32_t nearest_code(float value) { return float_to_e4m3(value); }
  BILLFISH_HOST_DEVICE static bool is_finite_at(const uint8_t* row, int64_t k) {
    return !e4m3_is_nan(row[k]);
  }

  static constexpr double kRms = 99.7;
  // Only a byte whose low seven bits are all set carries into its top bit. It loses an exponent bit.
  static uint64_t without_nans(uint64_t codes) {
    constexpr uint64_t kEachByte = 0x0101010101010101;
    return codes ^ ((((codes & 0x7F * kEachByte) + kEachByte) & 0x80 * kEachByte) >> 1);
  }
};

namespace cpu {

struct E4m3Step : PanelStep<kDepthMultiple> {
  static constexpr float kUnit = kE4m3Unit;

  uint8_t codes[kColumns][kPanelRows];
};

}  // namespace cpu

}  // namespace billfish
