#include "core/boundary.hpp"
#include "core/call_checks.hpp"
#include "core/struct_size.hpp"
#include "ops/attention/op.hpp"
#include "select/run.hpp"

namespace billfish::attention {
namespace {

constexpr int kMaxHeads = 1024;
constexpr int kMaxPageEntries = 1 << 20;
constexpr std::array kSourceNames{"call.keys[0]", "call.keys[1]"};

void check_sizes(const char* name, Source& source, const Params& params) {
  require_dtype({name, ".dtype"}, source.dtype, {BILLFISH_E4M3, BILLFISH_BF16});
  require_range({name, ".page_entries"}, source.page_entries, 1, kMaxPageEntries);
  require_range({name, ".pages"}, source.pages, 0, INT32_MAX);
  require_range({name, ".page_stride"}, source.page_stride, 0, kMaxDirectStride);
  source.page_stride =
      checked_stride({name, ".page_stride"}, source.page_stride, source.pages, source.page_bytes());
  if (source.pages > 1) require_multiple({name, ".page_stride"}, source.page_stride, kGpuLoadBytes);
  if (source.indices != nullptr) {
    require_range({name, ".width"}, source.width, 0, kMaxDirectRows);
    source.indices_stride =
        aligned_stride({name, ".indices_stride"}, source.indices_stride, source.width * 4, 4);
    if (source.starts != nullptr)
      fail(BILLFISH_INVALID_ARGUMENT, "{} has both indices and starts, but may have only one of them", name);
  } else if (source.width != 0 && params.rows > 0) {
    fail(BILLFISH_INVALID_ARGUMENT, "{0}.width is {1}, but {0}.indices is null", name, source.width);
  }
  if (source.table != nullptr) {
    require_range({name, ".table_sequences"}, source.table_sequences,
                  params.sequences == nullptr ? params.rows : 0, kMaxDirectRows);
    require_range({name, ".table_blocks"}, source.table_blocks, 0, kMaxDirectRows);
    source.table_stride =
        aligned_stride({name, ".table_stride"}, source.table_stride, source.table_blocks * 4, 4);
  } else if (source.table_sequences != 0 && source.table_blocks != 0) {
    fail(BILLFISH_INVALID_ARGUMENT, "{0}.table_blocks is {1}, but {0}.table is null", name,
         source.table_blocks);
  }
}

// All that the size of the workspace depends on.
Params checked_sizes(const billfish_sparse_attention_call* call) {
  Params params{read_struct("call", call)};
  check_named_device("call.device", params.device);
  require_range("call.heads", params.heads, 1, kMaxHeads);
  require_range("call.rows", params.rows, 0, kMaxDirectRows);
  require_range("call.splits", params.splits, 0, kMaxSplits);
  require_range("call.key_sources", params.key_sources, 1, kMaxSources);
  if (!std::isfinite(params.scale))
    fail(BILLFISH_INVALID_ARGUMENT, "call.scale is {}, but must be finite", params.scale);
  for (int i = 0; i < params.key_sources; ++i) {
    params.sources[i] = {read_entry("call.keys", params.keys, i)};
    check_sizes(kSourceNames[i], params.sources[i], params);
  }
  return params;
}

size_t workspace_bytes_of(const Params& params) {
  return params.rows == 0 ? 0 : select::workspace_bytes<ops::SparseAttention>(params.device.kind, params);
}

Region optional_rows(Name name, const void* array, int64_t rows, int64_t columns, int64_t stride) {
  if (array != nullptr) require_aligned(name, array, 4);
  return Region(name, columns == 0 ? nullptr : array, rows, columns * 4, stride);
}

void check_arrays(Params& params) {
  const int64_t rows = params.rows;
  const int64_t row_bytes = int64_t{params.heads} * kHeadBytes;
  const int64_t alignment = row_alignment_on(params.device, 2);
  require_aligned("call.queries", params.queries, alignment);
  require_aligned("call.output", params.output, alignment);
  params.queries_stride = aligned_stride("call.queries_stride", params.queries_stride, row_bytes, alignment);
  params.output_stride = aligned_stride("call.output_stride", params.output_stride, row_bytes, alignment);
  params.rotations_stride =
      aligned_stride("call.rotations_stride", params.rotations_stride, 2 * kAngles * sizeof(float), 4);
  const size_t needed = workspace_bytes_of(params);
  require_bytes("call.workspace_bytes", params.workspace_bytes, needed);
  if (needed > 0) require_aligned("call.workspace", params.workspace, kGpuLoadBytes);

  const std::array written{Region("call.output", params.output, rows, row_bytes, params.output_stride),
                           check_optional_array("call.lse", params.lse, rows * params.heads, 4),
                           check_optional_array("call.max_logits", params.max_logits, rows * params.heads, 4),
                           Region("call.workspace", params.workspace, needed)};
  const auto require_unwritten = [&](std::initializer_list<Region> inputs) {
    for (const Region& output : written) output.require_apart(inputs);
  };
  for (size_t i = 1; i < written.size(); ++i) {
    for (size_t earlier = 0; earlier < i; ++earlier) written[i].require_apart({written[earlier]});
  }
  require_unwritten({Region("call.queries", params.queries, rows, row_bytes, params.queries_stride),
                     check_optional_array("call.sequences", params.sequences, rows, 4),
                     check_optional_array("call.sinks", params.sinks, params.heads, 4),
                     optional_rows("call.rotations", params.rotations, rows, int64_t{2} * kAngles,
                                   params.rotations_stride)});
  for (int i = 0; i < params.key_sources; ++i) {
    const char* name = kSourceNames[i];
    const Source& source = params.sources[i];
    if (source.pages > 0) require_aligned({name, ".cache"}, source.cache, kGpuLoadBytes);
    require_unwritten(
        {Region({name, ".cache"}, source.cache, source.pages, source.page_bytes(), source.page_stride),
         optional_rows({name, ".indices"}, source.indices, rows, source.width, source.indices_stride),
         check_optional_array({name, ".lengths"}, source.lengths, rows, 4),
         check_optional_array({name, ".starts"}, source.starts, rows, 4),
         optional_rows({name, ".table"}, source.table, source.table_sequences, source.table_blocks,
                       source.table_stride)});
  }
}

}  // namespace
}  // namespace billfish::attention

billfish_status billfish_sparse_attention_workspace_bytes(const billfish_sparse_attention_call* call,
                                                          size_t* bytes) {
  using namespace billfish;
  return guarded([&] {
    require_pointer("bytes", bytes);
    *bytes = attention::workspace_bytes_of(attention::checked_sizes(call));
  });
}

billfish_status billfish_sparse_attention(const billfish_sparse_attention_call* call) {
  using namespace billfish;
  return profiled(__func__, [&] {
    attention::Params params = attention::checked_sizes(call);
    if (params.rows == 0) return;
    attention::check_arrays(params);
    select::run<ops::SparseAttention>({select::device_of(params.device), params.stream}, params,
                                      params.backend);
  });
}
