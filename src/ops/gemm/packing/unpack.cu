// Packed blocks back to published bytes. Each thread reads what the same thread of pack.cu wrote.
#include <algorithm>

#include "cuda/pipeline/warp.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/gemm/packing/pack.hpp"

namespace billfish::cuda {
namespace {

// One CTA takes one row block of one projection.
struct UnpackArguments {
  Projection projection;
  PackedLayout layout;
  UnpackParams batch[kProjectionsPerLaunch];
};
static_assert(sizeof(UnpackArguments) <= 4096);

template <typename Packed>
__device__ void unpack_row(const UnpackArguments& arguments, const UnpackParams& params, int row_block,
                           const LaneRow& row) {
  const int steps = arguments.layout.steps;
  const Packed* packed_blocks = reinterpret_cast<const Packed*>(params.prepared) + int64_t{row_block} * steps;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    packed_blocks[step].unpack(arguments.projection.encoding, row, step * Packed::kK);
  }
}

template <typename Packed>
__global__ void export_kernel(const __grid_constant__ UnpackArguments arguments) {
  ptx::pdl_wait();
  const PackedLayout& layout = arguments.layout;
  const UnpackParams& params = arguments.batch[block_index() / layout.row_blocks];
  const Trailer& trailer = trailer_of(layout, params.prepared);
  const int row_block = block_index() % layout.row_blocks;
  const int atom = thread_index() / kWarp;
  const int lane = lane_index();
  const int matrices = arguments.projection.gated ? 2 : 1;

#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    const int index = row_block * kRowBlockRows + row_block_row(atom, lane / 4, half);
    if (index >= layout.rows) return;
    const Destination& to = index % matrices == 0 ? params.first : params.second;
    const auto kept =
        reinterpret_cast<const RowShift<Packed>*>(params.prepared + layout.shifts_offset)[index];
    const LaneRow row{to, index / matrices, atom, lane, half, shift_in(kept)};
    if (kDequantsToA8<Packed> && trailer.packing == Packing::kExact) {
      unpack_row<typename Packed::Exact>(arguments, params, row_block, row);
    } else {
      unpack_row<Packed>(arguments, params, row_block, row);
    }
    if (lane % 4 != 0) continue;
    if constexpr (Packed::kRowScales) {
      if (has_row_scales(arguments.projection.encoding))
        restore_float(row.scales(), to.scales_dtype, 0, kept);
    }
    if (layout.has_bias) {
      restore_float(static_cast<uint8_t*>(to.bias) + row.feature * to.bias_stride, to.bias_dtype, 0,
                    reinterpret_cast<const float*>(params.prepared + layout.bias_offset)[index]);
    }
    if (Packed::kGlobalScale && row.feature == 0) {
      restore_float(to.global_scale, BILLFISH_F32, 0, trailer.global_scales[half]);
    }
  }
}

}  // namespace

void launch_export(const Stream& stream, const Projection& projection, std::span<const UnpackParams> batch,
                   Packing packing) {
  UnpackArguments arguments{.projection = projection, .layout = packed_layout(projection, packing)};
  std::copy(batch.begin(), batch.end(), arguments.batch);
  const Grid grid{std::ssize(batch) * arguments.layout.row_blocks, kRowBlockAtoms * kWarp};
  with_packed(projection.encoding, packing, [&](auto packed) {
    launch<export_kernel<typename decltype(packed)::type>>(stream, grid, arguments);
  });
}

}  // namespace billfish::cuda
