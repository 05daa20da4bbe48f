// The choice of device and backend, on machines that are made up.
#include "select/select.hpp"

#include <gtest/gtest.h>

#include <array>

namespace billfish::select {
namespace {

// Takes devices from an architecture on, and can do nothing else.
class Picky final : public Backend {
 public:
  Picky(const char* name, int oldest, bool takes_fp8) : name_(name), oldest_(oldest), takes_fp8_(takes_fp8) {}

  [[nodiscard]] const char* name() const override { return name_; }
  [[nodiscard]] std::optional<std::string> refusal(const Target& target,
                                                   const Projection& projection) const override {
    if (target.device.architecture < oldest_) return "too old";
    if (projection.encoding.format == BILLFISH_FP8_BLOCK && !takes_fp8_) return "no FP8";
    return std::nullopt;
  }

 private:
  using Jobs = std::span<const PrepareJob>;
  [[noreturn]] static void unexpected() { throw std::logic_error("selection may only ask for refusals"); }
  size_t prepared_bytes(const Target&, const Projection&) const override { unexpected(); }
  void check_weights(const Target&, const Projection&, Jobs, billfish_memory, void*) const override {
    unexpected();
  }
  int prepare(const Target&, const Projection&, Jobs, billfish_memory, void*) const override { unexpected(); }
  void export_weights(const Target&, const Projection&, std::span<const ExportJob>, void*) const override {
    unexpected();
  }
  size_t workspace_bytes(const Target&, const ExpertsShape&, int64_t) const override { unexpected(); }
  size_t workspace_bytes(const Target&, const LinearShape&, int64_t) const override { unexpected(); }
  void run(const Target&, const ExpertsShape&, const PreparedExperts&, const Call&,
           const Routing&) const override {
    unexpected();
  }
  void run(const Target&, const LinearShape&, const uint8_t*, const Call&) const override { unexpected(); }

  const char* name_;
  int oldest_;
  bool takes_fp8_;
};

const Picky kNew("new", 90, false);
const Picky kOld("old", 80, true);
const Picky kCpu("cpu", 0, true);
const std::array<const Backend*, 2> kGpuBackends{&kNew, &kOld};
const std::array<const Backend*, 1> kCpuBackends{&kCpu};

Machine with_gpus(const std::vector<int>& architectures) {
  const auto describe = [architectures](int index) {
    if (index >= std::ssize(architectures)) fail(BILLFISH_UNSUPPORTED, "no GPU {}", index);
    return Device{.kind = BILLFISH_CUDA, .index = index, .architecture = architectures[index]};
  };
  return {{}, kCpuBackends, describe, kGpuBackends};
}

// The choice and what was rejected before it, or the error.
std::string outcome(const Machine& machine, const billfish_options& options = {},
                    const ExpertsShape& shape = {}) {
  try {
    const Selection chosen = choose(machine, options, projections_of(shape));
    std::string text = fmt::format("{} on {}", chosen.backend->name(), device_label(chosen.target.device));
    for (const auto& [candidate, reason] : chosen.rejections)
      text += fmt::format(", not {} ({})", candidate, reason);
    return text;
  } catch (const Failure& failure) {
    return fmt::format("{}: {}", failure.status() == BILLFISH_UNSUPPORTED ? "unsupported" : "wrong",
                       failure.what());
  }
}

TEST(Select, TakesTheFastestBackendOnTheFirstGpuThatHasOne) {
  EXPECT_EQ(outcome(with_gpus({90})), "new on cuda:0");
  EXPECT_EQ(outcome(with_gpus({86, 90})), "old on cuda:0, not new on cuda:0 (too old)");
  EXPECT_EQ(outcome(with_gpus({70, 120})),
            "new on cuda:1, not new on cuda:0 (too old), not old on cuda:0 (too old)");
}

TEST(Select, FallsBackToTheCpuAndKeepsTheReasons) {
  EXPECT_EQ(outcome(with_gpus({})), "cpu on cpu, not new (no GPU 0), not old (no GPU 0)");
  EXPECT_EQ(outcome(with_gpus({75})), "cpu on cpu, not new on cuda:0 (too old), not old on cuda:0 (too old)");
}

TEST(Select, ABackendMustTakeTheSharedExpertToo) {
  EXPECT_EQ(outcome(with_gpus({90}), {}, {.shared_width = 32, .shared_encoding = {BILLFISH_FP8_BLOCK}}),
            "old on cuda:0, not new on cuda:0 (no FP8)");
}

TEST(Select, ANamedBackendIsNeverReplaced) {
  EXPECT_EQ(outcome(with_gpus({90}), {.backend = "old"}), "old on cuda:0");
  EXPECT_EQ(outcome(with_gpus({80}), {.backend = "new"}),
            "unsupported: no backend can run this layer: new on cuda:0 (too old)");
  EXPECT_EQ(outcome(with_gpus({}), {.backend = "new"}),
            "unsupported: no backend can run this layer: new (no GPU 0)");
  EXPECT_EQ(outcome(with_gpus({90}), {.backend = "other"}),
            "unsupported: options.backend is 'other', but this build has only new, old, cpu");
  EXPECT_EQ(outcome(with_gpus({90}), {.device = {BILLFISH_CPU}, .backend = "new"}),
            "wrong: options.backend is 'new', which runs on a GPU, but options.device is the CPU");
}

TEST(Select, ANamedDeviceIsNeverReplaced) {
  EXPECT_EQ(outcome(with_gpus({90, 90}), {.device = {BILLFISH_CUDA, 1}}), "new on cuda:1");
  EXPECT_EQ(outcome(with_gpus({90}), {.device = {BILLFISH_CUDA, 1}}), "unsupported: no GPU 1");
  EXPECT_EQ(outcome(with_gpus({75, 90}), {.device = {BILLFISH_CUDA, 0}}),
            "unsupported: no backend can run this layer: new on cuda:0 (too old); old on cuda:0 (too old)");
}

TEST(Select, AskingForTheCpuDoesNotStartCuda) {
  Machine machine = with_gpus({});
  machine.describe_gpu = [](int /*index*/) -> Device { throw std::logic_error("CUDA was started"); };
  EXPECT_EQ(outcome(machine, {.device = {BILLFISH_CPU}}), "cpu on cpu");
  EXPECT_EQ(outcome(machine, {.backend = "cpu"}), "cpu on cpu");
}

TEST(Select, TheTargetCarriesTheOptions) {
  const billfish_options options{
      .dtype = BILLFISH_F16, .activations = BILLFISH_ACTIVATIONS_INT8, .batch_invariant = 2};
  const Target target = choose(with_gpus({90}), options, projections_of(LinearShape{})).target;
  EXPECT_EQ(target.dtype, BILLFISH_F16);
  EXPECT_EQ(target.activations, BILLFISH_ACTIVATIONS_INT8);
  EXPECT_TRUE(target.batch_invariant);
}

}  // namespace
}  // namespace billfish::select
