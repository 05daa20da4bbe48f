// `billfish bench`
#include "bench/models.hpp"
#include "bench/workload.hpp"
#include "checkpoint/checkpoint.hpp"
#include "common.hpp"
#include "cuda/runtime/runtime.hpp"
#include "json.hpp"

namespace billfish::cli {
namespace {

struct Source {
  checkpoint::MoeLayer layer;
  std::string title;
};

Source source_for(const BenchOptions& options) {
  if (!options.checkpoint.empty()) {
    const checkpoint::Checkpoint files(options.checkpoint, options.family);
    const int index = options.layer.value_or(files.config().last_moe_layer());
    return {share_of(files, index, options.experts, options.tp),
            fmt::format("{}, layer {}{}", options.checkpoint, index,
                        files.config().random_weights ? " (random weights)" : "")};
  }
  if (options.model.empty()) fail(BILLFISH_INVALID_ARGUMENT, "bench needs a CHECKPOINT or --model NAME");
  const Model& model = find_model(options.model);
  const ExpertsShape shape = share_of(shape_in(model, options.format), options.experts, options.tp);
  // Refuses before the weights are made, which takes a while.
  static_cast<void>(Layer::experts(shape, options.target.options(options.dtype)));
  if (!model.stand_in.empty()) print_message("For {}, {}.", model.name, model.stand_in);
  // Another number of experts may not split into the model's groups.
  const RouterGroups groups = shape.experts == model.shape.experts ? model.groups : RouterGroups{};
  return {random_layer(shape, model.score, model.fp8_scales, groups),
          fmt::format("{}{}{} (random weights)", model.name, options.format.empty() ? "" : " in ",
                      options.format)};
}

int64_t shared_bytes(const ExpertsShape& shape) {
  return shape.shared_width > 0 ? expert_bytes(shared_gate_up_of(shape), shared_down_of(shape)) : 0;
}

int64_t published_bytes(const ExpertsShape& shape) {
  return shape.experts * expert_bytes(shape) + shared_bytes(shape);
}

// The shared expert's time is what it adds to the routed experts'.
Json measure_row(const checkpoint::MoeLayer& layer, const Subject& subject, Workload workload,
                 const Ceilings& ceilings, bool routed_only) {
  const auto measure = [&](bool with_router, bool with_shared_expert) {
    const Measurement result = subject.measure(workload, with_router, with_shared_expert);
    if (result.passed()) return result;
    fail(BILLFISH_INTERNAL_ERROR,
         "with {} token(s) the output differs from the oracle's by {:.2e}, and the limit is {:.2e}, so its "
         "time does not count",
         workload.tokens(), result.error, result.tolerance);
  };
  const Measurement routed = measure(false, false);
  Json row = {{"us", routed.microseconds},
              {"floor_us", ceilings.floor_microseconds(workload.work())},
              {"error", routed.error}};
  if (routed_only) return row;
  const double with_shared = layer.shared ? measure(false, true).microseconds : 0;
  const double whole = measure(true, layer.shared.has_value()).microseconds;

  const auto tokens = static_cast<double>(workload.tokens());
  const auto router_weights =
      static_cast<double>(layer.router.weight.size() + layer.router.f32_weight.size());
  row.update(Json{
      {"router_us", subject.router_microseconds(workload)},
      {"router_floor_us", ceilings.floor_microseconds({2 * router_weights, 2 * router_weights * tokens})},
      {"layer_us", whole}});
  if (layer.shared) {
    const Work work{static_cast<double>(shared_bytes(layer.shape)),
                    tokens * expert_operations(layer.shape, layer.shape.shared_width)};
    row["shared_us"] = with_shared - routed.microseconds;
    row["shared_floor_us"] = ceilings.floor_microseconds(work);
  }
  return row;
}

void print_heading(const BenchOptions& options, const Source& source, const Subject& subject,
                   const Ceilings& ceilings) {
  const ExpertsShape& shape = source.layer.shape;
  const billfish_layer_info info = subject.info();
  print_line("{}: {} experts of {} x {}, top-{}, {} routing", source.title, shape.experts, shape.hidden,
             shape.width, shape.top_k, options.routing);
  print_line("{} on {}, {} activations. Ceilings: {:.0f} GB/s, {:.4g} TFLOP/s", info.backend,
             info.device_name, kActivationsNames.at(options.target.settings.activations),
             ceilings.bytes_per_microsecond / 1e3, ceilings.operations_per_microsecond / 1e6);
  const auto milliseconds = subject.prepare_milliseconds();
  print_line("Prepared weights: {}, {:.3f} times the published bytes{}",
             readable_bytes(static_cast<int64_t>(info.storage_bytes)),
             static_cast<double>(info.storage_bytes) / static_cast<double>(published_bytes(shape)),
             milliseconds ? fmt::format(", made on the GPU in {:.1f} ms", *milliseconds) : "");
  if (info.exact_matrices > 0) {
    print_line("{} matrices stay on exact activations", info.exact_matrices);
  }
  print_line("");
  print_line("{:>7} {:>12} {:>10} {:>9} {:>11} {:>11} {:>11}", "tokens", "experts, us", "floor, us", "error",
             "router, us", "shared, us", "layer, us");
}

void print_row(int64_t tokens, const Json& row) {
  const auto at = [&](const char* key) { return row.at(key).get<double>(); };
  const auto part = [&](const char* key) { return row.contains(key) ? fmt::format("{:.1f}", at(key)) : "-"; };
  print_line("{:>7} {:>12.1f} {:>10.1f} {:>9.1e} {:>11} {:>11} {:>11}", tokens, at("us"), at("floor_us"),
             at("error"), part("router_us"), part("shared_us"), part("layer_us"));
}

}  // namespace

int run_bench(const BenchOptions& options) {
  const Source source = source_for(options);
  const Subject subject(source.layer, options.target.options(options.dtype), !options.model.empty());
  warn_about(subject.info());
  const Device& device = subject.device();
  const cuda::DeviceScope scope(device);
  const Target target{device, options.dtype, options.target.settings.activations};
  const Ceilings ceilings = measure_ceilings(device, target.activations);
  if (!options.json) print_heading(options, source, subject, ceilings);

  std::vector<int64_t> counts = options.tokens;
  if (counts.empty()) {
    counts = {1, 4, 16, 64};
    if (device.kind == BILLFISH_CUDA) counts.insert(counts.end(), {256, 1024, 4096, 8192});
  }
  const billfish_layer_info info = subject.info();
  std::vector<Json> rows;
  Progress progress("Timing");
  for (const int64_t tokens : counts) {
    if (options.json) progress.update(std::ssize(rows), std::ssize(counts));
    Json row = {{"tokens", tokens},
                {"backend", info.backend},
                {"activations", kActivationsNames.at(target.activations)}};
    row.update(measure_row(source.layer, subject, {source.layer, target, tokens, options.routing == "zipf"},
                           ceilings, options.routed_only));
    if (!options.json) print_row(tokens, row);
    rows.push_back(row);
  }
  if (!options.json) return kExitSuccess;
  print_to(stdout, json_text({{"layer", source.title},
                              {"device", info.device_name},
                              {"routing", options.routing},
                              {"read_gb_per_s", ceilings.bytes_per_microsecond / 1e3},
                              {"peak_tflop_per_s", ceilings.operations_per_microsecond / 1e6},
                              {"prepared_bytes", info.storage_bytes},
                              {"published_bytes", published_bytes(source.layer.shape)},
                              {"prepare_ms", subject.prepare_milliseconds()},
                              {"exact_matrices", info.exact_matrices},
                              {"rows", rows}}));
  return kExitSuccess;
}

}  // namespace billfish::cli
