#include <cfloat>

#include "core/boundary.hpp"
#include "core/call_checks.hpp"
#include "core/struct_size.hpp"
#include "ops/kv_cache/entries.hpp"
#include "select/run.hpp"

namespace billfish::kv_cache {
namespace {

// Checks the arrays of a call that has at least one token, and fills in their strides.
class CallArrays {
 public:
  CallArrays(const billfish_device& device, int64_t tokens) : device_(device), tokens_(tokens) {}

  [[nodiscard]] Region dense(Name name, const void* data, DType dtype, int64_t count) const {
    require_aligned(name, data, row_alignment_on(device_, dtype_bytes(dtype)));
    return {name, data, static_cast<size_t>(count * dtype_bytes(dtype))};
  }

  Region rows(Name name, const void* data, DType dtype, int64_t columns, Name stride_name,
              int64_t& stride) const {
    return strided(name, data, tokens_, columns * dtype_bytes(dtype), stride_name, stride,
                   row_alignment_on(device_, dtype_bytes(dtype)));
  }

  [[nodiscard]] Region norm(Name name, const void* weights, Name dtype_name, DType dtype,
                            int64_t size) const {
    require_dtype(dtype_name, dtype, {BILLFISH_BF16, BILLFISH_F16, BILLFISH_F32});
    return dense(name, weights, dtype, size);
  }

  [[nodiscard]] Region rotations(const float* data) const {
    return dense("call.rotations", data, BILLFISH_F32, tokens_ * kRotary);
  }

  // An empty one may be null.
  static Region strided(Name name, const void* data, int64_t rows, int64_t row_bytes, Name stride_name,
                        int64_t& stride, int64_t alignment) {
    stride = aligned_stride(stride_name, stride, row_bytes, alignment);
    if (rows == 0 || row_bytes == 0) return {name, nullptr, 0};
    require_aligned(name, data, alignment);
    return {name, data, static_cast<size_t>(rows), static_cast<size_t>(row_bytes),
            static_cast<size_t>(stride)};
  }

 private:
  billfish_device device_;
  int64_t tokens_;
};

template <typename Layout>
Region check_cache(const char* name, billfish_paged_cache& cache) {
  constexpr int64_t kMaxPageEntries = 1 << 20;
  require_range({name, ".pages"}, cache.pages, 0, kMaxDirectRows);
  require_range({name, ".page_entries"}, cache.page_entries, 1, kMaxPageEntries);
  return CallArrays::strided({name, ".data"}, cache.data, cache.pages,
                             cache.page_entries * Layout::kEntryBytes, {name, ".page_stride"},
                             cache.page_stride, Layout::kScaleBytes);
}

template <typename Call>
void check_common(const Call& call) {
  check_named_device("call.device", call.device);
  check_tokens("call.tokens", call.tokens);
  if (!(call.eps >= FLT_MIN && call.eps <= FLT_MAX))
    fail(BILLFISH_INVALID_ARGUMENT, "call.eps is {}, but must be positive and finite", call.eps);
}

Region absent() { return {"", nullptr, 0}; }

// These three return nothing if there is no work, and then they look at no array.
std::optional<StoreKeysParams> checked_params(const billfish_store_keys_call& call) {
  StoreKeysParams params{call};
  check_common(call);
  require_range("call.latent_size", call.latent_size, 0, StoreKeysParams::kMaxLatent);
  require_multiple("call.latent_size", call.latent_size, 8);
  if (call.tokens == 0) return std::nullopt;

  const CallArrays arrays(call.device, call.tokens);
  const bool has_latent = call.latent_size > 0;
  const std::initializer_list<Region> inputs{
      arrays.rows("call.keys", call.keys, BILLFISH_BF16, Keys::kSize, "call.keys_stride", params.keys_stride),
      arrays.norm("call.key_norm", call.key_norm, "call.key_norm_dtype", call.key_norm_dtype, Keys::kSize),
      arrays.rotations(call.rotations),
      check_array("call.slots", call.slots, call.tokens, 4),
      check_optional_array("call.extra_slots", call.extra_slots, call.tokens, 4),
      arrays.rows("call.latent", call.latent, BILLFISH_BF16, call.latent_size, "call.latent_stride",
                  params.latent_stride),
      has_latent ? arrays.norm("call.latent_norm", call.latent_norm, "call.latent_norm_dtype",
                               call.latent_norm_dtype, call.latent_size)
                 : absent()};
  const Region cache = check_cache<Keys>("call.cache", params.cache);
  const Region extra =
      call.extra_slots == nullptr ? absent() : check_cache<Keys>("call.extra_cache", params.extra_cache);
  const Region normed = has_latent ? arrays.dense("call.normed_latent", call.normed_latent, BILLFISH_BF16,
                                                  call.tokens * call.latent_size)
                                   : absent();
  for (const Region& output : {cache, extra, normed}) output.require_apart(inputs);
  normed.require_apart({cache, extra});
  return params;
}

std::optional<RotateQueriesParams> checked_params(const billfish_rotate_queries_call& call) {
  RotateQueriesParams params{call};
  check_common(call);
  require_range("call.heads", call.heads, 1, RotateQueriesParams::kMaxHeads);
  require_range("call.index_heads", call.index_heads, 0, RotateQueriesParams::kMaxIndexHeads);
  if (call.tokens == 0) return std::nullopt;

  const CallArrays arrays(call.device, call.tokens);
  const int64_t columns = int64_t{call.heads} * Keys::kSize;
  const Region queries = arrays.rows("call.queries", call.queries, BILLFISH_BF16, columns,
                                     "call.queries_stride", params.queries_stride);
  const Region rotations = arrays.rotations(call.rotations);
  const Region rotated =
      arrays.dense("call.rotated_queries", call.rotated_queries, BILLFISH_BF16, call.tokens * columns);
  rotated.require_apart({queries, rotations});
  if (call.index_heads == 0) return params;

  require_dtype("call.index_weights_dtype", call.index_weights_dtype, {BILLFISH_BF16, BILLFISH_F32});
  const int64_t index_columns = int64_t{call.index_heads} * IndexKeys::kSize;
  const int64_t weight_bytes = dtype_bytes(call.index_weights_dtype);
  const Region index_queries =
      arrays.rows("call.index_queries", call.index_queries, BILLFISH_BF16, index_columns,
                  "call.index_queries_stride", params.index_queries_stride);
  const Region weights = CallArrays::strided("call.index_weights", call.index_weights, call.tokens,
                                             call.index_heads * weight_bytes, "call.index_weights_stride",
                                             params.index_weights_stride, weight_bytes);
  const Region quantized = arrays.dense("call.quantized_index_queries", call.quantized_index_queries,
                                        BILLFISH_E4M3, call.tokens * index_columns);
  rotated.require_apart({index_queries, weights});
  quantized.require_apart({queries, rotations, index_queries, weights, rotated});
  check_array("call.scaled_index_weights", call.scaled_index_weights, call.tokens * call.index_heads, 4)
      .require_apart({queries, rotations, index_queries, weights, rotated, quantized});
  return params;
}

struct CompressorRegions {
  void require_apart_from(std::initializer_list<Region> others) const {
    state.require_apart(others);
    cache.require_apart(others);
  }

  Region values = absent(), gates = absent(), ape = absent(), norm = absent();
  Region state = absent(), cache = absent();
};

template <typename Layout>
CompressorRegions check_compressor(const char* name, const char* cache_name, const CompressParams& params,
                                   billfish_compressor& own) {
  const CallArrays arrays(params.device, params.tokens);
  const int64_t overlap = CompressParams::overlap_of(params.ratio);
  const int64_t width = overlap * Layout::kSize;
  const int64_t state_bytes = 2 * (overlap * params.ratio + params.drafts) * width * 4;
  return {arrays.rows({name, ".values"}, own.values, params.dtype, width, {name, ".values_stride"},
                      own.values_stride),
          arrays.rows({name, ".gates"}, own.gates, params.dtype, width, {name, ".gates_stride"},
                      own.gates_stride),
          arrays.dense({name, ".ape"}, own.ape, BILLFISH_F32, params.ratio * width),
          arrays.norm({name, ".norm"}, own.norm, {name, ".norm_dtype"}, own.norm_dtype, Layout::kSize),
          CallArrays::strided({name, ".state"}, own.state, params.state_count, state_bytes,
                              {name, ".state_stride"}, own.state_stride, row_alignment_on(params.device, 4)),
          check_cache<Layout>(cache_name, own.cache)};
}

std::optional<CompressParams> checked_params(const billfish_compress_call& call) {
  CompressParams params{call, read_optional_struct("call.keys", call.keys),
                        read_optional_struct("call.index_keys", call.index_keys)};
  check_common(call);
  check_tokens("call.sequences", call.sequences);
  require_dtype("call.dtype", call.dtype, {BILLFISH_F32, BILLFISH_BF16});
  if (call.ratio != CompressParams::kIndexedRatio && call.ratio != CompressParams::kDenseRatio)
    fail(BILLFISH_INVALID_ARGUMENT, "call.ratio is {}, but must be 4 or 128", call.ratio);
  if (call.keys == nullptr && call.index_keys == nullptr)
    fail(BILLFISH_INVALID_ARGUMENT, "call.keys and call.index_keys are both null");
  if (call.index_keys != nullptr && call.ratio != CompressParams::kIndexedRatio)
    fail(BILLFISH_INVALID_ARGUMENT, "call.ratio is {}, but must be 4 for index keys", call.ratio);
  require_range("call.drafts", call.drafts, 0, CompressParams::kMaxDrafts);
  require_range("call.state_count", call.state_count, 0, kMaxDirectRows);
  require_range("call.table_pages", call.table_pages, 0, INT32_MAX);
  if (call.tokens == 0 || call.sequences == 0) return std::nullopt;

  const std::initializer_list<Region> inputs{
      check_array("call.query_starts", call.query_starts, call.sequences + 1, 4),
      check_array("call.positions", call.positions, call.tokens, 4),
      CallArrays(call.device, call.tokens).rotations(call.rotations),
      check_array("call.state_slots", call.state_slots, call.sequences, 4),
      CallArrays::strided("call.table", call.table, call.sequences, call.table_pages * 4, "call.table_stride",
                          params.table_stride, 4)};
  CompressorRegions keys;
  CompressorRegions index;
  if (call.keys != nullptr)
    keys = check_compressor<Keys>("call.keys", "call.keys.cache", params, params.key_compressor);
  if (call.index_keys != nullptr)
    index = check_compressor<IndexKeys>("call.index_keys", "call.index_keys.cache", params,
                                        params.index_compressor);
  for (const CompressorRegions* own : {&keys, &index}) {
    own->require_apart_from(inputs);
    own->require_apart_from(
        {keys.values, keys.gates, keys.ape, keys.norm, index.values, index.gates, index.ape, index.norm});
    own->state.require_apart({own->cache});
  }
  keys.require_apart_from({index.state, index.cache});
  return params;
}

template <typename Op, typename Call>
billfish_status check_and_run(const char* name, const Call* call) {
  return profiled(name, [&] {
    if (const auto params = checked_params(read_struct("call", call)))
      select::run<Op>({select::device_of(params->device), params->stream}, *params, params->backend);
  });
}

}  // namespace
}  // namespace billfish::kv_cache

billfish_status billfish_store_keys(const billfish_store_keys_call* call) {
  return billfish::kv_cache::check_and_run<billfish::ops::StoreKeys>(__func__, call);
}

billfish_status billfish_rotate_queries(const billfish_rotate_queries_call* call) {
  return billfish::kv_cache::check_and_run<billfish::ops::RotateQueries>(__func__, call);
}

billfish_status billfish_compress(const billfish_compress_call* call) {
  return billfish::kv_cache::check_and_run<billfish::ops::Compress>(__func__, call);
}
