// What a checkpoint's headers show.
#pragma once

#include <map>

#include "checkpoint/checkpoint.hpp"

namespace billfish::cli {

struct GroupSize {
  int64_t tensors = 0;
  int64_t bytes = 0;
};

struct Inventory {
  // By role, then by format. Scales count with their weights.
  std::map<std::pair<std::string, std::string>, GroupSize> groups;
  int64_t bytes = 0;
  int64_t draft_bytes = 0;
  int64_t files_read = 0;
  std::vector<std::string> missing_files;
  std::vector<int> complete_layers;   // all their MoE tensors are here, and agree with the config
  std::string first_incomplete;       // what the first other layer lacks
  std::vector<std::string> problems;  // damage, as opposed to absence
  bool is_whole = false;              // every file and layer is here, and sound
  billfish_format expert_format{};    // of most routed experts' tensors; if there are none, from the config
  int64_t routed_bytes = 0;           // of the whole model, whether or not its files are here
};

Inventory take_inventory(const checkpoint::Checkpoint& files);

}  // namespace billfish::cli
