// Times GPU backends beside each of their tile configurations, which is how the planners' rules are found.
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <thread>

#include "api/layer.hpp"
#include "bench/models.hpp"
#include "bench/workload.hpp"
#include "cuda/runtime/runtime.hpp"
#include "ops/moe/op.hpp"

namespace billfish::cli {
namespace {

struct Sweep {
  std::vector<std::string> backends;
  std::string model = "deepseek-v4-flash";
  std::string format;
  std::vector<int64_t> tokens{1, 4, 16, 64, 256, 1024, 4096, 8192};
  int tp = 1;
  bool fp8 = false;
  bool int8 = false;
  bool zipf = false;
  bool shared = false;
  bool no_tiles = false;
  int runs = 1;
};

std::string time_of(const api::Experts& layer, const Buffer& storage, Workload& workload, int64_t tokens,
                    bool shared) {
  const auto run = [&](int /*index*/, Call call, const Routing& routing) {
    call.storage = storage.data();
    layer.run(call, routing);
  };
  // A card that has just been busy runs up to a tenth slower, which would favour the first column.
  if (tokens >= 16) std::this_thread::sleep_for(std::chrono::milliseconds(100));
  const Measurement result = workload.measure(run, layer.workspace_bytes(tokens), shared);
  return result.passed() ? fmt::format("{:.1f}", result.microseconds)
                         : fmt::format("WRONG {:.2g}", result.error);
}

void run_sweep(const Sweep& sweep) {
  const Model& model = find_model(sweep.model);
  ExpertsShape shape = share_of(shape_in(model, sweep.format), std::nullopt, sweep.tp);
  if (!sweep.shared) shape.shared_width = 0;
  const Target target{cuda::describe_device(0), BILLFISH_BF16,
                      sweep.fp8    ? BILLFISH_ACTIVATIONS_FP8
                      : sweep.int8 ? BILLFISH_ACTIVATIONS_INT8
                                   : BILLFISH_ACTIVATIONS_EXACT};
  std::vector<api::Experts> layers;
  for (const auto backends : {cuda::backends(), cuda::forced_backends()}) {
    for (const Backend* backend : backends) {
      const std::string_view name = backend->name();
      const auto is_named = [&](const auto& start) {
        return sweep.no_tiles ? name == start : name.starts_with(start);
      };
      if (std::ranges::any_of(sweep.backends, is_named) && !backend->unsupported(target, gate_up_of(shape)))
        layers.emplace_back(shape, target, *backend);
    }
  }
  if (layers.empty()) throw std::invalid_argument("no GPU backend named " + sweep.backends[0] + " runs this");

  // A backend's tiles share one layout of weights.
  const checkpoint::MoeLayer random = random_layer(shape, model.score, model.fp8_scales);
  const Buffer storage(target.device, layers.front().info().storage_bytes);
  const api::Transfer transfer{sizeof(api::Transfer), storage.data(), storage.size()};
  layers.front().prepare(0, random.experts, transfer);
  if (sweep.shared) layers.front().prepare(BILLFISH_SHARED_EXPERT, {&random.shared.value(), 1}, transfer);

  fmt::print("{:>6}", "tokens");
  for (const api::Experts& layer : layers) fmt::print(" {:>12}", layer.info().backend);
  for (const int64_t tokens : sweep.tokens) {
    Workload workload(random, target, tokens, sweep.zipf);
    for (int run = 0; run < sweep.runs; ++run) {
      fmt::print("\n{:>6}", tokens);
      for (const api::Experts& layer : layers)
        fmt::print(" {:>12}", time_of(layer, storage, workload, tokens, sweep.shared));
    }
  }
  fmt::print("\n");
}

}  // namespace
}  // namespace billfish::cli

int main(int argc, char** argv) try {
  billfish::cli::Sweep sweep;
  CLI::App app("Times a GPU backend beside each of its tile configurations, in microseconds");
  app.add_option("backends", sweep.backends, "The starts of backends' or tiles' names")->required();
  app.add_option("--model", sweep.model);
  app.add_option("--format", sweep.format);
  app.add_option("--tokens", sweep.tokens)->delimiter(',')->check(CLI::PositiveNumber);
  app.add_option("--tp", sweep.tp)->check(CLI::PositiveNumber);
  app.add_flag("--int8", sweep.int8)->excludes(app.add_flag("--fp8", sweep.fp8));
  app.add_flag("--zipf", sweep.zipf);
  app.add_flag("--shared", sweep.shared, "Include the shared expert");
  app.add_flag("--no-tiles", sweep.no_tiles, "Time only what is named in full");
  app.add_option("--runs", sweep.runs, "Rows for each number of tokens")->check(CLI::PositiveNumber);
  CLI11_PARSE(app, argc, argv);
  billfish::cli::run_sweep(sweep);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
