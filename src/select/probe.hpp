// Tries kernels on their device against known answers, and reports what became of each backend.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "core/device.hpp"
#include "cuda/runtime/buffer.hpp"
#include "select/run.hpp"
#include "select/samples.hpp"

namespace billfish::select {

// One backend on one device. The fields are those of billfish_candidate.
struct Finding {
  void pass_over(billfish_verdict why, std::string words) {
    verdict = why;
    reason = std::move(words);
  }

  const char* backend = nullptr;
  Device device;
  billfish_verdict verdict = BILLFISH_CHOSEN;
  std::string reason;
  billfish_activations activations = BILLFISH_ACTIVATIONS_EXACT;
  double probe_milliseconds = 0;
  bool is_wanted = true;  // false if the caller asked for another backend or another kind of device
  bool needs_power_of_two_scales = false;
};

struct FreeReport {
  void operator()(billfish_candidate* first) const noexcept { ::operator delete(first); }
};

// The entries and their text are one allocation, so that the first entry's address frees it all.
using Report = std::unique_ptr<billfish_candidate, FreeReport>;

inline Report report_of(std::span<const Finding> findings) {
  size_t bytes = findings.size() * sizeof(billfish_candidate);
  for (const Finding& finding : findings) bytes += finding.reason.size() + 1;
  Report report(static_cast<billfish_candidate*>(::operator new(bytes)));

  billfish_candidate* entry = report.get();
  char* text = reinterpret_cast<char*>(entry + findings.size());
  for (const Finding& finding : findings) {
    *entry = {.struct_size = sizeof(billfish_candidate),
              .next = &finding == &findings.back() ? nullptr : entry + 1,
              .backend = finding.backend,
              .reason = text,
              .device = {finding.device.kind, finding.device.index},
              .verdict = finding.verdict,
              .activations = finding.activations,
              .probe_milliseconds = finding.probe_milliseconds,
              .needs_power_of_two_scales = finding.needs_power_of_two_scales ? 1 : 0};
    text = std::copy_n(finding.reason.c_str(), finding.reason.size() + 1, text);
    ++entry;
  }
  return report;
}

struct Probe {
  std::optional<std::string> failure;
  bool lost_context = false;  // a kernel faulted, and CUDA now refuses everything on this device
  bool stays_exact = false;   // of a layer, although it asks for 8-bit activations
  double milliseconds = 0;
};

// Runs and times `attempt`, and turns what it throws into a failure. It still throws what is not the kernel's
// fault: a lack of memory, or a device that was unusable already.
Probe guarded_probe(const Device& device, const std::function<Probe()>& attempt);

// Runs each probe once, whichever threads ask for it. One that throws is tried again the next time.
class ProbeCache {
 public:
  using Key =
      std::pair<const void*, std::vector<int>>;  // a backend or a kernel, and what else its probe depends on

  Probe once(const Device& device, const Key& key, const std::function<Probe()>& probe);

 private:
  struct DeviceProbes {
    std::mutex mutex;  // held during a probe, so that a fault on the device has one suspect
    std::map<Key, Probe> probes;
  };

  std::mutex mutex_;
  std::map<std::pair<billfish_device_kind, int>, DeviceProbes> devices_;
};

ProbeCache& process_probes();

[[noreturn]] void report_lost_context(const char* backend, const Device& device, const Probe& probe);

// The arrays of one sample, and the comparison with its answer.
class SampleMemory : public virtual SampleArrays {
 public:
  explicit SampleMemory(const Device& device) : device_(device) {}
  virtual ~SampleMemory() = default;

  [[nodiscard]] billfish_device device() const override { return {device_.kind, device_.index}; }
  void* upload(const void* values, size_t bytes) override;
  void* workspace(size_t bytes) override;
  void* output(const char* name, DType dtype, std::vector<double> expected,
               std::vector<double> tolerances) override;

  void poison();
  // With `columns`, it gives the place as a row and a column.
  [[nodiscard]] std::optional<std::string> first_mistake(int64_t columns = 0) const;
  void clear();

 protected:
  const Device& device_;

 private:
  struct Output {
    const char* name;
    DType dtype;  // unset for bytes
    std::vector<double> expected;
    std::vector<double> tolerances;
    Buffer memory;
  };

  std::vector<Buffer> inputs_;
  std::vector<Output> outputs_;
};

// Runs an op's samples on each tile of one row.
template <typename Op>
class KernelTrial final : public Samples<typename Op::Params>, SampleMemory {
 public:
  KernelTrial(const Device& device, const Kernel<Op>& kernel) : SampleMemory(device), kernel_(kernel) {}

  Probe run() && {
    Op::samples(*this);
    return {.failure = has_run_ ? failure_ : "none of the op's samples reaches it"};
  }

  [[nodiscard]] size_t workspace_bytes(const typename Op::Params& params) const override {
    return kernel_.workspace_bytes == nullptr ? 0 : kernel_.workspace_bytes(params);
  }

  void check(const typename Op::Params& params) override {
    const size_t tiles = kernel_.why_not(params) != nullptr ? 0 : std::max<size_t>(kernel_.tiles.size(), 1);
    for (size_t tile = 0; tile < tiles && !failure_; ++tile) {
      has_run_ = true;
      poison();
      kernel_.launch({device_, nullptr}, tile, params);
      if (const auto mistake = first_mistake()) {
        failure_ = fmt::format("{} answered wrongly in its probe: {}",
                               kernel_.tiles.empty() ? "it" : kernel_.tiles[tile].name, *mistake);
      }
    }
    clear();
  }

 private:
  const Kernel<Op>& kernel_;
  bool has_run_ = false;
  std::optional<std::string> failure_;
};

// Runs then pass over a row that has failed.
template <typename Op>
Probe probe_kernel(const Device& device, const Kernel<Op>& kernel) {
  const auto attempt = [&] { return KernelTrial<Op>(device, kernel).run(); };
  const Probe probe =
      process_probes().once(device, {&kernel, {}}, [&] { return guarded_probe(device, attempt); });
  if (probe.failure) failed_rows<Op>(device) |= row_bit(kernel);
  return probe;
}

// A finding for each family of the op's table that is for this kind of device. A later family takes the calls
// that an earlier one does not support, so all that can run are probed, unless the device is imagined.
template <typename Op>
std::vector<Finding> probe_operation(const Device& device, bool is_imagined) {
  const Steering steering(device, nullptr);
  std::vector<Finding> report;
  for (const Kernel<Op>& kernel : Op::kernels()) {
    if ((kernel.family == kCpu) != (device.kind == BILLFISH_CPU)) continue;
    const char* name = kFamilies[kernel.family].name;
    if (report.empty() || report.back().backend != name)
      report.push_back({.backend = name, .device = device});
    Finding& finding = report.back();
    if (!steering.allows(kernel.family)) {
      finding.pass_over(BILLFISH_EXCLUDED, steering.why_not(kernel.family));
    } else if (const auto reason = unsupported_device(kernel.family, device)) {
      finding.pass_over(BILLFISH_DECLINED, *reason);
    } else if (!is_imagined) {
      const Probe probe = probe_kernel(device, kernel);
      if (probe.lost_context) report_lost_context(name, device, probe);
      finding.probe_milliseconds += probe.milliseconds;
      if (probe.failure) finding.pass_over(BILLFISH_FAILED_PROBE, *probe.failure);
    }
  }
  const char* first = nullptr;
  for (Finding& finding : report) {
    if (finding.verdict != BILLFISH_CHOSEN) continue;
    if (first != nullptr) finding.pass_over(BILLFISH_OUTRANKED, fmt::format("{} comes before it", first));
    if (first == nullptr) first = finding.backend;
  }
  return report;
}

}  // namespace billfish::select
