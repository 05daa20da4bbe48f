// What only the CPU backends promise. tests/backends checks that their results are right.
#include <gtest/gtest.h>
#include <omp.h>

#include "api/layer.hpp"
#include "cpu/backends.hpp"
#include "cpu/threads.hpp"
#include "reference/random_weights.hpp"

namespace billfish::cpu {
namespace {

using Bits = std::vector<uint16_t>;

constexpr int64_t kHidden = 352;
constexpr int64_t kTokens = 61;
constexpr Encoding kFp8Block{BILLFISH_FP8_BLOCK, 128, 128};
static_assert(is_worth_threads(kTokens / 2 * kHidden * 200), "these shapes must start threads");

// Runs `count` tokens from number `first` on, and returns their rows.
using RowsOf = std::function<Bits(int64_t first, int64_t count)>;

void expect_independent_of_threads_and_tokens(const RowsOf& run) {
  const int before = omp_get_max_threads();
  omp_set_num_threads(1);
  const Bits whole = run(0, kTokens);
  for (const int threads : {2, 3, 7, 29}) {
    omp_set_num_threads(threads);
    EXPECT_TRUE(run(0, kTokens) == whole) << threads << " threads";
  }
  omp_set_num_threads(before);

  Bits nested[2];
#pragma omp parallel for num_threads(2)
  for (Bits& rows : nested) rows = run(0, kTokens);
  EXPECT_TRUE(nested[0] == whole && nested[1] == whole) << "called from the caller's own team of threads";

  const int64_t columns = std::ssize(whole) / kTokens;
  for (int64_t first = 0, count = 1; first + count <= kTokens; first += count++) {
    EXPECT_TRUE(run(first, count) ==
                Bits(whole.begin() + first * columns, whole.begin() + (first + count) * columns))
        << count << " tokens from " << first;
  }
}

// Fp16 outputs keep more of a difference in the order of sums.
class CpuWork : public ::testing::Test {
 protected:
  [[nodiscard]] Call call_of(int64_t first, int64_t count, Bits& output, const Buffer& workspace) const {
    return {.struct_size = sizeof(Call),
            .tokens = count,
            .input = &input_[first * kHidden],
            .output = output.data(),
            .workspace = workspace.data(),
            .workspace_bytes = workspace.size()};
  }

  const Target target{describe_device(), BILLFISH_F16};

 private:
  Bits input_ = reference::random_normal(kTokens * kHidden, BILLFISH_F16, 1);
};

class CpuBackends : public CpuWork, public ::testing::WithParamInterface<const Backend*> {
 protected:
  void SetUp() override {
    if (const auto reason = GetParam()->refusal(target, {kFp8Block, 32, 32})) GTEST_SKIP() << *reason;
  }
};

TEST_P(CpuBackends, GiveExpertsTheSameBitsOnAnyThreadsAndInAnyBatch) {
  const ExpertsShape shape{sizeof shape, kHidden, 96, 32, 3, 3, {BILLFISH_MXFP4}, kFp8Block};
  std::vector<int32_t> ids(kTokens * 3);
  for (size_t slot = 0; slot < ids.size(); ++slot) ids[slot] = static_cast<int32_t>(slot * slot % 7 % 4);
  const Bits weights = reference::random_normal(kTokens * 3, BILLFISH_BF16, 2);
  for (const auto activations : {BILLFISH_ACTIVATIONS_EXACT, BILLFISH_ACTIVATIONS_FP8}) {
    api::Experts layer(shape, {target.device, target.dtype, activations}, {&GetParam(), 1});
    for (int expert = BILLFISH_SHARED_EXPERT; expert < shape.experts; ++expert) {
      layer.prepare(expert, std::array{reference::random_expert(shape, expert, 1).view()}, {});
    }
    expect_independent_of_threads_and_tokens([&](int64_t first, int64_t count) {
      Bits output(count * kHidden);
      const Buffer workspace(target.device, layer.workspace_bytes(count));
      layer.run(call_of(first, count, output, workspace),
                {sizeof(Routing), &ids[first * 3], &weights[first * 3], BILLFISH_I32, BILLFISH_BF16});
      return output;
    });
  }
}

TEST_P(CpuBackends, GiveALinearLayerTheSameBitsOnAnyThreadsAndInAnyBatch) {
  for (const Encoding& encoding :
       {Encoding{BILLFISH_MXFP4}, kFp8Block, {BILLFISH_NVFP4}, {BILLFISH_PLAIN_BF16}}) {
    const LinearShape shape{sizeof shape, 777, kHidden, encoding, 1};
    api::Linear layer(shape, target, {&GetParam(), 1});
    layer.prepare(reference::random_matrix(projection_of(shape), 1).view(), {});
    expect_independent_of_threads_and_tokens([&](int64_t first, int64_t count) {
      Bits output(count * shape.features);
      const Buffer workspace(target.device, layer.workspace_bytes(count));
      layer.run(call_of(first, count, output, workspace));
      return output;
    });
  }
}

TEST_P(CpuBackends, SayWhyTheyRefuse) {
  const auto reason = [](const Target& other) { return GetParam()->refusal(other, {kFp8Block, 32, 32}); };
  EXPECT_EQ(reason({target.device, BILLFISH_BF16, BILLFISH_ACTIVATIONS_INT8}),
            "it takes exact and fp8 activations, not int8");
  EXPECT_EQ(reason({{.kind = BILLFISH_CUDA}}), "it runs on CPUs only");
}

TEST_P(CpuBackends, KeepWeightsPacked) {
  constexpr double kWeights = 2048 * 4096;
  EXPECT_LE(GetParam()->prepared_bytes(target, {{BILLFISH_MXFP4}, 2048, 4096}), 1.01 * kWeights * 4.25 / 8);
  EXPECT_LE(GetParam()->prepared_bytes(target, {{BILLFISH_NVFP4}, 2048, 4096}), 1.01 * kWeights * 4.5 / 8);
  EXPECT_LE(GetParam()->prepared_bytes(target, {kFp8Block, 2048, 4096}), 1.02 * kWeights);
}

INSTANTIATE_TEST_SUITE_P(, CpuBackends, ::testing::ValuesIn(backends().begin(), backends().end()),
                         [](const auto& backend) { return std::string(backend.param->name()).substr(4); });

TEST_F(CpuWork, RoutesAlikeOnAnyThreadsAndInAnyBatch) {
  const Bits weight = reference::random_normal(200 * kHidden, BILLFISH_BF16, 3, 0.05F);
  const Router router{.struct_size = sizeof(Router),
                      .device = {BILLFISH_CPU},
                      .dtype = BILLFISH_F16,
                      .hidden = kHidden,
                      .experts = 200,
                      .top_k = 4,
                      .weight = weight.data()};
  expect_independent_of_threads_and_tokens([&](int64_t first, int64_t count) {
    std::vector<int32_t> ids(count * router.top_k);
    std::vector<float> weights(ids.size());
    const Buffer workspace(target.device, api::route_workspace_bytes(router, count));
    Bits rows;
    api::route(router, call_of(first, count, rows, workspace), {nullptr, ids.data(), weights.data()});
    for (size_t slot = 0; slot < ids.size(); ++slot) {
      const uint32_t bits = float_bits(weights[slot]);
      for (const uint32_t part : {static_cast<uint32_t>(ids[slot]), bits >> 16, bits}) rows.push_back(part);
    }
    return rows;
  });
}

TEST(CpuDevice, IsDescribed) {
  const Device device = describe_device();
  EXPECT_EQ(device.kind, BILLFISH_CPU);
  EXPECT_FALSE(device.name.empty());
  EXPECT_EQ(device.processors, omp_get_max_threads());
  EXPECT_STREQ(backends().back()->name(), "cpu-portable");
}

}  // namespace
}  // namespace billfish::cpu
