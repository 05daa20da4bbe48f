// Weights to plain floats. Memory bounds both kernels, and each lane stores eight neighbouring values at
// once.
//
// prepared_kernel:
// Tile:     a row block by 256 columns, whose packed blocks are first copied to shared memory.
// Warps:    four, each with one MMA atom. An exact layout goes through its own dequant, and the four lanes
//           of a row then exchange pairs. The dequants of 8-bit layouts give 8 bits, so those layouts are
//           unpacked.
// Barriers: a __syncthreads() after the copy.
#include "cuda/pipeline/floats.cuh"
#include "cuda/runtime/launch.cuh"
#include "formats/dequants.cuh"
#include "ops/dequantize/op.hpp"
#include "ops/gemm/op.hpp"

namespace billfish::cuda {
namespace {

constexpr int kPublishedThreads = 256;
constexpr int kPublishedRuns = 4;  // of each thread, so that enough loads are in flight
constexpr int kTileColumns = 256;

template <typename Format>
using RunOfCodes = Vector<Format::kInfo.element.bits * kDequantizedRun / 32>;

template <typename Format>
__device__ __forceinline__ void widen_run(const RunOfCodes<Format>& codes, float scale, float factor,
                                          float (&values)[8]) {
  constexpr int kBits = Format::kInfo.element.bits;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const uint32_t code = codes.word[i * kBits / 32] >> i * kBits % 32 & ((1U << kBits) - 1);
    values[i] = code_to_float<Format>(code) * scale * factor;
  }
}

// Each warp takes kPublishedRuns * 256 columns of one row.
template <typename Format>
__global__ void __launch_bounds__(kPublishedThreads)
    published_kernel(const __grid_constant__ DequantizeParams params) {
  constexpr int kStep = kWarp * kDequantizedRun;
  const Matrix& matrix = params.matrix;
  const auto k = static_cast<int>(matrix.k);
  const int spans = ceil_div(k, kPublishedRuns * kStep);
  const int item = block_index() * (kPublishedThreads / kWarp) + thread_index() / kWarp;
  const int row = item / spans;
  const int first = item % spans * kPublishedRuns * kStep + lane_index() * kDequantizedRun;
  ptx::pdl_wait();
  if (row >= matrix.features) return;

  const Encoding encoding{Format::kInfo.id, params.encoding.block_rows, params.encoding.block_k};
  const float factor = has_global_scale(encoding) ? global_factor(matrix) : 1;
  RunOfCodes<Format> codes[kPublishedRuns] = {};
  float scales[kPublishedRuns] = {};
#pragma unroll
  for (int run = 0; run < kPublishedRuns; ++run) {
    const int column = first + run * kStep;
    if (column >= k) continue;
    codes[run] = RunOfCodes<Format>::load(value_row(matrix, row) + value_row_bytes(encoding, column));
    scales[run] = !has_scales(encoding) ? 1
                                        : load_float(scale_row(matrix, row / block_rows(encoding)),
                                                     matrix.scales_dtype, column / block_k(encoding));
  }
#pragma unroll
  for (int run = 0; run < kPublishedRuns; ++run) {
    if (first + run * kStep >= k) break;
    float values[8];
    widen_run<Format>(codes[run], scales[run], factor, values);
    store_eight(params.output, params.dtype, row * matrix.k + first + run * kStep, values);
  }
}

struct PreparedArguments {
  DequantizePreparedParams params;
  PackedLayout layout;
};

// One packed block in its published order. The padding avoids bank conflicts.
template <typename Format, typename Packed>
struct UnpackedBlock {
  alignas(16) uint8_t values[kRowBlockRows][Packed::kK * Format::kInfo.element.bits / 8 + 16];
  float scales[kRowBlockRows][Packed::kK / 32];  // or as many bytes
};

template <typename Format, typename Packed>
struct PreparedTile {
  Packed blocks[kTileColumns / Packed::kK];
  std::conditional_t<kIsA8<Packed>, UnpackedBlock<Format, Packed>, Words4> unpacked;
};

// A lane's two rows of a tile.
struct LaneOutput {
  // Its eight of the 32 columns from `column` on.
  __device__ __forceinline__ void store(int half, int column, const float (&values)[8]) const {
    column += lane_index() % 4 * 8;
    if (starts[half] >= 0 && column < columns) store_eight(output, dtype, starts[half] + column, values);
  }

  void* output;
  DType dtype;
  int columns;
  int64_t starts[2];  // below 0 for padding
  float factors[2];   // a global scale or a row's own; NaN for weights that are not prepared
  int shifts[2];
};

// Transposes the words of four neighbouring lanes.
__device__ __forceinline__ void exchange_in_row(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; ++distance) {
    const bool is_upper = (lane_index() & distance) != 0;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if ((low & distance) != 0) continue;
      const uint32_t got =
          __shfl_xor_sync(kAllLanes, is_upper ? words[low] : words[low + distance], distance);
      words[low] = is_upper ? got : words[low];
      words[low + distance] = is_upper ? words[low + distance] : got;
    }
  }
}

template <typename Packed>
__device__ __forceinline__ void store_dequantized(uint32_t blocks, uint32_t scale_types,
                                                  const LaneOutput& to) {
  using Dequant = typename Packed::template Dequant<BILLFISH_BF16, 1>;
  Dequant dequant(blocks, thread_index() / kWarp, lane_index());
  if constexpr (Packed::kTypedScales) dequant.use_scale_types(scale_types);
#pragma unroll 1
  for (int step = 0; step * kStepDepth < to.columns; ++step) {
    dequant.load(step * sizeof(Packed));
#pragma unroll
    for (int block = 0; block < 2; ++block) {
      dequant.load_block(block);
      if constexpr (Dequant::kScalesAccumulators) dequant.load_factors(block);
      Fragment fragments[2];
      dequant.dequantize(0, fragments);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t pairs[4] = {fragments[0][half], fragments[0][half + 2], fragments[1][half],
                             fragments[1][half + 2]};
        exchange_in_row(pairs);
        float factor = to.factors[half] * row_factor(to.shifts[half], false);
        if constexpr (Dequant::kScalesAccumulators) factor *= dequant.factor(0, half);
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i)
          values[i] = ptx::widen_half<BILLFISH_BF16>(pairs[i / 2], i % 2) * Dequant::kLastFactor * factor;
        to.store(half, step * kStepDepth + block * 32, values);
      }
    }
  }
}

template <typename Format, typename Packed>
__device__ __forceinline__ void store_unpacked(PreparedTile<Format, Packed>& tile, const LaneOutput& to) {
  constexpr DType kScales = Format::kInfo.has_float_scales() ? BILLFISH_F32 : Format::kInfo.scales[0];
  const Encoding encoding{Format::kInfo.id, 1, 32};
  auto& unpacked = tile.unpacked;
  const Destination destination{.k = Packed::kK,
                                .values = unpacked.values,
                                .values_stride = sizeof unpacked.values[0],
                                .scales = unpacked.scales,
                                .scales_stride = sizeof unpacked.scales[0],
                                .scales_dtype = kScales};
  const int atom = thread_index() / kWarp;
  const int lane = lane_index();
#pragma unroll 1
  for (int step = 0; step * Packed::kK < to.columns; ++step) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = atom * 16 + half * 8 + lane / 4;
      tile.blocks[step].unpack(encoding, {destination, row, atom, lane, half, to.shifts[half]}, 0);
      __syncwarp();
#pragma unroll
      for (int block = 0; block < Packed::kK / 32; ++block) {
        const auto codes = RunOfCodes<Format>::load(unpacked.values[row] +
                                                    value_row_bytes(encoding, block * 32 + lane % 4 * 8));
        float values[8];
        widen_run<Format>(codes,
                          has_row_scales(encoding) ? 1 : load_float(unpacked.scales[row], kScales, block),
                          to.factors[half], values);
        to.store(half, step * Packed::kK + block * 32, values);
      }
    }
    __syncwarp();
  }
}

template <typename Format, typename Packed>
__global__ void __launch_bounds__(kRowBlockAtoms* kWarp)
    prepared_kernel(const __grid_constant__ PreparedArguments arguments) {
  const auto& [params, layout] = arguments;
  const int spans = ceil_div(static_cast<int>(params.columns), kTileColumns);
  const int column = block_index() % spans * kTileColumns;
  const int row_block = block_index() / spans % layout.row_blocks;
  const int index = block_index() / spans / layout.row_blocks;
  LaneOutput to{params.output, params.dtype, min(kTileColumns, static_cast<int>(params.columns) - column)};
  ptx::pdl_wait();

  const int expert = params.expert_at(index);
  const bool exists = expert >= 0 && expert < params.parts_left;
  const uint8_t* part = params.parts + (exists ? expert : 0) * params.part_bytes;
  const uint8_t* prepared = part + params.offset;
  auto& tile = ptx::shared_storage<PreparedTile<Format, Packed>>();
  const uint32_t blocks = ptx::shared_address(tile.blocks);
  const uint8_t* from =
      prepared +
      (int64_t{row_block} * layout.steps + (params.first_column + column) / Packed::kK) * sizeof(Packed);
  const int bytes = ceil_div(to.columns, Packed::kK) * static_cast<int>(sizeof(Packed));
  for (int byte = thread_index() * 16; byte < bytes; byte += kRowBlockAtoms * kWarp * 16)
    ptx::cp_async(blocks + byte, from + byte);

  const bool is_prepared = exists && reinterpret_cast<const HeaderPrefix*>(part)->is_for(params.layout_hash);
  const Trailer& trailer = trailer_of(layout, prepared);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = row_block * kRowBlockRows + row_block_row(thread_index() / kWarp, lane_index() / 4, half);
    const auto kept = reinterpret_cast<const RowShift<Packed>*>(prepared + layout.shifts_offset)[row];
    const bool is_scale = has_row_scales(Encoding{Format::kInfo.id});
    to.shifts[half] = is_scale ? 0 : shift_in(kept);
    to.factors[half] = is_scale               ? static_cast<float>(kept)
                       : Packed::kGlobalScale ? trailer.global_factors[half]
                                              : 1;
    if (!is_prepared) to.factors[half] = NAN;
    const int64_t output_row =
        int64_t{index} * layout.rows + (params.shape.gated ? row % 2 * (layout.rows / 2) + row / 2 : row);
    to.starts[half] = row < layout.rows ? output_row * params.columns + column : -1;
    if (params.bias == nullptr || row >= layout.rows || column != 0 || lane_index() % 4 != 0) continue;
    const float bias =
        layout.has_bias ? reinterpret_cast<const float*>(prepared + layout.bias_offset)[row] : 0;
    params.bias[output_row] = is_prepared ? bias : NAN;
  }
  ptx::cp_async_wait_all();
  __syncthreads();

  // A matrix whose scales do not fuse has the exact layout in the same bytes.
  if constexpr (!kIsE4m3<Packed>) {
    if (!kIsA8<Packed> || trailer.packing == Packing::kExact)
      return store_dequantized<typename Packed::Exact>(blocks, trailer.scale_types, to);
  }
  if constexpr (kIsA8<Packed>) store_unpacked(tile, to);
}

}  // namespace

void launch_dequantize(const Stream& stream, size_t /*tile*/, const DequantizeParams& params) {
  const int64_t warps =
      params.matrix.features * ceil_div(params.matrix.k, kPublishedRuns * kWarp * kDequantizedRun);
  with_format(params.encoding.format, [&]<typename Format>(Format) {
    launch<published_kernel<Format>>(stream, {ceil_div(warps, kPublishedThreads / kWarp), kPublishedThreads},
                                     params);
  });
}

void launch_dequantize_prepared(const Stream& stream, size_t /*tile*/,
                                const DequantizePreparedParams& params) {
  const Encoding& encoding = params.shape.encoding;
  const auto packing = static_cast<Packing>(params.layout_variant);
  const PreparedArguments arguments{params, packed_layout(params.shape, packing)};
  const int64_t blocks = ceil_div(params.columns, kTileColumns) * arguments.layout.row_blocks * params.count;
  with_format(encoding.format, [&]<typename Format>(Format) {
    with_layout(
        typename Format::Layouts{}, encoding, packing, [&]<typename Packed>(std::type_identity<Packed>) {
          launch<prepared_kernel<Format, Packed>>(
              stream, {blocks, kRowBlockAtoms * kWarp, sizeof(PreparedTile<Format, Packed>)}, arguments);
        });
  });
}

}  // namespace billfish::cuda
