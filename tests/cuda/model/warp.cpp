#include "cuda/model/warp.hpp"

#include <algorithm>
#include <cstring>
#include <vector>

#include "cuda/model/block.hpp"
#include "cuda/model/shared_memory.hpp"

namespace billfish::gpu_model {
namespace {

template <typename Operands>
Operands& of(const LaneOperands& lanes, int lane) {
  return *static_cast<Operands*>(lanes[lane]);
}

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

struct Mma {
  float* sums;
  const uint32_t* a;
  uint32_t b[2];
};

template <DType kType>
float widen(uint16_t bits) {
  if constexpr (kType == BILLFISH_BF16) return bf16_to_float(bits);
  static const std::vector<float> values = [] {
    std::vector<float> all(1 << 16);
    for (size_t code = 0; code < all.size(); ++code) all[code] = f16_to_float(code);
    return all;
  }();
  return values[bits];
}

// The layouts are the PTX manual's. Lane 4 * g + q has rows g and g + 8 of A and of the sums, and column g of
// B; along k, and along the sums' rows, it has the pairs that start at 2 * q and 2 * q + 8.
template <DType kType>
void multiply(const LaneOperands& lanes) {
  double a[16][16];
  double b[16][8];
  for (int lane = 0; lane < kLanes; ++lane) {
    const Mma& operands = of<Mma>(lanes, lane);
    for (int i = 0; i < 8; ++i) {
      a[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2] =
          widen<kType>(operands.a[i / 2] >> i % 2 * 16);
    }
    for (int i = 0; i < 4; ++i) {
      b[i / 2 * 8 + lane % 4 * 2 + i % 2][lane / 4] = widen<kType>(operands.b[i / 2] >> i % 2 * 16);
    }
  }
  for (int row = 0; row < 16; ++row) {
    double products[8] = {};
    for (int k = 0; k < 16; ++k) {
#pragma omp simd
      for (int column = 0; column < 8; ++column) products[column] += a[row][k] * b[k][column];
    }
    for (int column = 0; column < 8; ++column) {
      float& sum = of<Mma>(lanes, row % 8 * 4 + column / 2).sums[row / 8 * 2 + column % 2];
      sum = static_cast<float>(sum + products[column]);
    }
  }
}

}  // namespace

void synchronize_warp(uint32_t mask) {
  const auto operation = [](const LaneOperands& /*lanes*/) {};
  meet(mask, operation, nullptr);
}

uint64_t shuffle(uint32_t mask, uint64_t value, int source_lane) {
  const auto operation = [](const LaneOperands& lanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      auto& own = of<Shuffle>(lanes, lane);
      own.taken = of<Shuffle>(lanes, own.source_lane).given;
    }
  };
  Shuffle operands{value, source_lane & (kLanes - 1)};
  meet(mask, operation, &operands);
  return operands.taken;
}

uint32_t ballot(uint32_t mask, bool vote) {
  const auto operation = [](const LaneOperands& lanes) {
    uint32_t votes = 0;
    for (int lane = 0; lane < kLanes; ++lane) votes |= of<uint32_t>(lanes, lane) << lane;
    for (int lane = 0; lane < kLanes; ++lane) of<uint32_t>(lanes, lane) = votes;
  };
  uint32_t value = vote ? 1 : 0;
  meet(mask, operation, &value);
  return value;
}

uint32_t reduce_max(uint32_t mask, uint32_t value) {
  const auto operation = [](const LaneOperands& lanes) {
    uint32_t largest = 0;
    for (int lane = 0; lane < kLanes; ++lane) largest = std::max(largest, of<uint32_t>(lanes, lane));
    for (int lane = 0; lane < kLanes; ++lane) of<uint32_t>(lanes, lane) = largest;
  };
  meet(mask, operation, &value);
  return value;
}

void load_matrices(uint32_t (&fragments)[4], uint32_t row_address) {
  const auto operation = [](const LaneOperands& lanes) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int matrix = 0; matrix < 4; ++matrix) {
        const uint8_t* row = of<MatrixLoad>(lanes, matrix * 8 + lane / 4).row;
        std::memcpy(&of<MatrixLoad>(lanes, lane).fragments[matrix], row + lane % 4 * 4, 4);
      }
    }
  };
  MatrixLoad operands{fragments, shared_at(row_address, 16)};
  meet_warp(operation, &operands);
}

void mma(DType type, float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  Mma operands{sums, a, {b0, b1}};
  meet_warp(type == BILLFISH_BF16 ? multiply<BILLFISH_BF16> : multiply<BILLFISH_F16>, &operands);
}

}  // namespace billfish::gpu_model
