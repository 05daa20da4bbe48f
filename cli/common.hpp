// The commands, their flags, and how they end.
#pragma once

#include <array>
#include <billfish/billfish.hpp>
#include <optional>

#include "checkpoint/config.hpp"
#include "core/error.hpp"
#include "formats/table.hpp"
#include "terminal.hpp"

namespace billfish::cli {

inline constexpr int kExitSuccess = 0;
inline constexpr int kExitFailure = 1;
inline constexpr int kExitUsage = 2;  // for BILLFISH_INVALID_ARGUMENT

inline constexpr std::array kActivationsNames{"exact", "fp8", "int8"};  // by billfish_activations

// The flags that become a layer's options.
struct TargetFlags {
  billfish_options settings{.struct_size = sizeof(billfish_options)};
  std::string backend;  // empty for the fastest

  // The result points into these flags and to `progress`.
  [[nodiscard]] billfish_options options(billfish_dtype dtype, Progress* progress = nullptr) const;
};

// Of an Error from the public API or a Failure from inside. Any other exception is an internal error.
billfish_status status_of(const std::exception& error);

// Where a layer is slower than its caller has reason to expect: on the CPU although a GPU was not ruled out,
// or behind a backend that failed its probe.
std::vector<std::string> fallback_notes(const billfish_candidate* report);
// Prints each of them, once in a process, and says so if loading changed any of the layer's weights.
void warn_about(const billfish_layer_info& info);

// Says so if only the routed experts of the model's layers are run.
void note_routed_only(const checkpoint::ModelConfig& config);

// Of one expert, as published with scales of the usual type, which for FP8 is at most 0.3% out.
int64_t expert_bytes(const Projection& gate_up, const Projection& down);
inline int64_t expert_bytes(const ExpertsShape& shape) {
  return expert_bytes(gate_up_of(shape), down_of(shape));
}
// What one token costs one expert of this width.
inline double expert_operations(const ExpertsShape& shape, int64_t width) {
  return (has_gate(shape.gating) ? 6 : 4) * static_cast<double>(shape.hidden * width);
}

// The commands. Each returns the exit code, or throws.

// The flags of the commands that read a model. Not every command takes them all.
struct ModelOptions {
  std::string checkpoint;
  std::string family;  // empty for the model's own
  std::optional<int> layer;
  bool json = false;
  TargetFlags target;
};

struct InspectOptions : ModelOptions {
  std::string card;  // empty for none
  std::optional<int> ranks;
};

struct CheckOptions : ModelOptions {
  billfish_share share{sizeof(billfish_share), 0, 1, 0, 1};
};

struct RunOptions : ModelOptions {
  std::string linear;  // in place of `layer`
  std::string input;
  std::string output;
};

struct BenchOptions : ModelOptions {
  std::string model;            // in place of `checkpoint`
  std::string format;           // of the model's routed experts; empty for their own
  std::vector<int64_t> tokens;  // empty for the usual counts
  std::optional<int> experts;
  int tp = 1;
  std::string routing = "uniform";       // or "zipf"
  billfish_dtype dtype = BILLFISH_BF16;  // or F16
  bool routed_only = false;
};

struct DoctorOptions {
  billfish_device device{};
  std::optional<int> architecture;  // of a GPU that is not present
  bool full = false;
  bool json = false;
};

struct SampleOptions {
  std::string folder;
  int experts = 16;
  int layers = 1;
};

int run_inspect(const InspectOptions& options);
int run_layer(const RunOptions& options);
int run_check(const CheckOptions& options);
int run_bench(const BenchOptions& options);
int run_doctor(const DoctorOptions& options);
int run_sample(const SampleOptions& options);

inline constexpr const char* kRandomWeightsNote = "These weights are random: they are not a trained model's.";

// Parses the command line, runs the command and prints any error. Returns the exit code.
int run_program(int argc, const char* const* argv);

}  // namespace billfish::cli
