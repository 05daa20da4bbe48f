// A model's files, as layer descriptions. Errors are thrown as Failure, and name the file or the tensor.
#pragma once

#include <exception>
#include <filesystem>
#include <memory>

#include "checkpoint/config.hpp"
#include "checkpoint/stored_moe.hpp"
#include "checkpoint/weight.hpp"

namespace billfish::checkpoint {

inline constexpr billfish_share kWholeLayer{sizeof(billfish_share), 0, 1, 0, 1};

// Several threads may use one checkpoint at once.
class Checkpoint {
 public:
  // `path` is a model's folder, or its config, its index or a safetensors file in it.
  // `family` is the model_type to read it as, or empty for its own.
  // With `any_model`, only the quantisation settings must be right. Any other fault of the config waits
  // until a MoE layer is asked for.
  explicit Checkpoint(const std::filesystem::path& path, std::string_view family = {},
                      bool any_model = false);

  // These open only the shards that hold the layer, and read only its router, its biases, a few samples of
  // the rest, and whatever has to be copied. Matrices' scales and values are left for preparation to check.
  // `share` has been checked.
  [[nodiscard]] MoeLayer moe_layer(int index, const billfish_share& share = kWholeLayer) const;
  // `name` is the weight's name without ".weight".
  [[nodiscard]] LinearLayer linear(std::string_view name) const;
  // Where a stack's arrays lie, for a caller that takes views of them. It reads and checks the first matrix.
  [[nodiscard]] StoredMatrix stack(const std::string& name, int experts, const WeightShape& shape,
                                   bool inputs_first) const;

  // Checks a MoE layer's names, dtypes and shapes from headers, and samples what they cannot show.
  [[nodiscard]] StoredMoe stored_moe(int index) const;
  // Fails if the model's MoE layers cannot be read.
  [[nodiscard]] const std::vector<int>& moe_layers() const;

  [[nodiscard]] const ModelConfig& config() const { return config_; }
  [[nodiscard]] const Layout& layout() const { return config_.layout; }
  [[nodiscard]] const TensorStore& tensors() const { return *tensors_; }

 private:
  void require_moe(int index) const;

  ModelConfig config_;
  std::exception_ptr moe_unsupported_;
  std::shared_ptr<TensorStore> tensors_;
};

}  // namespace billfish::checkpoint
