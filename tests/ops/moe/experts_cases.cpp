// Whole layers: shapes, the formula's options, and every kind of routing.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "support/harness.hpp"

namespace billfish::testing {
namespace {

class Experts : public BackendTest {
 protected:
  static Model with_shared_expert() {
    ExpertsShape shape = small_shape();
    shape.shared_width = 32;
    return Model(shape);
  }

  // The output of one expert whose gate and up are the given numbers, and whose down is the identity.
  [[nodiscard]] double respond(billfish_gating gating, float limit, double gate, double up,
                               float weight) const {
    ExpertsShape shape = small_shape(1, 1);
    shape.gating = gating;
    shape.limit = limit;
    const auto picking = [&](int64_t features, int64_t k, int64_t picked) {
      return matrix_of(encoding(), features, k,
                       [=](int64_t /*row*/, int64_t column) { return column == picked; });
    };
    Model model(shape);
    model.routed[0] = {picking(32, 96, 0), picking(32, 96, 1), picking(96, 32, 0)};
    const Bits input = rows_of(1, 96, target.dtype,
                               [=](int64_t /*row*/, int64_t column) { return column == 0 ? gate : up; });
    return load_float(prepared(model).run({input, {0}, {weight}}).data(), target.dtype);
  }
};

// Few slots and many may take different paths.
constexpr int64_t kFewAndMany[] = {3, 37};

LABELLED_TEST_P(Experts, MatchTheOracleInBothTypes, "memcheck-tiles") {
  ExpertsShape shape = small_shape(3);
  shape.hidden = 160;
  shape.width = 160;
  for (const DType dtype : kDtypes) {
    use(dtype);
    check(Model(shape), batch_for(shape, 13));
  }
}

TEST_P(Experts, TakeRaggedShapes) {
  for (const auto& [hidden, width] : {std::pair{32, 32}, {64, 96}, {288, 32}, {32, 288}, {128, 64}}) {
    ExpertsShape shape = small_shape(3);
    shape.hidden = hidden;
    shape.width = width;
    check(Model(shape), batch_for(shape, 9));
  }
}

TEST_P(Experts, TakeOneToNineTokens) {
  const Model model(small_shape(5));
  const ExpertsRig rig = prepared(model);
  for (int64_t tokens = 1; tokens <= 9; ++tokens) {
    const Batch batch = batch_for(model.shape, tokens);
    expect_close(rig.run(batch), model, batch);
  }
}

TEST_P(Experts, TakeAnyTopK) {
  for (const auto& [top_k, tokens] : {std::pair{1, 20}, {6, 7}, {10, 5}, {64, 2}}) {
    ExpertsShape shape = small_shape(11, top_k);
    shape.hidden = 64;
    check(Model(shape), batch_for(shape, tokens));
  }
}

LABELLED_TEST_P(Experts, TakeCountsAroundTileEdgesAndEmptyExperts, "amx-loops") {
  const std::vector counts{0, 7, 8, 9, 15, 16, 17, 0, 0, 31, 32, 33, 41, 49, 63, 64, 65, 1, 127, 128, 129, 0};
  ExpertsShape shape = small_shape(std::ssize(counts), 1);
  shape.hidden = 32;
  Batch batch = batch_for(shape, std::accumulate(counts.begin(), counts.end(), 0));
  batch.ids = ids_with_counts(counts);
  check(Model(shape), batch);
}

TEST_P(Experts, TakeEveryTokenOnOneExpert) {
  ExpertsShape shape = small_shape();
  shape.hidden = 32;
  Batch batch = batch_for(shape, 150);
  std::ranges::fill(batch.ids, 3);
  check(Model(shape), batch);
}

LABELLED_TEST_P(Experts, TakeHundredsOfExperts, "memcheck-small") {
  ExpertsShape shape = small_shape(259);
  shape.hidden = 32;
  Batch batch = batch_for(shape, 40);
  batch.ids.back() = 258;
  check(Model(shape), batch);
}

LABELLED_TEST_P(Experts, AddTheSharedExpertInEitherFormat, "racecheck-small") {
  for (const DType dtype : kDtypes) {
    use(dtype);
    ExpertsShape shape = small_shape();
    shape.shared_width = dtype == BILLFISH_BF16 ? 160 : 64;
    shape.shared_encoding = dtype == BILLFISH_BF16 ? kFp8Block : encoding();
    for (const int64_t tokens : {1, 8, 18}) {
      Batch batch = batch_for(shape, tokens);
      std::fill_n(batch.ids.begin(), tokens / 8, -1);
      check(Model(shape), batch);
    }
  }
}

// Deep enough that both of its GEMMs can split k. With 8-bit activations, its gated rows are bf16 in either
// type.
TEST_P(Experts, AddUpTheSharedExpertsSplitsOfK) {
  use(BILLFISH_F16);
  ExpertsShape shape = small_shape(2, 1);
  shape.hidden = shape.shared_width = 288;
  shape.shared_encoding = encoding();
  for (const int64_t tokens : {2, 11}) check(Model(shape), batch_for(shape, tokens));
}

LABELLED_TEST_P(Experts, AddEachBiasOnceAndOnlyToRoutedExperts, "racecheck-tiles") {
  for (const int biases : {1, 2, 3}) {
    ExpertsShape shape = small_shape();
    shape.gate_up_bias = biases & 1;
    shape.down_bias = biases & 2;
    shape.shared_width = biases == 3 ? 32 : 0;
    check(Model(shape), batch_for(shape, 7 * biases));
  }
}

TEST_P(Experts, ClampRandomDataInBothGatings) {
  for (const billfish_gating gating : {BILLFISH_SWIGLU, BILLFISH_SWIGLU_GPT_OSS}) {
    ExpertsShape shape = small_shape();
    shape.gating = gating;
    shape.limit = 0.7F;
    shape.shared_width = 32;
    check(Model(shape), batch_for(shape, 19));
  }
}

LABELLED_TEST_P(Experts, FollowTheWrittenFormula, "amx-loops") {
  // Fp8 rounds the one gated value to three bits.
  const double tolerance = reference::kLayerTolerance + (is_exact() ? 0 : 0x1p-4);
  EXPECT_NEAR(respond(BILLFISH_SWIGLU, 0, 20, 20, 1) / 400, 1, tolerance);
  EXPECT_NEAR(respond(BILLFISH_SWIGLU, 10, 20, 20, 1) / 99.995, 1, tolerance);
  EXPECT_NEAR(respond(BILLFISH_SWIGLU, 10, 20, -20, 1) / -99.995, 1, tolerance);
  EXPECT_NEAR(respond(BILLFISH_SWIGLU, 10, 20, 20, 2.5F) / 249.99, 1, tolerance);
  EXPECT_NEAR(respond(BILLFISH_SWIGLU, 10, 1, 4, -1) / -2.9242, 1, tolerance);
  EXPECT_NEAR(respond(BILLFISH_SWIGLU, 1, -4, 1, 1) / -0.071945, 1, tolerance) << "a gate has no lower clamp";
  EXPECT_NEAR(respond(BILLFISH_SWIGLU_GPT_OSS, 7, 20, 20, 1) / 56, 1, tolerance);
  EXPECT_NEAR(respond(BILLFISH_SWIGLU_GPT_OSS, 7, 20, -20, 1) / -42, 1, tolerance);
  EXPECT_NEAR(respond(BILLFISH_SWIGLU_GPT_OSS, 7, 1, 2, 1) / 2.5374, 1, tolerance);
  EXPECT_NEAR(respond(BILLFISH_SWIGLU, 0, -256, 2, 1), 0, 1e-30) << "the exponential overflows";
}

LABELLED_TEST_P(Experts, HandleOutlierChannels, "racecheck-tiles") {
  ExpertsShape shape = small_shape();
  shape.hidden = 160;
  shape.width = 64;
  shape.limit = 10;
  Batch batch = batch_for(shape, 48);
  add_outlier_channels(batch.input, shape.hidden, target.dtype);
  check(Model(shape), batch);
}

// Every gate is 32, where the sigmoid is 1 in fp32, and no sum needs more than eight bits. Int8 holds
// integers in a group whose largest is 127, so for it one input is 127, and the first up row passes that on.
TEST_P(Experts, AreExactOnSmallIntegers) {
  Model model(small_shape());
  for (int expert = 0; expert < 4; ++expert) {
    const auto sparse = [expert](int period) {
      return [=](int64_t row, int64_t column) {
        return column == 0 || (row + column + expert) % period != 0 ? 0 : scramble(row, column) % 2 * 2 - 1.0;
      };
    };
    const auto up = [&](int64_t row, int64_t column) -> double {
      return is_int8() && (row == 0 || column == 1) ? row == 0 && column == 1 : sparse(24)(row, column);
    };
    model.routed[expert] = {
        matrix_of(encoding(), 32, 96, [](int64_t /*row*/, int64_t column) { return column == 0 ? 4 : 0; }),
        matrix_of(encoding(), 32, 96, up), matrix_of(encoding(), 96, 32, sparse(4))};
  }
  for (const DType dtype : kDtypes) {
    use(dtype);
    Batch batch = batch_for(model.shape, 21);
    batch.input = rows_of(21, 96, dtype, [](int64_t row, int64_t column) {
      if (is_int8() && column == 1) return 127.0;
      return column == 0 ? 8 : scramble(row, column) % 3 - 1.0;
    });
    for (float& weight : batch.weights) weight = weight < 0.75F ? 1 : -2;
    std::vector<double> expected = model.expectation(batch, dtype)(Arithmetic::kExact);
    for (double& value : expected) value = std::round(value);
    expect_equal(prepared(model).run(batch), expected, 96);
  }
}

LABELLED_TEST_P(Experts, IgnoreInvalidIdsAndCountRepeatedOnes, "memcheck-tiles", "racecheck-small") {
  ExpertsShape shape = small_shape();
  shape.down_bias = 1;
  const Model model(shape);
  const std::vector<int32_t> odd{0, -1, -1, -1, 3, 1, 2, 2, 4, 1, INT32_MAX, INT32_MIN, -2, 65537};
  for (const int64_t tokens : {3, 7, 37}) {
    Batch batch = batch_for(shape, tokens);
    for (size_t slot = 0; slot < batch.ids.size(); ++slot) {
      batch.ids[slot] = odd[slot % odd.size()];
      if (batch.ids[slot] < 0 || batch.ids[slot] >= shape.experts) batch.weights[slot] = NAN;
    }
    check(model, batch);
  }
}

TEST_P(Experts, GiveZerosWhenNoIdIsValid) {
  const Model model(small_shape());
  for (const int64_t tokens : kFewAndMany) {
    Batch batch = batch_for(model.shape, tokens);
    std::ranges::fill(batch.ids, -1);
    expect_equal(prepared(model).run(batch), std::vector(batch.input.size(), 0.0), 96);
  }
}

TEST_P(Experts, AcceptZeroTokensWithNullPointers) {
  const ExpertsRig rig = prepared(with_shared_expert());
  EXPECT_EQ(rig.layer.workspace_bytes(0), 0);
  EXPECT_NO_THROW(rig.layer.run({.struct_size = sizeof(Call)}, {.struct_size = sizeof(Routing)}));
}

TEST_P(Experts, ApplyTheExpertMapOrOffset) {
  const Model model(small_shape(3));
  const ExpertsRig rig = prepared(model);
  const std::vector<int32_t> map{2, -1, 0, 3, 1, 0};
  const Buffer device_map(target.device, map);
  for (const int64_t tokens : kFewAndMany) {
    const Batch global = batch_for(small_shape(8), tokens);
    Batch local = global;
    DeviceRouting given(target.device, global);

    given.routing.expert_offset = 2;
    for (int32_t& id : local.ids) id -= 2;
    expect_close(rig.run(global.input, given.routing), model, local);

    given.routing.expert_offset = 0;
    given.routing.expert_map = device_map.data<int32_t>();
    given.routing.expert_map_size = 6;
    std::ranges::transform(global.ids, local.ids.begin(), [&](int32_t id) { return id < 6 ? map[id] : -1; });
    expect_close(rig.run(global.input, given.routing), model, local);
  }
}

TEST_P(Experts, TakeEveryTypeOfIdsAndWeights) {
  const Model model(small_shape());
  const ExpertsRig rig = prepared(model);
  for (const int64_t tokens : kFewAndMany) {
    Batch batch = batch_for(model.shape, tokens);
    std::vector<int64_t> wide(batch.ids.begin(), batch.ids.end());
    wide[1] += int64_t{1} << 32;
    batch.ids[1] = -1;
    const Buffer ids(target.device, wide);
    const Bits expected = rig.run(batch);
    for (const DType dtype : kDtypes) {
      const Buffer weights(target.device,
                           rows_of(1, std::ssize(wide), dtype,
                                   [&](int64_t /*row*/, int64_t slot) { return batch.weights[slot]; }));
      const Routing routing{sizeof(Routing), ids.data(), weights.data(), BILLFISH_I64, dtype};
      EXPECT_TRUE(same_bits(rig.run(batch.input, routing), expected));
    }
  }
}

TEST_P(Experts, GiveTheSameBitsWhereverRowsLieAndWhateverTheWorkspaceHeld) {
  const Model model = with_shared_expert();
  const ExpertsRig rig = prepared(model);
  for (const int64_t tokens : {2, 21}) {
    const Batch batch = batch_for(model.shape, tokens);
    const Bits dense = rig.run(batch);
    expect_close(dense, model, batch);
    EXPECT_TRUE(same_bits(rig.run(batch, {.workspace_byte = 0}), dense));
    EXPECT_TRUE(same_bits(rig.run(batch, {.input_gap = 8, .in_place = true, .workspace_byte = 0x3C}), dense));
    EXPECT_TRUE(same_bits(rig.run(batch, {.input_gap = 160, .output_gap = 8}), dense));
    EXPECT_TRUE(same_bits(rig.run(batch, {.output_gap = 3, .output_offset = 1}), dense));
  }
}

TEST_P(Experts, KeepANanInItsToken) {
  Model model = with_shared_expert();
  model.shape.limit = 7;
  const ExpertsRig rig = prepared(model);
  for (const int64_t tokens : {3, 21}) {
    Batch batch = batch_for(model.shape, tokens);
    batch.ids[2] = batch.ids[3] = 0;
    const Bits clean = rig.run(batch);
    store_float(batch.input.data(), target.dtype, 96, NAN);
    const Bits output = rig.run(batch);
    EXPECT_TRUE(same_bits(slice_rows(output, 96, 0, 1), slice_rows(clean, 96, 0, 1)));
    EXPECT_TRUE(same_bits(slice_rows(output, 96, 2, tokens - 2), slice_rows(clean, 96, 2, tokens - 2)));
    for (const double value : reference::widen(slice_rows(output, 96, 1, 1), target.dtype)) {
      ASSERT_TRUE(std::isnan(value)) << "a clamp hid the NaN: " << value;
    }
  }
}

// A GPU's router marks a token that its hash table lacks in this way.
TEST_P(Experts, KeepANanRoutingWeightInItsToken) {
  const Model model = with_shared_expert();
  Batch batch = batch_for(model.shape, 3);
  batch.ids[2] = batch.ids[3] = 0;
  batch.weights[2] = batch.weights[3] = NAN;
  const std::vector<double> output = reference::widen(prepared(model).run(batch), target.dtype);
  for (size_t index = 0; index < output.size(); ++index)
    ASSERT_EQ(std::isnan(output[index]), index / 96 == 1);
}

TEST_P(Experts, AreBatchInvariantOnRequest) {
  target.batch_invariant = true;
  // Fp16 keeps more of a difference in the order of sums, and a long row can be split in more ways.
  use(BILLFISH_F16);
  ExpertsShape shape = small_shape(2, 1);
  shape.hidden = 288;
  const ExpertsRig rig = prepared(Model(shape));
  const Batch all = batch_for(shape, 70);
  const Bits whole = rig.run(all);
  for (const auto& [first, count] : {std::pair{0, 1}, {69, 1}, {5, 4}, {30, 16}}) {
    const Batch part{slice_rows(all.input, 288, first, count),
                     {all.ids.begin() + first, all.ids.begin() + first + count},
                     {all.weights.begin() + first, all.weights.begin() + first + count}};
    EXPECT_TRUE(same_bits(rig.run(part), slice_rows(whole, 288, first, count))) << count << " from " << first;
  }
}

TEST_P(Experts, NeverNeedLessWorkspaceForMoreTokens) {
  const api::Experts layer = experts_layer(with_shared_expert().shape);
  for (int64_t tokens = 1; tokens < 5000; ++tokens) {
    ASSERT_LE(layer.workspace_bytes(tokens - 1), layer.workspace_bytes(tokens)) << tokens;
  }
}

BILLFISH_RUN_ON(Experts, all_subjects());

}  // namespace
}  // namespace billfish::testing
