// Reports, plans and the environment, through the public headers.
#include <algorithm>

#include "api/small_layers.hpp"
#include "select/scoped_variable.hpp"
#include "support/errors.hpp"

namespace billfish::testing {
namespace {

std::string every_backend() {
  std::string names;
  for (const Candidate& candidate : plan_linear(kLinearShape, kOnCpu)) names += candidate.backend + ",";
  return names;
}

TEST(Report, ALayerHasOneChosenBackendAndAReasonForEachOther) {
  const Layer layer = Layer::experts(kExpertsShape);
  int chosen = 0;
  for (const billfish_candidate* entry = layer.info().report; entry != nullptr; entry = entry->next) {
    EXPECT_EQ(entry->struct_size, sizeof *entry);
    EXPECT_EQ(entry->reason[0] == 0, entry->verdict == BILLFISH_CHOSEN);
    EXPECT_NE(entry->verdict, BILLFISH_FAILED_PROBE) << entry->reason;
    if (entry->verdict != BILLFISH_CHOSEN) continue;
    ++chosen;
    EXPECT_STREQ(entry->backend, layer.info().backend);
    EXPECT_EQ(entry->device.kind, layer.info().device.kind);
    EXPECT_GT(entry->probe_milliseconds, 0);
  }
  EXPECT_EQ(chosen, 1);
}

TEST(Report, APlanIsWhatCreatingWouldDo) {
  const std::vector<Candidate> planned = plan_linear(kLinearShape);
  const std::vector<Candidate> done = Layer::linear(kLinearShape).report();
  EXPECT_TRUE(std::ranges::equal(planned, done, [](const Candidate& first, const Candidate& second) {
    return first.backend == second.backend && first.reason == second.reason &&
           first.probe_milliseconds == second.probe_milliseconds;
  }));
}

TEST(Report, APlanForAnImaginedGpuProbesNothing) {
  const std::vector<Candidate> report = plan_experts(kExpertsShape, {.device = {BILLFISH_CUDA}}, 70);
  EXPECT_FALSE(report.empty());
  for (const Candidate& candidate : report) {
    EXPECT_EQ(candidate.verdict,
              candidate.device.kind == BILLFISH_CUDA ? BILLFISH_DECLINED : BILLFISH_EXCLUDED);
  }
  for (const Candidate& candidate : plan_experts(kExpertsShape, {}, 120))
    EXPECT_EQ(candidate.probe_milliseconds, 0);
}

TEST(Report, ItSaysWhichBackendsNeedPowerOfTwoScales) {
  for (const billfish_encoding encoding :
       {billfish_encoding{BILLFISH_FP8_BLOCK, 128, 128}, {BILLFISH_MXFP4}}) {
    billfish_linear_shape shape = kLinearShape;
    shape.encoding = encoding;
    for (const Candidate& candidate : plan_linear(shape, {.activations = BILLFISH_ACTIVATIONS_FP8}, 120)) {
      const bool is_built = candidate.verdict != BILLFISH_DECLINED;
      EXPECT_EQ(candidate.needs_power_of_two_scales,
                is_built && candidate.backend == "sm120" && encoding.format == BILLFISH_FP8_BLOCK)
          << candidate.backend << ": " << candidate.reason;
    }
  }
}

TEST(Report, AWrongPlanIsRefusedAndWritesNothing) {
  billfish_candidate* report = nullptr;
  billfish_linear_shape odd = kLinearShape;
  odd.k = 33;
  EXPECT_TRUE(refused(billfish_linear_plan(&odd, nullptr, 0, &report), "shape.k is 33"));
  EXPECT_TRUE(refused(billfish_linear_plan(&kLinearShape, nullptr, 85, &report), "architecture is 85, but"));
  EXPECT_TRUE(refused(billfish_experts_plan(nullptr, nullptr, 0, &report), "shape is null"));
  EXPECT_TRUE(refused(billfish_experts_plan(&kExpertsShape, nullptr, 0, nullptr), "report is null"));
  EXPECT_EQ(report, nullptr);
  billfish_plan_destroy(report);
}

TEST(Report, TheEnvironmentDemandsABackend) {
  const std::string last = plan_linear(kLinearShape, kOnCpu).back().backend;
  {
    const ScopedVariable demand("BILLFISH_BACKEND", last);
    EXPECT_EQ(Layer::linear(kLinearShape).info().backend, last);
  }
  const ScopedVariable demand("BILLFISH_BACKEND", "sm7");
  billfish_layer* layer = nullptr;
  EXPECT_TRUE(refused(billfish_linear_create(&kLinearShape, nullptr, &layer),
                      "BILLFISH_BACKEND is 'sm7', but this build", BILLFISH_UNSUPPORTED));
}

TEST(Report, WithEveryBackendDisabledAPlanSucceedsAndALayerDoesNot) {
  const ScopedVariable disabled("BILLFISH_DISABLE", every_backend());
  billfish_layer* layer = nullptr;
  EXPECT_TRUE(refused(billfish_linear_create(&kLinearShape, nullptr, &layer),
                      "on cpu (BILLFISH_DISABLE turns it off)", BILLFISH_UNSUPPORTED));
  for (const Candidate& candidate : plan_linear(kLinearShape))
    EXPECT_EQ(candidate.verdict, BILLFISH_EXCLUDED);
}

}  // namespace
}  // namespace billfish::testing
