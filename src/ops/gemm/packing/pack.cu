#include "ops/gemm/packing/pack.hpp"

#include <algorithm>

#include "cuda/pipeline/warp.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/gemm/packing/signs.cuh"

namespace billfish::cuda {
namespace {

constexpr int kPackThreads = kRowBlockAtoms * kWarp;

// One CTA takes one row block of one projection.
struct PackArguments {
  Projection projection;
  Packing packing;
  PackedLayout layout;
  PackParams batch[kProjectionsPerLaunch];
  RowBlockRange row_blocks;
  size_t first_index;
  FaultKey* first_fault;
  int* unfit;
};
static_assert(sizeof(PackArguments) <= 4096);

__device__ SourceRow source_row(const PackArguments& arguments, const PackParams& params, int row) {
  if (row >= arguments.layout.rows) return {};
  const int matrices = arguments.projection.gated ? 2 : 1;
  const int block = block_rows(arguments.projection.encoding);
  const int feature = row / matrices;
  const int first = arguments.row_blocks.first * kRowBlockRows / matrices;
  return {row % matrices == 0 ? &params.first : &params.second, feature - first,
          feature / block - first / block};
}

__global__ void find_faults_kernel(const __grid_constant__ PackArguments arguments) {
  ptx::pdl_wait();
  const int index = block_index() / arguments.layout.row_blocks;
  const PackParams& params = arguments.batch[index];
  const SourceRow source = source_row(
      arguments, params, block_index() % arguments.layout.row_blocks * kRowBlockRows + thread_index());
  if (source.matrix == nullptr) return;
  const WeightFault fault = find_block_fault(arguments.projection.encoding, *source.matrix, source.row);
  if (fault.kind == WeightFault::kNone) return;
  const FaultKey matrix = 2 * (arguments.first_index + index) + (source.matrix == &params.second ? 1 : 0);
  const FaultKey position = (matrix << kFaultIndexBits | source.row) << kFaultIndexBits | fault.column;
  atomicMin(arguments.first_fault, position << kFaultKindBits | fault.kind);
}

__global__ void find_unfit_kernel(const __grid_constant__ PackArguments arguments) {
  ptx::pdl_wait();
  const int index = block_index() / arguments.layout.row_blocks;
  const SourceRow source =
      source_row(arguments, arguments.batch[index],
                 block_index() % arguments.layout.row_blocks * kRowBlockRows + thread_index());
  if (source.matrix != nullptr && !row_fits(arguments.packing, *source.matrix, source.row))
    arguments.unfit[index] = 1;
}

template <typename Packed>
__device__ void write_trailer(const PackArguments& arguments, const PackParams& params) {
  const PackedLayout& layout = arguments.layout;
  for (size_t byte = layout.trailer_offset + sizeof(Trailer) + thread_index(); byte < layout.bytes;
       byte += kPackThreads) {
    params.prepared[byte] = 0;
  }
  if (thread_index() != 0) return;
  const bool e8m0 = params.first.scales_dtype == BILLFISH_E8M0 &&
                    (!arguments.projection.gated || params.second.scales_dtype == BILLFISH_E8M0);
  Trailer trailer{.packing = arguments.packing,
                  .has_e8m0_scales = kIsE4m3<Packed> && (e8m0 || Packed::kRowScales)};
  if constexpr (Packed::kGlobalScale) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Matrix& matrix = arguments.projection.gated && half == 1 ? params.second : params.first;
      trailer.global_factors[half] = global_factor(matrix);
      trailer.global_scales[half] = load_unaligned<float>(matrix.global_scale);
    }
  }
  if constexpr (Packed::kTypedScales) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Matrix& matrix = arguments.projection.gated && half == 1 ? params.second : params.first;
      trailer.scale_types |=
          Packed::kept_type(arguments.projection.encoding, matrix.scales_dtype, arguments.projection.k)
          << 4 * half;
    }
  }
  *reinterpret_cast<Trailer*>(params.prepared + layout.trailer_offset) = trailer;
}

template <typename Packed>
__global__ void repack_kernel(const __grid_constant__ PackArguments arguments) {
  ptx::pdl_wait();
  const PackedLayout& layout = arguments.layout;
  const Encoding& encoding = arguments.projection.encoding;
  const PackParams& params = arguments.batch[block_index() / arguments.row_blocks.count];
  const int row_block = arguments.row_blocks.first + block_index() % arguments.row_blocks.count;
  const int atom = thread_index() / kWarp;
  const int lane = lane_index();

  LaneSource source{.k = arguments.projection.k};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = row_block * kRowBlockRows + row_block_row(atom, lane / 4, half);
    const SourceRow from = source_row(arguments, params, row);
    source.rows[half] = from;
    if (from.matrix != nullptr) {
      source.values[half] = value_row(*from.matrix, from.row);
      source.shifts[half] = Packed::shift_of(*from.matrix, from.row, arguments.packing);
    }
    if (lane % 4 != 0) continue;
    auto& shift = reinterpret_cast<RowShift<Packed>*>(params.prepared + layout.shifts_offset)[row];
    if constexpr (Packed::kRowScales) {
      shift = from.matrix != nullptr && has_row_scales(encoding)
                  ? load_float(source.scales(half), from.matrix->scales_dtype)
                  : row_factor(source.shifts[half], false);
    } else {
      shift = static_cast<uint8_t>(source.shifts[half]);
    }
    if (layout.has_bias) {
      reinterpret_cast<float*>(params.prepared + layout.bias_offset)[row] =
          from.matrix == nullptr ? 0.0F : bias_at(*from.matrix, from.row);
    }
  }

  Packed* packed_blocks = reinterpret_cast<Packed*>(params.prepared) + int64_t{row_block} * layout.steps;
  for (int step = 0; step < layout.steps; ++step) {
    packed_blocks[step].pack(encoding, source, int64_t{step} * Packed::kK, atom, lane);
  }

  if (row_block == 0) write_trailer<Packed>(arguments, params);
}

// One warp samples a row block, after the trailer has been written. Any row block marks its whole matrix.
__global__ void mark_signs_kernel(const __grid_constant__ PackArguments arguments) {
  ptx::pdl_wait();
  const PackParams& params = arguments.batch[block_index() / arguments.row_blocks.count];
  const int row_block = arguments.row_blocks.first + block_index() % arguments.row_blocks.count;
  const auto chunk_at = [&](int row, int index) {
    const SourceRow source = source_row(arguments, params, row_block * kRowBlockRows + row);
    return source.matrix == nullptr ? Words4{}
                                    : load_unaligned<Words4>(value_row(*source.matrix, source.row), index);
  };
  const Projection& projection = arguments.projection;
  if (has_correlated_signs(is_e2m1(projection.encoding), static_cast<int>(projection.k), lane_index(),
                           chunk_at) &&
      lane_index() == 0)
    reinterpret_cast<Trailer*>(params.prepared + arguments.layout.trailer_offset)->has_correlated_signs = 1;
}

PackArguments arguments_for(const Projection& projection, Packing packing,
                            std::span<const PackParams> batch) {
  PackArguments arguments{
      .projection = projection, .packing = packing, .layout = packed_layout(projection, packing)};
  std::copy(batch.begin(), batch.end(), arguments.batch);
  return arguments;
}

}  // namespace

void launch_find_faults(const Stream& stream, const Projection& projection, std::span<const PackParams> batch,
                        size_t first_index, FaultKey* first_fault) {
  PackArguments arguments = arguments_for(projection, Packing::kExact, batch);
  arguments.first_index = first_index;
  arguments.first_fault = first_fault;
  launch<find_faults_kernel>(stream, {std::ssize(batch) * arguments.layout.row_blocks, kRowBlockRows},
                             arguments);
}

void launch_find_unfit(const Stream& stream, const Projection& projection, std::span<const PackParams> batch,
                       Packing packing, int* unfit) {
  PackArguments arguments = arguments_for(projection, packing, batch);
  arguments.unfit = unfit;
  launch<find_unfit_kernel>(stream, {std::ssize(batch) * arguments.layout.row_blocks, kRowBlockRows},
                            arguments);
}

void launch_repack(const Stream& stream, const Projection& projection, std::span<const PackParams> batch,
                   RowBlockRange row_blocks, Packing packing) {
  PackArguments arguments = arguments_for(projection, packing, batch);
  arguments.row_blocks = row_blocks;
  const Grid grid{std::ssize(batch) * row_blocks.count, kPackThreads};
  with_packed(projection.encoding, packing, [&](auto packed) {
    launch<repack_kernel<typename decltype(packed)::type>>(stream, grid, arguments);
  });
  if (packing == Packing::kE4m3)
    launch<mark_signs_kernel>(stream, {std::ssize(batch) * row_blocks.count, kWarp}, arguments);
}

}  // namespace billfish::cuda
