// Every layout of every backend gives back the weights that the oracle decodes.
#include <cmath>

#include "formats/reference.hpp"
#include "support/harness.hpp"

namespace billfish::testing {
namespace {

using DequantizeCall = billfish_layer_dequantize_call;

struct Dequantized {
  std::vector<double> weights;
  std::vector<float> bias;
};

class Dequantize : public BackendTest {
 protected:
  template <typename AnyRig>
  [[nodiscard]] Dequantized run(const AnyRig& rig, DequantizeCall call, int64_t rows, int64_t columns,
                                const std::vector<int32_t>& experts = {}) const {
    const GuardedBuffer output(target.device, rows * columns * dtype_bytes(call.dtype));
    const GuardedBuffer bias(target.device, rows * sizeof(float));
    const Buffer list(target.device, experts);
    call.storage = rig.storage.data();
    call.experts = experts.empty() ? nullptr : list.data<int32_t>();
    call.output = output.data();
    call.output_bytes = output.size();
    call.bias = reinterpret_cast<float*>(bias.data());
    rig.layer.dequantize(call);
    output.expect_intact("output");
    bias.expect_intact("bias");
    const std::vector<uint8_t> bytes = output.read();
    Dequantized result{.bias = bias.read<float>()};
    for (int64_t i = 0; i < rows * columns; ++i)
      result.weights.push_back(reference::element_value(bytes.data(), call.dtype, i));
    return result;
  }

  // The result must be the rows of each matrix in turn.
  template <typename AnyRig>
  void expect_matrices(const AnyRig& rig, const DequantizeCall& call,
                       const std::vector<const OwnedMatrix*>& matrices,
                       const std::vector<int32_t>& experts = {}) const {
    const int64_t features = matrices[0]->features;
    const int64_t columns = call.columns != 0 ? call.columns : matrices[0]->k - call.first_column;
    const auto [weights, bias] = run(rig, call, std::ssize(matrices) * features, columns, experts);
    const double rounding = call.dtype == BILLFISH_BF16  ? 0x1p-8
                            : call.dtype == BILLFISH_F16 ? 0x1p-11
                                                         : 0x1p-22;
    const double least = call.dtype == BILLFISH_F16 ? 0x1p-24 : 0;
    std::vector<double> expected(matrices[0]->k);
    for (int64_t row = 0; row < std::ssize(bias); ++row) {
      const OwnedMatrix& matrix = *matrices[row / features];
      reference::decode_row(matrix.encoding, matrix.view(), row % features, expected.data());
      ASSERT_EQ(bias[row], bias_at(matrix.view(), row % features)) << "in row " << row;
      for (int64_t column = 0; column < columns; ++column) {
        const double weight = expected[call.first_column + column];
        ASSERT_NEAR(weights[row * columns + column], weight, std::abs(weight) * rounding + least)
            << "in row " << row << ", column " << column;
      }
    }
  }

  void suit(OwnedMatrix& matrix) const {
    if (needs_powers_of_two(GetParam(), target) && matrix.encoding.format == BILLFISH_FP8_BLOCK)
      round_scales_to_powers_of_two(matrix);
  }
};

TEST_P(Dequantize, GivesALinearLayersWeightAndRangesOfItsColumns) {
  const OwnedMatrix weight = random_weight(67, 512 + k_multiple(encoding()), true);
  const LinearRig rig = prepared(weight);
  expect_matrices(rig, {.count = 1, .dtype = BILLFISH_F32}, {&weight});
  expect_matrices(rig, {.count = 1, .dtype = BILLFISH_BF16, .first_column = 128, .columns = 128}, {&weight});
  expect_matrices(rig, {.count = 1, .dtype = BILLFISH_F16, .first_column = 384}, {&weight});
}

TEST_P(Dequantize, GivesChosenExpertsAndTheSharedOne) {
  ExpertsShape shape = small_shape(3);
  shape.shared_width = 32;
  shape.gate_up_bias = 1;
  Model model(shape, 1, BILLFISH_BF16);
  auto& routed = model.routed;
  for (OwnedExpert* expert : {&routed[0], &routed[1], &routed[2], &model.shared}) {
    for (OwnedMatrix* matrix : {&expert->gate, &expert->up, &expert->down}) suit(*matrix);
  }
  const ExpertsRig rig = prepared(model);
  expect_matrices(rig, {.count = 2, .dtype = BILLFISH_F32},
                  {&routed[2].gate, &routed[2].up, &routed[0].gate, &routed[0].up}, {2, 0});
  expect_matrices(rig, {.first = 1, .count = 2, .projection = 1, .dtype = BILLFISH_BF16},
                  {&routed[1].down, &routed[2].down});
  expect_matrices(rig, {.first = BILLFISH_SHARED_EXPERT, .count = 1, .dtype = BILLFISH_BF16},
                  {&model.shared.gate, &model.shared.up});
}

// Large ones shift their rows, and ones far apart do not fuse into 8 bits.
TEST_P(Dequantize, UndoesWhatPreparationDidToExtremeScales) {
  for (const int step : {1, 20}) {
    OwnedMatrix weight = random_weight(20, 96);
    for (size_t i = 0; weight.scales_dtype == BILLFISH_E8M0 && i < weight.scales.size(); ++i)
      weight.scales[i] = static_cast<uint8_t>(150 + i % 3 * step);
    expect_matrices(prepared(weight), {.count = 1, .dtype = BILLFISH_F32}, {&weight});
  }
}

TEST_P(Dequantize, RefusesOrGivesNanForWhatIsNoPreparedExpert) {
  const Model model(small_shape(2));
  ExpertsRig rig = unprepared(model.shape);
  rig.prepare(0, {model.view(0)});
  for (const int32_t expert : {1, 2, -1}) {
    const auto widen = [&] { return run(rig, {.count = 1, .dtype = BILLFISH_BF16}, 64, 96, {expert}); };
    if (is_gpu()) {
      EXPECT_TRUE(std::ranges::all_of(widen().weights, [](double weight) { return std::isnan(weight); }));
    } else {
      EXPECT_TRUE(is_refused(widen, BILLFISH_INVALID_ARGUMENT,
                             {expert == 1 ? "expert 1 is not prepared" : "call.experts"}));
    }
  }
}

TEST_P(Dequantize, RefusesARangeOrAnOutputThatDoesNotFit) {
  const LinearRig rig = prepared(random_weight(4, 256));
  for (auto [call, words] : {std::pair<DequantizeCall, const char*>{{.count = 2}, "call.count is 2"},
                             {{.count = 1, .projection = 1}, "call.projection is 1"},
                             {{.count = 1, .first_column = 64}, "call.first_column is 64"},
                             {{.count = 1, .columns = 96}, "call.columns is 96"},
                             {{.count = 1, .first_column = 128, .columns = 256}, "call.columns is 256"},
                             {{.count = 1}, "call.output_bytes is 1024, but 2048"}}) {
    call.dtype = BILLFISH_BF16;
    EXPECT_TRUE(is_refused([&, given = call] { std::ignore = run(rig, given, 4, 128); },
                           BILLFISH_INVALID_ARGUMENT, {words}));
  }
}

BILLFISH_RUN_ON(Dequantize, unforced(all_subjects()));

}  // namespace
}  // namespace billfish::testing
