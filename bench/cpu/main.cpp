// Times the CPU backends beside ggml, on the routed experts of DeepSeek-V4-Flash. docs/cpu.md has the method.
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <chrono>
#include <numeric>
#include <random>
#include <set>

#include "bench/ceilings.hpp"
#include "bench/workload.hpp"
#include "contender.hpp"
#include "cpu/system.hpp"
#include "ops/moe/op.hpp"

namespace billfish::bench {
namespace {

using Contenders = std::vector<std::unique_ptr<Contender>>;

struct Options {
  std::string ggml;
  std::string format = "mxfp4";
  std::string backend;
  std::vector<std::string> activations{"int8", "exact"};
  std::vector<int64_t> tokens{1, 16, 256};
  int experts = 32;
  double seconds = 3;
  bool in_place = false;
};

Weights random_weights(const Options& options) {
  Weights weights{{.struct_size = sizeof(ExpertsShape),
                   .hidden = 4096,
                   .width = 2048,
                   .experts = options.experts,
                   .top_k = 6,
                   .encoding = {options.format == "mxfp4" ? BILLFISH_MXFP4 : BILLFISH_NVFP4}}};
  if (options.format == "fp8") weights.shape.encoding = {BILLFISH_FP8_BLOCK, 128, 128};
  for (int expert = 0; expert < options.experts; ++expert) {
    weights.experts.push_back(reference::random_expert(weights.shape, expert, 1));
  }
  return weights;
}

Batch random_batch(const ExpertsShape& shape, int64_t tokens, uint64_t seed) {
  std::mt19937_64 random(seed);
  Batch batch{tokens, reference::random_normal(tokens * shape.hidden, BILLFISH_BF16, seed)};
  std::vector<int32_t> experts(shape.experts);
  std::iota(experts.begin(), experts.end(), 0);
  for (int64_t token = 0; token < tokens; ++token) {
    std::ranges::shuffle(experts, random);
    for (int choice = 0; choice < shape.top_k; ++choice) {
      batch.ids.push_back(experts[choice]);
      batch.weights.push_back(std::uniform_real_distribution(0.1F, 0.3F)(random));
    }
  }
  return batch;
}

// Each contender's error in the last token. Throws if one is past the contract's limit.
std::vector<double> checked_errors(const Weights& weights, const Batch& batch, const Contenders& contenders) {
  const ExpertsShape& shape = weights.shape;
  const auto expected = [&](reference::Arithmetic arithmetic) {
    return reference::experts(
        shape, [&](int expert) { return weights.experts[expert].view(); },
        reference::widen(std::span(batch.input).last(shape.hidden), BILLFISH_BF16),
        {{batch.ids.end() - shape.top_k, batch.ids.end()},
         {batch.weights.end() - shape.top_k, batch.weights.end()}},
        arithmetic);
  };
  const std::vector<double> exact = expected(reference::Arithmetic::kExact);
  const double narrow_limit =
      1.15 * reference::worst_row_error(expected(reference::Arithmetic::kDeepSeekV4), exact, shape.hidden);
  std::vector<double> errors;
  for (const auto& contender : contenders) {
    contender->stage(batch);
    contender->run();
    const std::vector<double> output = contender->output();
    errors.push_back(reference::worst_row_error(std::span(output).last(shape.hidden), exact, shape.hidden));
    if (errors.back() > (contender->is_exact() ? reference::kLayerTolerance : narrow_limit) ||
        !std::ranges::all_of(output, [](double value) { return std::isfinite(value); })) {
      throw std::runtime_error(fmt::format("{} is wrong by {:.2e}", contender->name(), errors.back()));
    }
  }
  return errors;
}

// Contenders take turns on each batch, so that they meet the same disturbances.
void compare(const Options& options, const Weights& weights, int64_t tokens, const Contenders& contenders) {
  constexpr int kLeastRounds = 5;
  const ExpertsShape& shape = weights.shape;
  const std::vector<double> errors = checked_errors(weights, random_batch(shape, tokens, 0), contenders);
  std::vector<std::vector<double>> times(contenders.size());
  size_t touched = 0;
  int rounds = 0;
  for (double spent = 0; rounds < kLeastRounds || spent < options.seconds;) {
    const Batch batch = random_batch(shape, tokens, ++rounds);
    touched += std::set(batch.ids.begin(), batch.ids.end()).size();
    for (size_t index = 0; index < contenders.size(); ++index) {
      contenders[index]->stage(batch);
      const auto start = std::chrono::steady_clock::now();
      contenders[index]->run();
      times[index].push_back(std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
      spent += times[index].back();
    }
  }
  const double bytes = static_cast<double>(touched) / rounds * cli::expert_bytes(shape);
  for (size_t index = 0; index < contenders.size(); ++index) {
    std::ranges::sort(times[index]);
    const double median = times[index][rounds / 2];
    fmt::print("{:>6}  {:<30} {:>9.2f} {:>9.2f} {:>7.1f} {:>8} {:>8.1e}\n", tokens, contenders[index]->name(),
               median * 1e3, times[index][0] * 1e3, bytes / median / 1e9,
               options.ggml.empty() ? "-" : fmt::format("{:.2f}", times[0][rounds / 2] / median),
               errors[index]);
  }
}

// The one with that name or, without a name, the fastest that runs here.
const Backend& backend_for(const std::string& name, const Target& target, const ExpertsShape& shape) {
  for (const Backend* backend : cpu::backends()) {
    if (!name.empty() && name != backend->name()) continue;
    const auto reason = select::unsupported_reason(*backend, target, select::projections_of(shape));
    if (!reason) return *backend;
    if (!name.empty()) throw std::runtime_error(fmt::format("{} cannot run this layer: {}", name, *reason));
  }
  throw std::runtime_error(fmt::format("there is no backend {}", name));
}

void run(const Options& options) {
  if (!options.ggml.empty() && options.format == "fp8") throw std::runtime_error("ggml has no block FP8");
  const Weights weights = random_weights(options);
  std::optional<Ggml> ggml;
  Contenders contenders;
  if (!options.ggml.empty()) {
    contenders.push_back(ggml_contender(weights, ggml.emplace(options.ggml)));
    fmt::print("ggml {}, commit {}\n", ggml->call<const char*>("ggml_version"),
               ggml->call<const char*>("ggml_commit"));
  }
  const Device device = cpu::describe_device();
  for (const std::string& name : options.activations) {
    Target target{device, BILLFISH_BF16,
                  name == "int8" ? BILLFISH_ACTIVATIONS_INT8 : BILLFISH_ACTIVATIONS_EXACT};
    contenders.push_back(
        billfish_contender(weights, target, backend_for(options.backend, target, weights.shape)));
    target.weights_in_place = true;
    if (options.in_place)
      contenders.push_back(
          billfish_contender(weights, target, backend_for(options.backend, target, weights.shape)));
  }
  fmt::print("{} experts in {} on {} threads of {}, which read {:.1f} GB/s\n\n", options.experts,
             options.format, device.processors, device.name,
             cli::measure_cpu_ceilings(device).bytes_per_microsecond / 1e3);
  fmt::print("{:>6}  {:<30} {:>9} {:>9} {:>7} {:>8} {:>8}\n", "tokens", "", "median ms", "least ms", "GB/s",
             "x ggml", "error");
  for (const int64_t tokens : options.tokens) compare(options, weights, tokens, contenders);
}

}  // namespace
}  // namespace billfish::bench

int main(int argc, char** argv) {
  billfish::bench::Options options;
  CLI::App app("Times the CPU backends beside ggml. OMP_NUM_THREADS sets the threads of both.");
  app.option_defaults()->always_capture_default()->delimiter(',');
  app.add_option("--ggml", options.ggml, "The folder of libggml-base.so and libggml-cpu.so")
      ->check(CLI::ExistingDirectory);
  app.add_option("--format", options.format)->check(CLI::IsMember({"mxfp4", "nvfp4", "fp8"}));
  app.add_option("--backend", options.backend, "Otherwise the fastest that this CPU has");
  app.add_option("--activations", options.activations)->check(CLI::IsMember({"int8", "exact"}));
  app.add_option("--tokens", options.tokens)->check(CLI::Range(1, 8192));
  app.add_option("--experts", options.experts)->check(CLI::Range(6, 256));
  app.add_option("--seconds", options.seconds, "To spend on each token count")->check(CLI::Range(0.0, 600.0));
  app.add_flag("--in-place", options.in_place, "Also run on the published bytes, with no prepared copy");
  CLI11_PARSE(app, argc, argv);
  try {
    billfish::bench::run(options);
  } catch (const std::exception& failure) {
    fmt::print(stderr, "bench_cpu: {}\n", failure.what());
    return 1;
  }
  return 0;
}
