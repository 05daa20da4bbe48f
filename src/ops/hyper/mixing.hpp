// From a token's logits to its weights, for the CPU and the GPU. `Math` has exp, reciprocal and rsqrt.
#pragma once

#include <cmath>

#include "ops/hyper/op.hpp"

namespace billfish::mixing {

inline constexpr int kStreams = HyperParams::kStreams;

template <typename Math>
BILLFISH_HOST_DEVICE float sigmoid(float logit) {
  return Math::reciprocal(1 + Math::exp(-logit));
}

template <typename Math>
BILLFISH_HOST_DEVICE float inverse_rms(float squares, int count, float eps) {
  return Math::rsqrt(squares * Math::reciprocal(static_cast<float>(count)) + eps);
}

// The factors that Sinkhorn's steps have so far applied to each row of a matrix, or to each column.
struct Factors {
  float factor[kStreams] = {1, 1, 1, 1};
  float inverse[kStreams] = {1, 1, 1, 1};
};

// Divides each row, or each column, by its sum plus eps. The sum is factor * s, so the new factor is
// 1 / (s + eps / factor). Leaving the matrix alone shortens the chain of 39 steps that a decode step waits
// for.
template <typename Math, bool kOfRows>
BILLFISH_HOST_DEVICE void normalize(const float (&matrix)[kStreams][kStreams], float eps,
                                    const Factors& others, Factors& own) {
  for (int i = 0; i < kStreams; ++i) {
    float sum = eps * own.inverse[i];
    for (int j = 0; j < kStreams; ++j) sum += (kOfRows ? matrix[i][j] : matrix[j][i]) * others.factor[j];
    own.inverse[i] = sum;
    own.factor[i] = Math::reciprocal(sum);
  }
}

// Turns logits into comb, in place.
template <typename Math>
BILLFISH_HOST_DEVICE void sinkhorn(float (&matrix)[kStreams][kStreams], float eps, int iterations) {
  for (auto& row : matrix) {
    const float greatest = fmaxf(fmaxf(row[0], row[1]), fmaxf(row[2], row[3]));
    for (float& value : row) value = Math::exp(value - greatest);
    const float factor = Math::reciprocal((row[0] + row[1]) + (row[2] + row[3]));
    for (float& value : row) value = value * factor + eps;
  }
  Factors rows;
  Factors columns;
  normalize<Math, false>(matrix, eps, rows, columns);
  for (int iteration = 1; iteration < iterations; ++iteration) {
    normalize<Math, true>(matrix, eps, columns, rows);
    normalize<Math, false>(matrix, eps, rows, columns);
  }
  for (int i = 0; i < kStreams; ++i) {
    for (int j = 0; j < kStreams; ++j) matrix[i][j] *= rows.factor[i] * columns.factor[j];
  }
}

}  // namespace billfish::mixing
