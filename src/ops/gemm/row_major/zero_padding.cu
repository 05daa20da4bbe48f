// Zeroes the output's padding rows, which the wgmma GEMM skips when groups are given by row.
#include <algorithm>

#include "cuda/pipeline/warp.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/gemm/row_major/sm80/tiles.hpp"

namespace billfish::cuda::row_major {
namespace {

constexpr int kZeroingWarps = 4;
constexpr int kZeroingThreads = kZeroingWarps * kWarp;

// A warp takes a row at a time, since memory is slow to write short runs.
__global__ void __launch_bounds__(kZeroingThreads)
    zero_padding_kernel(const __grid_constant__ RowMajorParams params) {
  constexpr int kVectorBytes = 16;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const auto row_bytes = static_cast<int>(params.n * dtype_bytes(params.output_dtype));
  const bool in_vectors =
      (reinterpret_cast<uintptr_t>(params.output) | params.output_stride | row_bytes) % kVectorBytes == 0;
#pragma unroll 1
  for (int row = block_index() * kZeroingWarps + warp_index(); row < params.m;
       row += static_cast<int>(gridDim.x) * kZeroingWarps) {
    if (params.group_of(0, row) != RowMajorParams::kZeroedGap) continue;
    uint8_t* to = static_cast<uint8_t*>(params.output) + params.output_offset(0, row);
    if (in_vectors) {
#pragma unroll 4
      for (int byte = lane_index() * kVectorBytes; byte < row_bytes; byte += kWarp * kVectorBytes)
        ptx::store_zeros_cs(to + byte);
    } else {
#pragma unroll 1
      for (int column = lane_index(); column < params.n; column += kWarp)
        store_float(to, params.output_dtype, column, 0);
    }
  }
}

}  // namespace

void launch_zero_padding(const Stream& stream, const RowMajorParams& params) {
  constexpr int kBlocksPerProcessor = 4;  // few enough to start beside the GEMM's last CTAs
  const int64_t blocks = std::min<int64_t>(ceil_div(params.m, kZeroingWarps),
                                           int64_t{kBlocksPerProcessor} * stream.device.processors);
  launch<zero_padding_kernel>(stream, {blocks, kZeroingThreads}, params);
}

}  // namespace billfish::cuda::row_major
