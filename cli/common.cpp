#include "common.hpp"

#include <fmt/core.h>

#include <array>
#include <charconv>
#include <set>

namespace billfish::cli {

billfish_options TargetFlags::options(billfish_dtype dtype, Progress* progress) const {
  billfish_options options{.struct_size = sizeof options,
                           .device = device,
                           .dtype = dtype,
                           .activations = activations,
                           .backend = backend.empty() ? nullptr : backend.c_str(),
                           .progress_context = progress,
                           .batch_invariant = batch_invariant ? 1 : 0,
                           .lossy_changes = allow_requantizing ? BILLFISH_ALLOW_REQUANTIZING : 0,
                           .widen_weights = widen_weights ? 1 : 0,
                           .weights_in_place = weights_in_place ? 1 : 0};
  if (progress != nullptr) {
    options.progress = [](void* context, int64_t done, int64_t total) {
      static_cast<Progress*>(context)->update(done, total);
    };
  }
  return options;
}

int64_t parse_number(std::string_view what, std::string_view text, int64_t least, int64_t most) {
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size() || number < least || number > most) {
    throw UsageError(
        fmt::format("{} is \"{}\", but must be a whole number from {} to {}", what, text, least, most));
  }
  return number;
}

billfish_device parse_device(const std::string& text) {
  constexpr std::string_view kNumbered = "cuda:";
  if (text == "auto") return {BILLFISH_AUTO};
  if (text == "cpu") return {BILLFISH_CPU};
  if (text == "cuda") return {BILLFISH_CUDA};
  if (!text.starts_with(kNumbered)) {
    throw UsageError(fmt::format("--device is \"{}\", but must be auto, cpu, cuda or cuda:N", text));
  }
  const int64_t index = parse_number("the N of --device cuda:N", text.substr(kNumbered.size()), 0, INT32_MAX);
  return {BILLFISH_CUDA, static_cast<int32_t>(index)};
}

int parse_architecture(std::string_view text) {
  if (!text.starts_with("sm")) {
    throw UsageError(fmt::format("--as-device is \"{}\", but must be an architecture, such as sm_86", text));
  }
  text.remove_prefix(text.starts_with("sm_") ? 3 : 2);  // nvcc spells it sm_90, and the backends sm90
  if (text.ends_with('a') || text.ends_with('f')) text.remove_suffix(1);
  return static_cast<int>(parse_number("the XX of --as-device sm_XX", text, 10, 999));
}

const char* activations_name(billfish_activations activations) {
  static constexpr std::array kNames{"exact", "fp8", "int8"};
  return kNames.at(activations);
}

void warn_of_requantizing(const billfish_layer_info& info) {
  if (info.requantized_matrices == 0) return;
  print_message(fmt::format("{} matrices were requantised for {}, which changed them by up to {:.2f}%.",
                            info.requantized_matrices, info.backend, 100 * info.requantization_error));
}

std::vector<std::string> fallback_notes(const billfish_candidate* report) {
  std::vector<std::string> notes;
  const char* gpu_obstacle = nullptr;  // the last backend's, since that one asks the least of a GPU
  for (const billfish_candidate* entry = report; entry != nullptr; entry = entry->next) {
    const bool failed = entry->verdict == BILLFISH_FAILED_PROBE;
    if (failed) notes.push_back(fmt::format("{} is not used, because {}.", entry->backend, entry->reason));
    if (entry->device.kind == BILLFISH_CUDA) {
      if (failed || entry->verdict == BILLFISH_DECLINED) gpu_obstacle = entry->reason;
    } else if (entry->verdict == BILLFISH_CHOSEN && gpu_obstacle != nullptr) {
      notes.push_back(fmt::format(
          "Running on the CPU, since no GPU backend takes the layer ({}). `billfish doctor` says more.",
          gpu_obstacle));
    }
  }
  return notes;
}

void warn_of_fallback(const billfish_layer_info& info) {
  static std::set<std::string> printed;
  for (const std::string& note : fallback_notes(info.report)) {
    if (printed.insert(note).second) print_message(note);
  }
}

Device device_of(const billfish_layer_info& info) {
  return {.kind = info.device.kind, .index = info.device.index, .name = info.device_name};
}

}  // namespace billfish::cli
