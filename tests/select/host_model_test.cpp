// Selection of the real GPU backends, whose kernels run on the host model. This is not a run on hardware.
#include <gmock/gmock.h>

#include "api/layer.hpp"
#include "core/gpus.hpp"
#include "cuda/model/runtime.hpp"
#include "cuda/runtime/runtime.hpp"
#include "formats/random_weights.hpp"
#include "ops/moe/op.hpp"
#include "ops/router/op.hpp"
#include "select/every_kind.hpp"
#include "select/mock_backend.hpp"

namespace billfish::testing {
namespace {

using ::testing::HasSubstr;

constexpr std::array kListedArchitectures{80, 86, 89, 90, 100, 103, 110, 120, 121};
constexpr billfish_options kOnGpu{.device = {BILLFISH_CUDA}};

Device gpu_of(int architecture) { return select::imagined_machine(architecture).describe_gpu(0); }

class ProbeOnHostModel : public ::testing::TestWithParam<const Backend*> {};

// On the oldest architecture that it takes, since the kernels are the same on the others.
TEST_P(ProbeOnHostModel, PassesInEveryKindThatTheBackendTakes) {
  const Backend& backend = *GetParam();
  for (const int architecture : kListedArchitectures) {
    const int probes = for_every_kind(
        backend, gpu_of(architecture), [&](const Target& target, const Projection& projection) {
          const select::Probe probe = select::run_probe(backend, target, projection);
          EXPECT_EQ(probe.failure.value_or("none"), "none");
          if (target.activations == BILLFISH_ACTIVATIONS_EXACT) return;
          EXPECT_EQ(probe.stays_exact, !backend.narrows(target, projection));
        });
    if (probes > 0) return;
  }
  FAIL() << "it takes no listed architecture";
}

std::string backend_name(const ::testing::TestParamInfo<const Backend*>& info) {
  std::string name = info.param->name();
  std::ranges::replace(name, '-', '_');
  return name;
}

INSTANTIATE_TEST_SUITE_P(, ProbeOnHostModel,
                         ::testing::ValuesIn(cuda::backends().begin(), cuda::backends().end()), backend_name);

TEST(SelectOnHostModel, EveryListedArchitectureHasABackendForEveryFormat) {
  for (const int architecture : kListedArchitectures) {
    for (const Encoding& encoding : kEveryEncoding) {
      const auto projections = select::projections_of(square_experts(encoding));
      EXPECT_NE(select::plan(select::imagined_machine(architecture), kOnGpu, projections).backend, nullptr)
          << format_name(encoding) << " on SM" << architecture;
    }
  }
}

TEST(SelectOnHostModel, Int8MovesHopperOffItsBackendOnlyForMxfp4) {
  const billfish_options options{.device = {BILLFISH_CUDA}, .activations = BILLFISH_ACTIVATIONS_INT8};
  for (const Encoding& encoding : kEveryEncoding) {
    const auto projections = select::projections_of(square_experts(encoding));
    EXPECT_STREQ(select::choose(select::imagined_machine(90), options, projections).backend->name(),
                 encoding.format == BILLFISH_MXFP4 ? "sm80" : "sm90");
  }
}

TEST(SelectOnHostModel, ARouterIsRefusedOnAGpuWithoutMachineCode) {
  const Router router{.device = {BILLFISH_CUDA}, .hidden = 32, .experts = 4, .top_k = 1};
  gpu_model::act_as(130);
  EXPECT_THAT([&] { api::route(router, {.tokens = 1}, {}); },
              ::testing::ThrowsMessage<Failure>(HasSubstr("no machine code for SM130")));
  gpu_model::act_as(86);
}

// The model's build has code for SM80, which a Tegra of the same major version cannot run.
TEST(SelectOnHostModel, NothingIsProbedOnAGpuWithoutMachineCode) {
  for (const int architecture : {70, 75, 87, 101, 130}) {
    select::Machine machine = select::this_machine();
    machine.describe_gpu = [=](int /*index*/) {
      return Device{BILLFISH_CUDA, 0, "it", architecture, 80, 227 << 10};
    };
    machine.probe = [](const Backend&, const Target&, const Projection&) -> select::Probe {
      throw std::logic_error("a kernel would have been launched");
    };
    for (const Backend* backend : cuda::backends()) {
      const billfish_options options{.device = {BILLFISH_CUDA}, .backend = backend->name()};
      EXPECT_EQ(select::plan(machine, options, select::projections_of(square_experts({}))).backend, nullptr);
    }
  }
}

TEST(SelectOnHostModel, MissingOptionalFactsAboutAGpuAreNotFatal) {
  select::Machine machine = select::this_machine();
  machine.probe = select::run_probe;
  machine.describe_gpu = [](int /*index*/) {
    return Device{
        .kind = BILLFISH_CUDA, .architecture = 86, .processors = 1, .shared_bytes_per_block = 99 << 10};
  };
  EXPECT_NE(select::plan(machine, kOnGpu, select::projections_of(square_experts({}))).backend, nullptr);
}

TEST(SelectOnHostModel, ATileIsABackendOnlyWhenItIsNamed) {
  select::Machine machine = select::imagined_machine(80);
  const auto plan = [&](const char* name, billfish_activations activations = BILLFISH_ACTIVATIONS_EXACT) {
    return select::plan(machine, {.device = {BILLFISH_CUDA}, .activations = activations, .backend = name},
                        select::projections_of(square_experts({BILLFISH_MXFP4})));
  };
  const auto taken = std::ranges::find_if(
      cuda::forced_backends(), [&](const Backend* tile) { return plan(tile->name()).backend == tile; });
  ASSERT_NE(taken, cuda::forced_backends().end());
  const char* name = (*taken)->name();
  EXPECT_THAT(name, ::testing::StartsWith("sm80/"));
  EXPECT_EQ(plan(nullptr).report.size(), cuda::backends().size() + cpu::backends().size());
  EXPECT_EQ(plan(name, BILLFISH_ACTIVATIONS_FP8).backend, nullptr);
  EXPECT_THROW(plan("sm80/1x1"), Failure);

  machine.has_tile = [](const Backend&, const Target&, const Encoding&) { return false; };
  EXPECT_EQ(plan(name).report.front().reason, "it is a tile for other weights or activations");
  machine.disabled = {"sm80"};
  EXPECT_EQ(plan(name).report.front().reason, "BILLFISH_DISABLE turns it off");
}

TEST(SelectOnHostModel, WhateverABackendTakesFitsInSharedMemory) {
  std::vector<Device> gpus = typical_gpus();
  gpus.push_back(gpu_of(80));
  gpus.back().shared_bytes_per_block = 48 << 10;
  EXPECT_EQ(gpu_of(86).shared_bytes_per_block, 101'376U);
  const gpu_model::DryRun dry;
  int kinds = 0;
  for (const Device& gpu : gpus) {
    for (const Backend* backend : cuda::backends()) {
      kinds += for_every_kind(*backend, gpu, [&](const Target& target, const Projection& projection) {
        for (const int64_t tokens : {1, 64, 4096})
          EXPECT_NO_THROW(launch_dry(*backend, target, projection, tokens));
      });
    }
  }
  EXPECT_GT(kinds, 0);
}

// A backend that overlooks the limit is caught by its probe's launch.
TEST(SelectOnHostModel, AGpuWithLittleSharedMemoryGetsNoBackend) {
  for (const int architecture : kListedArchitectures) {
    select::Machine machine = select::this_machine();
    machine.probe = select::run_probe;
    machine.describe_gpu = [=](int /*index*/) {
      Device gpu = gpu_of(architecture);
      gpu.shared_bytes_per_block = 1024;
      return gpu;
    };
    const select::Selection selection =
        select::plan(machine, kOnGpu, select::projections_of(square_experts({})));
    EXPECT_EQ(selection.backend, nullptr);
    EXPECT_THAT(selection.report[cuda::backends().size() - 1].reason, HasSubstr("shared memory"));
  }
}

TEST(SelectOnHostModel, EveryTokenCountHasKernelsThatAreBuiltAlready) {
  const gpu_model::DryRun dry;
  const Projection projection = gate_up_of(square_experts({}));
  for (const int architecture : kListedArchitectures) {
    const select::Selection chosen =
        select::choose(select::imagined_machine(architecture), kOnGpu, {&projection, 1});
    for (int64_t tokens = 1; tokens <= 4096; ++tokens) {
      ASSERT_NO_THROW(launch_dry(*chosen.backend, chosen.target, projection, tokens)) << tokens << " tokens";
    }
  }
  EXPECT_EQ(dry.extra_bytes(), 0U);
}

// The error of choosing for a linear layer, or "none".
std::string device_error_of(const select::Machine& machine) {
  try {
    select::choose(machine, {}, select::projections_of(LinearShape{}));
    return "none";
  } catch (const Failure& failure) {
    EXPECT_EQ(failure.status(), BILLFISH_DEVICE_ERROR);
    return failure.what();
  }
}

TEST(SelectOnHostModel, AFaultThatRuinsTheContextIsBlamedOnItsBackendAndNoOther) {
  const MockBackend wild(
      {.name = "wild", .fault = [](const Target&, const Call&, bool) { gpu_model::set_context_lost(true); }});
  const MockBackend sound({.name = "sound"});
  const std::array<const Backend*, 2> backends{&wild, &sound};
  select::ProbeCache probes;
  select::Machine machine = select::this_machine();
  machine.gpu_backends = backends;
  machine.probe = std::bind_front(select::cached_probe, std::ref(probes));
  EXPECT_THAT(device_error_of(machine), HasSubstr("start again with BILLFISH_DISABLE=wild"));
  machine.disabled = {"wild"};
  EXPECT_EQ(device_error_of(machine), "the host model's context is lost");
  EXPECT_EQ(sound.launches(), 0);
  gpu_model::set_context_lost(false);
  EXPECT_EQ(device_error_of(machine), "none");
}

TEST(SelectOnHostModel, WeightsAreWidenedAlikeFromEitherMemory) {
  const LinearShape shape{.features = 70, .k = 48, .encoding = {BILLFISH_NVFP4}, .bias = 1};
  const reference::OwnedMatrix weight = reference::random_matrix(projection_of(shape), 1);
  const Target target{.device = cuda::describe_device(0), .may_requantize = true, .widen_weights = true};
  const auto prepared_from = [&](billfish_memory memory) {
    api::Linear layer(shape, target, *cuda::backends().back());
    const Buffer storage(target.device, layer.info().storage_bytes);
    // The model's device memory is the heap.
    layer.prepare(weight.view(),
                  {.storage = storage.data(), .storage_bytes = storage.size(), .source_memory = memory});
    EXPECT_EQ(layer.info().requantized_matrices, 1);
    return storage.to_host<uint8_t>();
  };
  EXPECT_TRUE(prepared_from(BILLFISH_HOST_MEMORY) == prepared_from(BILLFISH_DEVICE_MEMORY));
}

}  // namespace
}  // namespace billfish::testing
