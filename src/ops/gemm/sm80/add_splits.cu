// The end of a dense GEMM on prepared weights that has split k among CTAs.
#include "cuda/runtime/launch.cuh"
#include "ops/gemm/epilogue.cuh"
#include "ops/gemm/splits.cuh"

namespace billfish::cuda {
namespace {

template <DType kType>
__global__ void __launch_bounds__(kSplitThreads)
    add_splits_kernel(const __grid_constant__ GemmArguments gemm) {
  add_splits(gemm.splits, [&](int token, int row, const float(&sums)[4]) {
    auto* output = reinterpret_cast<uint16_t*>(gemm.output + token * gemm.output_stride);
    if (gemm.gated) {
      *reinterpret_cast<uint32_t*>(output + row / 2) = ptx::round_to_pair<kType>(
          apply_gating(gemm.gating, sums[0], sums[1]), apply_gating(gemm.gating, sums[2], sums[3]));
      return;
    }
    const uint64_t outputs = ptx::round_to_pair<kType>(sums[0], sums[1]) |
                             uint64_t{ptx::round_to_pair<kType>(sums[2], sums[3])} << 32;
    if (row + 4 <= gemm.layout.rows && reinterpret_cast<uintptr_t>(output) % sizeof outputs == 0) {
      *reinterpret_cast<uint64_t*>(output + row) = outputs;
      return;
    }
    for (int i = 0; i < min(4, gemm.layout.rows - row); ++i)
      output[row + i] = static_cast<uint16_t>(outputs >> 16 * i);
  });
}

}  // namespace

void launch_add_splits(const Stream& stream, DType dtype, const GemmArguments& gemm) {
  if (dtype == BILLFISH_BF16)
    return launch<add_splits_kernel<BILLFISH_BF16>>(stream, grid_for(gemm.splits), gemm);
  launch<add_splits_kernel<BILLFISH_F16>>(stream, grid_for(gemm.splits), gemm);
}

}  // namespace billfish::cuda
