#include "ops/kv_cache/rig.hpp"

#include <fmt/core.h>

#include <numeric>

namespace billfish::testing::caches {
namespace {

namespace oracle = reference::keys;

constexpr uint8_t kBlank = 0xFF;
constexpr int64_t kGuardBytes = 64;

bool is_blank(std::span<const uint8_t> bytes) {
  return std::ranges::count(bytes, kBlank) == std::ssize(bytes);
}

// Compares values with their ranges. Only a small share of those may be wide, or they would prove little.
class Comparison {
 public:
  ~Comparison() {
    EXPECT_EQ(wrong_, 0) << "of " << count_ << " values, first " << first_;
    EXPECT_LE(wide_, 8 + count_ / 50) << "of " << count_ << " values may round either way";
  }

  void add(const char* name, int64_t row, int64_t column, double found, oracle::Range range) {
    ++count_;
    wide_ += range.high - range.low > 1e-5 * std::abs(range.low) ? 1 : 0;
    if ((found >= range.low && found <= range.high) || wrong_++ > 0) return;
    first_ =
        fmt::format("{}[{}][{}]: {} is not from {} to {}", name, row, column, found, range.low, range.high);
  }

  void add_bf16(const char* name, const Bytes& found, int64_t row, const oracle::Ranges& ranges) {
    for (int64_t i = 0; i < std::ssize(ranges); ++i)
      add(name, row, i, reference::element_value(found.data(), BILLFISH_BF16, row * std::ssize(ranges) + i),
          ranges[i]);
  }

 private:
  int64_t count_ = 0, wide_ = 0, wrong_ = 0;
  std::string first_;
};

Buffer blank_output(const Device& device, int64_t bytes) {
  return {device, Bytes(bytes + kGuardBytes, kBlank)};
}

Bytes guarded_output(const Buffer& buffer) {
  Bytes bytes = buffer.to_host<uint8_t>();
  EXPECT_TRUE(is_blank(std::span(bytes).last(kGuardBytes))) << "an output was overrun";
  return bytes;
}

template <typename T>
void refill(const Device& device, Buffer& buffer, const std::vector<T>& contents) {
  if (buffer.size() != contents.size() * sizeof(T)) buffer = Buffer(device, contents.size() * sizeof(T));
  if (!contents.empty()) buffer.write(0, contents.data(), buffer.size());
}

void append_row(Bytes& bytes, Values row, DType dtype, int64_t gap, float factor = 1) {
  const size_t start = bytes.size();
  bytes.resize(start + (row.size() + gap) * dtype_bytes(dtype), kBlank);
  for (int64_t i = 0; i < std::ssize(row); ++i)
    store_float(&bytes[start], dtype, i, static_cast<float>(row[i]) * factor);
}

}  // namespace

Rows::Rows(int64_t rows, int64_t width, DType type, uint32_t seed, int spread)
    : columns(width), dtype(type), values(rows * width) {
  std::minstd_rand random(seed);
  std::normal_distribution<float> normal;
  float deviation = 1;
  for (size_t i = 0; i < values.size(); ++i) {
    if (i % 64 == 0) deviation = std::ldexp(1.0F, static_cast<int>(random() % (2 * spread + 1)) - spread);
    std::array<uint8_t, 4> element{};
    store_float(element.data(), dtype, 0, normal(random) * deviation);
    values[i] = load_float(element.data(), dtype);
  }
}

Rows Rows::rotations(int64_t rows, uint32_t seed) {
  Rows turns(rows, 64, BILLFISH_F32, seed);
  for (int64_t i = 0; i < rows * 32; ++i) {
    double& cosine = turns.values[i / 32 * 64 + i % 32];
    (&cosine)[32] = std::sin(static_cast<float>(4 * cosine));
    cosine = std::cos(static_cast<float>(4 * cosine));
  }
  return turns;
}

Bytes Rows::bytes(int64_t gap) const {
  Bytes all;
  for (int64_t index = 0; index * columns < std::ssize(values); ++index)
    append_row(all, row(index), dtype, gap);
  return all;
}

// ---- Pages ----

Pages::Pages(const Device& device, int size, int64_t pages, int64_t page_entries, int64_t gap)
    : value_bytes_(size == 512 ? 576 : 128),
      scale_bytes_(size == 512 ? 8 : 4),
      touched_bytes_(page_entries * (value_bytes_ + scale_bytes_) + std::min(gap, kGuardBytes)) {
  const int64_t stride = page_entries * (value_bytes_ + scale_bytes_) + gap;
  memory_ = Buffer(device, (pages - 1) * stride + touched_bytes_);
  cache_ = {memory_.data(), pages, page_entries, stride};
  const Bytes blank(touched_bytes_, kBlank);
  for (int64_t index = 0; index < pages; ++index) memory_.write(index * stride, blank.data(), blank.size());
}

Bytes Pages::page(int64_t index) const {
  Bytes bytes(touched_bytes_);
  memory_.read(index * cache_.page_stride, bytes.data(), bytes.size());
  return bytes;
}

Bytes Pages::entry_in(const Bytes& page, int64_t index) const {
  Bytes bytes(value_bytes_ + scale_bytes_);
  std::copy_n(&page[index * value_bytes_], value_bytes_, bytes.data());
  std::copy_n(&page[cache_.page_entries * value_bytes_ + index * scale_bytes_], scale_bytes_,
              &bytes[value_bytes_]);
  return bytes;
}

Bytes Pages::entries(const std::vector<int64_t>& slots) const {
  Bytes bytes;
  std::map<int64_t, Bytes> read;
  for (const int64_t slot : slots) {
    Bytes& whole = read[slot / cache_.page_entries];
    if (whole.empty()) whole = page(slot / cache_.page_entries);
    std::ranges::copy(entry_in(whole, slot % cache_.page_entries), std::back_inserter(bytes));
  }
  return bytes;
}

void Pages::expect(const std::map<int64_t, Entry>& wanted) const {
  const bool is_key = scale_bytes_ == 8;
  Comparison comparison;
  Bytes whole;
  for (int64_t slot = 0; slot < cache_.pages * cache_.page_entries; ++slot) {
    if (slot % cache_.page_entries == 0) {
      whole = page(slot / cache_.page_entries);
      ASSERT_TRUE(is_blank(std::span(whole).subspan(cache_.page_entries * (value_bytes_ + scale_bytes_))));
    }
    const Bytes bytes = entry_in(whole, slot % cache_.page_entries);
    if (!wanted.contains(slot)) {
      ASSERT_TRUE(is_blank(bytes)) << "slot " << slot << " was written";
      continue;
    }
    const Entry& entry = wanted.at(slot);
    std::vector<double> scales;
    for (int64_t i = 0; i < std::ssize(entry.scales); ++i) {
      scales.push_back(
          reference::element_value(&bytes[value_bytes_], is_key ? BILLFISH_E8M0 : BILLFISH_F32, i));
      comparison.add("scales", slot, i, scales[i], entry.scales[i]);
    }
    for (int64_t i = 0; i < std::ssize(entry.values); ++i) {
      const double found = i >= 448 ? reference::element_value(&bytes[448], BILLFISH_BF16, i - 448)
                                    : reference::e4m3_value(bytes[i]) * scales[is_key ? i / 64 : 0];
      comparison.add("values", slot, i, found, entry.values[i]);
    }
    ASSERT_TRUE(!is_key || bytes.back() == 0) << "the padding of slot " << slot;
  }
}

// ---- store_keys ----

StoreRun::StoreRun(const Device& device, const StoreProblem& given)
    : problem(given),
      tokens(std::ssize(given.slots)),
      keys(tokens, 512, BILLFISH_BF16, 1, 3),
      key_norm(1, 512, given.key_norm, 2),
      latent(tokens, given.latent_size, BILLFISH_BF16, 3, 1),
      latent_norm(1, given.latent_size, given.latent_norm, 4),
      rotations(Rows::rotations(tokens, 5)),
      cache(device, 512, given.pages, given.page_entries, given.page_gap),
      extra_cache(device, 512, 2, 5),
      device_(device),
      normed_(blank_output(device, tokens * given.latent_size * 2)) {}

void StoreRun::upload() {
  refill(device_, inputs_[0], key_norm.bytes());
  refill(device_, inputs_[1], keys.bytes(problem.gap));
  refill(device_, inputs_[2], rotations.bytes());
  refill(device_, inputs_[3], problem.slots);
  refill(device_, inputs_[4], problem.extra_slots);
  refill(device_, inputs_[5], latent_norm.bytes());
  refill(device_, inputs_[6], latent.bytes(problem.gap));
}

void StoreRun::launch(const char* backend, void* stream) const {
  const billfish_store_keys_call call{.struct_size = sizeof call,
                                      .device = {device_.kind, device_.index},
                                      .stream = stream,
                                      .backend = backend,
                                      .tokens = tokens,
                                      .eps = kEps,
                                      .key_norm_dtype = key_norm.dtype,
                                      .key_norm = inputs_[0].data(),
                                      .keys = inputs_[1].data(),
                                      .keys_stride = keys.stride(problem.gap),
                                      .rotations = inputs_[2].data<float>(),
                                      .cache = cache.cache(),
                                      .slots = inputs_[3].data<int32_t>(),
                                      .extra_cache = extra_cache.cache(),
                                      .extra_slots = inputs_[4].data<int32_t>(),
                                      .latent_size = problem.latent_size,
                                      .latent_norm_dtype = latent_norm.dtype,
                                      .latent_norm = inputs_[5].data(),
                                      .latent = inputs_[6].data(),
                                      .latent_stride = latent.stride(problem.gap),
                                      .normed_latent = normed_.data()};
  ASSERT_EQ(billfish_store_keys(&call), BILLFISH_OK) << billfish_last_error();
}

void StoreRun::check() const {
  const Bytes normed = guarded_output(normed_);
  Comparison comparison;
  std::map<int64_t, Entry> entries;
  std::map<int64_t, Entry> extra_entries;
  for (int64_t token = 0; token < tokens; ++token) {
    comparison.add_bf16("latent", normed, token,
                        oracle::norm(oracle::exactly(latent.row(token)), latent_norm.values, kEps));
    const Entry& entry = entries[problem.slots[token]] =
        oracle::entry_of(oracle::exactly(keys.row(token)), key_norm.values, rotations.row(token), kEps);
    if (!problem.extra_slots.empty()) extra_entries[problem.extra_slots[token]] = entry;
  }
  cache.expect(entries);
  extra_cache.expect(extra_entries);
}

// ---- rotate_queries ----

QueriesRun::QueriesRun(const Device& device, const QueriesProblem& given)
    : problem(given),
      queries(given.tokens, int64_t{512} * given.heads, BILLFISH_BF16, 1, 2),
      index_queries(given.tokens, int64_t{128} * given.index_heads, BILLFISH_BF16, 2, 5),
      weights(given.tokens, given.index_heads, given.weights, 3),
      rotations(Rows::rotations(given.tokens, 4)),
      rotated(blank_output(device, 2 * std::ssize(queries.values))),
      quantized(blank_output(device, std::ssize(index_queries.values))),
      scaled(blank_output(device, 4 * std::ssize(weights.values))),
      device_(device) {}

void QueriesRun::upload() {
  refill(device_, inputs_[0], queries.bytes(problem.gap));
  refill(device_, inputs_[1], rotations.bytes());
  refill(device_, inputs_[2], index_queries.bytes(problem.gap));
  refill(device_, inputs_[3], weights.bytes(problem.gap));
}

void QueriesRun::launch(const char* backend, void* stream) const {
  const billfish_rotate_queries_call call{.struct_size = sizeof call,
                                          .device = {device_.kind, device_.index},
                                          .stream = stream,
                                          .backend = backend,
                                          .tokens = problem.tokens,
                                          .eps = kEps,
                                          .heads = problem.heads,
                                          .queries = inputs_[0].data(),
                                          .queries_stride = queries.stride(problem.gap),
                                          .rotations = inputs_[1].data<float>(),
                                          .rotated_queries = rotated.data(),
                                          .index_heads = problem.index_heads,
                                          .index_weights_dtype = weights.dtype,
                                          .index_queries = inputs_[2].data(),
                                          .index_queries_stride = index_queries.stride(problem.gap),
                                          .index_weights = inputs_[3].data(),
                                          .index_weights_stride = weights.stride(problem.gap),
                                          .quantized_index_queries = quantized.data(),
                                          .scaled_index_weights = scaled.data<float>()};
  ASSERT_EQ(billfish_rotate_queries(&call), BILLFISH_OK) << billfish_last_error();
}

void QueriesRun::check() const {
  Comparison comparison;
  const Bytes heads = guarded_output(rotated);
  for (int64_t head = 0; head < problem.tokens * problem.heads; ++head) {
    const auto normed =
        oracle::norm(oracle::exactly(Values(queries.values).subspan(head * 512, 512)), {}, kEps);
    comparison.add_bf16("queries", heads, head, oracle::rotate(normed, rotations.row(head / problem.heads)));
  }
  const Bytes codes = guarded_output(quantized);
  const Bytes products = guarded_output(scaled);
  for (int64_t head = 0; head < problem.tokens * problem.index_heads; ++head) {
    const auto given = oracle::exactly(Values(index_queries.values).subspan(head * 128, 128));
    const Entry entry = oracle::quantize(oracle::rotate(given, rotations.row(head / problem.index_heads)));
    const double product = reference::element_value(products.data(), BILLFISH_F32, head);
    const double weight = weights.values[head];
    comparison.add("weights", head, 0, product,
                   oracle::index_weight(weight, entry.scales[0], problem.index_heads));
    const double scale =
        std::exp2(std::round(std::log2(product / weight * std::sqrt(128.0 * problem.index_heads))));
    for (int i = 0; i < 128; ++i)
      comparison.add("index queries", head, i, reference::e4m3_value(codes[head * 128 + i]) * scale,
                     entry.values[i]);
  }
}

// ---- compress ----

Layer::Layer(const Device& device, const char* backend, LayerShape given)
    : shape(std::move(given)),
      slots(shape.sequences),
      device_(device),
      backend_(backend),
      table_pages_(ceil_div(ceil_div(shape.length, shape.ratio), shape.page_entries)),
      rotations_(Rows::rotations(ceil_div(shape.length, shape.ratio), 1)) {
  std::iota(slots.rbegin(), slots.rend(), 0);
  const int64_t overlap = shape.ratio == 4 ? 2 : 1;
  const int rows = shape.length + shape.shift * shape.sequences;
  for (const int size : shape.sizes) {
    const int64_t width = overlap * size;
    const int64_t state_bytes = 2 * (overlap * shape.ratio + shape.drafts) * width * 4;
    const int64_t stride = state_bytes + shape.state_gap;
    Compressor& own = compressors.emplace_back(Compressor{
        size, Rows(rows, width, shape.dtype, size + 1, 2), Rows(rows, width, shape.dtype, size + 2, 1),
        Rows(shape.ratio, width, BILLFISH_F32, size + 3), Rows(1, size, BILLFISH_F16, size + 4),
        Pages(device, size, int64_t{table_pages_} * shape.sequences, shape.page_entries, shape.page_gap),
        Buffer(device, (shape.sequences - 1) * stride + state_bytes), state_bytes});
    const Bytes blank(state_bytes, kBlank);
    for (const int slot : slots) own.state.write(slot * stride, blank.data(), blank.size());
  }
}

// Sequences' pages are interleaved, from the last to the first.
int64_t Layer::slot_of(int sequence, int entry) const {
  const int64_t page = (table_pages_ - entry / shape.page_entries) * shape.sequences - 1 - sequence;
  return page * shape.page_entries + entry % shape.page_entries;
}

// A padding sequence has rows that would complete entries, and the pages of sequence 0.
Layer::Batch Layer::batch_of(const std::vector<Piece>& pieces) const {
  Batch batch{.pieces = pieces, .query_starts = {0}};
  for (const Piece& piece : pieces) {
    batch.query_starts.push_back(batch.query_starts.back() + piece.count);
    for (int i = 0; i < piece.count; ++i) batch.positions.push_back(piece.start + i);
    batch.state_slots.push_back(piece.sequence == Piece::kPadding ? -1 : slots[piece.sequence]);
    for (int page = 0; page < table_pages_ + shape.gap; ++page) {
      const auto first = static_cast<int>(page % table_pages_ * shape.page_entries);
      batch.table.push_back(
          static_cast<int32_t>(slot_of(std::max(piece.sequence, 0), first) / shape.page_entries));
    }
  }
  return batch;
}

void Layer::place(const Batch& batch) {
  const auto gathered = [&](const Rows& rows) {
    Bytes bytes;
    for (const Piece& piece : batch.pieces) {
      for (int i = 0; i < piece.count; ++i) {
        const bool is_own = piece.sequence != Piece::kPadding && i < piece.count - piece.rejected;
        append_row(bytes, rows.row(is_own ? piece.sequence * shape.shift + piece.start + i : 0), rows.dtype,
                   shape.gap, is_own ? 1.0F : -3.0F);
      }
    }
    return bytes;
  };
  for (Compressor& own : compressors) {
    refill(device_, own.inputs[0], gathered(own.values));
    refill(device_, own.inputs[1], gathered(own.gates));
    if (own.inputs[2].size() > 0) continue;
    refill(device_, own.inputs[2], own.ape.bytes());
    refill(device_, own.inputs[3], own.norm.bytes());
  }
  Bytes rotations;  // NaN in the rows that complete no entry
  for (const Piece& piece : batch.pieces) {
    for (int t = piece.start; t < piece.start + piece.count; ++t)
      append_row(rotations, rotations_.row(t / shape.ratio), BILLFISH_F32, 0,
                 (t + 1) % shape.ratio == 0 ? 1 : NAN);
  }
  refill(device_, inputs_[0], batch.query_starts);
  refill(device_, inputs_[1], batch.positions);
  refill(device_, inputs_[2], rotations);
  refill(device_, inputs_[3], batch.state_slots);
  refill(device_, inputs_[4], batch.table);
}

void Layer::launch(void* stream) const {
  billfish_compress_call call{.struct_size = sizeof call,
                              .device = {device_.kind, device_.index},
                              .stream = stream,
                              .backend = backend_,
                              .tokens = static_cast<int64_t>(inputs_[1].size() / 4),
                              .sequences = static_cast<int64_t>(inputs_[3].size() / 4),
                              .eps = kEps,
                              .dtype = shape.dtype,
                              .ratio = shape.ratio,
                              .drafts = shape.drafts,
                              .query_starts = inputs_[0].data<int32_t>(),
                              .positions = inputs_[1].data<int32_t>(),
                              .rotations = inputs_[2].data<float>(),
                              .state_slots = inputs_[3].data<int32_t>(),
                              .state_count = shape.sequences,
                              .table = inputs_[4].data<int32_t>(),
                              .table_pages = table_pages_,
                              .table_stride = shape.gap == 0 ? 0 : (table_pages_ + shape.gap) * 4};
  std::deque<billfish_compressor> described;
  for (const Compressor& own : compressors) {
    described.push_back({.struct_size = sizeof(billfish_compressor),
                         .values = own.inputs[0].data(),
                         .values_stride = own.values.stride(shape.gap),
                         .gates = own.inputs[1].data(),
                         .gates_stride = own.gates.stride(shape.gap),
                         .ape = own.inputs[2].data<float>(),
                         .norm = own.inputs[3].data(),
                         .norm_dtype = own.norm.dtype,
                         .state = own.state.data<float>(),
                         .state_stride = shape.state_gap == 0 ? 0 : own.state_bytes + shape.state_gap,
                         .cache = own.pages.cache()});
    (own.size == 512 ? call.keys : call.index_keys) = &described.back();
  }
  ASSERT_EQ(billfish_compress(&call), BILLFISH_OK) << billfish_last_error();
}

void Layer::run(const std::vector<Piece>& pieces) {
  place(batch_of(pieces));
  launch();
}

void Layer::copy_state(int from_slot, int to_slot) {
  for (Compressor& own : compressors) {
    Bytes state(own.state_bytes);
    own.state.read(from_slot * (own.state_bytes + shape.state_gap), state.data(), state.size());
    own.state.write(to_slot * (own.state_bytes + shape.state_gap), state.data(), state.size());
  }
}

void Layer::check(const Ints& ends, const Ints& starts) const {
  for (const Compressor& own : compressors) {
    SCOPED_TRACE(fmt::format("ratio {}, size {}", shape.ratio, own.size));
    std::map<int64_t, Entry> entries;
    for (int sequence = 0; sequence < std::ssize(ends); ++sequence) {
      const int first_row = sequence * shape.shift;
      const int start = starts.empty() ? 0 : starts[sequence];
      for (int entry = start / shape.ratio; entry < ends[sequence] / shape.ratio; ++entry) {
        const auto pooled = oracle::pool(own.values.from(first_row), own.gates.from(first_row),
                                         own.ape.values, shape.ratio, entry);
        entries[slot_of(sequence, entry)] =
            oracle::entry_of(pooled, own.norm.values, rotations_.row(entry), kEps);
      }
    }
    own.pages.expect(entries);
  }
}

Bytes Layer::entries_of(int sequence) const {
  std::vector<int64_t> own_slots(shape.length / shape.ratio);
  for (int entry = 0; entry < std::ssize(own_slots); ++entry) own_slots[entry] = slot_of(sequence, entry);
  Bytes bytes;
  for (const Compressor& own : compressors)
    std::ranges::copy(own.pages.entries(own_slots), std::back_inserter(bytes));
  return bytes;
}

}  // namespace billfish::testing::caches
