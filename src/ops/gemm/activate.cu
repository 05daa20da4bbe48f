// One to eight warps take a row, and each thread eight outputs at a time. The routed experts' CTAs come
// first, and then the shared expert's.
#include "ops/gemm/activate.hpp"

#include <algorithm>
#include <bit>

#include "cuda/pipeline/floats.cuh"
#include "cuda/pipeline/warp.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/runtime/launch.cuh"
#include "formats/activation.hpp"

namespace billfish::cuda {
namespace {

constexpr int kActivateThreads = 256;
constexpr int kActivatedValues = 8;

struct DeviceMath {
  using Floats = float;

  static __device__ __forceinline__ float exponential(float power) {
    return ptx::fast_exp2(power * 1.44269504F);
  }
  static __device__ __forceinline__ float divide(float a, float b) { return a * ptx::fast_reciprocal(b); }
  static __device__ __forceinline__ float at_most(float a, float limit) { return ptx::min_or_nan(a, limit); }
  static __device__ __forceinline__ float at_least(float a, float limit) { return ptx::max_or_nan(a, limit); }
};

struct ActivateGrid {
  ActivateArguments arguments;
  int row_shifts[2];  // log2 of the threads for a row
  int routed_blocks;
};

__device__ __forceinline__ float half_of(DType dtype, uint32_t pair, int half) {
  return dtype == BILLFISH_BF16 ? ptx::widen_half<BILLFISH_BF16>(pair, half)
                                : ptx::widen_half<BILLFISH_F16>(pair, half);
}

// Every warp of a row sums it for itself, which is cheaper than a barrier. A lane takes 16 k at a time.
__device__ __forceinline__ float shared_gate_of(const SharedGate& gate, int64_t token) {
  const auto* input = reinterpret_cast<const Words4*>(gate.input + token * gate.input_stride);
  const auto* blocks = reinterpret_cast<const PackedBf16*>(gate.weights);
  float logit = 0;
#pragma unroll 4
  for (int fragment = lane_index(); fragment < gate.hidden / 16; fragment += kWarp) {
    const Words4 inputs[2] = {input[2 * fragment], input[2 * fragment + 1]};
#pragma unroll
    for (int lane = 0; lane < 4; ++lane) {  // of the MMA: these hold row 0, in their even registers
      const Words4 weights = blocks[fragment / 4].fragments[0][fragment % 4][lane];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        logit = fmaf(half_of(gate.dtype, inputs[i / 2].word[lane], i % 2),
                     ptx::widen_half<BILLFISH_BF16>(weights.word[i / 2 * 2], i % 2), logit);
      }
    }
  }
  logit = warp_reduce(logit, [](float a, float b) { return a + b; });
  const bool prepared =
      reinterpret_cast<const HeaderPrefix*>(gate.weights - kHeaderBytes)->is_for(gate.layout_hash);
  return prepared ? Activate<DeviceMath>::times_sigmoid(1, logit) : NAN;
}

// `before` multiplies the function's arguments, and `after` its result.
__device__ __forceinline__ void activate_run(const ActivateParams& params, int64_t first, float before,
                                             float after) {
  const bool pairs = params.has_pairs();
  uint32_t words[2][4] = {};
  ptx::load_global_cg(words[0], params.input + (pairs ? 2 * first : first));
  if (pairs) ptx::load_global_cg(words[1], params.input + 2 * first + kActivatedValues);
  float values[kActivatedValues];
#pragma unroll
  for (int i = 0; i < kActivatedValues; ++i) {
    const uint32_t pair = words[i / 4][i % 4];
    const float up =
        pairs ? half_of(params.input_dtype, pair, 1) : half_of(params.input_dtype, words[0][i / 2], i % 2);
    const float gate = half_of(params.input_dtype, pair, 0);
    values[i] =
        after *
        (params.applies ? Activate<DeviceMath>::apply(params.activation, before * gate, before * up) : up);
  }
  store_eight(params.output, params.output_dtype, first, values);
}

__global__ void __launch_bounds__(kActivateThreads)
    activate_kernel(const __grid_constant__ ActivateGrid grid) {
  const ActivateArguments& arguments = grid.arguments;
  // The next GEMM's weights and routing are complete, so it can start loading weights meanwhile.
  ptx::pdl_fence_and_launch_dependents();
  const bool is_shared = block_index() >= grid.routed_blocks;
  const ActivateParams& params = is_shared ? arguments.shared : arguments.routed;
  const int shift = grid.row_shifts[is_shared ? 1 : 0];
  const int64_t block = block_index() - (is_shared ? grid.routed_blocks : 0);
  const int64_t row = (block * kActivateThreads + thread_index()) >> shift;
  const bool live =
      row < params.rows && (is_shared || expert_of_slot(arguments.routing, arguments.experts, row) >= 0);
  float before = 1;
  float after = 1;
  if (live && !is_shared && arguments.weights_on_input) before = weight_of_slot(arguments.routing, row);
  // The layer's input is older than the GEMM before, so this overlaps that.
  if (live && is_shared && arguments.gate.weights != nullptr) after = shared_gate_of(arguments.gate, row);
  ptx::pdl_wait();
  if (arguments.arrivals != nullptr && block_index() == 0) {
    for (int i = thread_index(); i < arguments.arrival_count; i += kActivateThreads)
      arguments.arrivals[i] = 0;
  }
  if (!live) return;
  for (int column = (thread_index() & ((1 << shift) - 1)) * kActivatedValues; column < params.width;
       column += kActivatedValues << shift) {
    activate_run(params, row * params.width + column, before, after);
  }
}

int row_shift_of(const ActivateParams& params) {
  const auto threads = std::bit_ceil(static_cast<unsigned>(params.width / kActivatedValues));
  return std::countr_zero(std::clamp<unsigned>(threads, kWarp, kActivateThreads));
}

int blocks_of(const ActivateParams& params) {
  return ceil_div(params.rows, kActivateThreads >> row_shift_of(params));
}

}  // namespace

void launch_activate(const Stream& stream, const ActivateArguments& arguments) {
  const ActivateGrid grid{arguments,
                          {row_shift_of(arguments.routed), row_shift_of(arguments.shared)},
                          blocks_of(arguments.routed)};
  launch<activate_kernel>(
      stream, {int64_t{grid.routed_blocks} + blocks_of(arguments.shared), kActivateThreads}, grid);
}

}  // namespace billfish::cuda
