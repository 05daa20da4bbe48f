// DeepSeek-V4's hyper-connections: billfish_hyper_connect and billfish_hyper_merge.
//
// Every kernel takes two passes, since a token's weights for the collapse depend on all of its columns. The
// first merges and projects slices of the columns, and leaves each slice's sums in the workspace. The second
// adds those in a fixed order, and collapses the token.
#pragma once

#include <billfish/hyper.h>

#include <vector>

#include "core/numbers.hpp"
#include "select/kernel.hpp"

namespace billfish {

// Checked, with no stride left at 0. `features` is 0 for the merge alone.
struct HyperParams : billfish_hyper_call {
  static constexpr int kStreams = 4;
  static constexpr int kFeatures = 24;  // pre, post and comb
  static constexpr int kFirstOfComb = 2 * kStreams;
  static constexpr int kWidthMultiple = 8;
  static constexpr int64_t kMaxWidth = int64_t{1} << 18;
  // The floats that a slice leaves for a token: its features, then its sum of squares, in one cache line.
  static constexpr int kSums = 32;

  // The workspace is [tokens][slices][kSums].
  [[nodiscard]] BILLFISH_HOST_DEVICE float* sums_of(int64_t token, int slices) const {
    return static_cast<float*>(workspace) + token * slices * kSums;
  }
  [[nodiscard]] static constexpr size_t sums_bytes(int64_t tokens, int64_t slices) {
    return tokens * slices * kSums * sizeof(float);
  }

  [[nodiscard]] BILLFISH_HOST_DEVICE const uint8_t* streams_of(int64_t token) const {
    return static_cast<const uint8_t*>(streams) + token * streams_stride;
  }
  [[nodiscard]] BILLFISH_HOST_DEVICE const uint8_t* y_of(int64_t token) const {
    return static_cast<const uint8_t*>(y) + token * y_stride;
  }
  [[nodiscard]] BILLFISH_HOST_DEVICE uint8_t* updated_of(int64_t token) const {
    return static_cast<uint8_t*>(updated) + token * updated_stride;
  }
  // What the second pass reads.
  [[nodiscard]] BILLFISH_HOST_DEVICE const uint8_t* merged_of(int64_t token) const {
    return y == nullptr ? streams_of(token) : updated_of(token);
  }
  [[nodiscard]] BILLFISH_HOST_DEVICE uint8_t* x_of(int64_t token) const {
    return static_cast<uint8_t*>(x) + token * x_stride;
  }
  [[nodiscard]] BILLFISH_HOST_DEVICE float scale_of(int feature) const {
    return scale[feature < kFirstOfComb ? feature / kStreams : 2];
  }
};

namespace ops {
struct Hyper : select::Operation<HyperParams> {
  static constexpr const char* kName = "hyper";
  static std::span<const select::Kernel<Hyper>> kernels();
  static void samples(select::Samples<Params>& samples);
};

}  // namespace ops

namespace reference {

struct HyperToken {
  std::vector<double> pre;
  std::vector<double> post;  // these two are empty for the head
  std::vector<double> comb;
  std::vector<double> collapsed;  // not rounded
};

// These take a valid call on host memory, with its strides filled in. Their results are not rounded.
std::vector<double> hyper_merge(const billfish_hyper_call& call, int64_t token);
// Steps 2 to 5 but the norm, on one token's streams.
HyperToken hyper_connect(const billfish_hyper_call& call, std::span<const double> streams);
std::vector<double> hyper_norm(const billfish_hyper_call& call, std::span<const double> collapsed);

}  // namespace reference

namespace cpu {
size_t hyper_workspace_bytes(const HyperParams& params);
void run_hyper(const HyperParams& params);
}  // namespace cpu

namespace cuda::hyper {

// A narrow slice spreads fn over more SMs, and a wide one leaves fewer sums.
struct TileShape {
  const char* name;
  int columns;  // of each stream, in a slice
  int warps;
  bool is_staged;  // fn goes through shared memory, for a CTA that takes many groups of tokens
};

// Those that are not staged take eight tokens at a time.
inline constexpr std::array kTiles{TileShape{"sm80/8x32", 32, 4, false}, TileShape{"sm80/8x64", 64, 8, false},
                                   TileShape{"sm80/64", 64, 4, true}, TileShape{"sm80/128", 128, 8, true},
                                   TileShape{"sm80/256", 256, 16, true}};

// Beyond this many tokens a narrower tile gives way to this one, which bounds the workspace.
inline constexpr int64_t kMostNarrowTokens = 256;
inline constexpr size_t kFirstWideTile = 3;

void launch_hyper(const Stream& stream, size_t tile, const HyperParams& params);

}  // namespace cuda::hyper
}  // namespace billfish
