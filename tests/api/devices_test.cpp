// Layers on several devices in one process.
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include "api/small_layers.hpp"
#include "cuda/runtime.hpp"

namespace billfish::testing {
namespace {

void expect_alternate_calls_to_keep_apart(billfish_device first, billfish_device second) {
  const std::array layers{random_experts({.device = first}, 1), random_experts({.device = second}, 2)};
  std::array arguments{Arguments(layers[0], 40), Arguments(layers[1], 40)};
  const std::array expected{arguments[0].run(layers[0]), arguments[1].run(layers[1])};
  EXPECT_TRUE(expected[0] != expected[1]);
  for (int turn = 0; turn < 6; ++turn) {
    const int side = turn % 2;
    arguments[side].renew(0);
    EXPECT_TRUE(arguments[side].run(layers[side]) == expected[side]) << "turn " << turn;
    EXPECT_FALSE(arguments[side].output_untouched());
    int current = -1;
    ASSERT_EQ(cudaGetDevice(&current), cudaSuccess);
    EXPECT_EQ(current, 0);
  }
}

TEST(Devices, TheCpuAndAGpuMayBeCalledAlternately) {
  if (const auto reason = cuda::unavailable()) GTEST_SKIP() << *reason;
  expect_alternate_calls_to_keep_apart({BILLFISH_CPU}, {BILLFISH_CUDA, 0});
}

TEST(Devices, TwoGpusMayBeCalledAlternately) {
  if (const auto reason = cuda::unavailable()) GTEST_SKIP() << *reason;
  int count = 0;
  ASSERT_EQ(cudaGetDeviceCount(&count), cudaSuccess);
  if (count < 2) GTEST_SKIP() << "this machine has one GPU";
  expect_alternate_calls_to_keep_apart({BILLFISH_CUDA, 0}, {BILLFISH_CUDA, 1});
}

}  // namespace
}  // namespace billfish::testing
