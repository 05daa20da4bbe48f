// The planners' choices on cards that are known here only by their data sheets. The host model follows each
// call's launches, and refuses one that the card could not hold. Nothing is run or timed.
#include <gmock/gmock.h>

#include "core/boundary.hpp"
#include "core/gpus.hpp"
#include "cuda/model/runtime.hpp"
#include "doctor/calls.hpp"
#include "ops/list.hpp"
#include "select/every_kind.hpp"

namespace billfish::testing {
namespace {

// Dense, with float32 sums, as NVIDIA publishes them.
struct DataSheet {
  const char* name;
  int architecture;
  double bf16_tflops;
  double int8_tops;
  int blocks_of_32_kib;  // of 128 threads, on a multiprocessor
  int blocks_of_512_threads;
};

void PrintTo(const DataSheet& sheet, std::ostream* stream) { *stream << sheet.name; }

constexpr std::array kDataSheets{
    DataSheet{"A100", 80, 312, 624, 4, 4}, DataSheet{"Rtx3090", 86, 71, 284, 3, 3},
    DataSheet{"Rtx4090", 89, 165.2, 660.6, 3, 3}, DataSheet{"Rtx5090", 120, 209.5, 838, 3, 3}};

class OnDataSheet : public ::testing::TestWithParam<DataSheet> {
 protected:
  void SetUp() override { gpu_model::act_as(&gpu_); }
  void TearDown() override { gpu_model::act_as(nullptr); }

  using Grids = std::vector<cuda::Grid>;

  template <typename Call>
  static Grids grids_of(const Call& call) {
    gpu_model::DryRun::grids().clear();
    call();
    return gpu_model::DryRun::grids();
  }

  // A large call must fill three quarters of the card. A small one may gain more from a larger tile than it
  // loses in idle multiprocessors, so it must fill a quarter of what any tile does.
  void expect_filled(const Grids& planned, const std::vector<Grids>& forced, bool is_large) const {
    const auto depends_on_tile = [&](const cuda::Grid& grid) {
      const auto is_same = [&](const cuda::Grid& other) {
        return other.blocks == grid.blocks && other.threads == grid.threads &&
               other.shared_bytes == grid.shared_bytes;
      };
      return std::ranges::any_of(forced,
                                 [&](const Grids& each) { return std::ranges::none_of(each, is_same); });
    };
    // By the first kernel that has a tile. Those around it sort, quantise or add up.
    const auto busy_processors = [&](const Grids& grids) -> int64_t {
      const auto tiled = std::ranges::find_if(grids, depends_on_tile);
      return tiled == grids.end() ? 0 : std::min<int64_t>(tiled->blocks, gpu_.processors);
    };
    int64_t most = 0;
    for (const Grids& each : forced) most = std::max(most, busy_processors(each));
    EXPECT_GT(most, 0);
    EXPECT_GE(4 * busy_processors(planned), is_large ? 3 * gpu_.processors : most);
  }

  const Device gpu_ = typical_gpu(GetParam().architecture);
  const gpu_model::DryRun dry_;
};

TEST_P(OnDataSheet, TheDeviceHasThePublishedRatesAndLimits) {
  const DataSheet& sheet = GetParam();
  EXPECT_NEAR(gpu_.mma_operations_per_microsecond / 1e6 / sheet.bf16_tflops, 1, 0.005);
  EXPECT_NEAR(gpu_.int8_operations_per_microsecond / 1e6 / sheet.int8_tops, 1, 0.005);
  EXPECT_EQ(gpu_.resident_blocks(128, 32 << 10), sheet.blocks_of_32_kib);
  EXPECT_EQ(gpu_.resident_blocks(512, 0), sheet.blocks_of_512_threads);
  EXPECT_EQ(gpu_.resident_blocks(128, 0, 2), 2);
  EXPECT_EQ(gpu_.resident_blocks(128, gpu_.shared_bytes_per_block), 1);
  EXPECT_EQ(gpu_.resident_blocks(128, gpu_.shared_bytes_per_block + 1), 0);
}

// The probe launches every tile, so even one that the planner avoids must fit.
TEST_P(OnDataSheet, OperationsFitAndFillIt) {
  const cli::CallMemory memory(gpu_);
  const std::vector<cli::TypicalCall> calls = cli::typical_calls(memory);
  ops::for_each_op([&]<typename Op>(Op) {
    const auto& kernel = *std::ranges::find(Op::kernels(), select::kSm80, &select::Kernel<Op>::family);
    int tried = 0;
    for (const cli::TypicalCall& call : calls) {
      if (std::string_view(call.operation) != Op::kName) continue;
      SCOPED_TRACE(fmt::format("{}, {}", call.operation, call.shape));
      const auto grids_on = [&](const char* tile) {
        return grids_of([&] { EXPECT_EQ(call.run(tile, 0, nullptr), BILLFISH_OK) << last_error(); });
      };
      std::vector<Grids> forced;
      for (const auto& tile : kernel.tiles) forced.push_back(grids_on(tile.name));
      expect_filled(grids_on(nullptr), forced, call.is_large);
      ++tried;
    }
    EXPECT_TRUE(tried > 0 || kernel.tiles.size() <= 1) << Op::kName << " has tiles, and no typical call";
  });
}

TEST_P(OnDataSheet, LayersFitAndFillIt) {
  int kinds = 0;
  for (const Backend* backend : cuda::backends()) {
    kinds += for_every_kind(*backend, gpu_, [&](const Target& target, const Projection& projection) {
      const bool is_exact = target.activations == BILLFISH_ACTIVATIONS_EXACT;
      if (!is_exact && !backend->narrows(target, projection)) return;
      for (const int64_t tokens : {1, 16, 128, 1024, 8192}) {
        SCOPED_TRACE(fmt::format("{} token(s)", tokens));
        const auto grids_on = [&](const Backend& each) {
          return grids_of([&] { launch_dry(each, target, projection, tokens); });
        };
        std::vector<Grids> forced;
        for (const Backend* tile : cuda::forced_backends()) {
          if (!tile->unsupported(target, projection)) forced.push_back(grids_on(*tile));
        }
        expect_filled(grids_on(*backend), forced, tokens >= 1024);
      }
    });
  }
  EXPECT_GT(kinds, 0);
}

INSTANTIATE_TEST_SUITE_P(, OnDataSheet, ::testing::ValuesIn(kDataSheets),
                         ::testing::PrintToStringParamName());

TEST(Rates, AreHalvedOnlyOnGeForceCards) {
  const auto tflops = [](const char* name) {
    return describe_gpu({name, 86, 84, 99 << 10, 6 << 20, 1740, 696}).mma_operations_per_microsecond / 1e6;
  };
  EXPECT_NEAR(tflops("NVIDIA A40"), 149.7, 0.1);
  EXPECT_NEAR(tflops("NVIDIA GeForce RTX 3090 Ti"), 74.8, 0.1);
}

}  // namespace
}  // namespace billfish::testing
