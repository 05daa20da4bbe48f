// From a warpgroup's accumulators to stored rows. A lane holds two weight rows for many tokens, so the
// outputs are transposed through shared memory, and each token's share of a row block is stored contiguously.
#pragma once

#include "cuda/pipeline/dispatch.cuh"
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/sm90/shared.cuh"

namespace billfish::cuda::sm90 {

// The shifts and biases of a lane's two rows. They are loaded before the main loop, which hides the latency.
template <typename Packed>
struct RowConstants {
  std::conditional_t<Packed::kRowScales, uint64_t, uint32_t> shifts = 0;  // two RowShifts
  float bias[2] = {};

  RowConstants() = default;
  __device__ __forceinline__ RowConstants(const PackedLayout& layout, const uint8_t* weights, int row) {
    using Two = std::conditional_t<Packed::kRowScales, uint64_t, uint16_t>;
    shifts =
        *reinterpret_cast<const Two*>(weights + layout.shifts_offset + row * int{sizeof(RowShift<Packed>)});
    if (!layout.has_bias) return;
    bias[0] = reinterpret_cast<const float*>(weights + layout.bias_offset)[row];
    bias[1] = reinterpret_cast<const float*>(weights + layout.bias_offset)[row + 1];
  }

  [[nodiscard]] __device__ __forceinline__ float factor(int half, bool fused) const {
    if constexpr (Packed::kRowScales) {
      return float_from_bits(static_cast<uint32_t>(shifts >> 32 * half));
    } else {
      return row_factor(half == 0 ? shifts & 0xFF : shifts >> 8, fused);
    }
  }
};

template <int kTokens, int kStagedTokens, bool kFp8, typename Packed>
class RowBlockWriter {
 public:
  using Staging = OutputStaging<kStagedTokens>;
  static_assert(kTokens % Staging::kBatchTokens == 0);

  __device__ __forceinline__ RowBlockWriter(const GemmArguments& gemm, Staging& staging, int consumer)
      : gemm_(gemm), staging_(staging), consumer_(consumer) {}

  // The first of this lane's two rows in a row block.
  [[nodiscard]] static __device__ __forceinline__ int lane_row(unsigned thread) {
    return row_block_row(static_cast<int>(thread % kWarpgroup / kWarp), static_cast<int>(thread % kWarp / 4),
                         0);
  }

  __device__ __forceinline__ void synchronize() const { ptx::named_barrier_sync(1 + consumer_, kWarpgroup); }

  template <bool kGated>
  __device__ __forceinline__ void write(const float (&acc)[kTokens / 2], const WorkTile<kTokens>& work,
                                        int row_block, const RowConstants<Packed>& constants,
                                        unsigned thread) {
    constexpr int kLaneBytes = kGated ? 2 : 4;
    const int count = work.header.count;
    const int lane_token = static_cast<int>(thread % 4 * 2);
    const bool a8 = kFp8 && !kIsE4m3<Packed> && work.header.a8;
    const float factors[2] = {Packed::kGlobalScale ? work.global_factors[0] : constants.factor(0, a8),
                              Packed::kGlobalScale ? work.global_factors[1] : constants.factor(1, a8)};
    constexpr float kRebias = Packed::kRebias;
    for_each_while<kTokens / Staging::kBatchTokens>([&](auto batch) {
      constexpr int kFirst = decltype(batch)::value * Staging::kBatchTokens;
      // Double-buffered, so one barrier publishes this batch and shows that the previous one has been read.
      buffer_ ^= 1;
      uint8_t* own =
          staging_.buffers[buffer_] + lane_token * kPitch<kGated> + lane_row(thread) / 2 * kLaneBytes;
#pragma unroll
      for (int i = 0; i < Staging::kBatchTokens / 4; ++i) {
        const int token = i / 2 * kTokenGroup + i % 2;
        const float* pair = acc + (kFirst / 2 + i / 2 * 4 + i % 2);
        const float top = fmaf(pair[0] * kRebias, factors[0], constants.bias[0]);
        const float bottom = fmaf(pair[2] * kRebias, factors[1], constants.bias[1]);
        uint8_t* to = own + token * kPitch<kGated>;
        if constexpr (kGated) {
          *reinterpret_cast<uint16_t*>(to) = static_cast<uint16_t>(
              ptx::round_to_pair<BILLFISH_BF16>(apply_gating(gemm_.gating, top, bottom), 0));
        } else {
          const float weight = work.slot_weights[kFirst + token + lane_token];
          *reinterpret_cast<uint32_t*>(to) =
              kFp8 && gemm_.output_dtype == BILLFISH_F16
                  ? ptx::round_to_pair<BILLFISH_F16>(top * weight, bottom * weight)
                  : ptx::round_to_pair<BILLFISH_BF16>(top * weight, bottom * weight);
        }
      }
      synchronize();
      store_batch<kGated>(work.slots + kFirst, count - kFirst, row_block, thread);
      return kFirst + Staging::kBatchTokens < count;
    });
  }

 private:
  template <bool kGated>
  static constexpr int kPitch = kGated ? kRowBlockRows + kChunkBytes : Staging::kRowBytes;

  template <bool kGated>
  __device__ __forceinline__ void store_batch(const int* slots, int count, int row_block,
                                              unsigned thread) const {
    constexpr int kChunkValues = kChunkBytes / 2;
    constexpr int kRowChunks = kRowBlockRows / (kGated ? 2 : 1) / kChunkValues;
    const int chunk = static_cast<int>(thread % kRowChunks);
    const int column = (row_block * kRowChunks + chunk) * kChunkValues;
    // Gated outputs go to the workspace, in aligned whole chunks. Only a format with blocks of 16 k can end
    // them inside a row block.
    if (kGated && Packed::kKMultiple < kRowBlockRows / 2 && 2 * column >= gemm_.layout.rows) return;
    const bool whole =
        kGated || (column + kChunkValues <= gemm_.layout.rows &&
                   (reinterpret_cast<uintptr_t>(gemm_.output) | gemm_.output_stride) % kChunkBytes == 0);
#pragma unroll
    for (int first = 0; first < Staging::kBatchTokens; first += kWarpgroup / kRowChunks) {
      const int token = first + static_cast<int>(thread % kWarpgroup / kRowChunks);
      if (token >= min(count, Staging::kBatchTokens)) break;
      const uint8_t* from = staging_.buffers[buffer_] + token * kPitch<kGated> + chunk * kChunkBytes;
      uint16_t* to = reinterpret_cast<uint16_t*>(gemm_.output + slots[token] * gemm_.output_stride) + column;
      if (whole) {
        *reinterpret_cast<Words4*>(to) = *reinterpret_cast<const Words4*>(from);
      } else {
#pragma unroll 1
        for (int i = 0; i < min(kChunkValues, gemm_.layout.rows - column); ++i) {
          to[i] = reinterpret_cast<const uint16_t*>(from)[i];
        }
      }
    }
  }

  const GemmArguments& gemm_;
  Staging& staging_;
  int consumer_;
  int buffer_ = 0;
};

}  // namespace billfish::cuda::sm90
