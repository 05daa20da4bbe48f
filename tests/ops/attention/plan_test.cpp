// The choice of a tile and of splits, which needs no GPU.
#include <gtest/gtest.h>

#include "ops/attention/op.hpp"

namespace billfish::testing {
namespace {

const select::Kernel<ops::SparseAttention>& gpu_kernel() { return ops::SparseAttention::kernels().front(); }

attention::Params params_for(int64_t rows, int heads, int64_t keys = 640) {
  attention::Params params{{.rows = rows, .heads = heads}};
  params.sources[0] = {{.dtype = BILLFISH_E4M3, .page_entries = 1, .pages = keys}};
  return params;
}

std::string plan_of(int64_t rows, int heads, int64_t keys = 640, size_t shared_kilobytes = 227) {
  const Device gpu{
      .kind = BILLFISH_CUDA, .processors = 132, .shared_bytes_per_block = shared_kilobytes * 1024};
  const attention::Params params = params_for(rows, heads, keys);
  const size_t tile = gpu_kernel().plan(gpu, params).value_or(0);
  return gpu_kernel().tiles[tile].name +
         (" in " + std::to_string(cuda::attention::plan_splits(gpu, tile, params)));
}

TEST(AttentionPlan, SplitsSmallBatchesAndGivesLargeOnesMoreHeads) {
  EXPECT_EQ(plan_of(1, 8), "sm80/8x32 in 20");
  EXPECT_EQ(plan_of(1, 8, 0), "sm80/8x32 in 1");
  EXPECT_EQ(plan_of(1, 8, 80000), "sm80/8x32 in 32");
  EXPECT_EQ(plan_of(16, 8, 80000), "sm80/8x32 in 8");
  EXPECT_EQ(plan_of(64, 8), "sm80/8x32 in 4");
  EXPECT_EQ(plan_of(4096, 8, 640, 99), "sm80/8x16 in 1");
  EXPECT_EQ(plan_of(16, 64), "sm80/16x32 in 4");
  EXPECT_EQ(plan_of(64, 64), "sm80/64x16 in 2");
  EXPECT_EQ(plan_of(4096, 128), "sm80/64x16 in 1");
}

TEST(AttentionPlan, StaysWithinASmallWorkspace) {
  for (const int processors : {1, 28, 108, 132, 400}) {
    const Device gpu{.kind = BILLFISH_CUDA, .architecture = 80, .processors = processors};
    for (const int heads : {1, 8, 24, 64, 1024}) {
      for (int64_t rows = 1; rows < 20000; rows += 1 + rows / 2) {
        const attention::Params params = params_for(rows, heads, 80000);
        EXPECT_LT(gpu_kernel().workspace_bytes(params), 26'000'000);
        for (size_t tile = 0; tile < gpu_kernel().tiles.size(); ++tile) {
          ASSERT_LE(params.partials_bytes(cuda::attention::plan_splits(gpu, tile, params)),
                    gpu_kernel().workspace_bytes(params));
        }
      }
    }
  }
}

}  // namespace
}  // namespace billfish::testing
