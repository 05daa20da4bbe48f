// One grouped GEMM, as any architecture's main loop is given it. A dense layer is one expert.
#pragma once

#include "cuda/grouping.hpp"
#include "cuda/slabs.hpp"

namespace billfish::cuda {

// With no more slots than this, each block reads the ids itself and no grouping kernel runs.
inline constexpr int kMaxUngroupedSlots = 64;

// How a tile finds its expert and its slots.
enum class TileSource {
  kDense,      // consecutive slots of the only expert
  kGrouped,    // from the grouping kernel's lists
  kUngrouped,  // tile i is the slots of slot i's expert, unless an earlier tile has them
};

// What a kernel needs from the one before it, where the two can overlap. A kernel lets its successor start
// only when its own inputs are complete, so everything older than the predecessor is always visible.
enum class Dependence {
  kEverything,
  kInput,  // weights are fetched while it runs
  kNothing,
};

struct GemmArguments {
  const uint8_t* weights;  // the first expert's
  size_t expert_bytes;
  SlabLayout layout;
  int k;
  bool gated;
  Gating gating;

  // Slot s reads row s / slots_per_input_row of the input, and writes row s of the output.
  const uint8_t* input;
  uint32_t input_stride;
  int slots_per_input_row;
  uint8_t* output;
  int64_t output_stride;
  bool weighted;  // by the slot's routing weight

  TileSource source;
  int slots;
  int tile_count;
  const TokenTile* tiles;
  const int* grouped_slots;
  Routing routing;
  int experts;

  Dependence dependence;
};

}  // namespace billfish::cuda
