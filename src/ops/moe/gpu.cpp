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

// The type of what a GEMM on these weights writes as a gated output, or reads as one.
DType gated_dtype(const GpuBackend& backend, const Target& target, const Projection& projection) {
  return backend.layout_for(target, projection.encoding).packing == Packing::kExact ? target.dtype
                                                                                    : BILLFISH_BF16;
}

// Space for the down GEMM's input. The params have rows if launch_activate has work on it.
ActivateParams cut_gated(WorkspaceCutter& cutter, const GpuBackend& backend, const Target& target,
                         const ExpertsShape& shape, bool shared, int64_t rows) {
  const Projection gate_up = shared ? shared_gate_up_of(shape) : gate_up_of(shape);
  ActivateParams params{
      .width = static_cast<int>(gate_up.features),
      .activation = activation_of(shape, shared),
      .output = cutter.take<uint16_t>(rows * gate_up.features),
      .input_dtype = gated_dtype(backend, target, gate_up),
      .output_dtype = gated_dtype(backend, target, shared ? shared_down_of(shape) : down_of(shape))};
  params.applies = !params.activation.is_swiglu() || (!shared && shape.weights_on_input != 0);
  params.input = params.has_pairs() ? cutter.take<uint16_t>(2 * rows * gate_up.features) : params.output;
  if (params.applies || params.input_dtype != params.output_dtype || (shared && shape.shared_gate != 0))
    params.rows = static_cast<int>(rows);
  return params;
}

struct Scratch {
  int* work_counters;
  int* arrivals;
  int* grouped_slots;
  TokenTile* tiles;
  ActivateParams gated;
  uint16_t* slot_outputs;  // a row for each slot, and at least [tokens, hidden]
  ActivateParams shared_gated;
  uint16_t* shared_outputs;
  float* shared_splits;  // for each of its GEMMs in turn
  ActivationsParams quantized_input;
  ActivationsParams quantized_gated;
  ActivationsParams quantized_shared_input;
  ActivationsParams quantized_shared_gated;
  uint16_t* latent;           // the routed experts' input, and then their sum
  uint8_t* latent_workspace;  // of each of its projections in turn
  size_t bytes;
};

Scratch cut_scratch(void* workspace, const GpuBackend& backend, const Target& target,
                    const ExpertsShape& shape, int64_t tokens) {
  const int64_t slots = tokens * shape.top_k;
  WorkspaceCutter cutter(workspace);
  const auto quantized = [&](const Projection& projection, int64_t rows, DType dtype) {
    return cut_quantized(cutter, backend.layout_for(target, projection.encoding), projection, rows, dtype);
  };
  Scratch scratch{
      .work_counters = cutter.take<int>(kWorkCounters),
      .arrivals = cutter.take<int>(ceil_div(routed_hidden(shape), kRowBlockRows)),
      .grouped_slots = cutter.take<int>(slots),
      .tiles = cutter.take<TokenTile>(max_tiles(slots, shape.experts, kTokenGroup)),
      .gated = cut_gated(cutter, backend, target, shape, false, slots),
      .slot_outputs = cutter.take<uint16_t>(std::max(slots * routed_hidden(shape), tokens * shape.hidden)),
      .quantized_input = quantized(gate_up_of(shape), tokens, target.dtype),
      .quantized_gated = quantized(down_of(shape), slots, BILLFISH_BF16)};
  if (shape.shared_width > 0) {
    scratch.shared_gated = cut_gated(cutter, backend, target, shape, true, tokens);
    scratch.shared_outputs = cutter.take<uint16_t>(tokens * shape.hidden);
    scratch.shared_splits =
        cutter.take<float>(std::max(split_floats(backend, target, shared_gate_up_of(shape), tokens),
                                    split_floats(backend, target, shared_down_of(shape), tokens)));
    scratch.quantized_shared_input = quantized(shared_gate_up_of(shape), tokens, target.dtype);
    scratch.quantized_shared_gated = quantized(shared_down_of(shape), tokens, BILLFISH_BF16);
  }
  if (shape.latent > 0) {
    scratch.latent = cutter.take<uint16_t>(tokens * shape.latent);
    scratch.latent_workspace =
        cutter.take<uint8_t>(std::max(backend.workspace_bytes(target, latent_in_of(shape), tokens),
                                      backend.workspace_bytes(target, latent_out_of(shape), tokens)));
  }
  scratch.bytes = cutter.bytes();
  return scratch;
}

// The two GEMMs of the routed experts, or of the shared one.
struct FeedForward {
  PlannedGemm gate_up;
  PlannedGemm down;

  void connect(const Call& call, const ActivateParams& gated, void* outputs, int64_t outputs_stride) {
    const int64_t stride = int64_t{gated.width} * 2;
    gate_up.connect(call.input, call.input_stride, gated.input, gated.has_pairs() ? 2 * stride : stride);
    gate_up.arguments().gating = gated.activation.constants;
    gate_up.arguments().output_dtype = gated.input_dtype;
    down.connect(gated.output, stride, outputs, outputs_stride);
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
  routed.down.arguments().weighted = shape.weights_on_input == 0;
  if (!grouped) return std::nullopt;
  return SortArguments{routing,    shape.experts,         slots,         tile_tokens,
                       tile_count, scratch.grouped_slots, scratch.tiles, scratch.work_counters};
}

// Gives the sum to the down projections, if they can take it.
bool fuse_sum(FeedForward& routed, FeedForward* shared, const CombineArguments& sum, int* arrivals,
              ActivateArguments& activate) {
  if (routed.down.arguments().source != TileSource::kUngrouped || !routed.down.tile().can_sum) return false;
  if (shared != nullptr && !shared->down.tile().can_sum) return false;
  const auto give = [&](PlannedGemm& gemm) {
    gemm.arguments().arrivals = arrivals;
    gemm.arguments().sum = sum;
  };
  give(routed.down);
  if (shared != nullptr) give(shared->down);
  // Something before them has to zero the counters.
  if (routed.gate_up.arguments().gated) {
    give(routed.gate_up);
  } else {
    activate.arrivals = arrivals;
    activate.arrival_count = ceil_div(sum.hidden, kRowBlockRows);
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

// From the inputs to the routed experts' sum. Without a latent width, `routed_call` is `call`, and the sum
// includes the shared expert. With one, that stays in scratch.shared_outputs.
void run_experts(const GpuBackend& backend, const Target& target, const ExpertsShape& shape,
                 const PreparedExperts& weights, const Call& call, const Call& routed_call,
                 const Routing& routing, const Scratch& scratch) {
  const Stream stream{target.device, call.stream};
  const bool reads_e4m3 = routed_call.input_scales != nullptr;
  const auto slots = static_cast<int>(call.tokens * shape.top_k);
  const int expected = routing.expected_slots > 0 ? std::min(routing.expected_slots, slots) : slots;
  FeedForward routed = plan_feed_forward(backend, target,
                                         {.projection = gate_up_of(shape),
                                          .slots = expected,
                                          .experts = shape.experts,
                                          .defers_gating = scratch.gated.applies},
                                         down_of(shape), weights.gate_up, weights.down);
  // A row with padding beside it has one slot, and so nothing to sum.
  const bool has_sum = routing.skip_padding == 0;
  routed.connect(routed_call, scratch.gated, has_sum ? scratch.slot_outputs : call.output,
                 has_sum ? routed_hidden(shape) * 2 : call.output_stride);
  if (reads_e4m3) routed.gate_up.read_e4m3(call);
  std::optional<FeedForward> shared;
  if (shape.shared_width > 0) {
    shared = plan_feed_forward(backend, target,
                               {.projection = shared_gate_up_of(shape),
                                .slots = call.tokens,
                                .experts = 1,
                                .dense = true,
                                .defers_gating = scratch.shared_gated.applies},
                               shared_down_of(shape), weights.shared_gate_up, weights.shared_down);
    shared->connect(call, scratch.shared_gated, scratch.shared_outputs, shape.hidden * 2);
    for (PlannedGemm* gemm : {&shared->gate_up, &shared->down}) gemm->keep_splits_in(scratch.shared_splits);
  }
  ActivateArguments activate{scratch.gated, scratch.shared_gated, routing, shape.experts,
                             shape.weights_on_input != 0};
  if (shape.shared_gate != 0) {
    activate.gate = {weights.shared_gate,
                     layout_hash(backend, target, std::array{shared_gate_of(shape)}),
                     static_cast<const uint8_t*>(call.input),
                     call.input_stride,
                     static_cast<int>(shape.hidden),
                     target.dtype};
  }
  std::optional<SortArguments> sort =
      route_slots(routed, shape, weights.expert_bytes, routing, slots, scratch);
  const bool sums_shared = shared && shape.latent == 0;
  const CombineArguments sum{routing,
                             shape.experts,
                             static_cast<int>(call.tokens),
                             shape.top_k,
                             static_cast<int>(routed_hidden(shape)),
                             scratch.slot_outputs,
                             sums_shared ? scratch.shared_outputs : nullptr,
                             static_cast<uint8_t*>(routed_call.output),
                             routed_call.output_stride};
  const bool combines =
      has_sum && !fuse_sum(routed, sums_shared ? &*shared : nullptr, sum, scratch.arrivals, activate);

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
  if (activate.routed.rows + activate.shared.rows > 0) launch_activate(stream, activate);
  quantize(stream, BILLFISH_BF16, routed.down.read_quantized(scratch.quantized_gated),
           shared ? shared->down.read_quantized(scratch.quantized_shared_gated) : ActivationsParams{}, stages,
           prefetch);
  stages.end();
  launch_pair(stream, routed.down, shared ? &shared->down : nullptr, sort.has_value(), stages, prefetch);
  if (combines) launch_combine(stream, target.dtype, sum);
}

}  // namespace

size_t GpuBackend::workspace_bytes(const Target& target, const ExpertsShape& shape, int64_t tokens) const {
  return cut_scratch(nullptr, *this, target, shape, tokens).bytes;
}

void GpuBackend::run(const Target& target, const ExpertsShape& shape, const PreparedExperts& weights,
                     const Call& given, const Routing& routing) const {
  const Stream stream{target.device, given.stream};
  const Scratch scratch = cut_scratch(given.workspace, *this, target, shape, given.tokens);
  const int64_t row_bytes = shape.hidden * 2;
  Call call = given;
  if (given.input_scales != nullptr &&
      (shape.shared_width > 0 || shape.latent > 0 || !takes_e4m3(scratch.quantized_input))) {
    // Nothing is written there until the input has been read.
    launch_widen(stream, target.dtype,
                 {given, routing, shape.experts, static_cast<int>(shape.hidden), scratch.slot_outputs});
    call.input = scratch.slot_outputs;
    call.input_stride = row_bytes;
    call.input_scales = nullptr;
  }
  if (shape.latent == 0) return run_experts(*this, target, shape, weights, call, call, routing, scratch);

  Call step = call;
  step.workspace = scratch.latent_workspace;
  step.output = scratch.latent;
  step.output_stride = shape.latent * 2;
  run(target, latent_in_of(shape), weights.latent_in, step);
  step.input = scratch.latent;
  step.input_stride = step.output_stride;
  run_experts(*this, target, shape, weights, call, step, routing, scratch);
  const bool has_shared = shape.shared_width > 0;
  step.output = has_shared ? scratch.slot_outputs : call.output;
  step.output_stride = has_shared ? row_bytes : call.output_stride;
  run(target, latent_out_of(shape), weights.latent_out, step);
  if (!has_shared) return;
  launch_add_rows(stream, target.dtype,
                  {.tokens = static_cast<int>(call.tokens),
                   .top_k = 1,
                   .hidden = static_cast<int>(shape.hidden),
                   .slot_outputs = scratch.slot_outputs,
                   .shared_outputs = scratch.shared_outputs,
                   .output = static_cast<uint8_t*>(call.output),
                   .output_stride = call.output_stride});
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
