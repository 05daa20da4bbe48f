// Hyper-connections on every kernel and tile.
#include "ops/hyper/rig.hpp"

namespace billfish::testing {
namespace {

using ::testing::DoubleNear;
using ::testing::Each;
using ::testing::ElementsAre;

class Hyper : public HyperTest {};

// The next two also hold the reference to answers that are written out.
TEST_P(Hyper, MergesWithCombTransposed) {
  HyperProblem problem = problem_of({.tokens = 1, .width = 8});
  for (int i = 0; i < 32; ++i) problem.streams[i] = float_to_bf16(static_cast<float>(1 << i / 8));
  problem.y.assign(8, float_to_bf16(16));
  problem.update_post = {0, 0, 0, 2};
  problem.update_comb = {0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 3, 0, 0, 0};
  const std::vector<double> updated = row_of(check(problem).updated, 0, 32);
  EXPECT_THAT((std::array{updated[0], updated[8], updated[16], updated[24]}), ElementsAre(24, 1, 2, 36));
}

TEST_P(Hyper, MixesEvenlyWhenEveryLogitIsZero) {
  HyperProblem problem = problem_of({.tokens = 1, .width = 8, .has_update = false, .norm_dtype = {}});
  for (int i = 0; i < 32; ++i) problem.streams[i] = float_to_bf16(static_cast<float>(1 << i / 8));
  std::ranges::fill(problem.scale, 0);
  std::ranges::fill(problem.base, 0);
  const HyperOutputs found = check(problem);
  EXPECT_THAT(row_of(found.x, 0, 8), Each(7.5));
  EXPECT_THAT(row_of(found.post, 0, 4, BILLFISH_F32), Each(DoubleNear(1, 1e-6)));
  EXPECT_THAT(row_of(found.comb, 0, 16, BILLFISH_F32), Each(DoubleNear(0.25, 1e-6)));
}

TEST_P(Hyper, TakesWidthsThatEndInsideABlockOrASlice) {
  for (const int width : {8, 40, 64, 200, 520}) check(problem_of({.tokens = 3, .width = width}));
}

TEST_P(Hyper, TakesTokensThatEndInsideAGroup) {
  for (const int tokens : {7, 8, 9, 17}) check(problem_of({.tokens = tokens, .width = 72}));
}

// The host model's SMs are then too few for a warp to have only one group.
LABELLED_TEST_P(Hyper, TakesMoreTokensThanNarrowTilesDo, "values") {
  check(problem_of({.tokens = cuda::hyper::kMostNarrowTokens + 3, .width = 8, .norm_dtype = {}}));
}

TEST_P(Hyper, TakesEveryVariant) {
  check(problem_of({.tokens = 2, .width = 136, .has_update = false, .norm_dtype = BILLFISH_F16}));
  check(problem_of({.tokens = 2, .width = 136, .features = 4, .norm_dtype = BILLFISH_F32}));
  check(problem_of({.tokens = 2, .width = 136, .features = 4, .has_update = false, .norm_dtype = {}}));
}

TEST_P(Hyper, LeavesTheGapsBetweenRowsAlone) { check(problem_of({.tokens = 10, .width = 104, .gap = 24})); }

TEST_P(Hyper, TakesRowsWiderThanItsRegisters) {
  check(problem_of({.tokens = 1, .width = 7680 + 3840 + 8, .features = 4, .norm_dtype = BILLFISH_F32}));
}

// At 1e-6 an eps in the wrong place would go unseen, and after 20 iterations so would one too few.
LABELLED_TEST_P(Hyper, AppliesEachEpsAndIterationWhereTheFormulaDoes, "values") {
  for (const int iterations : {1, 2, 3})
    check(problem_of({.tokens = 2, .width = 8, .eps = 0.05F, .norm_eps = 0.4F, .iterations = iterations}));
}

LABELLED_TEST_P(Hyper, KeepsSaturatedLogitsFinite, "values") {
  for (const float eps : {1e-12F, 1e-6F, 0.5F}) {
    HyperProblem problem = problem_of({.tokens = 1, .width = 8, .eps = eps, .iterations = 1000});
    problem.base = floats_of(24, 300);
    for (int row = 0; row < 3; ++row) problem.base[8 + 4 * row] = 2000;  // three rows want one column
    std::ranges::fill(problem.scale, 0);
    check(problem);
  }
}

LABELLED_TEST_P(Hyper, TakesZerosAndStreamsOfAnySize, "values") {
  HyperProblem problem = problem_of({.tokens = 3, .width = 64, .has_update = false});
  const std::array<float, 3> factors{0, 0x1p-12F, 0x1p40F};
  for (size_t i = 0; i < problem.streams.size(); ++i)
    problem.streams[i] = float_to_bf16(bf16_to_float(problem.streams[i]) * factors[i / 256]);
  check(problem);
}

// A graph's padding rows may hold anything. The last token also stands in for those past the end.
LABELLED_TEST_P(Hyper, KeepsANanInItsOwnToken, "values") {
  HyperProblem problem = problem_of({.tokens = 11, .width = 40});
  const HyperOutputs clean = run(problem);
  problem.streams[1 * 160 + 39] = 0xFFFF;
  problem.y[4 * 40 + 32] = float_to_bf16(INFINITY);
  problem.update_comb[10 * 16 + 5] = NAN;
  const HyperOutputs found = run(problem);
  for (int64_t token = 0; token < problem.tokens; ++token) {
    const auto x = row_of(found.x, token * 40, 40);
    const auto comb = row_of(found.comb, token * 16, 16, BILLFISH_F32);
    if (token == 1 || token == 4 || token == 10) {
      EXPECT_THAT(x, Each(::testing::IsNan())) << token;
      EXPECT_THAT(comb, Each(::testing::IsNan())) << token;
      continue;
    }
    EXPECT_EQ(x, row_of(clean.x, token * 40, 40));
    EXPECT_EQ(comb, row_of(clean.comb, token * 16, 16, BILLFISH_F32));
    EXPECT_EQ(row_of(found.updated, token * 160, 160), row_of(clean.updated, token * 160, 160));
  }
}

TEST_P(Hyper, GivesTheSameBitsWithTheMergeApart) {
  HyperProblem problem = problem_of({.tokens = 3, .width = 1032, .gap = 8});
  const HyperOutputs fused = run(problem);
  Placed placed(device_, problem);
  ASSERT_EQ(billfish_hyper_merge(&placed.call), BILLFISH_OK) << billfish_last_error();
  EXPECT_THAT(placed.outputs().x, Each(ExpectedOutput::kUntouched));
  placed.call.streams = placed.call.updated;
  placed.call.y = nullptr;
  placed.launch();
  EXPECT_TRUE(placed.outputs() == fused);
}

TEST_P(Hyper, TakesNoTokens) {
  billfish_hyper_call call{
      .struct_size = sizeof call, .device = device(), .backend = GetParam(), .width = 64};
  EXPECT_EQ(billfish_hyper_merge(&call), BILLFISH_OK) << billfish_last_error();
  call.features = 24;
  call.eps = 1e-6F;
  call.iterations = 20;
  EXPECT_EQ(billfish_hyper_connect(&call), BILLFISH_OK) << billfish_last_error();
}

LABELLED_TEST_P(Hyper, TakesTheWidthsOfFlashAndPro, label::large()) {
  for (const int width : {4096, 7168}) {
    for (const int tokens : {1, 19}) check(problem_of({.tokens = tokens, .width = width}));
  }
}

LABELLED_TEST_P(Hyper, TakesTokensBeyond4GiB, label::large()) {
  constexpr int64_t kStride = (int64_t{1} << 31) + 16;
  constexpr int64_t kRowBytes = 512;  // of y or x; streams take four of them
  const HyperProblem problem = problem_of({.tokens = 3, .width = kRowBytes / 2});
  const HyperOutputs wanted = check(problem);
  Placed placed(device_, problem);
  Buffer pool(device_, 2 * kStride + 10 * kRowBytes);  // a token's streams, y, updated streams and x
  for (int64_t token = 0; token < 3; ++token) {
    pool.write(token * kStride, &problem.streams[token * problem.streams_step()], 4 * kRowBytes);
    pool.write(token * kStride + 4 * kRowBytes, &problem.y[token * problem.width], kRowBytes);
  }
  billfish_hyper_call& call = placed.call;
  call.streams = pool.data();
  call.y = pool.data() + 4 * kRowBytes;
  call.updated = pool.data() + 5 * kRowBytes;
  call.x = pool.data() + 9 * kRowBytes;
  call.streams_stride = call.y_stride = call.updated_stride = call.x_stride = kStride;
  placed.launch();
  HyperOutputs found = placed.outputs();
  for (int64_t token = 0; token < 3; ++token) {
    pool.read(token * kStride + 5 * kRowBytes, &found.updated[token * 4 * kRowBytes], 4 * kRowBytes);
    pool.read(token * kStride + 9 * kRowBytes, &found.x[token * kRowBytes], kRowBytes);
  }
  EXPECT_TRUE(found == wanted);
}

BILLFISH_RUN_ON(Hyper, hyper_backends());

}  // namespace
}  // namespace billfish::testing
