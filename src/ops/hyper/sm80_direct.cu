// The first pass for few tokens, whose time is the length of one warp's chain of instructions. So a warp has
// as little to do as an MMA allows, and loads all of it at once, straight into registers.
//
// Tile:     eight tokens by one slice of the columns.
// Warps:    one for each stream and each block of 32 columns. It merges that stream, and multiplies it by fn.
// Barriers: one __syncthreads(), after which the warps' sums are added in a fixed order.
#include "cuda/ptx/prefetch.cuh"
#include "ops/hyper/sm80.cuh"

namespace billfish::cuda::hyper {
namespace {

template <int kWarps>
struct DirectShared {
  float sums[kWarps][kGroup][HyperParams::kSums + 4];  // padded against bank conflicts
};

// A lane's addresses. Tokens, columns and features past the last repeat it, and are never used.
struct DirectSources {
  __device__ __forceinline__ DirectSources(const HyperParams& params, int token, int stream, int column) {
    const int width = static_cast<int>(params.width);
#pragma unroll
    for (int atom = 0; atom < kAtoms; ++atom) {
      const int feature = min(atom * 8 + lane_index() / 4, params.features - 1);
      weights[atom] =
          reinterpret_cast<const Vector<4>*>(params.fn + ((feature * kStreams + stream) * width + column));
    }
#pragma unroll
    for (int i = 0; i < kStreams; ++i)
      streams[i] = params.streams_of(token) + ((params.y == nullptr ? stream : i) * width + column) * 2;
    // Without an update these are never used. Loading something all the same saves a branch among the loads.
    const bool has_update = params.y != nullptr;
    y = has_update ? params.y_of(token) + column * 2 : streams[0];
    post = has_update ? params.update_post + (token * kStreams + stream) : params.fn;
    comb = has_update ? params.update_comb + (token * kStreams * kStreams + stream) : params.fn;
  }

  const Vector<4>* weights[kAtoms];
  const uint8_t* streams[kStreams];
  const uint8_t* y;
  const float* post;
  const float* comb;
};

template <int kWarps>
__global__ void __launch_bounds__(kWarps* kWarp, 16 / kWarps)
    direct_kernel(const __grid_constant__ SlicedArguments arguments) {
  if (only_fences()) return;
  const HyperParams& params = arguments.params;
  const int width = static_cast<int>(params.width);
  const int tokens = static_cast<int>(params.tokens);
  const int warp = warp_index();
  const int slice = (block_index() - 1) % arguments.slices;
  const int first_token = (block_index() - 1) / arguments.slices * kGroup;
  const int token = first_token + lane_index() / 4;
  const int stream = warp % kStreams;
  const int block_column = slice * arguments.columns + warp / kStreams * kBlock;
  const int column = block_column + lane_index() % 4 * 8;
  const DirectSources sources(params, min(token, tokens - 1), stream, min(column, width - 8));
  if (first_token == 0 && lane_index() < params.features && block_column < width)
    ptx::prefetch_line_to_l2(params.fn + ((lane_index() * kStreams + stream) * width + block_column));
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  Vector<4> weights[kAtoms][2];
#pragma unroll
  for (int i = 0; i < 2 * kAtoms; ++i) weights[i / 2][i % 2] = sources.weights[i / 2][i % 2];
  Columns columns{.y = Vector<4>::load(sources.y)};
#pragma unroll
  for (int i = 0; i < kStreams; ++i) columns.streams[i] = Vector<4>::load(sources.streams[i]);
  const float post = *sources.post;
  const float comb[kStreams] = {sources.comb[0], sources.comb[4], sources.comb[8], sources.comb[12]};
  // Without this, ptxas waits for some loads before it issues the rest.
  __syncwarp();

  Vector<4> values = columns.streams[0];
  if (params.y != nullptr) {
#pragma unroll
    for (int word = 0; word < 4; ++word) values.word[word] = columns.merged(word, post, comb);
    if (token < tokens && column < width)
      values.store(params.updated_of(token) + (stream * width + column) * 2);
  }
  if (column >= width) values = {};
  GroupAcc acc;
  acc.add(values, [&](int atom, int half) { return fragment_of(weights[atom][half]); });

  auto& shared = ptx::shared_storage<DirectShared<kWarps>>();
#pragma unroll
  for (int i = 0; i < 2 * (kAtoms + 1); ++i)
    shared.sums[warp][lane_index() % 4 * 2 + i % 2][i / 2 * 8 + lane_index() / 4] = acc.sum(i / 2, i % 2);
  __syncthreads();
#pragma unroll
  for (int first = 0; first < kGroup; first += kWarps) {
    const int place = first + warp;
    if (first_token + place >= tokens) break;
    float sum = shared.sums[0][place][lane_index()];
#pragma unroll
    for (int other = 1; other < kWarps; ++other) sum += shared.sums[other][place][lane_index()];
    params.sums_of(first_token + place, arguments.slices)[slice * HyperParams::kSums + lane_index()] = sum;
  }
}

template <int kWarps>
void launch_direct_with(const Stream& stream, const SlicedArguments& arguments) {
  const Grid grid{.blocks = 1 + ceil_div(arguments.params.tokens, kGroup) * arguments.slices,
                  .threads = kWarps * kWarp,
                  .shared_bytes = sizeof(DirectShared<kWarps>)};
  launch<direct_kernel<kWarps>>(stream, grid, arguments);
}

}  // namespace

void launch_direct(const Stream& stream, const TileShape& tile, const SlicedArguments& arguments) {
  if (tile.warps == 4) return launch_direct_with<4>(stream, arguments);
  launch_direct_with<8>(stream, arguments);
}

}  // namespace billfish::cuda::hyper
