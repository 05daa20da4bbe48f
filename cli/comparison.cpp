#include "comparison.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "cuda/runtime/buffer.hpp"
#include "formats/random_weights.hpp"

namespace billfish::cli {
namespace {

Device device_of(const billfish_layer_info& info) {
  return {info.device.kind, info.device.index, info.device_name};
}

// Whatever a call fails to write reads as NaN, or as no expert.
Buffer result_on(const Device& device, size_t bytes) {
  Buffer buffer(device, bytes);
  buffer.fill(0xFF);
  return buffer;
}

}  // namespace

HostRouting HostRouting::rows(int64_t first, int64_t count, int top_k) const {
  const int64_t begin = first * top_k;
  const int64_t end = begin + count * top_k;
  return {{ids.begin() + begin, ids.begin() + end}, {weights.begin() + begin, weights.begin() + end}};
}

void HostRouting::append(const HostRouting& more) {
  ids.insert(ids.end(), more.ids.begin(), more.ids.end());
  weights.insert(weights.end(), more.weights.begin(), more.weights.end());
}

void prepare_all(Layer& layer, const checkpoint::MoeLayer& published, const billfish_transfer& transfer) {
  layer.prepare_experts(0, published.each(&ExpertMatrices::gate), published.each(&ExpertMatrices::up),
                        published.each(&ExpertMatrices::down), transfer);
  for (const LayerPart& each : parts_of(published.shape)) {
    if (each.number == 0) continue;
    const ExpertMatrices part = published.part(each.number);
    layer.prepare_expert(each.number, part.gate, part.up, part.down, transfer);
  }
}

HostRouting route_tokens(const Layer& layer, std::span<const uint16_t> input,
                         std::span<const int64_t> token_ids) {
  const billfish_router router = layer.router();
  const Device device = device_of(layer.info());
  const int64_t tokens = std::ssize(input) / router.hidden;
  const Buffer rows(device, std::vector(input.begin(), input.end()));
  const Buffer table_rows(device, std::vector(token_ids.begin(), token_ids.end()));
  const Buffer workspace(device, route_workspace_bytes(router, tokens));
  const Buffer ids = result_on(device, tokens * router.top_k * sizeof(int32_t));
  const Buffer weights = result_on(device, tokens * router.top_k * sizeof(float));
  route(router,
        {.tokens = tokens,
         .input = rows.data(),
         .workspace = workspace.data(),
         .workspace_bytes = workspace.size()},
        table_rows.data<int64_t>(), ids.data<int32_t>(), weights.data<float>());
  return {ids.to_host<int32_t>(), weights.to_host<float>()};
}

HostRouting drawn_routing(int64_t tokens, int experts, int top_k) {
  HostRouting routing{.weights = std::vector(tokens * top_k, 1 / static_cast<float>(top_k))};
  // Expert parallelism may leave a rank fewer experts than a token chooses. The other slots are then empty.
  std::vector<int32_t> order(std::max(experts, top_k));
  std::iota(order.begin(), order.end(), 0);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): the same input must give the same output
  for (int64_t token = 0; token < tokens; ++token) {
    for (int slot = 0; slot < top_k; ++slot) {
      std::swap(order[slot], order[slot + random() % (order.size() - slot)]);
      routing.ids.push_back(order[slot]);
    }
  }
  return routing;
}

std::vector<uint16_t> run_tokens(const Layer& layer, std::span<const uint16_t> input,
                                 const HostRouting& routing) {
  const billfish_layer_info info = layer.info();
  const Device device = device_of(info);
  const int64_t tokens = std::ssize(input) / info.inputs;
  const Buffer rows(device, std::vector(input.begin(), input.end()));
  const Buffer output = result_on(device, tokens * info.outputs * sizeof(uint16_t));
  const Buffer workspace(device, layer.workspace_bytes(tokens));
  const Buffer ids(device, routing.ids);
  const Buffer weights(device, routing.weights);
  const billfish_call call{.tokens = tokens,
                           .input = rows.data(),
                           .output = output.data(),
                           .workspace = workspace.data(),
                           .workspace_bytes = workspace.size()};
  if (info.experts == 0) {
    layer.run(call);
  } else {
    layer.run(call, {.ids = ids.data(),
                     .weights = weights.data(),
                     .ids_dtype = BILLFISH_I32,
                     .weights_dtype = BILLFISH_F32});
  }
  return output.to_host<uint16_t>();
}

namespace {

using reference::Arithmetic;

constexpr double kA8Allowance = 1.15;  // times the error of DeepSeek-V4's own arithmetic
constexpr int64_t kRoutedTokens = 32;
constexpr double kNearTie = 1e-4;
constexpr int64_t kOutlierSpacing = 251;  // channels
constexpr float kOutlierFactor = 16;
constexpr uint64_t kSeed = 1;

// Like a model's hidden states, a few channels are far larger than the rest.
std::vector<uint16_t> random_input(int64_t tokens, int64_t hidden) {
  std::vector<uint16_t> bits = reference::random_normal(tokens * hidden, BILLFISH_BF16, kSeed);
  for (int64_t row = 0; row < tokens * hidden; row += hidden) {
    for (int64_t index = row; index < row + hidden; index += kOutlierSpacing) {
      bits[index] = float_to_bf16(bf16_to_float(bits[index]) * kOutlierFactor);
    }
  }
  return bits;
}

// From the table's first row to its last.
std::vector<int64_t> spread_token_ids(int64_t tokens, int64_t vocabulary) {
  std::vector<int64_t> ids(vocabulary > 0 ? tokens : 0);
  for (int64_t token = 0; token < std::ssize(ids); ++token)
    ids[token] = token * (vocabulary - 1) / (tokens - 1);
  return ids;
}

// The first tokens keep the router's choice. The others take the experts in turn.
HostRouting reaching_every_expert(HostRouting routing, const ExpertsShape& shape) {
  const int64_t first = kRoutedTokens * shape.top_k;
  for (int64_t slot = first; slot < std::ssize(routing.ids); ++slot) {
    routing.ids[slot] = static_cast<int32_t>((slot - first) % shape.experts);
    routing.weights[slot] = 1 / static_cast<float>(shape.top_k);
  }
  return routing;
}

// The worse of one batch and of one token at a time, since decoding may use other kernels.
Accuracy accuracy_of(const Layer& layer, std::span<const uint16_t> input, const HostRouting& routing,
                     const Expected& expected, const std::function<void()>& step) {
  const billfish_layer_info info = layer.info();
  const Accuracy batch = expected.judge(run_tokens(layer, input, routing), BILLFISH_BF16);
  std::vector<uint16_t> output;
  for (int64_t token = 0; token < std::ssize(input) / info.inputs; ++token) {
    const std::vector<uint16_t> row = run_tokens(layer, input.subspan(token * info.inputs, info.inputs),
                                                 routing.rows(token, 1, info.top_k));
    output.insert(output.end(), row.begin(), row.end());
    step();
  }
  return {std::max(batch.error, expected.judge(output, BILLFISH_BF16).error), batch.tolerance};
}

}  // namespace

Expected::Expected(const Oracle& oracle, billfish_activations activations, int64_t columns, double tolerance)
    : values_(oracle(Arithmetic::kExact)), columns_(columns), tolerance_(tolerance) {
  if (activations == BILLFISH_ACTIVATIONS_EXACT) return;
  columns_ = std::ssize(values_);
  tolerance_ = kA8Allowance * reference::worst_row_error(oracle(Arithmetic::kDeepSeekV4), values_, columns_);
  if (!std::isfinite(tolerance_)) tolerance_ = 0;  // an overflow must not excuse everything
}

Accuracy Expected::judge(std::span<const uint16_t> output, DType dtype) const {
  return {reference::worst_row_error(reference::widen(output, dtype), values_, columns_), tolerance_};
}

std::vector<double> oracle_output(const checkpoint::MoeLayer& layer, std::span<const double> input,
                                  const HostRouting& routing, Arithmetic arithmetic,
                                  const std::function<void()>& step) {
  const auto source = [&](int expert) {
    if (expert >= BILLFISH_SHARED_EXPERT) step();
    return layer.part(expert);
  };
  return reference::experts(layer.shape, source, input,
                            {routing.ids, {routing.weights.begin(), routing.weights.end()}}, arithmetic);
}

RouterComparison compare_routing(const HostRouting& actual, const reference::Routed& expected, int top_k) {
  RouterComparison result{.tokens = std::ssize(expected.margins)};
  for (int64_t token = 0; token < result.tokens; ++token) {
    const HostRouting row = actual.rows(token, 1, top_k);
    if (!std::equal(row.ids.begin(), row.ids.end(), expected.choice.ids.begin() + token * top_k)) {
      ++(expected.margins[token] <= kNearTie ? result.near_ties : result.wrong);
      continue;
    }
    const std::vector<double> weights(row.weights.begin(), row.weights.end());
    const auto expected_weights = std::span(expected.choice.weights).subspan(token * top_k, top_k);
    result.error = std::max(result.error, reference::worst_row_error(weights, expected_weights, top_k));
  }
  return result;
}

Comparison compare(const Layer& layer, const checkpoint::MoeLayer& published,
                   billfish_activations activations, Progress& progress, bool with_router) {
  const ExpertsShape& shape = published.shape;
  const bool exact = activations == BILLFISH_ACTIVATIONS_EXACT;
  const int64_t tokens = kRoutedTokens + ceil_div(shape.experts, shape.top_k);
  const int64_t steps = tokens + (shape.experts + (published.shared ? 1 : 0)) * (exact ? 1 : 2);
  int64_t done = 0;
  const auto step = [&] { progress.update(++done, steps); };

  const std::vector<uint16_t> bits = random_input(tokens, shape.hidden);
  const std::vector<double> input = reference::widen(bits, BILLFISH_BF16);
  const std::vector<int64_t> token_ids = spread_token_ids(tokens, published.router.settings.vocabulary);
  const HostRouting routed =
      with_router ? route_tokens(layer, bits, token_ids) : drawn_routing(tokens, shape.experts, shape.top_k);
  const HostRouting routing = reaching_every_expert(routed, shape);
  const auto oracle = [&](Arithmetic arithmetic) {
    return oracle_output(published, input, routing, arithmetic, step);
  };
  const Expected expected(oracle, activations, shape.hidden, reference::kLayerTolerance);
  Comparison result{.tokens = tokens, .output = accuracy_of(layer, bits, routing, expected, step)};
  if (with_router)
    result.router =
        compare_routing(routed, reference::route(published.router.view(), input, token_ids), shape.top_k);
  return result;
}

Accuracy compare(const Layer& layer, const checkpoint::LinearLayer& published,
                 billfish_activations activations) {
  const std::vector<uint16_t> bits = random_input(kRoutedTokens, published.shape.k);
  const std::vector<double> input = reference::widen(bits, BILLFISH_BF16);
  const auto oracle = [&](Arithmetic arithmetic) {
    return reference::linear(published.shape.encoding, published.weight, input, arithmetic);
  };
  const Expected expected(oracle, activations, published.shape.features, reference::kGemmTolerance);
  return accuracy_of(layer, bits, {}, expected, [] {});
}

}  // namespace billfish::cli
