// The indexer's logits on mma.sync: key scale * sum over heads of weight * ReLU(head . key).
//
// In both kernels a warp has one query, and takes a part of its keys in the tiles of sm80_operands.cuh.
//
// own_keys_kernel, for decoding: warps are independent, and each streams and widens its query's keys.
//
// shared_keys_kernel, for queries that read the same keys: in each round every warp widens one tile into
// shared memory, and after a barrier multiplies all of the round's tiles. Rounds alternate between two
// buffers, so one barrier is enough. Widening a tile takes more instructions than multiplying it, and this
// shares them.
#include <algorithm>
#include <cmath>

#include "cuda/runtime/launch.cuh"
#include "ops/indexer/sm80_operands.cuh"

namespace billfish::cuda::indexer {
namespace {

constexpr int kResidentWarps = 8;  // of a multiprocessor, as their registers allow
constexpr int kOwnWarps = 4;
constexpr int kOwnStages = 5;
constexpr int kSharingWarps = kResidentWarps;
constexpr int kRoundKeys = kSharingWarps * kTile;
constexpr int kAtOnce = 4;  // tiles of a round that are unrolled together

struct Arguments {
  IndexerParams params;
  int parts;          // of each query's keys
  int groups;         // of queries that share a CTA
  int row_queries;    // consecutive ones that read the same keys
  int groups_of_row;  // the last may have fewer queries
};

using OwnStream = KeyStream<kOwnStages>;

struct OwnStorage {
  OwnStream::Stage stages[kOwnWarps][kOwnStages];
};

template <int kGroups>
__global__ void __launch_bounds__(kOwnWarps* kWarp, kResidentWarps / kOwnWarps)
    own_keys_kernel(const __grid_constant__ Arguments arguments) {
  const IndexerParams& params = arguments.params;
  const int warp = warp_index();
  const int number = block_index() * kOwnWarps + warp;
  const int query = number % static_cast<int>(params.queries);
  const int part = number / static_cast<int>(params.queries);
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (part >= arguments.parts) return;
  const Query<kGroups> stored(params, query);
  const IndexerParams::Span span = params.span_of(query);
  if (params.fill != 0) fill_around(params, query, span, part, arguments.parts);
  const auto [first, end] = part_of<kTile>(span, part, arguments.parts);
  if (first >= end) return;
  OwnStream stream(params, ptx::shared_storage<OwnStorage>().stages[warp], query, first, end, kTile);
  const Heads<kGroups> heads(params, stored);
#pragma unroll 1
  for (int start = first; start < end; start += kTile) {
    const Keys keys = stream.take();
    stream.refill();
    float sums[2];
    heads.sum(sums, [&](int step) { return keys.fragment(step); });
    float sum = reduce_scatter(sums[0], sums[1], 1);
    sum += __shfl_xor_sync(kAllLanes, sum, 2);
    const int key = start + lane_index() % 4 * 8 + lane_index() / 4;
    if (lane_index() % 4 < 2 && key >= span.first && key < end)
      params.store(query, key - span.origin, keys.has_page ? sum * keys.scale : -INFINITY);
  }
  ptx::cp_async_wait_all();
}

struct SharedStorage {
  struct alignas(8) Scale {
    float value;
    int has_page;
  };
  struct Round {
    Vector<4> fragments[kSharingWarps][kSteps][kWarp];
    Scale scales[kRoundKeys];
  };

  Round rounds[2];
  KeyStream<1>::Stage stages[kSharingWarps][1];
};

// The least span that holds those of `count` queries.
__device__ __forceinline__ IndexerParams::Span span_of_all(const IndexerParams& params, int query,
                                                           int count) {
  const IndexerParams::Span own = params.span_of(query + min(lane_index(), count - 1));
  const bool is_empty = own.first == own.end;
  const int end = warp_reduce(is_empty ? 0 : own.end, [](int a, int b) { return max(a, b); });
  return {warp_reduce(is_empty ? end : own.first, [](int a, int b) { return min(a, b); }), end, 0};
}

// Of keys that lie a warp apart. One branch for them all keeps the stores from waiting for each other.
template <int kCount>
__device__ __forceinline__ void store_logits(const IndexerParams& params, int query,
                                             const IndexerParams::Span& span, int first_key,
                                             const float (&logits)[kCount]) {
  const auto store = [&](auto convert) {
    auto* to =
        reinterpret_cast<decltype(convert(0.0F))*>(params.logits_of(query)) + (first_key - span.origin);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto logit = convert(logits[i]);
      if (const int key = first_key + i * kWarp; key >= span.first && key < span.end) to[i * kWarp] = logit;
    }
  };
  if (params.logits_dtype == BILLFISH_F32) return store([](float logit) { return logit; });
  store([](float logit) { return float_to_bf16(logit); });
}

template <int kGroups>
__global__ void __launch_bounds__(kSharingWarps* kWarp, 1)
    shared_keys_kernel(const __grid_constant__ Arguments arguments) {
  const IndexerParams& params = arguments.params;
  auto& shared = ptx::shared_storage<SharedStorage>();
  const int warp = warp_index();
  const int part = block_index() % arguments.parts;
  const int group = arguments.groups - 1 - block_index() / arguments.parts;  // later queries have more keys
  const int in_row = group % arguments.groups_of_row * kSharingWarps;
  const int first_query = group / arguments.groups_of_row * arguments.row_queries + in_row;
  const int count =
      min(min(kSharingWarps, arguments.row_queries - in_row), static_cast<int>(params.queries) - first_query);
  const int query = first_query + min(warp, count - 1);
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (count <= 0) return;
  const Query<kGroups> stored(params, query);
  IndexerParams::Span span = params.span_of(query);
  const auto [first, end] =
      part_of<kRoundKeys>(span_of_all(params, first_query, count), part, arguments.parts);
  if (warp >= count) {
    span = {};  // it only widens
  } else if (params.fill != 0) {
    fill_around(params, query, span, part, arguments.parts);
  }
  if (first >= end) return;

  KeyStream<1> stream(params, shared.stages[warp], query, first + warp * kTile, end, kRoundKeys);
  const Heads<kGroups> heads(params, stored);
  const int own_key = lane_index() % 4 * 8 + lane_index() / 4;  // of a pair of tiles
#pragma unroll 1
  for (int start = first, turn = 0; start < end; start += kRoundKeys, turn ^= 1) {
    auto& round = shared.rounds[turn];
    const Keys keys = stream.take();
    stream.refill();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) round.fragments[warp][step][lane_index()] = keys.fragment(step);
    if (own_key < kTile) round.scales[warp * kTile + own_key] = {keys.scale, keys.has_page ? 1 : 0};
    __syncthreads();
    if (start >= span.end || start + kRoundKeys <= span.first) continue;

#pragma unroll 1
    for (int tile = 0; tile < kSharingWarps; tile += kAtOnce) {
      float sums[kAtOnce][2];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        heads.sum(sums[i], [&](int step) { return round.fragments[tile + i][step][lane_index()]; });
      float logits[kAtOnce / 2];
#pragma unroll
      for (int i = 0; i < kAtOnce; i += 2) {
        const float sum = reduce_scatter(reduce_scatter(sums[i][0], sums[i][1], 1),
                                         reduce_scatter(sums[i + 1][0], sums[i + 1][1], 1), 2);
        const auto scale = round.scales[(tile + i) * kTile + own_key];
        logits[i / 2] = scale.has_page != 0 ? sum * scale.value : -INFINITY;
      }
      store_logits(params, query, span, start + tile * kTile + own_key, logits);
    }
  }
  ptx::cp_async_wait_all();
}

// More parts fill the GPU and even out the last wave, but each has to load its queries.
int parts_for(int64_t groups, int64_t rounds, int64_t resident) {
  constexpr int kMostWaves = 12;
  constexpr double kRoundsToStart = 1.5;
  constexpr double kUnevenWaves = 0.25;
  const auto time = [&](int64_t parts) {
    return (static_cast<double>(ceil_div(groups * parts, resident)) + kUnevenWaves) *
           (static_cast<double>(ceil_div(rounds, parts)) + kRoundsToStart);
  };
  int64_t best = 1;
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    const int64_t parts = std::clamp<int64_t>(waves * resident / groups, 1, rounds);
    if (time(parts) < time(best)) best = parts;
  }
  return static_cast<int>(best);
}

void launch_shared(const Stream& stream, const IndexerParams& params, int64_t row_queries) {
  const int64_t groups_of_row = ceil_div(row_queries, kSharingWarps);
  const int64_t groups = ceil_div(params.queries, row_queries) * groups_of_row;
  const int parts = parts_for(groups, ceil_div(params.columns, kRoundKeys), stream.device.processors);
  const Arguments arguments{params, parts, static_cast<int>(groups), static_cast<int>(row_queries),
                            static_cast<int>(groups_of_row)};
  const Grid grid{groups * parts, kSharingWarps * kWarp, sizeof(SharedStorage)};
  if (params.heads <= 32) return launch<shared_keys_kernel<4>>(stream, grid, arguments);
  launch<shared_keys_kernel<8>>(stream, grid, arguments);
}

void launch_own(const Stream& stream, const IndexerParams& params) {
  constexpr int kLeastKeys = 32;
  // In a large batch a long context has few warps, and a second wave gives it twice as many.
  const int waves = params.queries <= 32 ? 1 : 2;
  const int64_t warps = int64_t{stream.device.processors} * kResidentWarps * waves;
  const int64_t parts = std::clamp<int64_t>(warps / params.queries, 1, ceil_div(params.columns, kLeastKeys));
  const Arguments arguments{params, static_cast<int>(parts)};
  const Grid grid{ceil_div(params.queries * parts, kOwnWarps), kOwnWarps * kWarp, sizeof(OwnStorage)};
  if (params.heads <= 32) return launch<own_keys_kernel<4>>(stream, grid, arguments);
  launch<own_keys_kernel<8>>(stream, grid, arguments);
}

}  // namespace

void launch_indexer(const Stream& stream, size_t /*tile*/, const IndexerParams& params) {
  const int64_t row_queries =
      params.table == nullptr ? params.queries : std::min<int64_t>(params.queries_per_row, params.queries);
  // With fewer, idle warps would cost more than sharing saves.
  constexpr int kLeastSharing = 6;
  if (row_queries < kLeastSharing) return launch_own(stream, params);
  launch_shared(stream, params, row_queries);
}

}  // namespace billfish::cuda::indexer
