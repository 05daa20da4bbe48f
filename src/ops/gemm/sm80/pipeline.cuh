// The shared memory of the mma.sync kernel for prepared weights, and the cp.async loaders that fill it.
#pragma once

#include "ops/gemm/sm80/mainloop.cuh"

namespace billfish::cuda::sm80 {

// A k-block is 128 bytes of each token: 64 k of 16-bit activations, or 128 k of 8-bit ones.
template <typename Packed>
inline constexpr int kPackedPerKBlock = kDequantsToA8<Packed> ? 2 : 1;

template <TileShape kShape, typename Packed>
inline constexpr int kPackedPerStage = kShape.stage_k_blocks() * kPackedPerKBlock<Packed>;

template <TileShape kShape, typename Packed>
struct A16Stage {
  alignas(128) StageTokens<kShape> tokens;
  Packed weights[kShape.row_blocks][kPackedPerStage<kShape, Packed>];
};

template <TileShape kShape, typename Packed>
struct A8Stage : A16Stage<kShape, Packed> {
  float token_scales[kShape.stage_k_blocks()][kShape.tokens];
};

template <TileShape kShape, typename Packed>
using Stage = std::conditional_t<kIsA8<Packed>, A8Stage<kShape, Packed>, A16Stage<kShape, Packed>>;

// What the epilogue needs, and the main loop has no registers for.
struct TilePlace {
  // In a persistent CTA, each of a tile's row blocks follows its own in the tile before, so that a thread's
  // copies are one stream. This is where the stream would start if the matrix had rows enough.
  [[nodiscard]] __device__ __forceinline__ int stream_start(int tile_row_block) const {
    return first_row_block + tile_row_block * tiles;
  }

  // A stream that would pass the last row block starts earlier, and what it repeats counts as past the end.
  template <TileShape kShape>
  [[nodiscard]] __device__ __forceinline__ int weight_row(int tile_row, int row_blocks) const {
    if (kShape.most_tiles == 1) return first_row_block * kRowBlockRows + tile_row;
    const int start = stream_start(tile_row / kRowBlockRows);
    const int row_block = min(start, row_blocks - tiles) + tile;
    return (row_block < start ? row_blocks : row_block) * kRowBlockRows + tile_row % kRowBlockRows;
  }

  int first_row_block;
  int count;  // of tokens
  int split;
  int tiles;  // that the CTA takes
  int tile = 0;
};

template <TileShape kShape, typename Packed>
struct SharedStorage {
  static constexpr int kRows = kShape.row_blocks * kRowBlockRows;
  static constexpr uint32_t kStageBytes = sizeof(Stage<kShape, Packed>);
  static constexpr StageCounts kStages =
      kShape.stage_counts(kStageBytes, kRows*(4 + sizeof(RowShift<Packed>)) + kShape.tokens * 8 + 96);
  using Loop = MainLoop<kShape, kStageBytes, kPackedPerStage<kShape, Packed>, kStages.fewest, kStages.most>;

  static constexpr size_t bytes(bool has_most_stages) {
    return sizeof(SharedStorage) - (has_most_stages ? 0 : (kStages.most - kStages.fewest) * kStageBytes);
  }

  alignas(16) float bias[kRows];
  alignas(16) RowShift<Packed> shifts[kRows];
  HeaderPrefix header;
  Trailer trailer;  // only its first 16 bytes are loaded
  int arrived;
  TilePlace place;
  const uint8_t* weights;  // for a persistent CTA's next tile
  int slots[kShape.tokens];
  float slot_weights[kShape.tokens];
  union {
    Stage<kShape, Packed> stages[kStages.most];
    WarpSums<kShape> warp_sums;
  };
};

// A row block's packed blocks are contiguous in memory, and its share of the threads copies them unchanged.
template <TileShape kShape, typename Packed>
class WeightLoader {
 public:
  __device__ __forceinline__ WeightLoader(const PackedLayout& layout, const uint8_t* weights,
                                          const TilePlace& place, int first_step,
                                          Stage<kShape, Packed>& first_stage, bool read_once)
      : policy_(kHasPolicy ? ptx::cache_policy(uniform(read_once) != 0) : 0) {
    const int row_block = thread_index() / kRowBlockThreads;
    const int offset = thread_index() % kRowBlockThreads * kChunkBytes;
    const int row_block_bytes = layout.steps * static_cast<int>(sizeof(Packed));
    // A row block past the last repeats another, and is never stored.
    from_ = weights +
            int64_t{min(place.stream_start(row_block), layout.row_blocks - place.tiles)} * row_block_bytes +
            (first_step * static_cast<int>(sizeof(Packed)) + offset);
    to_ = ptx::opaque(ptx::shared_address(first_stage.weights[row_block]) + offset);
    offset_ = offset;
  }

  // `packed_left` packed blocks of each row block remain. If they do not fill the stage, the rest is zeroed.
  __device__ __forceinline__ void load_next(uint32_t stage_offset, int packed_left) {
    if constexpr (kShape.copies == Copies::kMidway) {
      const int left = packed_left * static_cast<int>(sizeof(Packed)) - offset_;
      for_each_pass([&](int offset) {
        ptx::cp_async_zfill(to_ + stage_offset + offset, from_ + offset,
                            kPackedPerStage<kShape, Packed> == 1 ? packed_left > 0 : offset < left);
      });
    } else if (kPackedPerStage<kShape, Packed> == 1 || packed_left >= kPackedPerStage<kShape, Packed>) {
      for_each_pass([&](int offset) {
        if constexpr (kHasPolicy) {
          ptx::cp_async(to_ + stage_offset, offset, from_ + offset, policy_);
        } else {
          ptx::cp_async(to_ + stage_offset + offset, from_ + offset);
        }
      });
    } else {
      const int left = packed_left * static_cast<int>(sizeof(Packed)) - offset_;
      for_each_pass([&](int offset) {
        ptx::cp_async_zfill(to_ + stage_offset + offset, from_ + offset, offset < left);
      });
    }
    from_ += kStageBytes;
  }

 private:
  static constexpr bool kHasPolicy = kShape.tokens <= 40;  // wider tiles are not memory-bound
  static constexpr int kRowBlockThreads = kShape.threads() / kShape.row_blocks;
  static constexpr int kPassBytes = kRowBlockThreads * kChunkBytes;
  static constexpr int kStageBytes = kPackedPerStage<kShape, Packed> * sizeof(Packed);

  template <typename Copy>
  __device__ __forceinline__ void for_each_pass(Copy copy) const {
#pragma unroll
    for (int offset = 0; offset < kStageBytes; offset += kPassBytes) {
      if (offset + kPassBytes <= kStageBytes || offset + offset_ < kStageBytes) copy(offset);
    }
  }

  uint64_t policy_;
  const uint8_t* from_;
  uint32_t to_;
  int offset_;
};

// Gathers A8's token scales, a thread for each token. Past the end of k they repeat the last, finite one.
template <TileShape kShape, typename Packed>
class ScaleLoader {
 public:
  __device__ __forceinline__ ScaleLoader(const GemmArguments& gemm, int slot, int first_step)
      : from_(kIsA8<Packed> && slot >= 0 ? gemm.quantized.scale(slot / gemm.slots_per_input_row,
                                                                first_step / kPackedPerKBlock<Packed>)
                                         : nullptr) {}

  __device__ __forceinline__ void load_next(const GemmArguments& gemm, Stage<kShape, Packed>& first_stage,
                                            uint32_t stage_offset, int packed_left) {
    if constexpr (kIsA8<Packed>) {
      static_assert(kShape.tokens <= kShape.threads());
      if (from_ == nullptr) return;
#pragma unroll
      for (int k_block = 0; k_block < kShape.stage_k_blocks(); ++k_block) {
        ptx::cp_async_word(
            ptx::shared_address(first_stage.token_scales[k_block] + thread_index()) + stage_offset, from_);
        from_ += packed_left > (k_block + 1) * kPackedPerKBlock<Packed> ? gemm.quantized.scale_group_step : 0;
      }
    }
  }

 private:
  const float* from_;
};

// Starts copying the expert's header and trailer, and the shifts and biases of the CTA's rows, so that the
// epilogue waits for no load.
template <TileShape kShape, typename Packed>
__device__ __forceinline__ void load_row_constants(const GemmArguments& gemm, const uint8_t* weights,
                                                   const TilePlace& place,
                                                   SharedStorage<kShape, Packed>& shared, int thread) {
  const PackedLayout& layout = gemm.layout;
  const int offset = thread * kChunkBytes;
  static_assert(offsetof(Trailer, global_scales) <= kChunkBytes);
  if (thread == 0) {
    ptx::cp_async(ptx::shared_address(&shared.header), &header_of(gemm, weights));
    if (Packed::kGlobalScale || kIsA8<Packed>)
      ptx::cp_async(ptx::shared_address(&shared.trailer), &trailer_of(layout, weights));
  }
  const auto copy = [&](const auto& to, size_t array_offset) {
    constexpr int kBytes = sizeof(to[0]);
    const int row = place.weight_row<kShape>(offset / kBytes, layout.row_blocks);
    if (offset < static_cast<int>(sizeof(to)) && row < layout.row_blocks * kRowBlockRows)
      ptx::cp_async(ptx::shared_address(to) + offset, weights + array_offset + row * kBytes);
  };
  if (!Packed::kGlobalScale) copy(shared.shifts, layout.shifts_offset);
  if (layout.has_bias) copy(shared.bias, layout.bias_offset);
}

}  // namespace billfish::cuda::sm80
