// INT4 and FP8 by rows, whose scales are any floats, and multiply sums and not weights.
#include <cmath>

#include "formats/reference.hpp"
#include "support/harness.hpp"

namespace billfish::testing {
namespace {

constexpr DType kScaleDtypes[] = {BILLFISH_BF16, BILLFISH_F16, BILLFISH_F32};

class FloatScales : public BackendTest {
 protected:
  static Encoding encoding_with(DType scales, int group = 32) {
    return {GetParam().format, scales == BILLFISH_F32 ? BILLFISH_F32_SCALES : 0, group};
  }

  static void set_scales_as(DType dtype, OwnedMatrix& weight, const Pattern& pattern) {
    weight.scales_dtype = dtype;
    weight.scales.resize(weight.features * scale_columns(weight.encoding, weight.k) * dtype_bytes(dtype));
    set_scales(weight, pattern);
  }
};

// 7 - 6 - 1 is 0 only if no weight is rounded with its scale.
TEST_P(FloatScales, RoundNoWeight) {
  if (!is_exact()) return;
  for (const DType scales : kScaleDtypes) {
    OwnedMatrix weight = matrix_of(encoding_with(scales), 40, 96, [](int64_t row, int64_t column) {
      return column % 32 < 3 ? std::array{7, -6, -1}[column % 32] : (column == row + 32 ? 1 : 0);
    });
    set_scales_as(scales, weight,
                  [](int64_t row, int64_t group) { return 1 + scramble(row, group) * 0x1p-32; });
    for (const DType dtype : kDtypes) {
      use(dtype);
      check_equal(weight, rows_of(9, 96, dtype, [](int64_t token, int64_t column) {
                    return column % 32 < 3 ? 64 : (column == 35 + 4 * token ? 1 : 0);
                  }));
    }
  }
}

TEST_P(FloatScales, MayDifferInTypeBetweenAGateAndItsUp) {
  for (const int group : {32, 64}) {
    ExpertsShape shape = small_shape(3);
    shape.encoding = encoding_with(BILLFISH_BF16, group);
    Model model(shape);
    for (int expert = 0; expert < 3; ++expert) {
      const auto type = [&](int role) { return kScaleDtypes[(expert + role) % (group == 32 ? 2 : 3)]; };
      model.routed[expert] = {reference::random_matrix(gate_up_of(shape), expert, type(0)),
                              reference::random_matrix(gate_up_of(shape), expert + 3, type(1)),
                              reference::random_matrix(down_of(shape), expert + 6, type(2))};
    }
    check(model, batch_for(shape, 19));
  }
}

TEST_P(FloatScales, MayBeZeroNegativeOrFarApart) {
  if (!is_exact()) return;
  constexpr std::array kScales{0.0F, 0.7F, -1.3F, 3e-38F, 1e30F, 300.5F, 1e-20F};
  for (const DType scales : {BILLFISH_BF16, BILLFISH_F32}) {
    OwnedMatrix weight = matrix_of(encoding_with(scales), 40, 224, [](int64_t row, int64_t column) {
      return 1 << scramble(row, column) % 3;
    });
    set_scales_as(scales, weight, [&](int64_t row, int64_t group) { return kScales[(row + group) % 7]; });
    check_equal(weight, rows_of(7, 224, target.dtype,
                                [](int64_t token, int64_t column) { return column == token * 33 ? 4 : 0; }));
  }
}

BILLFISH_RUN_ON(FloatScales, subjects_with({BILLFISH_INT4, BILLFISH_FP8_ROW}), "amx-loops");

class Int4Groups : public FloatScales {};

// The last group is cut short, as a tensor-parallel rank's may be.
TEST_P(Int4Groups, MayBeAnyMultipleOf32InEveryType) {
  int turn = 0;
  for (const int group : {32, 96, 128, kWholeRow}) {
    for (const DType scales : kScaleDtypes) {
      use(kDtypes[++turn / 6 % 2]);
      check(reference::random_matrix({encoding_with(scales, group), 40, 352}, turn, scales),
            random_rows(turn % 2 == 0 ? 3 : 19, 352));
    }
  }
}

TEST_P(Int4Groups, TakeF32ScalesOnAGpuOnlyWithRoomForThem) {
  const OwnedMatrix narrow = random_weight(40, 96);
  OwnedMatrix wide = narrow;
  widen_scales(wide);
  const Bits input = random_rows(3, 96);
  EXPECT_TRUE(same_bits(prepared(wide).run(input), prepared(narrow).run(input)));
  store_float(wide.scales.data(), BILLFISH_F32, 5 * 3 + 2, 0.01F);
  if (!is_gpu()) return check(wide, input);
  EXPECT_TRUE(is_refused([&] { unprepared(wide).prepare(wide.view()); }, BILLFISH_UNSUPPORTED,
                         {"random.scale", "row 5, column 2", "BILLFISH_F32_SCALES"}));
}

BILLFISH_RUN_ON(Int4Groups, subjects_with({BILLFISH_INT4}), "amx-loops");

}  // namespace
}  // namespace billfish::testing
