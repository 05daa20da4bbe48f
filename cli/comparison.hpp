// Runs a loaded layer from host memory, on any device, and compares its results with the oracle's.
#pragma once

#include <billfish/billfish.hpp>
#include <functional>
#include <span>
#include <vector>

#include "checkpoint/layers.hpp"
#include "common.hpp"
#include "ops/moe/op.hpp"
#include "ops/router/reference.hpp"

namespace billfish::cli {

struct HostRouting {
  std::vector<int32_t> ids;  // [tokens, top_k]
  std::vector<float> weights;

  // The part for `count` tokens from `first` on.
  [[nodiscard]] HostRouting rows(int64_t first, int64_t count, int top_k) const;
  void append(const HostRouting& more);
};

// Every expert, and the shared one.
void prepare_all(Layer& layer, const checkpoint::MoeLayer& published, const billfish_transfer& transfer = {});

// Inputs and outputs are dense rows of the layer's 16-bit type. Only a hash layer needs `token_ids`.
HostRouting route_tokens(const Layer& layer, std::span<const uint16_t> input,
                         std::span<const int64_t> token_ids);
// For a layer without a router: seeded experts that differ within a token, with equal weights that sum to 1.
HostRouting drawn_routing(int64_t tokens, int experts, int top_k);
// A linear layer ignores `routing`.
std::vector<uint16_t> run_tokens(const Layer& layer, std::span<const uint16_t> input,
                                 const HostRouting& routing);

inline constexpr double kRouterTolerance = 1e-3;  // of the norm of a token's weights

struct Accuracy {
  double error = 0;  // exact activations: of the worst row; others: of the whole batch
  double tolerance = 0;

  [[nodiscard]] bool passed() const { return error <= tolerance; }
};

// The oracle's output for a batch, and how far a layer's may be from it.
class Expected {
 public:
  using Oracle = std::function<std::vector<double>(reference::Arithmetic)>;

  // `tolerance` is for exact activations, and for each row of `columns` values.
  Expected(const Oracle& oracle, billfish_activations activations, int64_t columns, double tolerance);

  [[nodiscard]] Accuracy judge(std::span<const uint16_t> output, DType dtype) const;

 private:
  std::vector<double> values_;
  int64_t columns_;
  double tolerance_;
};

// Calls `step` for each expert in use.
std::vector<double> oracle_output(
    const checkpoint::MoeLayer& layer, std::span<const double> input, const HostRouting& routing,
    reference::Arithmetic arithmetic, const std::function<void()>& step = [] {});

struct RouterComparison {
  int64_t tokens = 0;
  int64_t wrong = 0;      // tokens that got other experts than the oracle's
  int64_t near_ties = 0;  // the same, where fp32 cannot tell which is right
  double error = 0;       // of the other tokens' weights

  // Ties are rare, so many of them are a fault as well.
  [[nodiscard]] bool passed() const {
    return wrong == 0 && near_ties * 8 <= tokens && error <= kRouterTolerance;
  }
};

struct Comparison {
  int64_t tokens = 0;
  RouterComparison router;
  Accuracy output;

  [[nodiscard]] bool passed() const { return router.passed() && output.passed(); }
};

RouterComparison compare_routing(const HostRouting& actual, const reference::Routed& expected, int top_k);

// On seeded inputs that reach every expert. `layer` takes BF16. Without `with_router`, the routing is drawn,
// and the router's comparison has no tokens.
Comparison compare(const Layer& layer, const checkpoint::MoeLayer& published,
                   billfish_activations activations, Progress& progress, bool with_router = true);
Accuracy compare(const Layer& layer, const checkpoint::LinearLayer& published,
                 billfish_activations activations);

}  // namespace billfish::cli
