// The model families that Billfish knows. A family is a row of kFamilies.
#pragma once

#include <billfish/billfish.h>

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "checkpoint/settings.hpp"

namespace billfish::checkpoint {

// A weight for each matrix of each expert, such as <routed><expert>.<gate>.
struct SeparateExperts {
  std::string_view routed;
  std::string_view shared;
  std::string_view gate;
  std::string_view up;
  std::string_view down;
};

// One projection of every expert, in MXFP4 with a bias.
struct StackedProjection {
  std::string_view values;
  std::string_view scales;
  std::string_view bias;
};

// How tensors are named. Names are relative to moe_prefix(), and empty where the layout has no such tensor.
struct Layout {
  std::string_view name;
  std::string_view layers;  // comes before a layer's number
  std::string_view moe;     // and this after it
  std::string_view router_weight;
  std::string_view logit_bias;
  std::string_view selection_bias;
  std::string_view hash_table;
  std::string_view image_bias;         // replaces the selection bias for image tokens, and is not read
  std::string_view scales = ".scale";  // how the publisher's own scales end, where a weight ends in ".weight"
  SeparateExperts separate;
  StackedProjection gate_up;  // row 2i is gate i, and row 2i + 1 is up i
  StackedProjection down;

  [[nodiscard]] bool stacked() const { return !gate_up.values.empty(); }
  // Whether a tensor serves a router's choice, and so is no part of the product with the router's weight.
  [[nodiscard]] bool only_selects(std::string_view tensor) const {
    return std::ranges::any_of(std::array{selection_bias, hash_table, image_bias},
                               [&](std::string_view part) {
                                 return !part.empty() && tensor.ends_with(std::string(moe).append(part));
                               });
  }
  [[nodiscard]] std::string moe_prefix(int layer) const {
    return std::string(layers).append(std::to_string(layer)).append(moe);
  }
};

// A setting that may be left out, but whose other values would mean arithmetic that the family lacks.
struct FixedSetting {
  std::string_view key;
  std::string_view value;
};

struct Family {
  std::string_view model_type;
  std::string_view architecture;
  ConfigKeys signature;  // together they identify a config that has neither of the above
  ConfigKeys experts;
  ConfigKeys top_k;
  ConfigKeys width;
  std::array<FixedSetting, 2> fixed;
  billfish_gating gating;
  bool grouped;  // whether its router heeds n_group
  // What holds where the config is silent. The optional ones are empty if only the config can tell.
  billfish_score score;
  std::string_view topk_method;  // empty if the tensors tell whether there is a selection bias
  bool normalize = true;
  int shared_experts;
  std::optional<float> limit;
  std::optional<float> routed_scale;
  billfish_format expert_format = BILLFISH_PLAIN_BF16;
  int fp8_block = 128;
  std::span<const Layout> layouts;
};

constexpr Layout deepseek_v4_layout(std::string_view layers) {
  return {.name = "deepseek",
          .layers = layers,
          .moe = ".ffn.",
          .router_weight = "gate.weight",
          .selection_bias = "gate.bias",
          .hash_table = "gate.tid2eid",
          .image_bias = "gate.bias_vl",
          .separate = {
              .routed = "experts.", .shared = "shared_experts.", .gate = "w1", .up = "w3", .down = "w2"}};
}

// The second is what transformers saves.
inline constexpr std::array kDeepSeekV4Layouts{deepseek_v4_layout("layers."),
                                               deepseek_v4_layout("model.layers.")};

inline constexpr std::array kGptOssLayouts{
    Layout{
        .name = "huggingface",
        .layers = "model.layers.",
        .moe = ".mlp.",
        .router_weight = "router.weight",
        .logit_bias = "router.bias",
        .gate_up = {"experts.gate_up_proj_blocks", "experts.gate_up_proj_scales",
                    "experts.gate_up_proj_bias"},
        .down = {"experts.down_proj_blocks", "experts.down_proj_scales", "experts.down_proj_bias"},
    },
    Layout{
        .name = "original",
        .layers = "block.",
        .moe = ".mlp.",
        .router_weight = "gate.weight",
        .logit_bias = "gate.bias",
        .gate_up = {"mlp1_weight.blocks", "mlp1_weight.scales", "mlp1_bias"},
        .down = {"mlp2_weight.blocks", "mlp2_weight.scales", "mlp2_bias"},
    },
};

constexpr Layout huggingface_layout(std::string_view layers) {
  return {.name = "huggingface",
          .layers = layers,
          .moe = ".mlp.",
          .router_weight = "gate.weight",
          .selection_bias = "gate.e_score_correction_bias",
          .scales = ".weight_scale_inv",
          .separate = {.routed = "experts.",
                       .shared = "shared_experts.",
                       .gate = "gate_proj",
                       .up = "up_proj",
                       .down = "down_proj"}};
}

// The second and third are a language model inside one that also sees.
inline constexpr std::array kSeparateLayouts{
    huggingface_layout("model.layers."), huggingface_layout("language_model.model.layers."),
    huggingface_layout("model.language_model.layers."), kDeepSeekV4Layouts[0]};

inline constexpr Family kDeepSeekV4{
    .model_type = "deepseek_v4",
    .architecture = "DeepseekV4ForCausalLM",
    .experts = {"n_routed_experts"},
    .top_k = {"num_experts_per_tok"},
    .width = {"moe_intermediate_size"},
    .fixed = {{{"hidden_act", "silu"}, {"topk_method", "noaux_tc"}}},
    .gating = BILLFISH_SWIGLU,
    .score = BILLFISH_SQRT_SOFTPLUS,
    .topk_method = "noaux_tc",
    .shared_experts = 1,
    .expert_format = BILLFISH_FP8_BLOCK,  // the MXFP4 models say so, with expert_dtype
    .layouts = kDeepSeekV4Layouts,
};

inline constexpr Family kDeepSeekV3{
    .model_type = "deepseek_v3",
    .architecture = "DeepseekV3ForCausalLM",
    .experts = {"n_routed_experts", "num_local_experts"},
    .top_k = {"num_experts_per_tok"},
    .width = {"moe_intermediate_size"},
    .fixed = {{{"hidden_act", "silu"}, {"topk_method", "noaux_tc"}}},
    .gating = BILLFISH_SWIGLU,
    .grouped = true,
    .score = BILLFISH_SIGMOID,
    .topk_method = "noaux_tc",
    .shared_experts = 1,
    .limit = 0.0F,
    .layouts = kSeparateLayouts,
};

inline constexpr Family kQwen3Moe{
    .model_type = "qwen3_moe",
    .architecture = "Qwen3MoeForCausalLM",
    .experts = {"num_experts", "num_local_experts"},
    .top_k = {"num_experts_per_tok"},
    .width = {"moe_intermediate_size"},
    .fixed = {{{"hidden_act", "silu"}}},
    .gating = BILLFISH_SWIGLU,
    .score = BILLFISH_SOFTMAX,
    .topk_method = "greedy",
    .normalize = false,
    .limit = 0.0F,
    .routed_scale = 1.0F,
    .layouts = kSeparateLayouts,
};

inline constexpr Family kGptOss{
    .model_type = "gpt_oss",
    .architecture = "GptOssForCausalLM",
    .signature = {"experts_per_token", "num_experts"},
    .experts = {"num_local_experts", "num_experts"},
    .top_k = {"num_experts_per_tok", "experts_per_token"},
    .width = {"intermediate_size"},
    .gating = BILLFISH_SWIGLU_GPT_OSS,
    .score = BILLFISH_SOFTMAX,
    .topk_method = "greedy",
    .limit = 7.0F,
    .routed_scale = 1.0F,
    .expert_format = BILLFISH_MXFP4,
    .layouts = kGptOssLayouts,
};

// The same MoE layer under another name.
constexpr Family renamed(Family family, std::string_view model_type, std::string_view architecture,
                         int fp8_block = 128) {
  family.model_type = model_type;
  family.architecture = architecture;
  family.fp8_block = fp8_block;
  return family;
}

inline constexpr std::array kFamilies{
    kDeepSeekV4,
    renamed(kDeepSeekV4, "deepseek_v41", "DeepseekV41ForCausalLM", 32),
    kDeepSeekV3,
    renamed(kDeepSeekV3, "deepseek_v32", "DeepseekV32ForCausalLM"),
    renamed(kDeepSeekV3, "glm4_moe", "Glm4MoeForCausalLM"),
    kQwen3Moe,
    kGptOss,
};

// How a model of unknown name is read, if its config has all of `keys`.
struct Likeness {
  std::array<std::string_view, 3> keys;
  Family family;
};

// A stranger does only what its config says, so it inherits none of the family's habits.
constexpr Family assuming_nothing(Family family) {
  family.fixed = {{{"hidden_act", "silu"}}};
  family.grouped = true;
  family.topk_method = {};
  family.shared_experts = 0;
  family.routed_scale = std::optional(1.0F);
  return family;
}

inline constexpr std::array kLikenesses{
    Likeness{{"n_routed_experts", "num_hash_layers", "scoring_func"}, kDeepSeekV4},
    Likeness{{"n_routed_experts", "norm_topk_prob", "scoring_func"}, assuming_nothing(kDeepSeekV3)},
    Likeness{{"num_experts", "norm_topk_prob", "moe_intermediate_size"}, assuming_nothing(kQwen3Moe)},
    Likeness{{"num_local_experts", "norm_topk_prob", "moe_intermediate_size"}, assuming_nothing(kQwen3Moe)},
};

}  // namespace billfish::checkpoint
