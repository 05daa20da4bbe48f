// The MoE layers of published models, with random weights.
#pragma once

#include <optional>
#include <string_view>

#include "checkpoint/checkpoint.hpp"

namespace billfish::cli {

struct RouterGroups {
  int count = 1;
  int kept = 1;
};

struct Model {
  std::string_view name;
  ExpertsShape shape;
  billfish_score score;
  DType fp8_scales = BILLFISH_E8M0;  // F32 where the published ones are not powers of two
  RouterGroups groups;
  std::string_view stand_in;  // where the layer that is timed differs from the published one
};

// The error for an unknown name lists the known ones.
const Model& find_model(std::string_view name);

// With the routed experts in the format of this name, or as they are published if it is empty.
ExpertsShape shape_in(const Model& model, std::string_view format);

// The share of the first of `ranks` tensor-parallel ranks, with `experts` experts if that is given.
ExpertsShape share_of(ExpertsShape shape, std::optional<int> experts, int ranks);
checkpoint::MoeLayer share_of(const checkpoint::Checkpoint& files, int index, std::optional<int> experts,
                              int ranks);

// The layer owns its weights. Its experts repeat, to save host memory; preparing gives each its own bytes.
checkpoint::MoeLayer random_layer(const ExpertsShape& shape, billfish_score score,
                                  DType fp8_scales = BILLFISH_E8M0, RouterGroups groups = {});

}  // namespace billfish::cli
