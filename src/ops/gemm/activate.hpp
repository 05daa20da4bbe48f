// The activation function as a kernel of its own, for what the GEMMs' epilogues do not have. Each branch in
// an epilogue is unrolled over all accumulators, in every tile and format, so they have only the SwiGLUs.
#pragma once

#include "ops/gemm/arguments.hpp"

namespace billfish::cuda {

struct ActivateParams {
  int rows;  // 0 if there is nothing to do
  int width;
  bool applies;  // the function. Otherwise the GEMM has, and the rows are only scaled or change their type
  Activation activation;
  uint16_t* input;   // [rows, width], or twice as wide if gate and up lie in turn
  uint16_t* output;  // may be the input, if that is as wide
  DType input_dtype;
  DType output_dtype;

  [[nodiscard]] BILLFISH_HOST_DEVICE bool has_pairs() const {
    return applies && has_gate(activation.function);
  }
};

// Multiplies the shared expert's rows by sigmoid(input . weight).
struct SharedGate {
  const uint8_t* weights;  // one row of plain bf16, prepared, after its header. Null without a gate
  uint64_t layout_hash;
  const uint8_t* input;
  int64_t input_stride;
  int hidden;
  DType dtype;
};

struct ActivateArguments {
  ActivateParams routed;  // its rows are slots
  ActivateParams shared;
  Routing routing;
  int experts;
  bool weights_on_input;
  SharedGate gate;
  int* arrivals;  // if not null, it zeroes these counters of the fused sum, as a gated GEMM would
  int arrival_count;
};

// It follows a GEMM of the same call.
void launch_activate(const Stream& stream, const ActivateArguments& arguments);

}  // namespace billfish::cuda
