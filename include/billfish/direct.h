/* Products of tensors that are read as they lie, with nothing prepared. DeepGEMM's API is built on these.
 *
 * The conventions are billfish.h's. Every pointer is to the memory of the call's device, and a stride of 0
 * means dense unless it is a scale's. On a GPU these calls are ordered on their stream and never allocate or
 * synchronise, so CUDA graphs can capture them. They do not refuse data: a NaN reaches the outputs that it
 * belongs to. No index in device memory can cause an access out of bounds.
 */
#ifndef BILLFISH_DIRECT_H
#define BILLFISH_DIRECT_H

/* NOLINTBEGIN(modernize-*): this header is C. */
#include <billfish/billfish.h>

/* clang-format off */
#ifdef __cplusplus
extern "C" {
enum billfish_grouping : int32_t {
#else
typedef int32_t billfish_grouping;
enum {
#endif
  /* Each group has its own `m` rows of input and output. `layout` is NULL, or [groups] counts of the rows
   * that are not padding. */
  BILLFISH_GROUPS_STACKED = 0,
  /* The groups share `m` rows. `layout` is [m], each row's group. Any other number marks padding. */
  BILLFISH_GROUPS_BY_ROW = 1,
  /* The same, but `layout` is [groups], the row at which each ends, in order. The next starts at the following multiple
   * of `row_alignment`. */
  BILLFISH_GROUPS_BY_END = 2
};
/* clang-format on */

/* Rows of k values. On a GPU each starts at a multiple of 16 bytes. */
typedef struct billfish_operand {
  size_t struct_size;
  const void* values;
  int64_t stride;
  int64_t group_stride;
  /* Block FP8, MXFP4 (weights only) or plain bf16. A block has any number of rows, and 32 or 128 columns. */
  billfish_encoding encoding;
  /* Scales are read as aligned 32-bit words: one F32, or the E8M0 of four consecutive blocks of a row.
   * An F32 scale of MXFP4 is rounded to bf16, which keeps a power of two. */
  billfish_dtype scales_dtype;
  const void* scales;
  int64_t scales_row_stride;  /* from one row of blocks to the next */
  int64_t scales_word_stride; /* along k */
  int64_t scales_group_stride;
} billfish_operand;

/* output = input * transpose(weights) + addend, with each row through the weights of its group. Sums are
 * fp32. With an FP8 input, "sm90" sums up to 128 products in the FP8 tensor core, which keeps about 14 bits.
 * It gives NaN where fp32 overflows before the input's and the weight's scales have both been applied.
 * With MXFP4 weights it may rescale four of the input's blocks of 32 to the largest of their scales, which
 * moves no value by more than 2^-10 of its block's largest. Whether it does depends on the rest of the call.
 * The others multiply an FP8 input by its scales and round it to bf16, which is exact for powers of two. */
typedef struct billfish_gemm_call {
  size_t struct_size;
  billfish_device device; /* CPU or CUDA */
  void* stream;
  const char* backend; /* "cpu", "sm80", "sm90", or NULL for the fastest that takes the call */
  int64_t m;
  int64_t n;
  int64_t k;      /* a multiple of 32 */
  int32_t groups; /* 0 means 1 */
  billfish_grouping grouping;
  const int32_t* layout;
  int32_t row_alignment; /* with BILLFISH_GROUPS_BY_END only */
  int32_t expected_rows; /* about how many a group has, or 0. It only chooses the kernel */
  void* output;          /* rows of n, aligned to an element */
  int64_t output_stride;
  int64_t output_group_stride;
  const void* addend;          /* NULL, or laid out as the output, which it may be */
  billfish_dtype output_dtype; /* BF16 or F32 */
  /* Non-zero zeroes the output's padding rows if groups are given by row, and those between an end and the
   * next start if by end. Other padding rows are not written. */
  int32_t zero_gaps;
  void* workspace; /* aligned to 16 bytes */
  size_t workspace_bytes;
} billfish_gemm_call;

/* It reads through no pointer, so the operands need only their encodings. For a GPU, and without a `layout`,
 * it includes up to 32 MiB in which "sm80" may split k. A call that lacks them is slower, and adds in
 * another order. */
BILLFISH_API billfish_status billfish_gemm_workspace_bytes(const billfish_gemm_call* call,
                                                           const billfish_operand* input,
                                                           const billfish_operand* weights, size_t* bytes);

BILLFISH_API billfish_status billfish_gemm(const billfish_gemm_call* call, const billfish_operand* input,
                                           const billfish_operand* weights);

/* What a hyper-connection needs before its norm: input * transpose(weights), and each row's sum of squares.
 * Each split takes a part of k, and the caller adds them up. A GPU keeps 16 bits of each weight's
 * significand, and may give a NaN for a product that is infinite. */
typedef struct billfish_prenorm_call {
  size_t struct_size;
  billfish_device device;
  void* stream;
  int64_t m;
  int64_t n;
  int64_t k;         /* a multiple of 32 */
  int64_t splits;    /* 0 means 1 */
  const void* input; /* BF16 [m, k]. On a GPU its rows, and the weights', start at multiples of 16 bytes */
  int64_t input_stride;
  const float* weights; /* [n, k] */
  int64_t weights_stride;
  float* output;  /* [splits, m, n] */
  float* squares; /* [splits, m] */
} billfish_prenorm_call;

BILLFISH_API billfish_status billfish_prenorm_gemm(const billfish_prenorm_call* call);

/* The logits by which sparse attention's indexer chooses keys:
 * key_scale[j] * (the sum over heads h of weight[i, h] * max(0, query[i, h] . key[j])). */
typedef struct billfish_indexer_call {
  size_t struct_size;
  billfish_device device;
  void* stream;
  int64_t queries;
  int32_t heads;            /* at most 64 */
  int32_t head_size;        /* a multiple of 16, and at most 128 */
  const void* query_values; /* E4M3 [queries, heads, head_size]. On a GPU, aligned to 16 bytes */
  const void* weights;      /* [queries, heads] */
  int64_t weights_stride;
  billfish_dtype weights_dtype; /* F32 or BF16 */
  billfish_dtype logits_dtype;  /* F32 or BF16 */

  /* Keys lie in pages. Without a table there is one page, which all queries share. */
  const void* key_values;  /* E4M3 [page_keys, head_size] in each page. On a GPU, aligned to 16 bytes */
  const float* key_scales; /* [page_keys] in each page */
  int64_t page_stride;     /* of both */
  int64_t pages;
  int64_t page_keys; /* with a table, a multiple of 16 */
  /* Row i / queries_per_row lists the pages of query i. A page that does not exist gives logits of -inf. */
  const int32_t* table;
  int64_t table_stride;
  int32_t table_pages;
  int32_t queries_per_row; /* 0 means 1 */

  /* Query i has logits for the keys from starts[i], or 0 if that is NULL, to before ends[i]. */
  const int32_t* starts;
  const int32_t* ends;
  void* logits; /* [queries, columns] */
  int64_t logits_stride;
  int64_t columns;
  int32_t from_start;  /* non-zero puts key j in column j - starts[i], and not in column j */
  int32_t fill;        /* non-zero sets the other columns to -inf; otherwise they are not written */
  const char* backend; /* as a GEMM's. "sm90" keeps about 14 bits of each dot product */
} billfish_indexer_call;

BILLFISH_API billfish_status billfish_indexer_logits(const billfish_indexer_call* call);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
