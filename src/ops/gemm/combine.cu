#include "cuda/runtime/launch.cuh"
#include "ops/gemm/sum.cuh"

namespace billfish::cuda {
namespace {

constexpr int kCombineThreads = 128;
constexpr int kBlockFeatures = kCombineThreads * kSumFeatures;

template <DType kType, bool kRouted>
__global__ void __launch_bounds__(kCombineThreads)
    combine_kernel(const __grid_constant__ CombineArguments sum) {
  ptx::pdl_launch_dependents();
  const int blocks_per_token = ceil_div(sum.hidden, kBlockFeatures);
  const int64_t token = block_index() / blocks_per_token;
  const int feature = block_index() % blocks_per_token * kBlockFeatures + thread_index() * kSumFeatures;
  const uint64_t live = kRouted ? live_slots(sum, token * sum.top_k, sum.top_k) : 1;
  ptx::pdl_wait();
  if (feature < sum.hidden) sum_features<kType>(sum, token, feature, live);
}

template <bool kRouted>
void launch_sum(const Stream& stream, DType dtype, const CombineArguments& arguments) {
  const Grid grid{int64_t{arguments.tokens} * ceil_div(arguments.hidden, kBlockFeatures), kCombineThreads};
  if (dtype == BILLFISH_BF16) return launch<combine_kernel<BILLFISH_BF16, kRouted>>(stream, grid, arguments);
  launch<combine_kernel<BILLFISH_F16, kRouted>>(stream, grid, arguments);
}

}  // namespace

void launch_combine(const Stream& stream, DType dtype, const CombineArguments& arguments) {
  launch_sum<true>(stream, dtype, arguments);
}

void launch_add_rows(const Stream& stream, DType dtype, const CombineArguments& arguments) {
  launch_sum<false>(stream, dtype, arguments);
}

}  // namespace billfish::cuda
