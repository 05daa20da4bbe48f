#include "cpu/layers.hpp"

#include <algorithm>
#include <bitset>
#include <cmath>
#include <utility>

#include "cpu/rows.hpp"
#include "cpu/threads.hpp"
#include "layer/workspace.hpp"

namespace billfish::cpu {
namespace {

constexpr int64_t kTileInputs = 48;    // that share one decoding of a panel, and stay in the cache
constexpr int64_t kPassTokens = 1024;  // taken through the experts at once, which bounds the workspace

// A tile of inputs times one prepared projection, a panel at a time. Each thread has its own.
class TileProduct {
 public:
  TileProduct(const Kernel& kernel, const Projection& projection, const uint8_t* weights)
      : kernel_(kernel), layout_(projection), weights_(weights), trailer_(layout_.trailer(weights)) {}

  void add_input(const float* row) { inputs_[count_++] = row; }

  [[nodiscard]] int64_t panels() const { return layout_.panels; }

  // One entry for each input, with the bias. Valid until the next call.
  const PanelValues* sums(int64_t index) {
    const uint8_t* panel = weights_ + index * layout_.panel_bytes;
    std::fill_n(sums_.begin(), count_, PanelValues{});
    with_step_type(layout_.format, [&]<typename Step>() {
      std::get<PanelProduct<Step>>(kernel_.products)(
          {reinterpret_cast<const Step*>(panel), static_cast<size_t>(layout_.steps)},
          {inputs_.data(), count_}, sums_.data());
    });
    const auto bias = load_unaligned<PanelValues>(panel + layout_.bias_offset);
    for (size_t input = 0; input < count_; ++input) {
      for (int row = 0; row < kPanelRows; ++row) {
        sums_[input][row] = sums_[input][row] * trailer_.factors[row] + bias[row];
      }
    }
    return sums_.data();
  }

 private:
  alignas(sizeof(PanelValues)) std::array<PanelValues, kTileInputs> sums_;
  std::array<const float*, kTileInputs> inputs_;
  size_t count_ = 0;
  const Kernel& kernel_;
  PanelLayout layout_;
  const uint8_t* weights_;
  PanelTrailer trailer_;
};

// A token on its way through one expert.
struct Use {
  int32_t token;  // within the pass
  float weight;
};

struct Scratch {
  float* inputs;   // [roundings, tokens, hidden], since experts may differ in how they take a token
  float* outputs;  // [tokens, hidden]
  int32_t* ends;   // of each routed expert's uses
  Use* uses;       // by expert, and within one by slot
  float* gated;    // [uses, width]
  Use* shared_uses;
  float* shared_gated;
  size_t bytes;
};

Scratch cut_scratch(void* workspace, const Target& target, const ExpertsShape& shape, int64_t all_tokens) {
  const int64_t tokens = std::min(all_tokens, kPassTokens);
  const int roundings = target.activations == BILLFISH_ACTIVATIONS_EXACT ? 1 : kRoundings;
  WorkspaceCutter cutter(workspace);
  return {.inputs = cutter.take<float>(roundings * tokens * shape.hidden),
          .outputs = cutter.take<float>(tokens * shape.hidden),
          .ends = cutter.take<int32_t>(shape.experts),
          .uses = cutter.take<Use>(tokens * shape.top_k),
          .gated = cutter.take<float>(tokens * shape.top_k * shape.width),
          .shared_uses = cutter.take<Use>(tokens),
          .shared_gated = cutter.take<float>(tokens * shape.shared_width),
          .bytes = cutter.bytes()};
}

Rounding rounding_of(const Projection& projection, const uint8_t* weights) {
  return PanelLayout(projection).trailer(weights).rounding;
}

// Some uses of one expert.
struct Tile {
  Projection gate_up;
  Projection down;
  const uint8_t* gate_up_weights;
  const uint8_t* down_weights;
  std::span<const Use> uses;
  float* gated;  // [uses, the expert's width]
};

// The order of the arguments of min and clamp keeps a NaN.
float apply_gating(const Gating& gating, float gate, float up) {
  gate = std::min(gate, gating.limit);
  up = std::clamp(up, -gating.limit, gating.limit);
  return gate / (1 + std::exp(-gating.slope * gate)) * (up + gating.up_offset);
}

// Up to kPassTokens tokens of a call.
struct Pass {
  const Kernel& kernel;
  const Target& target;
  const ExpertsShape& shape;
  const PreparedExperts& weights;
  Scratch scratch;
  int64_t first_token;
  int32_t tokens;

  // A counting sort.
  void group(const Routing& routing) const {
    const int64_t first_slot = first_token * shape.top_k;
    const int32_t slots = tokens * shape.top_k;
    int32_t* ends = scratch.ends;
    std::fill_n(ends, shape.experts, 0);
    for (int32_t slot = 0; slot < slots; ++slot) {
      const int expert = expert_of_slot(routing, shape.experts, first_slot + slot);
      if (expert >= 0) ++ends[expert];
    }
    for (int32_t expert = 0, start = 0; expert < shape.experts; ++expert) {
      start += std::exchange(ends[expert], start);
    }
    for (int32_t slot = 0; slot < slots; ++slot) {
      const int expert = expert_of_slot(routing, shape.experts, first_slot + slot);
      if (expert < 0) continue;
      scratch.uses[ends[expert]++] = {slot / shape.top_k, weight_of_slot(routing, first_slot + slot)};
    }
    for (int32_t token = 0; token < tokens; ++token) scratch.shared_uses[token] = {token, 1};
  }

  template <typename Visit>
  static void in_tiles(const Visit& visit, Tile tile) {
    for (std::span<const Use> left = tile.uses; !left.empty(); left = left.subspan(tile.uses.size())) {
      tile.uses = left.first(std::min<size_t>(left.size(), kTileInputs));
      visit(tile);
      tile.gated += tile.uses.size() * tile.down.k;
    }
  }

  template <typename Visit>
  void for_each_tile(const Visit& visit) const {
    for (int32_t expert = 0, start = 0; expert < shape.experts; start = scratch.ends[expert++]) {
      const size_t offset = expert * weights.expert_bytes;
      in_tiles(visit, {gate_up_of(shape), down_of(shape), weights.gate_up + offset, weights.down + offset,
                       std::span(scratch.uses + start, scratch.uses + scratch.ends[expert]),
                       scratch.gated + start * shape.width});
    }
    if (shape.shared_width > 0) {
      in_tiles(visit, {shared_gate_up_of(shape), shared_down_of(shape), weights.shared_gate_up,
                       weights.shared_down, std::span(scratch.shared_uses, tokens), scratch.shared_gated});
    }
  }

  // Every thread of the team calls this, and leaves when all have finished.
  void run_stage(void (Pass::*stage)(const Tile&) const) const {
    for_each_tile([&](const Tile& tile) { (this->*stage)(tile); });
#pragma omp barrier
  }

  [[nodiscard]] float* input_row(Rounding rounding, int64_t token) const {
    return scratch.inputs + (static_cast<int64_t>(rounding) * tokens + token) * shape.hidden;
  }

  [[nodiscard]] std::bitset<kRoundings> input_roundings() const {
    std::bitset<kRoundings> used;
    for_each_tile([&](const Tile& tile) {
      used.set(static_cast<size_t>(rounding_of(tile.gate_up, tile.gate_up_weights)));
    });
    return used;
  }

  void load_token(const Call& call, int32_t token, std::bitset<kRoundings> roundings) const {
    for (int number = 0; number < kRoundings; ++number) {
      if (!roundings[number]) continue;
      const auto rounding = static_cast<Rounding>(number);
      float* row = input_row(rounding, token);
      load_input(call, target.dtype, first_token + token, shape.hidden, row);
      round_input(rounding, {row, row + shape.hidden});
    }
    std::fill_n(scratch.outputs + token * shape.hidden, shape.hidden, 0.0F);
  }

  void gate_up(const Tile& tile) const {
    const Gating gating = gating_of(shape);
    TileProduct product(kernel, tile.gate_up, tile.gate_up_weights);
    const Rounding rounding = rounding_of(tile.gate_up, tile.gate_up_weights);
    for (const Use& use : tile.uses) product.add_input(input_row(rounding, use.token));
#pragma omp for schedule(guided) nowait
    for (int64_t panel = 0; panel < product.panels(); ++panel) {
      const PanelValues* sums = product.sums(panel);
      for (size_t use = 0; use < tile.uses.size(); ++use) {
        float* gated = tile.gated + use * tile.down.k + panel * kHalfRows;
        for (int row = 0; row < kHalfRows; ++row) {
          gated[row] = apply_gating(gating, sums[use][row], sums[use][kHalfRows + row]);
        }
      }
    }
  }

  void round_gated_rows(const Tile& tile) const {
    const Rounding rounding = rounding_of(tile.down, tile.down_weights);
#pragma omp for schedule(dynamic) nowait
    for (size_t use = 0; use < tile.uses.size(); ++use) {
      float* row = tile.gated + use * tile.down.k;
      round_gated(rounding, {row, row + tile.down.k}, tile.uses[use].weight);
    }
  }

  void down(const Tile& tile) const {
    TileProduct product(kernel, tile.down, tile.down_weights);
    for (size_t use = 0; use < tile.uses.size(); ++use) product.add_input(tile.gated + use * tile.down.k);
      // A static schedule gives a thread the same columns in every tile, so tiles need no barrier between
      // them.
#pragma omp for schedule(static) nowait
    for (int64_t panel = 0; panel < product.panels(); ++panel) {
      const PanelValues* sums = product.sums(panel);
      for (const Use& use : tile.uses) {
        float* outputs = scratch.outputs + use.token * shape.hidden + panel * kPanelRows;
        for (int row = 0; row < kPanelRows; ++row) outputs[row] += use.weight * (*sums)[row];
        ++sums;
      }
    }
  }

  void run(const Call& call) const {
    const std::bitset<kRoundings> roundings = input_roundings();
    const int64_t token_work = 3 * shape.hidden * (shape.top_k * shape.width + shape.shared_width);
#pragma omp parallel if (is_worth_threads(tokens * token_work))
    {
#pragma omp for
      for (int32_t token = 0; token < tokens; ++token) load_token(call, token, roundings);
      run_stage(&Pass::gate_up);
      if (target.activations != BILLFISH_ACTIVATIONS_EXACT) run_stage(&Pass::round_gated_rows);
      run_stage(&Pass::down);
#pragma omp for nowait
      for (int32_t token = 0; token < tokens; ++token) {
        store_output(call, target.dtype, first_token + token, 0, shape.hidden,
                     scratch.outputs + token * shape.hidden);
      }
    }
  }
};

}  // namespace

size_t experts_workspace_bytes(const Target& target, const ExpertsShape& shape, int64_t tokens) {
  return cut_scratch(nullptr, target, shape, tokens).bytes;
}

void run_experts(const Kernel& kernel, const Target& target, const ExpertsShape& shape,
                 const PreparedExperts& weights, const Call& call, const Routing& routing) {
  const Scratch scratch = cut_scratch(call.workspace, target, shape, call.tokens);
  for (int64_t first = 0; first < call.tokens; first += kPassTokens) {
    const auto tokens = static_cast<int32_t>(std::min(kPassTokens, call.tokens - first));
    const Pass pass{kernel, target, shape, weights, scratch, first, tokens};
    pass.group(routing);
    pass.run(call);
  }
}

size_t linear_workspace_bytes(const LinearShape& shape, int64_t tokens) {
  return round_up(std::min(tokens, kTileInputs) * shape.k * sizeof(float), kBufferAlignment);
}

void run_linear(const Kernel& kernel, DType dtype, const LinearShape& shape, const uint8_t* weights,
                const Call& call) {
  auto* inputs = static_cast<float*>(call.workspace);
  const Rounding rounding = rounding_of(projection_of(shape), weights);
#pragma omp parallel if (is_worth_threads(std::min(call.tokens, kTileInputs) * shape.features * shape.k))
  for (int64_t first = 0; first < call.tokens; first += kTileInputs) {
    const int64_t tokens = std::min(kTileInputs, call.tokens - first);
#pragma omp for
    for (int64_t token = 0; token < tokens; ++token) {
      float* row = inputs + token * shape.k;
      load_input(call, dtype, first + token, shape.k, row);
      round_input(rounding, {row, row + shape.k});
    }
    TileProduct product(kernel, projection_of(shape), weights);
    for (int64_t token = 0; token < tokens; ++token) product.add_input(inputs + token * shape.k);
#pragma omp for schedule(guided)
    for (int64_t panel = 0; panel < product.panels(); ++panel) {
      const PanelValues* sums = product.sums(panel);
      const int64_t column = panel * kPanelRows;
      const int64_t columns = std::min<int64_t>(kPanelRows, shape.features - column);
      for (int64_t token = 0; token < tokens; ++token) {
        store_output(call, dtype, first + token, column, columns, sums[token].data());
      }
    }
  }
}

}  // namespace billfish::cpu
