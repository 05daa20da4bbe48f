// The launches that make a layer on a GPU, and the workspace between them.
#include <algorithm>
#include <utility>

#include "core/workspace.hpp"
#include "ops/moe/planned_gemm.hpp"
#include "ops/moe/sort.hpp"
#include "ops/quantize/op.hpp"

namespace billfish::cuda {
namespace {

// The order of a call's launches under PDL. They come in stages, and those of a stage do not depend on one
// another. The first of a stage waits for the stage before, and only then lets the others start.
class Stages {
 public:
  // What the next launch has to wait for.
  Pdl next() {
    if (is_open_) return Pdl::kNothing;
    is_open_ = true;
    return knows_weights_ ? Pdl::kInput : Pdl::kEverything;
  }

  // A GEMM can load weights early once this call has waited for the caller's work, but not while the stage
  // before it is still deciding which experts it serves.
  void end(bool sorts_slots = false) {
    if (is_open_) knows_weights_ = !sorts_slots;
    is_open_ = false;
  }

 private:
  bool is_open_ = false;
  bool knows_weights_ = false;
};

// Space for what an A8 GEMM reads in place of the caller's rows. For any other GEMM the params have no rows.
ActivationsParams cut_quantized(WorkspaceCutter& cutter, const ops::Gemm::Layout& layout,
                                const Projection& projection, int64_t rows, DType dtype) {
  if (layout.packing == Packing::kExact) return {};
  const Rounding rounding = layout.rounding;
  const auto stride = static_cast<uint32_t>(round_up(projection.k, kScaleGroup));
  const uint32_t scales = stride / kScaleGroup;
  // A matrix whose scales cannot be fused into 8-bit weights multiplies bf16.
  const bool may_not_fuse = is_fused(rounding);
  return {.rows = static_cast<int>(rows),
          .k = static_cast<int>(projection.k),
          .rounding = rounding,
          .output = {cutter.take<uint8_t>(rows * stride), cutter.take<float>(rows * scales), stride,
                     static_cast<int>(stride), scales, 1},
          .bf16_copy =
              may_not_fuse && dtype == BILLFISH_F16 ? cutter.take<uint16_t>(rows * projection.k) : nullptr};
}

// Space for the sums of a dense GEMM that splits k.
size_t split_floats(const GpuBackend& backend, const Target& target, const Projection& projection,
                    int64_t tokens) {
  return split_bytes(target.device, {.projection = projection,
                                     .slots = tokens,
                                     .experts = 1,
                                     .dense = true,
                                     .packing = backend.layout_for(target, projection.encoding).packing,
                                     .batch_invariant = target.batch_invariant}) /
         sizeof(float);
}

struct Scratch {
  int* work_counters;
  int* arrivals;
  int* grouped_slots;
  TokenTile* tiles;
  uint16_t* gated;         // [slots, width]
  uint16_t* slot_outputs;  // [slots, hidden]
  uint16_t* shared_gated;
  uint16_t* shared_outputs;
  float* shared_splits;  // for each of its GEMMs in turn
  ActivationsParams quantized_input;
  ActivationsParams quantized_gated;
  ActivationsParams quantized_shared_input;
  ActivationsParams quantized_shared_gated;
  size_t bytes;
};

Scratch cut_scratch(void* workspace, const GpuBackend& backend, const Target& target,
                    const ExpertsShape& shape, int64_t tokens) {
  const int64_t slots = tokens * shape.top_k;
  WorkspaceCutter cutter(workspace);
  const auto quantized = [&](const Projection& projection, int64_t rows, DType dtype) {
    return cut_quantized(cutter, backend.layout_for(target, projection.encoding), projection, rows, dtype);
  };
  Scratch scratch{.work_counters = cutter.take<int>(kWorkCounters),
                  .arrivals = cutter.take<int>(ceil_div(shape.hidden, kRowBlockRows)),
                  .grouped_slots = cutter.take<int>(slots),
                  .tiles = cutter.take<TokenTile>(max_tiles(slots, shape.experts, kTokenGroup)),
                  .gated = cutter.take<uint16_t>(slots * shape.width),
                  .slot_outputs = cutter.take<uint16_t>(slots * shape.hidden),
                  .quantized_input = quantized(gate_up_of(shape), tokens, target.dtype),
                  .quantized_gated = quantized(down_of(shape), slots, BILLFISH_BF16)};
  if (shape.shared_width > 0) {
    scratch.shared_gated = cutter.take<uint16_t>(tokens * shape.shared_width);
    scratch.shared_outputs = cutter.take<uint16_t>(tokens * shape.hidden);
    scratch.shared_splits =
        cutter.take<float>(std::max(split_floats(backend, target, shared_gate_up_of(shape), tokens),
                                    split_floats(backend, target, shared_down_of(shape), tokens)));
    scratch.quantized_shared_input = quantized(shared_gate_up_of(shape), tokens, target.dtype);
    scratch.quantized_shared_gated = quantized(shared_down_of(shape), tokens, BILLFISH_BF16);
  }
  scratch.bytes = cutter.bytes();
  return scratch;
}

// The two GEMMs of the routed experts, or of the shared one.
struct FeedForward {
  PlannedGemm gate_up;
  PlannedGemm down;

  void connect(const ExpertsShape& shape, const Call& call, uint16_t* gated, void* outputs,
               int64_t outputs_stride) {
    const int64_t gated_stride = int64_t{down.arguments().k} * 2;
    gate_up.connect(call.input, call.input_stride, gated, gated_stride);
    gate_up.arguments().gating = gating_of(shape);
    down.connect(gated, gated_stride, outputs, outputs_stride);
  }
};

FeedForward plan_feed_forward(const GpuBackend& backend, const Target& target, const GemmParams& gate_up,
                              const Projection& down, const uint8_t* gate_up_weights,
                              const uint8_t* down_weights) {
  const WeightsAfterHeader after_header{gate_up_weights,
                                        layout_hash(backend, target, std::array{gate_up.projection, down})};
  return {{backend, target, gate_up, gate_up_weights, after_header},
          {backend,
           target,
           {down, gate_up.slots, gate_up.experts, gate_up.dense, true},
           down_weights,
           after_header}};
}

// Returns the sort that has to be launched, if any.
std::optional<SortArguments> route_slots(FeedForward& routed, const ExpertsShape& shape, size_t expert_bytes,
                                         const Routing& routing, int slots, const Scratch& scratch) {
  const bool grouped = slots > kMaxUngroupedSlots;
  const int tile_tokens = std::min(routed.gate_up.tile().tokens, routed.down.tile().tokens);
  const int tile_count = grouped ? static_cast<int>(max_tiles(slots, shape.experts, tile_tokens)) : slots;
  int* work_counters = scratch.work_counters;
  for (GemmArguments* gemm : {&routed.gate_up.arguments(), &routed.down.arguments()}) {
    gemm->slots = slots;
    gemm->expert_bytes = expert_bytes;
    gemm->source = grouped ? TileSource::kGrouped : TileSource::kUngrouped;
    gemm->tile_count = tile_count;
    gemm->tiles = scratch.tiles;
    gemm->grouped_slots = scratch.grouped_slots;
    gemm->routing = routing;
    gemm->experts = shape.experts;
    gemm->work_counter = grouped ? work_counters++ : nullptr;
  }
  routed.gate_up.arguments().slots_per_input_row = shape.top_k;
  routed.down.arguments().weighted = true;
  if (!grouped) return std::nullopt;
  return SortArguments{routing,    shape.experts,         slots,         tile_tokens,
                       tile_count, scratch.grouped_slots, scratch.tiles, scratch.work_counters};
}

// Gives the sum to the down projections, if they can take it.
bool fuse_sum(FeedForward& routed, std::optional<FeedForward>& shared, const CombineArguments& sum,
              int* arrivals) {
  if (routed.down.arguments().source != TileSource::kUngrouped || !routed.down.tile().can_sum) return false;
  if (shared && !shared->down.tile().can_sum) return false;
  for (PlannedGemm* gemm : {&routed.gate_up, &routed.down, shared ? &shared->down : &routed.down}) {
    gemm->arguments().arrivals = arrivals;
    gemm->arguments().sum = sum;
  }
  return true;
}

// Whether the GEMM that would read these rows can read a caller's e4m3 instead.
bool takes_e4m3(const ActivationsParams& params) {
  return params.rows > 0 && params.rounding == Rounding::kGroups && params.k % kScaleGroup == 0;
}

// Takes `prefetch` if there is anything to launch.
void quantize(const Stream& stream, DType dtype, const ActivationsParams& first,
              const ActivationsParams& second, Stages& stages, Prefetch& prefetch) {
  if (first.rows > 0 || second.rows > 0)
    launch_quantize(stream, dtype, first, second, stages.next(), std::exchange(prefetch, {}));
}

// One stage: a GEMM of the routed experts, and beside it the shared expert's.
void launch_pair(const Stream& stream, PlannedGemm& routed, PlannedGemm* shared, bool shared_first,
                 Stages& stages, Prefetch& prefetch) {
  if (shared != nullptr && routed.can_launch_with(*shared, stream.device)) {
    routed.launch_with(*shared, stream, stages.next());
  } else {
    if (shared != nullptr && shared_first) shared->launch(stream, stages.next(), std::exchange(prefetch, {}));
    routed.launch(stream, stages.next(), prefetch);
    if (shared != nullptr && !shared_first) shared->launch(stream, stages.next());
  }
  prefetch = {};
  stages.end();
}

}  // namespace

size_t GpuBackend::workspace_bytes(const Target& target, const ExpertsShape& shape, int64_t tokens) const {
  return cut_scratch(nullptr, *this, target, shape, tokens).bytes;
}

void GpuBackend::run(const Target& target, const ExpertsShape& shape, const PreparedExperts& weights,
                     const Call& given, const Routing& routing) const {
  const Stream stream{target.device, given.stream};
  const Scratch scratch = cut_scratch(given.workspace, *this, target, shape, given.tokens);
  const bool reads_e4m3 =
      given.input_scales != nullptr && shape.shared_width == 0 && takes_e4m3(scratch.quantized_input);
  const int64_t row_bytes = shape.hidden * 2;
  Call call = given;
  if (given.input_scales != nullptr && !reads_e4m3) {
    // Nothing is written there until the input has been read.
    launch_widen(stream, target.dtype,
                 {given, routing, shape.experts, static_cast<int>(shape.hidden), scratch.slot_outputs});
    call.input = scratch.slot_outputs;
    call.input_stride = row_bytes;
  }

  const auto slots = static_cast<int>(call.tokens * shape.top_k);
  const int expected = routing.expected_slots > 0 ? std::min(routing.expected_slots, slots) : slots;
  FeedForward routed = plan_feed_forward(*this, target, {gate_up_of(shape), expected, shape.experts},
                                         down_of(shape), weights.gate_up, weights.down);
  // A row with padding beside it has one slot, and so nothing to sum.
  const bool has_sum = routing.skip_padding == 0;
  routed.connect(shape, call, scratch.gated, has_sum ? scratch.slot_outputs : call.output,
                 has_sum ? row_bytes : call.output_stride);
  if (reads_e4m3) routed.gate_up.read_e4m3(call);
  std::optional<FeedForward> shared;
  if (shape.shared_width > 0) {
    shared = plan_feed_forward(*this, target, {shared_gate_up_of(shape), call.tokens, 1, true},
                               shared_down_of(shape), weights.shared_gate_up, weights.shared_down);
    shared->connect(shape, call, scratch.shared_gated, scratch.shared_outputs, row_bytes);
    for (PlannedGemm* gemm : {&shared->gate_up, &shared->down}) gemm->keep_splits_in(scratch.shared_splits);
  }
  std::optional<SortArguments> sort =
      route_slots(routed, shape, weights.expert_bytes, routing, slots, scratch);
  const CombineArguments sum{routing,
                             shape.experts,
                             static_cast<int>(call.tokens),
                             shape.top_k,
                             static_cast<int>(shape.hidden),
                             scratch.slot_outputs,
                             scratch.shared_outputs,
                             static_cast<uint8_t*>(call.output),
                             call.output_stride};
  const bool combines = has_sum && !fuse_sum(routed, shared, sum, scratch.arrivals);

  Prefetch prefetch = shared && !sort ? shared->gate_up.early_weights(target.device) : Prefetch{};
  const ActivationsParams routed_input =
      routed.gate_up.read_quantized(reads_e4m3 ? ActivationsParams{} : scratch.quantized_input);
  const ActivationsParams shared_input =
      shared ? shared->gate_up.read_quantized(scratch.quantized_shared_input) : ActivationsParams{};
  Stages stages;
  quantize(stream, target.dtype, routed_input, shared_input, stages, prefetch);
  if (sort) {
    sort->pdl = stages.next();
    launch_sort(stream, *sort);
    if (expected >= shape.experts && !shared) prefetch = routed.gate_up.first_experts_weights(target.device);
  }
  stages.end(sort.has_value());
  // The shared expert has the fewest and longest blocks, so in large batches it starts first. In small ones
  // it matters more that the routed experts' weights are already on their way.
  launch_pair(stream, routed.gate_up, shared ? &shared->gate_up : nullptr,
              sort || routed_input.rows + shared_input.rows == 0, stages, prefetch);
  quantize(stream, BILLFISH_BF16, routed.down.read_quantized(scratch.quantized_gated),
           shared ? shared->down.read_quantized(scratch.quantized_shared_gated) : ActivationsParams{}, stages,
           prefetch);
  stages.end();
  launch_pair(stream, routed.down, shared ? &shared->down : nullptr, sort.has_value(), stages, prefetch);
  if (combines) launch_combine(stream, target.dtype, sum);
}

size_t GpuBackend::workspace_bytes(const Target& target, const LinearShape& shape, int64_t tokens) const {
  WorkspaceCutter cutter(nullptr);
  cut_quantized(cutter, layout_for(target, shape.encoding), projection_of(shape), tokens, target.dtype);
  cutter.take<float>(split_floats(*this, target, projection_of(shape), tokens));
  return cutter.bytes();
}

void GpuBackend::run(const Target& target, const LinearShape& shape, const uint8_t* weights,
                     const Call& call) const {
  const Stream stream{target.device, call.stream};
  WorkspaceCutter cutter(call.workspace);
  const Projection projection = projection_of(shape);
  PlannedGemm gemm(*this, target, projection, call.tokens, weights);
  gemm.connect(call.input, call.input_stride, call.output, call.output_stride);
  const ActivationsParams params =
      cut_quantized(cutter, layout_for(target, shape.encoding), projection, call.tokens, target.dtype);
  gemm.keep_splits_in(cutter.take<float>(split_floats(*this, target, projection, call.tokens)));
  Prefetch prefetch = gemm.early_weights(target.device);
  Stages stages;
  quantize(stream, target.dtype, gemm.read_quantized(params), {}, stages, prefetch);
  stages.end();
  gemm.launch(stream, stages.next(), prefetch);
}

}  // namespace billfish::cuda
