#include "cuda/model/warp.hpp"

#include <algorithm>
#include <cstring>

#include "cuda/model/block.hpp"
#include "cuda/model/shared_memory.hpp"

namespace billfish::gpu_model {
namespace {

void meet(uint32_t mask, WarpOperation operation, void* operands) {
  if (mask != 0xFFFFFFFFU) fault("a mask that leaves out lanes is not modelled");
  meet_warp(operation, operands);
}

struct Shuffle {
  uint64_t given;
  int source_lane;
  uint64_t taken;
};

struct MatrixLoad {
  uint32_t* fragments;
  const uint8_t* row;
};

}  // namespace

void synchronize_warp(uint32_t mask) {
  const auto operation = [](const LaneOperands& /*lanes*/) {};
  meet(mask, operation, nullptr);
}

uint64_t shuffle(uint32_t mask, uint64_t value, int source_lane) {
  const auto operation = [](const LaneOperands& lanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      auto& own = operands_of<Shuffle>(lanes, lane);
      own.taken = operands_of<Shuffle>(lanes, own.source_lane).given;
    }
  };
  Shuffle operands{value, source_lane & (kLanes - 1)};
  meet(mask, operation, &operands);
  return operands.taken;
}

uint32_t ballot(uint32_t mask, bool vote) {
  const auto operation = [](const LaneOperands& lanes) {
    uint32_t votes = 0;
    for (int lane = 0; lane < kLanes; ++lane) votes |= operands_of<uint32_t>(lanes, lane) << lane;
    for (int lane = 0; lane < kLanes; ++lane) operands_of<uint32_t>(lanes, lane) = votes;
  };
  uint32_t value = vote ? 1 : 0;
  meet(mask, operation, &value);
  return value;
}

uint32_t reduce_max(uint32_t mask, uint32_t value) {
  const auto operation = [](const LaneOperands& lanes) {
    uint32_t largest = 0;
    for (int lane = 0; lane < kLanes; ++lane) largest = std::max(largest, operands_of<uint32_t>(lanes, lane));
    for (int lane = 0; lane < kLanes; ++lane) operands_of<uint32_t>(lanes, lane) = largest;
  };
  meet(mask, operation, &value);
  return value;
}

void ldmatrix_x4(uint32_t (&fragments)[4], uint32_t row_address) {
  const auto operation = [](const LaneOperands& lanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int matrix = 0; matrix < 4; ++matrix) {
        const uint8_t* row = operands_of<MatrixLoad>(lanes, matrix * 8 + lane / 4).row;
        std::memcpy(&operands_of<MatrixLoad>(lanes, lane).fragments[matrix], row + lane % 4 * 4, 4);
      }
    }
  };
  MatrixLoad operands{fragments, shared_at(row_address, 16)};
  meet_warp(operation, &operands);
}

uint32_t movmatrix(uint32_t pair) {
  const auto operation = [](const LaneOperands& lanes) {
    uint16_t rows[8][8];
    for (int lane = 0; lane < kLanes; ++lane)
      std::memcpy(&rows[lane / 4][lane % 4 * 2], &operands_of<uint32_t>(lanes, lane), 4);
    for (int lane = 0; lane < kLanes; ++lane) {
      operands_of<uint32_t>(lanes, lane) =
          rows[lane % 4 * 2][lane / 4] | uint32_t{rows[lane % 4 * 2 + 1][lane / 4]} << 16;
    }
  };
  meet_warp(operation, &pair);
  return pair;
}

}  // namespace billfish::gpu_model
