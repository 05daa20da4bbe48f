#include "bench/workload.hpp"

#include <algorithm>
#include <numeric>
#include <random>

#include "bench/ceilings.hpp"
#include "formats/random_weights.hpp"
#include "formats/reference.hpp"

namespace billfish::cli {
namespace {

constexpr uint8_t kPoison = 0xFF;  // NaN in every format

int calls_in_a_round(const Device& device, int64_t tokens) {
  if (device.kind != BILLFISH_CUDA) return static_cast<int>(std::clamp<int64_t>(8 / tokens, 1, 8));
  return static_cast<int>(std::clamp<int64_t>(256 / tokens, 4, 64));
}

// Draws one call after another. The experts that a call draws are renamed to those that have been idle the
// longest, so that no cache holds their weights.
class RoutingSource {
 public:
  RoutingSource(const ExpertsShape& shape, bool zipf) : top_k_(shape.top_k), ring_(shape.experts) {
    std::vector<double> shares(shape.experts, 1);
    for (int rank = 0; zipf && rank < shape.experts; ++rank) shares[rank] = 1.0 / (rank + 1);
    draw_ = {shares.begin(), shares.end()};
    std::iota(ring_.begin(), ring_.end(), 0);
    std::ranges::shuffle(ring_, random_);
  }

  // Appends a call's ids and weights, and returns how many experts it touches.
  int append(int64_t tokens, HostRouting& routing) {
    auto& [ids, weights] = routing;
    std::vector<int32_t> names(ring_.size(), -1);
    int touched = 0;
    for (int64_t token = 0; token < tokens; ++token) {
      for (int chosen = 0; chosen < top_k_;) {
        int32_t& name = names[draw_(random_)];
        if (name < 0) name = ring_[touched++];
        if (std::find(ids.end() - chosen, ids.end(), name) != ids.end()) continue;
        ids.push_back(name);
        weights.push_back(weight_(random_) / static_cast<float>(top_k_));
        ++chosen;
      }
    }
    std::rotate(ring_.begin(), ring_.begin() + touched, ring_.end());
    return touched;
  }

 private:
  int top_k_;
  std::vector<int32_t> ring_;
  std::mt19937_64 random_{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp): runs are to be comparable
  std::discrete_distribution<int> draw_;
  std::uniform_real_distribution<float> weight_{0.5F, 1.5F};
};

}  // namespace

Workload::Workload(const checkpoint::MoeLayer& layer, Target target, int64_t tokens, bool zipf,
                   int most_rounds)
    : layer_(layer),
      target_(std::move(target)),
      tokens_(tokens),
      calls_(calls_in_a_round(target_.device, tokens)),
      most_rounds_(most_rounds),
      sampled_tokens_{0, tokens / 2, tokens - 1} {
  const ExpertsShape& shape = layer.shape;
  RoutingSource source(shape, zipf);
  HostRouting routing;
  for (int index = 0; index < calls_; ++index) experts_touched_ += source.append(tokens, routing);
  experts_touched_ /= calls_;
  for (const int64_t token : sampled_tokens_) {
    sampled_routing_.append(routing.rows((calls_ - 1) * tokens + token, 1, shape.top_k));
  }
  input_ = Buffer(target_.device, reference::random_normal(tokens * shape.hidden, target_.dtype, 1));
  output_ = Buffer(target_.device, input_.size());
  ids_ = Buffer(target_.device, routing.ids);
  weights_ = Buffer(target_.device, routing.weights);
}

Work Workload::work() const {
  const ExpertsShape& shape = layer_.shape;
  return {experts_touched_ * static_cast<double>(expert_bytes(shape)),
          static_cast<double>(tokens_ * shape.top_k) * expert_operations(shape, shape.width)};
}

std::vector<uint16_t> Workload::sampled_rows(const std::vector<uint16_t>& all) const {
  const int64_t hidden = layer_.shape.hidden;
  std::vector<uint16_t> rows;
  for (const int64_t token : sampled_tokens_)
    std::copy_n(&all[token * hidden], hidden, std::back_inserter(rows));
  return rows;
}

double Workload::time(const Run& run, size_t workspace_bytes) const {
  Buffer workspace(target_.device, workspace_bytes);
  workspace.fill(kPoison);
  const auto call = [&](int index, void* stream) {
    const int64_t slot = index * tokens_ * layer_.shape.top_k;
    run(index,
        {.struct_size = sizeof(Call),
         .tokens = tokens_,
         .input = input_.data(),
         .output = output_.data(),
         .workspace = workspace.data(),
         .workspace_bytes = workspace_bytes,
         .stream = stream},
        {.struct_size = sizeof(Routing),
         .ids = ids_.data<int32_t>() + slot,
         .weights = weights_.data<float>() + slot,
         .ids_dtype = BILLFISH_I32,
         .weights_dtype = BILLFISH_F32});
  };
  return median_microseconds(target_.device, calls_, call, most_rounds_);
}

Measurement Workload::measure(const Run& run, size_t workspace_bytes, bool with_shared_expert) {
  output_.fill(kPoison);
  const double microseconds = time(run, workspace_bytes);

  const auto oracle = [&](reference::Arithmetic arithmetic) {
    checkpoint::MoeLayer layer = layer_;
    if (!with_shared_expert) layer.shape.shared_width = layer.shape.shared_gate = 0;
    const auto input = reference::widen(sampled_rows(input_.to_host<uint16_t>()), target_.dtype);
    return oracle_output(layer, input, sampled_routing_, arithmetic);
  };
  const auto [expected, is_new] = expected_.try_emplace(with_shared_expert, oracle, target_.activations,
                                                        layer_.shape.hidden, reference::kLayerTolerance);
  const std::vector<uint16_t> output = output_.to_host<uint16_t>();
  Measurement result{expected->second.judge(sampled_rows(output), target_.dtype), microseconds};
  const uint16_t exponent = target_.dtype == BILLFISH_BF16 ? 0x7F80 : 0x7C00;
  if (std::ranges::any_of(output, [=](uint16_t bits) { return (bits & exponent) == exponent; })) {
    result.error = reference::kInfinity;
  }
  return result;
}

}  // namespace billfish::cli
