// Layers as the C ABI presents them: every check, and one way of preparing weights, above any Backend.
// Arguments are the caller's own, with strides of 0 and null names allowed. Errors are thrown as Failure.
#pragma once

#include <functional>

#include "api/storage.hpp"
#include "core/arguments.hpp"

namespace billfish::api {

template <typename Shape>
class Layer {
 public:
  // The shape has been checked, and `backend` supports it on `target`.
  Layer(const Shape& shape, Target target, const Backend& backend);

  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] const Target& target() const { return target_; }
  [[nodiscard]] size_t workspace_bytes(int64_t tokens) const;
  [[nodiscard]] std::vector<Record> records(const Transfer& transfer) const {
    return storage_.records(transfer);
  }

 protected:
  Shape shape_;  // as the backend sees it
  Target target_;
  const Backend* backend_;
  Storage storage_;
};

class Experts : public Layer<ExpertsShape> {
 public:
  using Layer::Layer;

  [[nodiscard]] billfish_layer_info info() const;
  // Throws unless the layer has `count` parts from number `first` on. Returns how many matrices each has: the
  // last so many of gate, up and down.
  [[nodiscard]] int checked_roles(int first, int64_t count) const;
  // `first` may be below 0, as in billfish.h. If any matrix is refused, nothing is written.
  void prepare(int first, std::span<const ExpertMatrices> experts, const Transfer& transfer);
  void export_to(int first, std::span<const ExpertDestinations> experts, const Transfer& transfer) const;
  // If there is a `choose`, it writes the routing, once the call has passed its checks.
  void run(const Call& call, const Routing& routing, const std::function<void()>& choose = {}) const;
  void dequantize(const billfish_layer_dequantize_call& call) const {
    storage_.dequantize(checked_part(call.first, call.count), call);
  }

 private:
  [[nodiscard]] int checked_part(int first, int64_t count) const;
  template <typename Expert>
  auto flattened(int part, std::span<const Expert> experts) const;
};

class Linear : public Layer<LinearShape> {
 public:
  using Layer::Layer;

  [[nodiscard]] billfish_layer_info info() const;
  void prepare(const Matrix& weight, const Transfer& transfer) { storage_.prepare(0, {weight}, transfer); }
  void export_to(const Destination& weight, const Transfer& transfer) const {
    storage_.export_to(0, {weight}, transfer);
  }
  void run(const Call& call) const;
  void dequantize(const billfish_layer_dequantize_call& call) const {
    require_range("call.first", call.first, 0, 0);
    require_range("call.count", call.count, 1, 1);
    storage_.dequantize(0, call);
  }
};

}  // namespace billfish::api
