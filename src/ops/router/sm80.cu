// The router, in two kernels. logits_kernel computes fp32 logits on mma.sync, straight from global memory.
//
// Tile:     4 to 64 experts by 8 or 32 tokens. Larger tiles are in sm80_staged.cu.
// Warps:    eight, each with the whole tile and one of logits.cuh's parts of k.
// Barriers: a __syncthreads() at the end, after which the warps' accumulators are added in a fixed order.
//
// choice_kernel turns logits into experts and weights. One CTA scores one token's experts. Its first warp
// then selects the top k, with lane l owning experts l, l + 32, ...
#include <algorithm>
#include <cfloat>
#include <cmath>

#include "core/call.hpp"
#include "core/host_device.hpp"
#include "core/limits.hpp"
#include "cuda/pipeline/dispatch.cuh"
#include "cuda/pipeline/global.cuh"
#include "cuda/pipeline/warp.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/router/logits.cuh"

namespace billfish::cuda {
namespace {

using router::LogitsArguments;

template <size_t kTile, DType kWeight>
struct LogitsTile {
  using Weights = router::LaneWeights<kWeight>;
  static constexpr int kHalves = dtype_bytes(kWeight) / 2;  // 16-bit units in a weight
  static constexpr int kExperts = router::kTiles[kTile].experts;
  static constexpr int kAtoms = ceil_div(kExperts, 16);  // fewer than 16 experts are repeated to fill one
  static constexpr int kGroups = router::kTiles[kTile].groups;
  static constexpr int kWarps = router::kParts;
  static constexpr int kUnroll =
      std::min(router::kTiles[kTile].unroll, kHalves == 1 ? 16 : 4 / kGroups);  // or F32 spills
  static constexpr int kAccs = kAtoms * kGroups * 4;

  float partial_sums[kWarps][kAccs][kWarp];
};

template <typename Tile, DType kType>
__global__ void __launch_bounds__(Tile::kWarps* kWarp, 1)
    logits_kernel(const __grid_constant__ LogitsArguments arguments) {
  const int expert_tiles = ceil_div(arguments.experts, Tile::kExperts);
  const int first_expert = block_index() % expert_tiles * Tile::kExperts;
  const int first_token = block_index() / expert_tiles * Tile::kGroups * 8;
  const int warp = warp_index();
  const int lane = lane_index();

  const int part = router::blocks_in_part(arguments.hidden);
  const int blocks = min(part, arguments.hidden / 32 - warp * part);  // of this warp
  const int first_vector = warp * part * 4 + lane % 4;

  // Rows past the last repeat it, and are never stored.
  using Weights = typename Tile::Weights;
  const Weights* weight_rows[Tile::kAtoms * 2];
  const Vector<4>* input_rows[Tile::kGroups];
#pragma unroll
  for (int i = 0; i < Tile::kAtoms * 2; ++i) {
    const int64_t expert = min(first_expert + ((i * 8 % Tile::kExperts + lane / 4) & (Tile::kExperts - 1)),
                               arguments.experts - 1);
    weight_rows[i] =
        reinterpret_cast<const Weights*>(arguments.weight + expert * arguments.hidden * Tile::kHalves) +
        first_vector;
  }
#pragma unroll
  for (int i = 0; i < Tile::kGroups; ++i) {
    const int token = min(first_token + i * 8 + lane / 4, arguments.tokens - 1);
    input_rows[i] =
        reinterpret_cast<const Vector<4>*>(arguments.input + token * arguments.input_stride) + first_vector;
  }
  if (first_token == 0 && thread_index() == 0) {
    ptx::prefetch_to_l2(
        arguments.weight + int64_t{first_expert} * arguments.hidden * Tile::kHalves,
        min(Tile::kExperts, arguments.experts - first_expert) * arguments.hidden * 2 * Tile::kHalves);
  }
  ptx::pdl_wait();
  ptx::pdl_fence_and_launch_dependents();

  float acc[Tile::kAtoms][Tile::kGroups][4] = {};
  for (int first = 0; first < part; first += Tile::kUnroll) {
    Weights weights[Tile::kUnroll][Tile::kAtoms * 2] = {};
    Vector<4> inputs[Tile::kUnroll][Tile::kGroups] = {};
#pragma unroll
    for (int u = 0; u < Tile::kUnroll; ++u) {
      const int block = first + u;
      if (block >= blocks) continue;
#pragma unroll
      for (int i = 0; i < Tile::kAtoms * 2; ++i) weights[u][i] = weight_rows[i][block * 4];
#pragma unroll
      for (int i = 0; i < Tile::kGroups; ++i) inputs[u][i] = input_rows[i][block * 4];
    }
    // Without this, ptxas saves registers by waiting for some loads before it issues the rest.
    if constexpr (Tile::kUnroll > 1) __syncthreads();
    if (first >= blocks) continue;
#pragma unroll
    for (int u = 0; u < Tile::kUnroll; ++u) {
#pragma unroll
      for (int i = 0; i < Tile::kAtoms * Tile::kGroups; ++i) {
        const int atom = i / Tile::kGroups;
        router::add_block<kType>(acc[atom][i % Tile::kGroups], weights[u][atom * 2], weights[u][atom * 2 + 1],
                                 inputs[u][i % Tile::kGroups]);
      }
    }
  }

  auto& shared = ptx::shared_storage<Tile>();
#pragma unroll
  for (int i = 0; i < Tile::kAccs; ++i) {
    shared.partial_sums[warp][i][lane] = acc[i / 4 / Tile::kGroups][i / 4 % Tile::kGroups][i % 4];
  }
  __syncthreads();
  for (int i = warp; i < Tile::kAccs; i += Tile::kWarps) {
    float logit = 0;
#pragma unroll
    for (int other = 0; other < Tile::kWarps; ++other) logit += shared.partial_sums[other][i][lane];
    const int expert = first_expert + i / 4 / Tile::kGroups * 16 + i % 4 / 2 * 8 + lane / 4;
    const int64_t token = first_token + i / 4 % Tile::kGroups * 8 + lane % 4 * 2 + i % 2;
    if (expert < min(arguments.experts, first_expert + Tile::kExperts) && token < arguments.tokens)
      arguments.logits[token * arguments.experts + expert] = logit;
  }
}

constexpr int kMaxChoiceThreads = 256;

struct ChoiceArguments {
  Router router;
  RouterChoice choice;
  const float* logits;
};

// A sort key: the score's ordered bits, then the inverted index, so that ties go to the lower index. A NaN
// ranks last, and kTaken below everything.
using Rank = unsigned long long;
constexpr Rank kTaken = 0;

__device__ __forceinline__ Rank rank_of(float key, int index) {
  const uint32_t bits = float_bits(key + 0.0F);
  const uint32_t ordered = key != key ? 0 : (bits >> 31 != 0 ? ~bits : bits | 0x80000000U);
  return Rank{ordered} << 32 | static_cast<uint32_t>(~index);
}

__device__ __forceinline__ float key_of(Rank rank) {
  const auto ordered = static_cast<uint32_t>(rank >> 32);
  return float_from_bits(ordered >> 31 != 0 ? ordered & 0x7FFFFFFFU : ~ordered);
}

__device__ __forceinline__ void keep_best_two(Rank& best, Rank& second, Rank rank) {
  const Rank lesser = rank < best ? rank : best;
  best = rank > best ? rank : best;
  second = lesser > second ? lesser : second;
}

// A warp takes ranks in descending order. A lane caches its best two, so it seldom has to rescan its share.
class Ranking {
 public:
  __device__ __forceinline__ Ranking(Rank* ranks, int count) : ranks_(ranks), count_(count) { scan(); }

  // Marks the best as taken and returns its index, in every lane.
  __device__ __forceinline__ int take_best() {
    const auto high = static_cast<uint32_t>(best_ >> 32);
    const bool leads = high == __reduce_max_sync(kAllLanes, high);
    const auto index =
        static_cast<int>(~__reduce_max_sync(kAllLanes, leads ? static_cast<uint32_t>(best_) : 0));
    if (index % kWarp != lane_index()) return index;
    ranks_[index] = kTaken;
    best_ = second_;
    second_ = kTaken;
    if (best_ == kTaken) scan();
    return index;
  }

 private:
  __device__ __forceinline__ void scan() {
#pragma unroll 8
    for (int i = lane_index(); i < count_; i += kWarp) keep_best_two(best_, second_, ranks_[i]);
  }

  Rank* ranks_;
  int count_;
  Rank best_ = kTaken;
  Rank second_ = kTaken;
};

__device__ __forceinline__ void drop_losing_groups(const Router& router, Rank* ranks, Rank* group_ranks) {
  const int size = router.experts / router.groups;
  __syncwarp();
  for (int group = lane_index(); group < router.groups; group += kWarp) {
    Rank best = kTaken;
    Rank second = kTaken;
    for (int expert = group * size; expert < (group + 1) * size; ++expert)
      keep_best_two(best, second, ranks[expert]);
    const bool adds_second = router.selection_bias != nullptr && size > 1;
    group_ranks[group] = rank_of(key_of(best) + (adds_second ? key_of(second) : 0.0F), group);
  }
  Ranking groups(group_ranks, router.groups);
  for (int kept = 0; kept < router.groups_kept; ++kept) groups.take_best();
  __syncwarp();
  for (int expert = lane_index(); expert < router.experts; expert += kWarp) {
    if (group_ranks[expert / size] != kTaken) ranks[expert] = kTaken;
  }
}

// Turns logits into scores in place, and ranks them.
__device__ __forceinline__ void score_experts(const Router& router, float* scores, Rank* ranks) {
  float largest = -FLT_MAX;
  float total = 0;
  if (router.score == BILLFISH_SOFTMAX) {
    __syncthreads();
    for (int i = lane_index(); i < router.experts; i += kWarp) largest = fmaxf(largest, scores[i]);
    largest = warp_reduce(largest, [](float a, float b) { return fmaxf(a, b); });
    for (int i = lane_index(); i < router.experts; i += kWarp) total += expf(scores[i] - largest);
    total = warp_reduce(total, [](float a, float b) { return a + b; });
    __syncthreads();
  }
#pragma unroll 4
  for (int i = thread_index(); i < router.experts; i += block_threads()) {
    const float logit = scores[i];
    if (router.score == BILLFISH_SOFTMAX) {
      scores[i] = expf(logit - largest) / total;
    } else if (router.score == BILLFISH_SIGMOID) {
      scores[i] = 1.0F / (1.0F + expf(-logit));
    } else {
      scores[i] = sqrtf(fmaxf(logit, 0.0F) + log1pf(expf(-fabsf(logit))));
    }
    // Scores rise with logits, which still differ where fp32 scores have saturated.
    ranks[i] = rank_of(router.selection_bias == nullptr ? logit : scores[i] + key_of(ranks[i]), i);
  }
}

constexpr size_t choice_shared_bytes(const Router& router) {
  return (router.experts + router.groups) * sizeof(Rank) + router.experts * sizeof(float);
}

__global__ void __launch_bounds__(kMaxChoiceThreads)
    choice_kernel(const __grid_constant__ ChoiceArguments arguments) {
  const Router& router = arguments.router;
  Rank* ranks = &ptx::shared_storage<Rank>();
  Rank* group_ranks = ranks + router.experts;
  auto* scores = reinterpret_cast<float*>(group_ranks + router.groups);
  const int64_t token = block_index();

  // Before pdl_wait(), so that the biases load while logits_kernel is still running.
#pragma unroll 8
  for (int i = thread_index(); i < router.experts; i += block_threads()) {
    scores[i] = router.logit_bias == nullptr ? 0.0F : router.logit_bias[i];
    if (router.selection_bias != nullptr) ranks[i] = rank_of(router.selection_bias[i], i);
  }
  ptx::pdl_launch_dependents();
  ptx::pdl_wait();
#pragma unroll 8
  for (int i = thread_index(); i < router.experts; i += block_threads()) {
    scores[i] += arguments.logits[token * router.experts + i];
  }
  score_experts(router, scores, ranks);
  __syncthreads();
  if (warp_index() > 0) return;

  int chosen[2] = {-1, -1};  // choices l and l + 32
  if (router.hash_table != nullptr) {
    const int64_t row = arguments.choice.token_ids[token];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int choice = lane_index() + i * kWarp;
      if (choice >= router.top_k || row < 0 || row >= router.vocabulary) continue;
      const int expert = router.hash_table[row * router.top_k + choice];
      if (expert >= 0 && expert < router.experts) chosen[i] = expert;
    }
  } else {
    if (router.groups > 1) drop_losing_groups(router, ranks, group_ranks);
    Ranking ranking(ranks, router.experts);
    for (int choice = 0; choice < router.top_k; ++choice) {
      const int expert = ranking.take_best();
      if (choice == lane_index()) chosen[0] = expert;
      if (choice == lane_index() + kWarp) chosen[1] = expert;
    }
  }
  __syncwarp();

  const float weights[2] = {chosen[0] < 0 ? 0.0F : scores[chosen[0]],
                            chosen[1] < 0 ? 0.0F : scores[chosen[1]]};
  const float total = warp_reduce(weights[0] + weights[1], [](float a, float b) { return a + b; });
  const float divisor = router.normalize != 0 ? total + kRouterEpsilon : 1.0F;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int choice = lane_index() + i * kWarp;
    if (choice >= router.top_k) continue;
    // Where the hash table has no answer, the NaN needs a real expert to carry it to the token's output.
    arguments.choice.ids[token * router.top_k + choice] = max(chosen[i], 0);
    arguments.choice.weights[token * router.top_k + choice] =
        chosen[i] < 0 ? NAN : weights[i] / divisor * router.scale;
  }
}

template <typename Tile, DType kType>
void launch_logits(const Stream& stream, const LogitsArguments& arguments) {
  const Grid grid{
      int64_t{ceil_div(arguments.experts, Tile::kExperts)} * ceil_div(arguments.tokens, Tile::kGroups * 8),
      Tile::kWarps * kWarp, sizeof(Tile)};
  launch<logits_kernel<Tile, kType>>(stream, grid, arguments);
}

}  // namespace

void router::launch_router(const Stream& stream, size_t tile, const RouteParams& params) {
  const auto& [router, call, choice] = params;
  const LogitsArguments logits{.weight = static_cast<const uint16_t*>(router.weight),
                               .input = static_cast<const uint8_t*>(call.input),
                               .input_stride = call.input_stride,
                               .hidden = static_cast<int>(router.hidden),
                               .experts = router.experts,
                               .tokens = static_cast<int>(call.tokens),
                               .logits = static_cast<float*>(call.workspace)};
  if (tile >= kFirstStagedTile) {
    launch_staged_logits(stream, tile, router, logits);
  } else {
    with_dtypes(router, [&]<DType kType, DType kWeight>() {
      with_index<kFirstStagedTile>(tile, [&](auto index) {
        launch_logits<LogitsTile<decltype(index)::value, kWeight>, kType>(stream, logits);
      });
    });
  }
  const int threads = call.tokens <= kMaxFewTokens ? kMaxChoiceThreads : kWarp;
  launch<choice_kernel>(stream, {call.tokens, threads, choice_shared_bytes(router)},
                        ChoiceArguments{router, choice, logits.logits});
}

}  // namespace billfish::cuda
