// Whether a model's weights fit some GPUs.
#pragma once

#include "inventory.hpp"

namespace billfish::cli {

// The rest is for the CUDA context, activations and a small cache.
inline constexpr double kMostForWeights = 0.9;

struct Card {
  std::string name;
  int64_t bytes;
};

// By a common name, however it is spaced or capitalised, or by a size such as "48GiB". The error for an
// unknown name lists the known ones.
Card find_card(std::string_view name);

struct Fit {
  int64_t bytes_per_rank;  // without draft layers, which engines load only on request
  bool estimated;          // from the config, since not every header is here
  bool fits;
  int64_t least_ranks;
};

Fit fit_of(const checkpoint::ModelConfig& config, const Inventory& inventory, const Card& card, int ranks);

}  // namespace billfish::cli
