// The arguments of every grouped GEMM kernel on prepared weights. A dense layer is one expert.
#pragma once

#include "core/call.hpp"
#include "cuda/runtime/stream.hpp"
#include "formats/packed.hpp"
#include "ops/gemm/header.hpp"
#include "ops/quantize/op.hpp"

namespace billfish::cuda {

// The sum of each token's weighted expert outputs.
struct CombineArguments {
  Routing routing;
  int experts;
  int tokens;
  int top_k;
  int hidden;
  const uint16_t* slot_outputs;    // [slots, hidden]; the rows of slots without an expert are not read
  const uint16_t* shared_outputs;  // [tokens, hidden] or null
  uint8_t* output;
  int64_t output_stride;
};

// The sum as a kernel of its own. It follows a kernel of the same call, which has made the routing visible.
void launch_combine(const Stream& stream, DType dtype, const CombineArguments& arguments);
// The same for rows of which each token has one, with no routing.
void launch_add_rows(const Stream& stream, DType dtype, const CombineArguments& arguments);

inline constexpr int kTokenGroup = 8;  // tokens are the MMA's N, in steps of this

// `count` consecutive entries of the sorted slots, all of one expert. A count of 0 ends the list.
struct alignas(16) TokenTile {
  int expert;
  int first;
  int count;
  int expert_tiles;
};

// With no more slots than this, each CTA reads the expert ids itself and no sort kernel runs.
inline constexpr int kMaxUngroupedSlots = 64;

// How a tile finds its expert and its slots.
enum class TileSource {
  kDense,      // consecutive slots of the only expert
  kGrouped,    // from the sort kernel's lists
  kUngrouped,  // tile i has the slots of slot i's expert, unless an earlier tile has them
};

// A dense GEMM with too few tiles to fill the GPU splits k among CTAs. Each split stores its fp32 sums, and a
// second kernel adds them in order, so the bits are the same each time.
struct Splits {
  [[nodiscard]] BILLFISH_HOST_DEVICE float* at(int split, int token) const {
    return sums + (int64_t{split} * tokens + token) * row_floats;
  }

  float* sums;
  int count = 1;
  int steps;  // of 64 k, in each but the last
  int tokens;
  int row_floats;  // a multiple of 4
};

struct GemmArguments {
  const uint8_t* weights;  // the first expert's
  size_t expert_bytes;
  // An expert's header lies this far before its weights. Unless it has this hash, an ungated GEMM gives NaN.
  // No address depends on the weights' bytes, so even the wrong ones are safe to multiply.
  size_t header_distance;
  uint64_t layout_hash;
  PackedLayout layout;
  int k;
  bool gated;
  bool fine_scales;  // block FP8's scales may change within 128 k
  Gating gating;

  // Slot s reads row s / slots_per_input_row of the input, and writes row s of the output.
  const uint8_t* input;
  uint32_t input_stride;
  QuantizedRows quantized;  // the same rows, for weights that take 8-bit activations
  int slots_per_input_row;
  uint8_t* output;
  int64_t output_stride;
  DType output_dtype;
  bool weighted;  // by the slot's routing weight

  TileSource source;
  int slots;
  int tile_count;
  const TokenTile* tiles;
  const int* grouped_slots;
  Routing routing;
  int experts;
  int* work_counter;  // a zeroed atomic counter from which persistent CTAs take work tiles, or null

  // With unsorted slots, the down GEMMs also sum each token's experts (sum.cuh), and count finished slots for
  // each row block here. The gated GEMM zeroes the counters.
  int* arrivals;
  CombineArguments sum;

  Pdl pdl;
  Prefetch prefetch;

  // Only for the mma.sync kernels.
  Splits splits;
  bool has_most_stages;
};

// Adds up the splits of k, and finishes the outputs. It follows the GEMM.
void launch_add_splits(const Stream& stream, DType dtype, const GemmArguments& gemm);

BILLFISH_HOST_DEVICE const HeaderPrefix& header_of(const GemmArguments& gemm, const uint8_t* expert_weights) {
  return *reinterpret_cast<const HeaderPrefix*>(expert_weights - gemm.header_distance);
}

}  // namespace billfish::cuda
