// The order in which every tile adds up a logit, so that a token's logits do not depend on the batch.
//
// K is cut into eight parts of whole blocks of 32. A part's blocks are added in order, and then the parts.
// Experts are the MMA's M, and tokens its N. The order within a block is free, so a lane has eight
// neighbouring values of each operand, as two fragments.
#pragma once

#include "cuda/pipeline/arithmetic.cuh"
#include "cuda/pipeline/global.cuh"
#include "ops/router/op.hpp"

namespace billfish::cuda::router {

inline constexpr int kParts = 8;

struct LogitsArguments {
  const uint16_t* weight;
  const uint8_t* input;
  int64_t input_stride;
  int hidden;
  int experts;
  int tokens;
  float* logits;  // [tokens, experts]
};

// An even number, so that parts are whole cache lines. The last parts may be short or empty.
__device__ __forceinline__ int blocks_in_part(int hidden) { return ceil_div(hidden, kParts * 64) * 2; }

// Each block of 32 k starts from zero accumulators, so that its MMAs need not wait for the previous block's.
template <DType kType>
__device__ __forceinline__ void add_block(float (&acc)[4], const Vector<4>& top, const Vector<4>& bottom,
                                          const Vector<4>& input) {
  float products[4] = {};
#pragma unroll
  for (int word = 0; word < 4; word += 2) {
    multiply_by_bf16<kType>(products,
                            {top.word[word], bottom.word[word], top.word[word + 1], bottom.word[word + 1]},
                            input.word[word], input.word[word + 1]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) acc[i] += products[i];
}

void launch_staged_logits(const Stream& stream, size_t tile, DType dtype, const LogitsArguments& arguments);

}  // namespace billfish::cuda::router
