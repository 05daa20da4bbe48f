#include "cuda/sm80/backend.hpp"

#include <algorithm>
#include <vector>

#include "cuda/combine.hpp"
#include "cuda/prepare.hpp"
#include "cuda/sm80/plan.hpp"
#include "cuda/sm80/tiles.hpp"
#include "layer/error.hpp"
#include "layer/workspace.hpp"

namespace billfish::cuda::sm80 {
namespace {

struct Scratch {
  int* grouped_slots;
  TokenTile* tiles;
  uint16_t* gated;         // [slots, width]
  uint16_t* slot_outputs;  // [slots, hidden]
  uint16_t* shared_gated;
  uint16_t* shared_outputs;
  size_t bytes;
};

Scratch cut_scratch(void* workspace, const ExpertsShape& shape, int64_t tokens) {
  const int64_t slots = tokens * shape.top_k;
  WorkspaceCutter cutter(workspace);
  return {.grouped_slots = cutter.take<int>(slots),
          .tiles = cutter.take<TokenTile>(max_tiles(slots, shape.experts, kTokenGroup)),
          .gated = cutter.take<uint16_t>(slots * shape.width),
          .slot_outputs = cutter.take<uint16_t>(slots * shape.hidden),
          .shared_gated = cutter.take<uint16_t>(tokens * shape.shared_width),
          .shared_outputs = shape.shared_width > 0 ? cutter.take<uint16_t>(tokens * shape.hidden) : nullptr,
          .bytes = cutter.bytes()};
}

// Rows of 16-bit values.
template <typename Pointer>
struct Rows {
  Pointer* data;
  int64_t stride;
};

// The GEMMs that share one division of slots into tiles.
class TiledGemms {
 public:
  TiledGemms(const Queue& queue, DType dtype, size_t tile, int64_t slots)
      : queue_(queue), dtype_(dtype), tile_(tile) {
    common_.source = TileSource::kDense;
    common_.slots = static_cast<int>(slots);
    common_.tile_count = ceil_div(common_.slots, kTiles[tile].shape.tokens);
  }

  void group_by_expert(const Routing& routing, int experts, size_t expert_bytes, const Scratch& scratch) {
    common_.routing = routing;
    common_.experts = experts;
    common_.expert_bytes = expert_bytes;
    if (common_.slots <= kMaxUngroupedSlots) {
      common_.source = TileSource::kUngrouped;
      common_.tile_count = common_.slots;
      return;
    }
    const int tile_tokens = kTiles[tile_].shape.tokens;
    common_.source = TileSource::kGrouped;
    common_.tile_count = static_cast<int>(max_tiles(common_.slots, experts, tile_tokens));
    common_.tiles = scratch.tiles;
    common_.grouped_slots = scratch.grouped_slots;
    launch_grouping(queue_, {routing, experts, common_.slots, tile_tokens, common_.tile_count,
                             scratch.grouped_slots, scratch.tiles});
  }

  void gate_up(const Projection& projection, const uint8_t* weights, const Gating& gating,
               Rows<const void> input, int slots_per_input_row, uint16_t* output,
               Dependence dependence) const {
    GemmArguments gemm = describe(projection, weights, input, {output, projection.features * 2}, dependence);
    gemm.gating = gating;
    gemm.slots_per_input_row = slots_per_input_row;
    launch(projection.encoding.format, gemm);
  }

  void linear(const Projection& projection, const uint8_t* weights, Rows<const void> input, Rows<void> output,
              Dependence dependence) const {
    GemmArguments gemm = describe(projection, weights, input, output, dependence);
    gemm.weighted = gemm.source != TileSource::kDense;
    launch(projection.encoding.format, gemm);
  }

 private:
  [[nodiscard]] GemmArguments describe(const Projection& projection, const uint8_t* weights,
                                       Rows<const void> input, Rows<void> output,
                                       Dependence dependence) const {
    if (input.stride > UINT32_MAX) {
      fail(BILLFISH_UNSUPPORTED, "input_stride is {} bytes, and on a GPU the limit is {}", input.stride,
           UINT32_MAX);
    }
    GemmArguments gemm = common_;
    gemm.weights = weights;
    gemm.layout = slab_layout(projection);
    gemm.k = static_cast<int>(projection.k);
    gemm.gated = projection.gated;
    gemm.input = static_cast<const uint8_t*>(input.data);
    gemm.input_stride = static_cast<uint32_t>(input.stride);
    gemm.slots_per_input_row = 1;
    gemm.output = static_cast<uint8_t*>(output.data);
    gemm.output_stride = output.stride;
    gemm.dependence = dependence;
    return gemm;
  }

  void launch(billfish_format format, const GemmArguments& gemm) const {
    const bool bf16 = dtype_ == BILLFISH_BF16;
    if (format == BILLFISH_MXFP4) {
      (bf16 ? launch_gemm<BILLFISH_MXFP4, BILLFISH_BF16>
            : launch_gemm<BILLFISH_MXFP4, BILLFISH_F16>)(queue_, tile_, gemm);
    } else {
      (bf16 ? launch_gemm<BILLFISH_FP8_BLOCK, BILLFISH_BF16>
            : launch_gemm<BILLFISH_FP8_BLOCK, BILLFISH_F16>)(queue_, tile_, gemm);
    }
  }

  const Queue& queue_;
  DType dtype_;
  size_t tile_;
  GemmArguments common_{};
};

// Machine code also runs on later cards of the same major version.
bool has_machine_code(int architecture) {
  constexpr std::array kBuilt{BILLFISH_ARCHITECTURES};
  return std::ranges::any_of(
      kBuilt, [=](int built) { return built / 10 == architecture / 10 && built <= architecture; });
}

class Sm80Backend final : public Backend {
 public:
  explicit Sm80Backend(std::optional<size_t> forced_tile) : forced_tile_(forced_tile) {}

  [[nodiscard]] const char* name() const override {
    return forced_tile_ ? kTiles[*forced_tile_].name : "sm80";
  }

  [[nodiscard]] std::optional<std::string> refusal(const Target& target,
                                                   const Projection& /*projection*/) const override {
    const Device& device = target.device;
    if (device.kind != BILLFISH_CUDA) return "it runs on NVIDIA GPUs only";
    if (device.architecture < 80)
      return fmt::format("it needs SM80 or later, and {} is SM{}", device.name, device.architecture);
    if (!has_machine_code(device.architecture))
      return fmt::format("this build has no machine code for SM{}", device.architecture);
    if (device.shared_bytes_per_block < kSharedLimit) {
      return fmt::format("it needs {} bytes of shared memory, and {} has {}", kSharedLimit, device.name,
                         device.shared_bytes_per_block);
    }
    if (target.activations != BILLFISH_ACTIVATIONS_EXACT) {
      return fmt::format("it takes exact activations only, not {}",
                         target.activations == BILLFISH_ACTIVATIONS_FP8 ? "fp8" : "int8");
    }
    return std::nullopt;
  }

  [[nodiscard]] size_t prepared_bytes(const Target& /*target*/, const Projection& projection) const override {
    return slab_layout(projection).bytes;
  }

  void check_weights(const Target& target, const Projection& projection, std::span<const PrepareJob> jobs,
                     billfish_memory memory, void* stream) const override {
    cuda::check_weights({target.device, stream}, projection, jobs, memory);
  }

  int prepare(const Target& target, const Projection& projection, std::span<const PrepareJob> jobs,
              billfish_memory memory, void* stream) const override {
    prepare_slabs({target.device, stream}, projection, jobs, memory);
    return 0;
  }

  [[nodiscard]] size_t workspace_bytes(const Target& /*target*/, const ExpertsShape& shape,
                                       int64_t tokens) const override {
    return cut_scratch(nullptr, shape, tokens).bytes;
  }

  void run(const Target& target, const ExpertsShape& shape, const PreparedExperts& weights, const Call& call,
           const Routing& routing) const override {
    const Queue queue{target.device, call.stream};
    const Scratch scratch = cut_scratch(call.workspace, shape, call.tokens);
    const Gating gating = gating_of(shape);
    const Rows<const void> input{call.input, call.input_stride};
    const bool has_shared = shape.shared_width > 0;
    const TiledGemms shared = tiled(queue, target, call.tokens, 1);
    TiledGemms routed = tiled(queue, target, call.tokens * shape.top_k, shape.experts);

    // In this order, each of the shared expert's GEMMs overlaps one of the routed experts'.
    routed.group_by_expert(routing, shape.experts, weights.expert_bytes, scratch);
    if (has_shared) {
      shared.gate_up(shared_gate_up_of(shape), weights.shared_gate_up, gating, input, 1, scratch.shared_gated,
                     Dependence::kEverything);
    }
    routed.gate_up(gate_up_of(shape), weights.gate_up, gating, input, shape.top_k, scratch.gated,
                   has_shared ? Dependence::kNothing : Dependence::kEverything);
    routed.linear(down_of(shape), weights.down, {scratch.gated, shape.width * 2},
                  {scratch.slot_outputs, shape.hidden * 2}, Dependence::kInput);
    if (has_shared) {
      shared.linear(shared_down_of(shape), weights.shared_down,
                    {scratch.shared_gated, shape.shared_width * 2},
                    {scratch.shared_outputs, shape.hidden * 2}, Dependence::kNothing);
    }
    launch_combine(queue, target.dtype, call.tokens,
                   {routing, shape.experts, shape.top_k, static_cast<int>(shape.hidden), scratch.slot_outputs,
                    scratch.shared_outputs, static_cast<uint8_t*>(call.output), call.output_stride});
  }

  [[nodiscard]] size_t workspace_bytes(const Target& /*target*/, const LinearShape& /*shape*/,
                                       int64_t /*tokens*/) const override {
    return 0;
  }

  void run(const Target& target, const LinearShape& shape, const uint8_t* weights,
           const Call& call) const override {
    const Queue queue{target.device, call.stream};
    tiled(queue, target, call.tokens, 1)
        .linear(projection_of(shape), weights, {call.input, call.input_stride},
                {call.output, call.output_stride}, Dependence::kEverything);
  }

 private:
  [[nodiscard]] TiledGemms tiled(const Queue& queue, const Target& target, int64_t slots, int experts) const {
    return {queue, target.dtype, forced_tile_.value_or(choose_tile(target.device, slots, experts)), slots};
  }

  std::optional<size_t> forced_tile_;
};

}  // namespace

const Backend& backend() {
  static const Sm80Backend planned(std::nullopt);
  return planned;
}

std::span<const Backend* const> forced_backends() {
  static const auto forced = [] {
    std::vector<Sm80Backend> all;
    for (size_t tile = 0; tile < kTiles.size(); ++tile) all.emplace_back(tile);
    return all;
  }();
  static const auto pointers = [] {
    std::array<const Backend*, kTiles.size()> all{};
    std::ranges::transform(forced, all.begin(), [](const Backend& one) { return &one; });
    return all;
  }();
  return pointers;
}

}  // namespace billfish::cuda::sm80
