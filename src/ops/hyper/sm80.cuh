// What the GPU's kernels share: the merge, and the first pass's MMAs.
//
// Eight tokens are the MMA's N, and a lane has eight neighbouring columns of one token in each block of 32.
// An fp32 weight is split into two bf16 terms, which are rows g and g + 8 of the MMA. The sums of squares are
// the diagonal of the tokens times themselves.
#pragma once

#include "cuda/pipeline/global.cuh"
#include "cuda/pipeline/split.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/hyper/mixing.hpp"

namespace billfish::cuda::hyper {

using mixing::kStreams;

inline constexpr int kBlock = 32;  // columns
inline constexpr int kGroup = 8;   // tokens
inline constexpr int kAtoms = HyperParams::kFeatures / 8;

struct SlicedArguments {
  HyperParams params;
  int columns;  // in a slice
  int slices;
};

void launch_direct(const Stream& stream, const TileShape& tile, const SlicedArguments& arguments);
void launch_staged(const Stream& stream, const TileShape& tile, const SlicedArguments& arguments);
void launch_collapse(const Stream& stream, const SlicedArguments& arguments);

// The second pass reads its weights early, so the first fences. That would delay any work, so CTA 0 has none.
__device__ __forceinline__ bool only_fences() {
  if (blockIdx.x != 0) return false;
  ptx::pdl_wait();
  ptx::pdl_fence_and_launch_dependents();
  return true;
}

// Eight columns of a token.
struct Columns {
  __device__ __forceinline__ void load(const HyperParams& params, int token, int column) {
    const int width = static_cast<int>(params.width);
#pragma unroll
    for (int i = 0; i < kStreams; ++i)
      streams[i] = Vector<4>::load(params.streams_of(token) + (i * width + column) * 2);
    if (params.y != nullptr) y = Vector<4>::load(params.y_of(token) + column * 2);
  }

  __device__ __forceinline__ void store(const HyperParams& params, int token, int column) const {
    const int width = static_cast<int>(params.width);
#pragma unroll
    for (int i = 0; i < kStreams; ++i) streams[i].store(params.updated_of(token) + (i * width + column) * 2);
  }

  // One word of a merged stream, from its post and its column of comb.
  [[nodiscard]] __device__ __forceinline__ uint32_t merged(int word, float post,
                                                           const float (&comb)[kStreams]) const {
    float sums[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sums[half] = post * ptx::widen_half<BILLFISH_BF16>(y.word[word], half);
#pragma unroll
      for (int i = 0; i < kStreams; ++i)
        sums[half] = fmaf(comb[i], ptx::widen_half<BILLFISH_BF16>(streams[i].word[word], half), sums[half]);
    }
    return ptx::round_to_pair<BILLFISH_BF16>(sums[0], sums[1]);
  }

  Vector<4> streams[kStreams];
  Vector<4> y;
};

// A token's post and comb from the sublayer before.
class Update {
 public:
  __device__ __forceinline__ void load(const HyperParams& params, int token) {
    post_ = reinterpret_cast<const Vector<4>*>(params.update_post)[token];
#pragma unroll
    for (int i = 0; i < kStreams; ++i)
      comb_[i] = reinterpret_cast<const Vector<4>*>(params.update_comb)[token * kStreams + i];
  }

  __device__ __forceinline__ void apply(Columns& columns) const {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const Columns before = columns;
#pragma unroll
      for (int to = 0; to < kStreams; ++to) {
        const auto of = [&](const Vector<4>& row) { return float_from_bits(row.word[to]); };
        columns.streams[to].word[word] =
            before.merged(word, of(post_), {of(comb_[0]), of(comb_[1]), of(comb_[2]), of(comb_[3])});
      }
    }
  }

 private:
  Vector<4> post_;
  Vector<4> comb_[kStreams];
};

// Four neighbouring weights of a feature make one A fragment.
__device__ __forceinline__ Vector<4> fragment_of(const Vector<4>& floats) {
  Vector<4> fragment;
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    split_into_bf16(float_from_bits(floats.word[i]), float_from_bits(floats.word[i + 1]), fragment.word[i],
                    fragment.word[i + 1]);
  }
  return fragment;
}

class GroupAcc {
 public:
  // For one block of one stream. `fragment_at(atom, half)` has the weights of that half of the lane's
  // columns.
  template <typename FragmentAt>
  __device__ __forceinline__ void add(const Vector<4>& values, FragmentAt fragment_at) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t first = values.word[2 * half];
      const uint32_t second = values.word[2 * half + 1];
#pragma unroll
      for (int atom = 0; atom < kAtoms; ++atom) {
        const Vector<4> fragment = fragment_at(atom, half);
        ptx::mma<BILLFISH_BF16>(acc_[atom], fragment.word, first, second);
      }
      const uint32_t tokens[4] = {first, 0, second, 0};
      ptx::mma<BILLFISH_BF16>(acc_[kAtoms], tokens, first, second);
    }
  }

  // Sum number 8 * atom + lane / 4 of the group's token lane % 4 * 2 + which. The last atom has each token's
  // sum of squares at its place in the group, and seven numbers that are never used.
  [[nodiscard]] __device__ __forceinline__ float sum(int atom, int which) const {
    return acc_[atom][which] + acc_[atom][which + 2];
  }

 private:
  float acc_[kAtoms + 1][4] = {};
};

}  // namespace billfish::cuda::hyper
