// An e4m3 input times its scales, as bf16. As a pass of its own, this converts each value once instead of
// once in every warp of the GEMM.
#include "cuda/runtime/launch.cuh"
#include "formats/packed.hpp"
#include "ops/gemm/row_major/groups.cuh"
#include "ops/gemm/row_major/sm80/dequant.cuh"
#include "ops/gemm/row_major/sm80/tiles.hpp"

namespace billfish::cuda::row_major {
namespace {

constexpr int kWideningThreads = 128;
constexpr int kBlockRows = kWideningThreads / kWarp;

// A warp takes a row, unless so few would leave the GPU waiting for their loads one after another.
BILLFISH_HOST_DEVICE int row_parts(const RowMajorParams& params) {
  constexpr int kFewRows = 1024;
  return params.stacks() * params.m > kFewRows ? 1
                                               : ceil_div(static_cast<int>(params.k), kWarp * kDepthMultiple);
}

constexpr int kBlockChunks = 4;  // of 32 widened values

struct Staging {
  Words4 chunks[kBlockRows][kWarp * kBlockChunks];
};

// A lane takes 32 values at a time. They pass through shared memory, so that a store fills whole sectors.
template <typename Order>
__device__ __forceinline__ void widen_row(const RowMajorParams& params, int stack, int row, int part) {
  const auto* from = reinterpret_cast<const Words4*>(params.input.row(stack, row));
  auto* to = reinterpret_cast<Words4*>(params.widened_row(stack, row));
  Words4* staged = ptx::shared_storage<Staging>().chunks[thread_index() / kWarp];
  const auto swizzled = [](int chunk) { return chunk ^ chunk / 8 % kBlockChunks; };
  const int blocks = static_cast<int>(params.k) / kDepthMultiple;
  for (int first = part * kWarp; first < blocks; first += row_parts(params) * kWarp) {
    const int block = min(first + lane_index(), blocks - 1);
    const Words4 bytes[2] = {from[2 * block], from[2 * block + 1]};
    const float scale = params.input.scale(stack, row, block * kDepthMultiple);
    uint32_t halves[8][2];
#pragma unroll
    for (int i = 0; i < 8; ++i) ptx::widen_e4m3_word(bytes[i / 4].word[i % 4], halves[i]);
    const auto value_at = [&](int position) {
      const int column = Order::column_at(position);
      return ptx::widen_half<BILLFISH_F16>(halves[column / 4][column % 4 / 2], column % 2) * scale;
    };
#pragma unroll
    for (int chunk = 0; chunk < kBlockChunks; ++chunk) {
      Words4 pairs{};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs.word[i] =
            ptx::round_to_pair<BILLFISH_BF16>(value_at(chunk * 8 + 2 * i), value_at(chunk * 8 + 2 * i + 1));
      staged[swizzled(lane_index() * kBlockChunks + chunk)] = pairs;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kBlockChunks; ++i) {
      const int chunk = i * kWarp + lane_index();
      if (first + chunk / kBlockChunks < blocks) to[first * kBlockChunks + chunk] = staged[swizzled(chunk)];
    }
    __syncwarp();
  }
}

template <typename Order>
__global__ void __launch_bounds__(kWideningThreads)
    widen_input_kernel(const __grid_constant__ RowMajorParams params) {
  ptx::pdl_wait();
  ptx::pdl_fence_and_launch_dependents();
  for_each_window<kBlockRows>(params, row_parts(params), [&](int stack, int first_row, int part) {
    const int row = first_row + thread_index() / kWarp;
    if (params.group_of(stack, row) >= 0) widen_row<Order>(params, stack, row, part);
  });
}

}  // namespace

void launch_widen_input(const Stream& stream, const RowMajorParams& params) {
  const Grid grid{window_blocks(stream.device, params, kBlockRows, row_parts(params)), kWideningThreads,
                  sizeof(Staging)};
  if (params.weights.encoding.format == BILLFISH_MXFP4)
    return launch<widen_input_kernel<E2m1Order>>(stream, grid, params);
  launch<widen_input_kernel<E4m3Order>>(stream, grid, params);
}

}  // namespace billfish::cuda::row_major
