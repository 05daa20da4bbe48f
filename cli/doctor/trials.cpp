#include "doctor/survey.hpp"

#include <algorithm>
#include <map>

#include "bench/models.hpp"
#include "bench/workload.hpp"
#include "formats/random_weights.hpp"
#include "select/family.hpp"

namespace billfish::cli {
namespace {

using reference::Arithmetic;

constexpr uint64_t kCaseSeed = 1;

// With empty slots and repeated ids. The last expert gets no token.
HostRouting awkward_routing(const ExpertsShape& shape, int64_t tokens) {
  HostRouting routing;
  for (int64_t slot = 0; slot < tokens * shape.top_k; ++slot) {
    const int64_t drawn = (slot * slot + slot / 3) % (shape.experts - 1);
    routing.ids.push_back(slot % 11 == 10 ? -1 : static_cast<int32_t>(drawn));
    routing.weights.push_back(0.3F + 0.1F * static_cast<float>(slot % 7));
  }
  return routing;
}

// A small layer of an awkward shape. Its weights, inputs and the oracle's outputs serve every backend.
class Case {
 public:
  Case(const char* name, const ExpertsShape& shape, DType dtype, DType scales_dtype,
       std::vector<int64_t> counts)
      : name_(name),
        dtype_(dtype),
        counts_(std::move(counts)),
        experts_(random_layer(shape, BILLFISH_SOFTMAX, scales_dtype)),
        input_(reference::random_normal(counts_.back() * shape.hidden, dtype, kCaseSeed)),
        routing_(awkward_routing(shape, counts_.back())) {}

  Case(const char* name, const LinearShape& shape, DType dtype, std::vector<int64_t> counts)
      : name_(name),
        dtype_(dtype),
        counts_(std::move(counts)),
        linear_shape_(shape),
        weight_(reference::random_matrix(projection_of(shape), kCaseSeed)),
        input_(reference::random_normal(counts_.back() * shape.k, dtype, kCaseSeed)) {}

  // `options` name the backend. Whatever the library refuses or fails at goes into the trial.
  void run(billfish_options options, Trial& trial) {
    options.dtype = dtype_;
    try {
      const Accuracy result = compare(prepared(options), options.activations);
      trial.error = std::max(trial.error, result.error / result.tolerance);
      if (!result.passed())
        fail(BILLFISH_INTERNAL_ERROR, "the error is {:.2e}, and the limit {:.2e}", result.error,
             result.tolerance);
      ++trial.passed;
    } catch (const std::runtime_error& error) {
      const auto* refusal =
          dynamic_cast<const Error*>(&error);  // a kernel's fault shows later, when its output is read
      const bool declined = refusal != nullptr && refusal->status() == BILLFISH_UNSUPPORTED;
      (declined ? trial.declined : trial.failures).push_back(fmt::format("{}: {}", name_, error.what()));
    }
  }

 private:
  [[nodiscard]] Layer prepared(const billfish_options& options) const {
    for (const Candidate& candidate :
         experts_ ? plan_experts(experts_->shape, options) : plan_linear(linear_shape_, options)) {
      if (candidate.verdict == BILLFISH_FAILED_PROBE) throw std::runtime_error(candidate.reason);
    }
    Layer layer = experts_ ? Layer::experts(experts_->shape, options) : Layer::linear(linear_shape_, options);
    experts_ ? prepare_all(layer, *experts_) : layer.prepare_linear(weight_.view());
    return layer;
  }

  // For each call in turn.
  [[nodiscard]] std::vector<double> oracle(Arithmetic arithmetic, int64_t columns) {
    std::vector<double>& all = outputs_[arithmetic];
    if (all.empty()) {
      const std::vector<double> input = reference::widen(input_, dtype_);
      all = experts_ ? oracle_output(*experts_, input, routing_, arithmetic)
                     : reference::linear(linear_shape_.encoding, weight_.view(), input, arithmetic);
    }
    std::vector<double> calls;
    for (const int64_t tokens : counts_)
      calls.insert(calls.end(), all.begin(), all.begin() + tokens * columns);
    return calls;
  }

  // The calls count as one batch, since the rounding errors of a few narrow rows are mostly chance.
  [[nodiscard]] Accuracy compare(const Layer& layer, billfish_activations activations) {
    const billfish_layer_info info = layer.info();
    std::vector<uint16_t> calls;
    for (const int64_t tokens : counts_) {
      const auto input = std::span(input_).first(tokens * info.inputs);
      const HostRouting routing = routing_.rows(0, tokens, info.top_k);
      const std::vector<uint16_t> output = run_tokens(layer, input, routing);
      if (output != run_tokens(layer, input, routing)) {
        fail(BILLFISH_INTERNAL_ERROR, "two equal calls with {} token(s) gave different bits", tokens);
      }
      calls.insert(calls.end(), output.begin(), output.end());
    }
    const Expected expected([&](Arithmetic arithmetic) { return oracle(arithmetic, info.outputs); },
                            activations, info.outputs,
                            experts_ ? reference::kLayerTolerance : reference::kGemmTolerance);
    return expected.judge(calls, dtype_);
  }

  const char* name_;
  DType dtype_;
  std::vector<int64_t> counts_;  // of tokens; each call takes the first so many, and the last call all
  std::optional<checkpoint::MoeLayer> experts_;  // or else the next two
  LinearShape linear_shape_{};
  reference::OwnedMatrix weight_;
  std::vector<uint16_t> input_;
  HostRouting routing_;
  std::map<Arithmetic, std::vector<double>> outputs_;
};

std::vector<Case> cases_for(const Encoding& encoding) {
  const ExpertsShape ragged{.hidden = 352,
                            .width = 96,
                            .shared_width = 160,
                            .experts = 9,
                            .top_k = 3,
                            .encoding = encoding,
                            .shared_encoding = encoding,
                            .limit = 2};
  const ExpertsShape gpt_oss{.hidden = 288,
                             .width = 160,
                             .experts = 5,
                             .top_k = 2,
                             .encoding = encoding,
                             .gating = BILLFISH_SWIGLU_GPT_OSS,
                             .limit = 7,
                             .gate_up_bias = 1,
                             .down_bias = 1};
  const ExpertsShape latent{.hidden = 288,
                            .width = 160,
                            .shared_width = 96,
                            .experts = 5,
                            .top_k = 2,
                            .encoding = encoding,
                            .shared_encoding = encoding,
                            .gating = BILLFISH_GEGLU_TANH,
                            .shared_gate = 1,
                            .latent = 128,
                            .latent_in_encoding = encoding,
                            .latent_out_encoding = encoding};
  const ExpertsShape busy{.hidden = 256, .width = 128, .experts = 2, .top_k = 1, .encoding = encoding};
  const LinearShape deep{.features = 72, .k = 2880, .encoding = encoding, .bias = 1};
  const LinearShape shallow{.features = 200, .k = 96, .encoding = encoding};
  return {{"ragged experts and a shared one", ragged, BILLFISH_BF16, BILLFISH_E8M0, {1, 33, 1, 100}},
          {"gpt-oss's gating and biases, in fp16", gpt_oss, BILLFISH_F16, BILLFISH_E8M0, {1, 8, 70}},
          {"GELU, a latent width and a gated shared expert", latent, BILLFISH_BF16, BILLFISH_E8M0, {1, 70}},
          {"one busy expert", busy, BILLFISH_BF16, BILLFISH_F32, {300}},
          {"a deep linear layer with a bias", deep, BILLFISH_BF16, {1, 16, 70}},
          {"a shallow linear layer, in fp16", shallow, BILLFISH_F16, {1, 130}}};
}

struct Entry {
  const Choice* choice;
  Candidate candidate;  // as it was judged when no backend was named
};

std::vector<Entry> entries_of(const Survey& survey) {
  const std::string_view demanded = select::variable(select::kDemandVariable);
  std::vector<Entry> entries;
  for (const std::string& backend : survey.backends) {
    if (std::ranges::count(survey.disabled, backend) > 0 || (!demanded.empty() && backend != demanded))
      continue;
    for (const Choice& choice : survey.choices) {
      if (choice.chosen && choice.chosen->backend == backend) entries.push_back({&choice, *choice.chosen});
      for (const Candidate& candidate : choice.rejected) {
        if (candidate.backend == backend && candidate.device.kind == survey.device.kind) {
          entries.push_back({&choice, candidate});
        }
      }
    }
  }
  std::stable_partition(entries.begin(), entries.end(),
                        [](const Entry& entry) { return entry.candidate.verdict != BILLFISH_EXCLUDED; });
  return entries;
}

// Its outputs are checked too, and on a GPU its largest batch reaches the tiles that no small case does.
void run_benchmark(const checkpoint::MoeLayer& layer, const billfish_options& options, Trial& trial) {
  const Subject subject(layer, options, false);
  const Device& device = subject.device();
  const cuda::DeviceScope scope(device);
  std::vector<int64_t> counts{1, 16};
  if (device.kind == BILLFISH_CUDA) counts.push_back(1024);
  for (const int64_t tokens : counts) {
    Workload workload(layer, {device, BILLFISH_BF16, options.activations}, tokens, false);
    const Measurement measured = subject.measure(workload, false, false);
    if (measured.passed()) {
      trial.timings.push_back({tokens, measured.microseconds});
    } else {
      trial.failures.push_back(
          fmt::format("the benchmark with {} token(s): the error is {:.2e}, and the limit {:.2e}", tokens,
                      measured.error, measured.tolerance));
    }
  }
}

// A format's layers, each made when a backend first needs it.
struct Layers {
  std::vector<Case> cases;
  std::optional<checkpoint::MoeLayer> timed;
};

// Nothing, if the backend does not take the choice's layer even when it is named.
std::optional<Trial> examine(const Entry& entry, const Device& device, Layers& layers) {
  const Choice& choice = *entry.choice;
  const Encoding encoding = choice.format->usual_encoding();
  Trial trial{.backend = entry.candidate.backend,
              .format = choice.format->name,
              .activations = choice.activations,
              .is_held_back = entry.candidate.verdict == BILLFISH_EXCLUDED};
  const billfish_options options{.device = {device.kind, device.index},
                                 .activations = choice.activations,
                                 .backend = entry.candidate.backend.c_str()};
  try {
    const std::vector<Candidate> report = plan_experts(surveyed_shape(encoding), options);
    const Candidate& named = *std::ranges::find(report, trial.backend, &Candidate::backend);
    if (named.verdict == BILLFISH_DECLINED) return std::nullopt;
    trial.probe_milliseconds = named.probe_milliseconds;
    if (named.verdict != BILLFISH_CHOSEN) throw std::runtime_error(named.reason);
    if (layers.cases.empty()) layers.cases = cases_for(encoding);
    for (Case& each : layers.cases) each.run(options, trial);
    const bool matters = trial.is_held_back || entry.candidate.verdict == BILLFISH_CHOSEN;
    // On exact activations it has been timed already.
    if (matters && trial.failures.empty() && named.activations == choice.activations) {
      if (!layers.timed) layers.timed = random_layer(timed_shape(device, encoding), BILLFISH_SOFTMAX);
      run_benchmark(*layers.timed, options, trial);
    }
  } catch (const std::runtime_error& error) {
    trial.failures.emplace_back(error.what());
  }
  return trial;
}

}  // namespace

// On a GPU, a quarter of DeepSeek-V4-Flash's width and an eighth of its experts.
ExpertsShape timed_shape(const Device& device, const Encoding& encoding) {
  const bool on_gpu = device.kind == BILLFISH_CUDA;
  ExpertsShape shape = share_of(surveyed_shape(encoding), on_gpu ? 32 : 8, on_gpu ? 4 : 8);
  if (!on_gpu) shape.hidden /= 4;
  return shape;
}

std::vector<Trial> run_trials(const Survey& survey, const std::function<void(const Trial&)>& show) {
  std::map<const FormatInfo*, Layers> layers;
  std::vector<Trial> trials;
  for (const Entry& entry : entries_of(survey)) {
    if (const auto trial = examine(entry, survey.device, layers[entry.choice->format]))
      show(trials.emplace_back(*trial));
  }
  return trials;
}

}  // namespace billfish::cli
