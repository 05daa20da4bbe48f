// billfish_indexer_logits beside a float64 statement of its formula.
#include <functional>

#include "ops/indexer/op.hpp"
#include "ops/moe/op.hpp"
#include "support/direct_rig.hpp"

namespace billfish::testing {
namespace {

struct Search {
  billfish_indexer_call call;
  std::vector<int32_t> starts;
  std::vector<int32_t> ends;
  std::vector<int32_t> table;
  std::function<void(Bytes& queries, Bytes& pages)> change;
};

// A page has its keys and then their scales, as engines keep them.
class Indexer : public DirectTest {
 protected:
  static billfish_indexer_call usual(int64_t page_keys, int64_t columns) {
    return {.heads = 64,
            .head_size = 128,
            .weights_dtype = BILLFISH_F32,
            .logits_dtype = BILLFISH_F32,
            .pages = 1,
            .page_keys = page_keys,
            .columns = columns};
  }

  void check(Search search) {
    billfish_indexer_call& call = search.call;
    SCOPED_TRACE(::testing::Message() << call.heads << " heads of " << call.head_size);
    call.queries = std::ssize(search.ends);
    call.page_stride = call.page_keys * (call.head_size + 4);
    const int64_t scales_offset = call.page_keys * call.head_size;
    queries_ = random_e4m3(call.queries * call.heads * call.head_size);
    pages_ = random_e4m3(call.pages * call.page_stride);
    for (int64_t key = 0; key < call.pages * call.page_keys; ++key) {
      store_float(&pages_[key / call.page_keys * call.page_stride + scales_offset], BILLFISH_F32,
                  key % call.page_keys, 0.01F + std::abs(random_normal()));
    }
    call.weights_stride = (call.heads + 1) * dtype_bytes(call.weights_dtype);
    weights_.assign(call.queries * call.weights_stride, 0xFF);
    for (int64_t i = 0; i < call.queries * call.heads; ++i)
      store_float(&weights_[i / call.heads * call.weights_stride], call.weights_dtype, i % call.heads,
                  random_normal());
    if (search.change) search.change(queries_, pages_);

    // What a backend does not take, it must refuse with nothing written.
    const bool taken = !on_wgmma() || search.table.empty() || call.page_keys % 64 == 0;
    const ExpectedOutput expected =
        taken ? expectation(search) : ExpectedOutput(call.logits_dtype, call.queries * (call.columns + 1));
    const Buffer& logits = place(expected.blank());
    const uint8_t* pages = place(pages_).data();
    call.struct_size = sizeof call;
    call.device = device();
    call.backend = GetParam();
    call.query_values = place(queries_).data();
    call.weights = place(weights_).data();
    call.key_values = pages;
    call.key_scales = reinterpret_cast<const float*>(pages + scales_offset);
    if (!search.table.empty()) call.table = place(search.table).data<int32_t>();
    if (!search.starts.empty()) call.starts = place(search.starts).data<int32_t>();
    call.ends = place(search.ends).data<int32_t>();
    call.logits = logits.data();
    call.logits_stride = (call.columns + 1) * dtype_bytes(call.logits_dtype);
    ASSERT_EQ(billfish_indexer_logits(&call), taken ? BILLFISH_OK : BILLFISH_UNSUPPORTED)
        << billfish_last_error();
    expected.check(logits.to_host<uint8_t>());
  }

 private:
  [[nodiscard]] ExpectedOutput expectation(const Search& search) const {
    const billfish_indexer_call& call = search.call;
    const int64_t keys = call.page_keys * (search.table.empty() ? 1 : call.table_pages);
    ExpectedOutput expected(call.logits_dtype, call.queries * (call.columns + 1));
    for (int64_t query = 0; query < call.queries; ++query) {
      const int64_t start = search.starts.empty() ? 0 : std::max(search.starts[query], 0);
      std::vector<double> weights(call.heads);
      for (int head = 0; head < call.heads; ++head)
        weights[head] =
            reference::element_value(&weights_[query * call.weights_stride], call.weights_dtype, head);
      for (int64_t column = 0; column < call.columns; ++column) {
        const int64_t index = query * (call.columns + 1) + column;
        const int64_t key = call.from_start != 0 ? start + column : column;
        if (call.fill != 0) expected.set(index, -reference::kInfinity);
        if (key < start || key >= search.ends[query] || key >= keys) continue;
        const int64_t table_row = query / std::max(call.queries_per_row, 1);
        const int64_t page =
            search.table.empty() ? 0 : search.table[table_row * call.table_pages + key / call.page_keys];
        expected.set(index, -reference::kInfinity);
        if (page < 0 || page >= call.pages) continue;
        const uint8_t* values = &pages_[page * call.page_stride];
        const int64_t slot = key % call.page_keys;
        const auto [logit, size] = reference::indexer_logit(
            &queries_[query * call.heads * call.head_size], weights,
            std::span(values + slot * call.head_size, call.head_size),
            reference::element_value(values + call.page_keys * call.head_size, BILLFISH_F32, slot));
        expected.set(index, logit, size * (on_wgmma() ? 0x1p-11 : 0x1p-18));
      }
    }
    return expected;
  }

  Bytes queries_;
  Bytes pages_;
  Bytes weights_;
};

TEST_P(Indexer, TakesAnyHeadsAndSizes) {
  for (const auto [heads, size] : {std::array{64, 128}, {32, 64}, {8, 32}, {33, 80}, {1, 16}}) {
    Search search{usual(37, 37), {0, 5}, {37, 22}};
    search.call.heads = heads;
    search.call.head_size = size;
    check(search);
  }
}

TEST_P(Indexer, WritesOnlyEachSpanOrFillsAroundIt) {
  for (const int fill : {0, 1}) {
    for (const int from_start : {0, 1}) {
      Search search{usual(300, from_start != 0 ? 140 : 310),
                    {0, 17, 290, 40, -9, 500, 16},
                    {1, 299, 9999, 12, 33, 600, 16}};
      search.call.heads = 8;
      search.call.fill = fill;
      search.call.from_start = from_start;
      check(search);
    }
  }
}

TEST_P(Indexer, FollowsATableOfPages) {
  for (const int page_keys : {16, 64, 128}) {
    Search search{usual(page_keys, int64_t{3} * page_keys),
                  {},
                  {page_keys + 1, page_keys + 2, 3 * page_keys + 7, 0},
                  {3, 1, -7, 0, 4, 2}};
    search.call.pages = 5;
    search.call.table_pages = 3;
    search.call.queries_per_row = 2;
    check(search);
  }
}

TEST_P(Indexer, TakesAnyNumberOfQueriesForARowOfTheTable) {
  for (const int queries_per_row : {1, 3, 4}) {
    Search search{usual(64, 128), {}, {100, 101, 7, 128, 65}, {0, 1, 2, 0, 1, 1, 2, 1, 0, 2}};
    search.call.heads = 8;
    search.call.pages = 3;
    search.call.table_pages = 2;
    search.call.queries_per_row = queries_per_row;
    search.call.fill = 1;
    check(search);
  }
}

TEST_P(Indexer, ReadsNoPageThatDoesNotExist) {
  for (const int page_keys : {16, 64}) {
    Search search{usual(page_keys, int64_t{4} * page_keys), {}, {4 * page_keys - 4}, {1, -1, 2, INT32_MAX}};
    search.call.pages = 2;
    search.call.table_pages = 4;
    check(search);
  }
}

// With so many queries no context is divided, so the few long ones wrap a CTA's pipeline.
TEST_P(Indexer, TakesLongContextsAmongManyEmptyOnes) {
  for (const int queries_per_row : {1, 2, 4}) {
    const int queries = 1100 * queries_per_row;
    Search search{usual(64, 720), {}, std::vector<int32_t>(queries), std::vector<int32_t>(size_t{1100} * 12)};
    search.ends[5] = 720;
    search.ends[queries - 1] = 700;
    std::ranges::generate(search.table, [&] { return random_below(9); });
    search.call.heads = 2;
    search.call.head_size = 16;
    search.call.pages = 9;
    search.call.table_pages = 12;
    search.call.queries_per_row = queries_per_row;
    search.call.logits_dtype = BILLFISH_BF16;
    check(search);
  }
}

// Neighbours share their keys' loads, although their spans are apart, nested or empty, and pages are missing.
TEST_P(Indexer, TakesManyQueriesOfTheSamePages) {
  for (const auto [heads, size, page_keys] : {std::array{64, 128, 64}, {9, 80, 16}}) {
    Search search{usual(page_keys, 320),
                  {0, 250, 70, 9, 130, 0, 200, 5, 64, 0, 17},
                  {30, 320, 200, 9, 131, 319, 100, 260, 128, 0, 300},
                  std::vector<int32_t>(2 * 320 / page_keys)};
    std::ranges::generate(search.table, [&] { return random_below(6); });
    search.table[1] = -1;
    search.table.back() = 6;
    search.call.heads = heads;
    search.call.head_size = size;
    search.call.pages = 6;
    search.call.table_pages = 320 / page_keys;
    search.call.queries_per_row = 9;
    search.call.fill = heads % 2;
    check(search);
  }
}

// With so many queries no context is divided, so a warp has to look up its pages more than once.
LABELLED_TEST_P(Indexer, TakesALongContextThatQueriesShare, label::large()) {
  Search search{usual(64, 4224),
                {},
                std::vector<int32_t>(device_.kind == BILLFISH_CUDA ? 4800 : 6),
                std::vector<int32_t>(size_t{800} * 66)};
  search.ends[4] = 4224;
  search.ends[5] = 4201;
  std::ranges::generate(search.table, [&] { return random_below(9); });
  search.call.heads = 2;
  search.call.head_size = 16;
  search.call.pages = 9;
  search.call.table_pages = 66;
  search.call.queries_per_row = 6;
  check(search);
}

TEST_P(Indexer, TakesBf16WeightsAndLogits) {
  Search search{usual(20, 24), {}, {20, 3}};
  search.call.weights_dtype = search.call.logits_dtype = BILLFISH_BF16;
  search.call.fill = 1;
  check(search);
}

LABELLED_TEST_P(Indexer, KeepsANanInItsQueryOrItsKey, "values") {
  check({.call = usual(40, 40),
         .starts = {0, 0, 20},
         .ends = {40, 40, 40},
         .change = [](Bytes& queries, Bytes& pages) {
           queries[64 * 128 + 5000] = 0xFF;
           pages[18 * 128 + 77] = 0x7F;
         }});
}

LABELLED_TEST_P(Indexer, TakesLargeContexts, label::large()) {
  check({usual(9000, 9000), {0, 4000, 1}, {9000, 8191, 5}});
  Search prefill{usual(200, 200), std::vector<int32_t>(200), {}};
  for (int query = 0; query < 200; ++query) prefill.ends.push_back(query + 1);
  prefill.call.fill = 1;
  check(prefill);
}

BILLFISH_RUN_ON(Indexer, (std::array{"cpu", "sm80", "sm90"}));

}  // namespace
}  // namespace billfish::testing
