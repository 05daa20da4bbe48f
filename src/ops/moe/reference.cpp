#include "ops/moe/op.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "formats/reference.hpp"

namespace billfish::reference {
namespace {

struct Use {
  int64_t token;
  double weight;
};

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double activated(const ExpertsShape& shape, double gate, double up, bool shared) {
  double limit = shared && shape.shared_limit != 0 ? shape.shared_limit : shape.limit;
  if (limit == 0) limit = INFINITY;
  const double g = std::min(gate, limit);
  const double u = std::clamp(up, -limit, limit);
  switch (shape.gating) {
    case BILLFISH_SWIGLU:
      return g / (1 + std::exp(-g)) * u;
    case BILLFISH_SWIGLU_GPT_OSS:
      return g / (1 + std::exp(-(shape.slope == 0 ? 1.702 : shape.slope) * g)) * (u + 1);
    case BILLFISH_SWIGLU_STEP:
      return std::min(gate * sigmoid(gate), limit) * u;
    case BILLFISH_GEGLU:
      return g * std::erfc(-g / std::numbers::sqrt2) / 2 * u;
    case BILLFISH_GEGLU_TANH:
      return g * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (g + 0.044715 * g * g * g))) / 2 * u;
    case BILLFISH_SITU:
      return limit * std::tanh(gate / limit) * sigmoid(gate) * shape.up_limit *
             std::tanh(up / shape.up_limit);
    case BILLFISH_RELU2:
      return std::pow(std::max(up, 0.0), 2);
  }
  return NAN;
}

void add_expert(const ExpertsShape& shape, bool shared, const ExpertMatrices& matrices, std::vector<Use> uses,
                std::span<const double> input, Arithmetic arithmetic, std::span<double> output) {
  const Projection first = shared ? shared_gate_up_of(shape) : gate_up_of(shape);
  const Projection second = shared ? shared_down_of(shape) : down_of(shape);
  const int64_t columns = first.k;
  std::vector<double> rows;
  // With no bias, weighting the input is weighting its products. So 8-bit arithmetic rounds the input itself.
  std::vector<double> input_weights;
  for (Use& use : uses) {
    input_weights.push_back(shape.weights_on_input != 0 && !shared ? std::exchange(use.weight, 1) : 1);
    const auto row = input.subspan(use.token * columns, columns);
    rows.insert(rows.end(), row.begin(), row.end());
  }
  std::vector<double> hidden = linear(first.encoding, matrices.up, rows, arithmetic);
  const std::vector<double> gate =
      first.gated ? linear(first.encoding, matrices.gate, rows, arithmetic) : hidden;
  for (size_t index = 0; index < hidden.size(); ++index) {
    const size_t use = index / matrices.up.features;
    hidden[index] = gated(shape, input_weights[use] * gate[index], input_weights[use] * hidden[index],
                          uses[use].weight, arithmetic, shared);
  }
  const bool exact = arithmetic == Arithmetic::kExact;
  std::vector<double> bias_weights(exact ? 0 : uses.size());
  for (size_t use = 0; use < bias_weights.size(); ++use) bias_weights[use] = uses[use].weight;
  const std::vector<double> down = linear(second.encoding, matrices.down, hidden, arithmetic, bias_weights);
  for (int64_t use = 0; use < std::ssize(uses); ++use) {
    const double weight = exact ? uses[use].weight : 1;
    for (int64_t column = 0; column < columns; ++column) {
      output[uses[use].token * columns + column] += weight * down[use * columns + column];
    }
  }
}

std::vector<double> routed_sum(const ExpertsShape& shape, const ExpertSource& source,
                               std::span<const double> input, const Choice& choice, Arithmetic arithmetic) {
  std::vector<std::vector<Use>> uses(shape.experts);
  for (int64_t slot = 0; slot < std::ssize(choice.ids); ++slot) {
    const int32_t id = choice.ids[slot];
    if (id >= 0 && id < shape.experts) uses[id].push_back({slot / shape.top_k, choice.weights[slot]});
  }
  std::vector<double> output(input.size());
  for (int expert = 0; expert < shape.experts; ++expert) {
    if (!uses[expert].empty())
      add_expert(shape, false, source(expert), uses[expert], input, arithmetic, output);
  }
  return output;
}

}  // namespace

double gated(const ExpertsShape& shape, double gate, double up, double routing_weight, Arithmetic arithmetic,
             bool shared) {
  const double value = activated(shape, gate, up, shared);
  return arithmetic == Arithmetic::kExact ? value : round_to_bf16(value * routing_weight);
}

std::vector<double> experts(const ExpertsShape& shape, const ExpertSource& source,
                            std::span<const double> input, const Choice& choice, Arithmetic arithmetic) {
  if (input.empty()) return {};
  std::vector<double> output(input.begin(), input.end());
  const bool has_latent = shape.latent > 0;
  if (has_latent)
    output = linear(shape.latent_in_encoding, source(BILLFISH_LATENT_IN).down, input, arithmetic);
  output = routed_sum(shape, source, output, choice, arithmetic);
  if (has_latent)
    output = linear(shape.latent_out_encoding, source(BILLFISH_LATENT_OUT).down, output, arithmetic);
  if (shape.shared_width > 0) {
    std::vector<double> logits;
    if (shape.shared_gate != 0)
      logits = linear(shared_gate_of(shape).encoding, source(BILLFISH_SHARED_GATE).down, input);
    std::vector<Use> all(input.size() / shape.hidden);
    for (int64_t token = 0; token < std::ssize(all); ++token)
      all[token] = {token, logits.empty() ? 1 : sigmoid(logits[token])};
    add_expert(shape, true, source(BILLFISH_SHARED_EXPERT), all, input, arithmetic, output);
  }
  if (arithmetic != Arithmetic::kExact) {
    std::transform(output.begin(), output.end(), output.begin(), round_to_bf16);
  }
  return output;
}

}  // namespace billfish::reference
