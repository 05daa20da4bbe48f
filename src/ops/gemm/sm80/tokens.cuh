// The tokens' way through the mma.sync main loop: by cp.async into a stage, and by ldmatrix to B fragments.
#pragma once

#include "cuda/pipeline/dispatch.cuh"
#include "cuda/pipeline/warp.cuh"
#include "cuda/ptx/gather.cuh"
#include "cuda/ptx/memory.cuh"
#include "ops/gemm/sm80/tiles.hpp"

namespace billfish::cuda::sm80 {

// A k-block is 128 bytes of each token. Token t's chunk c lies at c ^ t % 8, so that ldmatrix's eight rows
// fall in different banks.
template <TileShape kShape>
using StageTokens = Words4[kShape.stage_k_blocks()][kShape.tokens][kSwizzleChunks];

// A lane's accumulators: [MMA atom][group of 8 tokens][fragment register].
template <TileShape kShape>
using WarpAcc = float[kShape.warp_atoms][kShape.tokens / kTokenGroup][4];

// What straight-line code knows of its tile's number of tokens. As constants, these spare the copies of
// absent tokens, and the predicates of present ones.
struct TokenBounds {
  int least;
  int most;
};

template <TileShape kShape>
inline constexpr TokenBounds kAnyTokens{0, kShape.tokens};

// Gathers the tile's input rows. Rows of the stage past the last token keep stale data: one column of an MMA
// affects no other, and those columns are never stored. With kEvenlySpaced, a token's row is a multiple
// of its number, and a thread needs no register for each of its rows.
template <TileShape kShape, bool kEvenlySpaced = false>
class TokenLoader {
 public:
  // Token t has `bytes` bytes at `from` + row_of(t) * `stride`.
  template <typename RowOf>
  __device__ __forceinline__ TokenLoader(const uint8_t* from, uint32_t stride, int bytes, int count,
                                         RowOf row_of, StageTokens<kShape>& first_stage,
                                         int thread = thread_index())
      : stride_(stride) {
    const int chunk = thread % kRowChunks;
    const int first_token = thread / kRowChunks;
    from_ = from + chunk * kChunkBytes;
    if (kEvenlySpaced) from_ += uint64_t{stride} * row_of(first_token);
    left_ = bytes - chunk * kChunkBytes;
    later_tokens_ = count - 1 - first_token;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = first_token + pass * kPassTokens;
      rows_[pass] = kEvenlySpaced ? row_of(pass * kPassTokens) : (token < count ? row_of(token) : -1);
      const int index = (chunk / kSwizzleChunks * kShape.tokens + token) * kSwizzleChunks +
                        (chunk ^ token) % kSwizzleChunks;
      to_[pass] = kPassTokens % 8 == 0 && pass > 0
                      ? to_[0] + pass * kPassTokens * kSwizzleChunks * kChunkBytes
                      : ptx::opaque(ptx::shared_address(first_stage) + index * kChunkBytes);
    }
  }

  // Zero-filled past the end of k, since the weights' zeros would not cancel a stale NaN.
  __device__ __forceinline__ void load_next(uint32_t stage_offset, TokenBounds tokens) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const void* from = ptx::row_address(from_, rows_[pass], stride_);
      if ((pass + 1) * kPassTokens <= tokens.least) {
        ptx::cp_async_zfill(to_[pass] + stage_offset, from, left_ > 0);
      } else if (pass * kPassTokens < tokens.most) {
        ptx::cp_async_unless_negative(kEvenlySpaced ? later_tokens_ - pass * kPassTokens : rows_[pass],
                                      to_[pass] + stage_offset, from, left_ > 0);
      }
    }
    from_ += kRowChunks * kChunkBytes;
    left_ -= kRowChunks * kChunkBytes;
  }

  __device__ __forceinline__ void rewind(int k_blocks) {
    from_ -= k_blocks * kSwizzleChunks * kChunkBytes;
    left_ += k_blocks * kSwizzleChunks * kChunkBytes;
  }

 private:
  static constexpr int kRowChunks = kShape.stage_k_blocks() * kSwizzleChunks;
  static constexpr int kPassTokens = kShape.threads() / kRowChunks;
  static constexpr int kPasses = ceil_div(kShape.tokens, kPassTokens);

  const uint8_t* from_;
  uint32_t stride_;
  int left_;
  int later_tokens_;  // than the thread's first
  int rows_[kPasses];
  uint32_t to_[kPasses];
};

// Reads the MMAs' B fragments from a stage.
template <TileShape kShape>
class TokenReader {
 public:
  // `first_k_block` is the warp's own in stage 0.
  __device__ __forceinline__ TokenReader(const Words4 (&first_k_block)[kShape.tokens][kSwizzleChunks],
                                         int lane) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      addresses_[half] =
          ptx::opaque(ptx::shared_address(&first_k_block[lane % 8][(half * 4 + lane / 8) ^ lane % 8]));
    }
  }

  // Half of a k-block, which serves two MMAs.
  __device__ __forceinline__ void load(uint32_t (&tokens)[4], uint32_t stage_offset, int k_block, int group,
                                       int half) const {
    const int row = k_block * kShape.tokens + group * kTokenGroup;
    ptx::ldmatrix_x4(tokens, addresses_[half] + stage_offset + row * kSwizzleChunks * kChunkBytes);
  }

 private:
  uint32_t addresses_[2];
};

// The same for wide tiles. ptxas issues all the MMAs of 16 k before any of the next, so fragments of 32 k
// would all stay in registers meanwhile.
template <TileShape kShape>
class GroupPairReader {
 public:
  __device__ __forceinline__ GroupPairReader(const Words4 (&first_k_block)[kShape.tokens][kSwizzleChunks],
                                             int lane) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      addresses_[step] = ptx::opaque(ptx::shared_address(
          &first_k_block[lane % 8 + lane / 16 * 8][(2 * step + lane / 8 % 2) ^ lane % 8]));
    }
  }

  // A quarter of a k-block, for an even group and the next.
  __device__ __forceinline__ void load(uint32_t (&tokens)[4], uint32_t stage_offset, int k_block, int group,
                                       int step) const {
    static_assert(kShape.tokens % (2 * kTokenGroup) == 0);
    const int row = k_block * kShape.tokens + group * kTokenGroup;
    ptx::ldmatrix_x4(tokens, addresses_[step] + stage_offset + row * kSwizzleChunks * kChunkBytes);
  }

 private:
  uint32_t addresses_[4];
};

// Calls `body` with a constant number of token groups: `groups`, or one more. Each has straight-line code,
// in which ptxas overlaps loads, dequantising and MMAs. Wide tiles seldom have few tokens, so their narrower
// half goes in steps of two.
template <TileShape kShape, typename Body>
__device__ __forceinline__ void with_groups(int groups, Body body) {
  constexpr int kGroups = kShape.tokens / kTokenGroup;
  constexpr int kPaired = kGroups <= 8 ? 0 : (kShape.every_width ? kGroups / 4 * 2 : kGroups);
  constexpr int kPairs = kPaired / 2;
  with_width<1, kGroups - kPairs>(groups > kPaired ? groups - kPairs : (groups + 1) / 2, [&](auto index) {
    constexpr int kIndex = decltype(index)::value;
    body(std::integral_constant<int, kIndex + std::min(kIndex, kPairs)>{});
  });
}

}  // namespace billfish::cuda::sm80
