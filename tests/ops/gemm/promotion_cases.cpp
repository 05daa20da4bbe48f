// FP8 tensor cores cut each product towards zero. Where most products have one sign that loss adds up, while
// the rounding of the activations averages out, so sums must move to fp32 often enough.
#include <fmt/core.h>

#include <cmath>

#include "support/harness.hpp"

namespace billfish::testing {
namespace {

// Gives the sign that a weight or an input is to have, or 0 to leave it.
using Signs = std::function<int(int64_t row, int64_t column)>;

int positive(int64_t /*row*/, int64_t /*column*/) { return 1; }
int by_column(int64_t /*row*/, int64_t column) { return scramble(7, column) % 2 == 0 ? 1 : -1; }

Signs one_in(uint32_t count) {
  return [count](int64_t row, int64_t column) { return scramble(row, column) % count == 0 ? 1 : 0; };
}

void set_signs(OwnedMatrix& matrix, const Signs& signs) {
  const int bits = is_e2m1(matrix.encoding) ? 4 : 8;
  for (int64_t index = 0; index < matrix.features * matrix.k; ++index) {
    const int sign = signs(index / matrix.k, index % matrix.k);
    uint8_t& byte = matrix.values[index * bits / 8];
    const int mask = 1 << (index * bits % 8 + bits - 1);
    if (sign != 0) byte = sign > 0 ? byte & ~mask : byte | mask;
  }
}

class Promotion : public BackendTest {
 protected:
  // The host model is slow, and has the same arithmetic at any size.
  static int64_t features() { return runs_on_gpu_model() ? 64 : 256; }

  [[nodiscard]] Bits signed_rows(int64_t tokens, int64_t k, const Signs& signs) const {
    const std::vector<double> normal = reference::widen(random_rows(tokens, k), target.dtype);
    return rows_of(tokens, k, target.dtype, [&](int64_t token, int64_t column) {
      return std::abs(normal[token * k + column]) * signs(token, column);
    });
  }

  // Each comparison is a batch of its own, so that no large error of the reference's hides another's.
  void check_batch(const std::string& name, const Bits& output, const Expectation& expected) const {
    const std::vector<double> exact = expected(Arithmetic::kExact);
    const auto error_of = [&](const std::vector<double>& values) {
      return reference::worst_row_error(values, exact, std::ssize(exact));
    };
    const double error = error_of(reference::widen(output, target.dtype));
    const double allowed = error_of(expected(Arithmetic::kDeepSeekV4));
    RecordProperty(name, fmt::format("{:.3f}% / {:.3f}%", 100 * error, 100 * allowed));
    EXPECT_LE(error, kFp8ErrorRatio * allowed) << name;
  }

  void check_linear(const std::string& name, const OwnedMatrix& weight, const Bits& input) const {
    const LinearRig rig = prepared(weight);
    ASSERT_EQ(rig.layer.info().exact_matrices, 0);
    check_batch(fmt::format("{}_{}", name, weight.k), rig.run(input), [&](Arithmetic arithmetic) {
      return reference::linear(encoding(), weight.view(), reference::widen(input, target.dtype), arithmetic);
    });
  }

  void check_signs(const std::string& name, const Signs& weight_signs, const Signs& input_signs) const {
    for (const int64_t k : {2048, 4096, 16384}) {
      if (runs_on_gpu_model() && k < 16384) continue;
      OwnedMatrix weight = random_weight(features(), k);
      set_signs(weight, weight_signs);
      check_linear(name, weight, signed_rows(runs_on_gpu_model() ? 8 : 40, k, input_signs));
    }
  }
};

TEST_P(Promotion, KeepsTheRuleOnOneSignedWeights) { check_signs("positive", positive, positive); }

TEST_P(Promotion, KeepsTheRuleOnPartlyOneSignedWeights) {
  check_signs("eighth", one_in(8), positive);
  if (runs_on_gpu_model()) return;
  check_signs("third", one_in(3), positive);
  check_signs("half", one_in(2), positive);
  check_signs(
      "both", [](int64_t, int64_t) { return 0; }, positive);
}

TEST_P(Promotion, KeepsTheRuleWhereTokensFollowTheWeightsSigns) {
  check_signs("columns", by_column, by_column);
  if (runs_on_gpu_model()) return;
  check_signs(
      "rows", [](int64_t row, int64_t) { return row % 3 == 0 ? -1 : 1; }, positive);
}

// Small products then lie beside large sums, and 128 k in the tensor core is too many.
TEST_P(Promotion, KeepsTheRuleOnOneSignedWeightsOfManySizes) {
  OwnedMatrix weight = random_weight(features(), 16384);
  set_signs(weight, positive);
  for (int64_t index = 0; is_mxfp4() && index < std::ssize(weight.scales); ++index)
    weight.scales[index] = 110 + scramble(3, index) % 10;
  check_linear("sizes", weight, signed_rows(runs_on_gpu_model() ? 8 : 40, weight.k, positive));
}

// Only the rounding of its output is then the reference's error.
TEST_P(Promotion, KeepsTheRuleOnInputsThatAreAlreadyE4m3) {
  constexpr int64_t kDepth = 16384;
  const Bits input = rows_of(8, kDepth, target.dtype, [](int64_t token, int64_t column) {
    const uint32_t bits = scramble(token, column);
    return std::ldexp(bits % 31 - 15.0, static_cast<int>(bits / 31 % 4));
  });
  check_linear("e4m3", random_weight(features(), kDepth), input);
}

// Under one scale for the whole token, its other channels would be subnormal.
TEST_P(Promotion, KeepsTheRuleBesideAHugeChannelThatTheWeightsIgnore) {
  constexpr int64_t kDepth = 2048;
  constexpr int64_t kChannel = 6;
  OwnedMatrix weight = random_weight(features(), kDepth);
  for (int64_t row = 0; row < weight.features; ++row)
    weight.values[(row * kDepth + kChannel) / (is_mxfp4() ? 2 : 1)] = 0;
  const std::vector<double> normal = reference::widen(random_rows(8, kDepth), target.dtype);
  for (const double huge : {3e4, 1e6}) {
    check_linear(fmt::format("ignored_{}", huge), weight,
                 rows_of(8, kDepth, target.dtype, [&](int64_t token, int64_t column) {
                   return column == kChannel ? huge : normal[token * kDepth + column];
                 }));
  }
}

// The losses of gate, up and down multiply.
TEST_P(Promotion, KeepsTheRuleThroughOneSignedExperts) {
  ExpertsShape shape = small_shape(2, 1);
  shape.hidden = runs_on_gpu_model() ? 512 : 4096;
  shape.width = runs_on_gpu_model() ? 256 : 2048;
  Model model(shape);
  for (OwnedExpert& expert : model.routed) {
    for (OwnedMatrix* matrix : {&expert.gate, &expert.up, &expert.down}) set_signs(*matrix, positive);
  }
  Batch batch = batch_for(shape, 16);
  batch.input = signed_rows(16, shape.hidden, positive);
  check_batch("experts", prepared(model).run(batch), model.expectation(batch, target.dtype));
}

TEST_P(Promotion, AfterEveryMmaIsBatchInvariant) {
  target.batch_invariant = true;
  use(BILLFISH_F16);  // which keeps more of a difference in the order of sums
  OwnedMatrix weight = random_weight(200, 544);
  set_signs(weight, positive);
  const LinearRig rig = prepared(weight);
  const Bits input = random_rows(runs_on_gpu_model() ? 130 : 600, weight.k);
  const Bits whole = rig.run(input);
  expect_close(whole, weight, input);
  for (const int64_t count : {1, 40}) {
    EXPECT_TRUE(same_bits(rig.run(slice_rows(input, weight.k, 70, count)),
                          slice_rows(whole, weight.features, 70, count)))
        << count << " tokens";
  }
}

std::vector<Subject> e4m3_subjects() {
  std::vector<Subject> subjects = subjects_with({BILLFISH_MXFP4, BILLFISH_FP8_BLOCK, BILLFISH_FP8_ROW});
  std::erase_if(subjects, [](const Subject& subject) {
    // Only wgmma is modelled with its loss of bits, and a CPU has none.
    const bool wgmma = std::string_view(subject.backend->name()).starts_with("sm90");
    return subject.activations != BILLFISH_ACTIVATIONS_FP8 || subject.kind != BILLFISH_CUDA ||
           (runs_on_gpu_model() && subject.forced && !wgmma);
  });
  return subjects;
}

BILLFISH_RUN_ON(Promotion, e4m3_subjects());

}  // namespace
}  // namespace billfish::testing
