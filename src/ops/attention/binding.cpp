// The tensor binding of billfish_sparse_attention.
#include "core/tensor_binding.hpp"
#include "ops/attention/op.hpp"

namespace billfish::binding {
namespace {

const int32_t* number_for_each_row(const Tensor& numbers, int64_t rows) {
  numbers.require_dtype({kInt32});
  numbers.require_shape({rows});
  numbers.make_contiguous();
  return numbers.as<int32_t>();
}

// [pages, P, width] or [pages, P, 1, width], or [entries, width] in bf16. A cache is too large to copy.
billfish_keys describe_cache(const Tensor& cache) {
  cache.require_dtype({kUint8, kFloat8, kBfloat16});
  const bool is_bf16 = cache.dtype == kBfloat16;
  const int64_t width = is_bf16 ? attention::kHeadSize : kv_cache::Keys::kEntryBytes;
  const bool is_paged = cache.rank() == 3 || (cache.rank() == 4 && cache.size(2) == 1);
  if (cache.size(-1) != width || !(is_paged || (is_bf16 && cache.rank() == 2))) {
    fail(BILLFISH_INVALID_ARGUMENT, "{} has shape {}, but in {} it must have {}[pages, entries, {}]",
         cache.name.text(), cache.shape, cache.dtype, is_bf16 ? "[entries, 512] or " : "", width);
  }
  if (!cache.is_contiguous(1)) cache.refuse_strides("each page must be contiguous");
  cache.require_dense_rows();
  const int64_t page_entries = is_paged ? cache.size(1) : 1;
  require_range({cache.name.owner, ".cache's page size"}, page_entries, 1, INT32_MAX);
  return {.struct_size = sizeof(billfish_keys),
          .cache = cache.data,
          .dtype = is_bf16 ? BILLFISH_BF16 : BILLFISH_E4M3,
          .page_entries = static_cast<int32_t>(page_entries),
          .pages = cache.size(0),
          .page_stride = cache.stride(0)};
}

billfish_keys read_keys(Arguments& arguments, const char* name, const Tensor& cache, int64_t rows) {
  const Tensor indices = arguments.optional_tensor({name, ".indices"});
  const Tensor lengths = arguments.optional_tensor({name, ".lengths"});
  const Tensor table = arguments.optional_tensor({name, ".table"});
  const Tensor starts = arguments.optional_tensor({name, ".starts"});
  if (!cache) return {};
  billfish_keys keys = describe_cache(cache);
  keys.lengths = number_for_each_row(lengths, rows);
  keys.starts = number_for_each_row(starts, rows);
  if (indices) {
    indices.require_dtype({kInt32});
    indices.require_shape({rows, indices.size(-1)});
    keys.indices = indices.as<int32_t>();
    keys.width = indices.size(1);
    keys.indices_stride = indices.make_rows(4);
  }
  if (table) {
    table.require_dtype({kInt32});
    table.require_rank(2);
    keys.table = table.as<int32_t>();
    keys.table_sequences = table.size(0);
    keys.table_blocks = table.size(1);
    keys.table_stride = table.make_rows(4);
  }
  // An empty tensor's address is null, which would mean that the whole cache is named.
  if ((indices && indices.numel() == 0) || (table && table.numel() == 0)) keys.pages = 0;
  return keys;
}

bool has_dense_heads(const Tensor& tensor) {
  const int64_t stride = tensor.stride(0);
  return tensor.is_contiguous(1) && (reinterpret_cast<intptr_t>(tensor.data) | stride) % 16 == 0 &&
         (tensor.size(0) <= 1 || stride >= tensor.size(1) * attention::kHeadBytes);
}

void sparse_attention(Arguments& arguments) {
  const Tensor q = arguments.tensor("q");
  const Tensor cache = arguments.tensor({"keys[0]", ".cache"});
  const Tensor second_cache = arguments.optional_tensor({"keys[1]", ".cache"});
  const Tensor sink = arguments.optional_tensor("sink");
  const Tensor rotations = arguments.optional_tensor("rotations");
  q.require_dtype({kBfloat16});
  q.require_rank(3);
  const int64_t rows = q.size(0);
  const int64_t heads = q.size(1);
  q.require_shape({rows, heads, attention::kHeadSize});
  require_range("the number of heads", heads, 1, INT32_MAX);
  if (!has_dense_heads(q)) q.make_contiguous(16);
  sink.require_dtype({kFloat32});
  sink.require_shape({heads});
  sink.make_contiguous();
  rotations.require_dtype({kFloat32});
  rotations.require_shape({rows, int64_t{2} * attention::kAngles});

  const std::array keys{read_keys(arguments, "keys[0]", cache, rows),
                        read_keys(arguments, "keys[1]", second_cache, rows)};
  billfish_sparse_attention_call call{.struct_size = sizeof call,
                                      .device = arguments.device(),
                                      .stream = arguments.stream(),
                                      .rows = rows,
                                      .heads = static_cast<int32_t>(heads),
                                      .queries = q.data,
                                      .queries_stride = q.stride(0),
                                      .keys = keys.data(),
                                      .key_sources = second_cache ? 2 : 1,
                                      .sinks = sink.as<float>(),
                                      .rotations = rotations.as<float>(),
                                      .rotations_stride = rotations.make_rows(4)};
  call.sequences = number_for_each_row(arguments.optional_tensor("sequences"), rows);
  const Tensor out = arguments.optional_tensor("out");
  out.require_dtype({kBfloat16});
  out.require_shape(q.shape, {});
  if (out.numel() > 0 && !has_dense_heads(out))
    out.refuse_strides("each row must be contiguous, and aligned to 16 bytes");
  call.scale = static_cast<float>(arguments.real("scale"));
  const bool has_statistics = arguments.int32("statistics") != 0;

  check(billfish_sparse_attention_workspace_bytes(&call, &call.workspace_bytes));
  call.output = out ? out.data : arguments.output(kBfloat16, q.leading(), attention::kHeadSize);
  call.output_stride = out.stride(0);
  if (has_statistics) {
    call.lse = static_cast<float*>(arguments.output(kFloat32, q.leading(2), heads));
    call.max_logits = static_cast<float*>(arguments.output(kFloat32, q.leading(2), heads));
  }
  call.workspace = arguments.workspace(call.workspace_bytes);
  check(billfish_sparse_attention(&call));
}

const Binding kSparseAttentionBinding("sparse_attention", sparse_attention);

}  // namespace
}  // namespace billfish::binding
