#include "cpu/backends.hpp"

#include "cpu/layers.hpp"
#include "layer/error.hpp"
#include "layer/weight_faults.hpp"

namespace billfish::cpu {
namespace {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Kernel& kernel) : kernel_(kernel) {}

  [[nodiscard]] const char* name() const override { return kernel_.name; }

  [[nodiscard]] std::optional<std::string> refusal(const Target& target,
                                                   const Projection& /*projection*/) const override {
    if (target.device.kind != BILLFISH_CPU) return "it runs on CPUs only";
    if (kernel_.missing_instructions != nullptr) {
      return fmt::format("it needs {}, which this CPU lacks", kernel_.missing_instructions);
    }
    if (target.activations == BILLFISH_ACTIVATIONS_INT8) {
      return "it takes exact and fp8 activations, not int8";
    }
    return std::nullopt;
  }

  [[nodiscard]] size_t prepared_bytes(const Target& /*target*/, const Projection& projection) const override {
    return PanelLayout(projection).bytes();
  }

  void check_weights(const Target& /*target*/, const Projection& projection, std::span<const PrepareJob> jobs,
                     billfish_memory /*memory*/, void* /*stream*/) const override {
    for (const PrepareJob& job : jobs) check_host_weights(projection, job);
  }

  int prepare(const Target& target, const Projection& projection, std::span<const PrepareJob> jobs,
              billfish_memory /*memory*/, void* /*stream*/) const override {
    const bool fp8 = target.activations == BILLFISH_ACTIVATIONS_FP8;
    int exact = 0;
    for (const PrepareJob& job : jobs) {
      const Rounding rounding = fp8 ? fp8_rounding(projection, job) : Rounding::kNone;
      pack_panels(projection, job, rounding);
      if (fp8 && rounding == Rounding::kNone) exact += projection.gated ? 2 : 1;
    }
    return exact;
  }

  void export_weights(const Target& /*target*/, const Projection& projection, std::span<const ExportJob> jobs,
                      void* /*stream*/) const override {
    for (const ExportJob& job : jobs) unpack_panels(projection, job);
  }

  [[nodiscard]] size_t workspace_bytes(const Target& target, const ExpertsShape& shape,
                                       int64_t tokens) const override {
    return experts_workspace_bytes(target, shape, tokens);
  }

  void run(const Target& target, const ExpertsShape& shape, const PreparedExperts& weights, const Call& call,
           const Routing& routing) const override {
    run_experts(kernel_, target, shape, weights, call, routing);
  }

  [[nodiscard]] size_t workspace_bytes(const Target& /*target*/, const LinearShape& shape,
                                       int64_t tokens) const override {
    return linear_workspace_bytes(shape, tokens);
  }

  void run(const Target& target, const LinearShape& shape, const uint8_t* weights,
           const Call& call) const override {
    run_linear(kernel_, target.dtype, shape, weights, call);
  }

 private:
  Kernel kernel_;
};

}  // namespace

std::span<const Backend* const> backends() {
  static const CpuBackend portable(portable_kernel());
#ifdef BILLFISH_X86
  static const CpuBackend avx2(avx2_kernel());
  static const std::array<const Backend*, 2> all{&avx2, &portable};
#else
  static const std::array<const Backend*, 1> all{&portable};
#endif
  return all;
}

}  // namespace billfish::cpu
