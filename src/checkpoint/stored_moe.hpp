// A MoE layer as it lies in a checkpoint: found from headers, cut to one rank's part, and only then read.
#pragma once

#include "checkpoint/config.hpp"
#include "checkpoint/layers.hpp"
#include "checkpoint/stored_matrix.hpp"

namespace billfish::checkpoint {

struct StoredExpert {
  std::optional<StoredMatrix> gate;
  StoredMatrix up;
  StoredMatrix down;
};

// Each is null if the layer has none.
struct StoredRouter {
  const Tensor* weight = nullptr;
  const Tensor* logit_bias = nullptr;
  const Tensor* selection_bias = nullptr;
  const Tensor* hash_table = nullptr;
};

struct StoredMoe {
  ExpertsShape shape{};
  int first_expert = 0;
  StoredRouter router;
  std::vector<StoredExpert> experts;
  std::optional<StoredExpert> shared;
  std::optional<StoredMatrix> shared_gate;
  std::optional<StoredExpert> latent;  // `up` goes to the latent width, and `down` comes back

  // Gives `shape` the encodings of the matrices.
  void describe_encodings();
};

// Checks names, dtypes and shapes, from headers alone.
StoredMoe find_moe(const TensorStore& tensors, const ModelConfig& config, int index);

// One rank's part, under tensor and expert parallelism. The ranks' outputs add up to the layer's. `share` has
// been checked.
StoredMoe part_for(StoredMoe layer, const billfish_share& share);

// Refuses what MatrixReader does, routers that are not finite, and table entries that are no expert.
MoeLayer read_moe(const std::shared_ptr<const TensorStore>& tensors, const ModelConfig& config,
                  const StoredMoe& stored);

// Refuses what reading would refuse in the first rows of one matrix of each kind.
void sample_moe(const std::shared_ptr<const TensorStore>& tensors, const StoredMoe& stored);

}  // namespace billfish::checkpoint
