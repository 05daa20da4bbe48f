#include "common.hpp"

#include <set>

namespace billfish::cli {

billfish_options TargetFlags::options(billfish_dtype dtype, Progress* progress) const {
  billfish_options options = settings;
  options.dtype = dtype;
  options.backend = backend.empty() ? nullptr : backend.c_str();
  options.progress_context = progress;
  if (progress != nullptr) {
    options.progress = [](void* context, int64_t done, int64_t total) {
      static_cast<Progress*>(context)->update(done, total);
    };
  }
  return options;
}

billfish_status status_of(const std::exception& error) {
  if (const auto* failure = dynamic_cast<const Failure*>(&error)) return failure->status();
  if (const auto* refusal = dynamic_cast<const Error*>(&error)) return refusal->status();
  return BILLFISH_INTERNAL_ERROR;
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

void warn_about(const billfish_layer_info& info) {
  static std::set<std::string> printed;
  for (const std::string& note : fallback_notes(info.report)) {
    if (printed.insert(note).second) print_to(stderr, note);
  }
  if (info.requantized_matrices == 0) return;
  print_message("{} matrices were requantised for {}, which changed them by up to {:.2f}%.",
                info.requantized_matrices, info.backend, 100 * info.requantization_error);
}

void note_routed_only(const checkpoint::ModelConfig& config) {
  if (config.family->routed_only.empty()) return;
  print_message("Billfish runs only the routed experts of a {} layer, since {}.", config.family->model_type,
                config.family->routed_only);
}

int64_t expert_bytes(const Projection& gate_up, const Projection& down) {
  const auto matrix_bytes = [](const Projection& each) {
    const int64_t scales = scale_rows(each.encoding, each.features) * scale_columns(each.encoding, each.k);
    return each.features * value_row_bytes(each.encoding, each.k) +
           scales * dtype_bytes(format_info(each.encoding).scales[0]);
  };
  return (gate_up.gated ? 2 : 1) * matrix_bytes(gate_up) + matrix_bytes(down);
}

}  // namespace billfish::cli
