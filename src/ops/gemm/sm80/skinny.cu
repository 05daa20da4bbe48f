// The GEMM on prepared weights for products so small that tiles of whole row blocks would leave most SMs
// idle, such as one token through a tensor-parallel rank's projections. It takes bf16 activations.
//
// Tile:     one MMA atom (16 weight rows) of one expert by 8 tokens, over all of k.
// Warps:    warp w takes packed blocks w, w + 16, and so on. It copies its atom's part of each, and the
//           tokens' matching columns, into stages of its own. Warp 0 adds up the warps' sums, in order.
// Barriers: in the main loop only cp.async waits and __syncwarp(), and one __syncthreads() before the sum.
//           Under Pdl::kInput, the first weights load before pdl_wait(), and the tokens after.
#include "cuda/pipeline/global.cuh"
#include "cuda/runtime/launch.cuh"
#include "formats/int4/dequant.cuh"
#include "formats/mxfp4/dequant.cuh"
#include "formats/mxfp8/dequant.cuh"
#include "formats/nvfp4/dequant.cuh"
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/sm80/pipeline.cuh"
#include "ops/gemm/sum.cuh"
#include "ops/gemm/token_tiles.cuh"

namespace billfish::cuda::sm80 {
namespace skinny {

constexpr int kThreads = kSkinnyShape.k_warps * kWarp;
constexpr int kStages = kSkinnyShape.stages;

template <typename Packed>
struct WarpStage {
  alignas(128) Words4 tokens[kTokenGroup][kSwizzleChunks];  // swizzled as in A16Stage
  Words4 codes[sizeof(Packed::codes[0]) / kChunkBytes];
  Words4 scales[sizeof(Packed::scales) / kChunkBytes];  // of all four atoms, which is little
};

template <typename Packed>
struct Shared {
  WarpStage<Packed> stages[kSkinnyShape.k_warps][kStages];
  alignas(16) float sums[kSkinnyShape.k_warps][kWarp][4];
  HeaderPrefix header;
};

// Fills a warp's stages. Rows past the last token keep stale data, whose products are never stored.
template <typename Packed>
class Loader {
 public:
  __device__ __forceinline__ Loader(const GemmArguments& gemm, const TileFinder& tile,
                                    const Packed* row_block, int atom)
      : gemm_(gemm), row_block_(row_block), atom_(atom) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = token_of(pass);
      rows_[pass] = token < tile.count() ? tile.slot(token) / gemm.slots_per_input_row : -1;
    }
  }

  __device__ __forceinline__ void load_weights(WarpStage<Packed>& stage, int step) const {
    if (step >= gemm_.layout.steps) return;
    const auto* codes = reinterpret_cast<const Words4*>(row_block_[step].codes[atom_]);
    const auto* scales = reinterpret_cast<const Words4*>(row_block_[step].scales);
    const int lane = lane_index();
#pragma unroll
    for (int first = 0; first < static_cast<int>(sizeof(stage.codes) / kChunkBytes); first += kWarp)
      ptx::cp_async(ptx::shared_address(stage.codes + first + lane), codes + first + lane);
    if (lane < static_cast<int>(sizeof(stage.scales) / kChunkBytes))
      ptx::cp_async(ptx::shared_address(stage.scales + lane), scales + lane);
  }

  // Zero-filled past the end of k, since the weights' zeros would not cancel a stale NaN.
  __device__ __forceinline__ void load_tokens(WarpStage<Packed>& stage, int step) const {
    if (step >= gemm_.layout.steps) return;
    const int chunk = lane_index() % kSwizzleChunks;
    const int offset = (step * kSwizzleChunks + chunk) * kChunkBytes;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (rows_[pass] < 0) continue;
      ptx::cp_async_zfill(ptx::shared_address(&stage.tokens[token_of(pass)][chunk ^ token_of(pass)]),
                          gemm_.input + int64_t{rows_[pass]} * gemm_.input_stride + offset,
                          offset < gemm_.k * 2);
    }
  }

 private:
  static constexpr int kPassTokens = kWarp / kSwizzleChunks;
  static constexpr int kPasses = kTokenGroup / kPassTokens;

  static __device__ __forceinline__ int token_of(int pass) {
    return pass * kPassTokens + lane_index() / kSwizzleChunks;
  }

  const GemmArguments& gemm_;
  const Packed* row_block_;
  int atom_;
  int rows_[kPasses];
};

// Finishes the two consecutive weight rows that a lane holds, for its two tokens. It is constructed before
// the main loop, which hides its loads.
template <typename Packed>
class Finisher {
 public:
  __device__ __forceinline__ Finisher(const GemmArguments& gemm, const TileFinder& tile,
                                      const uint8_t* weights, int row)
      : gemm_(gemm), row_(row) {
    const auto* bias = reinterpret_cast<const float*>(weights + gemm.layout.bias_offset);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if constexpr (Packed::kGlobalScale) {
        shifts_[i] = trailer_of(gemm.layout, weights).global_factors[i];
      } else {
        shifts_[i] = *reinterpret_cast<const Shift*>(
            &weights[gemm.layout.shifts_offset + row * kShiftBytes + i * kShiftBytes]);
      }
      bias_[i] = gemm.layout.has_bias ? bias[row + i] : 0.0F;
      const int token = lane_index() % 4 * 2 + i;
      slots_[i] = token < tile.count() && row < gemm.layout.rows ? tile.slot(token) : -1;
    }
  }

  // `acc` is an MMA's fragment: [row][token].
  __device__ __forceinline__ void store(const float (&acc)[4], const HeaderPrefix& header) const {
    const bool prepared = header.is_for(gemm_.layout_hash);
#pragma unroll
    for (int token = 0; token < 2; ++token) {
      const int slot = slots_[token];
      if (slot < 0) continue;
      const auto value = [&](int i) {
        // A global scale may be any float, so merging it with the rebias could overflow.
        const float sum = acc[2 * i + token] * (Packed::kGlobalScale ? Packed::kRebias : 1);
        return fmaf(sum, factor(shifts_[i]), prepared ? bias_[i] : NAN);
      };
      auto* output = reinterpret_cast<uint16_t*>(gemm_.output + slot * gemm_.output_stride);
      if (gemm_.gated) {
        const float gated = apply_gating(gemm_.gating, value(0), value(1));
        output[row_ / 2] = static_cast<uint16_t>(ptx::round_to_pair<BILLFISH_BF16>(gated, 0));
        continue;
      }
      const float weight = gemm_.weighted ? weight_of_slot(gemm_.routing, slot) : 1.0F;
      const uint32_t pair = ptx::round_to_pair<BILLFISH_BF16>(value(0) * weight, value(1) * weight);
      output[row_] = static_cast<uint16_t>(pair);
      if (row_ + 1 < gemm_.layout.rows) output[row_ + 1] = static_cast<uint16_t>(pair >> 16);
    }
  }

 private:
  using Shift = std::conditional_t<Packed::kGlobalScale, float, RowShift<Packed>>;
  static constexpr int kShiftBytes = sizeof(Shift);

  static __device__ __forceinline__ float factor(float row_scale) { return row_scale; }
  static __device__ __forceinline__ float factor(uint8_t shift) {
    return row_factor(shift, false) * Packed::kRebias;
  }

  const GemmArguments& gemm_;
  int row_;
  Shift shifts_[2];
  float bias_[2];
  int slots_[2];
};

// A warp's part of k.
template <typename Dequant>
__device__ __forceinline__ void multiply(const GemmArguments& gemm,
                                         const Loader<typename Dequant::Packed>& loader,
                                         WarpStage<typename Dequant::Packed> (&stages)[kStages], int atom,
                                         uint32_t scale_types, float (&acc)[4]) {
  constexpr int kStride = kSkinnyShape.k_warps;
  const int first_step = warp_index();
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage)
    loader.load_weights(stages[stage], first_step + stage * kStride);
  if (gemm.pdl == Pdl::kInput) {
    ptx::pdl_wait();
    ptx::pdl_fence_and_launch_dependents();
  }
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage) {
    loader.load_tokens(stages[stage], first_step + stage * kStride);
    ptx::cp_async_commit();
  }

  Dequant dequant(LoneAtom{ptx::shared_address(stages[0].codes), ptx::shared_address(stages[0].scales)}, atom,
                  lane_index());
  if constexpr (Dequant::Packed::kTypedScales) dequant.use_scale_types(scale_types);
  const TokenReader<kSkinnyShape> reader(stages[0].tokens, lane_index());
  int stage = 0;
#pragma unroll 1
  for (int step = first_step; step < gemm.layout.steps; step += kStride) {
    ptx::cp_async_wait<kStages - 1>();
    __syncwarp();
    const uint32_t offset = stage * sizeof(stages[0]);
    dequant.load(offset);
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      dequant.load_block(block);
      if constexpr (Dequant::kScalesAccumulators) dequant.load_factors(block);
      Fragment weights[2];
      dequant.dequantize(0, weights);
      uint32_t tokens[4];
      reader.load(tokens, offset, 0, 0, block);
      float sums[4] = {};
#pragma unroll
      for (int i = 0; i < 2; ++i) ptx::mma<BILLFISH_BF16>(sums, weights[i], tokens[2 * i], tokens[2 * i + 1]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (Dequant::kScalesAccumulators) {
          acc[i] = fmaf(sums[i], dequant.factor(0, i / 2), acc[i]);
        } else {
          acc[i] += sums[i];
        }
      }
    }
    __syncwarp();
    loader.load_weights(stages[stage], step + kStages * kStride);
    loader.load_tokens(stages[stage], step + kStages * kStride);
    ptx::cp_async_commit();
    stage = (stage + 1) % kStages;
  }
}

template <typename Dequant>
__global__ void __launch_bounds__(kThreads, kSkinnyShape.min_blocks)
    skinny_kernel(const __grid_constant__ GemmArguments gemm) {
  using Packed = typename Dequant::Packed;
  prefetch_share(gemm.prefetch);
  if (gemm.pdl == Pdl::kEverything) ptx::pdl_wait();
  if (gemm.pdl != Pdl::kInput) ptx::pdl_fence_and_launch_dependents();
  if (gemm.arrivals != nullptr && block_index() == 0) clear_arrivals(gemm, thread_index(), kThreads);

  const int atoms = gemm.layout.row_blocks * kRowBlockAtoms;
  const int row_block = block_index() % atoms / kRowBlockAtoms;
  const int atom = block_index() % kRowBlockAtoms;
  const TileFinder tile(gemm, block_index() / atoms, kTokenGroup);
  if (tile.count() == 0) {
    if (block_index() != 0) return;
    ptx::pdl_wait();
    return ptx::pdl_fence_and_launch_dependents();
  }

  auto& shared = ptx::shared_storage<Shared<Packed>>();
  const uint8_t* weights = gemm.weights + gemm.expert_bytes * tile.expert();
  const Loader<Packed> loader(
      gemm, tile, reinterpret_cast<const Packed*>(weights) + int64_t{row_block} * gemm.layout.steps, atom);
  const Finisher<Packed> finisher(gemm, tile, weights,
                                  row_block * kRowBlockRows + row_block_row(atom, lane_index() / 4, 0));
  // It arrives with the first stage.
  if (thread_index() == 0) ptx::cp_async(ptx::shared_address(&shared.header), &header_of(gemm, weights));
  const int warp = warp_index();
  float acc[4] = {};
  const uint32_t scale_types = Packed::kTypedScales ? trailer_of(gemm.layout, weights).scale_types : 0;
  multiply<Dequant>(gemm, loader, shared.stages[warp], atom, scale_types, acc);

#pragma unroll
  for (int i = 0; i < 4; ++i) shared.sums[warp][lane_index()][i] = acc[i];
  __syncthreads();
  if (warp == 0) {
#pragma unroll
    for (int other = 1; other < kSkinnyShape.k_warps; ++other) {
#pragma unroll
      for (int i = 0; i < 4; ++i) acc[i] += shared.sums[other][lane_index()][i];
    }
    finisher.store(acc, shared.header);
  }
  if (gemm.pdl == Pdl::kNothing && block_index() == 0) ptx::pdl_wait();
}

}  // namespace skinny

template <billfish_format kFormat>
void launch_skinny(const Stream& stream, size_t /*tile*/, const GemmArguments& gemm) {
  constexpr size_t kSharedBytes = sizeof(skinny::Shared<PackedFor<kFormat>>);
  static_assert(kSharedBytes <= kSharedLimit);
  const int64_t blocks = int64_t{gemm.tile_count} * gemm.layout.row_blocks * kRowBlockAtoms;
  launch<skinny::skinny_kernel<DequantFor<kFormat, BILLFISH_BF16, 1>>>(
      stream, {blocks, skinny::kThreads, kSharedBytes}, gemm);
}

template void launch_skinny<BILLFISH_MXFP4>(const Stream&, size_t, const GemmArguments&);
template void launch_skinny<BILLFISH_NVFP4>(const Stream&, size_t, const GemmArguments&);
template void launch_skinny<BILLFISH_FP8_BLOCK>(const Stream&, size_t, const GemmArguments&);
template void launch_skinny<BILLFISH_INT4>(const Stream&, size_t, const GemmArguments&);
template void launch_skinny<BILLFISH_MXFP8>(const Stream&, size_t, const GemmArguments&);

}  // namespace billfish::cuda::sm80
