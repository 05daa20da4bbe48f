// The small calls that the probe tries, with the reference's answers.
#include <cmath>
#include <numeric>

#include "formats/random_weights.hpp"
#include "ops/kv_cache/entries.hpp"
#include "ops/kv_cache/reference.hpp"
#include "select/samples.hpp"

namespace billfish::reference::keys {
namespace {

using kv_cache::IndexKeys;
using kv_cache::Keys;
using kv_cache::kRotary;
using select::SampleArrays;

constexpr float kEps = 1e-6F;

// Random values that bf16 holds exactly. They serve as cosines and sines too.
class RandomRows {
 public:
  RandomRows(int64_t rows, int64_t columns, uint64_t seed)
      : columns_(columns),
        bits_(random_normal(rows * columns, BILLFISH_BF16, seed)),
        values_(widen(bits_, BILLFISH_BF16)) {}

  [[nodiscard]] Values all() const { return values_; }
  [[nodiscard]] Values row(int64_t index) const { return all().subspan(index * columns_, columns_); }
  const float* floats(SampleArrays& arrays) const {
    return arrays.input(std::vector<float>(values_.begin(), values_.end()));
  }
  const void* place(SampleArrays& arrays, DType dtype = BILLFISH_BF16) const {
    if (dtype == BILLFISH_F32) return floats(arrays);
    return arrays.input(bits_);
  }

 private:
  int64_t columns_;
  std::vector<uint16_t> bits_;
  std::vector<double> values_;
};

void* output_within(SampleArrays& arrays, const char* name, DType dtype, const Ranges& ranges) {
  std::vector<double> middles;
  std::vector<double> tolerances;
  for (const auto& [low, high] : ranges) {
    middles.push_back((low + high) / 2);
    tolerances.push_back((high - low) / 2);
  }
  return arrays.output(name, dtype, std::move(middles), std::move(tolerances));
}

void append(Ranges& ranges, const Ranges& more) { ranges.insert(ranges.end(), more.begin(), more.end()); }

// The bytes of an output, which start with every bit set. One that a tie leaves open may be anything.
class ExpectedBytes {
 public:
  explicit ExpectedBytes(int64_t count) : bytes_(count, {0xFF, 0xFF}) {}

  void set_values(int64_t offset, const Entry& entry) {
    const bool is_key = entry.values.size() == Keys::kSize;
    for (int i = 0; i < std::ssize(entry.values); ++i) {
      const auto [low, high] = entry.values[i];
      if (is_key && i >= Keys::kQuantized) {
        set(offset + 2 * i - Keys::kQuantized, float_to_bf16(static_cast<float>(low)), 2, low == high);
      } else {
        const Range scale = entry.scales[is_key ? i / Keys::kGroup : 0];
        set(offset + i, float_to_e4m3(static_cast<float>(low / scale.low)), 1,
            low == high && low != 0 && scale.low == scale.high);
      }
    }
  }

  template <typename Layout>
  void set_entry(const billfish_paged_cache& cache, int64_t page, int64_t index, const Entry& entry) {
    const auto offsets = Layout::offsets(page, index, cache.page_entries, cache.page_stride);
    set_values(offsets.values, entry);
    set(offsets.scales, 0, Layout::kScaleBytes, true);
    for (int group = 0; group < std::ssize(entry.scales); ++group) {
      const auto [low, high] = entry.scales[group];
      const uint32_t bits = float_bits(static_cast<float>(low));
      constexpr bool kIsKey = std::is_same_v<Layout, Keys>;
      set(offsets.scales + group, kIsKey ? bits >> 23 : bits, kIsKey ? 1 : 4, low == high);
    }
  }

  void* output(SampleArrays& arrays, const char* name) const {
    return output_within(arrays, name, BILLFISH_DTYPE_UNSET, bytes_);
  }

 private:
  void set(int64_t offset, uint64_t bits, int count, bool is_certain) {
    for (int i = 0; i < count; ++i) {
      const auto byte = static_cast<double>(bits >> 8 * i & 0xFF);
      bytes_[offset + i] = is_certain ? Range{byte, byte} : Range{0, 0xFF};
    }
  }

  Ranges bytes_;
};

template <typename Layout>
billfish_paged_cache dense_pages(int64_t pages, int64_t page_entries) {
  return {nullptr, pages, page_entries, page_entries * Layout::kEntryBytes};
}

// A sequence's rows from position `start` to `end`, with earlier ones in its state. Only the first call's
// state is an output. Entry j is on page 1 - j / 2.
template <typename Layout>
billfish_compressor sample_compressor(SampleArrays& arrays, const CompressParams& params, int start,
                                      const RandomRows& rotations) {
  const int ratio = params.ratio;
  const int end = start + static_cast<int>(params.tokens);
  const int64_t width = CompressParams::overlap_of(ratio) * Layout::kSize;
  const int ring = CompressParams::overlap_of(ratio) * ratio;
  const RandomRows values(end, width, 2);
  const RandomRows gates(end, width, 3);
  const RandomRows ape(ratio, width, 4);
  const RandomRows weights(1, Layout::kSize, 5);

  billfish_paged_cache cache = dense_pages<Layout>(2, 2);
  ExpectedBytes expected(cache.pages * cache.page_stride);
  for (int entry = start / ratio; entry < end / ratio; ++entry) {
    expected.set_entry<Layout>(cache, 1 - entry / 2, entry % 2,
                               entry_of(pool(values.all(), gates.all(), ape.all(), ratio, entry),
                                        weights.all(), rotations.row((entry + 1) * ratio - 1 - start), kEps));
  }
  cache.data = expected.output(arrays, "the cache");

  std::vector<float> state(2 * width * ring, NAN);
  const int saved_end = start == 0 ? end : start;
  for (int t = std::max((saved_end / ratio + 1) * ratio - ring, 0); t < saved_end; ++t) {
    for (int64_t i = 0; i < width; ++i) {
      state[t % ring * width + i] = static_cast<float>(values.row(t)[i]);
      state[(ring + t % ring) * width + i] = static_cast<float>(gates.row(t)[i] + ape.row(t % ratio)[i]);
    }
  }
  const int64_t stride = width * dtype_bytes(params.dtype);
  return {.values = kv_cache::row_at(values.place(arrays, params.dtype), start, stride),
          .values_stride = stride,
          .gates = kv_cache::row_at(gates.place(arrays, params.dtype), start, stride),
          .gates_stride = stride,
          .ape = ape.floats(arrays),
          .norm = weights.place(arrays),
          .norm_dtype = BILLFISH_BF16,
          .state = start > 0 ? arrays.input(state)
                             : static_cast<float*>(arrays.output("the state", BILLFISH_F32,
                                                                 {state.begin(), state.end()}, 0.0)),
          .state_stride = std::ssize(state) * 4,
          .cache = cache};
}

void sample_compress(select::Samples<CompressParams>& samples, int ratio, DType dtype, int start,
                     int tokens) {
  const RandomRows rotations(tokens, kRotary, 1);
  std::vector<int32_t> positions(tokens);
  std::iota(positions.begin(), positions.end(), start);
  CompressParams params{{.device = samples.device(),
                         .tokens = tokens,
                         .sequences = 2,  // the first is empty padding
                         .eps = kEps,
                         .dtype = dtype,
                         .ratio = ratio,
                         .query_starts = samples.input<int32_t>({0, 0, tokens}),
                         .positions = samples.input(positions),
                         .rotations = rotations.floats(samples),
                         .state_slots = samples.input<int32_t>({-1, 0}),
                         .state_count = 1,
                         .table = samples.input<int32_t>({-1, -1, 1, 0}),
                         .table_pages = 2,
                         .table_stride = 8}};
  params.key_compressor = sample_compressor<Keys>(samples, params, start, rotations);
  if (ratio == CompressParams::kIndexedRatio)
    params.index_compressor = sample_compressor<IndexKeys>(samples, params, start, rotations);
  samples.check(params);
}

void sample_store_keys(select::Samples<StoreKeysParams>& samples, int latent_size) {
  constexpr int kTokens = 3;
  const std::vector<int32_t> slots{3, -1, 0};
  const RandomRows keys(kTokens, Keys::kSize, 1);
  const RandomRows key_norm(1, Keys::kSize, 2);
  const RandomRows latent(kTokens, latent_size, 3);
  const RandomRows latent_norm(1, latent_size, 4);
  const RandomRows rotations(kTokens, kRotary, 5);
  billfish_paged_cache cache = dense_pages<Keys>(2, 2);
  ExpectedBytes expected(cache.pages * cache.page_stride);
  Ranges normed;
  for (int token = 0; token < kTokens; ++token) {
    append(normed, norm(exactly(latent.row(token)), latent_norm.all(), kEps));
    if (slots[token] < 0) continue;
    expected.set_entry<Keys>(cache, slots[token] / 2, slots[token] % 2,
                             entry_of(exactly(keys.row(token)), key_norm.all(), rotations.row(token), kEps));
  }
  cache.data = expected.output(samples, "the cache");
  samples.check({{.device = samples.device(),
                  .tokens = kTokens,
                  .eps = kEps,
                  .key_norm_dtype = BILLFISH_BF16,
                  .key_norm = key_norm.place(samples),
                  .keys = keys.place(samples),
                  .keys_stride = int64_t{2} * Keys::kSize,
                  .rotations = rotations.floats(samples),
                  .cache = cache,
                  .slots = samples.input(slots),
                  .latent_size = latent_size,
                  .latent_norm_dtype = BILLFISH_F32,
                  .latent_norm = latent_norm.floats(samples),
                  .latent = latent.place(samples),
                  .latent_stride = int64_t{2} * latent_size,
                  .normed_latent = output_within(samples, "normed_latent", BILLFISH_BF16, normed)}});
}

void sample_rotate_queries(select::Samples<RotateQueriesParams>& samples) {
  constexpr int64_t kTokens = 2;
  constexpr int kHeads = 3;
  constexpr int kIndexHeads = 5;
  const RandomRows queries(kTokens * kHeads, Keys::kSize, 1);
  const RandomRows index_queries(kTokens * kIndexHeads, IndexKeys::kSize, 2);
  const RandomRows weights(kTokens, kIndexHeads, 3);
  const RandomRows rotations(kTokens, kRotary, 4);
  Ranges rotated;
  for (int head = 0; head < kTokens * kHeads; ++head)
    append(rotated, rotate(norm(exactly(queries.row(head)), {}, kEps), rotations.row(head / kHeads)));
  ExpectedBytes quantized(kTokens * kIndexHeads * IndexKeys::kSize);
  Ranges scaled;
  for (int64_t head = 0; head < kTokens * kIndexHeads; ++head) {
    const Entry entry = quantize(rotate(exactly(index_queries.row(head)), rotations.row(head / kIndexHeads)));
    quantized.set_values(head * IndexKeys::kSize, entry);
    scaled.push_back(index_weight(weights.all()[head], entry.scales[0], kIndexHeads));
  }
  samples.check({{.device = samples.device(),
                  .tokens = kTokens,
                  .eps = kEps,
                  .heads = kHeads,
                  .queries = queries.place(samples),
                  .queries_stride = int64_t{2} * kHeads * Keys::kSize,
                  .rotations = rotations.floats(samples),
                  .rotated_queries = output_within(samples, "rotated_queries", BILLFISH_BF16, rotated),
                  .index_heads = kIndexHeads,
                  .index_weights_dtype = BILLFISH_BF16,
                  .index_queries = index_queries.place(samples),
                  .index_queries_stride = int64_t{2} * kIndexHeads * IndexKeys::kSize,
                  .index_weights = weights.place(samples),
                  .index_weights_stride = int64_t{2} * kIndexHeads,
                  .quantized_index_queries = quantized.output(samples, "quantized_index_queries"),
                  .scaled_index_weights = static_cast<float*>(
                      output_within(samples, "scaled_index_weights", BILLFISH_F32, scaled))}});
}

}  // namespace
}  // namespace billfish::reference::keys

namespace billfish::ops {

void StoreKeys::samples(select::Samples<Params>& samples) {
  for (const int latent_size : {1024, 1536}) reference::keys::sample_store_keys(samples, latent_size);
}

void RotateQueries::samples(select::Samples<Params>& samples) {
  reference::keys::sample_rotate_queries(samples);
}

// At each ratio, one call starts a sequence and one resumes it mid-group.
void Compress::samples(select::Samples<Params>& samples) {
  using reference::keys::sample_compress;
  sample_compress(samples, Params::kIndexedRatio, BILLFISH_F32, 0, 9);
  sample_compress(samples, Params::kIndexedRatio, BILLFISH_BF16, 6, 11);
  sample_compress(samples, Params::kDenseRatio, BILLFISH_BF16, 0, 131);
  sample_compress(samples, Params::kDenseRatio, BILLFISH_F32, 123, 6);
}

}  // namespace billfish::ops
