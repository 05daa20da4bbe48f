// A hyper-connection's GEMM with few features, and each token's sum of squares, on mma.sync. An fp32 weight
// is split into two bf16 values, which keep more of it than TF32 would. The sums of squares are the diagonal
// of the tokens times themselves.
//
// Tile:     16 to 64 tokens (the MMA's M) by 8 or 24 features (its N), over one of the call's splits of k.
// Warps:    eight, each with the whole tile and its own blocks of 32 k.
// Barriers: one __syncthreads() at the end, after which the warps' accumulators are added in a fixed order.
//           The largest tile's tokens go through cp.async stages, with a __syncthreads() for each.
#include "core/host_device.hpp"
#include "cuda/pipeline/dispatch.cuh"
#include "cuda/pipeline/global.cuh"
#include "cuda/pipeline/split.cuh"
#include "cuda/pipeline/warp.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/prenorm/op.hpp"

namespace billfish::cuda::prenorm {
namespace {

constexpr int kWarps = 8;

template <int kAtomCount, int kGroupCount, int kUnrollCount, bool kStages>
struct Tile {
  static constexpr int kAtoms = kAtomCount;     // of 16 tokens
  static constexpr int kGroups = kGroupCount;   // of 8 features
  static constexpr int kUnroll = kUnrollCount;  // blocks of 32 k in flight
  static constexpr int kAccs = kAtoms * (kGroups + 1) * 4;

  static constexpr bool kIsStaged = kStages;

  union {
    float partial_sums[kWarps][kAccs][kWarp];
    // A block for each warp. Odd rows swap the halves of each 128 bytes, against bank conflicts.
    Vector<4> stages[kIsStaged ? kUnroll + 1 : 1][kIsStaged ? kAtoms * 16 : 1][kWarps * 4];
  };
};

// A lane's share of one block of 32 k: eight neighbouring values of each of its tokens and features.
template <typename Tile>
struct Operands {
  Vector<4> tokens[Tile::kAtoms][2];
  Vector<4> weights[Tile::kGroups][2];
};

template <typename Tile>
class WarpAcc {
 public:
  __device__ __forceinline__ void add(const Operands<Tile>& block) {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      uint32_t parts[Tile::kGroups][2][2];
#pragma unroll
      for (int group = 0; group < Tile::kGroups; ++group) split(block.weights[group][step], parts[group]);
#pragma unroll
      for (int atom = 0; atom < Tile::kAtoms; ++atom) {
        const Vector<4>(&rows)[2] = block.tokens[atom];
        const uint32_t tokens[4] = {rows[0].word[2 * step], rows[1].word[2 * step],
                                    rows[0].word[2 * step + 1], rows[1].word[2 * step + 1]};
#pragma unroll
        for (int i = 0; i < 2 * Tile::kGroups; ++i) {
          const uint32_t(&part)[2] = parts[i % Tile::kGroups][i / Tile::kGroups];
          ptx::mma<BILLFISH_BF16>(products_[atom][i % Tile::kGroups], tokens, part[0], part[1]);
        }
#pragma unroll
        for (int half = 0; half < 2; ++half)
          ptx::mma<BILLFISH_BF16>(squares_[atom][half], tokens, tokens[half], tokens[half + 2]);
      }
    }
  }

  // Indexed as [atom][group][4]. Each atom has one extra group, whose diagonal holds the squares.
  [[nodiscard]] __device__ __forceinline__ float at(int index) const {
    const int atom = index / 4 / (Tile::kGroups + 1);
    const int group = index / 4 % (Tile::kGroups + 1);
    return group < Tile::kGroups ? products_[atom][group][index % 4]
                                 : squares_[atom][index % 4 / 2][index % 4];
  }

 private:
  static __device__ __forceinline__ void split(const Vector<4>& floats, uint32_t (&parts)[2][2]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      split_into_bf16(float_from_bits(floats.word[2 * i]), float_from_bits(floats.word[2 * i + 1]),
                      parts[0][i], parts[1][i]);
    }
  }

  float products_[Tile::kAtoms][Tile::kGroups][4] = {};
  float squares_[Tile::kAtoms][2][4] = {};
};

// The part of the call that a CTA has. Rows past the last repeat it, and are never stored.
struct Share {
  int first_token;
  int first_feature;
  int first_block;
  int end_block;
};

__device__ __forceinline__ const Vector<4>* token_row(const PrenormParams& params, int token) {
  return reinterpret_cast<const Vector<4>*>(static_cast<const uint8_t*>(params.input) +
                                            min(token, static_cast<int>(params.m) - 1) * params.input_stride);
}

template <typename Tile>
__device__ __forceinline__ void load_weights(const PrenormParams& params, int first_feature, int block,
                                             Operands<Tile>& to) {
  const int chunk = block * 4 + lane_index() % 4;
#pragma unroll
  for (int i = 0; i < 2 * Tile::kGroups; ++i) {
    const int feature = min(first_feature + i / 2 * 8 + lane_index() / 4, static_cast<int>(params.n) - 1);
    to.weights[i / 2][i % 2] = reinterpret_cast<const Vector<4>*>(
        params.weights + feature * (params.weights_stride / 4))[2 * chunk + i % 2];
  }
}

template <typename Tile>
__device__ __forceinline__ void add_direct(const PrenormParams& params, const Share& share,
                                           WarpAcc<Tile>& acc) {
  const int warp = warp_index();
#pragma unroll 1
  for (int first = share.first_block; first < share.end_block; first += kWarps * Tile::kUnroll) {
    Operands<Tile> blocks[Tile::kUnroll] = {};
#pragma unroll
    for (int i = 0; i < Tile::kUnroll; ++i) {
      // Calls with few tokens have short splits of k, which must reach every warp. Otherwise a warp takes
      // neighbouring blocks, to read whole cache lines.
      const int block = first + (Tile::kAtoms == 1 ? i * kWarps + warp : warp * Tile::kUnroll + i);
      if (block >= share.end_block) continue;
#pragma unroll
      for (int row = 0; row < 2 * Tile::kAtoms; ++row) {
        blocks[i].tokens[row / 2][row % 2] =
            token_row(params, share.first_token + row * 8 + lane_index() / 4)[block * 4 + lane_index() % 4];
      }
      load_weights(params, share.first_feature, block, blocks[i]);
    }
    // Without this, ptxas saves registers by waiting for some loads before it issues the rest.
    __syncwarp();
#pragma unroll
    for (const Operands<Tile>& block : blocks) acc.add(block);
  }
}

// Memory stays busy during the MMAs, and a warp copies 512 bytes of one row at a time. The weights, which are
// in L2, are loaded into registers one stage ahead.
template <typename Tile>
__device__ __forceinline__ void add_staged(const PrenormParams& params, const Share& share, Tile& shared,
                                           WarpAcc<Tile>& acc) {
  constexpr int kStages = Tile::kUnroll + 1;
  const int warp = warp_index();
  const int lane = lane_index();
  const auto copy = [&](int first, int stage) {
#pragma unroll
    for (int i = 0; i < 2 * Tile::kAtoms; ++i) {
      const int row = i * kWarps + warp;
      if (first + lane / 4 < share.end_block) {
        ptx::cp_async(ptx::shared_address(&shared.stages[stage][row][lane ^ warp % 2 * 4]),
                      token_row(params, share.first_token + row) + (first * 4 + lane));
      }
    }
    ptx::cp_async_commit();
  };
  Operands<Tile> next;
  load_weights(params, share.first_feature,
               min(share.first_block + warp, static_cast<int>(params.k) / kDepthMultiple - 1), next);
#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) copy(share.first_block + stage * kWarps, stage);
#pragma unroll 1
  for (int first = share.first_block, stage = 0; first < share.end_block;
       first += kWarps, stage = (stage + 1) % kStages) {
    ptx::cp_async_wait<kStages - 2>();
    __syncthreads();
    Operands<Tile> block = next;
    load_weights(params, share.first_feature, min(first + kWarps + warp, share.end_block - 1), next);
    __syncwarp();  // or ptxas queues those loads behind the copies, which wait for memory
    copy(first + (kStages - 1) * kWarps, (stage + kStages - 1) % kStages);
    if (first + warp >= share.end_block) continue;
#pragma unroll
    for (int i = 0; i < 2 * Tile::kAtoms; ++i)
      block.tokens[i / 2][i % 2] = shared.stages[stage][i * 8 + lane / 4][(warp * 4 + lane % 4) ^ (lane & 4)];
    acc.add(block);
  }
  __syncthreads();  // before the partial sums overwrite the stages
}

template <typename Tile>
__global__ void __launch_bounds__(kWarps* kWarp, Tile::kAtoms > 1 ? 1 : 3)
    prenorm_kernel(const __grid_constant__ PrenormParams params) {
  const int columns = ceil_div(static_cast<int>(params.n), Tile::kGroups * 8);
  const int windows = ceil_div(static_cast<int>(params.m), Tile::kAtoms * 16);
  const int first_feature = block_index() % columns * Tile::kGroups * 8;
  const int first_token = block_index() / columns % windows * Tile::kAtoms * 16;
  const int split = block_index() / columns / windows;
  const Share share{first_token, first_feature, params.first_block(split), params.first_block(split + 1)};
  const int warp = warp_index();
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  WarpAcc<Tile> acc;
  auto& shared = ptx::shared_storage<Tile>();
  if constexpr (Tile::kIsStaged) {
    add_staged(params, share, shared, acc);
  } else {
    add_direct(params, share, acc);
  }

  const int lane = lane_index();
#pragma unroll
  for (int i = 0; i < Tile::kAccs; ++i) shared.partial_sums[warp][i][lane] = acc.at(i);
  __syncthreads();
  for (int i = warp; i < Tile::kAccs; i += kWarps) {
    float sum = 0;
#pragma unroll
    for (int other = 0; other < kWarps; ++other) sum += shared.partial_sums[other][i][lane];
    const int token = first_token + i / 4 / (Tile::kGroups + 1) * 16 + i % 4 / 2 * 8 + lane / 4;
    const int group = i / 4 % (Tile::kGroups + 1);
    const int column = lane % 4 * 2 + i % 2;
    const int64_t row = split * params.m + token;
    if (token >= params.m) continue;
    if (group == Tile::kGroups) {
      if (column == lane / 4 && first_feature == 0) params.squares[row] = sum;
    } else if (const int feature = first_feature + group * 8 + column; feature < params.n) {
      params.output[row * params.n + feature] = sum;
    }
  }
}

}  // namespace

void launch_prenorm(const Stream& stream, size_t tile, const PrenormParams& params) {
  with_index<kTiles.size()>(tile, [&](auto index) {
    constexpr TileShape kShape = kTiles[decltype(index)::value];
    using Chosen = Tile<kShape.atoms, kShape.groups, kShape.unroll, kShape.is_staged>;
    const Grid grid{.blocks = kShape.blocks(params),
                    .threads = kWarps * kWarp,
                    .shared_bytes = sizeof(Chosen),
                    .needs_l1 = kShape.atoms > 1};
    launch<prenorm_kernel<Chosen>>(stream, grid, params);
  });
}

}  // namespace billfish::cuda::prenorm
