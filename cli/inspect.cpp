// `billfish inspect`
#include <algorithm>

#include "common.hpp"
#include "core/tensor_binding.hpp"
#include "fit.hpp"
#include "json.hpp"

namespace billfish::cli {
namespace {

using checkpoint::ModelConfig;

constexpr size_t kMaxMessagesOfAKind = 5;

struct Findings {
  Inventory inventory;
  std::vector<int> rank_counts{1, 2, 4, 8};
  int ranks = 1;
  std::optional<Card> card;
};

// Only known when the whole model is here.
std::optional<int64_t> total_per_rank(const Inventory& inventory, int ranks) {
  return inventory.is_whole ? std::optional(ceil_div(inventory.bytes, ranks)) : std::nullopt;
}

// "0-2, 5"
std::string ranges_of(const std::vector<int>& numbers) {
  std::string text;
  for (size_t first = 0, last = 0; first < numbers.size(); first = ++last) {
    while (last + 1 < numbers.size() && numbers[last + 1] == numbers[last] + 1) ++last;
    text.append(text.empty() ? "" : ", ").append(std::to_string(numbers[first]));
    if (last > first) text.append("-").append(std::to_string(numbers[last]));
  }
  return text.empty() ? "none" : text;
}

template <typename... Args>
void print_field(std::string_view name, fmt::format_string<Args...> value, Args&&... args) {
  print_line("{:<17}{}", name, fmt::format(value, std::forward<Args>(args)...));
}

std::string number_or_unknown(const std::optional<float>& number) {
  return number ? fmt::format("{}", *number) : "unknown";
}

void print_experts(const ModelConfig& config, billfish_format format) {
  const checkpoint::Family& family = *config.family;
  std::string more = config.latent > 0 ? fmt::format(", latent width {}", config.latent) : "";
  if (config.shared_width != config.shared_experts * config.width)
    more += fmt::format(", shared width {}", config.shared_width);
  if (family.shared_gate) more += ", with a gate on the shared one";
  print_field("Experts", "{} routed ({}) and {} shared, hidden size {}, width {}{}", config.experts,
              format_info(format).name, config.shared_experts, config.hidden, config.width, more);
  std::string limit = config.limit == 0.0F ? "none" : number_or_unknown(config.limit);
  if (!config.layer_limits.empty()) limit = "by layer";
  print_field("Activation", "{}, limit {}", binding::kGatings.at(config.gating), limit);
  if (!family.routed_only.empty()) {
    print_field("Router", "top-{}. Only the routed experts run, since {}", config.top_k, family.routed_only);
    return;
  }
  const std::string groups =
      config.groups > 1 ? fmt::format(" in the best {} of {} groups", config.groups_kept, config.groups) : "";
  print_field("Router", "top-{} by {}{}, scaled by {}{}", config.top_k, checkpoint::score_name(config.score),
              groups, number_or_unknown(config.routed_scale),
              family.weights_on_input ? ", applied to the input" : "");
}

void print_fit(const Fit& fit, const Card& card, int ranks) {
  print_line("");
  print_line("{} x {}: {}. The weights take {}{} of each card's {}.", ranks, card.name,
             fit.fits ? "it fits" : "it does not fit", fit.estimated ? "about " : "",
             readable_bytes(fit.bytes_per_rank), readable_bytes(card.bytes));
  if (fit.fits) {
    print_line("That leaves {} on each for caches and activations.",
               readable_bytes(card.bytes - fit.bytes_per_rank));
  } else {
    print_line("It needs at least {} of them, to leave {:.0f}% of each for caches and activations.",
               fit.least_ranks, 100 * (1 - kMostForWeights));
  }
}

Json json_of_fit(const ModelConfig& config, const Findings& findings) {
  if (!findings.card) return nullptr;
  const Fit fit = fit_of(config, findings.inventory, *findings.card, findings.ranks);
  return {{"card", findings.card->name},   {"card_bytes", findings.card->bytes},
          {"ranks", findings.ranks},       {"bytes_per_rank", fit.bytes_per_rank},
          {"estimated", fit.estimated},    {"fits", fit.fits},
          {"least_ranks", fit.least_ranks}};
}

void print_text(const checkpoint::Checkpoint& files, const Findings& findings) {
  const Inventory& inventory = findings.inventory;
  const ModelConfig& config = files.config();
  const std::vector<int> hashed = config.hash_layers.value_or(std::vector<int>());
  const std::string likeness =
      ", as --family says; the model_type is " + checkpoint::json_string(config.model_type);
  print_field("Family", "{}{}", config.family->model_type, config.by_likeness ? likeness : "");
  if (config.random_weights) print_field("Weights", "random, not a trained model's");
  print_field("Layers", "{}{}", config.layers,
              hashed.empty() ? "" : fmt::format(", with {} routed by token id", ranges_of(hashed)));
  if (std::ssize(config.moe_layers) < config.layers)
    print_field("MoE layers", "{}", ranges_of(config.moe_layers));
  print_experts(config, inventory.expert_format);
  print_field("Files", "{} read, {} missing, {}", inventory.files_read, inventory.missing_files.size(),
              readable_bytes(inventory.bytes));
  print_field("Complete layers", "{}", ranges_of(inventory.complete_layers));

  if (!inventory.groups.empty()) {
    print_line("");
    print_line("{:<20}{:<11}{:>8}{:>12}", "Group", "Format", "Tensors", "Size");
  }
  for (const auto& [key, size] : inventory.groups) {
    print_line("{:<20}{:<11}{:>8}{:>12}", key.first, key.second, size.tensors, readable_bytes(size.bytes));
  }
  print_line("");
  print_line("Weights per rank, split evenly:");
  print_line("{:>5}{:>17}{:>14}", "Ranks", "Routed experts", "All tensors");
  for (const int ranks : findings.rank_counts) {
    const auto total = total_per_rank(inventory, ranks);
    print_line("{:>5}{:>17}{:>14}", ranks, readable_bytes(ceil_div(inventory.routed_bytes, ranks)),
               total ? readable_bytes(*total) : "unknown");
  }
  if (const auto& card = findings.card)
    print_fit(fit_of(config, inventory, *card, findings.ranks), *card, findings.ranks);
}

void print_json(const checkpoint::Checkpoint& files, const Findings& findings) {
  const Inventory& inventory = findings.inventory;
  const ModelConfig& config = files.config();
  Json groups = Json::array();
  for (const auto& [key, size] : inventory.groups) {
    groups.push_back(
        {{"group", key.first}, {"format", key.second}, {"tensors", size.tensors}, {"bytes", size.bytes}});
  }
  Json per_rank = Json::array();
  for (const int ranks : findings.rank_counts) {
    per_rank.push_back({{"ranks", ranks},
                        {"routed_expert_bytes", ceil_div(inventory.routed_bytes, ranks)},
                        {"total_bytes", total_per_rank(inventory, ranks)}});
  }
  print_to(stdout,
           json_text({{"family", config.family->model_type},
                      {"model_type", config.model_type},
                      {"by_likeness", config.by_likeness},
                      {"random_weights", config.random_weights},
                      {"layers", config.layers},
                      {"moe_layers", config.moe_layers},
                      {"hash_layers",
                       config.hash_layers ? std::optional(std::ssize(*config.hash_layers)) : std::nullopt},
                      {"hidden", config.hidden},
                      {"width", config.width},
                      {"experts", config.experts},
                      {"shared_experts", config.shared_experts},
                      {"shared_width", config.shared_width},
                      {"latent", config.latent},
                      {"gating", binding::kGatings.at(config.gating)},
                      {"routed_only", !config.family->routed_only.empty()},
                      {"top_k", config.top_k},
                      {"score", checkpoint::score_name(config.score)},
                      {"router_groups", config.groups},
                      {"router_groups_kept", config.groups_kept},
                      {"normalize", config.normalize},
                      {"routed_scale", config.routed_scale},
                      {"swiglu_limit", config.limit},
                      {"expert_format", format_info(inventory.expert_format).name},
                      {"groups", groups},
                      {"per_rank", per_rank},
                      {"fit", json_of_fit(config, findings)},
                      {"complete_layers", inventory.complete_layers},
                      {"missing_files", inventory.missing_files},
                      {"problems", inventory.problems}}));
}

void print_some(std::string_view prefix, const std::vector<std::string>& messages) {
  for (size_t index = 0; index < std::min(messages.size(), kMaxMessagesOfAKind); ++index) {
    print_message("{}{}", prefix, messages[index]);
  }
  if (messages.size() > kMaxMessagesOfAKind) {
    print_message("{}and {} more, which --json lists", prefix, messages.size() - kMaxMessagesOfAKind);
  }
}

}  // namespace

int run_inspect(const InspectOptions& options) {
  Findings findings{.ranks = options.ranks.value_or(1)};
  if (!options.card.empty()) findings.card = find_card(options.card);
  std::vector<int>& counts = findings.rank_counts;
  if (const auto at = std::ranges::lower_bound(counts, findings.ranks);
      at == counts.end() || *at != findings.ranks)
    counts.insert(at, findings.ranks);
  const checkpoint::Checkpoint files(options.checkpoint, options.family);
  const Inventory& inventory = findings.inventory = take_inventory(files);
  (options.json ? print_json : print_text)(files, findings);
  if (const auto gap = files.config().gap(); gap && files.tensors().shards() == 0) print_to(stderr, *gap);
  print_some("Missing: ", inventory.missing_files);
  if (!inventory.first_incomplete.empty()) print_to(stderr, inventory.first_incomplete);
  print_some("billfish: ", inventory.problems);
  return inventory.problems.empty() ? kExitSuccess : kExitFailure;
}

}  // namespace billfish::cli
