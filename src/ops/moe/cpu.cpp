// The CPU's backends, one for each Kernel. Each output is summed by one thread in a fixed order, so its bits
// do not depend on the number of threads.
//
// In the experts call, slots are sorted by expert and cut into tiles. An item of the gate and up stage is a
// slice of one tile's panels; an item of the down stage is a slice of the output's columns, through every
// tile.
#include <algorithm>
#include <bitset>
#include <cmath>
#include <new>
#include <utility>

#include "core/error.hpp"
#include "core/workspace.hpp"
#include "cpu/floats.hpp"
#include "cpu/threads.hpp"
#include "formats/weight_faults.hpp"
#include "ops/gemm/op.hpp"
#include "ops/moe/op.hpp"

namespace billfish::cpu {
namespace {

constexpr int64_t kPassTokens = 1024;  // taken through the experts at once, which bounds the workspace

// A token on its way through one expert.
struct Use {
  int32_t token;  // within the pass
  float weight;
  int32_t tile;
};

// Some uses of one expert.
struct Tile {
  TileProduct gate_up;
  TileProduct down;
  int64_t first_use;
};

struct Scratch {
  float* inputs;   // [roundings, tokens, hidden], since experts may differ in how they take a token
  float* outputs;  // [tokens, hidden]
  int32_t* ends;   // of each routed expert's uses
  Use* uses;       // by expert, and within one by slot; then the shared expert's
  Tile* tiles;
  float** input_rows;  // of each use
  float** gated_rows;
  float* gated;
  uint8_t* packed;  // each use's input, and later its gated row
  size_t packed_stride;
  size_t bytes;
};

Scratch cut_scratch(void* workspace, const Engine& engine, const ExpertsShape& shape, int64_t all_tokens) {
  const int64_t tokens = std::min(all_tokens, kPassTokens);
  const int64_t uses = tokens * (shape.top_k + (shape.shared_width > 0 ? 1 : 0));
  const int roundings = engine.target.activations == BILLFISH_ACTIVATIONS_FP8 ? kRoundings : 1;
  const size_t packed_stride = engine.packed_bytes(std::max({shape.hidden, shape.width, shape.shared_width}));
  WorkspaceCutter cutter(workspace);
  return {.inputs = cutter.take<float>(roundings * tokens * shape.hidden),
          .outputs = cutter.take<float>(tokens * shape.hidden),
          .ends = cutter.take<int32_t>(shape.experts),
          .uses = cutter.take<Use>(uses),
          .tiles = cutter.take<Tile>(std::min<int64_t>(uses, shape.experts + 1) + uses / kTileInputs),
          .input_rows = cutter.take<float*>(uses),
          .gated_rows = cutter.take<float*>(uses),
          .gated = cutter.take<float>(tokens * (shape.top_k * shape.width + shape.shared_width)),
          .packed = cutter.take<uint8_t>(uses * packed_stride + kPackedSlackBytes),
          .packed_stride = packed_stride,
          .bytes = cutter.bytes()};
}

struct ExpertLayouts {
  PanelLayout gate_up;
  PanelLayout down;
};

// Up to kPassTokens tokens of a call, for a layer with no latent width. `addend` is null, or has a dense row
// for each token that is added to its output.
class Pass {
 public:
  Pass(const Engine& engine, const ExpertsShape& shape, const Call& call, const Routing& routing,
       int64_t first_token, const uint16_t* addend = nullptr)
      : engine_(engine),
        shape_(shape),
        call_(call),
        routing_(routing),
        scratch_(cut_scratch(call.workspace, engine, shape, call.tokens)),
        addend_(addend),
        routed_{{gate_up_of(shape), engine.placement}, {down_of(shape), engine.placement}},
        // Without a shared expert, its encoding may be anything.
        shared_(shape.shared_width == 0 ? routed_
                                        : ExpertLayouts{{shared_gate_up_of(shape), engine.placement},
                                                        {shared_down_of(shape), engine.placement}}),
        first_token_(first_token),
        tokens_(static_cast<int32_t>(std::min(kPassTokens, call.tokens - first_token))),
        free_gated_(scratch_.gated) {}

  void run(const PreparedExperts& weights) {
    plan(weights);
    const int threads = threads_for(3 * shape_.hidden * (free_gated_ - scratch_.gated));
    const int64_t gate_up_slices = slices_of(routed_.gate_up, threads);
    const int64_t down_slices = slices_of(routed_.down, threads);
    with_thread_group(threads, [&](ThreadGroup& thread_group) {
      thread_group.for_each(tokens_, [&](int64_t token) { load_token(static_cast<int32_t>(token)); });
      if (shared_gate_ != nullptr) {
        thread_group.for_each(ceil_div(tokens_, kTileInputs),
                              [&](int64_t tile) { weigh_shared_uses(tile * kTileInputs); });
      }
      if (scratch_.packed_stride > 0) {
        thread_group.for_each(uses_, [&](int64_t use) { tile_of(use).gate_up.pack(place_of(use)); });
      }
      thread_group.for_each(gate_up_slices * tiles_, [&](int64_t item) {
        gate_up(scratch_.tiles[item % tiles_], item / tiles_, gate_up_slices);
      });
      if (scratch_.packed_stride > 0 || engine_.target.activations == BILLFISH_ACTIVATIONS_FP8) {
        thread_group.for_each(uses_, [&](int64_t use) { finish_gated_row(use); });
      }
      thread_group.for_each(down_slices, [&](int64_t item) {
        down({routed_.down.panels, item, down_slices});
      });
    });
  }

 private:
  void plan(const PreparedExperts& weights) {
    sort_slots(routing_);
    for (int32_t expert = 0; expert < shape_.experts; ++expert) {
      const size_t offset = expert * weights.expert_bytes;
      add_tiles(routed_, weights.gate_up + offset, weights.down + offset, scratch_.ends[expert] - uses_);
    }
    routed_uses_ = uses_;
    if (shape_.shared_width == 0) return;
    shared_gate_ = weights.shared_gate;
    if (shared_gate_ != nullptr) roundings_.set(static_cast<size_t>(Rounding::kNone));
    for (int32_t token = 0; token < tokens_; ++token) scratch_.uses[uses_ + token] = {token, 1};
    add_tiles(shared_, weights.shared_gate_up, weights.shared_down, tokens_);
  }

  // A counting sort.
  void sort_slots(const Routing& routing) const {
    const int64_t first_slot = first_token_ * shape_.top_k;
    const int32_t slots = tokens_ * shape_.top_k;
    int32_t* ends = scratch_.ends;
    std::fill_n(ends, shape_.experts, 0);
    for (int32_t slot = 0; slot < slots; ++slot) {
      const int expert = expert_of_slot(routing, shape_.experts, first_slot + slot);
      if (expert >= 0) ++ends[expert];
    }
    for (int32_t expert = 0, start = 0; expert < shape_.experts; ++expert) {
      start += std::exchange(ends[expert], start);
    }
    for (int32_t slot = 0; slot < slots; ++slot) {
      const int expert = expert_of_slot(routing, shape_.experts, first_slot + slot);
      if (expert < 0) continue;
      scratch_.uses[ends[expert]++] = {slot / shape_.top_k, weight_of_slot(routing, first_slot + slot)};
    }
  }

  // For the next `count` uses.
  void add_tiles(const ExpertLayouts& layouts, const uint8_t* gate_up_weights, const uint8_t* down_weights,
                 int64_t count) {
    const int64_t tiles = ceil_div(count, kTileInputs);
    for (int64_t index = 0; index < tiles; ++index, ++tiles_) {
      const Part part(count, index, tiles);
      const size_t size = part.end - part.first;
      uint8_t* packed = scratch_.packed + uses_ * scratch_.packed_stride;
      const Tile* tile = new (scratch_.tiles + tiles_)
          Tile{{engine_, layouts.gate_up, gate_up_weights, {scratch_.input_rows + uses_, size}, packed},
               {engine_, layouts.down, down_weights, {scratch_.gated_rows + uses_, size}, packed},
               uses_};
      const Rounding rounding = tile->gate_up.rounding();
      roundings_.set(static_cast<size_t>(rounding));
      for (size_t place = 0; place < size; ++place, ++uses_) {
        scratch_.uses[uses_].tile = tiles_;
        scratch_.input_rows[uses_] = input_row(rounding, scratch_.uses[uses_].token);
        scratch_.gated_rows[uses_] = free_gated_;
        free_gated_ += layouts.down.projection.k;
      }
    }
  }

  [[nodiscard]] const Tile& tile_of(int64_t use) const { return scratch_.tiles[scratch_.uses[use].tile]; }
  [[nodiscard]] int place_of(int64_t use) const { return static_cast<int>(use - tile_of(use).first_use); }

  [[nodiscard]] float* input_row(Rounding rounding, int64_t token) const {
    return scratch_.inputs + (static_cast<int64_t>(rounding) * tokens_ + token) * shape_.hidden;
  }

  [[nodiscard]] bool is_padding(int32_t token) const {
    return routing_.skip_padding != 0 && expert_of_slot(routing_, shape_.experts, first_token_ + token) < 0;
  }

  void load_token(int32_t token) const {
    if (is_padding(token)) return;
    for (int number = 0; number < kRoundings; ++number) {
      if (!roundings_[number]) continue;
      const auto rounding = static_cast<Rounding>(number);
      float* row = input_row(rounding, token);
      load_input(call_, engine_.target.dtype, first_token_ + token, shape_.hidden, row);
      round_input(rounding, {row, row + shape_.hidden});
    }
  }

  // For a tile of tokens. It comes before the inputs are packed, so it can borrow their space.
  void weigh_shared_uses(int64_t first) const {
    const PanelLayout layout(shared_gate_of(shape_), engine_.placement);
    const int count = static_cast<int>(std::min<int64_t>(kTileInputs, tokens_ - first));
    std::array<float*, kTileInputs> rows{};
    for (int place = 0; place < count; ++place) rows[place] = input_row(Rounding::kNone, first + place);
    const TileProduct product(engine_, layout, shared_gate_, std::span(rows).first(count),
                              scratch_.packed + first * scratch_.packed_stride);
    for (int place = 0; place < count; ++place) product.pack(place);
    TileSums logits;
    product.multiply(0, logits);
    for (int place = 0; place < count; ++place)
      scratch_.uses[routed_uses_ + first + place].weight = 1 / (1 + std::exp(-logits[place][0]));
  }

  [[nodiscard]] bool weighs_input(int64_t use) const {
    return shape_.weights_on_input != 0 && use < routed_uses_;
  }
  [[nodiscard]] float output_weight(int64_t use) const {
    return weighs_input(use) ? 1 : scratch_.uses[use].weight;
  }

  void gate_up(const Tile& tile, int64_t slice, int64_t slices) const {
    const Activation activation = activation_of(shape_, tile.first_use >= routed_uses_);
    const PanelLayout& layout = tile.gate_up.layout();
    const int64_t width = layout.projection.features;
    const Part panels(layout.panels, slice, slices);
    TileSums sums;
    for (int64_t panel = panels.first; panel < panels.end; ++panel) {
      tile.gate_up.multiply(panel, sums);
      // Such experts have no bias, so this is the same as weighting the input.
      for (int place = 0; weighs_input(tile.first_use) && place < tile.gate_up.inputs(); ++place) {
        for (float& sum : sums[place]) sum *= scratch_.uses[tile.first_use + place].weight;
      }
      const int64_t first = panel * layout.panel_features;
      engine_.kernel.gate(activation, std::span(sums).first(tile.gate_up.inputs()),
                          static_cast<int>(std::min<int64_t>(layout.panel_features, width - first)),
                          tile.down.row(0) + first, width);
    }
  }

  void finish_gated_row(int64_t use) const {
    const TileProduct& product = tile_of(use).down;
    float* row = scratch_.gated_rows[use];
    round_gated(product.rounding(), {row, row + product.layout().projection.k}, output_weight(use));
    product.pack(place_of(use));
  }

  // The slice's sums lie together, as [token, column], where one thread's cache can hold them.
  void down(const Part& panels) const {
    const int64_t first_column = panels.first * kPanelRows;
    const int64_t columns = std::min(panels.end * kPanelRows, shape_.hidden) - first_column;
    float* outputs = scratch_.outputs + first_column * tokens_;
    std::fill_n(outputs, tokens_ * columns, 0.0F);
    for (int64_t index = 0; addend_ != nullptr && index < tokens_ * columns; ++index) {
      outputs[index] = load_float(addend_ + index / columns * shape_.hidden + first_column,
                                  engine_.target.dtype, index % columns);
    }
    TileSums sums;
    for (const Tile& tile : std::span(scratch_.tiles, tiles_)) {
      for (int64_t column = 0; column < columns; column += kPanelRows) {
        tile.down.multiply(panels.first + column / kPanelRows, sums);
        const int64_t rows = std::min<int64_t>(kPanelRows, columns - column);
        for (int place = 0; place < tile.down.inputs(); ++place) {
          const float weight = output_weight(tile.first_use + place);
          float* output = outputs + scratch_.uses[tile.first_use + place].token * columns + column;
          for (int64_t row = 0; row < rows; ++row) output[row] += weight * sums[place][row];
        }
      }
    }
    for (int32_t token = 0; token < tokens_; ++token) {
      if (is_padding(token)) continue;
      store_output(call_, engine_.target.dtype, first_token_ + token, first_column, columns,
                   outputs + token * columns);
    }
  }

  const Engine& engine_;
  const ExpertsShape& shape_;
  const Call& call_;
  const Routing& routing_;
  Scratch scratch_;
  const uint16_t* addend_;
  const uint8_t* shared_gate_ = nullptr;
  ExpertLayouts routed_;
  ExpertLayouts shared_;
  int64_t first_token_;
  int32_t tokens_;
  // What plan() has laid out.
  int64_t uses_ = 0;
  int64_t routed_uses_ = 0;
  int32_t tiles_ = 0;
  float* free_gated_;
  std::bitset<kRoundings> roundings_;
};

// With a latent width, the routed experts are a layer of their own between two linear layers, and the shared
// expert is another.
class LatentLayer {
 public:
  LatentLayer(const Engine& engine, const ExpertsShape& shape, void* workspace, int64_t all_tokens)
      : engine_(engine), shape_(shape), routed_(shape), shared_(shape) {
    routed_.hidden = shape.latent;
    routed_.shared_width = 0;
    shared_.experts = shared_.top_k = 0;
    routed_.latent = shared_.latent = 0;
    const int64_t tokens = std::min(all_tokens, kPassTokens);
    WorkspaceCutter cutter(workspace);
    latent_ = cutter.take<uint16_t>(tokens * shape.latent);
    routed_outputs_ = cutter.take<uint16_t>(shape.shared_width > 0 ? tokens * shape.hidden : 0);
    workspace_ = cutter.take<uint8_t>(std::max({linear_workspace_bytes(engine, latent_in_of(shape), tokens),
                                                linear_workspace_bytes(engine, latent_out_of(shape), tokens),
                                                cut_scratch(nullptr, engine, routed_, tokens).bytes,
                                                cut_scratch(nullptr, engine, shared_, tokens).bytes}));
    bytes_ = cutter.bytes();
  }

  [[nodiscard]] size_t workspace_bytes() const { return bytes_; }

  void run_pass(const PreparedExperts& weights, const Call& whole, Routing routing, int64_t first) const {
    Call call = whole;
    call.tokens = std::min(kPassTokens, whole.tokens - first);
    call.input = static_cast<const uint8_t*>(whole.input) + first * whole.input_stride;
    call.output = static_cast<uint8_t*>(whole.output) + first * whole.output_stride;
    if (whole.input_scales != nullptr)
      call.input_scales += first * whole.input_scales_stride / dtype_bytes(BILLFISH_F32);
    call.workspace = workspace_;
    const int64_t slot = first * shape_.top_k;
    routing.ids = static_cast<const uint8_t*>(routing.ids) + slot * dtype_bytes(routing.ids_dtype);
    routing.weights =
        static_cast<const uint8_t*>(routing.weights) + slot * dtype_bytes(routing.weights_dtype);

    Call step = call;
    step.output = latent_;
    step.output_stride = shape_.latent * 2;
    run_linear(engine_, latent_in_of(shape_), weights.latent_in, step);
    step.input = latent_;
    step.input_stride = step.output_stride;
    step.input_scales = nullptr;
    Pass(engine_, routed_, step, routing, 0).run(weights);
    const bool has_shared = shape_.shared_width > 0;
    step.output = has_shared ? routed_outputs_ : call.output;
    step.output_stride = has_shared ? shape_.hidden * 2 : call.output_stride;
    run_linear(engine_, latent_out_of(shape_), weights.latent_out, step);
    if (has_shared) Pass(engine_, shared_, call, routing, 0, routed_outputs_).run(weights);
  }

 private:
  const Engine& engine_;
  const ExpertsShape& shape_;
  ExpertsShape routed_;
  ExpertsShape shared_;
  uint16_t* latent_;
  uint16_t* routed_outputs_;
  uint8_t* workspace_;  // of each step in turn
  size_t bytes_;
};

Placement placement_of(const Target& target) {
  return target.weights_in_place ? Placement::kInPlace : Placement::kCopied;
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Kernel& kernel) : kernel_(kernel) {}

  [[nodiscard]] const char* name() const override { return kernel_.name; }

  [[nodiscard]] std::optional<std::string> unsupported(const Target& target,
                                                       const Projection& /*projection*/) const override {
    if (target.device.kind != BILLFISH_CPU) return "it runs on CPUs only";
    if (const char* missing = kernel_.missing()) return fmt::format("it needs {}", missing);
    return std::nullopt;
  }

  [[nodiscard]] int layout_variant(const Target& target, const Projection& /*projection*/) const override {
    return static_cast<int>(placement_of(target));
  }

  [[nodiscard]] size_t prepared_bytes(const Target& target, const Projection& projection) const override {
    return PanelLayout(projection, placement_of(target)).bytes();
  }

  void check_weights(const Target& /*target*/, const Projection& projection,
                     std::span<const PackParams> batch, billfish_memory /*memory*/,
                     void* /*stream*/) const override {
    for (const PackParams& params : batch) check_host_weights(projection, params);
  }

  int prepare(const Target& target, const Projection& projection, std::span<const PackParams> batch,
              billfish_memory /*memory*/, void* /*stream*/) const override {
    const PanelLayout layout(projection, placement_of(target));
    int exact = 0;
    for (const PackParams& params : batch) {
      pack_panels(layout, params, target.activations);
      const PanelTrailer& trailer = layout.trailer(params.prepared);
      if (trailer.rounding == Rounding::kNone && !trailer.shortcuts.int8) exact += projection.gated ? 2 : 1;
    }
    return target.activations == BILLFISH_ACTIVATIONS_EXACT ? 0 : exact;
  }

  void export_weights(const Target& target, const Projection& projection, std::span<const UnpackParams> batch,
                      void* /*stream*/) const override {
    for (const UnpackParams& params : batch) unpack_panels({projection, placement_of(target)}, params);
  }

  [[nodiscard]] size_t workspace_bytes(const Target& target, const ExpertsShape& shape,
                                       int64_t tokens) const override {
    const Engine engine = engine_for(target);
    return shape.latent > 0 ? LatentLayer(engine, shape, nullptr, tokens).workspace_bytes()
                            : cut_scratch(nullptr, engine, shape, tokens).bytes;
  }

  void run(const Target& target, const ExpertsShape& shape, const PreparedExperts& weights, const Call& call,
           const Routing& routing) const override {
    const Engine engine = engine_for(target);
    for (int64_t first = 0; first < call.tokens; first += kPassTokens) {
      if (shape.latent > 0) {
        LatentLayer(engine, shape, call.workspace, call.tokens).run_pass(weights, call, routing, first);
      } else {
        Pass(engine, shape, call, routing, first).run(weights);
      }
    }
  }

  [[nodiscard]] size_t workspace_bytes(const Target& target, const LinearShape& shape,
                                       int64_t tokens) const override {
    return linear_workspace_bytes(engine_for(target), shape, tokens);
  }

  void run(const Target& target, const LinearShape& shape, const uint8_t* weights,
           const Call& call) const override {
    run_linear(engine_for(target), shape, weights, call);
  }

 private:
  [[nodiscard]] Engine engine_for(const Target& target) const {
    return {kernel_, target, placement_of(target)};
  }

  Kernel kernel_;
};

}  // namespace

// The list is never destroyed, since a caller's layer may outlive this library's statics.
std::span<const Backend* const> backends() {
  static const auto* const list = [] {
    auto* all = new std::vector<const Backend*>;
    for (const Kernel& kernel : built_kernels()) all->push_back(new CpuBackend(kernel));
    return all;
  }();
  return *list;
}

}  // namespace billfish::cpu
