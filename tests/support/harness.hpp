// The fixture of every case: it makes layers for its subject and holds them to the accuracy contract.
#pragma once

#include "support/examples.hpp"
#include "support/subjects.hpp"

namespace billfish::testing {

inline constexpr DType kDtypes[] = {BILLFISH_BF16, BILLFISH_F16};
inline constexpr double kFp8ErrorRatio = 1.15;  // to the error of DeepSeek-V4's own arithmetic

// Bit for bit, or else where they first differ.
::testing::AssertionResult same_bits(const Bits& actual, const Bits& expected);

// Whether `action` throws a Failure with this status, whose message has all of `words`.
::testing::AssertionResult is_refused(const std::function<void()>& action, billfish_status status,
                                      std::initializer_list<const char*> words);

class Harness : public ::testing::WithParamInterface<Subject> {
 protected:
  void begin();
  void finish() const;

  [[nodiscard]] static bool is_exact() { return GetParam().activations == BILLFISH_ACTIVATIONS_EXACT; }
  [[nodiscard]] static bool is_int8() { return GetParam().activations == BILLFISH_ACTIVATIONS_INT8; }
  [[nodiscard]] static bool is_gpu() { return GetParam().kind == BILLFISH_CUDA; }
  [[nodiscard]] static bool is_mxfp4() { return GetParam().format == BILLFISH_MXFP4; }
  [[nodiscard]] static bool is_mx() { return is_mxfp4() || GetParam().format == BILLFISH_MXFP8; }
  [[nodiscard]] static bool is_block_fp8() { return GetParam().format == BILLFISH_FP8_BLOCK; }
  [[nodiscard]] static Encoding encoding() { return plain_projection(GetParam()).encoding; }
  // The same, for weights whose scales may be F32.
  [[nodiscard]] static Encoding encoding_for_f32() {
    return GetParam().format == BILLFISH_INT4 ? Encoding{BILLFISH_INT4, BILLFISH_F32_SCALES, 32} : encoding();
  }
  // Ragged in every direction. A shared expert, if given a width, is block FP8.
  [[nodiscard]] static ExpertsShape small_shape(int experts = 4, int top_k = 2);
  [[nodiscard]] static OwnedMatrix random_weight(int64_t features, int64_t k, bool bias = false);

  void use(DType dtype) { target.dtype = dtype; }
  [[nodiscard]] Bits random_rows(int64_t tokens, int64_t columns) const;
  [[nodiscard]] Batch batch_for(const ExpertsShape& shape, int64_t tokens) const;

  [[nodiscard]] api::Experts experts_layer(const ExpertsShape& shape) const;
  [[nodiscard]] LinearRig unprepared(const OwnedMatrix& weight) const;
  [[nodiscard]] ExpertsRig unprepared(const ExpertsShape& shape) const;
  [[nodiscard]] LinearRig prepared(const OwnedMatrix& weight) const;
  [[nodiscard]] ExpertsRig prepared(const Model& model) const;

  // With exact activations each row is within `tolerance`. With fp8, finish() judges all of a case's rows as
  // one batch, since a few rows' rounding errors are mostly chance.
  void expect_close(const std::vector<double>& actual, const Expectation& expected, int64_t columns,
                    double tolerance);
  void expect_close(const Bits& actual, const OwnedMatrix& weight, const Bits& input);
  void expect_close(const Bits& actual, const Model& model, const Batch& batch);
  // Each element is the expected one, rounded once to the output's type.
  void expect_equal(const Bits& actual, const std::vector<double>& expected, int64_t columns) const;

  // These prepare, run and compare.
  void check(const OwnedMatrix& weight, const Bits& input);
  void check(const Model& model, const Batch& batch);
  void check_equal(const OwnedMatrix& weight, const Bits& input) const;

  Target target;

 private:
  // Squared, and relative to each comparison's mean square.
  double error_ = 0;
  double reference_error_ = 0;
};

class BackendTest : public ::testing::Test, public Harness {
 protected:
  void SetUp() override { begin(); }
  void TearDown() override { finish(); }
};

}  // namespace billfish::testing
