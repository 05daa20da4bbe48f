// billfish_store_keys. A CTA of four warps takes one token. Each thread has 4 values of the key and kVectors
// times 8 of the latent, and issues all of its loads at once. The one barrier follows the warps' two sums of
// squares.
#include "cuda/runtime/launch.cuh"
#include "ops/kv_cache/fragments.cuh"

namespace billfish::cuda::store_keys {
namespace {

using namespace fragments;

constexpr int kThreads = kEntryThreads<Keys>;
constexpr int kWarps = kThreads / kWarp;
constexpr int kLatentValues = 8;
constexpr int kVectorColumns = kThreads * kLatentValues;
static_assert(StoreKeysParams::kMaxLatent == 2 * kVectorColumns);

template <int kVectors>
__global__ void __launch_bounds__(kThreads)
    store_keys_kernel(const __grid_constant__ StoreKeysParams params) {
  __shared__ float squares[2][kWarps];
  const int64_t token = block_index();
  const int column = thread_index() * kEntryValues;
  const auto latent_column = [](int vector) {
    return vector * kVectorColumns + thread_index() * kLatentValues;
  };
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  // The rows come last, since ptxas may delay a load that follows them until they have arrived.
  Loaded<kEntryValues> key_norm;
  key_norm.load(params.key_norm, column, params.key_norm_dtype);
  const Rotation<kEntryValues> rotation(params.rotations, token, column, Keys::kSize);
  const int slot = params.slots[token];
  const int extra_slot = params.extra_slots == nullptr ? -1 : params.extra_slots[token];
  const auto key_pairs = load_words<2>(row_at(params.keys, token, params.keys_stride) + 2 * column);
  Loaded<kLatentValues> latent_norm[kVectors];
  Vector<4> latent_pairs[kVectors] = {};
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    if (latent_column(i) >= params.latent_size) continue;
    latent_norm[i].load(params.latent_norm, latent_column(i), params.latent_norm_dtype);
    latent_pairs[i] =
        load_words<4>(row_at(params.latent, token, params.latent_stride) + 2 * latent_column(i));
  }

  Fragment<kEntryValues> key;
  Fragment<kLatentValues> latent[kVectors];
  widen<BILLFISH_BF16>(key_pairs, key);
  float sums[2] = {sum_of_squares(key), 0};
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    widen<BILLFISH_BF16>(latent_pairs[i], latent[i]);
    sums[1] += sum_of_squares(latent[i]);
  }
#pragma unroll
  for (float& sum : sums) sum = sum_of_warp(sum);
  if (lane_index() < 2) squares[lane_index()][thread_index() / kWarp] = lane_index() == 0 ? sums[0] : sums[1];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 2; ++i) sums[i] = (squares[i][0] + squares[i][1]) + (squares[i][2] + squares[i][3]);

#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    if (latent_column(i) >= params.latent_size) continue;
    apply_norm(latent[i], kv_cache::inverse_rms(sums[1], params.latent_size, params.eps), latent_norm[i],
               params.latent_norm_dtype);
    to_bf16(latent[i]).store(static_cast<uint8_t*>(params.normed_latent) +
                             2 * (token * params.latent_size + latent_column(i)));
  }
  apply_norm(key, kv_cache::inverse_rms(sums[0], Keys::kSize, params.eps), key_norm, params.key_norm_dtype);
  const EntryPart<Keys> part(key, rotation);
  part.store(kv_cache::destination_of_slot(params.cache, slot), column);
  part.store(kv_cache::destination_of_slot(params.extra_cache, extra_slot), column);
}

}  // namespace
}  // namespace billfish::cuda::store_keys

void billfish::cuda::launch_store_keys(const Stream& stream, size_t /*tile*/, const StoreKeysParams& params) {
  using namespace store_keys;
  const Grid grid{.blocks = params.tokens, .threads = kThreads};
  if (params.latent_size <= kVectorColumns) return launch<store_keys_kernel<1>>(stream, grid, params);
  launch<store_keys_kernel<2>>(stream, grid, params);
}
