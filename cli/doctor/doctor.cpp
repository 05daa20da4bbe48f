// `billfish doctor`
#include <algorithm>

#include "commands.hpp"
#include "doctor/advice.hpp"
#include "doctor/text.hpp"
#include "json_object.hpp"

namespace billfish::cli {
namespace {

void print_lines(const Lines& lines) { std::ranges::for_each(lines, print_line); }

template <typename T>
std::vector<JsonObject> json_list(const std::vector<T>& values, JsonObject (*convert)(const T&)) {
  std::vector<JsonObject> list(values.size());
  std::ranges::transform(values, list.begin(), convert);
  return list;
}

JsonObject rejection_json(const Candidate& candidate) {
  constexpr std::array kVerdicts{"chosen", "outranked", "excluded", "declined", "failed_probe"};
  return JsonObject()
      .add("backend", candidate.backend)
      .add("reason", candidate.reason)
      .add("verdict", kVerdicts.at(candidate.verdict));
}

JsonObject choice_json(const Choice& choice) {
  std::optional<std::string> backend;
  std::optional<std::string> runs_on;
  std::optional<double> probe_milliseconds;
  if (choice.chosen) {
    backend = choice.chosen->backend;
    runs_on = activations_name(choice.chosen->activations);
    if (choice.chosen->probe_milliseconds > 0) probe_milliseconds = choice.chosen->probe_milliseconds;
  }
  return JsonObject()
      .add("format", choice.format.name)
      .add("activations", activations_name(choice.activations))
      .add("backend", backend)
      .add("runs_on", runs_on)
      .add("probe_ms", probe_milliseconds)
      .add("rejected", json_list(choice.rejected, rejection_json));
}

JsonObject timing_json(const TrialTiming& timing) {
  return JsonObject().add("tokens", timing.tokens).add("us", timing.microseconds);
}

JsonObject trial_json(const Trial& trial) {
  return JsonObject()
      .add("backend", trial.backend)
      .add("format", trial.format)
      .add("activations", activations_name(trial.activations))
      .add("held_back", trial.is_held_back)
      .add("probe_ms", trial.probe_milliseconds)
      .add("cases_passed", trial.passed)
      .add("error_over_limit", trial.error)
      .add("declined", trial.declined)
      .add("failures", trial.failures)
      .add("timings", json_list(trial.timings, timing_json));
}

JsonObject survey_json(const Survey& survey) {
  const auto version_of = [](int number) {
    return number == 0 ? std::nullopt : std::optional(cuda_version_text(number));
  };
  const Device& device = survey.device;
  return JsonObject()
      .add("device", device.name)
      .add("architecture", device.kind == BILLFISH_CUDA ? std::optional(device.architecture) : std::nullopt)
      .add("imagined", survey.is_imagined)
      .add("version", version())
      .add("cuda_runtime", version_of(survey.cuda.runtime))
      .add("cuda_driver", version_of(survey.cuda.driver))
      .add("choices", json_list(survey.choices, choice_json))
      .add("advice", advice_on(survey));
}

}  // namespace

int run_doctor(const DoctorOptions& options) {
  if (!options.json && !options.architecture) print_lines(heading_lines());
  const Survey survey =
      options.architecture ? survey_architecture(*options.architecture) : survey_machine(options.device);
  if (!options.json) print_lines(survey_lines(survey));

  std::vector<Trial> trials;
  if (options.full) {
    if (!options.json) print_lines(trials_heading_lines(survey.device));
    run_trials(survey, [&](const Trial& trial) {
      trials.push_back(trial);
      std::ranges::for_each(trial_lines(trial), options.json ? print_message : print_line);
    });
  }
  const auto failed =
      std::ranges::count_if(trials, [](const Trial& trial) { return !trial.failures.empty(); });
  // Trying nothing must not pass.
  const bool passed = !survey.has_failed_probe() && failed == 0 && (!options.full || !trials.empty());
  if (options.json) {
    JsonObject json = survey_json(survey).add("passed", passed);
    if (options.full) json.add("trials", json_list(trials, trial_json));
    print_line(json.text());
  } else if (options.full) {
    print_lines({"", fmt::format("{} trial(s) passed, {} failed.", std::ssize(trials) - failed, failed)});
  }
  return passed ? kExitSuccess : kExitFailure;
}

}  // namespace billfish::cli
