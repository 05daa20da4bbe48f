// Rows of activations to e4m3, for folded weights.
//
// A row has one scale, a power of two. As e4m3 is a floating-point format, values within 2^14 of the row's
// largest round exactly as they would under a scale for each 128 channels, and no GEMM has to rescale its
// sums.
#pragma once

#include "cuda/dependence.hpp"
#include "cuda/queue.hpp"
#include "layer/call.hpp"

namespace billfish::cuda {

struct QuantizedRows {
  uint8_t* values;  // in the order of folded_position(), and padded with zeros to whole slabs
  float* scales;
  uint32_t stride;
};

struct QuantizeArguments {
  const uint8_t* input;
  int64_t input_stride;
  int rows;
  int k;
  QuantizedRows output;
  uint16_t* bf16_copy;  // [rows, k], wanted for fp16 input
  // If `experts` is not 0, rows are slots. They round as if weighted, as in DeepSeek-V4's reference.
  Routing routing;
  int experts;
  Prefetch prefetch;
};

void launch_quantize(const Queue& queue, DType dtype, const QuantizeArguments& arguments);

}  // namespace billfish::cuda
