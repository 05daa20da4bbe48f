#include "ops/attention/op.hpp"

namespace billfish::ops {

std::span<const select::Kernel<SparseAttention>> SparseAttention::kernels() {
  static constexpr select::Kernel<SparseAttention> kTable[] = {
      {.family = select::kCpu,
       .workspace_bytes =
           [](const Params& params) { return params.partials_bytes(cpu::attention_splits(params)); },
       .launch = [](const auto&, size_t, const Params& params) { cpu::run_attention(params); }},
  };
  return kTable;
}

}  // namespace billfish::ops
