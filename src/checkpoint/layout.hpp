// How a model's tensors are named. Tools rename them when they save, so each part has several spellings.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace billfish::checkpoint {

class TensorStore;

// An expert's weights. A name is empty where this spelling has no such weight.
struct ProjectionNames {
  std::string_view gate;
  std::string_view up;
  std::string_view down;
  std::string_view gate_up;  // the two in one matrix
};

inline constexpr ProjectionNames kNamedProjections{"gate_proj", "up_proj", "down_proj", "gate_up_proj"};
inline constexpr ProjectionNames kNumberedProjections{"w1", "w3", "w2"};

// The publisher's names, which are tried first, and which an error gives for a tensor that is missing.
struct Layout {
  std::string_view layers = "model.layers.";  // comes before a layer's number
  std::string_view moe = ".mlp.";             // and this after it. The rest are relative to moe_prefix().
  std::string_view router_weight = "gate.weight";
  std::string_view selection_bias = "gate.e_score_correction_bias";
  std::string_view shared = "shared_experts.";
  ProjectionNames projections = kNamedProjections;
  std::string_view scales = ".weight_scale_inv";  // where a weight ends in ".weight"

  [[nodiscard]] std::string layer_prefix(int layer) const {
    return std::string(layers).append(std::to_string(layer));
  }
  [[nodiscard]] std::string moe_prefix(int layer) const { return layer_prefix(layer).append(moe); }
};

inline constexpr std::string_view kOriginalGptOssLayers = "block.";

// Relative to moe_prefix().
inline constexpr std::string_view kRoutedPrefix = "experts.";
inline constexpr std::string_view kHashTable = "gate.tid2eid";
inline constexpr std::string_view kImageBias = "gate.bias_vl";  // the selection bias of image tokens
inline constexpr std::string_view kInputNorm = "norm.scale";    // gpt-oss's, which comes before the layer
inline constexpr std::string_view kSharedGate = "shared_expert_gate";
inline constexpr std::string_view kLatentIn = "fc1_latent_proj";
inline constexpr std::string_view kLatentOut = "fc2_latent_proj";

// `usual`, with the two prefixes that these tensors have.
Layout layout_of(const TensorStore& tensors, Layout usual, const std::vector<int>& moe_layers);

// Where one or all of a layer's experts are.
struct ExpertNames {
  std::string prefix;
  ProjectionNames projections;
  bool stacked = false;  // otherwise a routed expert's number and a dot follow the prefix
  bool joined = false;   // whether gate_up stands for the gate and the up
};

// One MoE layer's whole names: those that the tensors have, or else the publisher's.
class LayerNames {
 public:
  LayerNames(const TensorStore& tensors, const Layout& layout, int layer);

  [[nodiscard]] std::string of(std::string_view part) const { return prefix_ + std::string(part); }
  [[nodiscard]] std::string router_weight() const;
  [[nodiscard]] std::string logit_bias() const;
  [[nodiscard]] std::string selection_bias() const;
  [[nodiscard]] ExpertNames routed() const;
  [[nodiscard]] ExpertNames shared() const;
  // Every tensor of the MoE layer, or of its routed experts, starts with one of these.
  [[nodiscard]] std::vector<std::string> prefixes(bool routed_only) const;

 private:
  [[nodiscard]] bool has(const std::string& prefix) const;
  [[nodiscard]] bool find_projections(const std::string& prefix, ExpertNames& names) const;

  const TensorStore& tensors_;
  const Layout& layout_;
  std::string layer_;
  std::string prefix_;
};

enum class Role { kRouter, kRoutedExperts, kSharedExperts, kLatent, kDense, kOther };

// `part` is what follows a layer's number in a tensor's name.
Role role_of(const Layout& layout, std::string_view part, bool in_moe_layer);

// Whether a tensor serves a router's choice, and so is no part of the product with the router's weight.
bool only_selects(const Layout& layout, std::string_view tensor);

}  // namespace billfish::checkpoint
