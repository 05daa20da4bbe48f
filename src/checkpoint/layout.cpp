#include "checkpoint/layout.hpp"

#include <algorithm>

#include "checkpoint/tensor_store.hpp"

namespace billfish::checkpoint {
namespace {

template <size_t kCount>
using Spellings = std::array<std::string_view, kCount>;

// Those with "language_model" or "thinker" are inside a multimodal model.
constexpr auto kLayerPrefixes = std::to_array<std::string_view>(
    {"model.layers.", "model.language_model.layers.", "language_model.model.layers.",
     "language_model.layers.", "thinker.model.layers.", "backbone.layers.", "language_model.backbone.layers.",
     "layers.", kOriginalGptOssLayers});
constexpr std::string_view kDeepSeekMoe = ".ffn.";
constexpr std::string_view kNoBlock =
    ".";  // Gemma 4 and Mistral's own files have the experts directly in the layer
constexpr auto kMoePrefixes = std::to_array<std::string_view>(
    {".mlp.", kDeepSeekMoe, ".block_sparse_moe.", ".feed_forward.", ".mixer.", ".moe.", kNoBlock});

constexpr auto kRouterWeights = std::to_array<std::string_view>(
    {"gate.weight", "router.weight", "router.gate.weight", "router.layer.weight", "gate.wg.weight"});
constexpr std::string_view kGateBias = "gate.bias";  // a selection bias only under DeepSeek's own names
constexpr auto kLogitBiases = std::to_array<std::string_view>({"router.bias", kGateBias});
constexpr auto kSelectionBiases = std::to_array<std::string_view>(
    {"gate.e_score_correction_bias", "e_score_correction_bias", "experts.e_score_correction_bias",
     "moe_statics.e_score_correction_bias", "gate.moe_statics.e_score_correction_bias", "expert_bias",
     "gate.expert_bias", "router_bias"});
constexpr auto kSharedPrefixes =
    std::to_array<std::string_view>({"shared_experts.", "shared_expert.", "shared_mlp."});
// Step and Granite keep the shared expert beside the MoE block. These follow the layer's number.
constexpr auto kOuterSharedPrefixes = std::to_array<std::string_view>({".share_expert.", ".shared_mlp."});

// The third is how transformers saves hy_v4's shared expert. The last two are Granite's and those of
// gpt-oss's original/ folder.
constexpr std::array kProjectionNames{kNamedProjections, kNumberedProjections,
                                      ProjectionNames{"linear_gate", "up_proj", "down_proj"},
                                      ProjectionNames{.down = "output_linear", .gate_up = "input_linear"},
                                      ProjectionNames{.down = "mlp2", .gate_up = "mlp1"}};

// The first spelling that `is_there`, or else the usual one.
template <typename IsThere>
std::string_view spelling_of(std::string_view usual, std::span<const std::string_view> others,
                             IsThere is_there) {
  const auto found = std::ranges::find_if(others, is_there);
  return found == others.end() || is_there(usual) ? usual : *found;
}

bool starts_with_any(std::string_view text, std::span<const std::string_view> starts) {
  return std::ranges::any_of(starts,
                             [text](auto start) { return !start.empty() && text.starts_with(start); });
}

bool starts_with_projection(std::string_view text) {
  return std::ranges::any_of(kProjectionNames, [text](const ProjectionNames& names) {
    return starts_with_any(text, std::array{names.gate, names.up, names.down, names.gate_up});
  });
}

}  // namespace

Layout layout_of(const TensorStore& tensors, Layout usual, const std::vector<int>& moe_layers) {
  usual.layers = spelling_of(usual.layers, kLayerPrefixes,
                             [&](std::string_view prefix) { return !tensors.names_under(prefix).empty(); });
  usual.moe = spelling_of(usual.moe, kMoePrefixes, [&](std::string_view moe) {
    return std::ranges::any_of(moe_layers, [&](int layer) {
      return !tensors.names_under(usual.layer_prefix(layer).append(moe).append(kRoutedPrefix)).empty();
    });
  });
  if (usual.moe == kDeepSeekMoe) usual.selection_bias = kGateBias;
  return usual;
}

LayerNames::LayerNames(const TensorStore& tensors, const Layout& layout, int layer)
    : tensors_(tensors),
      layout_(layout),
      layer_(layout.layer_prefix(layer)),
      prefix_(layout.moe_prefix(layer)) {}

bool LayerNames::has(const std::string& prefix) const { return !tensors_.names_under(prefix).empty(); }

std::string LayerNames::router_weight() const {
  return of(spelling_of(layout_.router_weight, kRouterWeights,
                        [this](auto part) { return tensors_.lists(of(part)); }));
}

std::string LayerNames::logit_bias() const {
  return of(
      spelling_of(kLogitBiases[0], kLogitBiases, [this](auto part) { return tensors_.lists(of(part)); }));
}

std::string LayerNames::selection_bias() const {
  return of(spelling_of(layout_.selection_bias, kSelectionBiases,
                        [this](auto part) { return tensors_.lists(of(part)); }));
}

bool LayerNames::find_projections(const std::string& prefix, ExpertNames& names) const {
  const auto is_there = [&](std::string_view name) {
    return !name.empty() && has(prefix + std::string(name));
  };
  const auto count_there = [&](const ProjectionNames& each) {
    return std::ranges::count_if(std::array{each.gate, each.up, each.down, each.gate_up}, is_there);
  };
  const ProjectionNames& best = *std::ranges::max_element(kProjectionNames, {}, count_there);
  if (count_there(best) == 0) return false;
  names.projections = best;
  names.joined = best.up.empty() || is_there(best.gate_up);
  return true;
}

ExpertNames LayerNames::routed() const {
  ExpertNames names{of(kRoutedPrefix), layout_.projections};
  // Tools that give each expert a module of its own may put a list of them inside the old module.
  if (has(names.prefix + std::string(kRoutedPrefix))) names.prefix += kRoutedPrefix;
  // Numbers sort before letters.
  if (const auto listed = tensors_.names_under(names.prefix); !listed.empty()) {
    const std::string_view first = listed.front().name;
    const size_t end = first.find_first_not_of("0123456789", names.prefix.size());
    if (end != names.prefix.size()) {
      static_cast<void>(find_projections(std::string(first.substr(0, end)) + '.', names));
      return names;
    }
  }
  for (const std::string& prefix : {of(kRoutedPrefix), prefix_}) {
    if (!find_projections(prefix, names)) continue;
    return {prefix, names.projections, /*stacked=*/true, names.joined};
  }
  return names;
}

ExpertNames LayerNames::shared() const {
  ExpertNames names{
      of(spelling_of(layout_.shared, kSharedPrefixes, [this](auto part) { return has(of(part)); })),
      layout_.projections};
  for (const std::string_view outer : kOuterSharedPrefixes) {
    if (!has(names.prefix) && has(layer_ + std::string(outer))) names.prefix = layer_ + std::string(outer);
  }
  static_cast<void>(find_projections(names.prefix, names));
  return names;
}

std::vector<std::string> LayerNames::prefixes(bool routed_only) const {
  if (routed_only) return {of(kRoutedPrefix)};
  if (layout_.moe == kNoBlock) return {of(kRoutedPrefix), of("gate."), shared().prefix};
  std::vector<std::string> all{prefix_};
  for (const std::string_view outer : kOuterSharedPrefixes) all.push_back(layer_ + std::string(outer));
  return all;
}

Role role_of(const Layout& layout, std::string_view part, bool in_moe_layer) {
  if (starts_with_any(part, kOuterSharedPrefixes)) return in_moe_layer ? Role::kSharedExperts : Role::kDense;
  const bool in_block = in_moe_layer && part.starts_with(layout.moe);
  if (in_block) {
    const std::string_view inner = part.substr(layout.moe.size());
    if (starts_with_any(inner, Spellings<2>{"gate.", "router."}) || starts_with_any(inner, kSelectionBiases))
      return Role::kRouter;
    if (inner.starts_with(kRoutedPrefix) || starts_with_projection(inner)) return Role::kRoutedExperts;
    if (starts_with_any(inner, kSharedPrefixes) || inner.starts_with(kSharedGate))
      return Role::kSharedExperts;
    if (starts_with_any(inner, Spellings<3>{kLatentIn, kLatentOut, "routed_expert_"})) return Role::kLatent;
  }
  const auto is_dense = [part](std::string_view moe) {
    return part.starts_with(moe) && starts_with_projection(part.substr(moe.size()));
  };
  return std::ranges::any_of(kMoePrefixes, is_dense) ? Role::kDense : Role::kOther;
}

bool only_selects(const Layout& layout, std::string_view tensor) {
  const auto is_it = [tensor](std::string_view part) { return tensor.ends_with('.' + std::string(part)); };
  return std::ranges::any_of(kSelectionBiases, is_it) || is_it(kHashTable) || is_it(kImageBias) ||
         tensor.ends_with(std::string(kDeepSeekMoe).append(kGateBias)) ||
         tensor.ends_with(std::string(layout.moe).append(layout.selection_bias));
}

}  // namespace billfish::checkpoint
