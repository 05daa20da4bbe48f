// The second pass: adds up the slices' sums, and from them makes a token's x, post and comb.
//
// Tile:     a CTA for each token, the last first, since L2 still holds what the first pass wrote last.
// Warps:    all add up the sums. The last then takes the Sinkhorn steps, while the others collapse and norm
//           the streams, which they began to load before the sums arrived.
// Barriers: __syncthreads() after the sums, and a named barrier of the collapsing warps for x's squares.
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/rsqrt.cuh"
#include "ops/hyper/sm80.cuh"

namespace billfish::cuda::hyper {
namespace {

constexpr int kMostCollapseWarps = 16;
constexpr int kHeld = 2;  // vectors of each stream in a thread's registers. Wider rows also go through x.

struct FastMath {
  static __device__ __forceinline__ float exp(float value) { return ptx::fast_exp2(value * 1.44269504F); }
  static __device__ __forceinline__ float reciprocal(float value) { return ptx::fast_reciprocal(value); }
  static __device__ __forceinline__ float rsqrt(float value) { return ptx::fast_rsqrt(value); }
};

// The norm's weights for the held vectors follow it.
struct CollapseShared {
  Vector<4> sums[kMostCollapseWarps][HyperParams::kSums / 4];
  Vector<4> squares[kMostCollapseWarps / 4];
};

// Eight columns of a token's streams.
struct StreamVectors {
  __device__ __forceinline__ void load(const uint8_t* row, int width, int column) {
#pragma unroll
    for (int i = 0; i < kStreams; ++i) ptx::load_global_cg(words[i], row + (i * width + column) * 2);
  }

  // Adds the squares of the rounded result to `squares`.
  __device__ __forceinline__ Vector<4> collapse(const float (&pre)[kStreams], float& squares) const {
    Vector<4> x;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      float sums[2] = {};
#pragma unroll
      for (int i = 0; i < 2 * kStreams; ++i)
        sums[i % 2] =
            fmaf(pre[i / 2], ptx::widen_half<BILLFISH_BF16>(words[i / 2][word], i % 2), sums[i % 2]);
      x.word[word] = ptx::round_to_pair<BILLFISH_BF16>(sums[0], sums[1]);
      const float first = ptx::widen_half<BILLFISH_BF16>(x.word[word], 0);
      const float second = ptx::widen_half<BILLFISH_BF16>(x.word[word], 1);
      squares += fmaf(first, first, second * second);
    }
    return x;
  }

  uint32_t words[kStreams][4];
};

template <DType kNorm>
__device__ __forceinline__ Vector<4> normed(Vector<4> x, float inverse, const uint8_t* weights) {
  Vector<4> vectors[dtype_bytes(kNorm) / 2];
#pragma unroll
  for (int i = 0; i < dtype_bytes(kNorm) / 2; ++i) vectors[i] = Vector<4>::load(weights + i * 16);
  const auto value = [&](int i) {
    const float scaled = ptx::widen_half<BILLFISH_BF16>(x.word[i / 2], i % 2) * inverse;
    if constexpr (kNorm == BILLFISH_F32) {
      return scaled * float_from_bits(vectors[i / 4].word[i % 4]);
    } else {
      return scaled * ptx::widen_half<kNorm>(vectors[0].word[i / 2], i % 2);
    }
  };
#pragma unroll
  for (int i = 0; i < 4; ++i) x.word[i] = ptx::round_to_pair<BILLFISH_BF16>(value(2 * i), value(2 * i + 1));
  return x;
}

// Eight lanes read one slice's sums. A thread's first kLoads loads are issued before it needs any.
class SliceSums {
 public:
  __device__ __forceinline__ SliceSums(const SlicedArguments& arguments, int token)
      : first_(reinterpret_cast<const Vector<4>*>(arguments.params.sums_of(token, arguments.slices)) +
               threadIdx.x),
        left_(arguments.slices * (HyperParams::kSums / 4) - thread_index()) {}

  __device__ __forceinline__ void load() {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (i * block_threads() < left_) ptx::load_global_cg(loaded_[i], first_ + i * block_threads());
    }
  }

  // Returns sum number `lane`, with the same bits in every warp.
  __device__ __forceinline__ float total(CollapseShared& shared) {
    float acc[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kLoads; ++i) acc[i % 4] += float_from_bits(loaded_[i / 4][i % 4]);
#pragma unroll 1
    for (int next = kLoads * block_threads(); next < left_; next += block_threads()) {
      ptx::load_global_cg(loaded_[0], first_ + next);
#pragma unroll
      for (int i = 0; i < 4; ++i) acc[i] += float_from_bits(loaded_[0][i]);
    }
    Vector<4> of_warp;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      acc[i] += __shfl_xor_sync(kAllLanes, acc[i], 8);
      of_warp.word[i] = float_bits(acc[i] + __shfl_xor_sync(kAllLanes, acc[i], 16));
    }
    if (lane_index() < 8) shared.sums[threadIdx.x / kWarp][lane_index()] = of_warp;
    __syncthreads();
    float totals[4] = {};
#pragma unroll
    for (int warp = 0; warp < kMostCollapseWarps; ++warp)
      totals[warp % 4] += float_from_bits(shared.sums[warp][lane_index() / 4].word[lane_index() % 4]);
    return (totals[0] + totals[1]) + (totals[2] + totals[3]);
  }

 private:
  static constexpr int kLoads = 4;
  const Vector<4>* first_;
  int left_;  // vectors from `first_` on
  uint32_t loaded_[kLoads][4] = {};
};

// Lane f has logit f, and every lane takes the same steps.
__device__ __forceinline__ void write_post_and_comb(const HyperParams& params, int token, float logit) {
  float comb[kStreams][kStreams];
#pragma unroll
  for (int i = 0; i < kStreams * kStreams; ++i)
    comb[i / kStreams][i % kStreams] = __shfl_sync(kAllLanes, logit, HyperParams::kFirstOfComb + i);
  if (lane_index() / kStreams == 1)
    params.post[token * kStreams + lane_index() % kStreams] = 2 * mixing::sigmoid<FastMath>(logit);
  mixing::sinkhorn<FastMath>(comb, params.eps, static_cast<int>(params.iterations));
  if (lane_index() != 0) return;
#pragma unroll
  for (int i = 0; i < kStreams; ++i) {
    reinterpret_cast<Vector<4>*>(params.comb)[token * kStreams + i] = {
        {float_bits(comb[i][0]), float_bits(comb[i][1]), float_bits(comb[i][2]), float_bits(comb[i][3])}};
  }
}

template <DType kNorm>
__global__ void __launch_bounds__(kMostCollapseWarps* kWarp, 2)
    collapse_kernel(const __grid_constant__ SlicedArguments arguments) {
  constexpr int kNormBytes = dtype_bytes(kNorm);
  const HyperParams& params = arguments.params;
  const int token = static_cast<int>(params.tokens) - 1 - block_index();
  const int width = static_cast<int>(params.width);
  const int threads = block_threads() - kWarp;  // that collapse
  const int warp = warp_index();
  const bool collapses = warp * kWarp < threads;
  const auto column_of = [&](int vector) { return (vector * threads + thread_index()) * 8; };
  auto& shared = ptx::shared_storage<CollapseShared>();
  const auto* norm = static_cast<const uint8_t*>(params.norm);
  const auto* held_norm = reinterpret_cast<const uint8_t*>(&shared + 1);
  ptx::pdl_launch_dependents();

  // The first pass has waited and fenced, so the weights can be read while it runs.
  const int feature = min(lane_index(), params.features - 1);
  const float scale = params.scale_of(feature);
  const float base = params.base[feature];
#pragma unroll
  for (int i = 0; i < kHeld * kNormBytes / 2; ++i) {
    const int offset = column_of(i % kHeld) * kNormBytes + i / kHeld * 16;
    if (norm != nullptr && collapses && column_of(i % kHeld) < width)
      ptx::cp_async(ptx::shared_address(held_norm) + offset, norm + offset);
  }
  // Zeros stand for the warps that a narrow token lacks.
#pragma unroll 1
  for (int absent = threads / kWarp + 1 + warp; absent < kMostCollapseWarps; absent += threads / kWarp + 1)
    shared.sums[absent][lane_index() / 4].word[lane_index() % 4] = 0;
  if (thread_index() < kMostCollapseWarps / 4) shared.squares[thread_index()] = {};
  const uint8_t* row = params.merged_of(token);
  SliceSums slice_sums(arguments, token);
  ptx::pdl_wait();

  slice_sums.load();
  StreamVectors held[kHeld];
  if (collapses) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i].load(row, width, min(column_of(i), width - 8));
  }
  // Without this, ptxas waits for the sums before it issues the last loads.
  __syncwarp();
  const float sum = slice_sums.total(shared);
  const float stream_squares = __shfl_sync(kAllLanes, sum, HyperParams::kFeatures + token % 8);
  const float logit = fmaf(
      sum * scale, mixing::inverse_rms<FastMath>(stream_squares, kStreams * width, params.norm_eps), base);
  if (!collapses) {
    if (params.features == HyperParams::kFeatures) write_post_and_comb(params, token, logit);
    return;
  }

  const float own_pre = mixing::sigmoid<FastMath>(logit) + params.eps;
  float pre[kStreams];
#pragma unroll
  for (int i = 0; i < kStreams; ++i) pre[i] = __shfl_sync(kAllLanes, own_pre, i);
  uint8_t* x = params.x_of(token);
  float squares = 0;
  Vector<4> held_x[kHeld] = {};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (column_of(i) < width) held_x[i] = held[i].collapse(pre, squares);
  }
#pragma unroll 1
  for (int column = column_of(kHeld); column < width; column += threads * 8) {
    held[0].load(row, width, column);
    held[0].collapse(pre, squares).store(x + column * 2);
  }

  if (norm != nullptr) {
    squares = warp_reduce(squares, [](float a, float b) { return a + b; });
    if (lane_index() == 0) shared.squares[warp / 4].word[warp % 4] = float_bits(squares);
    ptx::cp_async_wait_all();
    ptx::named_barrier_sync(1, threads);
    float totals[4] = {};
#pragma unroll
    for (int i = 0; i < kMostCollapseWarps; ++i)
      totals[i % 4] += float_from_bits(shared.squares[i / 4].word[i % 4]);
    const float inverse = mixing::inverse_rms<FastMath>((totals[0] + totals[1]) + (totals[2] + totals[3]),
                                                        width, params.norm_eps);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (column_of(i) < width)
        held_x[i] = normed<kNorm>(held_x[i], inverse, held_norm + column_of(i) * kNormBytes);
    }
#pragma unroll 1
    for (int column = column_of(kHeld); column < width; column += threads * 8)
      normed<kNorm>(Vector<4>::load(x + column * 2), inverse, norm + column * kNormBytes)
          .store(x + column * 2);
  }
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (column_of(i) < width) held_x[i].store(x + column_of(i) * 2);
  }
}

}  // namespace

void launch_collapse(const Stream& stream, const SlicedArguments& arguments) {
  const HyperParams& params = arguments.params;
  constexpr int kWarpColumns = kWarp * kHeld * 8;
  const int warps = std::min(static_cast<int>(ceil_div(params.width, kWarpColumns)), kMostCollapseWarps - 1);
  const DType dtype = params.norm == nullptr ? BILLFISH_BF16 : params.norm_dtype;
  const Grid grid{.blocks = params.tokens,
                  .threads = (warps + 1) * kWarp,
                  .shared_bytes = sizeof(CollapseShared) + dtype_bytes(dtype) * warps * kWarpColumns,
                  .needs_l1 = params.tokens > kMostNarrowTokens};
  if (dtype == BILLFISH_BF16) return launch<collapse_kernel<BILLFISH_BF16>>(stream, grid, arguments);
  if (dtype == BILLFISH_F16) return launch<collapse_kernel<BILLFISH_F16>>(stream, grid, arguments);
  launch<collapse_kernel<BILLFISH_F32>>(stream, grid, arguments);
}

}  // namespace billfish::cuda::hyper
