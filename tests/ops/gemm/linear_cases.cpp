// One GEMM: shapes, layouts, codes and scales.
#include <cmath>

#include "core/error.hpp"
#include "formats/reference.hpp"
#include "support/harness.hpp"

namespace billfish::testing {
namespace {

class Linear : public BackendTest {
 protected:
  // Token t picks column t * step.
  [[nodiscard]] Bits one_hot(int64_t k, int64_t step = 1) const {
    return rows_of(ceil_div(k, step), k, target.dtype,
                   [=](int64_t token, int64_t column) { return column == token * step ? 1 : 0; });
  }
};

double some_e2m1(int64_t row, int64_t column) { return reference::e2m1_value(scramble(row, column) % 16); }

TEST_P(Linear, MatchesTheOracleInBothTypes) {
  for (const DType dtype : kDtypes) {
    use(dtype);
    check(random_weight(144, 288), random_rows(19, 288));
  }
}

LABELLED_TEST_P(Linear, TakesAnyNumberOfFeatures, "memcheck-dense") {
  for (const int64_t features : {1, 2, 3, 7, 15, 17, 33, 63, 65, 127, 129, 255, 258, 321}) {
    check(random_weight(features, 64, features % 3 == 0), random_rows(9, 64));
  }
}

// From shorter than one stage of a pipeline to several times its depth.
LABELLED_TEST_P(Linear, TakesAnyMultipleOf32Columns, "racecheck-tiles", "racecheck-dense") {
  for (const int64_t k : {32, 96, 128, 160, 224, 256, 352, 512, 544, 800, 1056, 2880}) {
    use(kDtypes[k / 32 % 3 % 2]);
    check(random_weight(40, k), random_rows(5, k));
  }
}

TEST_P(Linear, TakesTokenCountsAroundTileEdges) {
  const OwnedMatrix weight = random_weight(40, 64, true);
  const LinearRig rig = prepared(weight);
  for (const int64_t tokens :
       {1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 31, 33, 41, 48, 49, 64, 65, 127, 129, 257}) {
    const Bits input = random_rows(tokens, 64);
    expect_close(rig.run(input), weight, input);
  }
}

// Wide tiles have code of their own for nearly every number of groups.
TEST_P(Linear, TakesEveryNumberOfTokenGroups) {
  const OwnedMatrix weight = random_weight(8, 64);
  const LinearRig rig = prepared(weight);
  for (int64_t tokens = 53; tokens < 144; tokens += 8) {
    const Bits input = random_rows(tokens, 64);
    expect_close(rig.run(input), weight, input);
  }
}

// Enough k for a tile that splits it among CTAs, which with 3 tokens only some formats do. The bias must be
// added once.
LABELLED_TEST_P(Linear, AddsUpSplitsOfK, "racecheck-dense") {
  for (const DType dtype : kDtypes) {
    use(dtype);
    check(random_weight(dtype == BILLFISH_BF16 ? 35 : 36, 416, true), random_rows(11, 416));
    check(random_weight(20, 1056, true), random_rows(3, 1056));
  }
}

LABELLED_TEST_P(Linear, TakesAFullTileThroughADeepPipeline, "racecheck-tiles", "racecheck-dense") {
  check(random_weight(40, 608), random_rows(131, 608));
}

// A persistent CTA takes several tiles of rows in turn, and the last CTA fewer. 256 is the least k for that.
LABELLED_TEST_P(Linear, TakesManyTilesOfRows, "racecheck-tiles") {
  for (const auto& [features, k] : {std::pair{1350, 256}, {330, 352}})
    check(random_weight(features, k, true), random_rows(3, k));
}

TEST_P(Linear, HandlesOutlierChannels) {
  Bits input = random_rows(32, 384);
  add_outlier_channels(input, 384, target.dtype);
  check(random_weight(72, 384), input);
}

TEST_P(Linear, AcceptsZeroTokensWithNullPointers) {
  const LinearRig rig = prepared(random_weight(8, 32));
  EXPECT_EQ(rig.layer.workspace_bytes(0), 0);
  EXPECT_NO_THROW(rig.layer.run({.struct_size = sizeof(Call)}));
}

TEST_P(Linear, HonoursStridesAndAnUnalignedOutput) {
  const OwnedMatrix weight = random_weight(44, 128, true);
  const LinearRig rig = prepared(weight);
  const Bits input = random_rows(11, 128);
  const Bits dense = rig.run(input);
  expect_close(dense, weight, input);
  EXPECT_TRUE(same_bits(rig.run(input, {.input_gap = 128}), dense));
  EXPECT_TRUE(same_bits(rig.run(input, {.input_gap = 8, .output_gap = 4}), dense));
  EXPECT_TRUE(same_bits(rig.run(input, {.output_gap = 1}), dense));
  EXPECT_TRUE(same_bits(rig.run(input, {.output_gap = 4, .output_offset = 1}), dense));
}

TEST_P(Linear, HonoursOrRefusesUnalignedInputRows) {
  const LinearRig rig = prepared(random_weight(16, 64));
  const Bits input = random_rows(3, 64);
  const auto run_unaligned = [&] { return rig.run(input, {.input_gap = 1}); };
  if (is_gpu()) {
    EXPECT_TRUE(is_refused(run_unaligned, BILLFISH_INVALID_ARGUMENT, {"input_stride"}));
  } else {
    EXPECT_TRUE(same_bits(run_unaligned(), rig.run(input)));
  }
}

TEST_P(Linear, KeepsRowsAndColumnsApart) {
  const OwnedMatrix weight = matrix_of(
      encoding(), 128, 128, [](int64_t row, int64_t column) { return row == 3 && column == 70 ? 3 : 0; });
  const Bits input =
      rows_of(1, 128, target.dtype, [](int64_t /*row*/, int64_t column) { return column == 70 ? 2 : 1; });
  std::vector<double> expected(128);
  expected[3] = 6;
  expect_equal(prepared(weight).run(input), expected, 128);
}

TEST_P(Linear, IsExactOnSmallIntegers) {
  OwnedMatrix weight = matrix_of(encoding(), 136, 160,
                                 [](int64_t row, int64_t column) { return scramble(row, column) % 5 - 2.0; });
  set_scales(weight, [](int64_t row, int64_t column) { return 1 + scramble(column, row) % 2; });
  weight.bias =
      rows_of(1, 136, BILLFISH_BF16, [](int64_t /*row*/, int64_t column) { return column % 7 - 3; });
  for (const DType dtype : kDtypes) {
    use(dtype);
    check_equal(weight, rows_of(10, 160, dtype, [](int64_t row, int64_t column) {
                  // Int8 holds integers in a group whose largest is 127.
                  return is_int8() && column % 128 == 5 ? 127 : scramble(column, row) % 5 - 2.0;
                }));
  }
}

TEST_P(Linear, DecodesEveryCodeInEveryColumn) {
  OwnedMatrix weight = matrix_of(encoding(), 256, 64, [](int64_t /*row*/, int64_t /*column*/) { return 0; });
  const int64_t row_bytes = value_row_bytes(encoding(), 64);
  for (int64_t index = 0; index < std::ssize(weight.values); ++index) {
    const auto byte = static_cast<uint8_t>(index / row_bytes + scramble(0, index % row_bytes));
    // Of e4m3 that is a NaN, and of bf16 the upper byte of whatever is not finite.
    weight.values[index] = format_info(encoding()).element.bits > 4 && e4m3_is_nan(byte) ? 0 : byte;
  }
  for (const DType dtype : kDtypes) {
    use(dtype);
    check_equal(weight, one_hot(64));
  }
}

TEST_P(Linear, GivesZerosForZeros) {
  const OwnedMatrix weight = random_weight(40, 256);
  Bits input = random_rows(24, 256);
  std::fill_n(input.begin() + 256, 256 + 128, 0);
  check(weight, input);
}

TEST_P(Linear, KeepsNanAndInfinityInTheirTokens) {
  for (const DType dtype : kDtypes) {
    use(dtype);
    const LinearRig rig = prepared(random_weight(24, 96));
    Bits input = random_rows(10, 96);
    const Bits clean = rig.run(input);
    store_float(input.data(), dtype, 4 * 96, NAN);
    store_float(input.data(), dtype, 5 * 96, INFINITY);
    const Bits output = rig.run(input);
    EXPECT_TRUE(same_bits(slice_rows(output, 24, 0, 4), slice_rows(clean, 24, 0, 4)));
    EXPECT_TRUE(same_bits(slice_rows(output, 24, 6, 4), slice_rows(clean, 24, 6, 4)));
    for (const double value : reference::widen(slice_rows(output, 24, 4, 1), dtype)) {
      ASSERT_TRUE(std::isnan(value)) << value;
    }
  }
}

BILLFISH_RUN_ON(Linear, all_subjects(), "amx-loops", "avx512-loops");

class LinearWithE8m0 : public Linear {
 protected:
  // Each run of 32 rows and 32 columns has the scale byte scales[run of rows][run of columns].
  static OwnedMatrix with_scales(const std::vector<std::vector<uint8_t>>& scales, const Pattern& pattern) {
    const Encoding fine = is_mx() ? encoding() : Encoding{BILLFISH_FP8_BLOCK, 32, 32};
    const int64_t columns = std::ssize(scales[0]);
    OwnedMatrix matrix = matrix_of(fine, 32 * std::ssize(scales), 32 * columns, pattern);
    for (int64_t index = 0; index < std::ssize(matrix.scales); ++index) {
      matrix.scales[index] = scales[index / columns * block_rows(fine) / 32][index % columns];
    }
    return matrix;
  }
};

// Results beyond the output type's range round to zero or infinity, as any other result rounds.
TEST_P(LinearWithE8m0, HonoursExtremeScales) {
  OwnedMatrix weight = with_scales({{0}, {1}, {100}, {127}, {128}, {134}, {200}, {254}}, some_e2m1);
  // Here each row has its own scale, so every byte can occur.
  for (int row = 0; is_mx() && row < 256; ++row) weight.scales[row] = row % 255;
  for (const DType dtype : kDtypes) {
    use(dtype);
    check_equal(weight, one_hot(32, 3));
  }
}

TEST_P(LinearWithE8m0, HonoursScalesThatDifferWidelyWithinARow) {
  const OwnedMatrix weight =
      with_scales({{0, 128, 1, 64}, {227, 127, 130, 200}, {120, 135, 112, 127}, {254, 0, 154, 200}},
                  [](int64_t row, int64_t column) {
                    const bool under_scale_zero = row >= 96 && column / 32 == 1;
                    return under_scale_zero ? 0 : some_e2m1(row, column);
                  });
  for (const DType dtype : kDtypes) {
    use(dtype);
    check_equal(weight, one_hot(128, 11));
  }
}

// Such scales cannot be fused into 8-bit weights, and the fallback has to split k too.
TEST_P(LinearWithE8m0, SplitsKUnderScalesThatDifferWidely) {
  check_equal(with_scales({{120, 135, 112, 127, 140, 100, 130, 125, 110, 133}}, some_e2m1), one_hot(320, 23));
}

// A backend that fuses scales keeps these scales for export, though they are far outside the range that it
// can apply.
TEST_P(LinearWithE8m0, IgnoresTheScalesOfZeros) {
  OwnedMatrix weight =
      with_scales(std::vector<std::vector<uint8_t>>(8, {127, 0}),
                  [](int64_t row, int64_t column) { return column < 32 ? some_e2m1(row, column) : 0; });
  for (int row = 0; is_mx() && row < 256; ++row) weight.scales[2 * row + 1] = row % 228;
  check_equal(weight, one_hot(64, 7));
  if (is_mxfp4()) {
    EXPECT_EQ(prepared(weight).layer.info().exact_matrices, 0);
  }
}

TEST_P(LinearWithE8m0, HonoursOrDeclinesTheWidestScales) {
  for (const uint8_t largest : {129, 254}) {
    const OwnedMatrix weight = with_scales({{largest, 28}}, some_e2m1);
    try {
      check_equal(weight, one_hot(64, 11));
    } catch (const Failure& failure) {
      EXPECT_TRUE(is_gpu() && is_mx()) << failure.what();
      EXPECT_TRUE(is_refused([&] { throw failure; }, BILLFISH_UNSUPPORTED, {"random.scale"}));
    }
  }
}

TEST_P(LinearWithE8m0, KeepsSumsAndWeightsOutOfFp16sRange) {
  use(BILLFISH_F16);
  const double largest = is_mxfp4() ? 6 : 384;
  OwnedMatrix weight =
      matrix_of(encoding(), 2, 4096, [=](int64_t /*row*/, int64_t /*column*/) { return largest; });
  for (const auto& [scale, input] : {std::pair{0, 0}, {14, -14}, {-30, 14}}) {
    weight.scales.assign(weight.scales.size(), 127 + scale - (is_mxfp4() ? 0 : 6));
    const Bits row(4096, float_to_f16(std::ldexp(1.0F, input)));
    expect_equal(prepared(weight).run(row), std::vector(2, std::ldexp(6 * 4096, scale + input)), 2);
  }
}

BILLFISH_RUN_ON(LinearWithE8m0, subjects_with({BILLFISH_MXFP4, BILLFISH_FP8_BLOCK, BILLFISH_MXFP8}),
                "amx-loops", "avx512-loops");

class BlockScales : public BackendTest {};

TEST_P(BlockScales, MayHaveAnySides) {
  for (const auto& [rows, k] : {std::pair{32, 32}, {64, 128}, {96, 160}, {256, 64}, {1 << 20, 1 << 20}}) {
    check(reference::random_matrix({{BILLFISH_FP8_BLOCK, rows, k}, 200, 352}, 1), random_rows(5, 352));
  }
}

TEST_P(BlockScales, NeedNotBePowersOfTwoOrAreRefused) {
  if (needs_powers_of_two(GetParam(), target)) {
    const OwnedMatrix weight = reference::random_matrix({kFp8Block, 136, 160}, 1, BILLFISH_F32);
    EXPECT_TRUE(is_refused([&] { unprepared(weight).prepare(weight.view()); }, BILLFISH_UNSUPPORTED,
                           {"powers of two"}));
    return;
  }
  for (const DType dtype : {BILLFISH_F32, BILLFISH_BF16, BILLFISH_F16}) {
    check(reference::random_matrix({kFp8Block, 136, 160}, 1, dtype), random_rows(9, 160));
  }
  OwnedMatrix ones = matrix_of(kFp8Block, 128, 128, [](int64_t /*row*/, int64_t /*column*/) { return 1; });
  widen_scales(ones, 0.75F);
  expect_equal(prepared(ones).run(Bits(128, float_to_bf16(1))), std::vector(128, 96.0), 128);
}

// A kernel that rescales its accumulators from one block's scale to the next must get past each of these.
TEST_P(BlockScales, MayBeZeroNegativeOrFarApart) {
  if (!is_exact()) return;
  constexpr std::array kScales{0.0F, 0.7F, -1.3F, 0.0F, 3e-41F, 0.7F, 300.5F, 1e-20F, 1e-3F};
  for (const int block_k : {32, 128}) {
    const int64_t k = block_k * std::ssize(kScales);
    OwnedMatrix weight =
        reference::random_matrix({{BILLFISH_FP8_BLOCK, 32, block_k}, 40, k}, 1, BILLFISH_F32);
    for (size_t index = 0; index < 2 * kScales.size(); ++index)
      store_float(weight.scales.data(), BILLFISH_F32, index,
                  kScales[(index + index / kScales.size()) % kScales.size()]);
    check(weight, random_rows(11, k));
  }
}

TEST_P(BlockScales, GiveTheSameBitsInEitherType) {
  const OwnedMatrix narrow = random_weight(136, 160);
  OwnedMatrix wide = narrow;
  widen_scales(wide);
  Bits input = random_rows(3, 160);
  // Fp8 scales are powers of two only beside E8M0, unless a group's largest value makes them so.
  for (size_t index = 0; !is_exact() && index < input.size(); index += 32) input[index] = float_to_bf16(7);
  EXPECT_TRUE(same_bits(prepared(wide).run(input), prepared(narrow).run(input)));
}

TEST_P(BlockScales, AndValuesMustBeFinite) {
  OwnedMatrix weight = reference::random_matrix({kFp8Block, 136, 160}, 1, BILLFISH_F32);
  LinearRig rig = unprepared(weight);
  const auto prepare = [&] { rig.prepare(weight.view()); };
  weight.values[130 * 160 + 77] = 0xFF;
  EXPECT_TRUE(is_refused(prepare, BILLFISH_BAD_DATA, {"random.weight", "row 130, column 77"}));
  store_float(weight.scales.data(), BILLFISH_F32, 1, INFINITY);
  EXPECT_TRUE(is_refused(prepare, BILLFISH_BAD_DATA, {"random.scale", "row 0, column 1"}));
}

BILLFISH_RUN_ON(BlockScales, block_subjects());

class PlainBf16 : public Linear {};

TEST_P(PlainBf16, KeepsEveryBitOfFp16Activations) {
  use(BILLFISH_F16);
  const OwnedMatrix identity =
      matrix_of(encoding(), 64, 64, [](int64_t row, int64_t column) { return row == column; });
  Bits input(size_t{19} * 64);
  for (size_t index = 0; index < input.size(); ++index)
    input[index] = scramble(0, index) % 0x7C00 | index << 15;
  input[0] = 0x7BFF;  // which rounds up past fp16's range
  check_equal(identity, input);
}

BILLFISH_RUN_ON(PlainBf16, subjects_with({BILLFISH_PLAIN_BF16}), "amx-loops");

class SixteenColumns : public BackendTest {};

TEST_P(SixteenColumns, AreEnoughForALinearLayer) {
  for (const int64_t k : {16, 48, 80, 112, 144, 272, 688}) {
    use(kDtypes[k / 32 % 2]);
    for (const int64_t tokens : {2, 19}) check(random_weight(40, k, true), random_rows(tokens, k));
  }
}

TEST_P(SixteenColumns, AreEnoughForExperts) {
  for (const auto& [hidden, width] : {std::pair{256, 80}, {256, 672}, {16, 16}, {176, 48}}) {
    ExpertsShape shape = small_shape();
    shape.hidden = hidden;
    shape.width = width;
    shape.shared_width = 48;
    shape.shared_encoding = width == 80 || width == 16 ? kPlainBf16 : kNvfp4;
    for (const int64_t tokens : {2, 19}) check(Model(shape), batch_for(shape, tokens));
  }
}

BILLFISH_RUN_ON(SixteenColumns, subjects_with({BILLFISH_NVFP4, BILLFISH_PLAIN_BF16}), "amx-loops");

}  // namespace
}  // namespace billfish::testing
