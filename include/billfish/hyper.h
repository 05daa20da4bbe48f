/* DeepSeek-V4's hyper-connections: all that lies between one sublayer's output and the next one's input.
 *
 * The conventions are billfish.h's. Every pointer is to the memory of the call's device, and a stride of 0
 * means dense. On a GPU a call is ordered on its stream and never allocates or synchronises, so CUDA graphs
 * can capture it. BF16 arrays, their strides, `fn` and `norm` are aligned to 16 bytes on a GPU, and so are
 * `post`, `comb` and those of the update. On the CPU they are aligned to an element. No output may overlap
 * another array.
 */
#ifndef BILLFISH_HYPER_H
#define BILLFISH_HYPER_H

/* NOLINTBEGIN(modernize-*): this header is C. */
#include <billfish/billfish.h>

#ifdef __cplusplus
extern "C" {
#endif

/* For each token, whose four streams are X, in float32:
 *
 *   1. If there is an update, X[j] becomes bf16(update_post[j] y + sum_i update_comb[i][j] X[i]).
 *   2. m = fn X / sqrt(mean(X^2) + norm_eps), with X flattened.
 *   3. pre = sigmoid(scale[0] m[0:4] + base[0:4]) + eps, and post = 2 sigmoid(scale[1] m[4:8] + base[4:8]).
 *   4. comb = scale[2] m[8:24] + base[8:24], as 4 x 4. Each row gets a softmax, and eps is added. Each column
 *      is divided by its sum plus eps. Then, iterations - 1 times, so is each row and again each column.
 *   5. x = bf16(sum_i pre[i] X[i]). With `norm`, x becomes bf16(norm x / sqrt(mean(x^2) + norm_eps)).
 *
 * The head's `fn` has only the four rows of pre, and one scale. It writes no post or comb. */
typedef struct billfish_hyper_call {
  size_t struct_size;
  billfish_device device; /* CPU or CUDA */
  void* stream;
  const char* backend; /* "cpu", "sm80", a tile such as "sm80/128", or NULL for the fastest */
  int64_t tokens;
  int64_t width;          /* of a stream: a multiple of 8, at most 2^18 */
  const void* streams;    /* BF16 [tokens, 4, width] */
  int64_t streams_stride; /* between tokens */

  /* The update: the sublayer before's output, and what its own call wrote. Without y, none is used. */
  const void* y; /* NULL, or BF16 [tokens, width] */
  int64_t y_stride;
  const float* update_post; /* [tokens, 4] */
  const float* update_comb; /* [tokens, 4, 4] */
  void* updated;            /* BF16 [tokens, 4, width]: receives the streams after step 1 */
  int64_t updated_stride;

  const float* fn;           /* [features, 4 * width] */
  const float* scale;        /* [3], or [1] for the head */
  const float* base;         /* [features] */
  const void* norm;          /* NULL, or [width] */
  billfish_dtype norm_dtype; /* BF16, F16 or F32 */
  int32_t features;          /* 24, or 4 for the head */
  float eps;                 /* from 1e-12 to 0.5. DeepSeek-V4 has 1e-6. */
  float norm_eps;            /* from 0 to 0.5. DeepSeek-V4 has 1e-6. */
  int64_t iterations;        /* from 1 to 1000. DeepSeek-V4 has 20. */

  void* x; /* BF16 [tokens, width] */
  int64_t x_stride;
  float* post; /* [tokens, 4] */
  float* comb; /* [tokens, 4, 4] */

  void* workspace; /* aligned to 256 bytes; its contents do not matter */
  size_t workspace_bytes;
} billfish_hyper_call;

/* It reads only `device`, `tokens` and `width`. The size is also enough for fewer tokens. */
BILLFISH_API billfish_status billfish_hyper_workspace_bytes(const billfish_hyper_call* call, size_t* bytes);

BILLFISH_API billfish_status billfish_hyper_connect(const billfish_hyper_call* call);

/* Step 1 alone, with the same bits. It ignores the fields from `fn` on. */
BILLFISH_API billfish_status billfish_hyper_merge(const billfish_hyper_call* call);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
