#include "properties/layouts.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace billfish::testing {
namespace {

constexpr uint8_t kFiller = 0xFF;

// By name, since some are never chosen otherwise.
std::vector<std::string> runnable_backends() {
  constexpr LinearShape kShape{.features = 32, .k = 32};
  std::vector<std::string> names;
  for (const Candidate& candidate : plan_linear(kShape, {.device = {BILLFISH_CPU}})) {
    if (candidate.device.kind == BILLFISH_CPU && candidate.verdict != BILLFISH_DECLINED) {
      names.push_back(candidate.backend);
    }
  }
  return names;
}

}  // namespace

Encoding draw_encoding() {
  const auto format =
      draw_one("format", {BILLFISH_MXFP4, BILLFISH_FP8_BLOCK, BILLFISH_NVFP4, BILLFISH_PLAIN_BF16,
                          BILLFISH_INT4, BILLFISH_FP8_ROW, BILLFISH_MXFP8});
  if (format == BILLFISH_INT4) return {format, 0, draw_one("block k", {32, 64, 96, 128, kWholeRow})};
  if (format != BILLFISH_FP8_BLOCK) return {format};
  return {format, draw_one("block rows", {128, 32, 64, 96, 1 << 20}),
          draw_one("block k", {128, 32, 64, 96, 256})};
}

DType draw_scales_dtype() {
  return draw_one("scales' dtype", {BILLFISH_E8M0, BILLFISH_F32, BILLFISH_BF16, BILLFISH_F16});
}

int64_t draw_depth(const char* name, const Encoding& encoding, int64_t most) {
  return k_multiple(encoding) * draw(name, 1, most / k_multiple(encoding));
}

billfish_options draw_options() {
  return {.device = {BILLFISH_CPU},
          .dtype = draw_one("dtype", {BILLFISH_BF16, BILLFISH_F16}),
          .batch_invariant = draw_flag("batch invariant") ? 1 : 0,
          .weights_in_place = draw_flag("weights in place") ? 1 : 0};
}

std::vector<billfish_options> on_each_backend(const billfish_options& options) {
  static const std::vector<std::string> names = runnable_backends();
  demand(!names.empty(), "no CPU backend runs");
  std::vector<billfish_options> all;
  for (const std::string& name : names) all.emplace_back(options).backend = name.c_str();
  return all;
}

Spacing draw_spacing() { return {draw("offset", 0, 17), draw("gap", 0, 70)}; }

SpacedRows::SpacedRows(const void* dense, int64_t rows, int64_t columns, int64_t element_bytes,
                       Spacing spacing)
    : rows_(rows),
      row_bytes_(columns * element_bytes),
      offset_(spacing.offset * element_bytes),
      stride_((columns + spacing.gap) * element_bytes),
      bytes_(offset_ + (rows == 0 ? 0 : (rows - 1) * stride_ + row_bytes_), kFiller) {
  for (int64_t row = 0; dense != nullptr && row < rows; ++row) {
    std::memcpy(data() + row * stride_, static_cast<const uint8_t*>(dense) + row * row_bytes_, row_bytes_);
  }
}

Bits SpacedRows::gathered() const {
  Bits bits(rows_ * row_bytes_ / 2);
  std::vector<uint8_t> rest = bytes_;
  for (int64_t row = 0; row < rows_; ++row) {
    std::memcpy(&bits[row * row_bytes_ / 2], &rest[offset_ + row * stride_], row_bytes_);
    std::memset(&rest[offset_ + row * stride_], kFiller, row_bytes_);
  }
  demand(rest == std::vector<uint8_t>(rest.size(), kFiller), "a byte between rows was written");
  return bits;
}

Matrix SpacedMatrices::add(const reference::OwnedMatrix& matrix) {
  Matrix view = matrix.view();
  const auto move = [&](const void*& data, int64_t& stride, int64_t rows) {
    if (data == nullptr) return;
    SpacedRows& copy = parts_.emplace_back(data, rows, stride, 1, spacing_);
    data = copy.data();
    stride = copy.stride();
  };
  move(view.values, view.values_stride, matrix.features);
  move(view.scales, view.scales_stride, scale_rows(matrix.encoding, matrix.features));
  move(view.bias, view.bias_stride, matrix.features);
  int64_t scalar_bytes = sizeof(float);
  move(view.global_scale, scalar_bytes, 1);
  return view;
}

Bits output_of(const Layer& layer, const Bits& input, Spacing spacing, const billfish_routing* routing) {
  const billfish_layer_info info = layer.info();
  const int64_t tokens = std::ssize(input) / info.inputs;
  SpacedRows from(input.data(), tokens, info.inputs, 2, spacing);
  SpacedRows to(nullptr, tokens, info.outputs, 2, spacing);
  billfish_call call{.tokens = tokens,
                     .input = from.data(),
                     .input_stride = from.stride(),
                     .output = to.data(),
                     .output_stride = to.stride(),
                     .workspace_bytes = layer.workspace_bytes(tokens)};
  if (posix_memalign(&call.workspace, kBufferAlignment, call.workspace_bytes) != 0) throw std::bad_alloc();
  const std::unique_ptr<void, void (*)(void*)> workspace(call.workspace, std::free);
  std::fill_n(static_cast<uint8_t*>(call.workspace), call.workspace_bytes, kFiller);
  routing != nullptr ? layer.run(call, *routing) : layer.run(call);
  demand(from.gathered() == input, "the input was written");
  return to.gathered();
}

void demand_close(const std::vector<double>& actual, const std::vector<double>& expected, int64_t columns,
                  double tolerance, const char* backend) {
  const double error = reference::worst_row_error(actual, expected, columns);
  demand(error <= tolerance,
         fmt::format("{} is out by {} of a row's norm, and the limit is {}", backend, error, tolerance));
}

}  // namespace billfish::testing
