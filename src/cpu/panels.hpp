// Prepared weights on a CPU. A panel is 16 rows, one for each lane of a sum, stored as one step for each 32
// columns and then the rows' biases. In a gated projection a panel is 8 gate rows and the same 8 up rows.
#pragma once

#include "layer/limits.hpp"
#include "layer/shape.hpp"

namespace billfish::cpu {

inline constexpr int kPanelRows = 16;
inline constexpr int kHalfRows = kPanelRows / 2;
inline constexpr int kStepColumns = kDepthMultiple;

struct Mxfp4Step {
  static constexpr int kWordColumns = 8;
  uint32_t words[kStepColumns / kWordColumns][kPanelRows];  // the lowest nibble is the first column
  uint8_t scales[kPanelRows];
};

struct Fp8Step {
  uint8_t values[kStepColumns][kPanelRows];
  float scales[2];  // a half never crosses a block's edge
};

struct PanelLayout {
  explicit PanelLayout(const Projection& projection)
      : format(projection.encoding.format),
        panel_features(projection.gated ? kHalfRows : kPanelRows),
        panels(ceil_div(projection.features, panel_features)),
        steps(projection.k / kStepColumns),
        bias_offset(steps * (format == BILLFISH_MXFP4 ? sizeof(Mxfp4Step) : sizeof(Fp8Step))),
        panel_bytes(bias_offset + kPanelRows * sizeof(float)) {}

  [[nodiscard]] size_t bytes() const { return round_up(panels * panel_bytes, kBufferAlignment); }

  billfish_format format;
  int panel_features;
  int64_t panels;
  int64_t steps;
  size_t bias_offset;
  size_t panel_bytes;
};

// Writes every byte of the layout. Rows past the last feature are zero.
void pack_panels(const Projection& projection, const PrepareJob& job);

}  // namespace billfish::cpu
