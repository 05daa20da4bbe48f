// Times billfish_sparse_attention. Rows of every output are compared with the reference's, and the exit
// status is 1 if any is wrong.
//
//   bench_attention [--tiles] [WORD]
//
// --tiles also times each tile, with the splits that give an SM one to three CTAs. WORD keeps the points
// whose names have it.
#include <fmt/core.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <utility>

#include "bench/ceilings.hpp"
#include "cuda/runtime/buffer.hpp"
#include "cuda/runtime/runtime.hpp"
#include "formats/random_weights.hpp"
#include "ops/attention/op.hpp"

namespace billfish::cli {
namespace {

using attention::kHeadBytes;
using attention::kHeadSize;
using Layout = kv_cache::Keys;
using Ints = std::vector<int32_t>;

constexpr int kWindow = 128;
constexpr int kChosen = 512;
constexpr int kBlockTokens = 256;

enum Kind {
  kDecode,         // FlashMLA's call: a window and 512 entries from anywhere in their FP8 pools
  kDecodeAll,      // a window and all entries of ratio 128, through a table as wide as a graph's
  kPrefillBf16,    // FlashMLA's call: 640 of `context` bf16 rows
  kPrefillChosen,  // the last rows of a prompt in FP8: a sliding window, and 512 entries of ratio 4
  kPrefillAll,     // the same with all entries of ratio 128
};
constexpr std::array kKindNames{"decode", "decode-all", "prefill-bf16", "prefill-chosen", "prefill-all"};

struct Point {
  Kind kind;
  int heads;
  int rows;
  int context = 0;

  [[nodiscard]] std::string name() const {
    return fmt::format("{}/{}/{}/{}", kKindNames[kind], heads, rows, context);
  }
};

// Repeats a pattern to fill a device's memory, and keeps the same on the host for the reference.
class Mirrored {
 public:
  Mirrored() = default;
  template <typename T>
  Mirrored(const Device& device, const std::vector<T>& pattern, size_t count = 0)
      : host_(Device{}, (count == 0 ? pattern.size() : count) * sizeof(T)), device_(device, host_.size()) {
    const size_t bytes = pattern.size() * sizeof(T);
    for (size_t offset = 0; offset < host_.size(); offset += bytes)
      host_.write(offset, pattern.data(), std::min(bytes, host_.size() - offset));
    if (host_.size() > 0) device_.write(0, host_.data(), host_.size());
  }

  template <typename T>
  [[nodiscard]] const T* at(bool on_host, int64_t index = 0) const {
    return host_.size() == 0 ? nullptr : (on_host ? host_ : device_).data<T>() + index;
  }

 private:
  Buffer host_;
  Buffer device_;
};

// A cache, and the keys of each row of every call.
struct BenchKeys {
  billfish_keys sizes;
  Mirrored cache, indices, lengths, starts, table;

  [[nodiscard]] billfish_keys from_row(int64_t row, bool on_host) const {
    billfish_keys keys = sizes;
    keys.struct_size = sizeof keys;
    keys.cache = cache.at<uint8_t>(on_host);
    keys.indices = indices.at<int32_t>(on_host, row * keys.width);
    keys.lengths = lengths.at<int32_t>(on_host, row);
    keys.starts = starts.at<int32_t>(on_host, row);
    keys.table = table.at<int32_t>(on_host);
    return keys;
  }
};

// Successive decoding calls have other keys, and go through three times the cache before they come back.
class AttentionBench {
 public:
  AttentionBench(const Device& device, const Point& point) : device_(device), point_(point) {
    const bool decodes = point.kind == kDecode || point.kind == kDecodeAll;
    const int64_t keys = kWindow + (point.kind == kDecode ? kChosen : point.context / 128);
    const auto cold_bytes = static_cast<int64_t>(3 * device.cache_bytes);
    calls_ =
        std::max<int64_t>(decodes ? ceil_div(cold_bytes, point.rows * keys * Layout::kEntryBytes) : 0, 2);
    const auto rows = static_cast<int>(calls_ * point.rows);
    decodes ? add_decoding_keys(rows) : add_prefill_keys(rows);

    query_rows_ = decodes ? rows : point.rows;
    queries_ = {device, reference::random_normal(int64_t{67} * kHeadSize, BILLFISH_BF16, 1),
                static_cast<size_t>(query_rows_ * point.heads * kHeadSize)};
    output_ = Buffer(device, query_rows_ * point.heads * kHeadBytes);
    sinks_ = {device, std::vector{0.5F, -1.0F, 3.0F}, static_cast<size_t>(point.heads)};
    if (point.kind != kDecode && point.kind != kPrefillBf16)
      rotations_ = {device, std::vector{0.6F, -0.8F, 0.8F}, static_cast<size_t>(rows) * 64};
    for (const int row : {rows - point.rows, rows - 1}) {
      std::array<billfish_keys, 2> sources{};
      if (!expected_.contains(row))
        expected_[row] = reference::sparse_attention(call_of(row, 1, true, sources));
    }
  }

  // Nothing if the output is wrong.
  std::optional<double> microseconds(const char* backend, int splits) {
    std::array<billfish_keys, 2> sources{};
    const auto call_at = [&](int64_t index) {
      billfish_sparse_attention_call call = call_of(index * point_.rows, point_.rows, false, sources);
      call.backend = backend;
      call.splits = splits;
      return call;
    };
    const billfish_sparse_attention_call first = call_at(0);
    size_t bytes = 0;
    require(billfish_sparse_attention_workspace_bytes(&first, &bytes));
    const Buffer workspace(device_, bytes);
    output_.fill(0xFF);
    const double time = median_microseconds(device_, static_cast<int>(calls_), [&](int index, void* stream) {
      billfish_sparse_attention_call call = call_at(index);
      call.stream = stream;
      call.workspace = workspace.data();
      call.workspace_bytes = bytes;
      require(billfish_sparse_attention(&call));
    });
    for (const auto& [row, answer] : expected_) {
      std::vector<uint16_t> found(answer.output.size());
      output_.read(row % query_rows_ * point_.heads * kHeadBytes, found.data(),
                   found.size() * sizeof(uint16_t));
      for (size_t i = 0; i < found.size(); ++i) {
        if (!(std::abs(bf16_to_float(found[i]) - answer.output[i]) <= answer.tolerance[i]))
          return std::nullopt;
      }
    }
    return time;
  }

 private:
  static void require(billfish_status status) {
    if (status != BILLFISH_OK) throw std::runtime_error(billfish_last_error());
  }

  billfish_sparse_attention_call call_of(int64_t row, int64_t rows, bool on_host,
                                         std::array<billfish_keys, 2>& sources) const {
    for (size_t i = 0; i < keys_.size(); ++i) sources[i] = keys_[i].from_row(row, on_host);
    const int64_t first_byte = row % query_rows_ * point_.heads * kHeadBytes;
    return {.struct_size = sizeof(billfish_sparse_attention_call),
            .device = {device_.kind, device_.index},
            .rows = rows,
            .heads = point_.heads,
            .scale = 1 / std::sqrt(float{kHeadSize}),
            .queries = queries_.at<uint8_t>(on_host, first_byte),
            .keys = sources.data(),
            .key_sources = static_cast<int32_t>(keys_.size()),
            .sequences = sequences_.at<int32_t>(on_host, row),
            .sinks = sinks_.at<float>(on_host),
            .rotations = rotations_.at<float>(on_host, row * 64),
            .output = output_.data() + first_byte};
  }

  BenchKeys& add_pages(int entries, int64_t pages) {
    const int64_t page_bytes = int64_t{entries} * Layout::kEntryBytes;
    const int64_t distinct = 1 + 2000 / entries;
    const std::vector<uint16_t> values =
        reference::random_normal(distinct * entries * kHeadSize, BILLFISH_BF16, 2);
    std::vector<uint8_t> pattern(distinct * page_bytes);
    for (int64_t slot = 0; slot < distinct * entries; ++slot) {
      const kv_cache::Offsets offsets = Layout::offsets(slot / entries, slot % entries, entries, page_bytes);
      const uint16_t* key = &values[slot * kHeadSize];
      for (int i = 0; i < Layout::kQuantized; ++i)
        pattern[offsets.values + i] = float_to_e4m3(128 * bf16_to_float(key[i]));
      std::memcpy(&pattern[offsets.values + Layout::kQuantized], key + Layout::kQuantized,
                  Layout::kRotary * sizeof *key);
      for (int i = 0; i < Layout::kGroups; ++i) pattern[offsets.scales + i] = 120 + random_() % 2;
    }
    keys_.push_back({.sizes = {.dtype = BILLFISH_E4M3, .page_entries = entries, .pages = pages},
                     .cache = {device_, pattern, static_cast<size_t>(pages * page_bytes)}});
    return keys_.back();
  }

  template <typename NumberAt>
  Mirrored numbers(int64_t count, NumberAt number_at) {
    Ints all(count);
    for (int i = 0; i < count; ++i) all[i] = static_cast<int32_t>(number_at(i));
    return {device_, all};
  }

  Ints shuffled(int64_t count) {
    Ints all(count);
    std::iota(all.begin(), all.end(), 0);
    std::ranges::shuffle(all, random_);
    return all;
  }

  void add_decoding_keys(int rows) {
    BenchKeys& window = add_pages(kWindow, rows);
    window.sizes.width = kWindow;
    window.indices =
        numbers(int64_t{rows} * kWindow, [](int i) { return i / kWindow * kWindow + (i + 37) % kWindow; });
    window.lengths = numbers(rows, [](int) { return kWindow; });
    if (point_.kind == kDecode) {
      constexpr int kEntries = kBlockTokens / 4;
      const int64_t slots = int64_t{2} * rows * kChosen;
      BenchKeys& entries = add_pages(kEntries, slots / kEntries);
      entries.sizes.width = kChosen;
      entries.indices = {device_, shuffled(slots), static_cast<size_t>(rows) * kChosen};
      entries.lengths = numbers(rows, [](int) { return kChosen; });
      return;
    }
    constexpr int kTableBlocks = 4096;
    const int blocks = point_.context / kBlockTokens;
    BenchKeys& entries = add_pages(kBlockTokens / 128, int64_t{rows} * blocks);
    const Ints pages = shuffled(entries.sizes.pages);
    entries.sizes.table_sequences = rows;
    entries.sizes.table_blocks = kTableBlocks;
    entries.table = numbers(int64_t{rows} * kTableBlocks, [&](int i) {
      return i % kTableBlocks < blocks ? pages[i / kTableBlocks * blocks + i % kTableBlocks] : 0;
    });
    entries.lengths = numbers(rows, [&](int) { return point_.context / 128; });
    sequences_ = numbers(rows, [](int row) { return row; });
  }

  void add_prefill_keys(int rows) {
    if (point_.kind == kPrefillBf16) {
      keys_.push_back(
          {.sizes = {.dtype = BILLFISH_BF16,
                     .page_entries = 1,
                     .pages = point_.context,
                     .width = kWindow + kChosen},
           .cache = {device_, reference::random_normal(int64_t{2003} * kHeadSize, BILLFISH_BF16, 2),
                     static_cast<size_t>(point_.context) * kHeadSize},
           .indices = numbers(int64_t{rows} * (kWindow + kChosen),
                              [&](int) { return random_() % point_.context; })});
      return;
    }
    BenchKeys& window = add_pages(kWindow, rows / kWindow + 2);
    window.starts = numbers(rows, [](int row) { return row; });
    window.lengths = numbers(rows, [](int) { return kWindow; });

    const int ratio = point_.kind == kPrefillChosen ? 4 : 128;
    const int blocks = point_.context / kBlockTokens;
    const auto seen = [&](int row) { return (point_.context - point_.rows + row % point_.rows + 1) / ratio; };
    BenchKeys& entries = add_pages(kBlockTokens / ratio, calls_ * blocks);
    entries.sizes.table_sequences = calls_;
    entries.sizes.table_blocks = blocks;
    entries.table = {device_, shuffled(entries.sizes.pages)};
    entries.lengths = numbers(rows, seen);
    sequences_ = numbers(rows, [&](int row) { return row / point_.rows; });
    if (point_.kind == kPrefillAll) return;
    entries.sizes.width = kChosen;
    entries.indices = numbers(int64_t{rows} * kChosen, [&](int i) {  // ascending, as top-k gives them
      const int64_t spacing = seen(i / kChosen) / kChosen;
      return i % kChosen * spacing + random_() % spacing;
    });
  }

  const Device& device_;
  Point point_;
  int64_t calls_;
  int64_t query_rows_;
  std::minstd_rand random_;
  std::vector<BenchKeys> keys_;
  Mirrored queries_, sinks_, rotations_, sequences_;
  Buffer output_;
  std::map<int, reference::Attention> expected_;
};

std::vector<Point> points_for(const Device& device) {
  if (device.kind == BILLFISH_CPU)
    return {{kDecode, 64, 1}, {kDecode, 64, 16}, {kPrefillChosen, 64, 64, 4096}};
  std::vector<Point> points;
  for (const int heads : {8, 64}) {
    for (const int rows : {1, 16, 64}) points.push_back({kDecode, heads, rows});
    for (const int context : {8192, 65536}) points.push_back({kPrefillBf16, heads, 4096, context});
    for (const Kind kind : {kPrefillChosen, kPrefillAll}) points.push_back({kind, heads, 4096, 65536});
  }
  for (const int heads : {16, 32, 128}) {
    points.push_back({kDecode, heads, 16});
    points.push_back({kPrefillChosen, heads, 1024, 65536});
  }
  for (const int rows : {16, 1}) points.push_back({kDecodeAll, 8, rows, 4096});
  points.push_back({kDecodeAll, 8, 1, 1 << 20});
  return points;
}

// Returns whether every output was right.
bool print_times(const Device& device, bool each_tile, std::string_view word) {
  fmt::print("Microseconds on {}, for kind/heads/rows/context\n", device.name);
  bool is_right = true;
  for (const Point& point : points_for(device)) {
    if (point.name().find(word) == std::string::npos) continue;
    AttentionBench bench(device, point);
    const auto time = [&](const char* backend, int splits) {
      const std::optional<double> microseconds = bench.microseconds(backend, splits);
      is_right &= microseconds.has_value();
      return microseconds ? fmt::format("{:.1f}", *microseconds) : "WRONG";
    };
    fmt::print("{:<32}{:>9}\n", point.name(), time(nullptr, 0));
    for (const cuda::attention::TileShape& tile : cuda::attention::kTiles) {
      if (!each_tile || device.kind == BILLFISH_CPU || tile.heads > 2 * point.heads) continue;
      fmt::print("  {:<12}", tile.name);
      const int64_t unsplit = int64_t{point.rows} * ceil_div(point.heads, tile.heads);
      int tried = 0;
      for (const int64_t blocks_per_sm : {1, 2, 3}) {
        const auto splits = static_cast<int>(
            std::clamp<int64_t>(blocks_per_sm * device.processors / unsplit, 1, attention::kMaxSplits));
        if (std::exchange(tried, splits) != splits && blocks_per_sm <= tile.blocks)
          fmt::print(" {}:{}", splits, time(tile.name, splits));
      }
      fmt::print("\n");
    }
    std::fflush(stdout);
  }
  return is_right;
}

}  // namespace
}  // namespace billfish::cli

int main(int count, char** arguments) try {
  using namespace billfish;
  const bool each_tile = count > 1 && std::string_view(arguments[1]) == "--tiles";
  const int word = each_tile ? 2 : 1;
  // A core's own cache is enough to leave, since the CPU's kernel is not bound by memory.
  const Device cpu{.name = "the CPU", .cache_bytes = size_t{1} << 20};
  const Device& device = cuda::unavailable() ? cpu : cuda::describe_device(0);
  return cli::print_times(device, each_tile, word < count ? arguments[word] : "") ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
