// Workspace grows no faster than the tokens do, for every backend, on GPUs that need not be present.
#include <gtest/gtest.h>

#include <set>

#include "core/gpus.hpp"
#include "ops/moe/op.hpp"
#include "select/select.hpp"

namespace billfish::testing {
namespace {

constexpr int64_t kStep = 8192;

std::vector<Target> every_target() {
  std::vector<Device> devices = typical_gpus();
  devices.push_back({BILLFISH_CPU});
  std::vector<Target> targets;
  for (const Device& device : devices) {
    for (const auto activations :
         {BILLFISH_ACTIVATIONS_EXACT, BILLFISH_ACTIVATIONS_FP8, BILLFISH_ACTIVATIONS_INT8}) {
      for (const bool invariant : {false, true})
        targets.push_back({device, BILLFISH_BF16, activations, invariant});
    }
  }
  return targets;
}

template <typename Shape>
void expect_linear(const Backend& backend, const Target& target, const Shape& shape) {
  const size_t first = backend.workspace_bytes(target, shape, kStep);
  for (size_t steps = 2, last = first; steps <= 10; ++steps) {
    const size_t bytes = backend.workspace_bytes(target, shape, static_cast<int64_t>(steps) * kStep);
    EXPECT_TRUE(last <= bytes && bytes <= steps * first)
        << backend.name() << " on SM" << target.device.architecture << " takes " << bytes << " bytes for "
        << steps << " times the tokens that take " << first;
    last = bytes;
  }
}

TEST(Workspace, GrowsLinearlyFrom8192To81920Tokens) {
  constexpr Encoding kFp8{BILLFISH_FP8_BLOCK, 128, 128};
  std::set<const Backend*> tried;
  for (const Target& target : every_target()) {
    for (const Backend* backend : target.device.kind == BILLFISH_CPU ? cpu::backends() : cuda::backends()) {
      for (const Encoding encoding :
           {Encoding{BILLFISH_MXFP4}, kFp8, {BILLFISH_NVFP4}, {BILLFISH_PLAIN_BF16}}) {
        ExpertsShape experts{.hidden = 4096, .width = 2048, .experts = 256, .top_k = 6, .encoding = encoding};
        if (backend->unsupported(target, gate_up_of(experts))) continue;
        tried.insert(backend);
        expect_linear(*backend, target, LinearShape{.features = 2048, .k = 4096, .encoding = encoding});
        expect_linear(*backend, target, experts);
        experts.shared_width = experts.width;
        experts.shared_encoding = encoding;
        expect_linear(*backend, target, experts);
      }
    }
  }
  for (const Backend* backend : cuda::backends()) EXPECT_TRUE(tried.contains(backend)) << backend->name();
  EXPECT_TRUE(tried.contains(cpu::backends().back()));
}

}  // namespace
}  // namespace billfish::testing
