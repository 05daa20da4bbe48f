// Sparse attention on the CPU. A task is one split of a row's keys, for two vectors of heads. Each lane is a
// head, so the softmax needs no reduction across lanes, and both products are a key's value times a vector.
// Keys are widened to fp32 a block at a time, and serve both products.
#include <algorithm>
#include <cstring>
#include <utility>

#include "core/dtype.hpp"
#include "cpu/system.hpp"
#include "cpu/threads.hpp"
#include "ops/attention/op.hpp"

namespace billfish::cpu {
namespace {

using namespace attention;  // NOLINT(google-build-using-namespace): this op's own

constexpr int kBlockKeys = 32;
constexpr int64_t kLeastSplitKeys = 128;  // fewer would not repay transposing the queries and the results

struct Task {
  int row;
  int first_head;
  int split;
  int splits;
};

void store_head(const Params& params, int row, int head, const Softmax& softmax, float* numerators) {
  params.store_statistics(row, head, softmax);
  for (int i = kFirstRotary; i < kHeadSize && params.is_rotated(i); i += 2)
    params.rotation_of(row, i).turn_back(numerators[i], numerators[i + 1]);
  const float factor = 1 / Params::denominator(softmax, params.sink_of(head));
  uint8_t* output = params.output_at(row, head);
  for (int i = 0; i < kHeadSize; ++i) store_float(output, BILLFISH_BF16, i, numerators[i] * factor);
}

void combine_head(const Params& params, int64_t item, int splits) {
  const Partials partials = params.partials(splits);
  const std::span parts(partials.softmaxes + item * splits, splits);
  Softmax whole;
  for (const Softmax& part : parts) whole.base = std::max(whole.base, part.base);
  float numerators[kHeadSize] = {};
  for (int split = 0; split < splits; ++split) {
    if (parts[split].sum == 0) continue;  // it has left no values
    const float weight = std::exp2(parts[split].base - whole.base);
    const float* values = partials.values + (item * splits + split) * kHeadSize;
    for (int i = 0; i < kHeadSize; ++i) numerators[i] += weight * values[i];
    whole.sum += weight * parts[split].sum;
    whole.maximum = std::max(whole.maximum, parts[split].maximum);
  }
  store_head(params, static_cast<int>(item / params.heads), static_cast<int>(item % params.heads), whole,
             numerators);
}

// Widens the key at a place of a row. Returns whether there is one.
bool widen_key(const Source& source, int row, int sequence, int first, int place, float* __restrict to) {
  using Layout = kv_cache::Keys;
  const int number = source.indices != nullptr ? *source.index_at(row, place) : first + place;
  if (number < 0) return false;
  int page = number / source.page_entries;
  if (source.table != nullptr) {
    const int32_t* listed = source.page_at(sequence, page);
    page = listed == nullptr ? -1 : *listed;
  }
  if (!source.has_page(page)) return false;
  const kv_cache::Offsets offsets = source.offsets_of(page, number % source.page_entries);
  const auto* cache = static_cast<const uint8_t*>(source.cache);
  const uint8_t* from = cache + offsets.values;
  const int groups = source.is_fp8() ? Layout::kGroups : 0;
  for (int group = 0; group < groups; ++group, from += Layout::kGroup, to += Layout::kGroup) {
    const float scale = e8m0_to_float(cache[offsets.scales + group]);
    for (int i = 0; i < Layout::kGroup; ++i) to[i] = e4m3_to_float(from[i]) * scale;
  }
  for (int i = 0; i < kHeadSize - groups * Layout::kGroup; ++i) to[i] = load_float(from, BILLFISH_BF16, i);
  return true;
}

// kRows times two vectors of accumulators fit the registers.
template <int kLanes, int kRows>
class HeadTile {
 public:
  static constexpr int kHeads = 2 * kLanes;

  void run(const Params& params, const Task& task) {
    const int heads = std::min(kHeads, params.heads - task.first_head);
    const Source::Span spans[] = {params.sources[0].span_of(task.row), params.sources[1].span_of(task.row)};
    const int64_t length = int64_t{spans[0].length} + spans[1].length;
    const int64_t share = std::max(ceil_div(length, task.splits), kLeastSplitKeys);
    const int64_t first = task.split * share;
    const int64_t end = std::min(first + share, length);
    const Partials partials = params.partials(task.splits);
    const auto partial_of = [&](int head) {
      return (int64_t{task.row} * params.heads + task.first_head + head) * task.splits + task.split;
    };
    if (first >= end && task.splits > 1) {
      for (int head = 0; head < heads; ++head) partials.softmaxes[partial_of(head)] = {};
      return;
    }

    start(params.query_at(task.row, task.first_head), heads);
    const int sequence = params.sequence_of(task.row);
    int count = 0;
    for (int64_t place = first; place < end; ++place) {
      const int i = place < spans[0].length ? 0 : 1;
      const auto within = static_cast<int>(i == 0 ? place : place - spans[0].length);
      count += widen_key(params.sources[i], task.row, sequence, spans[i].first, within, keys_[count]) ? 1 : 0;
      if (count == kBlockKeys || (count > 0 && place + 1 == end))
        add_block(std::exchange(count, 0), params.scale * kLog2E);
    }

    for (int head = 0; head < heads; ++head) {
      float own[kHeadSize];
      float* numerators = task.splits == 1 ? own : partials.values + partial_of(head) * kHeadSize;
      for (int i = 0; i < kHeadSize; ++i) numerators[i] = lane(numerators_[i], head);
      const Softmax softmax{lane(bases_, head), lane(sums_, head), lane(maxima_, head)};
      if (task.splits == 1) {
        store_head(params, task.row, task.first_head + head, softmax, numerators);
      } else {
        partials.softmaxes[partial_of(head)] = softmax;
      }
    }
  }

 private:
  // NOLINTBEGIN(modernize-use-using): GCC drops a dependent vector_size from an alias
  typedef float Floats __attribute__((vector_size(kLanes * sizeof(float))));
  typedef uint32_t Words __attribute__((vector_size(kLanes * sizeof(float))));
  // NOLINTEND(modernize-use-using)
  using Heads = Floats[2];
  static constexpr int kKeyPitch = kHeadSize + 16;  // so that keys fall in different sets of the cache

  static float lane(const Heads& heads, int head) { return load_unaligned<float>(heads, head); }

  // 2^x for x <= 0, to 3e-6, and exactly 1 at 0. It is 0 from -127 down, and keeps a NaN.
  static void exponentiate(Floats& x) {
    constexpr float kRounder = 0x1.8p23F + 127;  // adding it leaves a biased exponent in the low bits
    x = x < -127 ? -127 - Floats{} : x;
    const Floats rounded = x + kRounder;
    const Floats f = x - (rounded - kRounder);
    const Floats series =
        0.69314718F + f * (0.24022651F + f * (0.05550411F + f * (0.00961813F + f * 0.00133336F)));
    x = (1 + f * series) * reinterpret_cast<Floats>(reinterpret_cast<Words>(rounded) << 23);
  }

  void start(const uint8_t* queries, int heads) {
    if (heads < kHeads) std::memset(queries_, 0, sizeof queries_);
    for (int i = 0; i < kHeadSize; ++i) {
      for (int head = 0; head < heads; ++head)
        store_float(queries_[i], BILLFISH_F32, head,
                    load_float(queries, BILLFISH_BF16, head * kHeadSize + i));
    }
    std::memset(numerators_, 0, sizeof numerators_);
    for (int v = 0; v < 2; ++v) {
      bases_[v] = Softmax{}.base - Floats{};
      sums_[v] = Floats{};
      maxima_[v] = Softmax{}.maximum - Floats{};
    }
  }

  // to[r] = to[r] * factors + the sum over k of scalars[r * kRowStep + k * kDepthStep] * vectors[k].
  template <int64_t kRowStep, int64_t kDepthStep>
  static void multiply(const float* scalars, const Heads* vectors, int depth, const Heads* factors,
                       Heads* to) {
    Floats sums[kRows][2];
#pragma GCC unroll 16
    for (int i = 0; i < 2 * kRows; ++i)
      sums[i / 2][i % 2] = factors == nullptr ? Floats{} : to[i / 2][i % 2] * (*factors)[i % 2];
    for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 16
      for (int i = 0; i < 2 * kRows; ++i)
        sums[i / 2][i % 2] += scalars[i / 2 * kRowStep + k * kDepthStep] * vectors[k][i % 2];
    }
#pragma GCC unroll 16
    for (int i = 0; i < 2 * kRows; ++i) to[i / 2][i % 2] = sums[i / 2][i % 2];
  }

  void add_block(int count, float scale) {
    for (int key = count; key % kRows != 0; ++key) std::fill_n(keys_[key], kHeadSize, 0.0F);
    Heads weights[kBlockKeys];
    for (int key = 0; key < count; key += kRows)
      multiply<kKeyPitch, 1>(keys_[key], queries_, kHeadSize, nullptr, weights + key);

    Heads factors;
    for (int v = 0; v < 2; ++v) {
      for (int key = 0; key < count; ++key) {
        weights[key][v] *= scale;
        maxima_[v] = weights[key][v] > maxima_[v] ? weights[key][v] : maxima_[v];
      }
      const Floats base = maxima_[v] > bases_[v] ? maxima_[v] : bases_[v];
      factors[v] = bases_[v] - base;
      exponentiate(factors[v]);
      bases_[v] = base;
      sums_[v] *= factors[v];
      for (int key = 0; key < count; ++key) {
        weights[key][v] -= base;
        exponentiate(weights[key][v]);
        sums_[v] += weights[key][v];
      }
    }
    for (int i = 0; i < kHeadSize; i += kRows)
      multiply<1, kKeyPitch>(keys_[0] + i, weights, count, &factors, numerators_ + i);
  }

  Heads queries_[kHeadSize];
  Heads numerators_[kHeadSize];
  Heads bases_;
  Heads sums_;
  Heads maxima_;
  float keys_[kBlockKeys][kKeyPitch];
};

struct TileKernel {
  int heads;
  void (*run)(const Params&, const Task&);
};

// `flatten` inlines the whole tile, which compiles it for the instruction set that the attributes name.
#define BILLFISH_TILE_KERNEL(lanes, rows, ...)                                                               \
  TileKernel {                                                                                               \
    HeadTile<lanes, rows>::kHeads, [](const Params& params, const Task& task) __attribute__((__VA_ARGS__)) { \
      HeadTile<lanes, rows> tile;                                                                            \
      tile.run(params, task);                                                                                \
    }                                                                                                        \
  }

TileKernel tile_kernel([[maybe_unused]] int heads) {
#ifdef BILLFISH_X86
  if (heads > 16 && missing_for_avx512() == nullptr)
    return BILLFISH_TILE_KERNEL(16, 8, flatten, target("avx512f,avx512bw,avx512vl,fma"));
  if (missing_for_avx2() == nullptr) return BILLFISH_TILE_KERNEL(8, 4, flatten, target("avx2,fma"));
#endif
  return BILLFISH_TILE_KERNEL(4, 4, flatten);
}

#undef BILLFISH_TILE_KERNEL

}  // namespace

// It does not depend on the number of threads, so neither do the bits.
int attention_splits(const Params& params) {
  constexpr int64_t kEnoughHeads = 512;
  if (params.splits > 0) return params.splits;
  const int64_t useful =
      std::min(ceil_div(params.most_keys(), kLeastSplitKeys), kEnoughHeads / (params.rows * params.heads));
  return static_cast<int>(std::clamp<int64_t>(useful, 1, params.most_splits()));
}

void run_attention(const Params& params) {
  const TileKernel kernel = tile_kernel(params.heads);
  const int splits = attention_splits(params);
  const int tiles = ceil_div(params.heads, kernel.heads);
  const int64_t heads = params.rows * params.heads;
  const int64_t work = heads * std::min<int64_t>(params.most_keys() + 1, 1024) * kHeadSize;
  with_thread_group(threads_for(work), [&](ThreadGroup& group) {
    // Splits are the innermost, and the later ones may be empty, so each thread's share has some of each.
    group.for_each(params.rows * tiles * splits, [&](int64_t task) {
      kernel.run(params, {static_cast<int>(task / splits / tiles),
                          static_cast<int>(task / splits % tiles) * kernel.heads,
                          static_cast<int>(task % splits), splits});
    });
    if (splits > 1)
      group.for_each(
          heads, [&](int64_t item) { combine_head(params, item, splits); }, grain_for(kHeadSize));
  });
}

}  // namespace billfish::cpu
