// The grouped wgmma kernel's shared memory: operand stages, work tiles, and the mbarriers of both.
#pragma once

#include <algorithm>
#include <cstddef>

#include "cuda/pipeline/stages.cuh"
#include "ops/gemm/sm90/tiles.hpp"

namespace billfish::cuda::sm90 {

inline constexpr int kGatherThreads = 2 * kWarp;
inline constexpr int kWorkStages = 2;

// A k-block is 128 bytes of each token: 64 k of bf16, or 128 k of e4m3.
template <typename Packed>
constexpr int packed_blocks_per_stage(const TileShape& shape, bool a8) {
  return shape.k_blocks * (a8 ? kSwizzleBytes / kPackedK<Packed> : 1);
}

// A range of one expert's row blocks, for one tile of tokens. Consumers divide it, pass by pass.
struct WorkHeader {
  const uint8_t* weights;
  int first_row_block;
  int end_row_block;
  int count;   // of tokens; 0 tells the CTA to exit
  int stages;  // in each pass
  uint32_t input_stride;
  bool a8;
  bool read_once;
  bool correlated_signs;  // see packing/signs.cuh. Written last, and valid at work.full
  uint8_t scale_types;    // the trailer's, and likewise
};

// The order of a work tile's input row numbers. A gather thread copies one chunk of the same token in every
// group of 8, so the numbers that it needs for a round of groups are side by side, for one load.
template <int kTokens>
struct GatherOrder {
  static constexpr int kRoundTokens = kTokens % 32 == 0 ? 32 : 16;
  static constexpr int kRoundGroups = kRoundTokens / kTokenGroup;
  static_assert(kTokens % kRoundTokens == 0 && kGatherThreads == kTokenGroup * kSwizzleChunks);

  static constexpr int index(unsigned token) {
    return token / kRoundTokens * kRoundTokens + token % kTokenGroup * kRoundGroups +
           token % kRoundTokens / kTokenGroup;
  }
};

template <int kTokens>
struct WorkTile {
  WorkHeader header;
  alignas(16) int input_rows[kTokens];  // in GatherOrder
  int slots[kTokens];
  alignas(8) float slot_weights[kTokens];
  float global_factors[2];  // for NVFP4; the widest tile has no registers to hold them
};

// A consumer transposes its outputs through these, kTokens tokens at a time.
template <int kTokens>
struct OutputStaging {
  static constexpr int kBatchTokens = kTokens;
  static constexpr int kRowBytes = kRowBlockRows * 2 + kChunkBytes;  // padded against bank conflicts

  alignas(16) uint8_t buffers[2][kBatchTokens * kRowBytes];
};

// Block FP8's scales for a stage. The weights' lie apart from their codes, which wgmma needs aligned.
template <TileShape kShape>
struct alignas(16) Fp8Scales {
  float weights[kShape.row_blocks()][kShape.k_blocks][2][2][4];  // as in PackedE4m3
  float tokens[kShape.k_blocks][kShape.tokens];                  // by scale_index()
};

// A8 MXFP4's scales for a stage. Those of the weights stay inside their packed blocks.
template <TileShape kShape>
struct alignas(16) TokenScales {
  float tokens[kShape.k_blocks][kShape.tokens];  // by scale_index()
};

template <TileShape kShape, bool kFp8, typename Packed>
struct SharedStorage {
  struct NoScales {};
  using Scales = std::conditional_t<kIsE4m3<Packed>, Fp8Scales<kShape>,
                                    std::conditional_t<kFp8, TokenScales<kShape>, NoScales>>;

  static constexpr int kPackedBytes = kIsE4m3<Packed> ? sizeof(PackedE4m3::codes) : sizeof(Packed);
  static constexpr int kTokenStageBytes = kShape.k_blocks * kShape.tokens * kSwizzleBytes;
  static constexpr int kRowBlockStageBytes = packed_blocks_per_stage<Packed>(kShape, kFp8) * kPackedBytes;
  static constexpr int kWeightStageBytes = kShape.row_blocks() * kRowBlockStageBytes;
  static constexpr int kStages = (kShape.shared_bytes() - kWorkStages * sizeof(WorkTile<kShape.tokens>) -
                                  kShape.consumers * sizeof(OutputStaging<kShape.staged_tokens>) - 64) /
                                 (kTokenStageBytes + kWeightStageBytes + sizeof(Scales) + 16);

  // [k-block][token][128 bytes], in the 128-byte swizzle.
  alignas(1024) uint8_t tokens[kStages][kTokenStageBytes];
  alignas(16) uint8_t weights[kStages][kShape.row_blocks()][kRowBlockStageBytes];
  OutputStaging<kShape.staged_tokens> staging[kShape.consumers];
  WorkTile<kShape.tokens> work_tiles[kWorkStages];

  StageBarriers<kStages> stage;
  uint64_t header_full[kWorkStages];  // the work tile's header is written, so weights can start
  uint64_t slots_full[kWorkStages];   // so are its slots, so tokens can start
  StageBarriers<kWorkStages> work;    // full once the expert's header and trailer have been read too
  int arrived;
  Scales scales[kStages];

  __device__ __forceinline__ void initialize_barriers() {
    const int i = thread_index();
    if (i < kStages) stage.initialize(i, 1 + kGatherThreads, kShape.consumers * kWarpgroup);
    if (i < kWorkStages) {
      ptx::mbarrier_init(ptx::shared_address(header_full + i), 1);
      ptx::mbarrier_init(ptx::shared_address(slots_full + i), kWarp);
      work.initialize(i, kWarp, kShape.threads() - kWarp);
    }
    ptx::fence_async_proxy();
  }
};

template <typename Shared>
__device__ __forceinline__ Barriers work_header_full(const SharedAddresses<Shared>& addresses) {
  return {addresses.at(offsetof(Shared, header_full))};
}

template <typename Shared>
__device__ __forceinline__ Barriers work_slots_full(const SharedAddresses<Shared>& addresses) {
  return {addresses.at(offsetof(Shared, slots_full))};
}

}  // namespace billfish::cuda::sm90
