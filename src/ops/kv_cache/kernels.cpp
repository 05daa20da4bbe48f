#include "ops/kv_cache/op.hpp"

namespace billfish::ops {
namespace {

// Each of these ops has one kernel for every GPU, and one for the CPU.
template <typename Op, auto kLaunch, auto kRunOnCpu>
constexpr select::Kernel<Op> kKvCacheTable[] = {
    {.family = select::kSm80, .launch = BILLFISH_KV_CACHE_BUILT ? kLaunch : nullptr},
    {.family = select::kCpu,
     .launch = [](const auto&, size_t, const typename Op::Params& params) { kRunOnCpu(params); }},
};

}  // namespace

std::span<const select::Kernel<StoreKeys>> StoreKeys::kernels() {
  return kKvCacheTable<StoreKeys, cuda::launch_store_keys, cpu::run_store_keys>;
}

std::span<const select::Kernel<RotateQueries>> RotateQueries::kernels() {
  return kKvCacheTable<RotateQueries, cuda::launch_rotate_queries, cpu::run_rotate_queries>;
}

std::span<const select::Kernel<Compress>> Compress::kernels() {
  return kKvCacheTable<Compress, cuda::launch_compress, cpu::run_compress>;
}

}  // namespace billfish::ops
