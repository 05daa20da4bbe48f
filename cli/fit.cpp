#include "fit.hpp"

#include <charconv>
#include <cmath>

namespace billfish::cli {
namespace {

constexpr int64_t kGiB = int64_t{1} << 30;

// In whole GiB that a program can have, which with ECC is less than the name says. Where a name has several
// sizes, the bare name is the commonest.
constexpr auto kCards = std::to_array<std::pair<std::string_view, int>>(
    {{"A10", 22},          {"A10G", 22},       {"A30", 23},         {"A40", 44},       {"A100", 79},
     {"A100 80GB", 79},    {"A100 40GB", 39},  {"A800", 79},        {"A800 80GB", 79}, {"A800 40GB", 39},
     {"L4", 22},           {"L20", 44},        {"L40", 44},         {"L40S", 44},      {"H20", 95},
     {"H100", 79},         {"H100 80GB", 79},  {"H100 NVL", 93},    {"H800", 79},      {"H200", 139},
     {"H200 NVL", 139},    {"GH200", 94},      {"GH200 480GB", 94}, {"B200", 178},     {"GB200", 184},
     {"B300", 267},        {"GB300", 276},     {"RTX 3060", 11},    {"RTX 3090", 23},  {"RTX 4080", 15},
     {"RTX 4090", 23},     {"RTX 5080", 15},   {"RTX 5090", 31},    {"RTX A6000", 47}, {"RTX 6000 Ada", 47},
     {"RTX PRO 6000", 94}, {"DGX Spark", 119}, {"GB10", 119}});

// "NVIDIA GeForce RTX 4090" and "4090" give the same, and so do "A100-SXM4-80GB" and "a100 80gb".
std::string bare_name(std::string_view name) {
  std::string bare = checkpoint::lower_case(std::string(name));
  std::erase_if(bare, [](char letter) { return letter == ' ' || letter == '-' || letter == '_'; });
  for (const std::string_view word : {"nvidia", "geforce", "rtx", "sxm4", "sxm5", "sxm", "pcie", "hbm3",
                                      "generation", "blackwell", "server", "workstation", "edition"}) {
    if (const size_t at = bare.find(word); at != std::string::npos) bare.erase(at, word.size());
  }
  return bare;
}

// The weights of one attention block, from the sizes that most configs have. Linear attention and Mamba are
// about as large as this makes them.
double attention_weights(const checkpoint::Settings& settings, double hidden) {
  const auto size = [&](std::string_view key, double fallback) {
    const checkpoint::JsonValue* value = settings.find(key);
    return value != nullptr && value->number > 0 ? value->number : fallback;
  };
  const double heads = size("num_attention_heads", 1);
  const double head = size("head_dim", hidden / heads);
  const auto through = [](double inputs, double rank, double outputs) {
    return rank > 0 ? rank * (inputs + outputs) : inputs * outputs;
  };
  const double query_rank = size("q_lora_rank", 0);
  if (const double rank = size("o_lora_rank", 0); rank > 0) {  // DeepSeek-V4
    return through(hidden, query_rank, heads * head) + hidden * head +
           rank * (heads * head + size("o_groups", 1) * hidden);
  }
  if (const double rank = size("kv_lora_rank", 0); rank > 0) {  // MLA
    const double key = size("qk_nope_head_dim", head);
    const double value = size("v_head_dim", head);
    return through(hidden, query_rank, heads * (key + size("qk_rope_head_dim", 0))) +
           through(hidden, rank, heads * (key + value)) + heads * value * hidden;
  }
  return 2 * hidden * head * (heads + size("num_key_value_heads", heads));
}

// Everything but the routed experts, of the language model alone.
double estimate_other_bytes(const checkpoint::ModelConfig& config) {
  const checkpoint::Settings settings(config.file);
  const auto hidden = static_cast<double>(config.hidden);
  const auto moe_layers = static_cast<double>(config.moe_layers.size());
  const double other_layers = config.layers - moe_layers;
  double dense_width = 0;
  for (const char* key : {"intermediate_size", "intermediate_size_mlp", "dense_intermediate_size"}) {
    if (const checkpoint::JsonValue* value = settings.find(key)) dense_width = std::max(value->number, 0.0);
  }
  const double matrices = has_gate(config.gating) ? 3 : 2;
  const bool one_mixer = config.family->one_mixer;
  const double linear =
      (one_mixer ? other_layers : config.layers) * attention_weights(settings, hidden) +
      (one_mixer ? 0 : other_layers) * matrices * hidden * dense_width +
      moe_layers * hidden *
          (matrices * static_cast<double>(config.shared_width) + 2 * static_cast<double>(config.latent));
  const checkpoint::JsonValue* tied = settings.find("tie_word_embeddings");
  const double tables = tied != nullptr && tied->number != 0 ? 1 : 2;
  const double unquantised =
      hidden * (tables * static_cast<double>(config.vocabulary.value_or(0)) + moe_layers * config.experts);
  // FP8 recipes quantise every linear layer. Most 4-bit ones leave all but the experts in BF16.
  const bool fp8 = format_info(config.expert_format).element.bits == 8 ||
                   settings.outer_text("quantization_config.quant_method") == "fp8";
  return linear * (fp8 ? 1 : 2) + unquantised * 2;
}

}  // namespace

Card find_card(std::string_view name) {
  const std::string bare = bare_name(name);
  std::string known;
  for (const auto& [each, gib] : kCards) {
    if (bare_name(each) == bare) return {std::string(each), gib * kGiB};
    known.append(known.empty() ? "" : ", ").append(each);
  }
  int gib = 0;
  const std::string_view unit = std::from_chars(bare.data(), bare.data() + bare.size(), gib).ptr;
  // A card's "GB" are GiB.
  if (gib > 0 && (unit == "gib" || unit == "gb")) return {fmt::format("{} GiB", gib), gib * kGiB};
  fail(BILLFISH_INVALID_ARGUMENT, "--card is \"{}\", but must be a size, such as 48GiB, or one of {}", name,
       known);
}

Fit fit_of(const checkpoint::ModelConfig& config, const Inventory& inventory, const Card& card, int ranks) {
  const double bytes = inventory.is_whole
                           ? static_cast<double>(inventory.bytes - inventory.draft_bytes)
                           : static_cast<double>(inventory.routed_bytes) + estimate_other_bytes(config);
  if (!(bytes < 0x1p63))
    fail(BILLFISH_BAD_DATA, "{}: the weights would take more than the limit of 8 EiB", config.file);
  const auto least =
      static_cast<int64_t>(std::ceil(bytes / (kMostForWeights * static_cast<double>(card.bytes))));
  return {static_cast<int64_t>(std::ceil(bytes / ranks)), !inventory.is_whole, ranks >= least, least};
}

}  // namespace billfish::cli
