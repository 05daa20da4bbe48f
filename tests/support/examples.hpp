// Weights and batches for the cases, and what the oracle makes of them.
#pragma once

#include <map>

#include "ops/moe/op.hpp"
#include "support/rigs.hpp"

namespace billfish::testing {

using reference::Arithmetic;
using reference::OwnedExpert;
using reference::OwnedMatrix;

inline constexpr Encoding kMxfp4{BILLFISH_MXFP4};
inline constexpr Encoding kNvfp4{BILLFISH_NVFP4};
inline constexpr Encoding kPlainBf16{BILLFISH_PLAIN_BF16};
inline constexpr Encoding kFp8Block{BILLFISH_FP8_BLOCK, 128, 128};

// The oracle's rows in a given arithmetic.
using Expectation = std::function<std::vector<double>(Arithmetic)>;

// Gives the value at a row and a column.
using Pattern = std::function<double(int64_t, int64_t)>;

// Looks random, but depends on its arguments alone.
uint32_t scramble(int64_t first, int64_t second);

Bits rows_of(int64_t rows, int64_t columns, DType dtype, const Pattern& pattern);
Bits slice_rows(const Bits& rows, int64_t columns, int64_t first, int64_t count);
// Makes one channel in 61 fifty times larger.
void add_outlier_channels(Bits& rows, int64_t columns, DType dtype);

// All scales are 1. Throws unless the format has each value.
OwnedMatrix matrix_of(const Encoding& encoding, int64_t features, int64_t k, const Pattern& pattern);
// The pattern is over the grid of scales. What their type cannot hold is cut or rounded.
void set_scales(OwnedMatrix& matrix, const Pattern& pattern);
// Stores a matrix's scales as F32, each multiplied by `factor`.
void widen_scales(OwnedMatrix& matrix, float factor = 1);
// Of block FP8, keeping their type.
void round_scales_to_powers_of_two(OwnedMatrix& matrix);

// Distinct experts for each token, while there are enough. Every dtype holds the weights exactly.
Batch random_batch(const ExpertsShape& shape, int64_t tokens, DType dtype, uint64_t seed = 1);
// Top-1 ids in a shuffled order, with counts[e] for expert e.
std::vector<int32_t> ids_with_counts(const std::vector<int>& counts);

// A whole layer's published weights.
struct Model {
  explicit Model(const ExpertsShape& layer_shape, uint64_t seed = 1, DType scales_dtype = BILLFISH_E8M0);

  // `expert` may be any part that the shape has.
  [[nodiscard]] ExpertMatrices view(int expert) const;
  [[nodiscard]] std::vector<ExpertMatrices> routed_views() const;
  void prepare(ExpertsRig& rig) const;
  // Refers to the model and to `batch`.
  [[nodiscard]] Expectation expectation(const Batch& batch, DType dtype) const;

  ExpertsShape shape;
  std::vector<OwnedExpert> routed;
  OwnedExpert shared;
  std::map<int, OwnedExpert> others;  // by their numbers
};

}  // namespace billfish::testing
