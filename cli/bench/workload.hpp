// The layer that a benchmark times, and one token count of it: a round of calls, each with its own routing.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "bench/ceilings.hpp"
#include "comparison.hpp"
#include "cuda/runtime/buffer.hpp"
#include "select/backend.hpp"

namespace billfish::cli {

// The error is infinite if any output is not finite.
struct Measurement : Accuracy {
  double microseconds = 0;
};

class Workload {
 public:
  // Gets a call that lacks only its storage.
  using Run = std::function<void(int index, Call call, const Routing& routing)>;

  // With `zipf`, the expert of rank r is chosen in proportion to 1 / r.
  Workload(const checkpoint::MoeLayer& layer, Target target, int64_t tokens, bool zipf,
           int most_rounds = kMostRounds);

  [[nodiscard]] int64_t tokens() const { return tokens_; }
  // Of the routed experts, for the mean call.
  [[nodiscard]] Work work() const;

  // The median time of a call. measure() checks the output too.
  [[nodiscard]] double time(const Run& run, size_t workspace_bytes) const;
  Measurement measure(const Run& run, size_t workspace_bytes, bool with_shared_expert);

 private:
  // The rows that are checked, of a call's input or output.
  [[nodiscard]] std::vector<uint16_t> sampled_rows(const std::vector<uint16_t>& all) const;

  const checkpoint::MoeLayer& layer_;
  Target target_;
  int64_t tokens_;
  int calls_;
  int most_rounds_;
  double experts_touched_ = 0;
  std::set<int64_t> sampled_tokens_;
  HostRouting sampled_routing_;
  std::map<bool, Expected> expected_;  // without and with the shared expert
  Buffer input_;
  Buffer output_;
  Buffer ids_;
  Buffer weights_;
};

// A MoE layer made ready for timing: its parts run alone or together, on weights that no cache holds.

class Subject {
 public:
  // With `stage_on_gpu`, the published bytes are copied to the GPU first, and preparing them is timed.
  Subject(const checkpoint::MoeLayer& layer, const billfish_options& options, bool stage_on_gpu);

  [[nodiscard]] billfish_layer_info info() const { return whole_.info(); }
  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] std::optional<double> prepare_milliseconds() const { return prepare_milliseconds_; }

  // Times the routed experts with the parts that are asked for, and checks their output.
  Measurement measure(Workload& workload, bool with_router, bool with_shared_expert) const;
  // The routed experts, through another layer that reads the same layout of weights.
  Measurement measure(Workload& workload, const Layer& routed) const;
  [[nodiscard]] double router_microseconds(const Workload& workload) const;

 private:
  void prepare(checkpoint::MoeLayer layer, bool stage_on_gpu);
  void copy_weights(const checkpoint::MoeLayer& layer);
  void place_router(const checkpoint::RouterWeights& weights);
  // Enough for any part.
  [[nodiscard]] size_t workspace_bytes(int64_t tokens) const;
  // `index` picks a copy of the weights. The router's choice goes to the workspace.
  void run_router(int index, Call call) const;

  Layer whole_;
  Layer routed_;  // runs on the start of the whole layer's storage
  Device device_;
  std::optional<double> prepare_milliseconds_;
  std::vector<Buffer> storage_;
  Router router_{};
  std::vector<Buffer> router_weights_;
  Buffer logit_bias_;
  Buffer selection_bias_;
};

}  // namespace billfish::cli
