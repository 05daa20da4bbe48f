// Slabs back to published bytes. Each thread reads what it wrote in repack.cu.
#include <algorithm>
#include <concepts>

#include "cuda/launch.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/repack.hpp"
#include "cuda/warp.cuh"

namespace billfish::cuda {
namespace {

// One block serves one strip of one job.
struct ExportArguments {
  Projection projection;
  SlabLayout layout;
  ExportJob jobs[kJobsPerLaunch];
};
static_assert(sizeof(ExportArguments) <= 4096);

// One of the two rows that a lane holds, and where it goes.
struct LaneRow {
  const Destination& to;
  int feature;
  int panel;
  int lane;
  int half;
  int shift;

  [[nodiscard]] __device__ uint8_t* values() const {
    return static_cast<uint8_t*>(to.values) + feature * to.values_stride;
  }
  [[nodiscard]] __device__ uint8_t* scales(int block_rows = 1) const {
    return static_cast<uint8_t*>(to.scales) + feature / block_rows * to.scales_stride;
  }

  // Calls visit(fragment, r, column) for the row's pairs in a slab, up to the end of k.
  template <typename Visit>
  __device__ void for_each_pair(int first_column, Visit visit) const {
#pragma unroll 1
    for (int i = 0; i < 8; ++i) {
      const int r = i % 2 * 2 + half;
      const int column = first_column + fragment_column(i / 2, r, lane);
      if (column < to.k) visit(i / 2, r, column);
    }
  }
};

template <typename T>
__device__ void store_unaligned(uint8_t* address, T value) {
  memcpy(address, &value, sizeof value);
}

__device__ void export_codes(const LaneRow& row, int first_column, const Words4& codes) {
  row.for_each_pair(first_column, [&](int fragment, int r, int column) {
    uint32_t pairs[4];
    unpack_e2m1(codes.word[fragment], pairs);
    row.values()[column / 2] = published_e2m1_pair(pairs[r]);
  });
}

__device__ void export_slab(const Encoding& /*encoding*/, const LaneRow& row, int first_column,
                            const Mxfp4Slab& slab) {
  export_codes(row, first_column, slab.codes[row.panel][row.lane]);
  const int block = row.lane % 4;
  const int column = first_column + block * kMxBlock;
  if (block >= 2 || column >= row.to.k) return;
  const uint32_t multipliers = unpack_scales(slab.scales[row.lane / 4][row.panel], block);
  row.scales()[column / kMxBlock] = scale_of_exponent(multipliers >> (16 * row.half + 7) & 0xFF, row.shift);
}

template <std::derived_from<FoldedSlab> Slab>
__device__ void export_slab(const Encoding& /*encoding*/, const LaneRow& row, int first_column,
                            const Slab& slab) {
  const int column = first_column + row.lane % 4 * 16;
  if (column >= row.to.k) return;
  const Words4& codes = slab.codes[row.panel][row.lane];
  for (int i = 0; i < 2; ++i) {
    const uint32_t word = codes.word[row.half + 2 * i];
    store_unaligned(row.values() + column / 2 + 4 * i,
                    std::is_same_v<Slab, Int8Slab> ? word : unfold_e2m1(word));
  }
  if (column % kMxBlock != 0) return;
  row.scales()[column / kMxBlock] =
      static_cast<uint8_t>(slab.offsets[row.panel][row.lane / 4][row.lane % 4 / 2][row.half] + row.shift);
}

__device__ void export_slab(const Encoding& /*encoding*/, const LaneRow& row, int first_column,
                            const ScaledSlab& slab) {
  for (int block = 0; block < 2; ++block) {
    const int column = first_column + block * kMxBlock + row.lane % 4 * 4;
    if (column >= row.to.k) return;
    const uint32_t word = slab.codes[row.panel][row.lane].word[2 * block + row.half];
    for (int run = 0; run < 2; ++run)
      store_unaligned(row.values() + column / 2 + 8 * run, published_e2m1_run(word, run));
    if (row.lane % 4 == 0)
      row.scales()[column / kMxBlock] = slab.scales[row.panel][row.lane / 4][row.half][block];
  }
}

__device__ void export_slab(const Encoding& /*encoding*/, const LaneRow& row, int first_column,
                            const Nvfp4Slab& slab) {
  export_codes(row, first_column, slab.codes[row.panel][row.lane]);
  const int fragment = row.lane % 4;
  const int column = first_column + fragment * kNvBlock;
  if (column >= row.to.k) return;
  const uint32_t bytes = align_e5m3(slab.scales[row.lane / 4][row.panel][fragment / 2], fragment % 2, 0);
  row.scales()[column / kNvBlock] = e5m3_to_e4m3(bytes >> 16 * row.half & 0xFF);
}

__device__ void export_slab(const Encoding& /*encoding*/, const LaneRow& row, int first_column,
                            const Bf16Slab& slab) {
  row.for_each_pair(first_column, [&](int fragment, int r, int column) {
    store_unaligned(row.values() + column * 2, slab.fragments[row.panel][fragment][row.lane].word[r]);
  });
}

// Whoever holds a block's first value gives back its scale.
__device__ void export_block_scale(const Encoding& encoding, const LaneRow& row, int column, float scale) {
  if (row.feature % encoding.block_rows != 0 || column % encoding.block_k != 0) return;
  restore_float(row.scales(encoding.block_rows), row.to.scales_dtype, column / encoding.block_k, scale);
}

__device__ void export_slab(const Encoding& encoding, const LaneRow& row, int first_column,
                            const Fp8Slab& slab) {
  row.for_each_pair(first_column, [&](int fragment, int r, int column) {
    const uint32_t word = slab.codes[row.panel][fragment / 2][row.lane].word[fragment % 2 * 2 + r / 2];
    store_unaligned(row.values() + column, static_cast<uint16_t>(word >> 16 * row.half));
    export_block_scale(encoding, row, column, slab.scales[row.panel / 2][fragment / 2][row.half]);
  });
}

__device__ void export_slab(const Encoding& encoding, const LaneRow& row, int first_column,
                            const E4m3Slab& slab) {
  const int g = row.lane / 4;
  const int block = row.lane % 4;
  const int column = first_column + block * 32;
  if (column >= row.to.k) return;
  for (int i = 0; i < 2; ++i) {
    store_unaligned(row.values() + column + 16 * i, slab.codes[row.panel][row.half][g][(2 * block + i) ^ g]);
  }
  export_block_scale(encoding, row, column, slab.scales[row.panel / 2][row.half][block]);
}

template <typename Slab>
__device__ void export_row(const ExportArguments& arguments, const ExportJob& job, int strip,
                           const LaneRow& row) {
  const int steps = arguments.layout.steps;
  const Slab* slabs = reinterpret_cast<const Slab*>(job.prepared) + int64_t{strip} * steps;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    export_slab(arguments.projection.encoding, row, step * kSlabDepth<Slab>, slabs[step]);
  }
}

template <typename Slab>
__global__ void export_kernel(const __grid_constant__ ExportArguments arguments) {
  ptx::wait_for_predecessor();
  const SlabLayout& layout = arguments.layout;
  const ExportJob& job = arguments.jobs[block_index() / layout.strips];
  const Trailer& trailer = trailer_of(layout, job.prepared);
  const int strip = block_index() % layout.strips;
  const int panel = thread_index() / kWarp;
  const int lane = lane_index();
  const int matrices = arguments.projection.gated ? 2 : 1;

#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    const int index = strip * kStripRows + strip_row(panel, lane / 4, half);
    if (index >= layout.rows) return;
    const Destination& to = index % matrices == 0 ? job.first : job.second;
    const LaneRow row{to, index / matrices, panel, lane, half, job.prepared[layout.shifts_offset + index]};
    if (kIsNarrowMxfp4<Slab> && trailer.packing == Packing::kExact) {
      export_row<Mxfp4Slab>(arguments, job, strip, row);
    } else {
      export_row<Slab>(arguments, job, strip, row);
    }
    if (lane % 4 != 0) continue;
    if (layout.has_bias) {
      restore_float(static_cast<uint8_t*>(to.bias) + row.feature * to.bias_stride, to.bias_dtype, 0,
                    reinterpret_cast<const float*>(job.prepared + layout.bias_offset)[index]);
    }
    if (kIsNvfp4<Slab> && row.feature == 0) {
      restore_float(to.global_scale, BILLFISH_F32, 0, trailer.global_scales[half]);
    }
  }
}

}  // namespace

void launch_export(const Queue& queue, const Projection& projection, std::span<const ExportJob> jobs,
                   Packing packing) {
  ExportArguments arguments{.projection = projection, .layout = slab_layout(projection, packing)};
  std::copy(jobs.begin(), jobs.end(), arguments.jobs);
  const Grid grid{std::ssize(jobs) * arguments.layout.strips, kStripPanels * kWarp};
  with_slab(projection.encoding.format, packing,
            [&](auto slab) { launch<export_kernel<typename decltype(slab)::type>>(queue, grid, arguments); });
}

}  // namespace billfish::cuda
