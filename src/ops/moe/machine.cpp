// The backends that a layer can choose from on this machine or an imagined one, and their probe.
#include "core/gpus.hpp"
#include "cpu/system.hpp"
#include "ops/moe/known_answer.hpp"
#include "ops/moe/op.hpp"
#include "select/family.hpp"

namespace billfish::select {
namespace {

// Prepared weights start as NaN, with a header before each of `count` parts.
Buffer storage_for(const Backend& backend, const Target& target, std::span<const Projection> projections,
                   int count) {
  size_t bytes = kHeaderBytes;
  for (const Projection& projection : projections) bytes += backend.prepared_bytes(target, projection);
  Buffer storage(target.device, count * bytes);
  storage.fill(0xFF);
  const HeaderPrefix header{kHeaderMagic, layout_hash(backend, target, projections)};
  for (int part = 0; part < count; ++part) storage.write(part * bytes, &header, sizeof header);
  return storage;
}

// Decoding and batches take different kernels, so `run` gets one token and then all.
template <typename Run>
std::optional<std::string> first_mistake(const char* layer, const Target& target, const KnownAnswer& known,
                                         size_t workspace_bytes, const Run& run) {
  std::vector<uint16_t> input(known.input.size());
  for (int64_t index = 0; index < std::ssize(input); ++index)
    store_float(input.data(), target.dtype, index, known.input[index]);
  const int64_t outputs = std::ssize(known.output) / KnownAnswer::kTokens;
  for (const int64_t tokens : {int64_t{1}, KnownAnswer::kTokens}) {
    SampleMemory memory(target.device);
    const auto first_rows = [&](const auto& all) {
      return std::vector<double>(&all[0], &all[0] + tokens * outputs);
    };
    const Call call{
        .struct_size = sizeof(Call),
        .tokens = tokens,
        .input = memory.input(input),
        .input_stride = std::ssize(input) / KnownAnswer::kTokens * 2,
        .output = memory.output(layer, target.dtype, first_rows(known.output), first_rows(known.tolerance)),
        .output_stride = outputs * 2,
        .workspace = memory.workspace(workspace_bytes),
        .workspace_bytes = workspace_bytes};
    memory.poison();
    run(call);
    if (const auto mistake = memory.first_mistake(outputs))
      return fmt::format("it answered wrongly in its probe: {} with {} token(s)", *mistake, tokens);
  }
  return std::nullopt;
}

// Returns whether the matrices stay on exact activations.
bool prepare_known(const Backend& backend, const Target& target, const Projection& projection,
                   std::span<const PackParams> batch) {
  backend.check_weights(target, projection, batch, BILLFISH_HOST_MEMORY, nullptr);
  return backend.prepare(target, projection, batch, BILLFISH_HOST_MEMORY, nullptr) > 0;
}

Probe try_layer(const Backend& backend, const Target& target, const LinearShape& shape) {
  const KnownLinear known(shape.encoding);
  const Buffer storage = storage_for(backend, target, projections_of(shape), 1);
  const PackParams params{.first = known.weight.view(), .prepared = storage.data() + kHeaderBytes};
  const bool stays_exact = prepare_known(backend, target, projection_of(shape), {&params, 1});
  const auto run = [&](const Call& call) { backend.run(target, shape, params.prepared, call); };
  const size_t workspace_bytes = backend.workspace_bytes(target, shape, KnownAnswer::kTokens);
  return {.failure = first_mistake("a linear layer", target, known, workspace_bytes, run),
          .stays_exact = stays_exact};
}

Probe try_layer(const Backend& backend, const Target& target, const ExpertsShape& shape) {
  const KnownExperts known(shape.encoding);
  const Buffer storage = storage_for(backend, target, projections_of(shape), shape.experts);
  const size_t expert_bytes = storage.size() / shape.experts;
  const size_t down_offset = backend.prepared_bytes(target, gate_up_of(shape));
  std::vector<PackParams> gate_up;
  std::vector<PackParams> down;
  for (const reference::OwnedExpert& expert : known.experts) {
    uint8_t* prepared = storage.data() + down.size() * expert_bytes + kHeaderBytes;
    gate_up.push_back({expert.gate.view(), expert.up.view(), prepared});
    down.push_back({.first = expert.down.view(), .prepared = prepared + down_offset});
  }
  const bool stays_exact = prepare_known(backend, target, gate_up_of(shape), gate_up);
  prepare_known(backend, target, down_of(shape), down);
  const PreparedExperts weights{gate_up.front().prepared, down.front().prepared, expert_bytes};
  const Buffer ids(target.device, known.ids);
  const Buffer routing_weights(target.device, known.weights);
  const Routing routing{sizeof(Routing), ids.data(), routing_weights.data(), BILLFISH_I32, BILLFISH_F32};
  const auto run = [&](const Call& call) { backend.run(target, shape, weights, call, routing); };
  const size_t workspace_bytes = backend.workspace_bytes(target, shape, KnownAnswer::kTokens);
  return {.failure = first_mistake("experts", target, known, workspace_bytes, run),
          .stays_exact = stays_exact};
}

template <typename Shape>
Probe probe_layer(const Backend& backend, const Target& target, const Shape& shape) {
  if (const auto reason = unsupported_reason(backend, target, projections_of(shape))) {
    return {.failure = "it does not support the shape of its probe: " + *reason};
  }
  return guarded_probe(target.device, [&] { return try_layer(backend, target, shape); });
}

}  // namespace

Probe run_probe(const Backend& backend, const Target& target, const Projection& projection) {
  return projection.gated ? probe_layer(backend, target, KnownExperts::shape_for(projection.encoding))
                          : probe_layer(backend, target, KnownLinear::shape_for(projection.encoding));
}

Probe cached_probe(ProbeCache& cache, const Backend& backend, const Target& target,
                   const Projection& projection) {
  const auto [format, rows, k, gated] = probe_kind(projection);
  const ProbeCache::Key key{&backend,
                            {target.dtype, target.activations, target.batch_invariant,
                             target.weights_in_place, format, rows, k, gated}};
  return cache.once(target.device, key, [&] { return run_probe(backend, target, projection); });
}

Machine this_machine() {
  return {.cpu = cpu::describe_device(),
          .cpu_backends = cpu::backends(),
          .describe_gpu = cuda::describe_device,
          .gpu_backends = cuda::backends(),
          .probe = std::bind_front(cached_probe, std::ref(process_probes())),
          .demanded = std::string(variable(kDemandVariable)),
          .disabled = disabled_backends(),
          .gpu_tiles = cuda::forced_backends(),
          .has_tile = cuda::forces_tile};
}

Machine imagined_machine(int architecture) {
  Device gpu = typical_gpu(architecture);
  gpu.name = "this GPU";
  Machine machine = this_machine();
  machine.probe = nullptr;
  machine.describe_gpu = [gpu](int index) {
    if (index != 0) fail(BILLFISH_UNSUPPORTED, "cannot use cuda:{}: only cuda:0 is imagined", index);
    return gpu;
  };
  return machine;
}

}  // namespace billfish::select
