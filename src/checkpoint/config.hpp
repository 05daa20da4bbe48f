// What a model's configs say about its MoE layers.
#pragma once

#include <optional>
#include <vector>

#include "checkpoint/family.hpp"
#include "checkpoint/model_files.hpp"
#include "formats/shape.hpp"

namespace billfish::checkpoint {

inline constexpr int kMaxLayers = 4096;
inline constexpr std::string_view kRandomWeightsKey = "billfish_random_weights";

struct ModelConfig {
  std::string file;
  std::string quant_file;  // empty without one
  const Family* family = nullptr;
  Layout layout;             // which a Checkpoint fills in from the tensors
  std::string model_type;    // what the config calls the model
  bool by_likeness = false;  // the family is not the model's own, but one that the user named
  int layers = 0;
  std::vector<int> moe_layers;                  // in order; the others are dense
  int dense_by_default = 0;                     // of the first layers, those without a router are dense too
  std::optional<std::vector<int>> hash_layers;  // if the config is silent, those that have a table
  int64_t hidden = 0;
  int64_t width = 0;
  int experts = 0;
  int top_k = 0;
  int shared_experts = 0;
  int64_t shared_width = 0;  // of them all
  int64_t latent = 0;
  std::optional<int64_t> vocabulary;
  billfish_score score = BILLFISH_SOFTMAX;
  bool selection_bias = false;
  int groups = 1;
  int groups_kept = 1;
  bool normalize = true;
  std::optional<float> routed_scale;
  billfish_gating gating = BILLFISH_SWIGLU;
  std::optional<float> limit;  // 0 for none
  float up_limit = 0;
  float slope = 1;
  std::vector<float> layer_limits;  // these two replace `limit`, unless they are empty
  std::vector<float> shared_layer_limits;
  std::vector<int> int4_groups;      // that INT4 weights may have
  int gptq_zero = kInt4Zero - 1;     // how a GPTQ file stores the zero point of symmetric weights
  std::vector<Encoding> fp8_blocks;  // that FP8 weights may have, the likeliest first
  billfish_format expert_format = BILLFISH_PLAIN_BF16;  // only a claim, which the tensors overrule
  bool random_weights = false;

  // Why the config, though it gives the model's shape, is not enough to run a MoE layer.
  [[nodiscard]] std::optional<std::string> gap() const;
  // Without the encodings, which only the tensors can tell. The limit is 0 if the config has none.
  [[nodiscard]] ExpertsShape shape_of(int layer) const;
  // Fails if every layer is dense.
  [[nodiscard]] int last_moe_layer() const;
};

// The family with this model_type. Null for an empty name; any other is an invalid argument.
const Family* family_called(std::string_view name);
// `named` is the family that the user named, if any.
ModelConfig read_config(const ModelFiles& files, const Family* named = nullptr);
// Only what linear layers need, which any model has.
ModelConfig read_linear_config(const ModelFiles& files, const Family* named);

std::string_view score_name(billfish_score score);

// ---- dense_layers.cpp ----

// Fills in the count of layers, and which have experts.
void read_layers(const Settings& settings, ModelConfig& config);
// Whether read_layers takes account of this key.
bool is_about_layers(std::string_view key);

// ---- quantization.cpp ----

// Fills in the formats. Refuses, by name, experts in a format that Billfish lacks, and unknown methods.
void read_quantization(const ModelFiles& files, ModelConfig& config);

}  // namespace billfish::checkpoint
