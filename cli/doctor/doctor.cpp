// `billfish doctor`: its report as text, fit to be pasted into a bug report, and as JSON.
#include <fmt/ranges.h>
#include <sys/utsname.h>

#include <algorithm>

#include "common.hpp"
#include "doctor/survey.hpp"
#include "doctor/tiles.hpp"
#include "json.hpp"
#include "select/family.hpp"

namespace billfish::cli {
namespace {

constexpr std::string_view kTrialRow = "{:<16} {:<9} {:<11} {:>9} {:>6} {:>11}{}";

std::string device_line(const Survey& survey) {
  const Device& device = survey.device;
  if (survey.is_imagined)
    return fmt::format("Device: {}, imagined. This is a plan: nothing was run.", device.name);
  if (device.kind == BILLFISH_CPU)
    return fmt::format("Device: {}, {} thread(s)", device.name, device.processors);
  return fmt::format("Device: {} (cuda:{}), SM{}, {} multiprocessors, {} of shared memory for a block",
                     device.name, device.index, device.architecture, device.processors,
                     readable_bytes(static_cast<int64_t>(device.shared_bytes_per_block)));
}

void print_table(const Survey& survey) {
  std::vector<std::string> lines{"Activations:"};
  const auto add_cell = [&](std::string_view cell) {
    constexpr size_t kColumnWidth = 20;
    std::string& line = lines.back();
    line.resize(round_up(line.size() + 1, kColumnWidth), ' ');
    line += cell;
  };
  std::ranges::for_each(kActivationsNames, add_cell);
  bool has_mark = false;
  for (const Choice& choice : survey.choices) {
    if (choice.activations == kSurveyedActivations.front()) lines.emplace_back(choice.format->name);
    const bool stays_exact = choice.chosen && choice.chosen->activations != choice.activations;
    add_cell(choice.chosen ? choice.chosen->backend + (stays_exact ? " *" : "") : "none");
    has_mark |= stays_exact;
  }
  for (const std::string& line : lines) print_to(stdout, line);
  if (has_mark) print_line("* multiplies this format by exact activations all the same");
}

// Where a reason holds: " (int8)", " (nvfp4, mxfp4 with fp8)", or nothing for everywhere.
std::string scope_of(std::vector<const Choice*> choices) {
  if (choices.size() == kSurveyedFormats.size() * kSurveyedActivations.size()) return "";
  std::vector<std::string> parts;
  const auto take_whole = [&](const char* name, size_t size, const auto& belongs) {
    if (static_cast<size_t>(std::ranges::count_if(choices, belongs)) != size) return;
    std::erase_if(choices, belongs);
    parts.emplace_back(name);
  };
  for (const billfish_activations activations : kSurveyedActivations) {
    take_whole(kActivationsNames.at(activations), kSurveyedFormats.size(),
               [&](const Choice* choice) { return choice->activations == activations; });
  }
  for (const FormatInfo* format : kSurveyedFormats) {
    take_whole(format->name, kSurveyedActivations.size(),
               [&](const Choice* choice) { return choice->format == format; });
  }
  for (const Choice* choice : choices) {
    parts.push_back(
        fmt::format("{} with {}", choice->format->name, kActivationsNames.at(choice->activations)));
  }
  return fmt::format(" ({})", fmt::join(parts, ", "));
}

void add_reasons(const Survey& survey, const std::string& backend, std::vector<std::string>& lines) {
  using Reason = std::pair<std::string, std::vector<const Choice*>>;
  std::vector<Reason> reasons;
  for (const Choice& choice : survey.choices) {
    const auto rejected = std::ranges::find(choice.rejected, backend, &Candidate::backend);
    if (rejected == choice.rejected.end()) continue;
    const auto known = std::ranges::find(reasons, rejected->reason, &Reason::first);
    (known == reasons.end() ? reasons.emplace_back(Reason{rejected->reason, {}}) : *known)
        .second.push_back(&choice);
  }
  for (const auto& [reason, choices] : reasons) {
    lines.push_back(fmt::format("  {}{}: {}", backend, scope_of(choices), reason));
  }
}

// A reason is left to "Not chosen" unless it is the operation's own.
void print_operation(const Operation& operation) {
  std::vector<std::string> used;
  std::string failures;
  for (const Candidate& candidate : operation.report) {
    if (is_used(candidate)) used.push_back(candidate.backend);
    if (candidate.verdict == BILLFISH_FAILED_PROBE)
      failures += fmt::format(" ({} FAILED: {})", candidate.backend, candidate.reason);
  }
  print_line("  {:<18}{}{}{}", operation.name, used.empty() ? "none" : "", fmt::join(used, ", then "),
             failures);
}

// The versions and the environment, which are known even if the survey fails.
void print_heading() {
  const cuda::Versions cuda = cuda::versions();
  utsname system{};
  uname(&system);
  print_line("Billfish {} on {} {} {}, built {}", version(), system.sysname, system.release, system.machine,
             cuda.runtime == 0 ? "without CUDA" : "with CUDA " + cuda_version_text(cuda.runtime));
  if (cuda.runtime != 0)
    print_line("NVIDIA driver: {}", cuda.driver == 0 ? "none" : "for CUDA " + cuda_version_text(cuda.driver));
  for (const char* name : {select::kDemandVariable, select::kDisableVariable, "CUDA_VISIBLE_DEVICES"}) {
    if (const char* value = std::getenv(name)) print_line("Environment: {}={}", name, value);
  }
}

// After an empty line.
void print_section(std::string_view first_line) {
  print_line("");
  print_to(stdout, first_line);
}

void print_survey(const Survey& survey) {
  print_to(stdout, device_line(survey));
  if (const Device& device = survey.device; device.bytes_per_microsecond > 0) {
    print_line("Planners take its peaks to be {:.0f} GB/s, and {:.0f} TFLOP/s on mma.sync.",
               device.bytes_per_microsecond / 1e3, device.mma_operations_per_microsecond / 1e6);
  }
  print_line("");
  print_table(survey);
  print_section("Other operations:");
  std::ranges::for_each(survey.operations, print_operation);
  std::vector<std::string> reasons;
  for (const std::string& backend : survey.backends) add_reasons(survey, backend, reasons);
  if (!reasons.empty()) print_section("Not chosen:");
  for (const std::string& reason : reasons) print_to(stdout, reason);
  std::ranges::for_each(advice_on(survey), print_section);
}

void print_trials_heading(const Device& device) {
  const ExpertsShape shape = timed_shape(device, {});
  print_section(fmt::format("Each backend, by name. The times are of {} random experts of {} x {}, top-{}.",
                            shape.experts, shape.hidden, shape.width, shape.top_k));
  print_line(kTrialRow, "backend", "format", "activations", "probe, ms", "cases", "error/limit",
             "  tokens: us");
}

void print_trial(std::FILE* stream, const Trial& trial) {
  std::string notes;
  const auto add_note = [&](std::string_view note) {
    notes.append(notes.empty() ? "  " : ", ").append(note);
  };
  for (const auto& [tokens, microseconds] : trial.timings)
    add_note(fmt::format("{}: {:.1f}", tokens, microseconds));
  if (trial.is_held_back) add_note("held back");
  print_to(stream,
           fmt::format(kTrialRow, trial.backend, trial.format, kActivationsNames.at(trial.activations),
                       fmt::format("{:.1f}", trial.probe_milliseconds),
                       trial.failures.empty() ? fmt::format("{} ok", trial.passed) : "FAILED",
                       fmt::format("{:.2f}", trial.error), notes));
  for (const std::string& failure : trial.failures) print_to(stream, "  failed: " + failure);
  for (const std::string& reason : trial.declined) print_to(stream, "  declined: " + reason);
}

template <typename T>
std::vector<Json> json_list(const std::vector<T>& values, Json (*convert)(const T&)) {
  std::vector<Json> list(values.size());
  std::ranges::transform(values, list.begin(), convert);
  return list;
}

Json rejection_json(const Candidate& candidate) {
  constexpr std::array kVerdicts{"chosen", "outranked", "excluded", "declined", "failed_probe"};
  return {{"backend", candidate.backend},
          {"reason", candidate.reason},
          {"verdict", kVerdicts.at(candidate.verdict)}};
}

Json choice_json(const Choice& choice) {
  const std::optional<Candidate>& chosen = choice.chosen;
  return {{"format", choice.format->name},
          {"activations", kActivationsNames.at(choice.activations)},
          {"backend", chosen ? Json(chosen->backend) : Json()},
          {"runs_on", chosen ? Json(kActivationsNames.at(chosen->activations)) : Json()},
          {"needs_power_of_two_scales", chosen && chosen->needs_power_of_two_scales},
          {"probe_ms", chosen && chosen->probe_milliseconds > 0 ? Json(chosen->probe_milliseconds) : Json()},
          {"rejected", json_list(choice.rejected, rejection_json)}};
}

Json operation_json(const Operation& operation) {
  std::vector<std::string> backends;
  std::vector<Candidate> rejected;
  double probe_milliseconds = 0;
  for (const Candidate& candidate : operation.report) {
    is_used(candidate) ? backends.push_back(candidate.backend) : rejected.push_back(candidate);
    probe_milliseconds += candidate.probe_milliseconds;
  }
  return {{"operation", operation.name},
          {"backends", backends},
          {"probe_ms", probe_milliseconds},
          {"rejected", json_list(rejected, rejection_json)}};
}

Json timing_json(const TrialTiming& timing) {
  return {{"tokens", timing.tokens}, {"us", timing.microseconds}};
}

Json trial_json(const Trial& trial) {
  return {{"backend", trial.backend},
          {"format", trial.format},
          {"activations", kActivationsNames.at(trial.activations)},
          {"held_back", trial.is_held_back},
          {"probe_ms", trial.probe_milliseconds},
          {"cases_passed", trial.passed},
          {"error_over_limit", trial.error},
          {"declined", trial.declined},
          {"failures", trial.failures},
          {"timings", json_list(trial.timings, timing_json)}};
}

Json tile_json(const TileTiming& timing) { return {{"tile", timing.tile}, {"us", timing.microseconds}}; }

Json contest_json(const Contest& contest) {
  return {{"operation", contest.operation},
          {"call", contest.shape},
          {"planned_us", contest.planned_microseconds},
          {"planner_loses", contest.planner_loses()},
          {"timings", json_list(contest.timings, tile_json)},
          {"failures", contest.failures}};
}

Json survey_json(const Survey& survey) {
  const auto version_of = [](int number) { return number == 0 ? Json() : Json(cuda_version_text(number)); };
  const Device& device = survey.device;
  return {{"device", device.name},
          {"architecture", device.kind == BILLFISH_CUDA ? std::optional(device.architecture) : std::nullopt},
          {"imagined", survey.is_imagined},
          {"version", version()},
          {"cuda_runtime", version_of(survey.cuda.runtime)},
          {"cuda_driver", version_of(survey.cuda.driver)},
          {"choices", json_list(survey.choices, choice_json)},
          {"operations", json_list(survey.operations, operation_json)},
          {"advice", advice_on(survey)}};
}

}  // namespace

int run_doctor(const DoctorOptions& options) {
  if (!options.json && !options.architecture) print_heading();
  const Survey survey =
      options.architecture ? survey_architecture(*options.architecture) : survey_machine(options.device);
  if (!options.json) print_survey(survey);

  std::vector<Trial> trials;
  if (options.full) {
    if (!options.json) print_trials_heading(survey.device);
    trials =
        run_trials(survey, [&](const Trial& trial) { print_trial(options.json ? stderr : stdout, trial); });
  }
  const auto failed =
      std::ranges::count_if(trials, [](const Trial& trial) { return !trial.failures.empty(); });
  // Trying nothing must not pass.
  bool passed = !survey.has_failed_probe() && failed == 0 && (!options.full || !trials.empty());
  if (options.full && !options.json)
    print_section(fmt::format("{} trial(s) passed, {} failed.", std::ssize(trials) - failed, failed));
  // A failure may have ended all use of the GPU.
  const std::vector<Contest> contests =
      options.full && passed ? hold_contests(survey) : std::vector<Contest>();
  passed &= std::ranges::all_of(contests, [](const Contest& contest) { return contest.failures.empty(); });
  if (options.json) {
    Json json = survey_json(survey);
    json["passed"] = passed;
    if (options.full) json["trials"] = json_list(trials, trial_json);
    if (options.full) json["tiles"] = json_list(contests, contest_json);
    print_to(stdout, json_text(json));
  } else if (!contests.empty()) {
    print_section("Each tile, beside the planner's choice:");
    for (const std::string& line : contest_lines(contests)) print_to(stdout, line);
  }
  return passed ? kExitSuccess : kExitFailure;
}

}  // namespace billfish::cli
