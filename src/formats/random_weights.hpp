// Seeded random data in the published layouts, for checks and benchmarks. The same seed gives the same bytes
// on any number of threads.
#pragma once

#include <span>
#include <vector>

#include "formats/shape.hpp"

namespace billfish::reference {

// A dense matrix that owns its bytes.
struct OwnedMatrix {
  Encoding encoding{};
  int64_t features = 0;
  int64_t k = 0;
  DType scales_dtype = BILLFISH_E8M0;
  std::vector<uint8_t> values;
  std::vector<uint8_t> scales;
  std::vector<uint16_t> bias;       // bf16; empty without one
  std::vector<float> global_scale;  // empty if the format has none
  bool global_scale_divides = false;

  // With struct_size, names and strides filled in.
  [[nodiscard]] Matrix view() const;
};

struct OwnedExpert {
  OwnedMatrix gate;
  OwnedMatrix up;
  OwnedMatrix down;

  [[nodiscard]] ExpertMatrices view() const { return {gate.view(), up.view(), down.view()}; }
};

// Uses every finite code, and scales that differ from block to block, sized so that inputs of unit variance
// give outputs of about unit variance. Scales that are not e8m0 are not powers of two. A format that does not
// take `scales_dtype` gets its usual one. A global scale, and whether it divides, vary with the seed.
OwnedMatrix random_matrix(const Projection& projection, uint64_t seed, DType scales_dtype = BILLFISH_E8M0);

// `expert` may be any part that the shape has. A matrix that it lacks has no values.
OwnedExpert random_expert(const ExpertsShape& shape, int expert, uint64_t seed,
                          DType scales_dtype = BILLFISH_E8M0);

// Roughly normal values, as BF16 or F16 bits.
std::vector<uint16_t> random_normal(int64_t count, DType dtype, uint64_t seed, float deviation = 1);

std::vector<double> widen(std::span<const uint16_t> bits, DType dtype);

}  // namespace billfish::reference
