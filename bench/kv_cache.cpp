// Times the calls of billfish/kv_cache.h at DeepSeek-V4's shapes, beside the time to move their bytes once.
//
// Successive calls take new memory for their weights, states and pages, as a model's layers do, and none of
// it is in the L2 cache. Nor are the activations of a prefill. Those of a decode step are, as if just
// written.
#include <billfish/kv_cache.h>
#include <fmt/core.h>

#include <cstdio>
#include <numeric>
#include <utility>

#include "bench/ceilings.hpp"
#include "cuda/runtime/buffer.hpp"
#include "cuda/runtime/runtime.hpp"
#include "formats/kv_cache.hpp"
#include "formats/random_weights.hpp"

namespace billfish::cli {
namespace {

using kv_cache::IndexKeys;
using kv_cache::Keys;

constexpr float kEps = 1e-6F;

// Hands out random memory. Normal values in bf16 are also normal values when pairs are read as fp32.
class Arena {
 public:
  Arena(const Device& device, size_t bytes) : memory_(device, bytes) {
    const std::vector<uint16_t> values = reference::random_normal(4 << 20, BILLFISH_BF16, 1);
    for (size_t offset = 0; offset < bytes; offset += 2 * values.size())
      memory_.write(offset, values.data(), std::min(2 * values.size(), bytes - offset));
  }

  template <typename T = uint8_t>
  T* take(int64_t count) {
    const size_t bytes = round_up(count * sizeof(T), 256);
    if (bytes > memory_.size()) throw std::runtime_error("the arena is too small");
    if (used_ + bytes > memory_.size()) used_ = 0;
    return reinterpret_cast<T*>(memory_.data() + std::exchange(used_, used_ + bytes));
  }

 private:
  Buffer memory_;
  size_t used_ = 0;
};

class CacheBench {
 public:
  explicit CacheBench(const Device& device)
      : device_(device),
        ceilings_(measure_ceilings(device, BILLFISH_ACTIVATIONS_EXACT)),
        weights_(device, 256 << 20),
        inputs_(device, is_gpu() ? 1400 << 20 : 256 << 20),
        states_(device, is_gpu() ? 1400 << 20 : 256 << 20),
        outputs_(device, is_gpu() ? 1400 << 20 : 256 << 20),
        small_inputs_(device, 4 << 20) {}

  [[nodiscard]] bool is_gpu() const { return device_.kind == BILLFISH_CUDA; }

  void store_keys(int tokens, int latent) {
    const Buffer slots(device_, counting(tokens));
    const int64_t pages = ceil_div(tokens, 128);
    const double bytes = tokens * (2.0 * Keys::kSize + 4 * Keys::kRotary + Keys::kEntryBytes + 4 * latent);
    time(fmt::format("store_keys, latent {}", latent), tokens, bytes, [&](Arena& inputs, void* stream) {
      const billfish_store_keys_call call{
          .struct_size = sizeof call,
          .device = {device_.kind, device_.index},
          .stream = stream,
          .tokens = tokens,
          .eps = kEps,
          .key_norm_dtype = BILLFISH_BF16,
          .key_norm = weight(2 * Keys::kSize),
          .keys = inputs.take<uint16_t>(int64_t{tokens} * Keys::kSize),
          .rotations = inputs.take<float>(int64_t{tokens} * Keys::kRotary),
          .cache = {outputs_.take(pages * 128 * Keys::kEntryBytes), pages, 128},
          .slots = slots.data<int32_t>(),
          .latent_size = latent,
          .latent_norm_dtype = BILLFISH_BF16,
          .latent_norm = weight(2 * latent),
          .latent = inputs.take<uint16_t>(int64_t{tokens} * latent),
          .normed_latent = outputs_.take<uint16_t>(int64_t{tokens} * latent)};
      return billfish_store_keys(&call);
    });
  }

  void rotate_queries(int tokens, int heads, int index_heads) {
    const int64_t values = int64_t{tokens} * heads * Keys::kSize;
    const int64_t weights = int64_t{tokens} * index_heads;
    const auto bytes = static_cast<double>(4 * values + weights * (3 * IndexKeys::kSize + 8));
    time(fmt::format("rotate_queries, {} + {} heads", heads, index_heads), tokens, bytes,
         [&](Arena& inputs, void* stream) {
           const billfish_rotate_queries_call call{
               .struct_size = sizeof call,
               .device = {device_.kind, device_.index},
               .stream = stream,
               .tokens = tokens,
               .eps = kEps,
               .heads = heads,
               .queries = inputs.take<uint16_t>(values),
               .rotations = inputs.take<float>(int64_t{tokens} * Keys::kRotary),
               .rotated_queries = outputs_.take<uint16_t>(values),
               .index_heads = index_heads,
               .index_weights_dtype = BILLFISH_F32,
               .index_queries = inputs.take<uint16_t>(weights * IndexKeys::kSize),
               .index_weights = inputs.take<float>(weights),
               .quantized_index_queries = outputs_.take(weights * IndexKeys::kSize),
               .scaled_index_weights = outputs_.take<float>(weights)};
           return billfish_rotate_queries(&call);
         });
  }

  // Sequence b has `rows` rows from position start + b * spacing.
  void compress(const char* name, int ratio, int sequences, int rows, int start, int spacing = 0,
                DType dtype = BILLFISH_F32) {
    const int tokens = sequences * rows;
    const int overlap = ratio == 4 ? 2 : 1;
    const int64_t page_entries = 256 / ratio;
    const int table_pages = ceil_div(start + sequences * spacing + rows, 256);
    std::vector<int32_t> starts{0};
    std::vector<int32_t> positions;
    double entries = 0;
    double state_rows = 0;  // read or written, in units of an entry's size
    for (int sequence = 0; sequence < sequences; ++sequence) {
      const int first = start + sequence * spacing;
      const int end = first + rows;
      starts.push_back(starts.back() + rows);
      for (int position = first; position < end; ++position) positions.push_back(position);
      const int completed = end / ratio - first / ratio;
      entries += completed;
      if (completed > 0 && first > 0) state_rows += first % ratio + (overlap - 1) * ratio;
      state_rows += overlap * std::min(rows, end % ratio + (overlap - 1) * ratio);
    }
    const int channels = Keys::kSize + (ratio == 4 ? IndexKeys::kSize : 0);
    const double bytes =
        entries * (Keys::kEntryBytes + (ratio == 4 ? IndexKeys::kEntryBytes : 0)) +
        2.0 * channels * (4 * state_rows + static_cast<double>(tokens * overlap * dtype_bytes(dtype)));
    const std::array indices{Buffer(device_, starts), Buffer(device_, positions),
                             Buffer(device_, counting(sequences)),
                             Buffer(device_, counting(sequences * table_pages))};

    time(fmt::format("compress {}, {}", ratio, name), tokens, bytes, [&](Arena& inputs, void* stream) {
      const auto compressor = [&](int size, int64_t entry_bytes) {
        const int64_t width = int64_t{overlap} * size;
        const int64_t pages = int64_t{sequences} * table_pages;
        return billfish_compressor{
            .struct_size = sizeof(billfish_compressor),
            .values = inputs.take(tokens * width * dtype_bytes(dtype)),
            .gates = inputs.take(tokens * width * dtype_bytes(dtype)),
            .ape = weights_.take<float>(ratio * width),
            .norm = weight(2 * size),
            .norm_dtype = BILLFISH_BF16,
            .state = states_.take<float>(2 * width * sequences * overlap * ratio),
            .cache = {outputs_.take(pages * page_entries * entry_bytes), pages, page_entries}};
      };
      const billfish_compressor keys = compressor(Keys::kSize, Keys::kEntryBytes);
      const auto index_keys =
          ratio == 4 ? compressor(IndexKeys::kSize, IndexKeys::kEntryBytes) : billfish_compressor{};
      const billfish_compress_call call{.struct_size = sizeof call,
                                        .device = {device_.kind, device_.index},
                                        .stream = stream,
                                        .tokens = tokens,
                                        .sequences = sequences,
                                        .eps = kEps,
                                        .dtype = dtype,
                                        .ratio = ratio,
                                        .keys = &keys,
                                        .index_keys = ratio == 4 ? &index_keys : nullptr,
                                        .query_starts = indices[0].data<int32_t>(),
                                        .positions = indices[1].data<int32_t>(),
                                        .rotations = inputs.take<float>(int64_t{tokens} * Keys::kRotary),
                                        .state_slots = indices[2].data<int32_t>(),
                                        .state_count = sequences,
                                        .table = indices[3].data<int32_t>(),
                                        .table_pages = table_pages};
      return billfish_compress(&call);
    });
  }

 private:
  static std::vector<int32_t> counting(int count) {
    std::vector<int32_t> numbers(count);
    std::iota(numbers.begin(), numbers.end(), 0);
    return numbers;
  }

  const uint8_t* weight(int bytes) { return weights_.take(bytes); }

  // Small calls would need a long graph to get through the cache, so each round starts with a large call that
  // empties it, whose own time is subtracted.
  template <typename Call>
  void time(const std::string& name, int tokens, double bytes, const Call& call) {
    const bool is_small = tokens <= 64;
    const int calls = is_small ? 200 : 6;
    const auto round = [&](int count) {
      return median_microseconds(device_, 1, [&](int /*index*/, void* stream) {
        if (is_small && is_gpu()) empty_the_cache(stream);
        for (int i = 0; i < count; ++i) require_ok(call(is_small ? small_inputs_ : inputs_, stream));
      });
    };
    const double microseconds = (round(calls) - (is_small && is_gpu() ? round(0) : 0)) / calls;
    fmt::print("{:<44}{:>7}{:>10.1f}{:>10.1f}\n", name, tokens, microseconds,
               ceilings_.floor_microseconds({bytes}));
    std::fflush(stdout);
  }

  void empty_the_cache(void* stream) {
    const auto tokens = static_cast<int64_t>(device_.cache_bytes / (2 * Keys::kSize)) * 2;
    const billfish_rotate_queries_call call{.struct_size = sizeof call,
                                            .device = {device_.kind, device_.index},
                                            .stream = stream,
                                            .tokens = tokens,
                                            .eps = kEps,
                                            .heads = 1,
                                            .queries = inputs_.take<uint16_t>(tokens * Keys::kSize),
                                            .rotations = inputs_.take<float>(tokens * Keys::kRotary),
                                            .rotated_queries = outputs_.take<uint16_t>(tokens * Keys::kSize)};
    require_ok(billfish_rotate_queries(&call));
  }

  static void require_ok(billfish_status status) {
    if (status != BILLFISH_OK) throw std::runtime_error(billfish_last_error());
  }

  Device device_;
  Ceilings ceilings_;
  Arena weights_, inputs_, states_, outputs_, small_inputs_;
};

void print_times(const Device& device, std::string_view only) {
  CacheBench bench(device);
  const int chunk = bench.is_gpu() ? 8192 : 1024;
  fmt::print("{:<44}{:>7}{:>10}{:>10}\n", "Microseconds on " + device.name, "tokens", "time", "floor");
  for (const int tokens : {1, 16, 64, chunk}) {
    if (only.empty() || only == "store_keys") {
      for (const int latent : {1024, 1536}) bench.store_keys(tokens, latent);
    }
    if (only.empty() || only == "rotate_queries") {
      for (const auto& [heads, index_heads] : {std::pair{8, 0}, {8, 64}, {64, 64}})
        bench.rotate_queries(tokens, heads, index_heads);
    }
  }
  if (!only.empty() && only != "compress") return;
  for (const int ratio : {4, 128}) {
    bench.compress("no entry", ratio, 1, 1, 4097);
    bench.compress("an entry", ratio, 1, 1, 4095);
    for (const int sequences : {16, 64}) {
      bench.compress("consecutive positions", ratio, sequences, 1, 4096, 1);
      bench.compress("an entry each", ratio, sequences, 1, 4095);
    }
    bench.compress("whole groups", ratio, 1, chunk, 8192);
    bench.compress("whole groups, bf16", ratio, 1, chunk, 8192, 0, BILLFISH_BF16);
    bench.compress("from and to mid-group", ratio, 1, chunk, 8191);
    bench.compress("16 prompts", ratio, 16, chunk / 16 - 1, 0);
  }
}

}  // namespace
}  // namespace billfish::cli

// Usage: bench_kv_cache [--no-pdl] [store_keys | rotate_queries | compress]
// With --no-pdl kernels do not overlap, as on GPUs before SM90.
int main(int argc, char** argv) try {
  using namespace billfish;
  std::vector<std::string_view> words(argv + 1, argv + argc);
  if (std::erase(words, "--no-pdl") > 0) billfish_set_pdl(0);
  cli::print_times(cuda::unavailable() ? Device{.name = "the CPU"} : cuda::describe_device(0),
                   words.empty() ? "" : words[0]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
