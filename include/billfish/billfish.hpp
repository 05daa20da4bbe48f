// Billfish for C++17 and later: owners for the handles of billfish.h, and exceptions in place of statuses.
// The structs are the C ones, and their `struct_size` is filled in here.
#pragma once

#include <billfish/billfish.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

namespace billfish {

class Error : public std::runtime_error {
 public:
  Error(billfish_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] billfish_status status() const noexcept { return status_; }

 private:
  billfish_status status_;
};

// A billfish_candidate that owns its text.
struct Candidate {
  std::string backend;
  std::string reason;
  billfish_device device;
  billfish_verdict verdict;
  billfish_activations activations;
  double probe_milliseconds;
  bool needs_power_of_two_scales;
};

namespace detail {

inline void throw_unless_ok(billfish_status status) {
  if (status != BILLFISH_OK) throw Error(status, billfish_last_error());
}

// A copy of a struct that states its size.
template <typename T>
class Sized {
 public:
  explicit Sized(const T& value) : value_(value) { value_.struct_size = sizeof(T); }
  operator const T*() const { return &value_; }

 private:
  T value_;
};

// Calls a C function and throws its error. Where it takes a pointer to a struct, pass the struct.
template <typename... Parameters, typename... Arguments>
void call(billfish_status (*function)(Parameters...), const Arguments&... arguments) {
  throw_unless_ok(function(static_cast<std::conditional_t<std::is_convertible_v<Arguments, Parameters>,
                                                          Parameters, Sized<Arguments>>>(arguments)...));
}

// The same, for one whose last parameter receives its result.
template <typename Result, typename Function, typename... Arguments>
Result result_of(Function function, const Arguments&... arguments) {
  Result result{};
  if constexpr (std::is_class_v<Result>) result.struct_size = sizeof result;
  detail::call(function, arguments..., &result);
  return result;
}

inline std::vector<Candidate> copy_report(const billfish_candidate* entry) {
  std::vector<Candidate> report;
  for (; entry != nullptr; entry = entry->next) {
    report.push_back({entry->backend, entry->reason, entry->device, entry->verdict, entry->activations,
                      entry->probe_milliseconds, entry->needs_power_of_two_scales != 0});
  }
  return report;
}

template <typename Function, typename... Arguments>
std::vector<Candidate> report_of(Function function, const Arguments&... arguments) {
  const std::unique_ptr<billfish_candidate, void (*)(billfish_candidate*)> report(
      result_of<billfish_candidate*>(function, arguments...), billfish_plan_destroy);
  return copy_report(report.get());
}

}  // namespace detail

[[nodiscard]] inline const char* version() noexcept { return billfish_version(); }

// Returns the previous setting.
inline bool set_pdl(bool enabled) noexcept { return billfish_set_pdl(enabled ? 1 : 0) != 0; }

// What selection would make of each backend, on this machine or with an imagined GPU of that architecture.
[[nodiscard]] inline std::vector<Candidate> plan_experts(const billfish_experts_shape& shape,
                                                         const billfish_options& options = {},
                                                         int32_t architecture = 0) {
  return detail::report_of(billfish_experts_plan, shape, options, architecture);
}

[[nodiscard]] inline std::vector<Candidate> plan_linear(const billfish_linear_shape& shape,
                                                        const billfish_options& options = {},
                                                        int32_t architecture = 0) {
  return detail::report_of(billfish_linear_plan, shape, options, architecture);
}

// Tries the kernels of an operation that has no layer, as billfish_probe does.
inline std::vector<Candidate> probe(const char* operation, billfish_device device, int32_t architecture = 0) {
  return detail::report_of(billfish_probe, operation, device, architecture);
}

// Experts or a linear layer, bound to a device and a backend.
class Layer {
 public:
  // Takes ownership.
  explicit Layer(billfish_layer* handle) noexcept : handle_(handle, billfish_layer_destroy) {}

  [[nodiscard]] static Layer experts(const billfish_experts_shape& shape,
                                     const billfish_options& options = {}) {
    return Layer(detail::result_of<billfish_layer*>(billfish_experts_create, shape, options));
  }

  [[nodiscard]] static Layer linear(const billfish_linear_shape& shape,
                                    const billfish_options& options = {}) {
    return Layer(detail::result_of<billfish_layer*>(billfish_linear_create, shape, options));
  }

  [[nodiscard]] billfish_layer* get() const noexcept { return handle_.get(); }

  [[nodiscard]] billfish_layer_info info() const {
    return detail::result_of<billfish_layer_info>(billfish_layer_describe, get());
  }

  // Its backend, and why each other one was not chosen.
  [[nodiscard]] std::vector<Candidate> report() const { return detail::copy_report(info().report); }

  [[nodiscard]] size_t workspace_bytes(int64_t tokens) const {
    return detail::result_of<size_t>(billfish_layer_workspace_bytes, get(), tokens);
  }

  // Only a layer from Checkpoint::load_moe has one. Its pointers live as long as the layer.
  [[nodiscard]] billfish_router router() const {
    return detail::result_of<billfish_router>(billfish_layer_router, get());
  }

  // One expert, which may be BILLFISH_SHARED_EXPERT.
  void prepare_expert(int32_t expert, const billfish_matrix& gate, const billfish_matrix& up,
                      const billfish_matrix& down, const billfish_transfer& transfer = {}) {
    detail::call(billfish_experts_prepare, get(), expert, 1, gate, up, down, transfer);
  }

  // Consecutive experts, from number `first` on.
  void prepare_experts(int32_t first, std::vector<billfish_matrix> gate, std::vector<billfish_matrix> up,
                       std::vector<billfish_matrix> down, const billfish_transfer& transfer = {}) {
    if (up.size() != gate.size() || down.size() != gate.size() || gate.size() > INT32_MAX) {
      throw Error(BILLFISH_INVALID_ARGUMENT, "gate, up and down have " + std::to_string(gate.size()) + ", " +
                                                 std::to_string(up.size()) + " and " +
                                                 std::to_string(down.size()) +
                                                 " matrices; each must have one for each expert");
    }
    for (auto* matrices : {&gate, &up, &down}) {
      for (billfish_matrix& matrix : *matrices) matrix.struct_size = sizeof matrix;
    }
    detail::call(billfish_experts_prepare, get(), first, static_cast<int32_t>(gate.size()), gate.data(),
                 up.data(), down.data(), transfer);
  }

  void prepare_linear(const billfish_matrix& weight, const billfish_transfer& transfer = {}) {
    detail::call(billfish_linear_prepare, get(), weight, transfer);
  }

  // One for each matrix: the gate, up and down of each expert in turn, the shared one last.
  [[nodiscard]] std::vector<billfish_record> records(const billfish_transfer& transfer = {}) const {
    const int64_t count = info().matrices;
    std::vector<billfish_record> all(static_cast<size_t>(count));
    for (billfish_record& record : all) record.struct_size = sizeof record;
    detail::call(billfish_layer_records, get(), transfer, count, all.data());
    return all;
  }

  // One expert, which may be BILLFISH_SHARED_EXPERT.
  void export_expert(int32_t expert, const billfish_destination& gate, const billfish_destination& up,
                     const billfish_destination& down, const billfish_transfer& transfer = {}) const {
    detail::call(billfish_experts_export, get(), expert, 1, gate, up, down, transfer);
  }

  void export_linear(const billfish_destination& weight, const billfish_transfer& transfer = {}) const {
    detail::call(billfish_linear_export, get(), weight, transfer);
  }

  // Runs experts.
  void run(const billfish_call& call, const billfish_routing& routing) const {
    detail::call(billfish_experts_run, get(), call, routing);
  }

  // Runs a loaded layer's router and then its experts. Only a hash table needs `token_ids`.
  void run_moe(const billfish_call& call, const int64_t* token_ids = nullptr) const {
    detail::call(billfish_moe_run, get(), nullptr, call, token_ids, 0);
  }
  [[nodiscard]] size_t moe_workspace_bytes(int64_t tokens) const {
    return detail::result_of<size_t>(billfish_moe_workspace_bytes, get(), nullptr, tokens);
  }

  // Runs a linear layer.
  void run(const billfish_call& call) const { detail::call(billfish_linear_run, get(), call); }

 private:
  std::unique_ptr<billfish_layer, void (*)(billfish_layer*)> handle_;
};

[[nodiscard]] inline size_t route_workspace_bytes(const billfish_router& router, int64_t tokens) {
  return detail::result_of<size_t>(billfish_route_workspace_bytes, router, tokens);
}

// Writes `ids` and `weights`, both [tokens, top_k]. Only a hash table needs `token_ids`.
inline void route(const billfish_router& router, const billfish_call& call, const int64_t* token_ids,
                  int32_t* ids, float* weights) {
  detail::call(billfish_route, router, call, token_ids, ids, weights);
}

// A model's files. Layers loaded from it are prepared, and outlive it.
class Checkpoint {
 public:
  // `family` is as for billfish_checkpoint_open_as.
  explicit Checkpoint(const std::string& path, const std::string& family = "")
      : handle_(detail::result_of<billfish_checkpoint*>(billfish_checkpoint_open_as, path.c_str(),
                                                        family.c_str()),
                billfish_checkpoint_close) {}

  [[nodiscard]] billfish_checkpoint* get() const noexcept { return handle_.get(); }

  // What these three point to lives as long as the checkpoint.
  [[nodiscard]] billfish_checkpoint_info info() const {
    return detail::result_of<billfish_checkpoint_info>(billfish_checkpoint_describe, get());
  }

  [[nodiscard]] std::vector<const char*> tensor_names() const {
    std::vector<const char*> names;
    while (const char* name = billfish_tensor_name(get(), static_cast<int64_t>(names.size())))
      names.push_back(name);
    return names;
  }

  [[nodiscard]] billfish_tensor tensor(const std::string& name) const {
    return detail::result_of<billfish_tensor>(billfish_tensor_find, get(), name.c_str());
  }

  [[nodiscard]] Layer load_moe(int32_t index, const billfish_options& options = {}) const {
    return Layer(detail::result_of<billfish_layer*>(billfish_moe_load, get(), index, options));
  }

  // `name` is the weight's name without ".weight".
  [[nodiscard]] Layer load_linear(const std::string& name, const billfish_options& options = {}) const {
    return Layer(detail::result_of<billfish_layer*>(billfish_linear_load, get(), name.c_str(), options));
  }

 private:
  std::unique_ptr<billfish_checkpoint, void (*)(billfish_checkpoint*)> handle_;
};

}  // namespace billfish
