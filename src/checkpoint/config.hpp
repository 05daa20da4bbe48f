// What config.json says about a model's MoE layers.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "checkpoint/family.hpp"

namespace billfish::checkpoint {

inline constexpr int kMaxLayers = 4096;
inline constexpr size_t kMaxConfigBytes = size_t{16} << 20;
inline constexpr std::string_view kRandomWeightsKey = "billfish_random_weights";

struct ModelConfig {
  std::string file;
  const Family* family = nullptr;
  int layers = 0;
  std::optional<int> hash_layers;  // if empty, a layer is hashed when it has a table
  int64_t hidden = 0;
  int64_t width = 0;
  int experts = 0;
  int top_k = 0;
  int shared_experts = 0;
  std::optional<int64_t> vocabulary;
  billfish_score score = BILLFISH_SOFTMAX;
  bool normalize = true;
  std::optional<float> limit;
  std::optional<float> routed_scale;
  billfish_encoding fp8{};    // of whichever weights are block FP8
  std::string expert_format;  // "mxfp4", "fp8_block" or "nvfp4"; only a claim, which the tensors overrule
  bool random_weights = false;

  // Why the config, though it gives the model's shape, is not enough to run a MoE layer.
  [[nodiscard]] std::optional<std::string> gap() const;
};

ModelConfig read_config(const std::filesystem::path& path);

std::string_view score_name(billfish_score score);

}  // namespace billfish::checkpoint
