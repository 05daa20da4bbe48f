// Cuts a MoE layer for one rank.
#include <algorithm>

#include "checkpoint/stored_moe.hpp"

namespace billfish::checkpoint {
namespace {

int width_multiple(const StoredExpert& expert) {
  return std::max(k_multiple(expert.up.encoding), k_multiple(expert.down.encoding));
}

// A run of an expert's gate and up rows, and of its down columns. It is in whole groups of the format,
// rounded up, as engines cut gpt-oss. The last ranks get what is left.
Span span_for(const StoredExpert& expert, int64_t rank, int64_t ranks) {
  const int64_t width = expert.up.rows.count;
  const int64_t each = round_up(ceil_div(width, ranks), width_multiple(expert));
  const int64_t first = std::min(rank * each, width);
  return {first, std::min(each, width - first)};
}

void cut(StoredExpert& expert, Span span) {
  Encoding& up = expert.up.encoding;
  Encoding& down = expert.down.encoding;
  const bool same_blocks = up.format == down.format && format_info(up).variable_rows &&
                           up.block_rows == down.block_rows && up.block_k == down.block_k;
  expert.up = expert.up.with_rows(span);
  expert.down = expert.down.with_columns(span);
  // Blocks have so few scales that keeping one encoding for the whole expert costs nothing.
  if (same_blocks) up = down = {up.format, up.block_rows, down.block_k};
  if (!expert.gate) return;
  expert.gate = expert.gate->with_rows(span);
  expert.gate->encoding = up;
}

void keep_own_experts(StoredMoe& layer, const billfish_share& share) {
  const int64_t experts = layer.shape.experts;
  if (share.expert_ranks > experts) {
    fail(BILLFISH_INVALID_ARGUMENT, "share.expert_ranks is {}, but the layer has {} experts",
         share.expert_ranks, experts);
  }
  const int64_t first = experts * share.expert_rank / share.expert_ranks;
  const int64_t end = experts * (share.expert_rank + 1) / share.expert_ranks;
  layer.experts.erase(layer.experts.begin() + end, layer.experts.end());
  layer.experts.erase(layer.experts.begin(), layer.experts.begin() + first);
  layer.first_expert = static_cast<int>(first);
  layer.shape.experts = static_cast<int>(end - first);
}

void cut_routed(StoredMoe& layer, const billfish_share& share) {
  ExpertsShape& shape = layer.shape;
  const StoredExpert& first = layer.experts.front();
  // Every rank refuses, so that none waits for another.
  if (span_for(first, share.tensor_ranks - 1, share.tensor_ranks).count == 0) {
    fail(BILLFISH_INVALID_ARGUMENT,
         "share.tensor_ranks is {}, but a width of {} in groups of {} leaves the last rank nothing",
         share.tensor_ranks, shape.width, width_multiple(first));
  }
  const Span span = span_for(first, share.tensor_rank, share.tensor_ranks);
  shape.width = span.count;
  if (share.tensor_rank != 0) shape.down_bias = 0;
  for (StoredExpert& expert : layer.experts) {
    cut(expert, span);
    if (shape.down_bias == 0) expert.down.bias = {};
  }
}

// Among all the ranks, since every token needs it.
void cut_shared(StoredMoe& layer, const billfish_share& share) {
  if (!layer.shared) return;
  const Span span =
      span_for(*layer.shared, int64_t{share.expert_rank} * share.tensor_ranks + share.tensor_rank,
               int64_t{share.expert_ranks} * share.tensor_ranks);
  layer.shape.shared_width = span.count;
  if (span.count > 0) return cut(*layer.shared, span);
  layer.shared.reset();
  layer.shared_gate.reset();
  layer.shape.shared_gate = 0;
  layer.shape.shared_limit = 0;
}

}  // namespace

// Every rank has the latent projections and the shared expert's gate whole: the output is linear in what they
// are applied to.
StoredMoe part_for(StoredMoe layer, const billfish_share& share) {
  keep_own_experts(layer, share);
  cut_routed(layer, share);
  cut_shared(layer, share);
  layer.describe_encodings();
  return layer;
}

}  // namespace billfish::checkpoint
