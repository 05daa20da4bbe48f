#include "formats/reference.hpp"

#include <cmath>
#include <cstring>

#include "formats/random_weights.hpp"
#include "ops/attention/op.hpp"
#include "select/samples.hpp"

namespace billfish {
namespace {

using Head = std::array<double, 512>;

Head decode_entry(const billfish_keys& keys, int64_t page, int64_t entry) {
  const bool is_fp8 = keys.dtype == BILLFISH_E4M3;
  const int64_t entries = keys.page_entries;
  const int64_t stride = keys.page_stride != 0 ? keys.page_stride : entries * (is_fp8 ? 584 : 1024);
  const uint8_t* start = static_cast<const uint8_t*>(keys.cache) + page * stride;
  Head key{};
  for (int i = 0; i < 512; ++i) {
    if (!is_fp8) {
      key[i] = reference::element_value(start + 1024 * entry, BILLFISH_BF16, i);
    } else if (i >= 448) {
      key[i] = reference::element_value(start + 576 * entry + 448, BILLFISH_BF16, i - 448);
    } else {
      key[i] = reference::e4m3_value(start[576 * entry + i]) *
               reference::e8m0_value(start[576 * entries + 8 * entry + i / 64]);
    }
  }
  return key;
}

void append_keys(const billfish_keys& keys, int64_t row, int64_t sequence, std::vector<Head>& found) {
  const auto at = [](const int32_t* array, int64_t stride, int64_t columns, int64_t i, int64_t j) {
    return array[i * (stride != 0 ? stride / 4 : columns) + j];
  };
  const int64_t blocks = keys.table != nullptr ? keys.table_blocks : keys.pages;
  const int64_t start = keys.starts != nullptr ? keys.starts[row] : 0;
  int64_t end = keys.indices != nullptr ? keys.width : blocks * keys.page_entries;
  end = std::min(end, start + (keys.lengths != nullptr ? keys.lengths[row] : INT32_MAX));
  for (int64_t i = std::max<int64_t>(start, 0); i < end; ++i) {
    const int64_t number =
        keys.indices != nullptr ? at(keys.indices, keys.indices_stride, keys.width, row, i) : i;
    int64_t page = number / keys.page_entries;
    if (number < 0 || page >= blocks) continue;
    if (keys.table != nullptr) {
      if (sequence < 0 || sequence >= keys.table_sequences) continue;
      page = at(keys.table, keys.table_stride, blocks, sequence, page);
    }
    if (page >= 0 && page < keys.pages) found.push_back(decode_entry(keys, page, number % keys.page_entries));
  }
}

void append_head(const billfish_sparse_attention_call& call, int64_t row, int head,
                 const std::vector<Head>& keys, reference::Attention& answer) {
  const int64_t stride = call.queries_stride != 0 ? call.queries_stride / 2 : call.heads * int64_t{512};
  Head query{};
  for (int i = 0; i < 512; ++i)
    query[i] = reference::element_value(call.queries, BILLFISH_BF16, row * stride + head * int64_t{512} + i);

  std::vector<double> logits;
  double largest = -reference::kInfinity;
  double logit_error = 0x1p-16;  // of the exponential and of the sum of them
  for (const Head& key : keys) {
    double dot = 0;
    double magnitude = 0;
    double largest_term = 0;
    for (int i = 0; i < 512; ++i) {
      dot += query[i] * key[i];
      magnitude += std::abs(query[i] * key[i]);
      largest_term = std::max(largest_term, std::abs(query[i] * key[i]));
    }
    logits.push_back(dot * call.scale);
    largest = std::max(largest, logits.back());
    // A tensor core cuts each of the 512 terms at 2^-25 of the largest that it adds, its running sum
    // included. That outweighs the usual rounding where the sum is about as large as its terms' magnitudes.
    const double cut = 0x1p-16 * std::max(std::abs(dot), largest_term);
    logit_error = std::max(logit_error, std::max(0x1p-19 * magnitude, cut) * std::abs(call.scale));
  }
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - largest);
  answer.lse.push_back(keys.empty() ? reference::kInfinity : largest + std::log(sum));
  answer.max_logits.push_back(largest);
  answer.logit_tolerance.push_back(logit_error);
  if (call.sinks != nullptr) sum += std::exp(call.sinks[head] - largest);

  Head output{};
  Head magnitudes{};
  Head squares{};
  for (size_t n = 0; n < keys.size(); ++n) {
    const double weight = std::exp(logits[n] - largest) / sum;
    for (int i = 0; i < 512; ++i) {
      const double term = weight * keys[n][i];
      output[i] += term;
      magnitudes[i] += std::abs(term);
      squares[i] += term * term;
    }
  }
  // Rounding a weight to bf16 moves its term by up to 2^-8. Many such errors add as their squares do: this
  // bound is over six deviations.
  Head errors{};
  for (int i = 0; i < 512; ++i)
    errors[i] = 0x1p-8 * std::min(magnitudes[i], 4 * std::sqrt(squares[i])) + 2 * logit_error * magnitudes[i];
  for (int pair = 0; pair < 32 && call.rotations != nullptr; ++pair) {
    const float* angles =
        call.rotations + row * (call.rotations_stride != 0 ? call.rotations_stride / 4 : 64);
    const int i = 448 + 2 * pair;
    const double cosine = angles[pair];
    const double sine = -angles[32 + pair];
    std::tie(output[i], output[i + 1]) =
        std::pair(output[i] * cosine - output[i + 1] * sine, output[i] * sine + output[i + 1] * cosine);
    errors[i] = errors[i + 1] = std::hypot(errors[i], errors[i + 1]) * std::hypot(cosine, sine);
  }
  for (int i = 0; i < 512; ++i) {
    answer.output.push_back(output[i]);
    answer.tolerance.push_back(errors[i] + 0x1p-8 * (std::abs(output[i]) + errors[i]));
  }
}

}  // namespace

reference::Attention reference::sparse_attention(const billfish_sparse_attention_call& call) {
  Attention answer;
  for (int64_t row = 0; row < call.rows; ++row) {
    std::vector<Head> keys;
    for (int i = 0; i < call.key_sources; ++i)
      append_keys(call.keys[i], row, call.sequences != nullptr ? call.sequences[row] : row, keys);
    for (int head = 0; head < call.heads; ++head) append_head(call, row, head, keys, answer);
  }
  return answer;
}

// FP8 pages by indices with holes, through a table, and then consecutive bf16 rows: whole, and split.
void ops::SparseAttention::samples(select::Samples<Params>& samples) {
  using Layout = kv_cache::Keys;
  constexpr int64_t kRows = 2;
  constexpr int kHeads = 9;
  constexpr int64_t kPages = 20;
  constexpr int64_t kPageBytes = int64_t{2} * Layout::kEntryBytes;
  constexpr int64_t kWidth = 70;
  const std::vector<uint16_t> queries = reference::random_normal(kRows * kHeads * 512, BILLFISH_BF16, 1);
  const std::vector<uint16_t> rows = reference::random_normal(2 * kPages * 512, BILLFISH_BF16, 2);
  std::vector<uint8_t> pages(kPages * kPageBytes);
  for (int64_t entry = 0; entry < 2 * kPages; ++entry) {
    const kv_cache::Offsets offsets = Layout::offsets(entry / 2, entry % 2, 2, kPageBytes);
    const uint16_t* key = &rows[entry * 512];
    for (int i = 0; i < Layout::kQuantized; ++i)
      pages[offsets.values + i] = float_to_e4m3(64 * bf16_to_float(key[i]));
    std::memcpy(&pages[offsets.values + Layout::kQuantized], key, Layout::kRotary * sizeof(uint16_t));
    for (int i = 0; i < Layout::kGroups; ++i) pages[offsets.scales + i] = 120 + (entry + i) % 3;
  }
  std::vector<int32_t> indices(kRows * kWidth);
  for (int i = 0; i < std::ssize(indices); ++i) indices[i] = i * 7 % 43 - 1;
  std::vector<int32_t> table(kRows * kPages);
  for (int i = 0; i < std::ssize(table); ++i) table[i] = i * 3 % (kPages + 1);
  const std::vector<int32_t> lengths{kWidth, 5};
  const std::vector<int32_t> starts{3, 30};
  std::vector<float> sinks(kHeads);
  for (int i = 0; i < kHeads; ++i) sinks[i] = static_cast<float>(i - 2);
  std::vector<float> rotations(kRows * 64);
  for (size_t i = 0; i < rotations.size(); ++i) {
    const auto angle = static_cast<float>(i % 32) + (i < 64 ? 0.0F : 1.0F);
    rotations[i] = i % 64 < 32 ? std::cos(angle) : std::sin(angle);
  }

  const auto params_with = [&](const auto& place) {
    Params params{{.rows = kRows,
                   .heads = kHeads,
                   .scale = 0.0625F,
                   .queries = place(queries),
                   .queries_stride = int64_t{kHeads} * attention::kHeadBytes,
                   .key_sources = 2,
                   .sinks = place(sinks),
                   .rotations = place(rotations),
                   .rotations_stride = 64 * sizeof(float),
                   .output_stride = int64_t{kHeads} * attention::kHeadBytes}};
    params.sources[0] = {{.cache = place(pages),
                          .dtype = BILLFISH_E4M3,
                          .page_entries = 2,
                          .pages = kPages,
                          .page_stride = kPageBytes,
                          .indices = place(indices),
                          .width = kWidth,
                          .indices_stride = kWidth * sizeof(int32_t),
                          .lengths = place(lengths),
                          .table = place(table),
                          .table_sequences = kRows,
                          .table_blocks = kPages,
                          .table_stride = kPages * sizeof(int32_t)}};
    params.sources[1] = {{.cache = place(rows),
                          .dtype = BILLFISH_BF16,
                          .page_entries = 1,
                          .pages = 2 * kPages,
                          .page_stride = attention::kHeadBytes,
                          .lengths = place(lengths),
                          .starts = place(starts)}};
    return params;
  };
  Params on_host = params_with([](const auto& values) { return values.data(); });
  const std::array<billfish_keys, 2> keys{on_host.sources[0], on_host.sources[1]};
  on_host.keys = keys.data();
  const reference::Attention answer = reference::sparse_attention(on_host);
  for (const int splits : {1, 3}) {
    Params params = params_with([&](const auto& values) { return samples.input(values); });
    params.device = samples.device();
    params.splits = splits;
    params.output = samples.output("output", BILLFISH_BF16, answer.output, answer.tolerance);
    params.lse = static_cast<float*>(samples.output("lse", BILLFISH_F32, answer.lse, answer.logit_tolerance));
    params.workspace_bytes = samples.workspace_bytes(params);
    params.workspace = samples.workspace(params.workspace_bytes);
    samples.check(params);
  }
}

}  // namespace billfish
