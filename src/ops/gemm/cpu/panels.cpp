#include "ops/gemm/cpu/panels.hpp"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <utility>

#include "cpu/threads.hpp"
#include "cpu/transpose.hpp"

namespace billfish::cpu {
namespace {

// PanelRows: published rows to steps, by transposing squares in 16-byte vectors.

static_assert(std::endian::native == std::endian::little, "published bytes are read as words");

// Every CPU that matters has vectors of this size.
using SixteenBytes [[gnu::vector_size(16)]] = uint8_t;
using FourWords [[gnu::vector_size(16)]] = uint32_t;

// Copies `count` steps' worth of each row, from step `first` on, to the member of the steps that holds one or
// more columns of kPanelRows elements.
template <typename Step, typename Columns, typename Base>
void transpose(const std::array<const uint8_t*, kPanelRows>& rows, int64_t first, size_t count, Step* steps,
               Columns Base::*member) {
  constexpr size_t kElement = sizeof(std::remove_all_extents_t<Columns>);
  using Vector = std::conditional_t<kElement == 1, SixteenBytes, FourWords>;
  constexpr size_t kColumnBytes = kPanelRows * kElement;
  constexpr size_t kColumns = sizeof(Columns) / kColumnBytes;
  constexpr size_t kSide = sizeof(Vector) / kElement;
  constexpr size_t kSteps = ceil_div(kSide, kColumns);  // that make whole squares
  for (size_t top = 0; top < kPanelRows; top += kSide) {
    const uint8_t* from[kSide];
    for (size_t row = 0; row < kSide; ++row) from[row] = rows[top + row] + first * kColumns * kElement;
    uint8_t* to = reinterpret_cast<uint8_t*>(&(steps->*member)) + top * kElement;
    const auto offset_of = [](size_t column) {
      return column / kColumns * sizeof(Step) + column % kColumns * kColumnBytes;
    };
    size_t step = 0;
    for (; step + kSteps <= count; step += kSteps, to += kSteps * sizeof(Step)) {
#pragma GCC unroll 2
      for (size_t left = 0; left < kSteps * kColumns; left += kSide) {
        Vector square[kSide];
#pragma GCC unroll 16
        for (size_t row = 0; row < kSide; ++row) {
          square[row] = load_unaligned<Vector>(from[row] + (step * kColumns + left) * kElement);
        }
        transpose_square(square);
#pragma GCC unroll 16
        for (size_t place = 0; place < kSide; ++place)
          std::memcpy(to + offset_of(left + place), &square[place], sizeof(Vector));
      }
    }
    for (size_t column = 0; column < (count - step) * kColumns; ++column) {
      for (size_t row = 0; row < kSide; ++row) {
        std::memcpy(to + offset_of(column) + row * kElement,
                    from[row] + (step * kColumns + column) * kElement, kElement);
      }
    }
  }
}

}  // namespace

PanelRows::PanelRows(const PanelLayout& layout, const Published& published, int64_t panel)
    : encoding_(layout.projection.encoding) {
  for (int half = 0; half < 2; ++half) {
    const bool gated = layout.projection.gated;
    const PublishedRows& matrix = published[gated ? half : 0];
    const int64_t top = panel * layout.panel_features + (gated ? 0 : half * kHalfRows);
    const int64_t last = layout.projection.features - 1;
    const int64_t block = std::min(top, last) / block_rows(encoding_);
    scales_dtypes_[half] = static_cast<DType>(matrix.scales_dtype);
    for (int lane = 0; lane < kHalfRows; ++lane) {
      const int64_t row = std::min(top + lane, last);
      values_[half * kHalfRows + lane] = matrix.values + row * matrix.values_stride;
      scales_[half * kHalfRows + lane] =
          matrix.scales + (block_rows(encoding_) == 1 ? row : block) * matrix.scales_stride;
    }
  }
}

template <typename Step>
void PanelRows::write(int64_t first, int64_t count, Step* steps) const {
  transpose(values_, first, count, steps, &Step::codes);
  if constexpr (HasFloatScales<Step>) {
    constexpr int kRows = kPanelRows / std::extent_v<decltype(Step::scales)>;
    const int columns = block_k(encoding_);
    for (int64_t step = 0; step < count; ++step) {
      const int block = static_cast<int>((first + step) * Step::kColumns) / columns;
      for (int lane = 0; lane < kPanelRows; lane += kRows) {
        steps[step].scales[lane / kRows] = load_float(scales_[lane], scales_dtypes_[lane / kHalfRows], block);
      }
    }
  } else if constexpr (requires { &Step::scales; }) {
    transpose(scales_, first, count, steps, &Step::scales);
  }
}

void PanelRows::write_steps(int64_t first, int64_t count, uint8_t* steps) const {
  with_step_type(encoding_.format,
                 [&]<typename Step>() { write(first, count, reinterpret_cast<Step*>(steps)); });
}

namespace {

constexpr int64_t kExportSteps = 16;

uint8_t* row_at(void* rows, int64_t stride, int64_t row) {
  return static_cast<uint8_t*>(rows) + row * stride;
}

// Writes one row's part of step number `index`.
template <typename Step>
void unpack_step(const Encoding& encoding, const Step& step, int64_t index, int lane, const Destination& to,
                 int64_t row) {
  uint8_t* values = row_at(to.values, to.values_stride, row) + index * (sizeof step.codes / kPanelRows);
  for (const auto& codes : step.codes) {
    std::memcpy(values, &codes[lane], sizeof codes[lane]);
    values += sizeof codes[lane];
  }
  if constexpr (HasFloatScales<Step>) {
    constexpr int kRows = kPanelRows / std::extent_v<decltype(Step::scales)>;
    if (lane % kRows != 0 || row % block_rows(encoding) != 0) return;
    restore_float(row_at(to.scales, to.scales_stride, row / block_rows(encoding)), to.scales_dtype,
                  index * Step::kColumns / block_k(encoding), step.scales[lane / kRows]);
  } else if constexpr (requires { step.scales; }) {
    row_at(to.scales, to.scales_stride, row)[index] = step.scales[lane];
  }
}

// Calls visit(matrix, row, lane) for each of a panel's rows that is not padding.
template <typename Params, typename Visit>
void for_each_row(const PanelLayout& layout, const Params& params, int64_t panel, const Visit& visit) {
  for (int lane = 0; lane < kPanelRows; ++lane) {
    const int64_t row = panel * layout.panel_features + lane % layout.panel_features;
    if (row < params.first.features)
      visit(lane < layout.panel_features ? params.first : params.second, row, lane);
  }
}

template <typename Step>
void unpack_steps(const PanelLayout& layout, const UnpackParams& params, int64_t panel) {
  Step transposed[kExportSteps];
  for (int64_t first = 0; first < layout.steps; first += kExportSteps) {
    const int64_t count = std::min(kExportSteps, layout.steps - first);
    const Step* steps = transposed;
    if (layout.placement == Placement::kInPlace) {
      PanelRows(layout, layout.published(params.prepared), panel)
          .write_steps(first, count, reinterpret_cast<uint8_t*>(transposed));
    } else {
      steps = reinterpret_cast<const Step*>(params.prepared + panel * layout.panel_bytes) + first;
    }
    for_each_row(layout, params, panel, [&](const Destination& to, int64_t row, int lane) {
      for (int64_t step = 0; step < count; ++step) {
        unpack_step(layout.projection.encoding, steps[step], first + step, lane, to, row);
      }
    });
  }
}

PublishedRows rows_of(const Encoding& encoding, const Matrix& matrix) {
  const bool scaled = has_scales(encoding);
  return {value_row(matrix, 0), matrix.values_stride, scaled ? scale_row(matrix, 0) : nullptr,
          scaled ? matrix.scales_stride : 0, scaled ? matrix.scales_dtype : 0};
}

PanelTrailer trailer_of(const Projection& projection, const PackParams& params) {
  PanelTrailer trailer{};
  trailer.factors.fill(1);
  if (!has_global_scale(projection.encoding)) return trailer;
  for (int lane = 0; lane < kPanelRows; ++lane) {
    const Matrix& matrix = projection.gated && lane >= kHalfRows ? params.second : params.first;
    trailer.factors[lane] = global_factor(matrix);
    trailer.global_scales[lane / kHalfRows] = load_unaligned<float>(matrix.global_scale);
  }
  return trailer;
}

}  // namespace

void pack_panels(const PanelLayout& layout, const PackParams& params, billfish_activations activations) {
  const Projection& projection = layout.projection;
  const Published published{rows_of(projection.encoding, params.first),
                            rows_of(projection.encoding, projection.gated ? params.second : params.first)};
  const auto survey_row = with_step_type(layout.format(), []<typename Step>() { return &Step::survey; });
  const bool by_rows = has_row_scales(projection.encoding);
  std::atomic<bool> int8 = activations == BILLFISH_ACTIVATIONS_INT8;
  std::atomic<bool> to_bytes = true;
  std::atomic<bool> to_bf16 = true;
  // Each thread is the first to touch the panels that its share of a run will start with.
  parallel_for(threads_for(projection.features * projection.k), layout.panels, [&](int64_t index) {
    uint8_t* panel = params.prepared + index * layout.panel_bytes;
    if (layout.placement == Placement::kCopied) {
      PanelRows(layout, published, index).write_steps(0, layout.steps, panel);
    }
    PanelFooter footer{};
    PanelValues row_scales{};
    for_each_row(layout, params, index, [&](const Matrix& matrix, int64_t row, int lane) {
      const RowSurvey survey = survey_row(projection.encoding, matrix, row);
      if (int8 && !survey.shortcuts.int8) int8 = false;
      if (to_bytes && !survey.shortcuts.fuses_to_bytes) to_bytes = false;
      if (to_bf16 && !survey.shortcuts.fuses_to_bf16) to_bf16 = false;
      footer.bases[lane] = survey.base;
      footer.biases[lane] = bias_at(matrix, row);
      if (by_rows) row_scales[lane] = load_float(scale_row(matrix, row), matrix.scales_dtype);
    });
    std::memset(panel + layout.footer_offset, 0, layout.panel_bytes - layout.footer_offset);
    std::memcpy(panel + layout.footer_offset, &footer, sizeof footer);
    if (by_rows) std::memcpy(panel + layout.row_scales_offset, &row_scales, sizeof row_scales);
  });
  PanelTrailer trailer = trailer_of(projection, params);
  trailer.shortcuts = {int8, to_bytes, to_bf16};
  if (activations == BILLFISH_ACTIVATIONS_FP8) trailer.rounding = fp8_rounding(projection, params);
  std::memset(params.prepared + layout.trailer_offset, 0, layout.bytes() - layout.trailer_offset);
  std::memcpy(params.prepared + layout.trailer_offset, &trailer, sizeof trailer);
  if (layout.placement == Placement::kInPlace) {
    std::memcpy(params.prepared + layout.published_offset(), &published, sizeof published);
  }
}

void unpack_panels(const PanelLayout& layout, const UnpackParams& params) {
  const Projection& projection = layout.projection;
  parallel_for(threads_for(projection.features * projection.k), layout.panels, [&](int64_t index) {
    with_step_type(layout.format(), [&]<typename Step>() { unpack_steps<Step>(layout, params, index); });
    const PanelValues factors = layout.factors(params.prepared, index);
    for_each_row(layout, params, index, [&](const Destination& to, int64_t row, int lane) {
      if (has_row_scales(projection.encoding))
        restore_float(row_at(to.scales, to.scales_stride, row), to.scales_dtype, 0, factors[lane]);
      if (!projection.bias) return;
      restore_float(row_at(to.bias, to.bias_stride, row), to.bias_dtype, 0,
                    layout.footer(params.prepared, index).biases[lane]);
    });
  });
  if (!has_global_scale(projection.encoding)) return;
  const PanelTrailer& trailer = layout.trailer(params.prepared);
  restore_float(params.first.global_scale, BILLFISH_F32, 0, trailer.global_scales[0]);
  if (projection.gated) restore_float(params.second.global_scale, BILLFISH_F32, 0, trailer.global_scales[1]);
}

}  // namespace billfish::cpu
