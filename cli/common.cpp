#include "common.hpp"

#include <fmt/core.h>

#include <array>
#include <charconv>

namespace billfish::cli {

billfish_options TargetFlags::options(billfish_dtype dtype, Progress* progress) const {
  billfish_options options{.struct_size = sizeof options,
                           .device = device,
                           .dtype = dtype,
                           .activations = activations,
                           .backend = backend.empty() ? nullptr : backend.c_str(),
                           .progress_context = progress,
                           .batch_invariant = batch_invariant ? 1 : 0,
                           .lossy_changes = allow_requantizing ? BILLFISH_ALLOW_REQUANTIZING : 0};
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

const char* activations_name(billfish_activations activations) {
  static constexpr std::array kNames{"exact", "fp8", "int8"};
  return kNames.at(activations);
}

void warn_of_requantizing(const billfish_layer_info& info) {
  if (info.requantized_matrices == 0) return;
  print_message(fmt::format("{} matrices were requantised for {}, which changed them by up to {:.2f}%.",
                            info.requantized_matrices, info.backend, 100 * info.requantization_error));
}

Device device_of(const billfish_layer_info& info) {
  return {.kind = info.device.kind, .index = info.device.index, .name = info.device_name};
}

}  // namespace billfish::cli
