#include "ops/router/reference.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "formats/random_weights.hpp"
#include "formats/reference.hpp"
#include "ops/router/op.hpp"

namespace billfish::reference {
namespace {

std::vector<double> logits_of(const Router& router, std::span<const double> input) {
  const int64_t tokens = std::ssize(input) / router.hidden;
  std::vector<double> logits(tokens * router.experts);
  std::vector<double> row(router.hidden);
  for (int expert = 0; expert < router.experts; ++expert) {
    for (int64_t k = 0; k < router.hidden; ++k)
      row[k] = element_value(router.weight, or_bf16(router.weight_dtype), expert * router.hidden + k);
    for (int64_t token = 0; token < tokens; ++token) {
      logits[token * router.experts + expert] =
          std::inner_product(row.begin(), row.end(), &input[token * router.hidden], 0.0);
    }
  }
  return logits;
}

std::vector<double> scores_of(const Router& router, std::span<const double> logits) {
  std::vector<double> scores(logits.begin(), logits.end());
  for (int expert = 0; router.logit_bias != nullptr && expert < router.experts; ++expert) {
    scores[expert] += router.logit_bias[expert];
  }
  if (router.score == BILLFISH_SOFTMAX) {
    const double largest = *std::max_element(scores.begin(), scores.end());
    for (double& score : scores) score = std::exp(score - largest);
    const double sum = std::accumulate(scores.begin(), scores.end(), 0.0);
    for (double& score : scores) score /= sum;
  } else if (router.score == BILLFISH_SIGMOID) {
    for (double& score : scores) score = 1 / (1 + std::exp(-score));
  } else {
    for (double& score : scores) {
      score = std::sqrt(std::max(score, 0.0) + std::log1p(std::exp(-std::abs(score))));
    }
  }
  return scores;
}

// Best first, with ties to the lower id.
void rank(std::vector<int32_t>& ids, std::span<const double> keys) {
  std::sort(ids.begin(), ids.end(), [&](int32_t left, int32_t right) {
    return keys[left] != keys[right] ? keys[left] > keys[right] : left < right;
  });
}

std::vector<int32_t> first_ids(int count) {
  std::vector<int32_t> ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

std::vector<int32_t> competing_experts(const Router& router, std::span<const double> keys, double& margin) {
  std::vector<int32_t> ids = first_ids(router.experts);
  if (router.groups <= 1 || router.groups_kept >= router.groups) return ids;
  const int64_t size = router.experts / router.groups;
  std::vector<double> merits;
  for (int group = 0; group < router.groups; ++group) {
    std::vector<int32_t> members(ids.begin() + group * size, ids.begin() + (group + 1) * size);
    rank(members, keys);
    merits.push_back(keys[members[0]] +
                     (router.selection_bias != nullptr && size > 1 ? keys[members[1]] : 0));
  }
  std::vector<int32_t> groups = first_ids(router.groups);
  rank(groups, merits);
  margin = std::min(margin, merits[groups[router.groups_kept - 1]] - merits[groups[router.groups_kept]]);
  groups.resize(router.groups_kept);
  std::erase_if(ids, [&](int32_t id) { return std::count(groups.begin(), groups.end(), id / size) == 0; });
  return ids;
}

std::vector<int32_t> best_experts(const Router& router, std::vector<double> keys, double& margin) {
  for (int expert = 0; expert < router.experts; ++expert) {
    if (router.selection_bias != nullptr) keys[expert] += router.selection_bias[expert];
    if (std::isnan(keys[expert])) {
      keys[expert] = std::numeric_limits<float>::lowest();
      margin = 0;
    }
  }
  std::vector<int32_t> ids = competing_experts(router, keys, margin);
  rank(ids, keys);
  for (int place = 1; place <= router.top_k && place < std::ssize(ids); ++place) {
    margin = std::min(margin, keys[ids[place - 1]] - keys[ids[place]]);
  }
  ids.resize(router.top_k, -1);
  return ids;
}

std::vector<int32_t> hashed_experts(const Router& router, int64_t token_id) {
  std::vector<int32_t> ids(router.top_k, -1);
  if (token_id < 0 || token_id >= router.vocabulary) return ids;
  for (int place = 0; place < router.top_k; ++place) {
    const int32_t id = router.hash_table[token_id * router.top_k + place];
    if (id >= 0 && id < router.experts) ids[place] = id;
  }
  return ids;
}

}  // namespace

Routed route(const Router& router, std::span<const double> input, std::span<const int64_t> token_ids) {
  const std::vector<double> logits = logits_of(router, input);
  Routed routed;
  for (int64_t token = 0; token < std::ssize(input) / router.hidden; ++token) {
    const std::vector<double> scores =
        scores_of(router, std::span(logits).subspan(token * router.experts, router.experts));
    double margin = kInfinity;
    const std::vector<int32_t> ids = router.hash_table != nullptr ? hashed_experts(router, token_ids[token])
                                                                  : best_experts(router, scores, margin);
    double sum = 0;
    for (const int32_t id : ids) sum += id < 0 ? 0 : scores[id];
    const double divisor = router.normalize != 0 ? sum + 1e-20 : 1;
    const double scale = router.scale == 0 ? 1 : router.scale;
    for (const int32_t id : ids) {
      routed.choice.ids.push_back(std::max(id, 0));
      routed.choice.weights.push_back(id < 0 ? NAN : scores[id] / divisor * scale);
    }
    routed.margins.push_back(margin);
  }
  return routed;
}

std::vector<float> with_f32_precision(std::span<const uint16_t> bf16) {
  std::vector<float> floats(bf16.size());
  for (size_t i = 0; i < bf16.size(); ++i)
    floats[i] = float_from_bits(uint32_t{bf16[i]} << 16 | static_cast<uint32_t>(i) * 0x9E3779B1U >> 16);
  return floats;
}

}  // namespace billfish::reference

void billfish::ops::Route::samples(select::Samples<Params>& samples) {
  constexpr int kHidden = 256;
  constexpr int kExperts = 24;
  constexpr int kTokens = 19;
  const auto weight = reference::random_normal(kExperts * kHidden, BILLFISH_BF16, 1, 1.0F / 16);
  const auto f32_weight = reference::with_f32_precision(weight);
  for (const int variant : {0, 1, 2, 3}) {
    const DType dtype = variant % 2 == 0 ? BILLFISH_BF16 : BILLFISH_F16;
    const bool is_f32 = variant >= 2;
    const auto input = reference::random_normal(kTokens * kHidden, dtype, 2);
    Router router{.device = samples.device(), .dtype = dtype};
    router.hidden = kHidden;
    router.experts = kExperts;
    router.top_k = 2;
    router.groups = router.groups_kept = 1;
    router.score = dtype == BILLFISH_BF16 ? BILLFISH_SQRT_SOFTPLUS : BILLFISH_SOFTMAX;
    router.normalize = 1;
    router.scale = 1;
    router.weight_dtype = is_f32 ? BILLFISH_F32 : BILLFISH_BF16;
    router.weight = is_f32 ? static_cast<const void*>(f32_weight.data()) : weight.data();
    const reference::Routed expected = reference::route(router, reference::widen(input, dtype));
    router.weight = is_f32 ? static_cast<const void*>(samples.input(f32_weight)) : samples.input(weight);
    Params params{router,
                  {.tokens = kTokens, .input = samples.input(input), .input_stride = kHidden * 2},
                  {.ids = samples.exact_output("ids", expected.choice.ids),
                   .weights = static_cast<float*>(
                       samples.output("weights", BILLFISH_F32, expected.choice.weights, 1e-4))}};
    params.call.workspace = samples.workspace(samples.workspace_bytes(params));
    samples.check(params);
  }
}
