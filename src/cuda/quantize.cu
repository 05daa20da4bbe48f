// One warp serves one row, and reads it twice: for its largest magnitude, and then from cache.
#include "cuda/quantize.hpp"

#include "cuda/launch.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/slabs.hpp"
#include "cuda/warp.cuh"

namespace billfish::cuda {
namespace {

constexpr int kRowsPerBlock = 4;
constexpr int kLaneValues = 16;

template <DType kType>
__device__ __forceinline__ float largest_magnitude(const Words4* row, int k) {
  // Magnitudes order as their bits do, with NaN on top.
  uint32_t largest = 0;
#pragma unroll 8
  for (int i = lane_index(); i < k / 8; i += kWarp) {
    const Words4 pairs = row[i];
#pragma unroll
    for (const uint32_t pair : pairs.word) largest = __vmaxu2(largest, pair & 0x7FFF7FFFU);
  }
  const uint32_t bits = __reduce_max_sync(kAllLanes, max(largest >> 16, largest & 0xFFFFU));
  return ptx::widen_half<kType>(bits, 0);
}

// The biased exponent of the smallest power of two that brings `largest` within e4m3's range.
__device__ __forceinline__ uint32_t scale_exponent(float largest) {
  return min(max((float_bits(largest * (1 / kE4m3Max)) + 0x7FFFFFU) >> 23, 1U), 253U);
}

template <DType kType>
__global__ void __launch_bounds__(kRowsPerBlock* kWarp)
    quantize_kernel(const __grid_constant__ QuantizeArguments arguments) {
  ptx::wait_for_predecessor();
  ptx::release_successor();
  const int64_t row = int64_t{block_index()} * kRowsPerBlock + warp_index();
  if (row >= arguments.rows) return;
  float significand = 1;
  if (arguments.experts != 0) {
    if (expert_of_slot(arguments.routing, arguments.experts, row) < 0) return;
    significand =
        float_from_bits((float_bits(weight_of_slot(arguments.routing, row)) & 0x7FFFFFU) | 0x3F000000U);
  }
  const uint8_t* input = arguments.input + row * arguments.input_stride;
  const float largest = largest_magnitude<kType>(reinterpret_cast<const Words4*>(input), arguments.k);
  const uint32_t exponent = scale_exponent(largest * significand);
  const float multiplier = float_from_bits((254 - exponent) << 23) * significand;
  if (lane_index() == 0) {
    // The conversion saturates, which would hide an infinity.
    arguments.output.scales[row] = is_finite(largest) ? float_from_bits(exponent << 23) / significand : NAN;
  }

  uint8_t* output = arguments.output.values + row * arguments.output.stride;
#pragma unroll 4
  for (int position = lane_index() * kLaneValues; position < static_cast<int>(arguments.output.stride);
       position += kWarp * kLaneValues) {
    Words4 codes{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int column = folded_position(position + i * 4);
      const uint64_t quad = column < arguments.k ? reinterpret_cast<const uint64_t*>(input)[column / 4] : 0;
      float values[4];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        values[j] = ptx::widen_half<kType>(static_cast<uint32_t>(quad >> j / 2 * 32), j % 2);
      codes.word[i] = ptx::round_to_e4m3_pair(values[0] * multiplier, values[1] * multiplier) |
                      ptx::round_to_e4m3_pair(values[2] * multiplier, values[3] * multiplier) << 16;
      if (kType == BILLFISH_F16 && column < arguments.k) {
        reinterpret_cast<uint64_t*>(arguments.bf16_copy + row * arguments.k)[column / 4] =
            ptx::round_to_pair<BILLFISH_BF16>(values[0], values[1]) |
            uint64_t{ptx::round_to_pair<BILLFISH_BF16>(values[2], values[3])} << 32;
      }
    }
    *reinterpret_cast<Words4*>(output + position) = codes;
  }
}

}  // namespace

void launch_quantize(const Queue& queue, DType dtype, const QuantizeArguments& arguments) {
  const Grid grid{ceil_div(arguments.rows, kRowsPerBlock), kRowsPerBlock * kWarp};
  if (dtype == BILLFISH_BF16) {
    launch<quantize_kernel<BILLFISH_BF16>>(queue, grid, arguments);
  } else {
    launch<quantize_kernel<BILLFISH_F16>>(queue, grid, arguments);
  }
}

}  // namespace billfish::cuda
