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
                                                   const Projection& projection) const override {
    if (target.device.kind != BILLFISH_CPU) return "it runs on CPUs only";
    if (kernel_.missing_instructions != nullptr) {
      return fmt::format("it needs {}, which this CPU lacks", kernel_.missing_instructions);
    }
    if (target.activations != BILLFISH_ACTIVATIONS_EXACT) {
      return fmt::format("it takes exact activations only, not {}",
                         target.activations == BILLFISH_ACTIVATIONS_FP8 ? "fp8" : "int8");
    }
    if (projection.encoding.format == BILLFISH_NVFP4 || projection.encoding.format == BILLFISH_PLAIN_BF16) {
      return fmt::format("it has no kernel for {}", format_name(projection.encoding));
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

  int prepare(const Target& /*target*/, const Projection& projection, std::span<const PrepareJob> jobs,
              billfish_memory /*memory*/, void* /*stream*/) const override {
    for (const PrepareJob& job : jobs) pack_panels(projection, job);
    return 0;
  }

  [[nodiscard]] size_t workspace_bytes(const Target& /*target*/, const ExpertsShape& shape,
                                       int64_t tokens) const override {
    return experts_workspace_bytes(shape, tokens);
  }

  void run(const Target& target, const ExpertsShape& shape, const PreparedExperts& weights, const Call& call,
           const Routing& routing) const override {
    run_experts(kernel_, target.dtype, shape, weights, call, routing);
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
