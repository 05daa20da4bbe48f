// What every CPU weight layout shares. A panel is 32 rows, one for each SIMD lane of its accumulators. It is
// stored as a series of steps: a few columns of all its rows, under one scale for each row.
#pragma once

#include "formats/format.hpp"

namespace billfish::cpu {

inline constexpr int kPanelRows = 32;
inline constexpr int kHalfRows = kPanelRows / 2;
inline constexpr int kRunColumns = 8;  // a run is the columns in one word of 4-bit codes
inline constexpr int kLineBytes = 64;  // of a cache line
// An e4m3 code's fields at the bottom of fp16's exponent mean its value over this, subnormals included.
inline constexpr float kE4m3Unit = 256;

// The loops take a run's columns in the order in which its nibbles come apart: the even ones, then the odd. A
// column's position in that order is its place.
constexpr int column_at(int place) { return place % 4 * 2 + place / 4; }

// The faster arithmetic that a row, or a whole projection, can take without changing any weight.
struct Shortcuts {
  bool int8;            // int8 activations
  bool fuses_to_bytes;  // twice each weight, over its row's base, is an int8
  bool fuses_to_bf16;   // each weight times its scale is zero or a normal bf16
};

struct RowSurvey {
  Shortcuts shortcuts;
  uint8_t base;  // under kShiftScales, the row's smallest scale
};

// Instructions for bf16 flush subnormals. Between these exponent fields, no scale takes a weight near one.
constexpr bool is_moderate(int exponent) { return exponent >= 127 - 64 && exponent <= 127 + 64; }

// A format's Step derives from this, and overrides the properties in which it differs. It adds
//   codes[][kPanelRows]             each row's published bytes, transposed in units of the array's element
//   uint8_t scales[kPanelRows]      the published bytes, where a block is one step of one row, or
//   float scales[n]                 one for each kPanelRows / n rows, or nothing
//   survey(encoding, matrix, row)   a RowSurvey
// Its decoder is in its folder's cpu.hpp.
template <int kStepColumns>
struct PanelStep {
  static constexpr int kColumns = kStepColumns;
  static constexpr int kPlacesAtOnce = 1;  // that one call of decode_weights gives
  static constexpr float kUnit = 1;        // its decoder gives weights this much too small
  static constexpr float kInt8Unit = 1;    // and its int8 products, besides. 1 where weights are doubled
  // With int8 activations, scales are left shifts from the row's base, so a whole group is summed in
  // integers.
  static constexpr bool kShiftScales = false;
};

template <typename Step>
concept HasFloatScales = std::is_floating_point_v<std::remove_extent_t<decltype(Step::scales)>>;

}  // namespace billfish::cpu
