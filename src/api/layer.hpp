// Layers as the C ABI presents them: every check, and the layout of prepared storage, above any Backend.
// Arguments are the caller's own, with strides of 0 and null names allowed. Errors are thrown as Failure.
#pragma once

#include <span>
#include <vector>

#include "api/storage.hpp"
#include "cuda/buffer.hpp"
#include "layer/backend.hpp"

namespace billfish::api {

class Experts {
 public:
  // Takes the first of `candidates` that accepts, or throws each one's refusal.
  Experts(const ExpertsShape& shape, Target target, std::span<const Backend* const> candidates);

  [[nodiscard]] billfish_layer_info info() const;
  [[nodiscard]] size_t workspace_bytes(int64_t tokens) const;
  // Throws unless the layer has `count` experts from number `first` on.
  void check_range(int first, int64_t count) const;
  // `first` may be BILLFISH_SHARED_EXPERT. If any matrix is refused, nothing is written.
  void prepare(int first, std::span<const ExpertMatrices> experts, const Transfer& transfer);
  void run(const Call& call, const Routing& routing) const;

 private:
  // One expert's bytes: its gate and up, then its down.
  struct Layout {
    size_t down_offset = 0;
    size_t bytes = 0;
  };

  [[nodiscard]] Layout layout_of(const Projection& gate_up, const Projection& down) const;
  // The shared expert counts as number `experts`.
  [[nodiscard]] std::string part_name(int part) const;

  ExpertsShape shape_;
  Target target_;
  const Backend* backend_;
  Layout routed_;
  Layout shared_;
  Storage storage_;
};

class Linear {
 public:
  Linear(const LinearShape& shape, Target target, std::span<const Backend* const> candidates);

  [[nodiscard]] billfish_layer_info info() const;
  [[nodiscard]] size_t workspace_bytes(int64_t tokens) const;
  void prepare(const Matrix& weight, const Transfer& transfer);
  void run(const Call& call) const;

 private:
  LinearShape shape_;
  Target target_;
  const Backend* backend_;
  Storage storage_;
};

size_t route_workspace_bytes(const Router& router, int64_t tokens);
void route(const Router& router, const Call& call, const RouterChoice& choice);

}  // namespace billfish::api
