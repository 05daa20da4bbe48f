// The cache's ops on the CPU. A thread takes a whole row or entry through each step, as an array of floats,
// in loops that the compiler can vectorise.
#include <algorithm>
#include <cfloat>
#include <numbers>

#include "cpu/clones.hpp"
#include "cpu/floats.hpp"
#include "cpu/threads.hpp"
#include "ops/kv_cache/compress_tasks.hpp"

namespace billfish::kv_cache {
namespace {

constexpr int64_t kWorkPerValue = 16;  // in multiply-adds

template <DType kDtype>
void widen_row(const void* row, int size, float* values) {
  for (int i = 0; i < size; ++i) values[i] = load_float(row, kDtype, i);
}

void widen_row(const void* row, DType dtype, int size, float* values) {
  if (dtype == BILLFISH_BF16) return widen_row<BILLFISH_BF16>(row, size, values);
  if (dtype == BILLFISH_F16) return widen_row<BILLFISH_F16>(row, size, values);
  widen_row<BILLFISH_F32>(row, size, values);
}

void store_bf16(const float* values, int size, void* row) {
  for (int i = 0; i < size; ++i) store_float(row, BILLFISH_BF16, i, values[i]);
}

float rounded_to_bf16(float value) { return bf16_to_float(float_to_bf16(value)); }

// `values` are zero from `size` up to a multiple of 16. `weights` may be null.
void norm_row(float* values, int size, const float* weights, float eps) {
  const float factor = inverse_rms(cpu::dot_product(values, values, round_up(size, 16)), size, eps);
  if (weights == nullptr) {
    for (int i = 0; i < size; ++i) values[i] = rounded_to_bf16(values[i] * factor);
  } else {
    for (int i = 0; i < size; ++i) values[i] = rounded_to_bf16(values[i] * factor * weights[i]);
  }
}

void rotate_row(float* values, int size, const float* rotations, int64_t token) {
  const float* cosines = rotations + token * kRotary;
  float* rotary = values + size - kRotary;
  for (int64_t pair = 0; pair < kRotaryPairs; ++pair)
    rotate_pair(rotary[2 * pair], rotary[2 * pair + 1], cosines[pair], cosines[kRotaryPairs + pair]);
  for (int i = 0; i < kRotary; ++i) rotary[i] = rounded_to_bf16(rotary[i]);
}

// Returns the scale's byte.
template <int kSize>
uint8_t quantize_group(const float* values, uint8_t* codes) {
  int32_t greatest = 0;  // compilers vectorise a maximum of integers, but not one of floats
  for (int i = 0; i < kSize; ++i) {
    const float magnitude = std::abs(values[i]) > 0 ? std::abs(values[i]) : 0;  // not a NaN
    greatest = std::max(greatest, static_cast<int32_t>(float_bits(magnitude)));
  }
  const uint8_t byte = scale_byte(float_from_bits(greatest));
  for (int i = 0; i < kSize; ++i)
    codes[i] = float_to_e4m3(is_finite(values[i]) ? values[i] * inverse_scale(byte) : NAN);
  return byte;
}

void write_entry(Keys /*layout*/, const float* values, const Destination& to) {
  for (int64_t group = 0; group < Keys::kGroups; ++group) {
    to.scales[group] =
        quantize_group<Keys::kGroup>(values + group * Keys::kGroup, to.values + group * Keys::kGroup);
  }
  to.scales[Keys::kGroups] = 0;
  store_bf16(values + Keys::kQuantized, kRotary, to.values + Keys::kQuantized);
}

void write_entry(IndexKeys /*layout*/, const float* values, const Destination& to) {
  store_float(to.scales, BILLFISH_F32, 0, scale_of(quantize_group<IndexKeys::kSize>(values, to.values)));
}

// e^x for x <= 0, within two ulps. Unlike std::exp it can be vectorised.
float exp_of_negative(float x) {
  constexpr float kLeast = -87;             // whose result is still normal
  constexpr float kRounder = 0x1.8p23F;     // adding it leaves an integer in the low bits
  constexpr float kLn2High = 0x1.62e4p-1F;  // short enough for an exact product
  constexpr float kLn2Low = 0x1.7f7d1cp-20F;
  const float shifted = x * std::numbers::log2e_v<float> + kRounder;
  const float exponent = shifted - kRounder;
  const float rest = x - exponent * kLn2High - exponent * kLn2Low;
  float series = 1.0F / 5040;
  for (const float term : {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
    series = series * rest + term;
  return x < kLeast ? 0 : series * float_from_bits((float_bits(shifted) + 127) << 23);
}

// One compressor's share of a task.
template <int kRatio, typename Layout>
class ChunkCompressor {
 public:
  ChunkCompressor(const CompressParams& params, const billfish_compressor& compressor, const Chunk& chunk)
      : params_(params), compressor_(compressor), chunk_(chunk), ring_(Tasks(params).ring()) {}

  void run(const CompressTask& task) const {
    for (int entry = task.first_entry; entry < task.end_entry; ++entry) write(entry);
    for (int position = chunk_.end - task.saved_rows; position < chunk_.end; ++position) {
      for (int column = 0; column < kWidth; column += kSize) {
        read_values(position, column, saved_values(position) + column);
        read_gates(position, column, saved_gates(position) + column);
      }
    }
  }

 private:
  using Tasks = CompressTasks<kRatio>;
  static constexpr int kSize = Layout::kSize;
  static constexpr int64_t kWidth = Tasks::kOverlap * kSize;

  [[nodiscard]] float* saved_values(int position) const {
    return compressor_.state + chunk_.slot * (compressor_.state_stride / 4) + position % ring_ * kWidth;
  }
  [[nodiscard]] float* saved_gates(int position) const { return saved_values(position) + ring_ * kWidth; }

  void read_input(const void* rows, int64_t stride, int position, int column, float* to) const {
    widen_row(row_at(rows, chunk_.row_of(position), stride) + column * dtype_bytes(params_.dtype),
              params_.dtype, kSize, to);
  }

  // These two return the state's floats, or else `buffer` once they have filled it.
  const float* read_values(int position, int column, float* buffer) const {
    if (position < chunk_.start) return saved_values(position) + column;
    read_input(compressor_.values, compressor_.values_stride, position, column, buffer);
    return buffer;
  }

  const float* read_gates(int position, int column, float* buffer) const {
    if (position < chunk_.start) return saved_gates(position) + column;
    read_input(compressor_.gates, compressor_.gates_stride, position, column, buffer);
    const float* ape = compressor_.ape + position % kRatio * kWidth + column;
    for (int i = 0; i < kSize; ++i) buffer[i] += ape[i];
    return buffer;
  }

  void pool(int entry, float* pooled) const {
    const int first = Tasks::window_start(entry);
    const auto for_each_row = [&](auto visit) {
      for (int row = std::max(-first, 0); row < Tasks::kWindow; ++row)
        visit(first + row, row / kRatio * kSize);
    };
    float buffers[2][kSize];
    float greatest[kSize];
    std::ranges::fill(greatest, -FLT_MAX);
    for_each_row([&](int position, int column) {
      const float* gates = read_gates(position, column, buffers[0]);
      for (int i = 0; i < kSize; ++i) greatest[i] = gates[i] > greatest[i] ? gates[i] : greatest[i];
    });
    float totals[kSize] = {};
    float sums[kSize] = {};
    for_each_row([&](int position, int column) {
      const float* gates = read_gates(position, column, buffers[0]);
      const float* values = read_values(position, column, buffers[1]);
      for (int i = 0; i < kSize; ++i) {
        const float weight = exp_of_negative(gates[i] - greatest[i]);
        totals[i] += weight;
        sums[i] += weight * values[i];
      }
    });
    for (int i = 0; i < kSize; ++i) pooled[i] = rounded_to_bf16(sums[i] / totals[i]);
  }

  void write(int entry) const {
    const billfish_paged_cache& cache = compressor_.cache;
    const Destination to =
        destination_of<Layout>(cache, place_of_entry(params_, cache, chunk_.sequence, entry));
    if (!to) return;
    float values[kSize];
    float weights[kSize];
    pool(entry, values);
    widen_row(compressor_.norm, compressor_.norm_dtype, kSize, weights);
    norm_row(values, kSize, weights, params_.eps);
    rotate_row(values, kSize, params_.rotations, chunk_.row_of(Tasks::last_position(entry)));
    write_entry(Layout{}, values, to);
  }

  const CompressParams& params_;
  const billfish_compressor& compressor_;
  Chunk chunk_;
  int ring_;
};

BILLFISH_FOR_EACH_WIDTH void run_task(const CompressParams& params, const CompressTask& task) {
  constexpr int kIndexed = CompressParams::kIndexedRatio;
  if (params.ratio != kIndexed)
    return ChunkCompressor<CompressParams::kDenseRatio, Keys>(params, params.key_compressor, task.chunk)
        .run(task);
  if (params.key_compressor.ape != nullptr)
    ChunkCompressor<kIndexed, Keys>(params, params.key_compressor, task.chunk).run(task);
  if (params.index_compressor.ape != nullptr)
    ChunkCompressor<kIndexed, IndexKeys>(params, params.index_compressor, task.chunk).run(task);
}

template <int kRatio>
void compress_at_ratio(const CompressParams& params) {
  const CompressTasks<kRatio> tasks(params);
  const auto sequence_of = [&](int row) {
    int low = 0;
    for (auto high = static_cast<int>(params.sequences); high - low > 1;) {
      const int middle = (low + high) / 2;
      (params.query_starts[middle] <= row ? low : high) = middle;
    }
    return low;
  };
  const int64_t values = params.tokens * 2 * tasks.kOverlap * Keys::kSize;
  parallel_for(threads_for(values * kWorkPerValue), tasks.count(),
               [&](int64_t index) { run_task(params, tasks.at(static_cast<int>(index), sequence_of)); });
}

BILLFISH_FOR_EACH_WIDTH void store_key(const StoreKeysParams& params, int64_t token, const float* weights) {
  float values[Keys::kSize];
  widen_row<BILLFISH_BF16>(row_at(params.keys, token, params.keys_stride), Keys::kSize, values);
  norm_row(values, Keys::kSize, weights, params.eps);
  rotate_row(values, Keys::kSize, params.rotations, token);
  if (const Destination to = destination_of_slot(params.cache, params.slots[token]))
    write_entry(Keys{}, values, to);
  if (params.extra_slots == nullptr) return;
  if (const Destination to = destination_of_slot(params.extra_cache, params.extra_slots[token]))
    write_entry(Keys{}, values, to);
}

BILLFISH_FOR_EACH_WIDTH void norm_latent(const StoreKeysParams& params, int64_t token, const float* weights) {
  const int size = params.latent_size;
  float values[StoreKeysParams::kMaxLatent];
  widen_row<BILLFISH_BF16>(row_at(params.latent, token, params.latent_stride), size, values);
  std::fill(values + size, values + round_up(size, 16), 0.0F);
  norm_row(values, size, weights, params.eps);
  store_bf16(values, size, static_cast<uint16_t*>(params.normed_latent) + token * size);
}

BILLFISH_FOR_EACH_WIDTH void rotate_heads(const RotateQueriesParams& params, int64_t token) {
  constexpr int kSize = Keys::kSize;
  const uint8_t* heads = row_at(params.queries, token, params.queries_stride);
  for (int64_t head = 0; head < params.heads; ++head) {
    float values[kSize];
    widen_row<BILLFISH_BF16>(heads + head * kSize * 2, kSize, values);
    norm_row(values, kSize, nullptr, params.eps);
    rotate_row(values, kSize, params.rotations, token);
    store_bf16(values, kSize,
               static_cast<uint16_t*>(params.rotated_queries) + (token * params.heads + head) * kSize);
  }
}

BILLFISH_FOR_EACH_WIDTH void quantize_index_heads(const RotateQueriesParams& params, int64_t token) {
  constexpr int kSize = IndexKeys::kSize;
  const uint8_t* heads = row_at(params.index_queries, token, params.index_queries_stride);
  const uint8_t* weights = row_at(params.index_weights, token, params.index_weights_stride);
  const float factor = index_weight_factor(params.index_heads);
  for (int64_t head = 0; head < params.index_heads; ++head) {
    const int64_t place = token * params.index_heads + head;
    float values[kSize];
    widen_row<BILLFISH_BF16>(heads + head * kSize * 2, kSize, values);
    rotate_row(values, kSize, params.rotations, token);
    const uint8_t byte =
        quantize_group<kSize>(values, static_cast<uint8_t*>(params.quantized_index_queries) + place * kSize);
    params.scaled_index_weights[place] =
        load_float(weights, params.index_weights_dtype, head) * factor * scale_of(byte);
  }
}

template <typename Visit>
void for_each_token(int64_t tokens, int64_t values, const Visit& visit) {
  parallel_for(threads_for(tokens * values * kWorkPerValue), tokens, visit, grain_for(values));
}

}  // namespace
}  // namespace billfish::kv_cache

namespace billfish::cpu {

void run_store_keys(const StoreKeysParams& params) {
  constexpr int kKeySize = kv_cache::Keys::kSize;
  float key_weights[kKeySize];
  float latent_weights[StoreKeysParams::kMaxLatent];
  kv_cache::widen_row(params.key_norm, params.key_norm_dtype, kKeySize, key_weights);
  kv_cache::widen_row(params.latent_norm, params.latent_norm_dtype, params.latent_size, latent_weights);
  kv_cache::for_each_token(params.tokens, kKeySize + params.latent_size, [&](int64_t token) {
    kv_cache::store_key(params, token, key_weights);
    if (params.latent_size > 0) kv_cache::norm_latent(params, token, latent_weights);
  });
}

void run_rotate_queries(const RotateQueriesParams& params) {
  const int values = params.heads * kv_cache::Keys::kSize + params.index_heads * kv_cache::IndexKeys::kSize;
  kv_cache::for_each_token(params.tokens, values, [&](int64_t token) {
    kv_cache::rotate_heads(params, token);
    if (params.index_heads > 0) kv_cache::quantize_index_heads(params, token);
  });
}

void run_compress(const CompressParams& params) {
  if (params.ratio == CompressParams::kIndexedRatio)
    return kv_cache::compress_at_ratio<CompressParams::kIndexedRatio>(params);
  kv_cache::compress_at_ratio<CompressParams::kDenseRatio>(params);
}

}  // namespace billfish::cpu
