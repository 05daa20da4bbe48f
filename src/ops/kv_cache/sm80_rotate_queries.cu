// billfish_rotate_queries. A warp takes 512 values of one token: an attention head, or four of the indexer's
// heads. Each lane has two fragments of 8 values, 256 apart. Warps are independent, so there is no barrier.
// The values are loaded last, since ptxas may delay a load that comes after them until they have arrived.
#include "cuda/runtime/launch.cuh"
#include "ops/kv_cache/fragments.cuh"

namespace billfish::cuda::rotate_queries {
namespace {

using namespace fragments;

constexpr int kWarps = 4;
constexpr int kValues = 8;
constexpr int kHalf = kWarp * kValues;
constexpr int kIndexHeadsOfWarp = 2 * kHalf / IndexKeys::kSize;
static_assert(2 * kHalf == Keys::kSize);

struct Arguments : RotateQueriesParams {
  uint32_t warps_of_token;
  float weight_factor;
};

__device__ __forceinline__ void rotate_head(const Arguments& params, int64_t token, int head) {
  const int column = lane_index() * kValues;
  const uint8_t* from =
      row_at(params.queries, token, params.queries_stride) + 2 * (head * Keys::kSize + column);
  const Rotation<kValues> rotation(params.rotations, token, kHalf + column, Keys::kSize);
  const Vector<4> pairs[2] = {load_words<4>(from), load_words<4>(from + 2 * kHalf)};

  Fragment<kValues> values[2];
  widen<BILLFISH_BF16>(pairs[0], values[0]);
  widen<BILLFISH_BF16>(pairs[1], values[1]);
  const float factor = kv_cache::inverse_rms(
      sum_of_warp(sum_of_squares(values[0]) + sum_of_squares(values[1])), Keys::kSize, params.eps);
#pragma unroll
  for (int i = 0; i < 2 * kValues; ++i) values[i / kValues][i % kValues] *= factor;
  round_to_bf16(values[1]);
  rotation.apply(values[1]);

  uint8_t* to = static_cast<uint8_t*>(params.rotated_queries) +
                2 * ((token * params.heads + head) * Keys::kSize + column);
  to_bf16(values[0]).store(to);
  to_bf16(values[1]).store(to + 2 * kHalf);
}

// Half a warp has a head in each of its two fragments. Spare lanes repeat the last head, for the shuffles.
__device__ __forceinline__ void quantize_index_heads(const Arguments& params, int64_t token, int first_head) {
  constexpr int kSize = IndexKeys::kSize;
  const int column = lane_index() * kValues % kSize;
  const auto head_of = [&](int half) { return first_head + (half * kHalf + lane_index() * kValues) / kSize; };
  const auto clamped = [&](int half) { return min(head_of(half), params.index_heads - 1); };
  // The first two lanes of each half of the warp scale its two heads' weights.
  const int weighed = column / kValues % 2;
  const uint8_t* weights = row_at(params.index_weights, token, params.index_weights_stride);
  const bool is_wide = params.index_weights_dtype == BILLFISH_F32;
  uint32_t weight_bits = 0;
  if (is_wide) weight_bits = reinterpret_cast<const uint32_t*>(weights)[clamped(weighed)];
  if (!is_wide) weight_bits = reinterpret_cast<const uint16_t*>(weights)[clamped(weighed)];
  const Rotation<kValues> rotation(params.rotations, token, column, kSize);
  const uint8_t* heads = row_at(params.index_queries, token, params.index_queries_stride) + 2 * column;
  const Vector<4> pairs[2] = {load_words<4>(heads + 2 * kSize * clamped(0)),
                              load_words<4>(heads + 2 * kSize * clamped(1))};
  const float weight = float_from_bits(weight_bits << (is_wide ? 0 : 16)) * params.weight_factor;

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Fragment<kValues> values;
    widen<BILLFISH_BF16>(pairs[half], values);
    rotation.apply(values);
    const Quantized<kValues, kSize> quantized(to_bf16(values));
    if (head_of(half) >= params.index_heads) continue;
    const int64_t place = token * params.index_heads + head_of(half);
    quantized.codes.store(static_cast<uint8_t*>(params.quantized_index_queries) + place * kSize + column);
    if (column == half * kValues)
      params.scaled_index_weights[place] = weight * kv_cache::scale_of(quantized.scale_byte);
  }
}

__global__ void __launch_bounds__(kWarps* kWarp)
    rotate_queries_kernel(const __grid_constant__ Arguments params) {
  const uint32_t warp = blockIdx.x * kWarps + threadIdx.x / kWarp;
  const uint32_t token = warp / params.warps_of_token;
  const auto part = uniform(static_cast<int>(warp % params.warps_of_token));
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (token >= params.tokens) return;
  if (part < params.heads) return rotate_head(params, token, part);
  quantize_index_heads(params, token, (part - params.heads) * kIndexHeadsOfWarp);
}

}  // namespace
}  // namespace billfish::cuda::rotate_queries

void billfish::cuda::launch_rotate_queries(const Stream& stream, size_t /*tile*/,
                                           const RotateQueriesParams& params) {
  using namespace rotate_queries;
  const uint32_t warps_of_token = params.heads + ceil_div(params.index_heads, kIndexHeadsOfWarp);
  const Grid grid{.blocks = ceil_div(params.tokens * warps_of_token, kWarps), .threads = kWarps * kWarp};
  launch<rotate_queries_kernel>(
      stream, grid, Arguments{params, warps_of_token, kv_cache::index_weight_factor(params.index_heads)});
}
