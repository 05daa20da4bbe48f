// The order in which every tile adds up a logit, so that a token's logits do not depend on the batch.
//
// K is cut into eight parts of whole blocks of 32. A part's blocks are added in order, and then the parts.
// Experts are the MMA's M, and tokens its N. The order within a block is free, so a lane has eight
// neighbouring values of each operand, as two fragments. An F32 weight is three BF16 terms, each with its own
// MMAs.
#pragma once

#include <type_traits>

#include "cuda/pipeline/arithmetic.cuh"
#include "cuda/pipeline/global.cuh"
#include "ops/router/op.hpp"

namespace billfish::cuda::router {

inline constexpr int kParts = 8;

struct LogitsArguments {
  const uint16_t* weight;  // two for each F32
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

// A lane's eight F32 weights.
struct F32Weights {
  // Each term is the upper half of what the terms before it leave. Three hold all 24 bits, and none
  // overflows.
  __device__ __forceinline__ void split_pair(int pair, uint32_t (&terms)[3]) const {
    uint32_t rests[2] = {halves[pair / 2].word[pair % 2 * 2], halves[pair / 2].word[pair % 2 * 2 + 1]};
#pragma unroll
    for (uint32_t& term : terms) {
      term = ptx::permute_bytes(rests[0], rests[1], 0x7632);
#pragma unroll
      for (uint32_t& rest : rests)
        rest = float_bits(float_from_bits(rest) - float_from_bits(rest & 0xFFFF0000U));
    }
  }

  Vector<4> halves[2];
};

template <DType kWeight>
using LaneWeights = std::conditional_t<kWeight == BILLFISH_F32, F32Weights, Vector<4>>;

// The smallest terms go first, since an MMA cuts its addends to the precision of the largest.
template <DType kType>
__device__ __forceinline__ void add_block(float (&acc)[4], const F32Weights& top, const F32Weights& bottom,
                                          const Vector<4>& input) {
  uint32_t terms[8][3];
#pragma unroll
  for (int i = 0; i < 8; ++i) (i % 2 == 0 ? top : bottom).split_pair(i / 2, terms[i]);
  float products[4] = {};
#pragma unroll
  for (int term = 2; term >= 0; --term) {
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      multiply_by_bf16<kType>(products,
                              {terms[i][term], terms[i + 1][term], terms[i + 2][term], terms[i + 3][term]},
                              input.word[i / 2], input.word[i / 2 + 1]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) acc[i] += products[i];
}

// Calls body<dtype, weight_dtype>().
template <typename Body>
void with_dtypes(const Router& router, Body body) {
  const auto with_input = [&]<DType kWeight>() {
    if (router.dtype == BILLFISH_BF16) return body.template operator()<BILLFISH_BF16, kWeight>();
    body.template operator()<BILLFISH_F16, kWeight>();
  };
  if (router.weight_dtype == BILLFISH_F32) return with_input.template operator()<BILLFISH_F32>();
  with_input.template operator()<BILLFISH_BF16>();
}

void launch_staged_logits(const Stream& stream, size_t tile, const Router& router,
                          const LogitsArguments& arguments);

}  // namespace billfish::cuda::router
