// Both sources end in widen_columns, which reads a row's codes in their published order. A panel's codes are
// transposed back to that order first, which moves far fewer bytes than transposing the floats would.
#include <bit>
#include <numeric>

#include "cpu/clones.hpp"
#include "cpu/floats.hpp"
#include "cpu/threads.hpp"
#include "cpu/transpose.hpp"
#include "ops/dequantize/op.hpp"
#include "ops/gemm/op.hpp"

namespace billfish::cpu {
namespace {

constexpr int kWidenedColumns = 512;  // at a time, so that a panel's codes and a row's floats stay in L1

// Up to kWidenedColumns of one row.
struct CodedColumns {
  const uint8_t* codes;
  int count;
  int scale_columns;  // that share each of `scales`: a power of two, and at least kDequantizedRun
  float factor;
  float scales[kWidenedColumns / kDequantizedRun];
};

template <typename Format>
void decode_columns(const CodedColumns& from, float* __restrict values) {
  using Words [[gnu::vector_size(kDequantizedRun * sizeof(uint32_t))]] = uint32_t;
  constexpr int kBits = Format::kInfo.element.bits;
  const int shift = std::countr_zero(static_cast<unsigned>(from.scale_columns / kDequantizedRun));
  for (int64_t run = 0; run < from.count / kDequantizedRun; ++run) {
    // Each lane gets the word that has its code. Variable shifts then do what would take several shuffles.
    const auto word = [&](int lane) {
      return load_unaligned<uint32_t>(from.codes + run * kBits, lane * kBits / 32);
    };
    const Words words{word(0), word(1), word(2), word(3), word(4), word(5), word(6), word(7)};
    const Words codes = words >> (Words{0, 1, 2, 3, 4, 5, 6, 7} * kBits % 32) & ((1U << kBits) - 1);
    uint32_t each[kDequantizedRun];
    std::memcpy(each, &codes, sizeof codes);
    const float scale = from.scales[run >> shift];
#pragma omp simd
    for (int i = 0; i < kDequantizedRun; ++i)
      values[run * kDequantizedRun + i] = code_to_float<Format>(each[i]) * scale * from.factor;
  }
}

BILLFISH_FOR_EACH_WIDTH void widen_columns(billfish_format format, const CodedColumns& from, DType dtype,
                                           void* output, int64_t first) {
  float narrowed_later[kWidenedColumns];
  float* values = dtype == BILLFISH_F32 ? static_cast<float*>(output) + first : narrowed_later;
  with_format(format, [&]<typename Format>(Format) { decode_columns<Format>(from, values); });
  if (dtype != BILLFISH_F32) store_floats(output, dtype, first, from.count, values);
}

// Writes `count` steps' codes as kPanelRows rows, `stride` bytes apart.
template <typename Step>
void codes_to_rows(const Step* steps, int count, uint8_t* rows, size_t stride) {
  using Unit = std::remove_all_extents_t<decltype(Step::codes)>;
  constexpr int kUnits = std::extent_v<decltype(Step::codes)>;
  using Bytes [[gnu::vector_size(16)]] = uint8_t;
  constexpr int kSide = sizeof(Unit) == 1 ? sizeof(Bytes) : 1;
  static_assert(kUnits % kSide == 0);
  for (int unit = 0; unit < count * kUnits; unit += kSide) {
    const auto* from = &steps[unit / kUnits].codes[unit % kUnits];
    for (int top = 0; top < kPanelRows; top += kSide) {
      uint8_t* to = rows + top * stride + unit * sizeof(Unit);
      if constexpr (kSide == 1) {
        std::memcpy(to, &from[0][top], sizeof(Unit));
      } else {
        Bytes square[kSide];
        for (int i = 0; i < kSide; ++i) square[i] = load_unaligned<Bytes>(&from[i][top]);
        transpose_square(square);
        for (int i = 0; i < kSide; ++i) std::memcpy(to + i * stride, &square[i], sizeof(Bytes));
      }
    }
  }
}

template <typename Format>
float scale_in(const typename Format::Step& step, int lane) {
  using Step = typename Format::Step;
  if constexpr (HasFloatScales<Step>) {
    return step.scales[lane * std::extent_v<decltype(Step::scales)> / kPanelRows];
  } else if constexpr (requires { step.scales; }) {
    return load_float(step.scales, Format::kInfo.scales[0], lane);
  } else {
    return 1;
  }
}

template <typename Format>
void dequantize_panel(const DequantizePreparedParams& params, const PanelLayout& layout, int index,
                      int64_t panel) {
  using Step = typename Format::Step;
  // The padding keeps the rows out of one another's cache sets.
  constexpr size_t kStride = kWidenedColumns * Format::kInfo.element.bits / 8 + 16;
  const uint8_t* prepared = params.parts + params.expert_at(index) * params.part_bytes + params.offset;
  const PanelValues factors = layout.factors(prepared, panel);
  Step transposed[kWidenedColumns / Step::kColumns];
  uint8_t codes[kPanelRows * kStride];
  for (int64_t column = 0; column < params.columns; column += kWidenedColumns) {
    const auto count =
        static_cast<int>(std::min<int64_t>(kWidenedColumns, params.columns - column)) / Step::kColumns;
    const int64_t first = (params.first_column + column) / Step::kColumns;
    const Step* steps = transposed;
    if (layout.placement == Placement::kInPlace) {
      PanelRows(layout, layout.published(prepared), panel)
          .write_steps(first, count, reinterpret_cast<uint8_t*>(transposed));
    } else {
      steps = reinterpret_cast<const Step*>(prepared + panel * layout.panel_bytes) + first;
    }
    codes_to_rows(steps, count, codes, kStride);
    CodedColumns from{.count = count * Step::kColumns, .scale_columns = Step::kColumns};
    for (int lane = 0; lane < kPanelRows; ++lane) {
      const int64_t feature = panel * layout.panel_features + lane % layout.panel_features;
      if (feature >= params.shape.features) continue;
      const int64_t row =
          index * params.rows() + lane / layout.panel_features * params.shape.features + feature;
      from.codes = codes + lane * kStride;
      from.factor = factors[lane];
      for (int step = 0; step < count; ++step) from.scales[step] = scale_in<Format>(steps[step], lane);
      widen_columns(Format::kInfo.id, from, params.dtype, params.output, row * params.columns + column);
      if (params.bias != nullptr) params.bias[row] = layout.footer(prepared, panel).biases[lane];
    }
  }
}

}  // namespace

void dequantize(const DequantizeParams& params) {
  const Encoding& encoding = params.encoding;
  const Matrix& matrix = params.matrix;
  const int block = block_k(encoding);
  const auto widen_row = [&](int64_t row) {
    CodedColumns from{.scale_columns = std::gcd(block, kWidenedColumns),
                      .factor = has_global_scale(encoding) ? global_factor(matrix) : 1};
    const uint8_t* scales = has_scales(encoding) ? scale_row(matrix, row / block_rows(encoding)) : nullptr;
    for (int column = 0; column < matrix.k; column += kWidenedColumns) {
      from.codes = value_row(matrix, row) + value_row_bytes(encoding, column);
      from.count = std::min(kWidenedColumns, static_cast<int>(matrix.k) - column);
      for (int i = 0; i * from.scale_columns < from.count; ++i) {
        from.scales[i] = scales == nullptr ? 1
                                           : load_float(scales, matrix.scales_dtype,
                                                        (column + i * from.scale_columns) / block);
      }
      widen_columns(encoding.format, from, params.dtype, params.output, row * matrix.k + column);
    }
  };
  parallel_for(threads_for(matrix.features * matrix.k), matrix.features, widen_row, grain_for(matrix.k));
}

void dequantize(const DequantizePreparedParams& params) {
  const PanelLayout layout(params.shape, params.weights_in_place ? Placement::kInPlace : Placement::kCopied);
  const auto of_panel =
      with_format(layout.format(), []<typename Format>(Format) { return &dequantize_panel<Format>; });
  parallel_for(threads_for(params.count * params.rows() * params.columns), params.count * layout.panels,
               [&](int64_t item) {
                 of_panel(params, layout, static_cast<int>(item / layout.panels), item % layout.panels);
               });
}

}  // namespace billfish::cpu
