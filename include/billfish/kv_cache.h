/* What DeepSeek-V4's attention does to its queries and keys before it attends: norms, RoPE, the compressors,
 * and the writes to paged FP8 caches. docs/kv-cache.md has the formulas and the layouts.
 *
 * The conventions are billfish.h's. Every array is in the memory of the call's device, and a stride of 0
 * means dense. On a GPU, rows of values and weights are aligned to 16 bytes. There a call is one launch on
 * its stream and never allocates or synchronises, so CUDA graphs can capture it. No number in device memory
 * can cause an access out of bounds.
 *
 * `rotations` are F32 [tokens, 64]: a row's 32 cosines, and then its 32 sines. RoPE turns the adjacent pairs
 * of a head's last 64 values by them. Sums are F32, and the result of each norm and RoPE is rounded to BF16.
 */
#ifndef BILLFISH_KV_CACHE_H
#define BILLFISH_KV_CACHE_H

/* NOLINTBEGIN(modernize-*): this header is C. */
#include <billfish/billfish.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A page has each entry's values, and then each entry's scales. A slot is page * page_entries + entry.
 *
 *   keys         448 E4M3 and 64 BF16 values; 7 E8M0 scales, one for each 64 E4M3 values, and a zero byte
 *   index keys   128 E4M3 values; one F32 scale
 *
 * A scale is the least power of two that is at least max(the greatest magnitude, 1e-4) / 448. An infinity
 * becomes NaN in E4M3. Pages are aligned to the size of an entry's scales. */
typedef struct billfish_paged_cache {
  void* data;
  int64_t pages;
  int64_t page_entries;
  int64_t page_stride;
} billfish_paged_cache;

/* Writes RoPE(norm(key)) of each token to its slot, and norms the queries' latent in the same launch. A slot
 * that is negative or past the cache is skipped. Tokens must not share a slot. */
typedef struct billfish_store_keys_call {
  size_t struct_size;
  billfish_device device; /* CPU or CUDA */
  void* stream;
  const char* backend; /* "cpu", "sm80", or NULL for the fastest */
  int64_t tokens;
  float eps;                     /* positive, and added to each mean square */
  billfish_dtype key_norm_dtype; /* BF16, F16 or F32 */
  const void* key_norm;          /* [512] */
  const void* keys;              /* BF16 [tokens, 512] */
  int64_t keys_stride;
  const float* rotations;
  billfish_paged_cache cache;
  const int32_t* slots; /* [tokens] */

  /* If extra_slots is not NULL, keys are also written to a second cache. */
  billfish_paged_cache extra_cache;
  const int32_t* extra_slots;

  /* If latent_size is not 0, normed_latent gets norm(latent). */
  int32_t latent_size;              /* a multiple of 8, up to 2048 */
  billfish_dtype latent_norm_dtype; /* BF16, F16 or F32 */
  const void* latent_norm;          /* [latent_size] */
  const void* latent;               /* BF16 [tokens, latent_size] */
  int64_t latent_stride;
  void* normed_latent; /* the same, but dense */
} billfish_store_keys_call;

BILLFISH_API billfish_status billfish_store_keys(const billfish_store_keys_call* call);

/* Divides each head by its root mean square, and applies RoPE. The outputs are dense. */
typedef struct billfish_rotate_queries_call {
  size_t struct_size;
  billfish_device device;
  void* stream;
  const char* backend;
  int64_t tokens;
  float eps;
  int32_t heads;       /* from 1 to 128 */
  const void* queries; /* BF16 [tokens, heads, 512] */
  int64_t queries_stride;
  const float* rotations;
  void* rotated_queries;

  /* If index_heads is not 0, the indexer's queries get RoPE, and are quantised as index keys are. Neither
   * gets the Hadamard transform, which would cancel in their product. Each weight is multiplied by its head's
   * scale and by (128 * index_heads)^-0.5. billfish_indexer_logits takes the results. */
  int32_t index_heads;                /* at most 64 */
  billfish_dtype index_weights_dtype; /* BF16 or F32 */
  const void* index_queries;          /* BF16 [tokens, index_heads, 128] */
  int64_t index_queries_stride;
  const void* index_weights; /* [tokens, index_heads], aligned to an element */
  int64_t index_weights_stride;
  void* quantized_index_queries; /* E4M3 */
  float* scaled_index_weights;
} billfish_rotate_queries_call;

BILLFISH_API billfish_status billfish_rotate_queries(const billfish_rotate_queries_call* call);

/* `size` is 512 for keys and 128 for index keys. `overlap` is 2 at a ratio of 4, and 1 at a ratio of 128. */
typedef struct billfish_compressor {
  size_t struct_size;
  const void* values; /* [tokens, overlap * size] */
  int64_t values_stride;
  const void* gates; /* the same */
  int64_t gates_stride;
  const float* ape;          /* [ratio, overlap * size]; row (position % ratio) is added to a token's gates */
  const void* norm;          /* [size] */
  billfish_dtype norm_dtype; /* BF16, F16 or F32 */
  /* [state_count, 2 * (overlap * ratio + drafts), overlap * size]. It needs no initialisation. */
  float* state;
  int64_t state_stride; /* between states */
  billfish_paged_cache cache;
} billfish_compressor;

/* Writes every compressed entry whose last token is in the call, and keeps in each sequence's state what its
 * later entries need. The bytes do not depend on how a sequence is cut into calls.
 *
 * Entry j pools the tokens from j * ratio to before (j + 1) * ratio, with a softmax over the gates of each
 * channel. At a ratio of 4 it takes the second halves of their rows, and the first halves of the four rows
 * before. The result is rounded to BF16, normed, turned by RoPE and quantised. */
typedef struct billfish_compress_call {
  size_t struct_size;
  billfish_device device;
  void* stream;
  const char* backend;
  int64_t tokens;
  int64_t sequences;
  float eps;
  billfish_dtype dtype; /* of all values and gates: F32 or BF16 */
  int32_t ratio;        /* 4 or 128 */
  /* A sequence starts at position 0, or where its last call ended, or up to `drafts` positions before the
   * furthest that it has reached. At most 128. */
  int32_t drafts;

  /* In host memory. One of them may be NULL. Index keys need a ratio of 4. */
  const billfish_compressor* keys;
  const billfish_compressor* index_keys;

  /* Sequence b has the rows from query_starts[b] to before query_starts[b + 1], at consecutive positions. */
  const int32_t* query_starts; /* [sequences + 1], in ascending order */
  const int32_t* positions;    /* [tokens]; only each sequence's first counts, and must be below 2^30 */
  const float* rotations;      /* a row's are those of the entry that it completes, at position j * ratio */

  /* A sequence is padding, and is skipped, if its position or its slot is out of range. */
  const int32_t* state_slots; /* [sequences], all different */
  int64_t state_count;

  /* Entry j of sequence b is in page table[b][j / page_entries]. It is skipped if there is no such page. */
  const int32_t* table; /* [sequences, table_pages] */
  int64_t table_pages;
  int64_t table_stride;
} billfish_compress_call;

BILLFISH_API billfish_status billfish_compress(const billfish_compress_call* call);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
