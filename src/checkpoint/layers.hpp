// Layers as a checkpoint describes them. Matrices point into its mapped files, which a layer keeps mapped.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/call.hpp"
#include "formats/shape.hpp"

namespace billfish::checkpoint {

// A router's tensors, copied so that they are aligned and in the types that routing takes.
struct RouterWeights {
  Router settings{};  // without pointers, device or dtype
  std::vector<uint16_t> weight;
  std::vector<float> logit_bias;  // each may be empty
  std::vector<float> selection_bias;
  std::vector<int32_t> hash_table;

  // The settings, pointing to wherever `place` puts each vector. It gives null for an empty one.
  template <typename Place>
  [[nodiscard]] Router on(billfish_device device, Place place) const {
    Router router = settings;
    router.device = device;
    router.weight = place(weight);
    router.logit_bias = place(logit_bias);
    router.selection_bias = place(selection_bias);
    router.hash_table = place(hash_table);
    return router;
  }
  [[nodiscard]] Router view() const {
    return on({BILLFISH_CPU}, [](const auto& values) { return values.empty() ? nullptr : values.data(); });
  }
};

struct MoeLayer {
  ExpertsShape shape{};
  RouterWeights router;
  std::vector<ExpertMatrices> experts;
  std::optional<ExpertMatrices> shared;
  std::optional<Matrix> shared_gate;
  std::optional<ExpertMatrices> latent;  // `up` goes to the latent width, and `down` comes back
  // These two are for one rank's part of a layer.
  int first_expert = 0;
  std::vector<std::shared_ptr<const std::vector<uint8_t>>> copied_scales;
  std::shared_ptr<const void> files;

  // An expert, or a part whose number is below 0, as billfish_experts_prepare takes it.
  [[nodiscard]] ExpertMatrices part(int number) const {
    if (number >= 0) return experts[number];
    if (number == BILLFISH_SHARED_EXPERT) return shared.value();
    if (number == BILLFISH_SHARED_GATE) return {.down = shared_gate.value()};
    return {.down = number == BILLFISH_LATENT_IN ? latent.value().up : latent.value().down};
  }
  // One matrix of each expert, such as its gate.
  [[nodiscard]] std::vector<Matrix> each(Matrix ExpertMatrices::*role, bool then_shared = false) const;
};

// Calls visit(encoding, matrix) for every matrix of every expert. `Layer` is MoeLayer, const or not.
template <typename Layer, typename Visit>
void for_each_matrix(Layer& layer, Visit visit) {
  const auto visit_expert = [&](const Encoding& encoding, auto& expert) {
    for (auto* matrix : {&expert.gate, &expert.up, &expert.down}) visit(encoding, *matrix);
  };
  for (auto& expert : layer.experts) visit_expert(layer.shape.encoding, expert);
  if (layer.shared) visit_expert(layer.shape.shared_encoding, *layer.shared);
}

struct LinearLayer {
  LinearShape shape{};
  Matrix weight{};
  std::shared_ptr<const void> files;
};

// Whether weights could reach a backend that needs power-of-two scales unchanged. True of formats that are
// never requantised.
bool has_power_of_two_scales(const Encoding& encoding, const Matrix& matrix);
bool has_power_of_two_scales(const MoeLayer& layer);

// One rank's part of a MoE layer, under tensor and expert parallelism. The ranks' outputs add up to the
// layer's. `share` has been checked. Nothing is read but the scales of block FP8 whose part starts inside a
// block.
MoeLayer part_for(MoeLayer layer, const billfish_share& share);

}  // namespace billfish::checkpoint
