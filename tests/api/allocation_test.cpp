// Running takes nothing from the C++ heap. graph_test.cpp covers the GPU's memory.
#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>

#include "api/every_call.hpp"
#include "cuda/runtime.hpp"

namespace {
std::atomic<int64_t> allocations{0};
}  // namespace

// These replace the library's too. Inlined, they would look to the compiler like malloc paired with delete.
[[gnu::noinline]] void* operator new(size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(std::max<size_t>(bytes, 1))) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }

namespace billfish::testing {
namespace {

template <typename Body>
int64_t allocations_of(const Body& body) {
  const int64_t before = allocations;
  body();
  return allocations - before;
}

void expect_no_allocation(const billfish_options& options) {
  ASSERT_GT(allocations_of([] { (void)Layer::linear(kLinearShape, kOnCpu); }), 0)
      << "the count misses the library";
  for (const int64_t tokens : {1, 8, 200}) {
    const EveryCall calls(options, tokens);
    if (options.device.kind == BILLFISH_CUDA) calls.run();  // the driver loads a kernel at its first launch
    EXPECT_EQ(allocations_of([&] { calls.run(); }), 0) << tokens << " tokens";
    EXPECT_TRUE(calls.wrote_outputs());
  }
}

TEST(Allocation, NoneWhileRunningOnTheCpu) { expect_no_allocation(kOnCpu); }

TEST(Allocation, NoneWhileRunningOnAGpu) {
  if (const auto reason = cuda::unavailable()) GTEST_SKIP() << *reason;
  expect_no_allocation({.device = {BILLFISH_CUDA}});
}

}  // namespace
}  // namespace billfish::testing
