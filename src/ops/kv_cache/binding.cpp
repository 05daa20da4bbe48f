// The tensor bindings of billfish/kv_cache.h.
#include "core/call_checks.hpp"
#include "core/tensor_binding.hpp"
#include "ops/kv_cache/entries.hpp"

namespace billfish::binding::cache_writers {
namespace {

using kv_cache::IndexKeys;
using kv_cache::Keys;

// For a tensor whose first dimension counts tokens, and which is dense after that. Returns its stride.
int64_t make_token_rows(const Tensor& rows) {
  const int64_t stride = rows.stride(0);
  const bool is_apart = rows.size(0) <= 1 || stride * rows.size(0) >= rows.numel() * rows.element_bytes;
  if (!is_apart || !rows.is_contiguous(1) ||
      (reinterpret_cast<intptr_t>(rows.data) | stride) % kGpuLoadBytes != 0)
    rows.make_contiguous(kGpuLoadBytes);
  return rows.numel() == 0 ? 0 : stride;
}

// The same for one that is written, which therefore cannot be copied.
int64_t written_stride(const Tensor& written) {
  written.require_dense_rows();
  if (!written.is_contiguous(1)) written.refuse_strides("all but its first dimension must be dense");
  return written.stride(0);
}

const void* norm_weights(const Tensor& norm, int64_t size) {
  norm.require_dtype({kBfloat16, torch_name(BILLFISH_F16), kFloat32});
  norm.require_shape({size});
  norm.make_contiguous(kGpuLoadBytes);
  return norm.data;
}

const float* dense_floats(const Tensor& floats, SizeList shape) {
  floats.require_dtype({kFloat32});
  floats.require_shape(shape);
  floats.make_contiguous(kGpuLoadBytes);
  return floats.as<float>();
}

billfish_paged_cache pages_of(const Tensor& cache, int64_t entry_bytes) {
  cache.require_dtype({kUint8, kFloat8});
  if (cache.rank() == 4) {
    cache.require_shape({cache.size(0), cache.size(1), 1, entry_bytes});
  } else {
    cache.require_shape({cache.size(0), cache.size(1), entry_bytes});
  }
  return {cache.data, cache.size(0), cache.size(1), written_stride(cache)};
}

void require_both_or_neither(const Tensor& first, const Tensor& second) {
  if (static_cast<bool>(first) == static_cast<bool>(second)) return;
  fail(BILLFISH_INVALID_ARGUMENT, "{} is given, but {} is None", (first ? first : second).name.text(),
       (first ? second : first).name.text());
}

void store_keys(Arguments& arguments) {
  const Tensor key = arguments.tensor("key");
  const Tensor key_norm = arguments.tensor("key_norm");
  const Tensor rotations = arguments.tensor("rotations");
  const Tensor latent = arguments.optional_tensor("latent");
  const Tensor latent_norm = arguments.optional_tensor("latent_norm");
  const Tensor cache = arguments.tensor("cache");
  const Tensor extra_cache = arguments.optional_tensor("extra_cache");
  const Tensor slots = arguments.tensor("slots");
  const Tensor extra_slots = arguments.optional_tensor("extra_slots");
  const int64_t tokens = key.size(0);
  const int64_t latent_size = latent ? latent.size(-1) : 0;
  require_both_or_neither(latent, latent_norm);
  require_both_or_neither(extra_cache, extra_slots);
  key.require_dtype({kBfloat16});
  key.require_shape({tokens, Keys::kSize});
  latent.require_dtype({kBfloat16});
  latent.require_shape({tokens, latent_size});
  require_range("the width of latent", latent_size, 0, StoreKeysParams::kMaxLatent);
  require_multiple("the width of latent", latent_size, 8);
  billfish_store_keys_call call{.struct_size = sizeof call,
                                .device = arguments.device(),
                                .stream = arguments.stream(),
                                .tokens = tokens,
                                .eps = static_cast<float>(arguments.real("eps")),
                                .key_norm = norm_weights(key_norm, Keys::kSize),
                                .keys = key.data,
                                .keys_stride = make_token_rows(key),
                                .rotations = dense_floats(rotations, {tokens, kv_cache::kRotary}),
                                .cache = pages_of(cache, Keys::kEntryBytes),
                                .slots = slots.make_indices(tokens),
                                .extra_cache = pages_of(extra_cache, Keys::kEntryBytes),
                                .extra_slots = extra_slots ? extra_slots.make_indices(tokens) : nullptr,
                                .latent_size = static_cast<int32_t>(latent_size),
                                .latent_norm = norm_weights(latent_norm, latent_size),
                                .latent = latent.data,
                                .latent_stride = make_token_rows(latent)};
  call.key_norm_dtype = key_norm.code();
  call.latent_norm_dtype = latent_norm.code();
  call.normed_latent = arguments.output(kBfloat16, key.leading(), latent_size);
  check(billfish_store_keys(&call));
}

void rotate_queries(Arguments& arguments) {
  const Tensor q = arguments.tensor("q");
  const Tensor rotations = arguments.tensor("rotations");
  const Tensor index_q = arguments.optional_tensor("index_q");
  const Tensor index_weights = arguments.optional_tensor("index_weights");
  const int64_t tokens = q.size(0);
  const int64_t index_heads = index_q ? index_q.size(1) : 0;
  require_both_or_neither(index_q, index_weights);
  q.require_dtype({kBfloat16});
  q.require_rank(3);
  q.require_shape({tokens, q.size(1), Keys::kSize});
  require_range("the count of q's heads", q.size(1), 1, RotateQueriesParams::kMaxHeads);
  index_q.require_dtype({kBfloat16});
  index_q.require_rank(3);
  index_q.require_shape({tokens, index_heads, IndexKeys::kSize});
  if (index_q)
    require_range("the count of index_q's heads", index_heads, 1, RotateQueriesParams::kMaxIndexHeads);
  index_weights.require_dtype({kBfloat16, kFloat32});
  index_weights.require_shape({tokens, index_heads});
  billfish_rotate_queries_call call{.struct_size = sizeof call,
                                    .device = arguments.device(),
                                    .stream = arguments.stream(),
                                    .tokens = tokens,
                                    .eps = static_cast<float>(arguments.real("eps")),
                                    .heads = static_cast<int32_t>(q.size(1)),
                                    .queries = q.data,
                                    .queries_stride = make_token_rows(q),
                                    .rotations = dense_floats(rotations, {tokens, kv_cache::kRotary}),
                                    .index_heads = static_cast<int32_t>(index_heads),
                                    .index_weights_dtype = index_weights.code(),
                                    .index_queries = index_q.data,
                                    .index_queries_stride = make_token_rows(index_q),
                                    .index_weights = index_weights.data,
                                    .index_weights_stride = index_weights.make_rows(1)};
  call.rotated_queries = arguments.output(kBfloat16, q.leading(), Keys::kSize);
  if (index_q) {
    call.quantized_index_queries = arguments.output(kFloat8, index_q.leading(), IndexKeys::kSize);
    call.scaled_index_weights =
        static_cast<float*>(arguments.output(kFloat32, index_weights.leading(), index_heads));
  }
  check(billfish_rotate_queries(&call));
}

struct CompressorTensors {
  CompressorTensors(Arguments& arguments, const char* name)
      : values(arguments.optional_tensor({name, ".values"})),
        gates(arguments.optional_tensor({name, ".gates"})),
        ape(arguments.optional_tensor({name, ".ape"})),
        norm(arguments.optional_tensor({name, ".norm"})),
        state(arguments.optional_tensor({name, ".state"})),
        cache(arguments.optional_tensor({name, ".cache"})) {
    for (const Tensor* each : {&gates, &ape, &norm, &state, &cache}) require_both_or_neither(values, *each);
  }

  // The first compressor's tensors give the call its ratio, its drafts, its count of states and its dtype.
  void describe(billfish_compress_call& call) const {
    values.require_dtype({kFloat32, kBfloat16});
    ape.require_rank(2);
    state.require_rank(3);
    const int64_t ratio = ape.size(0);
    if (ratio != CompressParams::kIndexedRatio && ratio != CompressParams::kDenseRatio)
      fail(BILLFISH_INVALID_ARGUMENT, "{} has {} rows, but must have 4 or 128", ape.name.text(), ratio);
    const int64_t window = CompressParams::overlap_of(ratio) * ratio;
    const int64_t drafts = state.size(1) / 2 - window;
    if (drafts < 0 || drafts > CompressParams::kMaxDrafts) {
      fail(BILLFISH_INVALID_ARGUMENT,
           "{} has {} rows in a slot, but must have 2 * ({} + drafts), for up to {} drafts",
           state.name.text(), state.size(1), window, CompressParams::kMaxDrafts);
    }
    call.dtype = values.code();
    call.ratio = static_cast<int32_t>(ratio);
    call.drafts = static_cast<int32_t>(drafts);
    call.state_count = state.size(0);
  }

  [[nodiscard]] bool is_for_index() const { return norm.size(-1) == IndexKeys::kSize; }

  [[nodiscard]] billfish_compressor checked(const billfish_compress_call& call) const {
    const int64_t size = is_for_index() ? IndexKeys::kSize : Keys::kSize;
    const int64_t overlap = CompressParams::overlap_of(call.ratio);
    const void* weights = norm_weights(norm, size);
    for (const Tensor* rows : {&values, &gates}) {
      rows->require_dtype({torch_name(call.dtype)});
      rows->require_shape({call.tokens, overlap * size});
    }
    state.require_dtype({kFloat32});
    state.require_shape({call.state_count, 2 * (overlap * call.ratio + call.drafts), overlap * size});
    return {.struct_size = sizeof(billfish_compressor),
            .values = values.data,
            .values_stride = make_token_rows(values),
            .gates = gates.data,
            .gates_stride = make_token_rows(gates),
            .ape = dense_floats(ape, {call.ratio, overlap * size}),
            .norm = weights,
            .norm_dtype = norm.code(),
            .state = state.as<float>(),
            .state_stride = written_stride(state),
            .cache = pages_of(cache, is_for_index() ? IndexKeys::kEntryBytes : Keys::kEntryBytes)};
  }

  Tensor values, gates, ape, norm, state, cache;
};

void compress(Arguments& arguments) {
  const std::array given{CompressorTensors(arguments, "compressors[0]"),
                         CompressorTensors(arguments, "compressors[1]")};
  const Tensor table = arguments.tensor("table");
  const Tensor query_starts = arguments.tensor("query_starts");
  const Tensor state_slots = arguments.tensor("state_slots");
  const Tensor positions = arguments.tensor("positions");
  const Tensor rotations = arguments.tensor("entry_rotations");
  const int64_t tokens = positions.numel();
  const int64_t sequences = state_slots.numel();
  table.require_dtype({kInt32});
  table.require_shape({sequences, table.size(1)});
  billfish_compress_call call{.struct_size = sizeof call,
                              .device = arguments.device(),
                              .stream = arguments.stream(),
                              .tokens = tokens,
                              .sequences = sequences,
                              .eps = static_cast<float>(arguments.real("eps")),
                              .query_starts = query_starts.make_indices(sequences + 1),
                              .positions = positions.make_indices(tokens),
                              .rotations = dense_floats(rotations, {tokens, kv_cache::kRotary}),
                              .state_slots = state_slots.make_indices(sequences),
                              .table = table.as<int32_t>(),
                              .table_pages = table.size(1),
                              .table_stride = table.make_rows(1)};
  if (!given[0].values)
    fail(BILLFISH_INVALID_ARGUMENT, "compressors[0].values is None, but must be a tensor");
  given[0].describe(call);
  std::array<billfish_compressor, 2> compressors{};
  for (size_t i = 0; i < given.size() && given[i].values; ++i) {
    compressors[i] = given[i].checked(call);
    const billfish_compressor*& role = given[i].is_for_index() ? call.index_keys : call.keys;
    if (role != nullptr)
      fail(BILLFISH_INVALID_ARGUMENT,
           "both compressors have the size {}, but one must have 512 and the other 128",
           given[i].norm.size(0));
    role = &compressors[i];
  }
  check(billfish_compress(&call));
}

const Binding kStoreKeysBinding("store_keys", store_keys);
const Binding kRotateQueriesBinding("rotate_queries", rotate_queries);
const Binding kCompressBinding("compress", compress);

}  // namespace
}  // namespace billfish::binding::cache_writers
