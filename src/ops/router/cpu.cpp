#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/workspace.hpp"
#include "cpu/floats.hpp"
#include "cpu/threads.hpp"
#include "ops/router/op.hpp"

namespace billfish::cpu {
namespace {

constexpr int64_t kRoutedTokens = 64;  // whose inputs stay in the cache while the weights go by

// An expert, or a group of them.
struct Candidate {
  float key;
  int32_t id;
};

bool is_better(const Candidate& left, const Candidate& right) {
  return left.key != right.key ? left.key > right.key : left.id < right.id;
}

// A NaN ranks last.
Candidate candidate(float key, int32_t id) { return {std::isnan(key) ? -INFINITY : key, id}; }

std::span<Candidate> best_of(std::span<Candidate> all, int count) {
  std::partial_sort(all.begin(), all.begin() + count, all.end(), is_better);
  return all.first(count);
}

struct RouterScratch {
  float* inputs;
  float* logits;
  Candidate* experts;
  Candidate* groups;
  size_t bytes;
};

RouterScratch cut_router_scratch(void* workspace, const Router& router, int64_t all_tokens) {
  const int64_t tokens = std::min(all_tokens, kRoutedTokens);
  WorkspaceCutter cutter(workspace);
  return {.inputs = cutter.take<float>(tokens * router.hidden),
          .logits = cutter.take<float>(tokens * router.experts),
          .experts = cutter.take<Candidate>(tokens * router.experts),
          .groups = cutter.take<Candidate>(tokens * router.groups),
          .bytes = cutter.bytes()};
}

template <DType kWeight>
float logit_of(const Router& router, int expert, const float* input) {
  const uint8_t* weights =
      static_cast<const uint8_t*>(router.weight) + expert * router.hidden * dtype_bytes(kWeight);
  std::array<float, kDepthMultiple> sums{};
  for (int64_t first = 0; first < router.hidden; first += kDepthMultiple) {
#pragma omp simd
    for (int lane = 0; lane < kDepthMultiple; ++lane) {
      sums[lane] += load_float(weights, kWeight, first + lane) * input[first + lane];
    }
  }
  const float bias = router.logit_bias == nullptr ? 0 : router.logit_bias[expert];
  return std::accumulate(sums.begin(), sums.end(), 0.0F) + bias;
}

void turn_into_scores(billfish_score score, std::span<float> logits) {
  if (score == BILLFISH_SOFTMAX) {
    const float largest = *std::max_element(logits.begin(), logits.end());
    for (float& logit : logits) logit = std::exp(logit - largest);
    const auto total = static_cast<float>(std::accumulate(logits.begin(), logits.end(), 0.0));
    for (float& logit : logits) logit /= total;
  } else if (score == BILLFISH_SIGMOID) {
    for (float& logit : logits) logit = 1 / (1 + std::exp(-logit));
  } else {
    for (float& logit : logits) {
      logit = std::sqrt(std::max(logit, 0.0F) + std::log1p(std::exp(-std::abs(logit))));
    }
  }
}

// Moves the experts of the best groups to the front, and returns them.
std::span<Candidate> competing(const Router& router, std::span<Candidate> experts,
                               std::span<Candidate> groups) {
  if (router.groups_kept == router.groups) return experts;
  const int size = router.experts / router.groups;
  for (int32_t group = 0; group < router.groups; ++group) {
    float merit = 0;
    const int counted = router.selection_bias == nullptr ? 1 : 2;
    for (const Candidate& best : best_of(experts.subspan(group * size, size), counted)) merit += best.key;
    groups[group] = candidate(merit, group);
  }
  const Candidate last_kept = best_of(groups, router.groups_kept).back();
  std::ranges::sort(groups, {}, &Candidate::id);
  return {experts.begin(), std::remove_if(experts.begin(), experts.end(), [&](const Candidate& expert) {
            return is_better(last_kept, groups[expert.id / size]);
          })};
}

void weigh(const Router& router, std::span<const float> scores, std::span<const int32_t> ids,
           float* weights) {
  float total = 0;
  for (const int32_t id : ids) total += scores[id];
  const float divisor = router.normalize != 0 ? total + kRouterEpsilon : 1;
  for (const int32_t id : ids) *weights++ = scores[id] / divisor * router.scale;
}

// `row` is the token's place in the scratch.
void choose(const Router& router, const RouterScratch& scratch, int64_t row, int64_t token,
            const RouterChoice& choice) {
  const std::span scores(scratch.logits + row * router.experts, router.experts);
  const std::span experts(scratch.experts + row * router.experts, router.experts);
  const std::span groups(scratch.groups + row * router.groups, router.groups);
  const std::span ids(choice.ids + token * router.top_k, router.top_k);

  // Scores rise with logits, which still differ where fp32 scores have saturated.
  for (int32_t id = 0; id < router.experts; ++id) experts[id] = candidate(scores[id], id);
  turn_into_scores(router.score, scores);
  for (int32_t id = 0; router.selection_bias != nullptr && id < router.experts; ++id) {
    experts[id] = candidate(scores[id] + router.selection_bias[id], id);
  }
  if (router.hash_table != nullptr) {
    std::copy_n(router.hash_table + choice.token_ids[token] * router.top_k, router.top_k, ids.begin());
  } else {
    std::ranges::transform(best_of(competing(router, experts, groups), router.top_k), ids.begin(),
                           &Candidate::id);
  }
  weigh(router, scores, ids, choice.weights + token * router.top_k);
}

}  // namespace

size_t route_workspace_bytes(const Router& router, int64_t tokens) {
  return cut_router_scratch(nullptr, router, tokens).bytes;
}

void route(const Router& router, const Call& call, const RouterChoice& choice) {
  const RouterScratch scratch = cut_router_scratch(call.workspace, router, call.tokens);
  const int64_t pass_work = std::min(call.tokens, kRoutedTokens) * router.experts * router.hidden;
  with_thread_group(threads_for(pass_work), [&](ThreadGroup& thread_group) {
    for (int64_t first = 0; first < call.tokens; first += kRoutedTokens) {
      const int64_t rows = std::min(kRoutedTokens, call.tokens - first);
      thread_group.for_each(rows, [&](int64_t row) {
        load_input(call, router.dtype, first + row, router.hidden, scratch.inputs + row * router.hidden);
      });
      thread_group.for_each(router.experts, [&](int64_t expert) {
        for (int64_t row = 0; row < rows; ++row) {
          const float* input = scratch.inputs + row * router.hidden;
          scratch.logits[row * router.experts + expert] =
              router.weight_dtype == BILLFISH_F32
                  ? logit_of<BILLFISH_F32>(router, static_cast<int>(expert), input)
                  : logit_of<BILLFISH_BF16>(router, static_cast<int>(expert), input);
        }
      });
      thread_group.for_each(rows, [&](int64_t row) { choose(router, scratch, row, first + row, choice); });
    }
  });
}

}  // namespace billfish::cpu
