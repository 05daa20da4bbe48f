// What tells one family of models from another. family.cpp has the table.
#pragma once

#include <span>

#include "checkpoint/layout.hpp"
#include "checkpoint/settings.hpp"

namespace billfish::checkpoint {

// `keys` are the spellings that the model's code reads. Without any, its code always has the fallback.
template <typename Value>
struct Setting {
  ConfigKeys keys;
  Value fallback;

  [[nodiscard]] constexpr bool is_read() const { return !keys[0].empty(); }
};

// A family means by each setting what the model's own code does: transformers', and the publisher's.
// The defaults here are Mixtral's arithmetic under Qwen3's names.
struct Family {
  std::string_view model_type;
  std::string_view architecture;
  ConfigKeys other_types;  // of models that are built on this one's classes
  ConfigKeys signature;    // together they identify a config that has none of the above
  Layout layout;

  // ---- Sizes. The first two may also have any other family's spelling ----
  std::string_view experts = "num_experts";
  std::string_view top_k = "num_experts_per_tok";
  std::string_view width = "moe_intermediate_size";
  Setting<int> shared_experts{};
  Setting<int> shared_width{};  // of each. If it is not read, it is the routed experts' width.
  Setting<int> latent{};        // the width that the routed experts read and write, if not the hidden size

  // ---- Which layers have experts, where the config is silent ----
  int dense_layers = 0;     // at the start
  int period = 1;           // in Jamba's way of counting
  bool one_mixer = false;   // a layer is experts or attention, never both, and the config lists which
  std::string_view enable;  // a flag without which no layer has experts

  // ---- The experts ----
  billfish_gating gating = BILLFISH_SWIGLU;
  std::string_view activation = "hidden_act";  // empty if the code does not look
  Setting<float> limit{};
  Setting<float> up_limit{};
  Setting<float> slope{{}, 1};
  bool limits_shared = true;  // whether `limit` holds for the shared expert too
  ConfigKeys layer_limits;    // lists with an entry for each layer
  ConfigKeys shared_layer_limits;
  bool biases = false;       // of the router's logits and of the routed experts
  bool interleaved = false;  // row 2i of a joined matrix is gate i, and row 2i + 1 is up i
  bool shared_gate = false;
  bool weights_on_input = false;

  // ---- The router ----
  Setting<billfish_score> score{{}, BILLFISH_SOFTMAX};
  Setting<bool> selection_bias{};
  Setting<bool> normalize{{}, true};
  Setting<float> routed_scale{{}, 1};
  Setting<int> groups{{}, 1};
  int groups_kept = 1;
  bool groups_by_method = false;  // only if topk_method asks for them
  bool other_groups = false;      // its code ranks groups in a way of its own, so there must be only one
  bool hash_layers = false;
  bool text_only = false;  // so that a router's bias for image tokens has no use

  // Its models differ in `limit` and `routed_scale`, so neither has a default. A limit of 0 is none.
  bool states_constants = false;
  // If not empty, why only the routed experts are a layer that Billfish can run.
  std::string_view routed_only;

  billfish_format expert_format = BILLFISH_PLAIN_BF16;
  int fp8_block = 128;
};

inline constexpr Family kDeepSeekV4{
    .model_type = "deepseek_v4",
    .architecture = "DeepseekV4ForCausalLM",
    .layout = {.layers = "layers.",
               .moe = ".ffn.",
               .selection_bias = "gate.bias",
               .projections = kNumberedProjections,
               .scales = ".scale"},
    .experts = "n_routed_experts",
    .shared_experts = {{"n_shared_experts"}, 1},
    .limit = {{"swiglu_limit"}},
    .score = {{"scoring_func"}, BILLFISH_SQRT_SOFTPLUS},
    .selection_bias = {{}, true},
    .routed_scale = {{"routed_scaling_factor"}},
    .hash_layers = true,
    .states_constants = true,
    .expert_format = BILLFISH_FP8_BLOCK,  // the MXFP4 models say so, with expert_dtype
};

std::span<const Family> families();

}  // namespace billfish::checkpoint
