// GEMMs, on prepared weights for layers and on row-major ones for billfish_gemm. This is all that later ops
// see.
#pragma once

#include "ops/gemm/activate.hpp"
#include "ops/gemm/arguments.hpp"
#include "ops/gemm/packing/prepare.hpp"
#include "ops/gemm/reference.hpp"
#include "ops/gemm/row_major/op.hpp"
#include "select/backend.hpp"

#ifndef __CUDACC__
#include "ops/gemm/cpu/product.hpp"
#endif

namespace billfish {

// All that a choice of kernel may depend on. None of it is on the device.
struct GemmParams {
  [[nodiscard]] bool is_a8() const { return packing != cuda::Packing::kExact; }
  // Whether a row's scales may change within 128 k, where the format leaves that to each matrix.
  [[nodiscard]] bool has_fine_scales() const {
    return format_info(projection.encoding).variable_k && projection.encoding.block_k % 128 != 0 &&
           projection.encoding.block_k < projection.k;
  }

  Projection projection;
  int64_t slots;
  int experts;
  bool dense = false;    // slot i is row i
  bool is_down = false;  // of experts, so a tile that can sum them saves a launch
  cuda::Packing packing = cuda::Packing::kExact;
  DType dtype = BILLFISH_BF16;
  bool batch_invariant = false;
  bool defers_gating = false;  // to launch_activate, so gate and up are stored as they are
};

namespace cuda {

namespace sm80 {
struct TileShape;
}

// The workspace for a dense GEMM's splits of k, whichever tile it takes. It never shrinks as tokens grow.
size_t split_bytes(const Device& device, const GemmParams& params);
// Without their `sums`.
Splits plan_splits(const Device& device, const GemmParams& params, const sm80::TileShape& shape);

}  // namespace cuda

namespace ops {

// On a GPU, with prepared weights. A linear layer is one expert.
struct Gemm : select::Operation<GemmParams> {
  using Arguments = cuda::GemmArguments;

  // The prepared weights that a kernel reads, and what goes with them.
  struct Layout {
    billfish_format format;
    cuda::Packing packing = cuda::Packing::kExact;
    cuda::Rounding rounding{};  // of 8-bit activations
    bool needs_power_of_two_scales = false;
    bool joins_grid = false;  // as a shared expert, through Tile::launch_with_shared

    [[nodiscard]] constexpr billfish_activations activations() const {
      if (packing == cuda::Packing::kExact) return BILLFISH_ACTIVATIONS_EXACT;
      return packing == cuda::Packing::kInt8 ? BILLFISH_ACTIVATIONS_INT8 : BILLFISH_ACTIVATIONS_FP8;
    }
  };

  struct Tile {
    char name[24];  // see sm80::tile_name()
    int tokens;
    int k_warps;
    bool can_sum;  // over a token's experts, in the epilogue
    // If not null, it runs routed experts and one token's shared expert in one grid.
    void (*launch_with_shared)(const select::Stream&, const Arguments& routed, const Arguments& shared);
    const cuda::sm80::TileShape* splitting;  // if not null, the tile splits k among CTAs
  };

  static constexpr const char* kName = "layers";
  static std::span<const select::Kernel<Gemm>> kernels();
};

}  // namespace ops
}  // namespace billfish
