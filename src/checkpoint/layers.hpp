// Layers as a checkpoint describes them. Matrices point into its mapped files or into copies, which a layer
// keeps alive.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/call.hpp"
#include "formats/shape.hpp"

namespace billfish::checkpoint {

// A router's tensors, copied so that they are aligned and in the types that routing takes.
struct RouterWeights {
  Router settings{};  // without pointers, device or dtype
  std::vector<uint16_t> weight;
  std::vector<float> f32_weight;  // in place of `weight`, where BF16 would round it
  std::vector<float> logit_bias;  // each may be empty
  std::vector<float> selection_bias;
  std::vector<int32_t> hash_table;
  std::string absence;  // if not empty, the layer has no router that Billfish can run, and this says why

  // The settings, pointing to wherever `place` puts each vector. It gives null for an empty one.
  template <typename Place>
  [[nodiscard]] Router on(billfish_device device, Place place) const {
    Router router = settings;
    router.device = device;
    router.weight = f32_weight.empty() ? static_cast<const void*>(place(weight)) : place(f32_weight);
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
  int first_expert = 0;                  // of one rank's part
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

// Calls visit(encoding, matrix) for every matrix. `Layer` is MoeLayer, const or not.
template <typename Layer, typename Visit>
void for_each_matrix(Layer& layer, Visit visit) {
  const ExpertsShape& shape = layer.shape;
  const auto visit_expert = [&](const Projection& gate_up, const Projection& down, auto& expert) {
    if (gate_up.gated) visit(gate_up.encoding, expert.gate);
    visit(gate_up.encoding, expert.up);
    visit(down.encoding, expert.down);
  };
  for (auto& expert : layer.experts) visit_expert(gate_up_of(shape), down_of(shape), expert);
  if (layer.shared) visit_expert(shared_gate_up_of(shape), shared_down_of(shape), *layer.shared);
  if (layer.shared_gate) visit(shared_gate_of(shape).encoding, *layer.shared_gate);
  if (layer.latent)
    visit_expert(projection_of(latent_in_of(shape)), projection_of(latent_out_of(shape)), *layer.latent);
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

}  // namespace billfish::checkpoint
