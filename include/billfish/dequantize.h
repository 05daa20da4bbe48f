/* Weights as plain floats: from a published matrix, or from a layer's prepared copy.
 *
 * The conventions are billfish.h's. Every pointer but `matrix` is to the memory of the call's device. On a
 * GPU the calls are ordered on their stream and never allocate or synchronise.
 *
 * A weight is its value times its scales, in fp32, rounded to `dtype`. Outputs are dense, and on a GPU
 * aligned to 16 bytes.
 */
#ifndef BILLFISH_DEQUANTIZE_H
#define BILLFISH_DEQUANTIZE_H

/* NOLINTBEGIN(modernize-*): this header is C. */
#include <billfish/billfish.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct billfish_dequantize_call {
  size_t struct_size;
  billfish_device device; /* CPU or CUDA */
  void* stream;
  billfish_encoding encoding; /* a block has any number of rows, and a multiple of 8 columns */
  billfish_dtype dtype;       /* BF16, F16 or F32 */
  /* Its k is a multiple of 8, and on a GPU its rows are aligned to 8 values. Its bias is not read. */
  const billfish_matrix* matrix;
  void* output; /* [features, k] */
} billfish_dequantize_call;

BILLFISH_API billfish_status billfish_dequantize(const billfish_dequantize_call* call);

/* One projection of a few experts, or of a part whose number is below 0, or a linear layer's weight. Its rows
 * are its features or, where it has a gate, all of the gate's and then all of the up's. */
typedef struct billfish_layer_dequantize_call {
  size_t struct_size;
  const void* storage; /* the prepared weights, or NULL for the layer's own */
  void* stream;
  int32_t first; /* these two are as in billfish_experts_prepare. A linear layer is expert 0. */
  int32_t count;
  /* NULL, or the `count` routed experts to take, with `first` = 0. The CPU refuses a number that is no
   * expert, and storage that is not prepared. A GPU gives NaN for them. */
  const int32_t* experts;
  int32_t projection;   /* 1 is an expert's down projection, and 0 any other */
  billfish_dtype dtype; /* BF16, F16 or F32 */
  int64_t first_column; /* a multiple of 128 */
  int64_t columns;      /* a multiple of 128 or all that are left, which 0 means too */
  void* output;         /* [count, rows, columns] */
  size_t output_bytes;
  float* bias; /* NULL, or [count, rows]. It is zero where the projection has none. */
} billfish_layer_dequantize_call;

BILLFISH_API billfish_status billfish_layer_dequantize(const billfish_layer* layer,
                                                       const billfish_layer_dequantize_call* call);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
