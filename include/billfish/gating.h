/* The activation between an expert's projections, and its gradients, for callers that multiply for
 * themselves.
 *
 * The conventions are billfish.h's. Every pointer is to the memory of the call's device. On a GPU the call is
 * ordered on its stream and never allocates or synchronises. Arrays are dense. Those that have the call's
 * dtype, and the biases, are aligned to 16 bytes on a GPU.
 */
#ifndef BILLFISH_GATING_H
#define BILLFISH_GATING_H

/* NOLINTBEGIN(modernize-*): this header is C. */
#include <billfish/billfish.h>

#ifdef __cplusplus
extern "C" {
#endif

/* output = weight * gating(input + bias), in fp32. A clamp passes a gradient up to and at its limit. */
typedef struct billfish_gating_call {
  size_t struct_size;
  billfish_device device; /* CPU or CUDA */
  void* stream;
  billfish_gating gating; /* these four are as in billfish_experts_shape */
  float limit;
  float slope;
  float up_limit;
  billfish_dtype dtype; /* BF16, F16 or F32 */
  int32_t biases;       /* the rows of `bias` */
  int64_t rows;
  int64_t width;            /* a multiple of 16 */
  const void* input;        /* [rows, gate's width and then up's], or [rows, width] without a gate */
  const float* bias;        /* NULL, or rows like the input's */
  const int32_t* bias_rows; /* [rows]: the bias of each. A number that is no row of `bias` gives NaN. */
  const float* weights;     /* [rows], or NULL for ones */
  void* output;             /* [rows, width], or NULL */

  const void* output_gradient; /* [rows, width]. If it is NULL, the next two are not written. */
  void* input_gradient;        /* like the input, which it may be */
  float* weights_gradient;     /* [rows] */
} billfish_gating_call;

BILLFISH_API billfish_status billfish_apply_gating(const billfish_gating_call* call);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
