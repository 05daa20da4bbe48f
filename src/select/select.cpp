#include "select/select.hpp"

#include <algorithm>
#include <string_view>

#include "cpu/backends.hpp"
#include "cuda/backends.hpp"
#include "cuda/runtime.hpp"

namespace billfish::select {
namespace {

using Backends = std::span<const Backend* const>;

Backends named(Backends backends, std::string_view name) {
  const auto found = std::find_if(backends.begin(), backends.end(),
                                  [&](const Backend* each) { return each->name() == name; });
  return {found, found == backends.end() ? found : found + 1};
}

[[noreturn]] void fail_unknown(const Machine& machine, const char* name) {
  std::string known;
  for (const Backends backends : {machine.gpu_backends, machine.cpu_backends}) {
    for (const Backend* backend : backends)
      known += fmt::format("{}{}", known.empty() ? "" : ", ", backend->name());
  }
  fail(BILLFISH_UNSUPPORTED, "options.backend is '{}', but this build{} has only {}", name,
       machine.gpu_backends.empty() ? ", made without CUDA," : "", known);
}

// The machine, with only the backends that the options allow.
Machine narrowed(Machine machine, const billfish_options& options) {
  const billfish_device_kind kind = options.device.kind;
  if (options.backend != nullptr) {
    const Backends on_gpu = named(machine.gpu_backends, options.backend);
    const Backends on_cpu = named(machine.cpu_backends, options.backend);
    if (on_gpu.empty() && on_cpu.empty()) fail_unknown(machine, options.backend);
    if (kind == (on_gpu.empty() ? BILLFISH_CUDA : BILLFISH_CPU)) {
      fail(BILLFISH_INVALID_ARGUMENT, "options.backend is '{}', which runs on {}, but options.device is {}",
           options.backend, on_gpu.empty() ? "the CPU" : "a GPU", on_gpu.empty() ? "a GPU" : "the CPU");
    }
    machine.gpu_backends = on_gpu;
    machine.cpu_backends = on_cpu;
  }
  if (kind == BILLFISH_CPU) machine.gpu_backends = {};
  if (kind == BILLFISH_CUDA) machine.cpu_backends = {};
  return machine;
}

// With no GPU at all, the reason is added to `rejections`.
std::vector<Device> all_gpus(const Machine& machine, std::vector<Rejection>& rejections) {
  std::vector<Device> gpus;
  try {
    for (;;) gpus.push_back(machine.describe_gpu(static_cast<int>(gpus.size())));
  } catch (const Failure& failure) {
    if (gpus.empty()) {
      for (const Backend* backend : machine.gpu_backends)
        rejections.push_back({backend->name(), failure.what()});
    }
  }
  return gpus;
}

}  // namespace

Machine this_machine() {
  return {cpu::describe_device(), cpu::backends(), cuda::describe_device, cuda::backends()};
}

Selection choose(const Machine& machine, const billfish_options& options,
                 std::span<const Projection> projections) {
  const Machine allowed = narrowed(machine, options);
  Selection selection;
  const auto takes = [&](const Device& device, Backends backends) {
    selection.target = {device, options.dtype, options.activations, options.batch_invariant != 0,
                        (options.lossy_changes & BILLFISH_ALLOW_REQUANTIZING) != 0};
    selection.backend = first_accepting(backends, selection.target, projections, selection.rejections);
    return selection.backend != nullptr;
  };

  if (options.device.kind == BILLFISH_CUDA) {
    if (takes(allowed.describe_gpu(options.device.index), allowed.gpu_backends)) return selection;
  } else if (!allowed.gpu_backends.empty()) {
    for (const Device& gpu : all_gpus(allowed, selection.rejections)) {
      if (takes(gpu, allowed.gpu_backends)) return selection;
    }
  }
  if (takes(allowed.cpu, allowed.cpu_backends)) return selection;
  fail_with(selection.rejections);
}

}  // namespace billfish::select
