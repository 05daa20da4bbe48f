#include "api/layer.hpp"

#include <array>

#include "api/call_checks.hpp"
#include "api/shape_checks.hpp"
#include "cuda/runtime.hpp"
#include "select/candidates.hpp"

namespace billfish::api {
namespace {

template <typename Shape>
const Backend* accepting_backend(const Shape& shape, const Target& target,
                                 std::span<const Backend* const> candidates) {
  check_options({.dtype = target.dtype, .activations = target.activations});
  check_shape(shape);
  std::vector<select::Rejection> rejections;
  const Backend* backend =
      select::first_accepting(candidates, target, select::projections_of(shape), rejections);
  if (backend == nullptr) select::fail_with(rejections);
  return backend;
}

// count * each + extra
size_t checked_bytes(size_t count, size_t each, size_t extra) {
  size_t bytes = 0;
  if (__builtin_mul_overflow(count, each, &bytes) || __builtin_add_overflow(bytes, extra, &bytes)) {
    fail(BILLFISH_INVALID_ARGUMENT, "prepared weights of {} x {} + {} bytes overflow size_t", count, each,
         extra);
  }
  return bytes;
}

billfish_layer_info common_info(const Backend& backend, const Device& device, const Storage& storage) {
  return {.struct_size = sizeof(billfish_layer_info),
          .backend = backend.name(),
          .device_name = device.name.c_str(),
          .device = {device.kind, device.index},
          .storage_bytes = storage.bytes(),
          .exact_matrices = storage.exact_matrices()};
}

void check_routing(const Routing& routing) {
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

Experts::Experts(const ExpertsShape& shape, Target target, std::span<const Backend* const> candidates)
    : shape_(shape), target_(std::move(target)), backend_(accepting_backend(shape, target_, candidates)) {
  const bool has_shared = shape.shared_width != 0;
  routed_ = layout_of(gate_up_of(shape), down_of(shape));
  if (has_shared) shared_ = layout_of(shared_gate_up_of(shape), shared_down_of(shape));
  storage_ = Storage(checked_bytes(shape.experts, routed_.bytes, shared_.bytes),
                     shape.experts + (has_shared ? 1 : 0));
}

Experts::Layout Experts::layout_of(const Projection& gate_up, const Projection& down) const {
  const size_t down_offset = backend_->prepared_bytes(target_, gate_up);
  return {down_offset, checked_bytes(1, down_offset, backend_->prepared_bytes(target_, down))};
}

std::string Experts::part_name(int part) const {
  return part == shape_.experts ? "the shared expert" : fmt::format("expert {}", part);
}

billfish_layer_info Experts::info() const {
  billfish_layer_info info = common_info(*backend_, target_.device, storage_);
  info.inputs = info.outputs = shape_.hidden;
  info.expert_bytes = routed_.bytes;
  info.experts = shape_.experts;
  info.top_k = shape_.top_k;
  return info;
}

size_t Experts::workspace_bytes(int64_t tokens) const {
  check_tokens("tokens", tokens);
  return tokens == 0 ? 0 : backend_->workspace_bytes(target_, shape_, tokens);
}

void Experts::check_range(int first, int64_t count) const {
  if (first != BILLFISH_SHARED_EXPERT) {
    require_range("first", first, 0, shape_.experts);
    require_range("count", count, 0, shape_.experts - first);
  } else if (shape_.shared_width == 0) {
    fail(BILLFISH_INVALID_ARGUMENT, "first is BILLFISH_SHARED_EXPERT, but the layer has no shared expert");
  } else if (count != 1) {
    fail(BILLFISH_INVALID_ARGUMENT, "count is {}, but must be 1 for the shared expert", count);
  }
}

void Experts::prepare(int first, std::span<const ExpertMatrices> experts, const Transfer& transfer) {
  check_range(first, std::ssize(experts));
  const bool shared = first == BILLFISH_SHARED_EXPERT;
  const int first_part = shared ? shape_.experts : first;
  const size_t down_offset = (shared ? shared_ : routed_).down_offset;
  std::array batches{Batch{shared ? shared_gate_up_of(shape_) : gate_up_of(shape_)},
                     Batch{shared ? shared_down_of(shape_) : down_of(shape_)}};
  int part = first_part;
  for (const ExpertMatrices& expert : experts) {
    const std::string name = part_name(part);
    const size_t offset = part * routed_.bytes;
    batches[0].placements.push_back({expert.gate, expert.up, "gate of " + name, "up of " + name, offset});
    batches[1].placements.push_back({expert.down, {}, "down of " + name, {}, offset + down_offset});
    ++part;
  }
  storage_.prepare(*backend_, target_, first_part, batches, transfer);
}

void Experts::run(const Call& call, const Routing& routing) const {
  check_tokens("call.tokens", call.tokens);
  if (call.tokens == 0) return;
  const uint8_t* base = storage_.for_run(call.storage);
  if (base == nullptr) {
    fail(BILLFISH_INVALID_ARGUMENT, "call.storage is null, but {} is not prepared in the layer's own storage",
         part_name(storage_.first_missing_part()));
  }
  check_routing(routing);

  Call checked = call;
  const int64_t slots = call.tokens * shape_.top_k;
  const Region input = check_input(checked, shape_.hidden, target_.device.kind);
  const Region output = check_output(checked, shape_.hidden);
  const Region workspace = check_workspace(checked, backend_->workspace_bytes(target_, shape_, call.tokens));
  const std::initializer_list<Region> read = {
      check_array("routing.ids", routing.ids, slots, dtype_bytes(routing.ids_dtype)),
      check_array("routing.weights", routing.weights, slots, dtype_bytes(routing.weights_dtype)),
      check_optional_array("routing.expert_map", routing.expert_map, routing.expert_map_size,
                           sizeof(int32_t)),
      Region("call.storage", base, storage_.bytes())};
  const bool in_place = checked.output == checked.input && checked.output_stride == checked.input_stride;
  if (!in_place) output.require_apart({input});
  output.require_apart({workspace});
  output.require_apart(read);
  workspace.require_apart({input});
  workspace.require_apart(read);

  PreparedExperts weights{base, base + routed_.down_offset, routed_.bytes, nullptr, nullptr};
  if (shape_.shared_width != 0) {
    weights.shared_gate_up = base + shape_.experts * routed_.bytes;
    weights.shared_down = weights.shared_gate_up + shared_.down_offset;
  }
  const cuda::DeviceScope scope(target_.device);
  backend_->run(target_, shape_, weights, checked, routing);
}

Linear::Linear(const LinearShape& shape, Target target, std::span<const Backend* const> candidates)
    : shape_(shape),
      target_(std::move(target)),
      backend_(accepting_backend(shape, target_, candidates)),
      storage_(backend_->prepared_bytes(target_, projection_of(shape)), 1) {}

billfish_layer_info Linear::info() const {
  billfish_layer_info info = common_info(*backend_, target_.device, storage_);
  info.inputs = shape_.k;
  info.outputs = shape_.features;
  return info;
}

size_t Linear::workspace_bytes(int64_t tokens) const {
  check_tokens("tokens", tokens);
  return tokens == 0 ? 0 : backend_->workspace_bytes(target_, shape_, tokens);
}

void Linear::prepare(const Matrix& weight, const Transfer& transfer) {
  const Batch batch{projection_of(shape_), {{weight, {}, "weight", {}, 0}}};
  storage_.prepare(*backend_, target_, 0, {&batch, 1}, transfer);
}

void Linear::run(const Call& call) const {
  check_tokens("call.tokens", call.tokens);
  if (call.tokens == 0) return;
  const uint8_t* weights = storage_.for_run(call.storage);
  if (weights == nullptr) {
    fail(BILLFISH_INVALID_ARGUMENT,
         "call.storage is null, but the weight is not prepared in the layer's own storage");
  }

  Call checked = call;
  const Region input = check_input(checked, shape_.k, target_.device.kind);
  const Region output = check_output(checked, shape_.features);
  const Region workspace = check_workspace(checked, backend_->workspace_bytes(target_, shape_, call.tokens));
  const Region storage("call.storage", weights, storage_.bytes());
  output.require_apart({input, workspace, storage});
  workspace.require_apart({input, storage});

  const cuda::DeviceScope scope(target_.device);
  backend_->run(target_, shape_, weights, checked);
}

}  // namespace billfish::api
