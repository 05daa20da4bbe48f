// Prepared weights on a CPU. A panel is 16 rows, one for each lane of a sum, stored as one step for each run
// of columns under one scale, and then the rows' biases. In a gated projection a panel is 8 gate rows and the
// same 8 up rows. A trailer follows the last panel.
#pragma once

#include <array>

#include "cpu/rounding.hpp"
#include "layer/limits.hpp"
#include "layer/shape.hpp"

namespace billfish::cpu {

inline constexpr int kPanelRows = 16;
inline constexpr int kHalfRows = kPanelRows / 2;
inline constexpr int kWordColumns = 8;  // of e2m1

using PanelValues = std::array<float, kPanelRows>;  // one for each row

template <int kBlock>
struct E2m1Step {
  static constexpr int kColumns = kBlock;
  uint32_t words[kColumns / kWordColumns][kPanelRows];  // the lowest nibble is the first column
  uint8_t scales[kPanelRows];
};
using Mxfp4Step = E2m1Step<kMxBlock>;
using Nvfp4Step = E2m1Step<kNvBlock>;

struct Fp8Step {
  static constexpr int kColumns = kDepthMultiple;
  uint8_t values[kColumns][kPanelRows];
  float scales[2];  // a half never crosses a block's edge
};

struct Bf16Step {
  static constexpr int kColumns = kNvBlock;
  uint16_t values[kColumns][kHalfRows][2];  // rows r and r + 8 share a word, so widening needs no shuffle
};

template <typename Visit>
auto with_step_type(billfish_format format, const Visit& visit) {
  if (format == BILLFISH_MXFP4) return visit.template operator()<Mxfp4Step>();
  if (format == BILLFISH_NVFP4) return visit.template operator()<Nvfp4Step>();
  if (format == BILLFISH_FP8_BLOCK) return visit.template operator()<Fp8Step>();
  return visit.template operator()<Bf16Step>();
}

struct PanelTrailer {
  PanelValues factors;     // multiply a panel's sums, before the bias
  float global_scales[2];  // as published, since a reciprocal cannot be undone
  Rounding rounding;       // of the projection's input
  uint8_t padding[3];
};

struct PanelLayout {
  explicit PanelLayout(const Projection& projection)
      : format(projection.encoding.format),
        panel_features(projection.gated ? kHalfRows : kPanelRows),
        panels(ceil_div(projection.features, panel_features)),
        steps(projection.k / with_step_type(format, []<typename Step>() { return Step::kColumns; })),
        bias_offset(steps * with_step_type(format, []<typename Step>() { return sizeof(Step); })),
        panel_bytes(bias_offset + sizeof(PanelValues)),
        trailer_offset(panels * panel_bytes) {}

  [[nodiscard]] size_t bytes() const {
    return round_up(trailer_offset + sizeof(PanelTrailer), kBufferAlignment);
  }
  [[nodiscard]] PanelTrailer trailer(const uint8_t* prepared) const {
    return load_unaligned<PanelTrailer>(prepared + trailer_offset);
  }

  billfish_format format;
  int panel_features;
  int64_t panels;
  int64_t steps;
  size_t bias_offset;
  size_t panel_bytes;
  size_t trailer_offset;
};

// Writes every byte of the layout. Rows past the last feature are zero.
void pack_panels(const Projection& projection, const PrepareJob& job, Rounding rounding);
void unpack_panels(const Projection& projection, const ExportJob& job);

}  // namespace billfish::cpu
