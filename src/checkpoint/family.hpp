// The model families that Billfish knows. A family is a row of kFamilies.
#pragma once

#include <billfish/billfish.h>

#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace billfish::checkpoint {

// A tensor for each matrix of each expert: <routed><expert>.<gate>.weight and
// <routed><expert>.<gate><scales>.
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
  std::string_view scales = ".scale";  // stands in place of ".weight" in the name of a weight's scales
  SeparateExperts separate;
  StackedProjection gate_up;  // row 2i is gate i, and row 2i + 1 is up i
  StackedProjection down;

  [[nodiscard]] bool stacked() const { return !gate_up.values.empty(); }
  [[nodiscard]] std::string moe_prefix(int layer) const {
    return std::string(layers).append(std::to_string(layer)).append(moe);
  }
};

// A setting's spellings in config.json; the first one present counts.
using ConfigKeys = std::array<std::string_view, 2>;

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
  // What holds where the config is silent. The optional ones are empty if only the config can tell.
  billfish_score score;
  int shared_experts;
  std::optional<float> limit;
  std::optional<float> routed_scale;
  std::string_view expert_format;
  std::span<const Layout> layouts;
};

inline constexpr std::array kDeepSeekV4Layouts{Layout{
    .name = "deepseek",
    .layers = "layers.",
    .moe = ".ffn.",
    .router_weight = "gate.weight",
    .selection_bias = "gate.bias",
    .hash_table = "gate.tid2eid",
    .separate = {.routed = "experts.", .shared = "shared_experts.", .gate = "w1", .up = "w3", .down = "w2"},
}};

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

inline constexpr std::array kFamilies{
    Family{
        .model_type = "deepseek_v4",
        .architecture = "DeepseekV4ForCausalLM",
        .experts = {"n_routed_experts"},
        .top_k = {"num_experts_per_tok"},
        .width = {"moe_intermediate_size"},
        .fixed = {{{"hidden_act", "silu"}, {"topk_method", "noaux_tc"}}},
        .gating = BILLFISH_SWIGLU,
        .score = BILLFISH_SQRT_SOFTPLUS,
        .shared_experts = 1,
        .expert_format = "fp8_block",  // the MXFP4 models say so, with expert_dtype
        .layouts = kDeepSeekV4Layouts,
    },
    Family{
        .model_type = "gpt_oss",
        .architecture = "GptOssForCausalLM",
        .signature = {"experts_per_token", "num_experts"},
        .experts = {"num_local_experts", "num_experts"},
        .top_k = {"num_experts_per_tok", "experts_per_token"},
        .width = {"intermediate_size"},
        .gating = BILLFISH_SWIGLU_GPT_OSS,
        .score = BILLFISH_SOFTMAX,
        .shared_experts = 0,
        .limit = 7.0F,
        .routed_scale = 1.0F,
        .expert_format = "mxfp4",
        .layouts = kGptOssLayouts,
    },
};

}  // namespace billfish::checkpoint
