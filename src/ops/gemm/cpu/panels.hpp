// A projection's prepared weights on a CPU: panels, each its steps (formats/panel.hpp) and then a footer, and
// a trailer after the last. Under has_row_scales, each footer is followed by its rows' scales.
// In a gated projection a panel is 16 gate rows and the same 16 up rows.
#pragma once

#include <array>
#include <span>

#include "core/limits.hpp"
#include "formats/shape.hpp"

namespace billfish::cpu {

// Fp8 activations on a CPU. Values are rounded to e4m3 as on a GPU and widened again, so the kernels need not
// know, and the effect on a model can be measured without a GPU. This is the scale of each 128.
enum class Rounding : uint8_t {
  kNone,
  kGroups,            // any float
  kPowerOfTwoGroups,  // where the weights' scales are E8M0, or one for each row
};
inline constexpr int kRoundings = 3;

Rounding fp8_rounding(const Projection& projection, const PackParams& params);

void round_input(Rounding rounding, std::span<float> row);
// For the input of a down projection. The result does not carry the routing weight.
void round_gated(Rounding rounding, std::span<float> row, float routing_weight);

using PanelValues = std::array<float, kPanelRows>;  // one for each row

template <typename Visit>
auto with_step_type(billfish_format format, const Visit& visit) {
  return with_format(
      format, [&]<typename Format>(Format) { return visit.template operator()<typename Format::Step>(); });
}

struct PanelFooter {
  PanelValues biases;
  uint8_t bases[kPanelRows];  // see RowSurvey
};

struct PanelTrailer {
  PanelValues factors;     // multiply a panel's accumulators, before the bias
  float global_scales[2];  // as published, since a reciprocal cannot be undone
  Rounding rounding;       // of the projection's input
  Shortcuts shortcuts;
};

enum class Placement : uint8_t {
  kCopied,
  kInPlace,  // panels are only footers, and the addresses of the published matrices follow the trailer
};

// One matrix of a projection.
struct PublishedRows {
  const uint8_t* values;
  int64_t values_stride;
  const uint8_t* scales;
  int64_t scales_stride;
  int64_t scales_dtype;  // wide, so that the struct has no padding
};
using Published = std::array<PublishedRows, 2>;

struct PanelLayout {
  PanelLayout(const Projection& laid_out, Placement where)
      : projection(laid_out),
        placement(where),
        panel_features(projection.gated ? kHalfRows : kPanelRows),
        panels(ceil_div(projection.features, panel_features)),
        step_columns(with_step_type(format(), []<typename Step>() { return Step::kColumns; })),
        step_bytes(with_step_type(format(), []<typename Step>() { return sizeof(Step); })),
        steps(projection.k / step_columns),
        footer_offset(placement == Placement::kCopied ? steps * step_bytes : 0),
        row_scales_offset(footer_offset + sizeof(PanelFooter)),
        panel_bytes(round_up(
            row_scales_offset + (has_row_scales(projection.encoding) ? sizeof(PanelValues) : 0), kLineBytes)),
        trailer_offset(panels * panel_bytes) {}

  [[nodiscard]] billfish_format format() const { return projection.encoding.format; }
  [[nodiscard]] size_t published_offset() const { return trailer_offset + sizeof(PanelTrailer); }
  [[nodiscard]] size_t bytes() const {
    return round_up(published_offset() + sizeof(Published), kBufferAlignment);
  }
  [[nodiscard]] const PanelFooter& footer(const uint8_t* prepared, int64_t panel) const {
    return *reinterpret_cast<const PanelFooter*>(prepared + panel * panel_bytes + footer_offset);
  }
  [[nodiscard]] const PanelTrailer& trailer(const uint8_t* prepared) const {
    return *reinterpret_cast<const PanelTrailer*>(prepared + trailer_offset);
  }
  // What multiplies a panel's finished sums: its rows' scales, a global scale, or ones.
  [[nodiscard]] PanelValues factors(const uint8_t* prepared, int64_t panel) const {
    if (!has_row_scales(projection.encoding)) return trailer(prepared).factors;
    return load_unaligned<PanelValues>(prepared + panel * panel_bytes + row_scales_offset);
  }
  [[nodiscard]] Published published(const uint8_t* prepared) const {
    return load_unaligned<Published>(prepared + published_offset());
  }

  Projection projection;
  Placement placement;
  int panel_features;
  int64_t panels;
  int step_columns;
  size_t step_bytes;
  int64_t steps;
  size_t footer_offset;
  size_t row_scales_offset;
  size_t panel_bytes;
  size_t trailer_offset;
};

// Writes every byte of the layout.
void pack_panels(const PanelLayout& layout, const PackParams& params, billfish_activations activations);
void unpack_panels(const PanelLayout& layout, const UnpackParams& params);

// Transposes published rows into a panel's steps: once for a copy, or in every call for weights left in
// place.
class PanelRows {
 public:
  // Lanes past the last feature repeat it.
  PanelRows(const PanelLayout& layout, const Published& published, int64_t panel);

  [[nodiscard]] const uint8_t* values(int lane) const { return values_[lane]; }
  void write_steps(int64_t first, int64_t count, uint8_t* steps) const;

 private:
  using Rows = std::array<const uint8_t*, kPanelRows>;

  template <typename Step>
  void write(int64_t first, int64_t count, Step* steps) const;

  Encoding encoding_;
  Rows values_;
  Rows scales_;
  std::array<DType, 2> scales_dtypes_;  // of each half
};

}  // namespace billfish::cpu
