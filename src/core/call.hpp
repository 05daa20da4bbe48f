// The arguments of a run. A backend gets them checked, with strides and defaults filled in and tokens > 0.
#pragma once

#include "core/dtype.hpp"

namespace billfish {

using Call = billfish_call;
using Routing = billfish_routing;
using Router = billfish_router;

// -1 if the id names no expert of this layer.
BILLFISH_HOST_DEVICE int expert_of_id(const Routing& routing, int experts, int64_t id) {
  if (id < 0) return -1;
  if (routing.expert_map != nullptr) {
    id = id < routing.expert_map_size ? routing.expert_map[id] : -1;
  } else {
    id -= routing.expert_offset;
  }
  return id >= 0 && id < experts ? static_cast<int>(id) : -1;
}

// A slot is one of a token's choices: slot = token * top_k + choice.
BILLFISH_HOST_DEVICE int expert_of_slot(const Routing& routing, int experts, int64_t slot) {
  return expert_of_id(routing, experts,
                      routing.ids_dtype == BILLFISH_I64 ? static_cast<const int64_t*>(routing.ids)[slot]
                                                        : static_cast<const int32_t*>(routing.ids)[slot]);
}

BILLFISH_HOST_DEVICE float weight_of_slot(const Routing& routing, int64_t slot) {
  if (routing.weights_dtype == BILLFISH_F32) return static_cast<const float*>(routing.weights)[slot];
  const uint16_t bits = static_cast<const uint16_t*>(routing.weights)[slot];
  return routing.weights_dtype == BILLFISH_BF16 ? bf16_to_float(bits) : f16_to_float(bits);
}

inline constexpr int kInputGroup = 128;  // columns of an e4m3 input that share a scale

BILLFISH_HOST_DEVICE float input_scale(const Call& call, int64_t token, int64_t group) {
  return call.input_scales[(token * call.input_scales_stride + group * call.input_scales_group_stride) / 4];
}

// Added to the sum that normalises a token's weights, as in transformers. Sigmoid scores can sum to less than
// this, and the weights then stay near zero. A softmax's largest score is too large for it to matter.
inline constexpr float kRouterEpsilon = 1e-20F;

struct RouterChoice {
  const int64_t* token_ids;  // an input, for hash tables
  int32_t* ids;
  float* weights;
};

// Expert e's projections are `expert_bytes * e` past the first expert's.
struct PreparedExperts {
  const uint8_t* gate_up;
  const uint8_t* down;
  size_t expert_bytes;
  // Null where the layer has none.
  const uint8_t* shared_gate_up;
  const uint8_t* shared_down;
  const uint8_t* shared_gate;
  const uint8_t* latent_in;
  const uint8_t* latent_out;
};

}  // namespace billfish
