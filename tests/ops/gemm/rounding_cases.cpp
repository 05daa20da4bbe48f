// With fp8 activations every backend rounds alike. An identity matrix shows the rounded values.
#include <algorithm>
#include <cmath>

#include "formats/reference.hpp"
#include "support/harness.hpp"

namespace billfish::testing {
namespace {

constexpr int64_t kColumns = 288;  // two groups and a part of one

void round_together(std::span<double> values, float floor, bool power_of_two) {
  float largest = floor;
  for (const double value : values) largest = std::max(largest, static_cast<float>(std::abs(value)));
  float scale = largest / 448;
  if (power_of_two) scale = static_cast<float>(std::exp2(std::ceil(std::log2(double{scale}))));
  for (double& value : values) value = reference::round_to_e4m3(static_cast<float>(value) / scale) * scale;
}

class Fp8Activations : public BackendTest {
 protected:
  static OwnedMatrix identity() {
    return matrix_of(encoding(), kColumns, kColumns,
                     [](int64_t row, int64_t column) { return row == column; });
  }

  static bool is_on(std::string_view family) {
    return std::string_view(GetParam().backend->name()).starts_with(family);
  }

  static bool rounds(const billfish_layer_info& info) {
    const billfish_format format = GetParam().format;
    const bool has_path = is_mxfp4() || is_block_fp8() || format == BILLFISH_FP8_ROW ||
                          (format == BILLFISH_MXFP8 && !is_on("sm90"));
    EXPECT_EQ(info.exact_matrices, has_path ? 0 : info.matrices);
    return info.exact_matrices == 0;
  }

  static void round_rows(std::vector<double>& rows, DType scales_dtype) {
    for (size_t first = 0; first < rows.size(); first += kColumns) {
      const std::span<double> row(&rows[first], kColumns);
      for (int64_t column = 0; column < kColumns; column += 128) {
        round_together(row.subspan(column, std::min<int64_t>(128, kColumns - column)), 1e-4F,
                       !is_block_fp8() || scales_dtype == BILLFISH_E8M0);
      }
    }
  }

  void check_inputs(const OwnedMatrix& weight) {
    const LinearRig rig = prepared(weight);
    // Groups lie so far apart that one scale for a row differs from one for each, and some are under the
    // floor.
    const std::vector<double> normal = reference::widen(random_rows(12, kColumns), target.dtype);
    const Bits input = rows_of(12, kColumns, target.dtype, [&](int64_t token, int64_t column) {
      return std::ldexp(normal[token * kColumns + column],
                        std::array{4, -12, -22, 0}[(token + column / 128) % 4]);
    });
    std::vector<double> expected = reference::widen(input, target.dtype);
    if (rounds(rig.layer.info()))
      round_rows(expected, needs_powers_of_two(GetParam(), target) ? BILLFISH_E8M0 : weight.scales_dtype);
    expect_equal(rig.run(input), expected, kColumns);
  }
};

TEST_P(Fp8Activations, RoundInputsAsDocumented) {
  OwnedMatrix weight = identity();
  check_inputs(weight);
  if (!is_block_fp8()) return;
  widen_scales(weight);
  check_inputs(weight);
}

// Inputs are exact in e4m3 and every gate is 32, where the sigmoid is 1, so only the gated values round.
TEST_P(Fp8Activations, RoundGatedValuesAsDocumented) {
  ExpertsShape shape = small_shape(1, 1);
  shape.hidden = shape.width = kColumns;
  Model model(shape);
  model.routed[0] = {
      matrix_of(encoding(), kColumns, kColumns, [](int64_t /*row*/, int64_t column) { return column == 0; }),
      matrix_of(encoding(), kColumns, kColumns,
                [](int64_t row, int64_t column) { return column <= row && column + 3 > row; }),
      identity()};
  const ExpertsRig rig = prepared(model);
  Batch batch = batch_for(shape, 12);
  batch.input = rows_of(12, kColumns, target.dtype, [](int64_t token, int64_t column) {
    const uint32_t bits = scramble(token, column);
    return column == 0 ? 32 : std::ldexp(bits % 31 - 15.0, static_cast<int>(bits / 31 % 6));
  });
  if (!rounds(rig.layer.info())) return expect_close(rig.run(batch), model, batch);

  std::vector<double> expected =
      reference::linear(encoding(), model.view(0).up, reference::widen(batch.input, target.dtype));
  for (size_t token = 0; token < 12; ++token) batch.weights[token] = static_cast<float>(token + 3) / 16;
  for (size_t index = 0; index < expected.size(); ++index) {
    expected[index] = reference::round_to_bf16(32 * expected[index]) * batch.weights[index / kColumns];
  }
  round_rows(expected, BILLFISH_E8M0);
  expect_equal(rig.run(batch), expected, kColumns);
}

// Routed experts that round in two ways, and a shared one that does not round.
TEST_P(Fp8Activations, MayRoundDifferentlyForEachExpert) {
  ExpertsShape shape = small_shape();
  shape.shared_width = 32;
  shape.encoding = encoding_for_f32();
  shape.shared_encoding = kPlainBf16;
  if (GetParam().backend->unsupported(target, shared_down_of(shape))) shape.shared_width = 0;
  Model model(shape);
  if (is_block_fp8() && needs_powers_of_two(GetParam(), target)) {
    widen_scales(model.routed[1].down);
  } else {
    model.routed[1] = reference::random_expert(shape, 1, 1, BILLFISH_F32);
    model.routed[2].up = reference::random_matrix(gate_up_of(shape), 1, BILLFISH_BF16);
  }
  check(model, batch_for(shape, 37));
}

std::vector<Subject> fp8_subjects() {
  std::vector<Subject> subjects = all_subjects();
  std::erase_if(subjects,
                [](const Subject& subject) { return subject.activations != BILLFISH_ACTIVATIONS_FP8; });
  return subjects;
}

BILLFISH_RUN_ON(Fp8Activations, fp8_subjects());

}  // namespace
}  // namespace billfish::testing
