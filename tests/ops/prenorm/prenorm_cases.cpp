// billfish_prenorm_gemm beside a float64 statement of its formula.
#include "support/direct_rig.hpp"

namespace billfish::testing {
namespace {

class Prenorm : public DirectTest {
 protected:
  // Only the sum over the splits is promised. Rows are `gap` chunks of 16 bytes apart, and those hold NaNs.
  void check(billfish_prenorm_call call, int64_t gap = 0) {
    SCOPED_TRACE(::testing::Message()
                 << call.m << " x " << call.n << " x " << call.k << " in " << call.splits);
    const int64_t splits = std::max<int64_t>(call.splits, 1);
    const int64_t input_step = call.k + 8 * gap;
    const int64_t weights_step = call.k + 4 * gap;
    std::vector<uint16_t> input(call.m * input_step, 0xFFFF);
    std::vector<float> weights(call.n * weights_step, NAN);
    for (int64_t i = 0; i < call.m * call.k; ++i)
      input[i / call.k * input_step + i % call.k] = float_to_bf16(random_normal());
    for (int64_t i = 0; i < call.n * call.k; ++i)
      weights[i / call.k * weights_step + i % call.k] = random_normal();
    const Buffer& output = place(std::vector<float>(splits * call.m * call.n + 1, NAN));
    const Buffer& squares = place(std::vector<float>(splits * call.m + 1, NAN));
    call.struct_size = sizeof call;
    call.device = device();
    call.input = place(input).data();
    call.input_stride = gap == 0 ? 0 : input_step * 2;
    call.weights = place(weights).data<float>();
    call.weights_stride = gap == 0 ? 0 : weights_step * 4;
    call.output = output.data<float>();
    call.squares = squares.data<float>();
    ASSERT_EQ(billfish_prenorm_gemm(&call), BILLFISH_OK) << billfish_last_error();

    const std::vector<double> products = summed(output.to_host<float>(), splits);
    const std::vector<double> norms = summed(squares.to_host<float>(), splits);
    std::vector<double> token(call.k);
    for (int64_t row = 0; row < call.m; ++row) {
      double norm = 0;
      for (int64_t column = 0; column < call.k; ++column) {
        token[column] = reference::bf16_value(input[row * input_step + column]);
        norm += token[column] * token[column];
      }
      ASSERT_NEAR(norms[row], norm, norm * 2e-5) << "row " << row;
      for (int64_t feature = 0; feature < call.n; ++feature) {
        double sum = 0;
        for (int64_t column = 0; column < call.k; ++column)
          sum += token[column] * weights[feature * weights_step + column];
        // TF32 would be off by 2e-4 of this on average.
        ASSERT_NEAR(products[row * call.n + feature], sum, std::sqrt(norm) * 5e-5)
            << "row " << row << ", feature " << feature;
      }
    }
  }

 private:
  static std::vector<double> summed(const std::vector<float>& parts, int64_t splits) {
    EXPECT_TRUE(std::isnan(parts.back())) << "the element after the last was written";
    std::vector<double> sums((parts.size() - 1) / splits);
    for (size_t i = 0; i + 1 < parts.size(); ++i) sums[i % sums.size()] += parts[i];
    return sums;
  }
};

TEST_P(Prenorm, TakesRaggedShapes) {
  for (const auto [m, n, k] : {std::array{1, 24, 2080}, {13, 1, 32}, {17, 27, 544}, {70, 24, 800}})
    check({.m = m, .n = n, .k = k});
}

TEST_P(Prenorm, SplitsAddUp) {
  for (const int m : {3, 20, 37}) check({.m = m, .n = 24, .k = 1696, .splits = 3});
}

// Enough CTAs for the largest tile on any GPU. Each split wraps round its stages and ends inside one.
LABELLED_TEST_P(Prenorm, TakesLongSplitsOfManyTokens, label::large()) {
  check({.m = 1100, .n = 27, .k = 5 * 1184, .splits = 5}, 1);
  check({.m = 1100, .n = 24, .k = 64, .splits = 9});
}

TEST_P(Prenorm, ZeroesSplitsThatHaveNoColumns) { check({.m = 2, .n = 24, .k = 64, .splits = 5}); }

LABELLED_TEST_P(Prenorm, HonoursStrides, "values") { check({.m = 35, .n = 24, .k = 96, .splits = 2}, 3); }

LABELLED_TEST_P(Prenorm, TakesLargeShapesOfV4Flash, label::large()) {
  for (const int m : {1, 210, 420}) check({.m = m, .n = 24, .k = 16384, .splits = 16});
}

BILLFISH_RUN_ON(Prenorm, (std::array{"cpu", "sm80"}));

}  // namespace
}  // namespace billfish::testing
