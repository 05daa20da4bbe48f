// billfish_store_keys and billfish_rotate_queries.
#include <numeric>

#include "ops/kv_cache/rig.hpp"

namespace billfish::testing::caches {
namespace {

class StoreKeys : public CacheTest {};

// With an rms of 2 and a quarter turn, every step is exact.
TEST_P(StoreKeys, WritesTheBytesThatAreWrittenOutHere) {
  StoreRun run(device_, {.slots = {3}});
  for (int i = 0; i < 512; ++i) {
    run.keys.values[i] = i % 2 == 0 ? 2 : -2;
    run.key_norm.values[i] = i < 64 ? 1.75 : (i < 128 ? 1.875 : (i < 448 ? 0 : 1 + i % 2));
    run.rotations.values[i % 64] = i % 64 < 32 ? 0 : 1;
  }
  check(run);
  const Bytes entry = run.cache.entries({3});
  const auto at = [&](int first, int count) { return Bytes(&entry[first], &entry[first] + count); };
  EXPECT_EQ(at(0, 2), (Bytes{0x7E, 0xFE}));                // 448 * 2^-8
  EXPECT_EQ(at(64, 2), (Bytes{0x77, 0xF7}));               // 240 * 2^-7
  EXPECT_EQ(at(448, 4), (Bytes{0x00, 0x40, 0x80, 0x3F}));  // (1, -2) has become (2, 1)
  EXPECT_EQ(at(576, 8), (Bytes{119, 120, 105, 105, 105, 105, 105, 0}));
}

TEST_P(StoreKeys, TakesEveryWidthOfLatentAndTypeOfWeights) {
  const std::array types{BILLFISH_BF16, BILLFISH_F16, BILLFISH_F32};
  int turn = 0;
  for (const int size : {0, 8, 136, 1024, 1032, 1536, 2048}) {
    SCOPED_TRACE(size);
    ++turn;
    check(StoreRun(device_, {.slots = {4, 1, 0},
                             .latent_size = size,
                             .key_norm = types[turn % 3],
                             .latent_norm = types[turn / 2 % 3],
                             .gap = turn % 2 == 0 ? 0 : 24}));
  }
}

TEST_P(StoreKeys, SkipsSlotsOutsideEitherCache) {
  check(StoreRun(device_, {.slots = {5, -1, 6, INT32_MAX, INT32_MIN, 0, -2},
                           .extra_slots = {-1, 9, 0, 4, 10, 5, INT32_MAX},
                           .latent_size = 64}));
}

TEST_P(StoreKeys, TakesPagesOfAnySizeAndStride) {
  for (const auto& [entries, gap] : {std::pair{1, 0}, {2, 560}, {3, 8}, {64, 64}, {134, 0}}) {
    check(StoreRun(device_,
                   {.slots = {3 * entries - 1, 0, entries}, .page_entries = entries, .page_gap = gap}));
  }
}

LABELLED_TEST_P(StoreKeys, RoundsZerosSubnormalsAndExtremes, "values") {
  StoreRun run(device_, {.slots = {0, 1, 2, 3}, .latent_size = 64, .key_norm = BILLFISH_F32});
  for (int i = 0; i < 512; ++i) {
    run.keys.values[i] = run.latent.values[i % 64] = 0;
    run.keys.values[512 + i] *= 0x1p-16;  // eps outweighs its mean square
    run.keys.values[1024 + i] *= 0x1p50;
    run.key_norm.values[i] *= std::exp2(i / 64 * 20 - 60 - i % 20);
  }
  check(run);
}

LABELLED_TEST_P(StoreKeys, KeepsANanInItsOwnRow, "values") {
  StoreRun run(device_, {.slots = {0, 1}});
  check(run);
  const Bytes clean = run.cache.entries({1});
  run.keys.values[7] = NAN;
  run.upload();
  run.launch(GetParam());
  EXPECT_EQ(std::ranges::count_if(std::span<const uint8_t>(run.cache.entries({0})).first(448), e4m3_is_nan),
            448);
  EXPECT_EQ(run.cache.entries({1}), clean);
}

LABELLED_TEST_P(StoreKeys, ReachesPagesBeyond4GiB, label::large()) {
  constexpr int64_t kStride = int64_t{1'002'240} * 1429;  // pages 2 and 3 pass 2^31 and 2^32
  check(StoreRun(device_, {.slots = {7, 2, 5, 6}, .pages = 4, .page_gap = kStride - 1168}));
}

LABELLED_TEST_P(StoreKeys, TakesALongChunk, label::large()) {
  Ints slots(device_.kind == BILLFISH_CUDA ? 3000 : 300);
  std::iota(slots.rbegin(), slots.rend(), 0);
  check(StoreRun(device_, {.slots = slots, .latent_size = 1024, .pages = 47, .page_entries = 64}));
}

BILLFISH_RUN_ON(StoreKeys, kBackends);

class RotateQueries : public CacheTest {};

TEST_P(RotateQueries, TakesAnyCountOfHeads) {
  for (const QueriesProblem& problem : {QueriesProblem{5, 1},
                                        {1, 128},
                                        {3, 8, 64},
                                        {3, 2, 1, BILLFISH_BF16, 8},
                                        {2, 3, 6, BILLFISH_F32, 40},
                                        {4, 1, 63, BILLFISH_BF16}}) {
    SCOPED_TRACE(::testing::Message() << problem.heads << " heads and " << problem.index_heads);
    check(QueriesRun(device_, problem));
  }
}

LABELLED_TEST_P(RotateQueries, RoundsZerosSubnormalsAndExtremes, "values") {
  QueriesRun run(device_, {1, 4, 16});
  const std::array factors{0.0, 0x1p-20, 0x1p50, 1.0};
  for (int i = 0; i < 2048; ++i) {
    run.queries.values[i] *= factors[i / 512];
    run.index_queries.values[i] *= factors[i / 512] * std::exp2(-(i % 20));
  }
  check(run);
}

// Each head starts with its greatest value, and RoPE turns by no angle.
LABELLED_TEST_P(RotateQueries, RoundsEveryBf16ValueToE4m3, "values") {
  for (const double scale : {0x1p-22, 1.0, 0x1p119}) {
    QueriesRun run(device_, {1, 1, 64});
    for (int i = 0; i < 64; ++i) run.rotations.values[i] = i < 32 ? 1 : 0;
    int step = 0;  // down from 448, with both signs, to below 2^-22
    for (int i = 0; i < 64 * 128; ++i) {
      const int bits = i % 128 == 0 ? 0x43E0 : 0x43E0 - step / 2 + step % 2 * 0x8000;
      step += i % 128 == 0 ? 0 : 1;
      run.index_queries.values[i] = reference::bf16_value(bits) * scale;
    }
    check(run);
  }
}

LABELLED_TEST_P(RotateQueries, TurnsAnInfinityIntoNan, "values") {
  QueriesRun run(device_, {1, 1, 1});
  run.index_queries.values[2] = INFINITY;
  run.index_queries.values[5] = -INFINITY;
  run.upload();
  run.launch(GetParam());
  const Bytes codes = run.quantized.to_host<uint8_t>();
  EXPECT_TRUE(e4m3_is_nan(codes[2]) && e4m3_is_nan(codes[5]));
}

LABELLED_TEST_P(RotateQueries, KeepsANanInItsOwnHead, "values") {
  QueriesRun run(device_, {1, 2, 2});
  check(run);
  auto heads = run.rotated.to_host<uint16_t>();
  Bytes codes = run.quantized.to_host<uint8_t>();
  run.queries.values[7] = run.index_queries.values[7] = NAN;
  run.upload();
  run.launch(GetParam());
  std::fill_n(heads.begin(), 512, 0x7FFF);
  codes[7] = 0x7F;
  EXPECT_EQ(run.rotated.to_host<uint16_t>(), heads);
  EXPECT_EQ(run.quantized.to_host<uint8_t>(), codes);
}

LABELLED_TEST_P(RotateQueries, TakesALongChunk, label::large()) {
  check(QueriesRun(device_, {device_.kind == BILLFISH_CUDA ? 700 : 40, 8, 64}));
}

BILLFISH_RUN_ON(RotateQueries, kBackends);

}  // namespace
}  // namespace billfish::testing::caches
