#include "select/select.hpp"

#include <algorithm>
#include <set>

#include "formats/table.hpp"
#include "select/family.hpp"

namespace billfish::select {
namespace {

using Backends = std::span<const Backend* const>;

// A backend that the caller has named.
struct Demand {
  const char* source;
  std::string name;
};

std::optional<Demand> demand_of(const Machine& machine, const billfish_options& options) {
  if (options.backend != nullptr) return Demand{"options.backend", options.backend};
  if (!machine.demanded.empty()) return Demand{kDemandVariable, machine.demanded};
  return std::nullopt;
}

// Empty unless the demand names a tile.
Backends named_tile(const Machine& machine, const std::optional<Demand>& demand) {
  if (!demand) return {};
  const auto tile = std::ranges::find(machine.gpu_tiles, demand->name, &Backend::name);
  return {tile, tile == machine.gpu_tiles.end() ? size_t{0} : 1};
}

void check_demand(const Machine& machine, const billfish_options& options, const Demand& demand) {
  const auto is_named = [&](const Backend* backend) { return backend->name() == demand.name; };
  const bool on_gpu =
      std::ranges::any_of(machine.gpu_backends, is_named) || !named_tile(machine, demand).empty();
  if (!on_gpu && std::ranges::none_of(machine.cpu_backends, is_named)) {
    std::string known;
    for (const Backends backends : {machine.gpu_backends, machine.cpu_backends}) {
      for (const Backend* backend : backends) known.append(known.empty() ? "" : ", ").append(backend->name());
    }
    fail(BILLFISH_UNSUPPORTED, "{} is '{}', but this build{} has only {}", demand.source, demand.name,
         machine.gpu_backends.empty() ? ", made without CUDA," : "", known);
  }
  if (options.device.kind == (on_gpu ? BILLFISH_CPU : BILLFISH_CUDA)) {
    // A call is not wrong because of its environment.
    fail(options.backend != nullptr ? BILLFISH_INVALID_ARGUMENT : BILLFISH_UNSUPPORTED,
         "{} is '{}', which runs on {}, but options.device is {}", demand.source, demand.name,
         on_gpu ? "a GPU" : "the CPU", on_gpu ? "the CPU" : "a GPU");
  }
}

class Selector {
 public:
  Selector(const Machine& machine, const billfish_options& options, std::span<const Projection> projections)
      : machine_(machine),
        options_(options),
        projections_(projections),
        demand_(demand_of(machine, options)),
        tile_(named_tile(machine, demand_)) {}

  Selection select() && {
    if (demand_) check_demand(machine_, options_, *demand_);
    consider_gpus();
    consider(machine_.cpu, machine_.cpu_backends);
    return std::move(selection_);
  }

 private:
  void consider_gpus() {
    const Backends backends = tile_.empty() ? machine_.gpu_backends : tile_;
    if (options_.device.kind == BILLFISH_CUDA) {
      consider(machine_.describe_gpu(options_.device.index), backends);
      return;
    }
    const Device unseen{.kind = BILLFISH_CUDA};
    // So that CUDA is not started in vain.
    if (std::ranges::all_of(backends,
                            [&](const Backend* each) { return exclusion(*each, unseen).has_value(); })) {
      consider(unseen, backends);
      return;
    }
    for (int index = 0; selection_.backend == nullptr; ++index) {
      Device gpu;
      try {
        gpu = machine_.describe_gpu(index);
      } catch (const Failure& absence) {
        if (index > 0) return;
        for (const Backend* backend : backends) {
          selection_.report.push_back(
              exclusion(*backend, unseen)
                  .value_or(Finding{backend->name(), unseen, BILLFISH_DECLINED, absence.what()}));
        }
        return;
      }
      consider(gpu, backends);
    }
  }

  void consider(const Device& device, Backends backends) {
    const Target target{.device = device,
                        .dtype = or_bf16(options_.dtype),
                        .activations = options_.activations,
                        .batch_invariant = options_.batch_invariant != 0,
                        .may_requantize = (options_.lossy_changes & BILLFISH_ALLOW_REQUANTIZING) != 0,
                        .widen_weights = options_.widen_weights != 0,
                        .weights_in_place = options_.weights_in_place != 0};
    for (const Backend* backend : backends) {
      Finding& finding = selection_.report.emplace_back(judge(*backend, target));
      finding.needs_power_of_two_scales = finding.is_wanted &&
                                          !unsupported_reason(*backend, target, projections_) &&
                                          needs_power_of_two_scales(*backend, target);
      if (finding.verdict != BILLFISH_CHOSEN) continue;
      selection_.target = target;
      selection_.backend = backend;
    }
  }

  // What the caller says, which needs no look at the device.
  [[nodiscard]] std::optional<Finding> exclusion(const Backend& backend, const Device& device) const {
    const std::string_view name = backend.name();
    Finding finding{
        .backend = backend.name(), .device = device, .verdict = BILLFISH_EXCLUDED, .is_wanted = false};
    if (demand_ && demand_->name != backend.name()) {
      finding.reason = fmt::format("{} asks for {}", demand_->source, demand_->name);
    } else if (options_.device.kind != BILLFISH_AUTO && options_.device.kind != device.kind) {
      finding.reason = device.kind == BILLFISH_CPU ? "options.device is a GPU" : "options.device is the CPU";
    } else if (std::ranges::count(machine_.disabled, name.substr(0, name.find('/'))) > 0) {
      finding.reason = fmt::format("{} turns it off", kDisableVariable);
      finding.is_wanted = true;
    } else {
      return std::nullopt;
    }
    return finding;
  }

  // The probe comes last: it runs only code that the backend says this device has, and only if it is needed.
  [[nodiscard]] Finding judge(const Backend& backend, const Target& target) const {
    const auto passed_over = [&](billfish_verdict verdict, std::string reason) {
      return Finding{backend.name(), target.device, verdict, std::move(reason)};
    };
    if (auto excluded = exclusion(backend, target.device)) return *excluded;
    if (auto reason = unsupported_reason(backend, target, projections_))
      return passed_over(BILLFISH_DECLINED, *reason);
    if (!tile_.empty() && !machine_.has_tile(backend, target, as_stored(target, projections_[0]).encoding))
      return passed_over(BILLFISH_DECLINED, "it is a tile for other weights or activations");
    // A backend that is named gets its chance, and preparation refuses the weights that it would change.
    if (!demand_) {
      if (const auto reason = backend.held_back()) {
        return passed_over(BILLFISH_EXCLUDED, "it runs only when it is asked for by name: " + *reason);
      }
      if (may_change_weights(backend, target)) {
        return passed_over(
            BILLFISH_DECLINED,
            "it would have to requantise block FP8 unless every scale is a power of two; that is "
            "not known of these weights, and requantising is not allowed");
      }
    }
    if (selection_.backend != nullptr) {
      return passed_over(BILLFISH_OUTRANKED, fmt::format("{} comes before it", selection_.backend->name()));
    }
    return probed(backend, target);
  }

  [[nodiscard]] bool may_change_weights(const Backend& backend, const Target& target) const {
    return !target.may_requantize && options_.power_of_two_scales == 0 &&
           needs_power_of_two_scales(backend, target);
  }

  [[nodiscard]] bool needs_power_of_two_scales(const Backend& backend, const Target& target) const {
    return std::ranges::any_of(projections_, [&](const Projection& published) {
      const Projection projection = as_stored(target, published);
      return format_info(projection.encoding).can_requantize &&
             backend.needs_power_of_two_scales(target, projection);
    });
  }

  [[nodiscard]] Finding probed(const Backend& backend, const Target& target) const {
    Finding finding{.backend = backend.name(), .device = target.device};
    std::set<ProbeKind> tried;
    for (const Projection& published : projections_) {
      const Projection projection = as_stored(target, published);
      if (!tried.insert(probe_kind(projection)).second) continue;
      const Probe probe = machine_.probe ? machine_.probe(backend, target, projection)
                                         : Probe{.stays_exact = !backend.narrows(target, projection)};
      finding.probe_milliseconds += probe.milliseconds;
      if (tried.size() == 1 && !probe.stays_exact) finding.activations = target.activations;
      if (!probe.failure) continue;
      if (probe.lost_context) report_lost_context(backend.name(), target.device, probe);
      finding.pass_over(BILLFISH_FAILED_PROBE, *probe.failure);
      break;
    }
    return finding;
  }

  const Machine& machine_;
  const billfish_options& options_;
  std::span<const Projection> projections_;
  std::optional<Demand> demand_;
  Backends tile_;
  Selection selection_;
};

std::string reasons_of(const Selection& selection) {
  std::string reasons;
  for (const Finding& finding : selection.report) {
    if (!finding.is_wanted) continue;
    reasons += fmt::format("{}{} on {} ({})", reasons.empty() ? "" : "; ", finding.backend,
                           device_label(finding.device), finding.reason);
  }
  return reasons;
}

}  // namespace

Selection plan(const Machine& machine, const billfish_options& options,
               std::span<const Projection> projections) {
  return Selector(machine, options, projections).select();
}

Selection choose(const Machine& machine, const billfish_options& options,
                 std::span<const Projection> projections) {
  Selection selection = plan(machine, options, projections);
  if (selection.backend != nullptr) return selection;
  billfish_options widening = options;
  widening.widen_weights = options.weights_in_place == 0 ? 1 : 0;
  const Backend* wide = plan(machine, widening, projections).backend;
  fail(BILLFISH_UNSUPPORTED, "no backend can run this layer: {}{}", reasons_of(selection),
       wide == nullptr ? ""
                       : fmt::format(". With options.widen_weights, {} would run it in bf16", wide->name()));
}

}  // namespace billfish::select
