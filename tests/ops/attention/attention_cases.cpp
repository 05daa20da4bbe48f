// Sparse attention on the CPU, on every tile of a GPU, and on the host model.
#include <gmock/gmock.h>

#include "ops/attention/rig.hpp"

namespace billfish::testing {
namespace {

class Attention : public AttentionTest {};

constexpr DType kFp8 = BILLFISH_E4M3;
constexpr DType kBf16 = BILLFISH_BF16;

TEST_P(Attention, DecodesFromTwoCachesWithTheirOwnPages) {
  KeysProblem window = with_random_indices(random_cache(kFp8, 64, 2, 64), 2, 50);
  KeysProblem entries = with_random_indices(random_cache(kFp8, 2, 30), 2, 120);
  window.lengths = {50, 7};
  entries.lengths = {120, 33};
  check(completed({.rows = 2, .keys = {window, entries}, .gap = 24}), {0, 1, 2, 5});
}

TEST_P(Attention, PrefillsFromBf16RowsWithNoOptions) {
  AttentionProblem problem =
      completed({.rows = 2, .keys = {with_random_indices(random_cache(kBf16, 1, 90), 2, 130)}});
  problem.sinks.clear();
  problem.rotations.clear();
  check(problem);
}

LABELLED_TEST_P(Attention, TakesSourcesOfBothTypesAndPagesOfAnySize, "values") {
  const KeysProblem pages = with_random_indices(random_cache(kFp8, 3, 11), 1, 70);
  const KeysProblem rows = with_random_indices(random_cache(kBf16, 5, 7, 48), 1, 45);
  check(completed({.keys = {pages, rows}}), {1});
  check(completed({.keys = {rows, pages}}), {2});
}

LABELLED_TEST_P(Attention, TakesAnyNumberOfHeads, "values") {
  const KeysProblem keys = with_random_indices(random_cache(kFp8, 8, 3), 2, 20);
  for (const int heads : {1, 7, 16, 41, 67})
    check(completed({.rows = 2, .heads = heads, .keys = {keys}}), {1 + heads % 3});
}

// Fewer steps than stages, and ends on both sides of a step's.
LABELLED_TEST_P(Attention, TakesEveryShortLength, "values") {
  KeysProblem first = random_cache(kFp8, 4, 25);
  KeysProblem second = first;
  first.lengths = {0, 1, 0, 15, 16, 17, 31, 32, 33, 65, 97};
  second.lengths = {0, 0, 1, 1, 16, 0, 33, 0, 2, 0, 0};
  check(completed({.rows = 11, .heads = 2, .keys = {first, second}}), {1});
}

// A CTA lists 640 keys at a time. The second source starts in its first list, and then in its second.
TEST_P(Attention, TakesMoreKeysThanOneListHolds) {
  KeysProblem first = with_random_indices(random_cache(kFp8, 16, 4), 2, 660);
  KeysProblem second = with_random_indices(random_cache(kFp8, 2, 20), 2, 600);
  first.lengths = {100, 660};
  second.lengths = {600, 20};
  check(completed({.rows = 2, .heads = 3, .keys = {first, second}}), {1});
}

LABELLED_TEST_P(Attention, CombinesEveryNumberOfSplitsThoughSomeAreEmpty, "values") {
  check(completed({.heads = 3, .keys = {with_random_indices(random_cache(kFp8, 16, 4), 1, 400)}}),
        {4, 13, 32});
}

TEST_P(Attention, FollowsStartsAndTables) {
  KeysProblem window = random_cache(kFp8, 16, 5);
  window.starts = {0, 13, -5, 70};  // the last two reach out of the cache
  window.lengths = {1, 40, 9, 30};
  KeysProblem entries = random_cache(kFp8, 2, 40);
  entries.table_blocks = 25;
  entries.table = random_numbers(2 * entries.table_blocks, entries.pages);
  entries.lengths = {0, 50, 37, 3};
  check(completed({.rows = 4, .keys = {window, entries}, .sequences = {1, 1, 0, 1}}), {1});

  entries.indices = random_numbers(80, 50);
  entries.lengths = {40, 999};
  check(completed({.rows = 2, .keys = {entries}}), {2});
}

// Failure kind 19.
TEST_P(Attention, NeverReadsWhatIsNotNamed) {
  for (const DType dtype : {kFp8, kBf16}) {
    constexpr int kWidth = 100;
    KeysProblem keys = poisoned_cache(dtype, 4, 30, 16);
    Ints named(40);
    for (int i = 0; i < std::ssize(named); ++i) write_random_key(keys, named[i] = 5 + 2 * i);
    // Holes at the start, as long as a step, and in the middle. The second row is a graph's padding.
    keys.indices.assign(kWidth + kWidth, -1);
    std::copy_n(named.begin(), 20, keys.indices.begin() + 35);
    std::copy_n(named.begin() + 20, 20, keys.indices.begin() + 57);
    keys.lengths = {77, 1};
    AttentionProblem problem = completed({.rows = 2, .keys = {keys}});
    const std::vector<uint16_t> clean = check(problem);

    Ints& indices = problem.keys[0].indices;
    std::fill(indices.begin() + 77, indices.begin() + kWidth, 6);  // stale, and NaN
    std::fill(indices.begin() + kWidth + 1, indices.end(), INT32_MAX);
    indices[3] = 120;  // the first that is past the cache
    indices[55] = INT32_MAX;
    indices[56] = INT32_MIN;
    EXPECT_EQ(check(problem, {3}), clean);
  }
}

LABELLED_TEST_P(Attention, SkipsSequencesBlocksAndPagesThatDoNotExist, "values") {
  KeysProblem keys = random_cache(kFp8, 2, 6);
  keys.table_blocks = 6;
  keys.table = {3, -1, 6, INT32_MAX, 0, INT32_MIN};
  keys.starts = {0, 0, 0, 0, INT32_MAX, INT32_MIN};
  keys.lengths = {INT32_MAX, 12, 12, -4, INT32_MAX, INT32_MAX};
  check(completed({.rows = 6, .heads = 2, .keys = {keys}, .sequences = {0, -1, 1, 0, 0, 0}}), {1});
  keys.starts.clear();
  keys.lengths.clear();
  keys.indices = {1, 12, 2, 4, 9, INT32_MAX, 6, 11};
  check(completed({.heads = 2, .keys = {keys}}), {1});
}

LABELLED_TEST_P(Attention, TakesInfiniteSinksAndEmptyRows, "values") {
  KeysProblem keys = random_cache(kFp8, 8, 5);
  keys.lengths = {40, 0};
  AttentionProblem problem = completed({.rows = 2, .heads = 4, .keys = {keys}});
  problem.sinks = {INFINITY, -INFINITY, 1e4F, -1e4F};
  check(problem);
  check(completed({.keys = {poisoned_cache(kFp8, 2, 0)}}), {0});
}

// Each step's logits are far above the last one's for half of the heads, and far below for the others.
TEST_P(Attention, RescalesAsLogitsRise) {
  constexpr int kKeys = 100;
  KeysProblem keys = random_cache(kBf16, 1, kKeys);
  for (int key = 0; key < kKeys; ++key)
    store_float(keys.values_of(key), kBf16, 0, static_cast<float>(key + 1));
  AttentionProblem problem = completed({.heads = 20, .keys = {keys}});
  for (int64_t head = 0; head < problem.heads; ++head)
    problem.queries[head * 512] = float_to_bf16(static_cast<float>(head % 2 == 0 ? head : -8 * head));
  problem.sinks.clear();
  check(problem);
  problem.scale = -problem.scale;
  check(problem, {1});
}

// With one key and no sink the output is that key, so this shows every code under scales of the whole range.
LABELLED_TEST_P(Attention, DecodesEveryFp8ValueExactly, "values") {
  KeysProblem keys = random_cache(kFp8, 2, 1);
  const std::array<uint8_t, 14> scales{12, 105, 127, 133, 134, 120, 90, 135, 136, 200, 246, 134, 127, 105};
  for (int slot = 0; slot < 2; ++slot) {
    for (int i = 0; i < 448; ++i) keys.values_of(slot)[i] = e4m3_is_nan(i % 256) ? 0 : i % 256;
    std::copy_n(&scales[slot * size_t{7}], 7, keys.scales_of(slot));
  }
  keys.indices = {0, 1};
  AttentionProblem problem{.rows = 2, .heads = 1, .keys = {keys}, .queries = std::vector<uint16_t>(1024)};
  const std::vector<uint16_t> output = check(problem, {1});
  const reference::Attention answer = expected(problem);
  for (size_t i = 0; i < answer.output.size(); ++i)
    ASSERT_EQ(bf16_to_float(output[i]), answer.output[i]) << i;
}

LABELLED_TEST_P(Attention, KeepsANanInItsOwnRow, "values") {
  KeysProblem keys = random_cache(kFp8, 8, 5);
  keys.starts = {0, 10, 20, 30};
  keys.lengths = {10, 10, 10, 10};
  AttentionProblem problem = completed({.rows = 4, .heads = 1, .keys = {keys}, .splits = 2});
  const std::vector<uint16_t> clean = check(problem, {2});
  problem.queries[512 + 77] = kUntouched;
  problem.keys[0].scales_of(25)[3] = kE8m0Nan;
  store_float(problem.keys[0].values_of(39) + 448, kBf16, 5, NAN);
  Placed placed(device_, problem);
  launch(placed.call);
  const std::vector<uint16_t> output = output_of(placed);
  for (int i = 0; i < 4 * 512; ++i)
    ASSERT_TRUE(i < 512 ? output[i] == clean[i] : std::isnan(bf16_to_float(output[i]))) << i;
}

// Failure kind 11.
LABELLED_TEST_P(Attention, GivesARowTheSameBitsInAnyBatchWithFixedSplits, "values") {
  const AttentionProblem batch =
      completed({.rows = 3, .keys = {with_random_indices(random_cache(kFp8, 8, 5), 3, 70)}});
  AttentionProblem last = batch;
  last.rows = 1;
  const auto keep_last_row = [](auto& values) {
    values.erase(values.begin(), values.end() - std::ssize(values) / 3);
  };
  keep_last_row(last.queries);
  keep_last_row(last.rotations);
  keep_last_row(last.keys[0].indices);
  const std::vector<uint16_t> alone = check(last, {2});
  EXPECT_TRUE(std::equal(alone.rbegin(), alone.rend(), check(batch, {2}).rbegin()));
}

// Failure kind 21. Pages 2143 and 4286 are the first past 2^31 and 2^32 bytes.
LABELLED_TEST_P(Attention, ReadsPagesPastFourGigabytes, label::large()) {
  constexpr int64_t kStride = 1'002'240;
  const Ints pages{2142, 2143, 4286};
  Buffer pool(device_, (pages.back() + 1) * kStride);
  for (const DType dtype : {kFp8, kBf16}) {
    KeysProblem keys = random_cache(dtype, 64, 3);
    keys.table = {0, 1, 2};
    keys.table_blocks = 1;
    const AttentionProblem problem = completed({.rows = 3, .keys = {keys}});
    Placed placed(device_, problem);
    for (int i = 0; i < 3; ++i)
      pool.write(pages[i] * kStride, &keys.cache[i * keys.page_stride], keys.page_stride);
    placed.holding(placed.keys[0].table).write(0, pages.data(), 3 * sizeof(int32_t));
    placed.keys[0].cache = pool.data();
    placed.keys[0].pages = pages.back() + 1;
    placed.keys[0].page_stride = kStride;
    launch(placed.call);
    expect_answer(placed, expected(problem));
  }
}

// V4-Pro's heads and top-k, and then the entries of a million tokens in a table as wide as a graph's.
LABELLED_TEST_P(Attention, TakesRealSizes, label::large()) {
  const KeysProblem window = with_random_indices(random_cache(kFp8, 128, 1), 1, 128);
  check(completed({.heads = 128, .keys = {window, with_random_indices(random_cache(kFp8, 64, 8), 1, 1024)}}),
        {0, 1});
  KeysProblem entries = random_cache(kFp8, 2, 300);
  entries.table_blocks = 40000;
  entries.table = random_numbers(entries.table_blocks, entries.pages);
  entries.lengths = {8192};
  check(completed({.keys = {window, entries}}), {0, 1});
}

BILLFISH_RUN_ON(Attention, attention_backends());

}  // namespace
}  // namespace billfish::testing
