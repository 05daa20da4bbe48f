// A hyper-connection's narrow GEMM, with each row's sum of squares: billfish_prenorm_gemm.
#pragma once

#include <billfish/direct.h>

#include "core/host_device.hpp"
#include "core/limits.hpp"
#include "select/kernel.hpp"

namespace billfish {

// Checked, with no stride left at 0.
struct PrenormParams : billfish_prenorm_call {
  // In blocks of 32 k.
  [[nodiscard]] BILLFISH_HOST_DEVICE int first_block(int64_t split) const {
    return static_cast<int>(k / kDepthMultiple * split / splits);
  }
};

namespace ops {
struct Prenorm : select::Operation<PrenormParams> {
  static constexpr const char* kName = "prenorm";
  static std::span<const select::Kernel<Prenorm>> kernels();
  static void samples(select::Samples<Params>& samples);
};
}  // namespace ops

namespace cpu {
void run_prenorm(const PrenormParams& params);
}

namespace cuda::prenorm {

struct TileShape {
  const char* name;
  int atoms;               // of 16 tokens
  int groups;              // of 8 features
  int unroll;              // blocks of 32 k that a warp has in flight
  bool is_staged = false;  // its tokens go through shared memory

  [[nodiscard]] constexpr int64_t blocks(const PrenormParams& params) const {
    return params.splits * ceil_div(params.m, atoms * 16) * ceil_div(params.n, groups * 8);
  }
};

// Named for features and tokens.
inline constexpr std::array kTiles{TileShape{"sm80/8x16", 1, 1, 4}, TileShape{"sm80/24x32", 2, 3, 3},
                                   TileShape{"sm80/24x64", 4, 3, 2, true}};

void launch_prenorm(const Stream& stream, size_t tile, const PrenormParams& params);

}  // namespace cuda::prenorm
}  // namespace billfish
