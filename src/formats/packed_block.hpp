// What every GPU weight layout shares, for host and device.
//
// A projection's rows are its features or, if it is gated, gate and up features in turn. They are cut into
// row blocks of 64 rows, and a row block into packed blocks of 64 k. A packed block holds four MMA atoms of
// 16 rows, in the order in which lanes read them, and then its scales. Padding is zero.
#pragma once

#include <type_traits>

#include "formats/format.hpp"

namespace billfish::cuda {

inline constexpr int kRowBlockRows = 64;
inline constexpr int kStepDepth = 64;  // the k of a packed block
inline constexpr int kRowBlockAtoms = 4;

// Lane 4 * g + q of an MMA holds the accumulators of its rows g (half 0) and g + 8 (half 1). In this order,
// two atoms give a lane four consecutive rows: gating needs no shuffle, and stores are whole sectors.
BILLFISH_HOST_DEVICE constexpr int row_block_row(int atom, int g, int half) {
  return atom / 2 * 32 + g * 4 + atom % 2 * 2 + half;
}

// The first of the two neighbouring columns in register r of a lane's fragment. Its half is r % 2.
BILLFISH_HOST_DEVICE constexpr int fragment_column(int fragment, int r, int lane) {
  return fragment * 16 + r / 2 * 8 + lane % 4 * 2;
}

BILLFISH_HOST_DEVICE constexpr uint32_t rotate_right(uint32_t word, int bits) {
  return word >> bits | word << (32 - bits);
}

struct alignas(16) Words4 {
  uint32_t word[4];
};

// The tensor cores that a matrix is laid out for.
enum class Packing : uint8_t {
  kExact,
  kE4m3,
  kInt8,
  kScaled,  // block-scaled
};

// A layout derives from this, and overrides the properties in which it differs. It adds pack() and its exact
// inverse unpack(), which every lane of every atom calls. A format's exact layout also names its Dequant, and
// has validate(encoding, matrix, row) if there are scales that it cannot hold.
template <typename ExactLayout, Packing kFor = Packing::kExact>
// NOLINTNEXTLINE(bugprone-crtp-constructor-accessibility): layouts are aggregates
struct PackedBlock {
  using Exact = ExactLayout;  // the same format's layout for exact activations
  static constexpr Packing kPacking = kFor;
  static constexpr int kK = kStepDepth;
  static constexpr int kKMultiple = kDepthMultiple;  // of a matrix's k, and so of an expert's width
  static constexpr bool kScaled = true;              // it holds scales
  static constexpr bool kGlobalScale = false;  // rows take the trailer's global factors, and have no shifts
  static constexpr bool kRowScales = false;    // each row has an fp32 factor, which includes its shift
  static constexpr bool kTypedScales = false;  // the trailer has the type of its scales, from kept_type()
  static constexpr bool kPromotes =
      false;  // with any activations, its scales go to the accumulators each 32 k
  static constexpr bool kFusedScales = false;  // the dequant fuses the scales into 8-bit weights
  static constexpr bool kRawE4m3 = false;      // FP8 tensor cores read it as it lies, with no dequant
  static constexpr float kRebias = 1;          // the dequant gives weights this much too small

  static constexpr bool serves(Packing packing) { return packing == kFor; }
  static constexpr bool holds(const Encoding& /*encoding*/) { return true; }
  // What pack() takes off the exponents of a row's scales, and the epilogue puts back.
  BILLFISH_HOST_DEVICE static int shift_of(const Matrix& /*matrix*/, int64_t /*row*/, Packing /*packing*/) {
    return 0;
  }
};

// A prepared row's place in the published matrices.
struct SourceRow {
  const Matrix* matrix;  // null in the padding
  int64_t row;
  int64_t grid_row;  // of its scales
};

// What one lane of one atom packs: the two rows whose accumulators it will hold.
struct LaneSource {
  SourceRow rows[2];
  const uint8_t* values[2];
  int shifts[2];
  int64_t k;

  [[nodiscard]] BILLFISH_HOST_DEVICE bool holds(int half, int64_t column) const {
    return rows[half].matrix != nullptr && column < k;
  }
  [[nodiscard]] BILLFISH_HOST_DEVICE const uint8_t* scales(int half) const {
    return scale_row(*rows[half].matrix, rows[half].grid_row);
  }
  [[nodiscard]] BILLFISH_HOST_DEVICE float block_scale(const Encoding& encoding, int half,
                                                       int64_t column) const {
    if (!holds(half, column)) return 0;
    return load_float(scales(half), rows[half].matrix->scales_dtype, column / encoding.block_k);
  }
};

// One of the two rows that a lane unpacks, and where it goes.
struct LaneRow {
  const Destination& to;
  int feature;
  int atom;
  int lane;
  int half;
  int shift;

  [[nodiscard]] BILLFISH_HOST_DEVICE uint8_t* values() const {
    return static_cast<uint8_t*>(to.values) + feature * to.values_stride;
  }
  [[nodiscard]] BILLFISH_HOST_DEVICE uint8_t* scales(int block_rows = 1) const {
    return static_cast<uint8_t*>(to.scales) + feature / block_rows * to.scales_stride;
  }

  // A block's scale is given back with its first row and column.
  BILLFISH_HOST_DEVICE void store_block_scale(const Encoding& encoding, int column, float scale) const {
    if (column >= to.k || feature % encoding.block_rows != 0 || column % encoding.block_k != 0) return;
    restore_float(scales(encoding.block_rows), to.scales_dtype, column / encoding.block_k, scale);
  }

  // Calls visit(fragment, r, column) for the row's pairs in a packed block, up to the end of k.
  template <typename Visit>
  BILLFISH_HOST_DEVICE void for_each_pair(int first_column, Visit visit) const {
    BILLFISH_CUDA_UNROLL(1)
    for (int i = 0; i < 8; ++i) {
      const int r = i % 2 * 2 + half;
      const int column = first_column + fragment_column(i / 2, r, lane);
      if (column < to.k) visit(i / 2, r, column);
    }
  }
};

template <typename T>
BILLFISH_HOST_DEVICE void store_unaligned(uint8_t* address, T value) {
  memcpy(address, &value, sizeof value);
}

}  // namespace billfish::cuda
