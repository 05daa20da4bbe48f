// Tiny models under Hugging Face's names, as each tool writes them.
#include <fmt/core.h>

#include "checkpoint/tiny_model.hpp"

namespace billfish::testing {
namespace {

using reference::OwnedMatrix;

constexpr int kGroupedExperts = 6;
constexpr int kGroupedTopK = 3;
constexpr const char* kValuesFile = "values-1.safetensors";
constexpr const char* kScalesFile = "scales-1.safetensors";

struct Spelling {
  Encoding encoding;
  std::string values;
  std::string values_dtype;
  std::string scales;
  std::string scales_dtype;
  std::string global_scale;
};

Spelling spelling_of(Tool tool) {
  constexpr Encoding kFp8{BILLFISH_FP8_BLOCK, 128, 128};
  const std::map<Tool, Spelling> spellings{
      {Tool::kPlain, {{BILLFISH_PLAIN_BF16}, "weight", "BF16"}},
      {Tool::kFp8, {kFp8, "weight", "F8_E4M3", "weight_scale_inv", "F32"}},
      {Tool::kModelOptNvfp4, {{BILLFISH_NVFP4}, "weight", "U8", "weight_scale", "F8_E4M3", "weight_scale_2"}},
      {Tool::kCompressedNvfp4,
       {{BILLFISH_NVFP4}, "weight_packed", "U8", "weight_scale", "F8_E4M3", "weight_global_scale"}},
      {Tool::kCompressedMxfp4, {{BILLFISH_MXFP4}, "weight_packed", "U8", "weight_scale", "U8"}},
      {Tool::kCompressedFp8, {kFp8, "weight", "F8_E4M3", "weight_scale", "BF16"}},
      {Tool::kQuarkMxfp4, {{BILLFISH_MXFP4}, "weight", "U8", "weight_scale", "U8"}}};
  return spellings.at(tool);
}

OwnedMatrix add_weight(StoredTensors& tensors, const std::string& name, Tool tool, int64_t features,
                       int64_t k) {
  const Spelling spelling = spelling_of(tool);
  OwnedMatrix matrix = reference::random_matrix({spelling.encoding, features, k}, tensors.size(),
                                                tool == Tool::kFp8 ? BILLFISH_F32 : BILLFISH_BF16);
  tensors[name + spelling.values] = {spelling.values_dtype,
                                     {features, spelling.values_dtype == "U8" ? k / 2 : k},
                                     bytes_of(matrix.values),
                                     kValuesFile};
  if (spelling.scales.empty()) return matrix;
  checkpoint::Dimensions grid{features, k / (spelling.global_scale.empty() ? 32 : 16)};
  if (spelling.values_dtype != "U8") grid = {(features + 127) / 128, (k + 127) / 128};
  tensors[name + spelling.scales] = {spelling.scales_dtype, grid, bytes_of(matrix.scales), kScalesFile};
  if (spelling.global_scale.empty()) return matrix;

  const bool divides = tool == Tool::kCompressedNvfp4;
  if (matrix.global_scale_divides != divides) matrix.global_scale[0] = 1 / matrix.global_scale[0];
  matrix.global_scale_divides = divides;
  const checkpoint::Dimensions scalar = divides ? checkpoint::Dimensions{1} : checkpoint::Dimensions{};
  tensors[name + spelling.global_scale] = {"F32", scalar, bytes_of(matrix.global_scale), kScalesFile};
  // NaN, because nothing may read it.
  tensors[name + (divides ? "input_global_scale" : "input_scale")] = {"F32", scalar, "\xFF\xFF\xFF\xFF",
                                                                      kScalesFile};
  return matrix;
}

reference::OwnedExpert add_mlp(StoredTensors& tensors, const std::string& prefix, Tool tool, int64_t width) {
  return {add_weight(tensors, prefix + "gate_proj.", tool, width, TinyModel::kHidden),
          add_weight(tensors, prefix + "up_proj.", tool, width, TinyModel::kHidden),
          add_weight(tensors, prefix + "down_proj.", tool, TinyModel::kHidden, width)};
}

TinyModel hub_model(Tool tool, int64_t width, const Router& router) {
  TinyModel model{{{"num_hidden_layers", "2"},
                   {"hidden_size", "160"},
                   {"moe_intermediate_size", std::to_string(width)},
                   {"num_experts_per_tok", std::to_string(router.top_k)},
                   {"norm_topk_prob", "true"}}};
  model.layers.resize(2);
  TrueLayer& layer = model.layers[1];
  layer.shape = {.hidden = TinyModel::kHidden,
                 .width = width,
                 .experts = router.experts,
                 .top_k = router.top_k,
                 .encoding = spelling_of(tool).encoding};
  layer.router.settings = router;
  layer.router.settings.hidden = TinyModel::kHidden;
  layer.router.settings.normalize = 1;
  layer.router.weight = reference::random_normal(router.experts * TinyModel::kHidden, BILLFISH_BF16, 1, 0.1F);
  model.tensors["model.layers.1.mlp.gate.weight"] = {
      "BF16", {router.experts, TinyModel::kHidden}, bytes_of(layer.router.weight), kValuesFile};
  add_mlp(model.tensors, "model.layers.0.mlp.", tool, width);
  for (int expert = 0; expert < router.experts; ++expert) {
    layer.experts.push_back(
        add_mlp(model.tensors, fmt::format("model.layers.1.mlp.experts.{}.", expert), tool, width));
  }
  return model;
}

}  // namespace

TinyModel TinyModel::deepseek_v3(Tool routed, Tool shared, int64_t width) {
  TinyModel model = hub_model(routed, width,
                              {.score = BILLFISH_SIGMOID,
                               .experts = kGroupedExperts,
                               .top_k = kGroupedTopK,
                               .groups = 3,
                               .groups_kept = 2,
                               .scale = 2.5F});
  model.config.insert({{"model_type", R"("deepseek_v3")"},
                       {"n_routed_experts", "6"},
                       {"n_shared_experts", "2"},
                       {"n_group", "3"},
                       {"topk_group", "2"},
                       {"first_k_dense_replace", "1"},
                       {"scoring_func", R"("sigmoid")"},
                       {"routed_scaling_factor", "2.5"}});
  TrueLayer& layer = model.layers[1];
  layer.shape.shared_width = 2 * width;
  layer.shape.shared_encoding = spelling_of(shared).encoding;
  layer.shared = add_mlp(model.tensors, "model.layers.1.mlp.shared_experts.", shared, 2 * width);
  layer.router.selection_bias = {0.1F, -0.2F, 0, 0.15F, -0.1F, 0.05F};
  model.tensors["model.layers.1.mlp.gate.e_score_correction_bias"] = {
      "F32", {kGroupedExperts}, bytes_of(layer.router.selection_bias), kValuesFile};
  return model;
}

TinyModel TinyModel::qwen3(Tool routed) {
  TinyModel model =
      hub_model(routed, kWidth, {.score = BILLFISH_SOFTMAX, .experts = kExperts, .top_k = kTopK, .scale = 1});
  model.config.insert({{"model_type", R"("qwen3_moe")"}, {"num_experts", "5"}, {"mlp_only_layers", "[0]"}});
  return model;
}

}  // namespace billfish::testing
