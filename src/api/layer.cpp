#include "api/layer.hpp"

#include "core/call_checks.hpp"
#include "cuda/runtime/buffer.hpp"
#include "cuda/runtime/runtime.hpp"

namespace billfish::api {
namespace {

int experts_of(const ExpertsShape& shape) { return shape.experts; }
int experts_of(const LinearShape& /*shape*/) { return 0; }

void check_routing(const Routing& routing, const ExpertsShape& shape) {
  require_range("routing.expected_slots", routing.expected_slots, 0, INT32_MAX);
  if (routing.skip_padding != 0 && (shape.top_k != 1 || shape.shared_width != 0)) {
    fail(BILLFISH_INVALID_ARGUMENT,
         "routing.skip_padding needs a top_k of 1 and no shared expert, but top_k is {} and shared_width is "
         "{}",
         shape.top_k, shape.shared_width);
  }
  if (routing.skip_padding != 0 && shape.latent != 0)
    fail(BILLFISH_INVALID_ARGUMENT, "routing.skip_padding is set, but the layer has a latent width");
  require_dtype("routing.ids_dtype", routing.ids_dtype, {BILLFISH_I32, BILLFISH_I64});
  require_dtype("routing.weights_dtype", routing.weights_dtype, {BILLFISH_F32, BILLFISH_BF16, BILLFISH_F16});
  require_range("routing.expert_offset", routing.expert_offset, 0, INT32_MAX);
  if (routing.expert_map == nullptr && routing.expert_map_size == 0) return;
  require_pointer("routing.expert_map", routing.expert_map);
  require_range("routing.expert_map_size", routing.expert_map_size, 1, INT32_MAX);
  if (routing.expert_offset != 0) {
    fail(BILLFISH_INVALID_ARGUMENT, "routing.expert_offset is {}, but must be 0 with an expert map",
         routing.expert_offset);
  }
}

}  // namespace

template <typename Shape>
Layer<Shape>::Layer(const Shape& shape, Target target, const Backend& backend)
    : shape_(select::as_stored(target, shape)),
      target_(std::move(target)),
      backend_(&backend),
      storage_(backend, target_, experts_of(shape), parts_of(shape)) {}

template <typename Shape>
size_t Layer<Shape>::workspace_bytes(int64_t tokens) const {
  check_tokens("tokens", tokens);
  return tokens == 0 ? 0 : backend_->workspace_bytes(target_, shape_, tokens);
}

template class Layer<ExpertsShape>;
template class Layer<LinearShape>;

billfish_layer_info Experts::info() const {
  billfish_layer_info info = storage_.info();
  info.inputs = info.outputs = shape_.hidden;
  info.expert_bytes = storage_.part_bytes();
  info.experts = shape_.experts;
  info.top_k = shape_.top_k;
  return info;
}

int Experts::checked_part(int first, int64_t count) const {
  require_range("first", first, BILLFISH_LATENT_OUT, shape_.experts);
  if (first >= 0) {
    require_range("count", count, 0, shape_.experts - first);
    return count == 0 ? 0 : first;
  }
  constexpr std::array<std::array<const char*, 2>, 4> kNames{{{"SHARED_EXPERT", "shared expert"},
                                                              {"SHARED_GATE", "shared gate"},
                                                              {"LATENT_IN", "latent width"},
                                                              {"LATENT_OUT", "latent width"}}};
  const auto& [macro, lacking] = kNames[-1 - first];
  const std::optional<int> part = storage_.find_part(first);
  if (!part) fail(BILLFISH_INVALID_ARGUMENT, "first is BILLFISH_{}, but the layer has no {}", macro, lacking);
  if (count != 1)
    fail(BILLFISH_INVALID_ARGUMENT, "count is {}, but must be 1 for {}", count, storage_.part_name(*part));
  return *part;
}

int Experts::checked_roles(int first, int64_t count) const {
  return storage_.matrices_of(checked_part(first, count));
}

// The matrices of each in turn.
template <typename Expert>
auto Experts::flattened(int part, std::span<const Expert> experts) const {
  const int absent = 3 - storage_.matrices_of(part);
  std::vector<decltype(Expert::gate)> matrices;
  matrices.reserve(3 * experts.size());
  for (const Expert& expert : experts) {
    const std::array all{expert.gate, expert.up, expert.down};
    for (int role = 0; role < absent; ++role) {
      if (all[role].values == nullptr) continue;
      fail(BILLFISH_INVALID_ARGUMENT, "{} is given, but {} has none", role == 0 ? "gate" : "up",
           storage_.part_name(part));
    }
    matrices.insert(matrices.end(), all.begin() + absent, all.end());
  }
  return matrices;
}

void Experts::prepare(int first, std::span<const ExpertMatrices> experts, const Transfer& transfer) {
  const int part = checked_part(first, std::ssize(experts));
  storage_.prepare(part, flattened(part, experts), transfer);
}

void Experts::export_to(int first, std::span<const ExpertDestinations> experts,
                        const Transfer& transfer) const {
  const int part = checked_part(first, std::ssize(experts));
  storage_.export_to(part, flattened(part, experts), transfer);
}

void Experts::run(const Call& call, const Routing& routing, const std::function<void()>& choose) const {
  check_tokens("call.tokens", call.tokens);
  if (call.tokens == 0) return;
  const uint8_t* base = storage_.for_run(call.storage);
  check_routing(routing, shape_);

  Call checked = call;
  const int64_t slots = call.tokens * shape_.top_k;
  const Region input = check_input(checked, shape_.hidden, target_.device.kind);
  const Region output = check_output(checked, shape_.hidden);
  const Region workspace = check_workspace(checked, backend_->workspace_bytes(target_, shape_, call.tokens));
  const Region ids = check_array("routing.ids", routing.ids, slots, dtype_bytes(routing.ids_dtype));
  const Region choice_weights =
      check_array("routing.weights", routing.weights, slots, dtype_bytes(routing.weights_dtype));
  const Region storage("call.storage", base, storage_.bytes());
  const std::initializer_list<Region> read = {ids, choice_weights,
                                              check_optional_array("routing.expert_map", routing.expert_map,
                                                                   routing.expert_map_size, sizeof(int32_t)),
                                              check_input_scales(checked, shape_.hidden), storage};
  const bool in_place = checked.output == checked.input && checked.output_stride == checked.input_stride;
  if (!in_place) output.require_apart({input});
  output.require_apart({workspace});
  output.require_apart(read);
  workspace.require_apart({input});
  workspace.require_apart(read);
  const cuda::DeviceScope scope(target_.device);
  require_reachable(target_.device, call.stream, {input, output, workspace});
  require_reachable(target_.device, call.stream, read);

  if (choose) {
    storage.require_apart({ids, choice_weights});
    choose();
  }
  if (storage_.can_check_in_run(call.storage)) {
    for (int64_t slot = 0; slot < slots; ++slot) {
      const int expert = expert_of_slot(routing, shape_.experts, slot);
      if (expert >= 0) storage_.check_in_run(base, expert);
    }
    for (int part = shape_.experts; part < storage_.parts(); ++part) storage_.check_in_run(base, part);
  }

  const auto projection = [&](int number, size_t index) {
    const std::optional<int> part = storage_.find_part(number);
    return part ? base + storage_.offset(*part, index) : nullptr;
  };
  const PreparedExperts weights{.gate_up = projection(0, 0),
                                .down = projection(0, 1),
                                .expert_bytes = storage_.part_bytes(),
                                .shared_gate_up = projection(BILLFISH_SHARED_EXPERT, 0),
                                .shared_down = projection(BILLFISH_SHARED_EXPERT, 1),
                                .shared_gate = projection(BILLFISH_SHARED_GATE, 0),
                                .latent_in = projection(BILLFISH_LATENT_IN, 0),
                                .latent_out = projection(BILLFISH_LATENT_OUT, 0)};
  backend_->run(target_, shape_, weights, checked, routing);
}

billfish_layer_info Linear::info() const {
  billfish_layer_info info = storage_.info();
  info.inputs = shape_.k;
  info.outputs = shape_.features;
  return info;
}

void Linear::run(const Call& call) const {
  check_tokens("call.tokens", call.tokens);
  if (call.tokens == 0) return;
  const uint8_t* base = storage_.for_run(call.storage);

  refuse_input_scales(call);
  Call checked = call;
  const Region input = check_input(checked, shape_.k, target_.device.kind);
  const Region output = check_output(checked, shape_.features);
  const Region workspace = check_workspace(checked, backend_->workspace_bytes(target_, shape_, call.tokens));
  const Region storage("call.storage", base, storage_.bytes());
  output.require_apart({input, workspace, storage});
  workspace.require_apart({input, storage});
  const cuda::DeviceScope scope(target_.device);
  require_reachable(target_.device, call.stream, {input, output, workspace, storage});
  if (storage_.can_check_in_run(call.storage)) storage_.check_in_run(base, 0);

  backend_->run(target_, shape_, base + storage_.offset(0, 0), checked);
}

}  // namespace billfish::api
