// The model families that Billfish knows. A family is a row of kFamilies.
#include "checkpoint/family.hpp"

namespace billfish::checkpoint {
namespace {

// Another family's MoE layer, with whatever `change` alters. An architecture is needed only where published
// configs have it under a model_type of their own.
constexpr Family like(
    Family family, std::string_view model_type, void (*change)(Family&) = [](Family&) {}) {
  family.model_type = model_type;
  family.architecture = {};
  family.other_types = {};
  change(family);
  return family;
}

constexpr Family with_architecture(Family family, std::string_view architecture) {
  family.architecture = architecture;
  return family;
}

// ---- A sigmoid with a selection bias ----

constexpr Family kDeepSeekV41 = like(kDeepSeekV4, "deepseek_v41", [](Family& f) { f.fp8_block = 32; });

constexpr Family kDeepSeekV3{
    .model_type = "deepseek_v3",
    .architecture = "DeepseekV3ForCausalLM",
    .other_types = {"kimi_k2", "kimi_k25"},
    .experts = "n_routed_experts",
    .shared_experts = {{"n_shared_experts"}, 1},
    .dense_layers = 3,
    .score = {{}, BILLFISH_SIGMOID},
    .selection_bias = {{}, true},
    .normalize = {{"norm_topk_prob"}, true},
    .routed_scale = {{"routed_scaling_factor"}, 2.5F},
    .groups = {{"n_group"}, 8},
    .groups_kept = 4,
};

// DeepSeek-V3's layer in models whose code has one group by default.
constexpr Family like_v3(
    std::string_view model_type, float routed_scale, int dense_layers,
    void (*change)(Family&) = [](Family&) {}) {
  Family family = kDeepSeekV3;
  family.groups.fallback = family.groups_kept = 1;
  family.routed_scale.fallback = routed_scale;
  family.dense_layers = dense_layers;
  return like(family, model_type, change);
}

// The same router with nothing to set: no groups, no scale, and always normalised.
constexpr Family kPlainSigmoid{.score = {{}, BILLFISH_SIGMOID}, .selection_bias = {{}, true}};

constexpr Layout kMixtralLayout{.moe = ".block_sparse_moe.",
                                .selection_bias = "e_score_correction_bias",
                                .projections = kNumberedProjections};

constexpr Family kMiniMaxM2 = like(kPlainSigmoid, "minimax_m2", [](Family& f) {
  f.layout = kMixtralLayout;
  f.experts = "num_local_experts";
  f.width = "intermediate_size";
});

constexpr Family kMiniMaxM3 = like(kMiniMaxM2, "minimax_m3_vl", [](Family& f) {
  f.shared_experts.fallback = 1;
  f.shared_width = {{"shared_intermediate_size"}, 3072};
  f.gating = BILLFISH_SWIGLU_GPT_OSS;
  f.activation = {};
  f.limit = {{"swiglu_limit"}, 7};
  f.slope = {{"swiglu_alpha"}, 1.702F};
  f.routed_scale = {{"routed_scaling_factor"}, 2};
});

constexpr Family kKimiLinear = like_v3("kimi_linear", 2.446F, 1, [](Family& f) {
  f.layout = kMixtralLayout;
  f.layout.selection_bias = Layout{}.selection_bias;
  f.experts = "num_experts";
  f.top_k = "num_experts_per_token";
  f.shared_experts.keys[1] = "num_shared_experts";
  f.normalize.keys[1] = "moe_renormalize";
  f.groups.keys[1] = "num_expert_group";
});

constexpr Family kStep = like(kPlainSigmoid, "step3p5", [](Family& f) {
  f.layout = {.moe = ".moe.", .selection_bias = "router_bias"};
  f.experts = "moe_num_experts";
  f.top_k = "moe_top_k";
  f.shared_experts.fallback = 1;
  f.shared_width = {{"share_expert_dim", "share_expert_dims"}, 1280};
  f.dense_layers = 3;
  f.gating = BILLFISH_SWIGLU_STEP;
  f.activation = {};
  f.layer_limits = {"swiglu_limits"};
  f.shared_layer_limits = {"swiglu_limits_shared"};
  f.routed_scale.keys = {"moe_router_scaling_factor"};
});

// ---- A softmax ----

constexpr Family kDeepSeekV2 = like_v3("deepseek_v2", 1, 0, [](Family& f) {
  f.architecture = "DeepseekV2ForCausalLM";
  f.shared_experts.fallback = 2;
  f.score.fallback = BILLFISH_SOFTMAX;
  f.selection_bias.fallback = false;
  f.normalize = {{}, false};
  f.groups_by_method = true;
});

constexpr Family kMistral4 = like_v3("mistral4", 1, 0, [](Family& f) {
  f.score.fallback = BILLFISH_SOFTMAX;
  f.selection_bias.fallback = false;
  f.other_groups = true;
});

constexpr Family kQwen3{.model_type = "qwen3_moe",
                        .architecture = "Qwen3MoeForCausalLM",
                        .normalize = {{"norm_topk_prob"}, false}};

constexpr Family kQwen3Next = like(kQwen3, "qwen3_next", [](Family& f) {
  f.layout.shared = "shared_expert.";
  f.shared_experts.fallback = 1;
  f.shared_width = {{"shared_expert_intermediate_size"}, 512};
  f.shared_gate = true;
  f.normalize.fallback = true;
});

constexpr Family kOlmoe = like(kQwen3, "olmoe", [](Family& f) { f.width = "intermediate_size"; });

constexpr Family kMixtral{.model_type = "mixtral",
                          .layout = kMixtralLayout,
                          .experts = "num_local_experts",
                          .width = "intermediate_size"};

constexpr Family kGranite = like(kMixtral, "granitemoe", [](Family& f) {
  f.layout = {.moe = ".block_sparse_moe.", .router_weight = "router.layer.weight"};
});

constexpr Family kGraniteShared = like(kGranite, "granitemoeshared", [](Family& f) {
  f.shared_experts.fallback = 1;
  f.shared_width.keys = {"shared_intermediate_size"};
});

constexpr Family kGptOss{
    .model_type = "gpt_oss",
    .architecture = "GptOssForCausalLM",
    .layout = {.router_weight = "router.weight"},
    .experts = "num_local_experts",
    .width = "intermediate_size",
    .gating = BILLFISH_SWIGLU_GPT_OSS,
    .activation = {},
    .limit = {{"swiglu_limit"}, 7},
    .slope = {{"swiglu_alpha"}, 1.702F},
    .biases = true,
    .interleaved = true,
    .expert_format = BILLFISH_MXFP4,
};

constexpr std::array kFamilies{
    like(kPlainSigmoid, "afmoe",
         [](Family& f) {
           f.layout = {.router_weight = "router.gate.weight", .selection_bias = "expert_bias"};
           f.shared_experts = {{"num_shared_experts"}, 2};
           f.dense_layers = 1;
           f.routed_scale.keys = {"route_scale"};
         }),
    like_v3("axk2", 2.5F, 1, [](Family& f) { f.other_groups = true; }),
    like(kDeepSeekV3, "bailing_hybrid",
         [](Family& f) {
           f.experts = "num_experts";
           f.shared_experts.keys[1] = "num_shared_experts";
           f.dense_layers = 2;
           f.gating = BILLFISH_SWIGLU_STEP;
           f.layer_limits = {"expert_swiglu_limit_list", "swiglu_limits"};
           f.shared_layer_limits = {"share_expert_swiglu_limit_list", "swiglu_limits_shared"};
           f.normalize.keys[1] = "moe_renormalize";
           f.groups.keys[1] = "num_expert_group";
         }),
    like(kDeepSeekV3, "beam", [](Family& f) { f.shared_experts = {}; }),
    kDeepSeekV2,
    kDeepSeekV3,
    with_architecture(like(kDeepSeekV3, "deepseek_v32"), "DeepseekV32ForCausalLM"),
    kDeepSeekV4,
    with_architecture(kDeepSeekV41, "DeepseekV41ForCausalLM"),
    like(kDeepSeekV41, "deepseek_v41_text", [](Family& f) { f.text_only = true; }),
    like_v3("dots1", 1, 0, [](Family& f) { f.normalize.fallback = false; }),
    like_v3("dots3_note", 1, 1,
            [](Family& f) {
              f.shared_width = {{"shared_experts_intermediate_size", "moe_shared_expert_intermediate_size"},
                                1536};
            }),
    Family{.model_type = "ernie4_5_moe",
           .layout = {.selection_bias = "moe_statics.e_score_correction_bias"},
           .experts = "moe_num_experts",
           .top_k = "moe_k",
           .shared_experts = {{"moe_num_shared_experts"}, 2},
           .dense_layers = 1,
           .selection_bias = {{}, true}},
    like_v3("exaone_moe", 2.5F, 1, [](Family& f) { f.shared_experts.keys = {"num_shared_experts"}; }),
    like(kOlmoe, "flex_olmo"),
    like(kQwen3Next, "flint",
         [](Family& f) {
           f.shared_width.fallback = 1024;
           f.dense_layers = 2;
           f.shared_gate = false;
           f.score.fallback = BILLFISH_SIGMOID;
         }),
    Family{.model_type = "gemma4",
           .layout = {.moe = "."},
           .top_k = "top_k_experts",
           .enable = "enable_moe_block",
           .gating = BILLFISH_GEGLU_TANH,
           .activation = "hidden_activation",
           .routed_only = "its router and its experts read different inputs"},
    with_architecture(like_v3("glm4_moe", 1, 1), "Glm4MoeForCausalLM"),
    with_architecture(like_v3("glm4_moe_lite", 1.8F, 1), "Glm4MoeLiteForCausalLM"),
    with_architecture(like_v3("glm4v_moe", 1, 1), "Glm4vMoeForConditionalGeneration"),
    like_v3("glm5_next", 2.5F, 3,
            [](Family& f) {
              f.limit = {{"swiglu_limit"}, 10};
            }),
    with_architecture(like_v3("glm_moe_dsa", 2.5F, 3), "GlmMoeDsaForCausalLM"),
    kGptOss,
    // The config in gpt-oss's original/ folder is for OpenAI's own code, and has no name.
    like(kGptOss, "gpt_oss",
         [](Family& f) {
           f.signature = {"experts_per_token", "num_experts"};
           f.top_k = "experts_per_token";
         }),
    kGranite,
    like(kGraniteShared, "granitemoe_swa"),
    like(kGraniteShared, "granitemoehybrid", [](Family& f) { f.shared_width.fallback = 1024; }),
    kGraniteShared,
    Family{.model_type = "hunyuan_v1_moe",
           .layout = {.router_weight = "gate.wg.weight", .shared = "shared_mlp."},
           .top_k = "moe_topk",
           .width = "intermediate_size",
           .shared_experts = {{}, 1}},
    like(kPlainSigmoid, "hy_v3",
         [](Family& f) {
           f.layout = {.router_weight = "router.gate.weight",
                       .selection_bias = "expert_bias",
                       .shared = "shared_mlp."};
           f.shared_experts = {{"num_shared_experts"}, 1};
           f.dense_layers = 1;
           f.routed_scale = {{"router_scaling_factor"}, 2.826F};
         }),
    like_v3("hy_v4_vl", 2.827F, 1,
            [](Family& f) {
              f.limit = {{"swiglu_limit"}, 10};
              f.limits_shared = false;
            }),
    Family{.model_type = "jamba",
           .layout = {.moe = ".feed_forward.", .router_weight = "router.weight"},
           .width = "intermediate_size",
           .period = 2,
           .normalize = {{}, false}},
    like(kKimiLinear, "kimi_k3",
         [](Family& f) {
           f.latent.keys = {"routed_expert_hidden_size"};
           f.gating = BILLFISH_SITU;
           f.limit.keys = {"activation_situ_beta"};
           f.up_limit.keys = {"activation_situ_linear_beta"};
           f.routed_only = "a norm comes between its experts' sum and the rest of the layer";
         }),
    kKimiLinear,
    like(kPlainSigmoid, "laguna",
         [](Family& f) {
           f.layout = {.selection_bias = "experts.e_score_correction_bias", .shared = "shared_expert."};
           f.shared_experts.fallback = 1;
           f.shared_width = {{"shared_expert_intermediate_size"}, 512};
           f.dense_layers = 1;
           f.routed_scale.keys = {"moe_routed_scaling_factor"};
         }),
    like(kPlainSigmoid, "lfm2_moe",
         [](Family& f) {
           f.layout = {
               .moe = ".feed_forward.", .selection_bias = "expert_bias", .projections = kNumberedProjections};
           f.dense_layers = 2;
           f.activation = {};
           f.selection_bias.keys = {"use_expert_bias"};
           f.normalize.keys = {"norm_topk_prob"};
           f.routed_scale.keys = {"routed_scaling_factor"};
         }),
    Family{.model_type = "llama4",
           .layout = {.moe = ".feed_forward.", .router_weight = "router.weight", .shared = "shared_expert."},
           .experts = "num_local_experts",
           .width = "intermediate_size",
           .shared_experts = {{}, 1},
           .weights_on_input = true,
           .score = {{}, BILLFISH_SIGMOID},
           .normalize = {{}, false}},
    like(kQwen3, "mellum", [](Family& f) { f.normalize.fallback = true; }),
    like_v3("mimo_v2_flash", 1, 1,
            [](Family& f) {
              f.architecture = "MiMoV2FlashForCausalLM";
              f.shared_experts = {};
            }),
    like_v3("minicpm5_moe", 3.66F, 1),
    like(kMixtral, "minimax"),
    with_architecture(kMiniMaxM2, "MiniMaxM2ForCausalLM"),
    with_architecture(like(kMiniMaxM3, "minimax_m3"), "MiniMaxM3SparseForCausalLM"),
    kMiniMaxM3,
    kMistral4,
    like(kMistral4, "mistral_large4",
         [](Family& f) {
           f.dense_layers = 1;
           f.normalize.keys = {};
         }),
    kMixtral,
    like_v3("nemotron_h", 1, 0,
            [](Family& f) {
              f.architecture = "NemotronHForCausalLM";
              f.layout = {.layers = "backbone.layers.", .moe = ".mixer."};
              f.shared_experts.keys = {};
              f.shared_width = {{"moe_shared_expert_intermediate_size"}, 7688};
              f.latent.keys = {"moe_latent_size"};
              f.one_mixer = true;
              f.gating = BILLFISH_RELU2;
              f.activation = "mlp_hidden_act";
            }),
    kOlmoe,
    like(kQwen3Next, "qwen2_moe",
         [](Family& f) {
           f.shared_width.fallback = 5632;
           f.normalize.fallback = false;
         }),
    like(kQwen3Next, "qwen3_5_moe", [](Family& f) { f.normalize.keys = {}; }),
    kQwen3,
    kQwen3Next,
    like(kQwen3, "qwen3_omni_moe", [](Family& f) { f.normalize.fallback = true; }),
    Family{.model_type = "qwen3_vl_moe", .architecture = "Qwen3VLMoeForConditionalGeneration"},
    like(kQwen3Next, "qwen4_exp"),
    like(kQwen3Next, "qwen4_moe"),
    like_v3("solar_open", 1, 0),
    kStep,
    like(kStep, "step3p7"),
};

}  // namespace

std::span<const Family> families() { return kFamilies; }

}  // namespace billfish::checkpoint
