/* DeepSeek-V4's sparse attention: each row of queries attends to its own list of keys.
 *
 * A head has 512 values. All heads share each key, and a key is also its value.
 *
 * The conventions are billfish.h's. Every array is in the memory of the call's device, strides are in bytes,
 * and a stride of 0 means dense. On a GPU the call is ordered on its stream and never allocates or
 * synchronises, so CUDA graphs can capture it. No number in device memory can cause an access out of bounds.
 */
#ifndef BILLFISH_ATTENTION_H
#define BILLFISH_ATTENTION_H

/* NOLINTBEGIN(modernize-*): this header is C. */
#include <billfish/billfish.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A cache, and the entries of it that each row attends to.
 *
 * Entry number n is entry n % P of page n / P, where P is `page_entries`. With a table, n / P is a block of
 * the row's sequence, and the table gives its page. A number, sequence, block or page that is negative or out
 * of range names no key. Entries that a row does not name are never read for it, and may hold anything. */
typedef struct billfish_keys {
  size_t struct_size;
  const void* cache; /* aligned to 16 bytes, as is its stride */

  /* BF16: entry i of a page is 512 values at byte 1024 i.
   * E4M3: it is 448 e4m3 values and then 64 in BF16, at byte 576 i. At byte 576 P + 8 i it has an e8m0 scale
   * for each 64 of the e4m3 values, and a byte of padding. A GPU reads e4m3's NaN as 480. */
  billfish_dtype dtype;
  int32_t page_entries; /* from 1 to 2^20 */
  int64_t pages;
  int64_t page_stride;

  /* With `indices`, a row has the numbers that are listed before its length. A number that is listed twice
   * counts twice. Without, it has `length` consecutive numbers from its start. Time follows the lengths. */
  const int32_t* indices; /* NULL, or [rows, width] */
  int64_t width;
  int64_t indices_stride;
  const int32_t* lengths; /* [rows], or NULL for 2^31 - 1, which is all */
  const int32_t* starts;  /* [rows], or NULL for 0. It must be NULL with `indices`. */

  const int32_t* table; /* NULL, or [table_sequences, table_blocks] */
  int64_t table_sequences;
  int64_t table_blocks;
  int64_t table_stride;
} billfish_keys;

/* With a[n] = scale * dot(query, key[n]) over the row's keys from all sources, a head's output is
 *
 *     sum(exp(a[n]) * key[n]) / (sum(exp(a[n])) + exp(sink))
 *
 * Sums are in fp32. A GPU rounds the exponentials of the numerator to BF16. A row with no keys gives zeros.
 * The same call gives the same bits every time. */
typedef struct billfish_sparse_attention_call {
  size_t struct_size;
  billfish_device device; /* CPU or CUDA */
  void* stream;
  const char* backend; /* "cpu", "sm80", a tile such as "sm80/64x16", or NULL for the fastest */
  int64_t rows;
  int32_t heads; /* from 1 to 1024 */
  float scale;
  const void* queries; /* BF16 [rows, heads * 512], aligned to 16 bytes, as is its stride */
  int64_t queries_stride;

  const billfish_keys* keys; /* in host memory */
  int32_t key_sources;       /* the length of `keys`: 1 or 2 */

  /* How many parts each row's keys are split into, up to 32, or 0 to let the library choose. With a named
   * tile and a fixed number, a row's bits do not depend on the rest of its batch. */
  int32_t splits;

  const int32_t* sequences; /* [rows]: each row's row of the tables. NULL for its own number. */
  const float* sinks;       /* [heads], unscaled, or NULL. -inf does nothing, and +inf gives zeros. */

  /* NULL, or [rows, 64]: 32 cosines and then 32 sines. Pair i of the last 64 values of each head's output is
   * turned back by angle i, before it is rounded. This is the inverse of RoPE. */
  const float* rotations;
  int64_t rotations_stride;

  void* output; /* as `queries` */
  int64_t output_stride;
  float* lse;        /* NULL, or [rows, heads]: log(sum(exp(a[n]))), without the sink. +inf with no keys. */
  float* max_logits; /* NULL, or [rows, heads]: max(a[n]). -inf with no keys. */

  void* workspace; /* aligned to 16 bytes */
  size_t workspace_bytes;
} billfish_sparse_attention_call;

/* It reads `keys`, and of other pointers only whether `indices` and `table` are NULL. With `splits` at 0, the
 * answer is under 26 MB. */
BILLFISH_API billfish_status
billfish_sparse_attention_workspace_bytes(const billfish_sparse_attention_call* call, size_t* bytes);

BILLFISH_API billfish_status billfish_sparse_attention(const billfish_sparse_attention_call* call);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
