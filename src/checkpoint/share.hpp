// One rank's part of a MoE layer, under tensor and expert parallelism. The ranks' outputs add up to the
// layer's.
#pragma once

#include "checkpoint/layers.hpp"

namespace billfish::checkpoint {

// Takes a checked share. Nothing is read but the scales of block FP8 whose part starts inside a block.
MoeLayer part_for(MoeLayer layer, const billfish_share& share);

}  // namespace billfish::checkpoint
