#include "cpu/system.hpp"
#include "ops/gemm/cpu/work.hpp"
#include "ops/router/op.hpp"

namespace billfish::cpu {
namespace {

TEST(CpuRouter, RoutesAlikeOnAnyThreadsAndInAnyBatch) {
  const Bits input = reference::random_normal(kTokens * kHidden, BILLFISH_F16, 1);
  const Bits weight = reference::random_normal(200 * kHidden, BILLFISH_BF16, 3, 0.05F);
  const Router router{.struct_size = sizeof(Router),
                      .device = {BILLFISH_CPU},
                      .dtype = BILLFISH_F16,
                      .hidden = kHidden,
                      .experts = 200,
                      .top_k = 4,
                      .weight = weight.data()};
  const RowsOf run = [&](int64_t first, int64_t count) {
    std::vector<int32_t> ids(count * router.top_k);
    std::vector<float> weights(ids.size());
    const Buffer workspace(describe_device(), api::route_workspace_bytes(router, count));
    Bits rows;
    api::route(router, call_of(&input[first * kHidden], count, rows, workspace),
               {nullptr, ids.data(), weights.data()});
    for (size_t slot = 0; slot < ids.size(); ++slot) {
      const uint32_t bits = float_bits(weights[slot]);
      for (const uint32_t part : {static_cast<uint32_t>(ids[slot]), bits >> 16, bits}) rows.push_back(part);
    }
    return rows;
  };
  expect_independent_of_threads(run);
  expect_independent_of_tokens(run);
}

}  // namespace
}  // namespace billfish::cpu
