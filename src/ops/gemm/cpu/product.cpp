#include "ops/gemm/cpu/product.hpp"
#include "core/workspace.hpp"
#include "cpu/floats.hpp"
#include "cpu/threads.hpp"
#include "formats/mxfp4/fused_scales.hpp"
#include "formats/quantizing.hpp"
#include "ops/gemm/cpu/panels.hpp"

#include <algorithm>
#include <numeric>

namespace billfish::cpu {
namespace {

constexpr size_t kFp8GroupColumns = 128;

bool fuses(const Matrix& matrix) {
  for (int64_t row = 0; row < matrix.features; ++row) {
    if (!scale_range(matrix, row).fuses()) return false;
  }
  return true;
}

float largest_magnitude(std::span<const float> values) {
  return std::accumulate(values.begin(), values.end(), 0.0F, larger_magnitude);
}

// Rounds as if each value had been multiplied by `significand`.
void round_together(Rounding rounding, std::span<float> values, float significand) {
  const float largest = largest_magnitude(values) * significand;
  if (!is_finite(largest)) return std::fill(values.begin(), values.end(), nan_scale());
  const float scale = fp8_scale(largest, rounding == Rounding::kPowerOfTwoGroups);
  const float factor = scale / significand;
  for (float& value : values) value = e4m3_to_float(fp8_code(value * significand, scale)) * factor;
}

void round_row(Rounding rounding, std::span<float> row, float significand) {
  for (size_t first = 0; first < row.size(); first += kFp8GroupColumns) {
    round_together(rounding, row.subspan(first, std::min(kFp8GroupColumns, row.size() - first)), significand);
  }
}

}  // namespace

Rounding fp8_rounding(const Projection& projection, const PackParams& params) {
  const auto both = [&](auto holds) {
    return holds(params.first) && (!projection.gated || holds(params.second));
  };
  const FormatInfo& format = format_info(projection.encoding);
  if (!format.fp8_activations || (format.fuses_scales && !both(fuses))) return Rounding::kNone;
  const auto has_e8m0_scales = [](const Matrix& matrix) { return matrix.scales_dtype == BILLFISH_E8M0; };
  return has_row_scales(projection.encoding) || both(has_e8m0_scales) ? Rounding::kPowerOfTwoGroups
                                                                      : Rounding::kGroups;
}

void round_input(Rounding rounding, std::span<float> row) {
  if (rounding != Rounding::kNone) round_row(rounding, row, 1);
}

void round_gated(Rounding rounding, std::span<float> row, float routing_weight) {
  if (rounding == Rounding::kNone) return;
  for (float& value : row) value = bf16_to_float(float_to_bf16(value));
  // DeepSeek-V4 applies the routing weight before it rounds. Only the weight's significand changes a
  // rounding, and unlike the weight it is never 0.
  round_row(rounding, row, float_from_bits((float_bits(routing_weight) & 0x7FFFFFU) | 0x3F000000U));
}

namespace {

constexpr size_t kPrefetchBytes = 8192;  // about what memory delivers within its latency
constexpr int kLeastBf16Inputs = 8;      // for fewer, decoding to bf16 costs more than it saves
// Of weights in place: 16 steps of 32, whose scales transpose as one square.
constexpr int kTransposedColumns = 512;

void pack_bf16(std::span<const float> row, Bf16Group* groups, int stride) {
  for (size_t first = 0; first < row.size(); first += Bf16Group::kColumns, groups += stride) {
    const size_t columns = std::min<size_t>(Bf16Group::kColumns, row.size() - first);
    *groups = {};
    for (size_t column = 0; column < columns; ++column)
      groups->values[column] = float_to_bf16(row[first + column]);
  }
}

}  // namespace

std::vector<Kernel> built_kernels() {
#if defined(BILLFISH_X86)
  return {amx_kernel(), avx512_bf16_kernel(), avx512_kernel(), avx2_kernel(), portable_kernel()};
#elif defined(BILLFISH_ARM)
  return {neon_kernel(), portable_kernel()};
#else
  return {portable_kernel()};
#endif
}

const Kernel& fastest_kernel() {
  static const Kernel fastest = [] {
    const std::vector<Kernel> kernels = built_kernels();
    return *std::ranges::find_if(kernels, [](const Kernel& kernel) { return kernel.missing() == nullptr; });
  }();
  return fastest;
}

// The bf16 loop adds in another order than the fp32 one, and only large tiles take it. So it is not batch
// invariant.
bool Engine::may_take_bf16() const {
  return kernel.multiply_bf16 != nullptr && target.dtype == BILLFISH_BF16 && !target.batch_invariant &&
         target.activations != BILLFISH_ACTIVATIONS_FP8;
}

size_t Engine::packed_bytes(int64_t k) const {
  const bool int8 = target.activations == BILLFISH_ACTIVATIONS_INT8;
  return std::max(int8 ? ceil_div(k, kGroupColumns) * sizeof(Int8Group) : 0,
                  may_take_bf16() ? ceil_div(k, Bf16Group::kColumns) * sizeof(Bf16Group) : 0);
}

TileProduct::TileProduct(const Engine& engine, const PanelLayout& layout, const uint8_t* weights,
                         std::span<float* const> rows, uint8_t* packed)
    : kernel_(&engine.kernel), layout_(&layout), weights_(weights), rows_(rows), packed_(packed) {
  const Shortcuts& shortcuts = layout.trailer(weights).shortcuts;
  if (shortcuts.int8) {
    operand_ = Operand::kInt8;
  } else if ((shortcuts.fuses_to_bf16 || format_info(layout.format()).has_float_scales()) &&
             engine.may_take_bf16() && inputs() >= kLeastBf16Inputs) {
    operand_ = Operand::kBf16;
  }
}

void TileProduct::pack(int input) const {
  const std::span<const float> values(rows_[input], layout_->projection.k);
  if (operand_ == Operand::kInt8) {
    kernel_->quantize(values, layout_->step_columns, reinterpret_cast<Int8Group*>(packed_) + input, inputs());
  } else if (operand_ == Operand::kBf16) {
    pack_bf16(values, reinterpret_cast<Bf16Group*>(packed_) + input, inputs());
  }
}

void TileProduct::add(const StepRange& range, TileSums& acc) const {
  if (operand_ == Operand::kInt8) {
    kernel_->multiply_int8(range, reinterpret_cast<const Int8Group*>(packed_), inputs(), acc.data());
  } else if (operand_ == Operand::kBf16) {
    kernel_->multiply_bf16(range, reinterpret_cast<const Bf16Group*>(packed_), inputs(), acc.data());
  } else {
    kernel_->multiply_floats(range, rows_.data(), inputs(), acc.data());
  }
}

// Published rows are transposed into a few steps at a time, which stay in L1. While the kernel works on them
// it prefetches the same share of the next panel, row after row.
void TileProduct::add_in_place(int64_t panel, StepRange range, TileSums& acc) const {
  const PanelLayout& layout = *layout_;
  const Published published = layout.published(weights_);
  const PanelRows rows(layout, published, panel);
  const PanelRows next(layout, published, std::min(panel + 1, layout.panels - 1));
  const int64_t row_bytes = value_row_bytes(layout.projection.encoding, layout.projection.k);
  // No step is larger than bf16's.
  alignas(kLineBytes) uint8_t transposed[kTransposedColumns * kPanelRows * sizeof(uint16_t)];
  const int64_t steps = kTransposedColumns / layout.step_columns;
  range.steps = transposed;
  for (int64_t first = 0; first < layout.steps; first += steps) {
    const int64_t done = first * kPanelRows * row_bytes / layout.steps;
    range.ahead = next.values(static_cast<int>(done / row_bytes)) + done % row_bytes;
    range.count = std::min(steps, layout.steps - first);
    range.first_column = first * layout.step_columns;
    rows.write_steps(first, range.count, transposed);
    add(range, acc);
  }
}

PanelValues TileProduct::units(const PanelFooter& footer) const {
  PanelValues values;
  with_step_type(layout_->format(), [&]<typename Step>() {
    values.fill(Step::kUnit * (operand_ == Operand::kInt8 ? Step::kInt8Unit : 1));
    if (Step::kShiftScales && operand_ == Operand::kInt8)
      std::ranges::transform(footer.bases, values.begin(), e8m0_to_float);
  });
  return values;
}

void TileProduct::multiply(int64_t panel, TileSums& acc) const {
  const PanelFooter& footer = layout_->footer(weights_, panel);
  const PanelTrailer& trailer = layout_->trailer(weights_);
  const uint8_t* steps = weights_ + panel * layout_->panel_bytes;
  const StepRange whole{layout_->format(),
                        steps,
                        layout_->steps,
                        0,
                        footer.bases,
                        trailer.shortcuts.fuses_to_bytes,
                        trailer.shortcuts.fuses_to_bf16,
                        steps + kPrefetchBytes};
  std::fill_n(acc.begin(), inputs(), PanelValues{});
  layout_->placement == Placement::kCopied ? add(whole, acc) : add_in_place(panel, whole, acc);

  // Applied one after the other, since the decoder's unit times a global scale could overflow.
  const PanelValues row_units = units(footer);
  const PanelValues factors = layout_->factors(weights_, panel);
  const PanelValues biases = footer.biases;
  for (PanelValues& sum : std::span(acc).first(inputs())) {
    for (int row = 0; row < kPanelRows; ++row)
      sum[row] = sum[row] * row_units[row] * factors[row] + biases[row];
  }
}

int64_t slices_of(const PanelLayout& layout, int threads) {
  constexpr int kSlicesForThread = 16;
  // Each slice starts with weights that nothing has prefetched, so it must be long beside that distance.
  const int64_t least_panels = std::max<int64_t>(2, 16 * kPrefetchBytes / layout.panel_bytes);
  const int64_t each = std::clamp<int64_t>(layout.panels / (threads * least_panels), 1, kSlicesForThread);
  return std::min(layout.panels, threads * each);
}

namespace {

// The linear call. An item of work is a slice of the panels, times one tile of tokens.

constexpr int64_t kLinearPassTokens = 4 * kTileInputs;  // that share one reading of the weights from memory

struct LinearScratch {
  float* inputs;
  uint8_t* packed;
  size_t bytes;
};

LinearScratch cut_linear_scratch(void* workspace, const Engine& engine, int64_t k, int64_t all_tokens) {
  const int64_t tokens = std::min(all_tokens, kLinearPassTokens);
  WorkspaceCutter cutter(workspace);
  return {.inputs = cutter.take<float>(tokens * k),
          .packed = cutter.take<uint8_t>(tokens * engine.packed_bytes(k) + kPackedSlackBytes),
          .bytes = cutter.bytes()};
}

void run_pass(const Engine& engine, const PanelLayout& layout, const uint8_t* weights, const Call& call,
              int64_t first_token) {
  const int64_t k = layout.projection.k;
  const int64_t features = layout.projection.features;
  const DType dtype = engine.target.dtype;
  const LinearScratch scratch = cut_linear_scratch(call.workspace, engine, k, call.tokens);
  const int64_t tokens = std::min(kLinearPassTokens, call.tokens - first_token);
  std::array<float*, kLinearPassTokens> rows;
  for (int64_t token = 0; token < tokens; ++token) rows[token] = scratch.inputs + token * k;
  const auto tile_from = [&](int64_t first) {
    return TileProduct(engine, layout, weights,
                       std::span(rows).subspan(first, std::min<int64_t>(kTileInputs, tokens - first)),
                       scratch.packed + first * engine.packed_bytes(k));
  };

  const int threads = threads_for(tokens * features * k);
  const int64_t tiles = ceil_div(tokens, kTileInputs);
  const int64_t slices = slices_of(layout, threads);
  with_thread_group(threads, [&](ThreadGroup& thread_group) {
    thread_group.for_each(tokens, [&](int64_t token) {
      const TileProduct product = tile_from(token - token % kTileInputs);
      load_input(call, dtype, first_token + token, k, rows[token]);
      round_input(product.rounding(), {rows[token], rows[token] + k});
      product.pack(static_cast<int>(token % kTileInputs));
    });
    thread_group.for_each(slices * tiles, [&](int64_t item) {
      const int64_t first = item % tiles * kTileInputs;
      const TileProduct product = tile_from(first);
      const Part panels(layout.panels, item / tiles, slices);
      TileSums acc;
      for (int64_t panel = panels.first; panel < panels.end; ++panel) {
        product.multiply(panel, acc);
        const int64_t column = panel * kPanelRows;
        for (int input = 0; input < product.inputs(); ++input) {
          store_output(call, dtype, first_token + first + input, column,
                       std::min<int64_t>(kPanelRows, features - column), acc[input].data());
        }
      }
    });
  });
}

}  // namespace

size_t linear_workspace_bytes(const Engine& engine, const LinearShape& shape, int64_t tokens) {
  return cut_linear_scratch(nullptr, engine, shape.k, tokens).bytes;
}

void run_linear(const Engine& engine, const LinearShape& shape, const uint8_t* weights, const Call& call) {
  const PanelLayout layout(projection_of(shape), engine.placement);
  for (int64_t first = 0; first < call.tokens; first += kLinearPassTokens) {
    run_pass(engine, layout, weights, call, first);
  }
}

}  // namespace billfish::cpu
