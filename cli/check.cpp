// `billfish check`
#include <algorithm>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/tensor_store.hpp"
#include "checkpoint/weight.hpp"
#include "common.hpp"
#include "comparison.hpp"
#include "json.hpp"

namespace billfish::cli {
namespace {

constexpr int kMaxMessages = 5;  // of each kind

struct Report {
  Json layers = Json::array();
  int passed = 0;
  int failed = 0;
  int unchecked = 0;  // MoE layers that cannot be read, or linear layers that are skipped
  int finite = 0;     // unquantised weights, which are only read
};

// Only a fault of a layer's own files leaves a reason to try the other layers.
bool is_fault_of_files(const std::exception& error) {
  return status_of(error) == BILLFISH_BAD_DATA || status_of(error) == BILLFISH_IO_ERROR;
}

bool is_whole(const billfish_share& share) { return share.tensor_ranks == 1 && share.expert_ranks == 1; }

// A rank's part is made as an engine makes it, by the create and prepare calls.
Layer load_layer(const Checkpoint& files, const checkpoint::MoeLayer& published, int index,
                 const CheckOptions& options) {
  Progress progress(fmt::format("Layer {}, loading", index));
  billfish_options settings = options.target.options(BILLFISH_BF16, &progress);
  if (is_whole(options.share)) return files.load_moe(index, settings);
  settings.power_of_two_scales = checkpoint::has_power_of_two_scales(published) ? 1 : 0;
  Layer layer = Layer::experts(published.shape, settings);
  prepare_all(layer, published);
  return layer;
}

void check_moe_layer(const Checkpoint& files, const checkpoint::MoeLayer& published, int index,
                     const CheckOptions& options, Report& report) {
  const Layer layer = load_layer(files, published, index, options);
  const bool with_router = is_whole(options.share) && published.router.absence.empty();
  const billfish_layer_info info = layer.info();
  warn_about(info);
  const Comparison result = [&] {
    Progress progress(fmt::format("Layer {}, comparing", index));
    return compare(layer, published, options.target.settings.activations, progress, with_router);
  }();
  const auto& [tokens, router, output] = result;
  ++(result.passed() ? report.passed : report.failed);
  report.layers.push_back({{"layer", index},
                           {"passed", result.passed()},
                           {"backend", info.backend},
                           {"device", info.device_name},
                           {"tokens", tokens},
                           {"router_checked", with_router},
                           {"error", output.error},
                           {"tolerance", output.tolerance},
                           {"router_error", router.error},
                           {"router_wrong", router.wrong},
                           {"router_near_ties", router.near_ties},
                           {"exact_matrices", info.exact_matrices},
                           {"requantized_matrices", info.requantized_matrices},
                           {"requantization_error", info.requantization_error}});
  std::string line = fmt::format("Layer {} {} with {} on {}: output error {:.1e} (limit {:.1e}); ", index,
                                 result.passed() ? "passed" : "FAILED", info.backend, info.device_name,
                                 output.error, output.tolerance);
  line += with_router ? fmt::format("router agrees on {} of {} tokens, weight error {:.1e} (limit {:.1e})",
                                    router.tokens - router.wrong - router.near_ties, router.tokens,
                                    router.error, kRouterTolerance)
                      : fmt::format("{} experts of width {}, with drawn routing", info.experts,
                                    published.shape.width);
  if (router.near_ties > 0) line += fmt::format(", {} too close to call", router.near_ties);
  if (info.exact_matrices > 0)
    line += fmt::format("; {} matrices stay on exact activations", info.exact_matrices);
  print_to(options.json ? stderr : stdout, line);
}

Report check_moe_layers(const Checkpoint& files, const checkpoint::Checkpoint& published,
                        const CheckOptions& options) {
  Report report;
  for (const int index : options.layer ? std::vector{*options.layer} : published.config().moe_layers) {
    try {
      check_moe_layer(files, published.moe_layer(index, options.share), index, options, report);
    } catch (const std::exception& error) {
      if (!is_fault_of_files(error)) throw;
      report.layers.push_back({{"layer", index}, {"passed", false}, {"problem", error.what()}});
      if (++report.unchecked <= kMaxMessages) print_message("billfish: layer {}: {}", index, error.what());
    }
  }
  return report;
}

// Without their endings.
std::vector<std::string> weights_outside_moe(const checkpoint::Checkpoint& published,
                                             std::optional<int> layer) {
  const checkpoint::Layout& layout = published.layout();
  std::vector<std::string> moe_prefixes;
  const bool routed_only = !published.config().family->routed_only.empty();
  for (const int index : published.moe_layers()) {
    for (std::string& prefix :
         checkpoint::LayerNames(published.tensors(), layout, index).prefixes(routed_only))
      moe_prefixes.push_back(std::move(prefix));
  }
  std::vector<std::string> names;
  for (const auto& listed :
       published.tensors().names_under(layer ? fmt::format("{}{}.", layout.layers, *layer) : "")) {
    if (std::ranges::any_of(moe_prefixes,
                            [&](const std::string& prefix) { return listed.name.starts_with(prefix); }))
      continue;
    for (const std::string_view ending : checkpoint::kValueEndings) {
      if (listed.name.ends_with(ending))
        names.emplace_back(listed.name.substr(0, listed.name.size() - ending.size()));
    }
  }
  return names;
}

// Whether the weight is unquantised, and so needs no kernel of ours. If so, it must be finite.
bool is_sound_plain_weight(const checkpoint::TensorStore& tensors, const std::string& name) {
  if (!tensors.lists(name + ".weight")) return false;
  const checkpoint::Tensor& weight = tensors.at(name + ".weight");
  if (weight.dtype != "BF16" && weight.dtype != "F16" && weight.dtype != "F32") return false;
  tensors.require_whole(weight.name);
  weight.require_finite();
  if (tensors.lists(name + ".bias")) tensors.at(name + ".bias").require_finite();
  return true;
}

void check_linear_layer(const Checkpoint& files, const checkpoint::LinearLayer& published,
                        const std::string& name, const TargetFlags& target, Report& report) {
  const Layer layer = files.load_linear(name, target.options(BILLFISH_BF16));
  const billfish_layer_info info = layer.info();
  warn_about(info);
  const Accuracy result = compare(layer, published, target.settings.activations);
  report.layers.push_back({{"name", name},
                           {"passed", result.passed()},
                           {"backend", info.backend},
                           {"error", result.error},
                           {"tolerance", result.tolerance}});
  if (result.passed()) {
    ++report.passed;
  } else if (++report.failed <= kMaxMessages) {
    print_message("billfish: {} FAILED with {}: output error {:.1e} (limit {:.1e})", name, info.backend,
                  result.error, result.tolerance);
  }
}

Report check_other_weights(const Checkpoint& files, const checkpoint::Checkpoint& published,
                           const ModelOptions& options) {
  const std::vector<std::string> names = weights_outside_moe(published, options.layer);
  Report report;
  Progress progress("Linear layers");
  for (int64_t done = 0; const std::string& name : names) {
    progress.update(done++, std::ssize(names));
    try {
      if (is_sound_plain_weight(published.tensors(), name)) {
        ++report.finite;
      } else {
        check_linear_layer(files, published.linear(name), name, options.target, report);
      }
    } catch (const std::exception& error) {
      // A format that Billfish or the chosen backend lacks is no fault of the files. And --layer is for
      // partial downloads, which may have a layer's experts and not its attention.
      const bool skip = status_of(error) == BILLFISH_UNSUPPORTED ||
                        (options.layer && dynamic_cast<const checkpoint::Missing*>(&error) != nullptr);
      if (!skip && !is_fault_of_files(error)) throw;
      report.layers.push_back(
          {{"name", name}, {"passed", false}, {skip ? "skipped" : "problem", error.what()}});
      if (++(skip ? report.unchecked : report.failed) > kMaxMessages) continue;
      print_message("{}: {}: {}", skip ? "Not checked" : "billfish", name, error.what());
    }
  }
  return report;
}

}  // namespace

int run_check(const CheckOptions& options) {
  const checkpoint::Checkpoint published(options.checkpoint, options.family);
  const checkpoint::ModelConfig& config = published.config();
  if (const auto gap = config.gap()) throw Failure(BILLFISH_BAD_DATA, *gap);
  static_cast<void>(config.last_moe_layer());  // checking nothing must not pass
  if (config.random_weights) print_message(kRandomWeightsNote);
  note_routed_only(config);
  const Checkpoint files(options.checkpoint, options.family);

  const Report moe = check_moe_layers(files, published, options);
  const Report other = check_other_weights(files, published, options);
  const bool passed = moe.failed == 0 && moe.unchecked == 0 && other.failed == 0;
  if (options.json) {
    print_to(stdout, json_text({{"passed", passed},
                                {"activations", kActivationsNames.at(options.target.settings.activations)},
                                {"random_weights", config.random_weights},
                                {"layers", moe.layers},
                                {"linear_layers", other.layers},
                                {"unquantized_weights", other.finite}}));
  } else {
    print_line("{} layer(s) passed, {} failed, {} could not be read.", moe.passed, moe.failed, moe.unchecked);
    print_line(
        "Outside them, {} quantised linear layer(s) passed, {} unquantised weight(s) are finite, {} failed "
        "and {} were not checked.",
        other.passed, other.finite, other.failed, other.unchecked);
  }
  return passed ? kExitSuccess : kExitFailure;
}

}  // namespace billfish::cli
