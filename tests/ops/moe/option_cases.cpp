// What families add to the plain layer: activation functions, a gated shared expert, a latent width, weights
// on the input, and down projections in formats of their own.
#include <algorithm>
#include <cmath>
#include <utility>

#include "support/harness.hpp"

namespace billfish::testing {
namespace {

// A GPU sums few slots in the down GEMM, and sorts many.
constexpr int64_t kUnsortedAndSorted[] = {3, 37};

class LayerOptions : public BackendTest {
 protected:
  static ExpertsShape with_shared_expert() {
    ExpertsShape shape = small_shape(3);
    shape.shared_width = 64;
    return shape;
  }

  void check_both_paths(const ExpertsShape& shape) {
    const Model model(shape);
    const ExpertsRig rig = prepared(model);
    for (const int64_t tokens : kUnsortedAndSorted) {
      Batch batch = batch_for(shape, tokens);
      batch.ids[1] = -1;
      expect_close(rig.run(batch), model, batch);
    }
  }
};

// Each tile has to store gate and up as they are.
class DeferredGating : public LayerOptions {};

LABELLED_TEST_P(DeferredGating, WorksInEveryTile, "memcheck-tiles") {
  ExpertsShape shape = with_shared_expert();
  shape.shared_encoding = encoding();
  shape.gating = BILLFISH_GEGLU_TANH;
  check_both_paths(shape);
}

TEST_P(LayerOptions, HaveEachActivationFunction) {
  struct Function {
    billfish_gating gating;
    float limit = 0;
    float up_limit = 0;
    float slope = 0;
  };
  int count = 0;
  for (const Function& function : {Function{BILLFISH_SWIGLU_STEP, 0.5F},
                                   {BILLFISH_GEGLU},
                                   {BILLFISH_GEGLU_TANH, 1},
                                   {BILLFISH_SITU, 0.5F, 2},
                                   {BILLFISH_RELU2},
                                   {.gating = BILLFISH_SWIGLU_GPT_OSS, .slope = 3}}) {
    SCOPED_TRACE(function.gating);
    use(kDtypes[count++ % 2]);
    ExpertsShape shape = with_shared_expert();
    shape.gating = function.gating;
    shape.limit = function.limit;
    shape.up_limit = function.up_limit;
    shape.slope = function.slope;
    shape.shared_limit = 2 * function.limit;
    shape.gate_up_bias = shape.down_bias = 1;
    check(Model(shape), batch_for(shape, 9));
  }
}

// Rounding to 8 bits would hide the function.
class ExactFunctions : public LayerOptions {};

// Row i of gate and up picks the input's columns 0 and 1, and down is the identity on its first column.
TEST_P(ExactFunctions, StayAccurateAtAnySize) {
  const auto picking = [&](int64_t features, int64_t k, int64_t picked) {
    return matrix_of(encoding(), features, k,
                     [=](int64_t /*row*/, int64_t column) { return column == picked; });
  };
  constexpr double kGates[] = {-4, -2.5, -1, -0x1p-10, 0x1p-20, 0.25, 0.5, 3, 12, 200, 0x1p30};
  constexpr int64_t kTokens = std::size(kGates);
  for (const billfish_gating gating :
       {BILLFISH_SWIGLU_STEP, BILLFISH_GEGLU, BILLFISH_GEGLU_TANH, BILLFISH_SITU}) {
    SCOPED_TRACE(gating);
    ExpertsShape shape = small_shape(1, 1);
    shape.gating = gating;
    shape.limit = gating == BILLFISH_SITU || gating == BILLFISH_SWIGLU_STEP ? 4 : 0;
    shape.up_limit = gating == BILLFISH_SITU ? 25 : 0;
    Model model(shape);
    model.routed[0] = {picking(32, 96, 0), picking(32, 96, 1), picking(96, 32, 0)};
    const Bits input = rows_of(kTokens, 96, target.dtype, [&](int64_t row, int64_t column) {
      return column < 2 ? kGates[(row + 3 * column) % kTokens] : 0;
    });
    check(model, {input, std::vector<int32_t>(kTokens), std::vector<float>(kTokens, 1)});
  }
}

LABELLED_TEST_P(LayerOptions, NeedNoGate, "racecheck-small") {
  ExpertsShape shape = with_shared_expert();
  shape.gating = BILLFISH_RELU2;
  shape.width = 3 * k_multiple(encoding());
  check_both_paths(shape);
  const Model gated(with_shared_expert());
  EXPECT_TRUE(is_refused([&] { unprepared(shape).prepare(0, gated.routed_views()); },
                         BILLFISH_INVALID_ARGUMENT, {"gate is given", "expert 0"}));
}

LABELLED_TEST_P(LayerOptions, WeightTheInput, "memcheck-small") {
  ExpertsShape shape = with_shared_expert();
  shape.weights_on_input = 1;
  check_both_paths(shape);
}

LABELLED_TEST_P(LayerOptions, GateTheSharedExpert, "memcheck-small") {
  for (const DType dtype : kDtypes) {
    use(dtype);
    ExpertsShape shape = with_shared_expert();
    shape.shared_gate = 1;
    shape.hidden = dtype == BILLFISH_BF16 ? 96 : 544;
    shape.shared_width = dtype == BILLFISH_BF16 ? 288 : 32;
    const Model model(shape);
    Batch batch = batch_for(shape, 9);
    std::fill_n(batch.ids.begin(), 8, -1);
    check(model, batch);
  }
}

LABELLED_TEST_P(LayerOptions, HaveALatentWidth, "racecheck-small") {
  ExpertsShape shape = with_shared_expert();
  shape.latent = shape.width = 64;
  shape.latent_in_encoding = kPlainBf16;
  shape.latent_out_encoding = encoding();
  check_both_paths(shape);
  shape.gating = BILLFISH_RELU2;
  shape.latent = 128;
  use(BILLFISH_F16);
  for (const int64_t shared_width : {0, 32}) {
    shape.shared_width = shared_width;
    const Model model(shape);
    const Batch batch = batch_for(shape, 5);
    const ExpertsRig rig = prepared(model);
    const Bits apart = rig.run(batch, {.input_gap = 8, .output_gap = 3, .output_offset = 1});
    expect_close(apart, model, batch);
    EXPECT_TRUE(same_bits(rig.run(batch, {.in_place = true}), apart));
  }
}

// At the narrowest width too, each step keeps to its own tolerance, and the layer adds no error to theirs.
TEST_P(LayerOptions, WithALatentWidthAreThreeLayersInTurn) {
  ExpertsShape shape = small_shape(3);
  shape.latent = shape.width = 32;
  shape.latent_in_encoding = kPlainBf16;
  shape.latent_out_encoding = encoding();
  const Model whole(shape);
  Model routed = whole;
  routed.shape.hidden = std::exchange(routed.shape.latent, 0);
  routed.others.clear();
  const auto project = [&](int part, const Bits& input) {
    const OwnedMatrix& weight = whole.others.at(part).down;
    const Bits output = prepared(weight).run(input);
    expect_close(output, weight, input);
    return output;
  };
  for (const int64_t tokens : kUnsortedAndSorted) {
    const Batch batch = batch_for(shape, tokens);
    const Batch narrow{project(BILLFISH_LATENT_IN, batch.input), batch.ids, batch.weights};
    const Bits sums = prepared(routed).run(narrow);
    expect_close(sums, routed, narrow);
    EXPECT_TRUE(same_bits(prepared(whole).run(batch), project(BILLFISH_LATENT_OUT, sums)));
  }
}

// With fp16 and 8-bit activations, the two GEMMs then disagree on the type of what lies between them.
TEST_P(LayerOptions, GiveDownProjectionsTheirOwnFormats) {
  for (const DType dtype : kDtypes) {
    use(dtype);
    ExpertsShape shape = with_shared_expert();
    shape.has_down_encodings = 1;
    shape.down_encoding = shape.shared_encoding = kPlainBf16;
    shape.shared_down_encoding = encoding();
    check(Model(shape), batch_for(shape, 9));
  }
}

TEST_P(LayerOptions, NeverRunOnAPartThatIsNotPrepared) {
  ExpertsShape shape = with_shared_expert();
  shape.shared_gate = 1;
  shape.latent = 32;
  const Model whole(shape);
  for (const auto& [number, part] : whole.others) {
    Model model = whole;
    model.others.erase(number);
    const ExpertsRig rig = prepared(model);
    const Batch batch = batch_for(shape, 2);
    if (is_gpu()) {
      EXPECT_TRUE(std::isnan(load_float(rig.run(batch).data(), target.dtype))) << "part " << number;
    } else {
      EXPECT_TRUE(is_refused([&] { (void)rig.run(batch); }, BILLFISH_INVALID_ARGUMENT, {"not prepared"}));
    }
  }
}

std::vector<Subject> exact_subjects() {
  std::vector<Subject> subjects = unforced(subjects_with({BILLFISH_PLAIN_BF16}));
  std::erase_if(subjects, [](const Subject& each) { return each.activations != BILLFISH_ACTIVATIONS_EXACT; });
  return subjects;
}

BILLFISH_RUN_ON(ExactFunctions, exact_subjects());
BILLFISH_RUN_ON(DeferredGating, all_subjects());
BILLFISH_RUN_ON(LayerOptions, unforced(all_subjects()));

}  // namespace
}  // namespace billfish::testing
