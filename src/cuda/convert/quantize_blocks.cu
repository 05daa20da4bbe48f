// Block FP8 has a team for each block. An FP4 block is so short that one thread takes it.
// NVFP4's global scale needs the whole matrix, so unless it is given, a pass of its own finds it first.
#include "cuda/convert/convert.hpp"
#include "cuda/convert/packet.cuh"
#include "cuda/convert/team.cuh"
#include "cuda/divisor.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/runtime.hpp"

namespace billfish::cuda {
namespace {

constexpr int kKeptPieces = kKeptBytes / (kPiece * sizeof(uint16_t));

struct TeamArguments {
  Quantization job;
  Teams<kKeptPieces> teams;
};

// 16 values of 16 bits.
struct SourcePiece {
  __device__ __forceinline__ static SourcePiece load(const Quantization& job, Place place) {
    const uint8_t* from = job.from.at(place.row, place.k * 2);
    return {{Packet<4>::load(from), Packet<4>::load(from + sizeof(Packet<4>))}};
  }

  [[nodiscard]] __device__ __forceinline__ uint32_t pair(int i) const { return halves[i / 4].word[i % 4]; }

  // Magnitudes order as their bits do, with NaN on top.
  [[nodiscard]] __device__ __forceinline__ uint32_t largest_bits() const {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kPiece / 2; ++i) largest = __vmaxu2(largest, pair(i) & 0x7FFF7FFFU);
    return max(largest >> 16, largest & 0xFFFFU);
  }

  Packet<4> halves[2];
};

template <DType kType>
__device__ __forceinline__ Packet<4> fp8_codes(const SourcePiece& piece, const Divisor& scale) {
  Packet<4> codes{};
#pragma unroll
  for (int i = 0; i < kPiece / 2; ++i) {
    const float first = scale.divide(ptx::widen_half<kType>(piece.pair(i), 0));
    const float second = scale.divide(ptx::widen_half<kType>(piece.pair(i), 1));
    codes.word[i / 2] |= ptx::round_to_e4m3_pair(first, second) << i % 2 * 16;
  }
  return codes;
}

template <DType kType>
__global__ void __launch_bounds__(kConvertThreads, 4)
    quantize_fp8_kernel(const __grid_constant__ TeamArguments arguments) {
  const Quantization& job = arguments.job;
  const Member member(arguments.teams, job.blocks);
  ptx::wait_for_predecessor();
  ptx::release_successor();

  SourcePiece kept[kKeptPieces] = {};
  member.for_kept([&](int i, Place place) { kept[i] = SourcePiece::load(job, place); });
  uint32_t largest = 0;
#pragma unroll
  for (const SourcePiece& piece : kept) largest = max(largest, piece.largest_bits());
  member.for_rest([&](Place place) { largest = max(largest, SourcePiece::load(job, place).largest_bits()); });
  const float amax = ptx::widen_half<kType>(team_max(member.threads(), largest), 0);
  const float scale = fp8_scale(amax, job.power_of_two);
  if (member.leads()) job.scales.store(member.cell(), scale);

  const Divisor divisor(scale);
  const auto store = [&](Place place, const SourcePiece& piece) {
    fp8_codes<kType>(piece, divisor).store(job.to.at(place.row, place.k));
  };
  member.for_kept([&](int i, Place place) { store(place, kept[i]); });
  member.for_rest([&](Place place) { store(place, SourcePiece::load(job, place)); });
}

// The codes of the eight values in a packet. `divide` takes a magnitude.
template <DType kType, typename Divide>
__device__ __forceinline__ uint32_t fp4_codes(const Packet<4>& values, Divide divide) {
  uint32_t codes = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float value = ptx::widen_half<kType>(values.word[i / 2], i % 2);
    codes += e2m1_magnitude_code(divide(fabsf(value))) << 4 * i;
  }
  // Each byte of these is all ones if its value is negative.
  const auto signs = [&](uint32_t selector) {
    return ptx::permute_bytes(ptx::permute_bytes(values.word[0], values.word[1], selector),
                              ptx::permute_bytes(values.word[2], values.word[3], selector), 0xDC98);
  };
  return codes | (signs(0x51) & 0x08080808U) | (signs(0x73) & 0x80808080U);
}

template <DType kType, billfish_format kFormat>
__global__ void __launch_bounds__(kConvertThreads)
    quantize_fp4_kernel(const __grid_constant__ Quantization job) {
  constexpr int kPieces = (kFormat == BILLFISH_MXFP4 ? kMxBlock : kNvBlock) / kPiece;
  const uint32_t index = blockIdx.x * kConvertThreads + threadIdx.x;
  ptx::wait_for_predecessor();
  ptx::release_successor();
  if (index >= job.blocks.count()) return;

  const Block block = job.blocks.at(index);
  SourcePiece pieces[kPieces];
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    pieces[i] = SourcePiece::load(job, {block.first_row, block.first_k + i * kPiece});
    largest = max(largest, pieces[i].largest_bits());
  }
  const float amax = ptx::widen_half<kType>(largest, 0);
  const auto store = [&](auto divide) {
    Packet<2 * kPieces> codes;
#pragma unroll
    for (int i = 0; i < 2 * kPieces; ++i)
      codes.word[i] = fp4_codes<kType>(pieces[i / 2].halves[i % 2], divide);
    codes.store(job.to.at(block.first_row, block.first_k / 2));
  };
  if constexpr (kFormat == BILLFISH_MXFP4) {
    const float scale = mxfp4_scale(amax);
    store([reciprocal = 1 / scale](float magnitude) { return magnitude * reciprocal; });
    job.scales.store(block.cell, scale);
  } else {
    const float global_scale = job.global_scales[block.cell.matrix];
    const uint8_t byte = nvfp4_block_scale(amax, global_scale);
    // A quotient that overflows comes out as NaN, which saturates too.
    const Divisor scale(e4m3_to_float(byte) * global_scale);
    store([&](float magnitude) { return scale.divide(magnitude); });
    *job.scales.at(block.cell) = byte;
  }
}

// The job's blocks are tiles here. The global scales start as 0, and the largest bits win in any order.
template <DType kType>
__global__ void __launch_bounds__(kConvertThreads, 4)
    global_scale_kernel(const __grid_constant__ TeamArguments arguments) {
  const Quantization& job = arguments.job;
  const Member member(arguments.teams, job.blocks);
  ptx::wait_for_predecessor();
  ptx::release_successor();

  SourcePiece kept[kKeptPieces] = {};
  member.for_kept([&](int i, Place place) { kept[i] = SourcePiece::load(job, place); });
  uint32_t largest = 0;
#pragma unroll
  for (const SourcePiece& piece : kept) largest = max(largest, piece.largest_bits());
  const float amax = ptx::widen_half<kType>(team_max(member.threads(), largest), 0);
  if (member.leads()) {
    atomicMax(reinterpret_cast<uint32_t*>(job.global_scales + member.cell().matrix),
              float_bits(nvfp4_global_scale(amax)));
  }
}

template <DType kType>
void find_global_scales(const Queue& queue, Quantization job) {
  constexpr int kTileK = 256;
  constexpr int kTileRows = kConvertThreads * kKeptPieces * kPiece / kTileK;
  job.blocks = Blocks::of(job.blocks.matrices, job.blocks.rows, job.blocks.k, kTileRows, kTileK);
  fill_async(job.global_scales, 0, job.blocks.matrices * sizeof(float), queue.stream);
  const Teams<kKeptPieces> teams(queue.device, job.blocks);
  launch<global_scale_kernel<kType>>(queue, teams.grid(job.blocks), TeamArguments{job, teams});
}

template <DType kType>
void quantize(const Queue& queue, const Quantization& job) {
  const Grid thread_each{ceil_div(job.blocks.count(), kConvertThreads), kConvertThreads};
  if (job.format == BILLFISH_FP8_BLOCK) {
    const Teams<kKeptPieces> teams(queue.device, job.blocks);
    launch<quantize_fp8_kernel<kType>>(queue, teams.grid(job.blocks), TeamArguments{job, teams});
  } else if (job.format == BILLFISH_MXFP4) {
    launch<quantize_fp4_kernel<kType, BILLFISH_MXFP4>>(queue, thread_each, job);
  } else {
    if (!job.global_scales_given) find_global_scales<kType>(queue, job);
    launch<quantize_fp4_kernel<kType, BILLFISH_NVFP4>>(queue, thread_each, job);
  }
}

}  // namespace

void convert(const Queue& queue, const Quantization& job) {
  if (job.dtype == BILLFISH_BF16) {
    quantize<BILLFISH_BF16>(queue, job);
  } else {
    quantize<BILLFISH_F16>(queue, job);
  }
}

}  // namespace billfish::cuda
