// A row's threads each keep their first 16 values in registers while they agree on the largest magnitude.
// Only the rest of a very long row is read twice.
#include "cuda/quantize.hpp"

#include <algorithm>
#include <bit>

#include "cuda/launch.cuh"
#include "cuda/prefetch.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/slabs.hpp"
#include "cuda/warp.cuh"

namespace billfish::cuda {
namespace {

constexpr int kQuantizeThreads = 256;
constexpr int kThreadValues = 16;

struct KernelArguments {
  QuantizeArguments rows;
  int row_shift;  // a row has this power of two of threads
};

struct WarpMaxima {
  uint32_t bits[kQuantizeThreads / kWarp];
};

// The values that go to 16 consecutive bytes: four runs of four.
template <DType kType>
class Piece {
 public:
  __device__ __forceinline__ Piece(const uint8_t* row, int k, int position) : k_(k), position_(position) {
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      if (column(run) < k) runs_[run] = reinterpret_cast<const uint64_t*>(row)[column(run) / 4];
    }
  }

  // Magnitudes order as their bits do, with NaN on top.
  [[nodiscard]] __device__ __forceinline__ uint32_t largest_bits() const {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = __vmaxu2(largest, pair(i / 2, i % 2) & 0x7FFF7FFFU);
    return max(largest >> 16, largest & 0xFFFFU);
  }

  __device__ __forceinline__ void store(const QuantizeArguments& arguments, int64_t row,
                                        float multiplier) const {
    Words4 codes{};
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      float values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) values[i] = ptx::widen_half<kType>(pair(run, i / 2), i % 2);
      codes.word[run] = ptx::round_to_e4m3_pair(values[0] * multiplier, values[1] * multiplier) |
                        ptx::round_to_e4m3_pair(values[2] * multiplier, values[3] * multiplier) << 16;
      if (kType == BILLFISH_F16 && column(run) < k_) {
        reinterpret_cast<uint64_t*>(arguments.bf16_copy + row * k_)[column(run) / 4] =
            ptx::round_to_pair<BILLFISH_BF16>(values[0], values[1]) |
            uint64_t{ptx::round_to_pair<BILLFISH_BF16>(values[2], values[3])} << 32;
      }
    }
    *reinterpret_cast<Words4*>(arguments.output.values + row * arguments.output.stride + position_) = codes;
  }

 private:
  [[nodiscard]] __device__ __forceinline__ int column(int run) const {
    return folded_position(position_) + folded_position(run * 4);
  }
  [[nodiscard]] __device__ __forceinline__ uint32_t pair(int run, int half) const {
    return static_cast<uint32_t>(runs_[run] >> half * 32);
  }

  int k_;
  int position_;
  uint64_t runs_[4] = {};
};

// All threads of the block call it.
__device__ __forceinline__ uint32_t largest_in_row(uint32_t bits, int row_threads) {
  if (row_threads < kWarp) {
    for (int distance = row_threads / 2; distance > 0; distance /= 2) {
      bits = max(bits, __shfl_xor_sync(kAllLanes, bits, distance));
    }
    return bits;
  }
  auto& warps = ptx::shared_storage<WarpMaxima>();
  bits = __reduce_max_sync(kAllLanes, bits);
  if (lane_index() == 0) warps.bits[thread_index() / kWarp] = bits;
  __syncthreads();
  return __reduce_max_sync(kAllLanes,
                           warps.bits[thread_index() / kWarp ^ (lane_index() & (row_threads / kWarp - 1))]);
}

// The biased exponent of the smallest power of two that brings `largest` within e4m3's range.
__device__ __forceinline__ uint32_t scale_exponent(float largest) {
  return min(max((float_bits(largest * (1 / kE4m3Max)) + 0x7FFFFFU) >> 23, 1U), 253U);
}

template <DType kType>
__global__ void __launch_bounds__(kQuantizeThreads, kType == BILLFISH_BF16 ? 6 : 4)
    quantize_kernel(const __grid_constant__ KernelArguments kernel) {
  const QuantizeArguments& arguments = kernel.rows;
  const int row_threads = 1 << kernel.row_shift;
  const int64_t row = (int64_t{block_index()} * kQuantizeThreads + thread_index()) >> kernel.row_shift;
  const int first = (thread_index() & (row_threads - 1)) * kThreadValues;
  const int step = row_threads * kThreadValues;
  bool live = row < arguments.rows;
  float significand = 1;
  if (live && arguments.experts != 0) {
    live = expert_of_slot(arguments.routing, arguments.experts, row) >= 0;
    significand =
        float_from_bits((float_bits(weight_of_slot(arguments.routing, row)) & 0x7FFFFFU) | 0x3F000000U);
  }
  const int k = live ? arguments.k : 0;
  const int end = live ? static_cast<int>(arguments.output.stride) : 0;
  const uint8_t* input = arguments.input + (live ? row : 0) * arguments.input_stride;
  prefetch_share(arguments.prefetch);
  ptx::wait_for_predecessor();
  ptx::release_successor();

  const Piece<kType> kept(input, k, first);
  uint32_t bits = kept.largest_bits();
  for (int position = first + step; position < end; position += step) {
    bits = max(bits, Piece<kType>(input, k, position).largest_bits());
  }
  const float largest = ptx::widen_half<kType>(largest_in_row(bits, row_threads), 0);
  if (first >= end) return;
  const uint32_t exponent = scale_exponent(largest * significand);
  const float multiplier = float_from_bits((254 - exponent) << 23) * significand;
  kept.store(arguments, row, multiplier);
  for (int position = first + step; position < end; position += step) {
    Piece<kType>(input, k, position).store(arguments, row, multiplier);
  }
  // The conversion saturates, which would hide an infinity.
  if (first == 0) {
    arguments.output.scales[row] = is_finite(largest) ? float_from_bits(exponent << 23) / significand : NAN;
  }
}

}  // namespace

void launch_quantize(const Queue& queue, DType dtype, const QuantizeArguments& arguments) {
  const uint32_t row_threads =
      std::min<uint32_t>(std::bit_ceil(arguments.output.stride / kThreadValues), kQuantizeThreads);
  const int blocks = ceil_div(arguments.rows, kQuantizeThreads / row_threads);
  const Grid grid{std::max(blocks, arguments.prefetch.bytes > 0 ? queue.device.processors : 0),
                  kQuantizeThreads, sizeof(WarpMaxima)};
  const KernelArguments kernel{arguments, std::countr_zero(row_threads)};
  if (dtype == BILLFISH_BF16) {
    launch<quantize_kernel<BILLFISH_BF16>>(queue, grid, kernel);
  } else {
    launch<quantize_kernel<BILLFISH_F16>>(queue, grid, kernel);
  }
}

}  // namespace billfish::cuda
