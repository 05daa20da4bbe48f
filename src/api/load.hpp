// Layers on the backend that the options select, empty or filled from a checkpoint.
#pragma once

#include "api/layer.hpp"
#include "checkpoint/layers.hpp"

namespace billfish::api {

Experts create(const ExpertsShape& shape, const billfish_options& options);
Linear create(const LinearShape& shape, const billfish_options& options);

// A router with its tensors on a device.
class LoadedRouter {
 public:
  LoadedRouter(const checkpoint::RouterWeights& source, const Target& target);
  [[nodiscard]] const Router& view() const { return router_; }

 private:
  Buffer weight_;
  Buffer logit_bias_;
  Buffer selection_bias_;
  Buffer hash_table_;
  Router router_;
};

struct LoadedMoe {
  Experts experts;
  LoadedRouter router;
};

// The results own their weights. Progress counts experts, or a linear layer's one weight.
LoadedMoe load(const checkpoint::MoeLayer& source, const billfish_options& options);
Linear load(const checkpoint::LinearLayer& source, const billfish_options& options);

}  // namespace billfish::api
