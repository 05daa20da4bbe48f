// The router's logits for long batches: a GEMM through shared memory, which adds in logits.cuh's order.
//
// Tile:     128 experts by 32 to 128 tokens. A stage is 64 k of each.
// Warps:    eight, each with 32 experts and half of the tokens. All of them copy.
// Barriers: a __syncthreads() for each stage, after which it is full and the one before it can be refilled.
#include <algorithm>

#include "cuda/pipeline/dispatch.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/router/logits.cuh"

namespace billfish::cuda::router {
namespace {

constexpr int kStagedThreads = 256;

template <size_t kTile, DType kWeight>
struct StagedTile {
  using Weights = LaneWeights<kWeight>;
  static constexpr bool kIsF32 = kWeight == BILLFISH_F32;
  static constexpr int kExperts = kTiles[kTile].experts;
  static constexpr int kTokens = kTiles[kTile].groups * 8;
  // Two F32 stages fill SM86's shared memory, and each has three times the MMAs to hide a copy behind.
  static constexpr int kStages = kIsF32 ? 2 : kTiles[kTile].unroll / 2 + 1;
  static constexpr int kWeightRows = kIsF32 ? 2 * kExperts : kExperts;
  static constexpr int kAtoms = kExperts / 16 / 4;  // of a warp
  static constexpr int kGroups = kTokens / 8 / 2;

  // The experts' rows, then the tokens'. Odd rows swap their two blocks, against bank conflicts. An F32
  // block fills a row, so the second block's rows follow the first's, and odd rows swap neighbouring vectors.
  Vector<4> stages[kStages][kWeightRows + kTokens][kSwizzleChunks];
};

// Copies kRows rows of a matrix, eight threads to a cache line. What lies outside the matrix is zero.
template <int kRows>
class RowCopier {
 public:
  __device__ __forceinline__ RowCopier(const void* matrix, int64_t stride, int first_row, int rows,
                                       int hidden)
      : from_(static_cast<const uint8_t*>(matrix) + (first_row + thread_index() / kSwizzleChunks) * stride +
              thread_index() % kSwizzleChunks * kChunkBytes),
        stride_(stride * kRowsAtOnce),
        rows_left_(rows - first_row - thread_index() / kSwizzleChunks),
        steps_(ceil_div(hidden / 8 - thread_index() % kSwizzleChunks, kSwizzleChunks)) {}

  // `to` is this thread's place in the first rows.
  __device__ __forceinline__ void copy(int step, uint32_t to) const {
    const uint8_t* from = from_ + step * kSwizzleBytes;
    const int rows_left = step < steps_ ? rows_left_ : 0;
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsAtOnce, from += stride_)
      ptx::cp_async_zfill(to + row * kSwizzleBytes, from, row < rows_left);
  }

 private:
  static constexpr int kRowsAtOnce = kStagedThreads / kSwizzleChunks;

  const uint8_t* from_;
  int64_t stride_;
  int rows_left_;
  int steps_;
};

template <typename Tile, DType kType>
__global__ void __launch_bounds__(kStagedThreads, 1)
    staged_logits_kernel(const __grid_constant__ LogitsArguments arguments) {
  constexpr int kAtoms = Tile::kAtoms;
  constexpr int kGroups = Tile::kGroups;
  const int expert_tiles = ceil_div(arguments.experts, Tile::kExperts);
  const int first_expert = block_index() % expert_tiles * Tile::kExperts;
  const int first_token = block_index() / expert_tiles * Tile::kTokens;
  const int lane = lane_index();
  const int warp_expert = warp_index() % 4 * kAtoms * 16;
  const int warp_token = warp_index() / 4 * kGroups * 8;
  auto& shared = ptx::shared_storage<Tile>();
  const int row_halves = Tile::kIsF32 ? arguments.hidden * 2 : arguments.hidden;
  const RowCopier<Tile::kExperts> experts(arguments.weight, int64_t{row_halves} * 2, first_expert,
                                          arguments.experts, row_halves);
  const RowCopier<Tile::kTokens> tokens(arguments.input, arguments.input_stride, first_token,
                                        arguments.tokens, arguments.hidden);
  const auto copy = [&](int step, int stage) {
    const unsigned row = threadIdx.x / kSwizzleChunks;
    const uint32_t to =
        ptx::shared_address(&shared.stages[stage][row][threadIdx.x % kSwizzleChunks ^ row % 2 * 4]);
    if constexpr (Tile::kIsF32) {
      const uint32_t f32_to =
          ptx::shared_address(&shared.stages[stage][row][threadIdx.x % kSwizzleChunks ^ row % 2]);
      experts.copy(step * 2, f32_to);
      experts.copy(step * 2 + 1, f32_to + Tile::kExperts * kSwizzleBytes);
    } else {
      experts.copy(step, to);
    }
    tokens.copy(step, to + Tile::kWeightRows * kSwizzleBytes);
    ptx::cp_async_commit();
  };
  ptx::pdl_wait();
  ptx::pdl_fence_and_launch_dependents();
#pragma unroll
  for (int step = 0; step < Tile::kStages - 1; ++step) copy(step, step);

  float logits[kAtoms * kGroups][4] = {};
  const int steps = ceil_div(arguments.hidden, 64);
  const uint32_t same_order = ptx::opaque(0x3210);
  int stage = 0;
#pragma unroll 1
  for (int step = 0; step < steps;) {
    float part[kAtoms * kGroups][4] = {};
#pragma unroll 1
    for (const int end = min(step + blocks_in_part(arguments.hidden) / 2, steps); step < end; ++step) {
      ptx::cp_async_wait<Tile::kStages - 2>();
      __syncthreads();
      copy(step + Tile::kStages - 1, stage == 0 ? Tile::kStages - 1 : stage - 1);
#pragma unroll
      for (int block = 0; block < 2; ++block) {
        const auto load = [&](int row) { return shared.stages[stage][row + lane / 4][lane % 8 ^ block * 4]; };
        typename Tile::Weights weights[kAtoms * 2];
#pragma unroll
        for (int i = 0; i < kAtoms * 2; ++i) {
          if constexpr (Tile::kIsF32) {
            const auto& row = shared.stages[stage][block * Tile::kExperts + warp_expert + i * 8 + lane / 4];
            const int first = lane % 4 * 2 + lane / 4 % 2;
            weights[i] = {{row[first], row[first ^ 1]}};
          } else {
            weights[i] = load(warp_expert + i * 8);
            // A fragment interleaves two loads. Unless that takes an instruction, ptxas moves it for every
            // MMA.
#pragma unroll
            for (uint32_t& word : weights[i].word) word = ptx::permute_bytes(word, 0, same_order);
          }
        }
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          // The branch also stops ptxas from starting so many MMAs at once that their products spill.
          if (group == 4 && first_token + warp_token + group * 8 >= arguments.tokens) break;
          const Vector<4> input = load(Tile::kWeightRows + warp_token + group * 8);
#pragma unroll
          for (int atom = 0; atom < kAtoms; ++atom)
            add_block<kType>(part[atom * kGroups + group], weights[atom * 2], weights[atom * 2 + 1], input);
        }
      }
      stage = stage == Tile::kStages - 1 ? 0 : stage + 1;
    }
#pragma unroll
    for (int i = 0; i < kAtoms * kGroups * 4; ++i) logits[i / 4][i % 4] += part[i / 4][i % 4];
  }
  ptx::cp_async_wait<0>();

#pragma unroll
  for (int i = 0; i < kAtoms * kGroups * 4; ++i) {
    const int expert = first_expert + warp_expert + i / 4 / kGroups * 16 + i % 4 / 2 * 8 + lane / 4;
    const int token = first_token + warp_token + i / 4 % kGroups * 8 + lane % 4 * 2 + i % 2;
    if (expert < arguments.experts && token < arguments.tokens)
      arguments.logits[int64_t{token} * arguments.experts + expert] = logits[i / 4][i % 4];
  }
}

}  // namespace

void launch_staged_logits(const Stream& stream, size_t tile, const Router& router,
                          const LogitsArguments& arguments) {
  with_dtypes(router, [&]<DType kType, DType kWeight>() {
    with_index<kTiles.size() - kFirstStagedTile>(tile - kFirstStagedTile, [&](auto index) {
      using Tile =
          StagedTile<std::min(kFirstStagedTile + decltype(index)::value, last_tile(kWeight)), kWeight>;
      const Grid grid{
          int64_t{ceil_div(arguments.experts, Tile::kExperts)} * ceil_div(arguments.tokens, Tile::kTokens),
          kStagedThreads, sizeof(Tile)};
      launch<staged_logits_kernel<Tile, kType>>(stream, grid, arguments);
    });
  });
}

}  // namespace billfish::cuda::router
