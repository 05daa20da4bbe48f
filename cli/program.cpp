// The command line's flags, and its errors.
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <set>

#include "checkpoint/config.hpp"
#include "common.hpp"
#include "core/limits.hpp"

namespace billfish::cli {
namespace {

// CLI11's own conversion would read 010 as eight.
int64_t parse_number(std::string_view what, std::string_view text, int64_t least, int64_t most) {
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || number < least || number > most) {
    fail(BILLFISH_INVALID_ARGUMENT, "{} is \"{}\", but must be a whole number from {} to {}", what, text,
         least, most);
  }
  return number;
}

billfish_device parse_device(const std::string& text) {
  constexpr std::string_view kNumbered = "cuda:";
  if (text == "auto") return {BILLFISH_AUTO};
  if (text == "cpu") return {BILLFISH_CPU};
  if (text == "cuda") return {BILLFISH_CUDA};
  if (!text.starts_with(kNumbered)) {
    fail(BILLFISH_INVALID_ARGUMENT, "--device is \"{}\", but must be auto, cpu, cuda or cuda:N", text);
  }
  const int64_t index = parse_number("the N of --device cuda:N", text.substr(kNumbered.size()), 0, INT32_MAX);
  return {BILLFISH_CUDA, static_cast<int32_t>(index)};
}

// 86 for "sm_86". The suffix of "sm_90a" or "sm_100f" is ignored.
int parse_architecture(std::string_view text) {
  if (!text.starts_with("sm")) {
    fail(BILLFISH_INVALID_ARGUMENT, "--as-device is \"{}\", but must be an architecture, such as sm_86",
         text);
  }
  text.remove_prefix(text.starts_with("sm_") ? 3 : 2);  // nvcc spells it sm_90, and the backends sm90
  if (text.ends_with('a') || text.ends_with('f')) text.remove_suffix(1);
  return static_cast<int>(parse_number("the XX of --as-device sm_XX", text, 10, 999));
}

std::vector<int64_t> parse_token_counts(std::string_view text) {
  std::vector<int64_t> counts;
  for (size_t start = 0; start <= text.size();) {
    const size_t end = std::min(text.find(',', start), text.size());
    const std::string count = CLI::detail::trim_copy(std::string(text.substr(start, end - start)));
    counts.push_back(parse_number("a count in --tokens", count, 1, kMaxTokens));
    start = end + 1;
  }
  return counts;
}

CLI::Option* add_value(CLI::App& command, const std::string& name, const std::string& kind,
                       const std::string& help, const std::function<void(const std::string&)>& read) {
  return command.add_option_function<std::string>(name, read, help)->type_name(kind);
}

CLI::Option* add_text(CLI::App& command, const std::string& name, const std::string& kind,
                      const std::string& help, std::string& value) {
  return add_value(command, name, kind, help, [name, &value](const std::string& text) {
    if (text.empty()) fail(BILLFISH_INVALID_ARGUMENT, "{} is empty", name);
    value = text;
  });
}

template <typename Number>
CLI::Option* add_number(CLI::App& command, const std::string& name, const std::string& help, int least,
                        int most, Number& value) {
  return add_value(command, name, "N", help, [=, &value](const std::string& text) {
    value = static_cast<int>(parse_number(name, text, least, most));
  });
}

// Without the flag, the environment's `variable` counts, if there is one.
template <typename T>
void add_choice(CLI::App& command, const std::string& name, const std::string& help,
                const std::vector<std::pair<std::string, T>>& choices, T& value,
                const std::string& variable = "") {
  std::string names;
  for (const auto& choice : choices) names.append(names.empty() ? "" : "|").append(choice.first);
  const std::string source = variable.empty() ? name : name + " or " + variable;
  add_value(command, name, names, help, [=, &value](const std::string& text) {
    const auto found = std::ranges::find(choices, text, &std::pair<std::string, T>::first);
    if (found == choices.end())
      fail(BILLFISH_INVALID_ARGUMENT, "{} is \"{}\", but must be one of {}", source, text, names);
    value = found->second;
  })->envname(variable);
}

template <typename T>
CLI::Option* add_switch(CLI::App& command, const std::string& name, const std::string& help, T& value,
                        T on = 1) {
  return command.add_flag_callback(
      name, [&value, on] { value = on; }, help);
}

CLI::Option* add_checkpoint(CLI::App& command, ModelOptions& options) {
  CLI::Option* checkpoint =
      add_text(command, "CHECKPOINT", "", "A model's folder, or its config, its index or a safetensors file",
               options.checkpoint);
  add_text(command, "--family", "NAME", "Read the model as one of this model_type (default: its own)",
           options.family)
      ->needs(checkpoint);
  return checkpoint;
}

CLI::Option* add_layer(CLI::App& command, const std::string& help, std::optional<int>& layer) {
  return add_number(command, "--layer", help, 0, checkpoint::kMaxLayers - 1, layer);
}

void add_rank(CLI::App& command, const std::string& name, const std::string& help, int32_t& rank,
              int32_t& ranks) {
  add_value(command, name, "RANK/RANKS", help, [name, &rank, &ranks](const std::string& text) {
    const size_t slash = text.find('/');
    if (slash == std::string::npos)
      fail(BILLFISH_INVALID_ARGUMENT, "{} is \"{}\", but must be a rank and a count, such as 0/8", name,
           text);
    ranks =
        static_cast<int32_t>(parse_number("the RANKS of " + name, text.substr(slash + 1), 1, kMaxDimension));
    rank = static_cast<int32_t>(parse_number("the RANK of " + name, text.substr(0, slash), 0, ranks - 1));
  });
}

void add_json(CLI::App& command, bool& json) { add_switch(command, "--json", "Print one JSON object", json); }

CLI::Option* add_device(CLI::App& command, const std::string& help, billfish_device& device) {
  return add_value(command, "--device", "auto|cpu|cuda[:N]", help,
                   [&device](const std::string& text) { device = parse_device(text); });
}

void add_target(CLI::App& command, TargetFlags& target) {
  add_device(command, "Where to run (default: a GPU if one fits)", target.settings.device);
  add_text(command, "--backend", "NAME", "Use this backend or fail (default: the fastest)", target.backend);
  add_choice(command, "--activations", "The type that weights are multiplied by (default: exact)",
             {{"exact", BILLFISH_ACTIVATIONS_EXACT},
              {"fp8", BILLFISH_ACTIVATIONS_FP8},
              {"int8", BILLFISH_ACTIVATIONS_INT8}},
             target.settings.activations, "BILLFISH_ACTIVATIONS");
  add_switch(command, "--batch-invariant", "Make a token's output bits independent of the other tokens",
             target.settings.batch_invariant);
  add_switch(command, "--allow-requantizing",
             "Let weights be rounded again, for a backend that needs power-of-two scales or to widen them",
             target.settings.lossy_changes, int64_t{BILLFISH_ALLOW_REQUANTIZING});
  add_switch(command, "--widen-weights", "Store the weights as bf16, in 2 to 4 times the memory",
             target.settings.widen_weights);
}

void add_in_place(CLI::App& command, TargetFlags& target) {
  add_switch(command, "--weights-in-place",
             "Run on the CPU straight from the files, with no copy of the weights",
             target.settings.weights_in_place);
}

void describe_inspect(CLI::App& command, InspectOptions& options) {
  command.description("Show a checkpoint's layers, formats and sizes, from its headers alone");
  add_checkpoint(command, options)->required();
  add_text(command, "--card", "NAME", "Say whether the weights fit this GPU, such as A800, RTX 4090 or 48GiB",
           options.card);
  add_number(command, "--ranks", "Split the weights among this many GPUs", 1, kMaxExperts, options.ranks);
  add_json(command, options.json);
}

void describe_run(CLI::App& command, RunOptions& options) {
  command.description("Run one MoE layer or one linear layer on a safetensors file");
  add_checkpoint(command, options)->required();
  CLI::Option* layer = add_layer(command, "The MoE layer, counted from 0", options.layer);
  add_text(command, "--linear", "NAME", "The linear layer: its weight's name without .weight", options.linear)
      ->excludes(layer);
  add_text(command, "--input", "FILE", "Holds hidden_states, and token_ids for a hash layer", options.input)
      ->required();
  add_text(command, "--output", "FILE", "Gets output, topk_ids and topk_weights", options.output)->required();
  add_target(command, options.target);
  add_in_place(command, options.target);
}

void describe_check(CLI::App& command, CheckOptions& options) {
  command.description(
      "Run MoE layers and quantised linear layers on this machine and compare them with the float64 oracle");
  add_checkpoint(command, options)->required();
  add_layer(command, "Check this layer alone (default: the whole model)", options.layer);
  add_rank(command, "--tensor-parallel", "Check this rank's run of each expert's width, such as 0/8",
           options.share.tensor_rank, options.share.tensor_ranks);
  add_rank(command, "--expert-parallel", "Check this rank's experts, such as 0/8", options.share.expert_rank,
           options.share.expert_ranks);
  add_json(command, options.json);
  add_target(command, options.target);
  add_in_place(command, options.target);
}

void describe_bench(CLI::App& command, BenchOptions& options) {
  command.description("Time a MoE layer");
  CLI::Option* checkpoint = add_checkpoint(command, options);
  CLI::Option* model =
      add_text(command, "--model", "NAME", "Random weights in a published model's shape", options.model)
          ->excludes(checkpoint);
  std::vector<std::pair<std::string, std::string>> formats;
  formats.reserve(kFormats.size());
  for (const FormatInfo& format : kFormats) formats.emplace_back(format.name, format.name);
  add_choice(command, "--format", "The format of the model's routed experts (default: its own)", formats,
             options.format);
  command.get_option("--format")->needs(model);
  add_layer(command, "The checkpoint's layer (default: the last with experts)", options.layer)
      ->needs(checkpoint);
  add_value(command, "--tokens", "N,N,...", "The batch sizes to time",
            [&options](const std::string& text) { options.tokens = parse_token_counts(text); });
  add_number(command, "--experts", "Use this many experts", 1, kMaxExperts, options.experts);
  add_number(command, "--tp", "Time one of this many tensor-parallel ranks", 1,
             kMaxDimension / kLeastKMultiple, options.tp);
  add_choice(command, "--routing", "How tokens spread over experts (default: uniform)",
             {{"uniform", "uniform"}, {"zipf", "zipf"}}, options.routing);
  add_switch(command, "--routed-only", "Leave out the router and the shared expert", options.routed_only);
  add_choice(command, "--dtype", "The type of inputs and outputs (default: bf16)",
             {{"bf16", BILLFISH_BF16}, {"f16", BILLFISH_F16}}, options.dtype);
  add_json(command, options.json);
  add_target(command, options.target);
}

void describe_doctor(CLI::App& command, DoctorOptions& options) {
  command.description("Show which backends run here, and why the others do not");
  CLI::Option* device =
      add_device(command, "The device to examine (default: a GPU if there is one)", options.device);
  CLI::Option* imagined =
      add_value(command, "--as-device", "sm_XX", "Plan for a GPU that is not present",
                [&options](const std::string& text) { options.architecture = parse_architecture(text); })
          ->excludes(device);
  add_switch(command, "--full", "Also run test cases and a short benchmark on every backend", options.full)
      ->excludes(imagined);
  add_json(command, options.json);
}

void describe_sample(CLI::App& command, SampleOptions& options) {
  command.description("Write a checkpoint of random weights in DeepSeek-V4-Flash's layout and widths");
  add_text(command, "FOLDER", "", "A new or empty folder", options.folder)->required();
  add_number(command, "--experts", "Routed experts in a layer, 12.8 MiB each (default: 16)", 1, kMaxExperts,
             options.experts);
  add_number(command, "--layers", "MoE layers (default: 1)", 1, checkpoint::kMaxLayers, options.layers);
}

// The command runs once all its flags are read, and sets `code`.
template <typename Options>
void add_command(CLI::App& app, const char* name, void (*describe)(CLI::App&, Options&),
                 int (*run)(const Options&), int& code) {
  const auto options = std::make_shared<Options>();
  describe(*app.add_subcommand(name)->callback([=, &code] { code = run(*options); }), *options);
}

}  // namespace

int run_program(int argc, const char* const* argv) try {
  CLI::App app("Runs the published low-precision weights of MoE models on GPUs and CPUs.", "billfish");
  app.set_version_flag("--version", std::string("billfish ") + version());
  app.require_subcommand(0, 1);
  int code = kExitUsage;
  add_command(app, "inspect", describe_inspect, run_inspect, code);
  add_command(app, "run", describe_run, run_layer, code);
  add_command(app, "check", describe_check, run_check, code);
  add_command(app, "bench", describe_bench, run_bench, code);
  add_command(app, "doctor", describe_doctor, run_doctor, code);
  add_command(app, "sample", describe_sample, run_sample, code);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    if (app.get_subcommands().empty() && argc > 1 && argv[1][0] != '-') {
      std::set<std::string> names;
      for (const CLI::App* command : app.get_subcommands(nullptr)) names.insert(command->get_name());
      fail(BILLFISH_INVALID_ARGUMENT, "the command is \"{}\", but must be one of {} (see --help)", argv[1],
           fmt::join(names, ", "));
    }
    fail(BILLFISH_INVALID_ARGUMENT, "{} (see --help)", error.what());
  }
  if (app.get_subcommands().empty()) std::fputs(app.help().c_str(), stderr);
  return code;
} catch (const std::bad_alloc&) {
  print_message("billfish: there is not enough memory");
  return kExitFailure;
} catch (const std::exception& error) {
  print_message("billfish: {}", error.what());
  return status_of(error) == BILLFISH_INVALID_ARGUMENT ? kExitUsage : kExitFailure;
}

}  // namespace billfish::cli
