// The shapes of layers, and the projections that they are made of.
#pragma once

#include <vector>

#include "formats/table.hpp"

namespace billfish {

using ExpertsShape = billfish_experts_shape;
using LinearShape = billfish_linear_shape;

// What one GEMM multiplies by, and so the unit of preparation: one matrix, or a gate and its up.
struct Projection {
  Encoding encoding;
  int64_t features;  // of each matrix
  int64_t k;
  bool gated;
  bool bias;
};

// One projection's published matrices, and where its prepared form goes.
struct PackParams {
  Matrix first;
  Matrix second;  // the up matrix of a gated projection
  uint8_t* prepared;
};

// One projection's prepared form, and where its published matrices go.
struct UnpackParams {
  Destination first;
  Destination second;
  const uint8_t* prepared;
};

BILLFISH_HOST_DEVICE constexpr bool has_gate(billfish_gating gating) { return gating != BILLFISH_RELU2; }

// The columns that the routed experts read and write.
constexpr int64_t routed_hidden(const ExpertsShape& shape) {
  return shape.latent > 0 ? shape.latent : shape.hidden;
}

constexpr Projection gate_up_of(const ExpertsShape& shape) {
  return {shape.encoding, shape.width, routed_hidden(shape), has_gate(shape.gating), shape.gate_up_bias != 0};
}
constexpr Projection down_of(const ExpertsShape& shape) {
  return {shape.has_down_encodings != 0 ? shape.down_encoding : shape.encoding, routed_hidden(shape),
          shape.width, false, shape.down_bias != 0};
}
constexpr Projection shared_gate_up_of(const ExpertsShape& shape) {
  return {shape.shared_encoding, shape.shared_width, shape.hidden, has_gate(shape.gating), false};
}
constexpr Projection shared_down_of(const ExpertsShape& shape) {
  return {shape.has_down_encodings != 0 ? shape.shared_down_encoding : shape.shared_encoding, shape.hidden,
          shape.shared_width, false, false};
}
constexpr Projection shared_gate_of(const ExpertsShape& shape) {
  return {{BILLFISH_PLAIN_BF16}, 1, shape.hidden, false, false};
}
constexpr LinearShape latent_in_of(const ExpertsShape& shape) {
  return {sizeof(LinearShape), shape.latent, shape.hidden, shape.latent_in_encoding};
}
constexpr LinearShape latent_out_of(const ExpertsShape& shape) {
  return {sizeof(LinearShape), shape.hidden, shape.latent, shape.latent_out_encoding};
}
constexpr Projection projection_of(const LinearShape& shape) {
  return {shape.encoding, shape.features, shape.k, false, shape.bias != 0};
}

// What is prepared as a whole: an expert, or one of the parts that billfish.h numbers below 0.
struct LayerPart {
  int number;  // 0 stands for every routed expert, or for a linear layer's weight
  const char* name;
  std::vector<Projection> projections;
};

// In the order of their storage.
inline std::vector<LayerPart> parts_of(const ExpertsShape& shape) {
  std::vector<LayerPart> parts{{0, "expert", {gate_up_of(shape), down_of(shape)}}};
  if (shape.shared_width > 0) {
    parts.push_back(
        {BILLFISH_SHARED_EXPERT, "the shared expert", {shared_gate_up_of(shape), shared_down_of(shape)}});
  }
  if (shape.shared_gate != 0)
    parts.push_back({BILLFISH_SHARED_GATE, "the shared expert's gate", {shared_gate_of(shape)}});
  if (shape.latent > 0) {
    parts.push_back({BILLFISH_LATENT_IN, "the projection to latent", {projection_of(latent_in_of(shape))}});
    parts.push_back(
        {BILLFISH_LATENT_OUT, "the projection from latent", {projection_of(latent_out_of(shape))}});
  }
  return parts;
}
inline std::vector<LayerPart> parts_of(const LinearShape& shape) {
  return {{0, "the weight", {projection_of(shape)}}};
}

// The constants of g * sigmoid(slope * g) * (u + up_offset), with g = min(gate, limit) and u within +-limit.
struct Gating {
  float limit;  // infinite when the clamps are off
  float slope;
  float up_offset;
};

struct Activation {
  // Whether `constants` say it all, so that a GPU's GEMM can apply it.
  [[nodiscard]] constexpr bool is_swiglu() const {
    return function == BILLFISH_SWIGLU || function == BILLFISH_SWIGLU_GPT_OSS;
  }

  billfish_gating function;
  Gating constants;
  float up_limit;
};

inline Activation activation_of(const ExpertsShape& shape, bool shared) {
  const float limit = shared && shape.shared_limit > 0 ? shape.shared_limit : shape.limit;
  Gating constants{limit > 0 ? limit : float_from_bits(0x7F800000U), 1, 0};
  if (shape.gating == BILLFISH_SWIGLU_GPT_OSS) {
    constants.slope = shape.slope != 0 ? shape.slope : 1.702F;
    constants.up_offset = 1;
  }
  return {shape.gating, constants, shape.up_limit};
}

}  // namespace billfish
