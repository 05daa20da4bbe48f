// Weights as plain floats: billfish_dequantize for published ones, and billfish_layer_dequantize for
// prepared.
#pragma once

#include <billfish/dequantize.h>

#include "formats/shape.hpp"
#include "select/kernel.hpp"

namespace billfish {

// Columns that one thread widens at once. They share a scale.
inline constexpr int kDequantizedRun = 8;
// A range of a prepared projection's columns starts at a multiple of this, as a packed block of any layout
// does.
inline constexpr int kDequantizedRange = 128;

struct DequantizeParams {
  Encoding encoding;
  Matrix matrix;
  DType dtype;
  void* output;
};

// Its `experts` are null or unchecked on a GPU, and its `columns` are filled in.
struct DequantizePreparedParams : billfish_layer_dequantize_call {
  [[nodiscard]] BILLFISH_HOST_DEVICE int expert_at(int index) const {
    return experts == nullptr ? index : experts[index];
  }
  [[nodiscard]] BILLFISH_HOST_DEVICE int64_t rows() const { return shape.features * (shape.gated ? 2 : 1); }

  Projection shape;
  const uint8_t* parts;  // the header of expert_at()'s number 0
  size_t part_bytes;
  int parts_left;  // from that one on
  size_t offset;   // of the projection, in a part
  uint64_t layout_hash;
  int layout_variant;  // as the backend gives it
  bool weights_in_place;
};

// A finite code of a float type, in fewer instructions than its scalar conversion takes. Read as a normal
// number, a subnormal code comes out at half of the smallest normal plus half of its own value.
template <int kBits, int kMantissaBits, int kBias>
BILLFISH_HOST_DEVICE float small_float(uint32_t code) {
  constexpr uint32_t kSign = 1U << (kBits - 1);
  const float as_normal =
      float_from_bits(((code & (kSign - 1)) << (23 - kMantissaBits)) + ((127U - kBias) << 23));
  const float as_subnormal = as_normal + as_normal - float_from_bits((128U - kBias) << 23);
  const float magnitude = as_subnormal < as_normal ? as_subnormal : as_normal;
  return float_from_bits(float_bits(magnitude) | (code & kSign) << (32 - kBits));
}

// A code's value before any scale.
template <typename Format>
BILLFISH_HOST_DEVICE float code_to_float(uint32_t code) {
  constexpr Element kElement = Format::kInfo.element;
  if constexpr (kElement == kE2m1) {
    return small_float<4, 1, 1>(code);
  } else if constexpr (kElement == kE4m3) {
    return float_from_bits(float_bits(small_float<8, 3, 7>(code)) |
                           ((code & 0x7F) == 0x7F ? 0x7FC00000U : 0));
  } else if constexpr (kElement == kInt4) {
    return static_cast<float>(static_cast<int>(code) - kInt4Zero);
  } else {
    static_assert(kElement.bits == 16, "a new number type needs its conversion here");
    return float_from_bits(code << 16);
  }
}

namespace ops {

struct Dequantize : select::Operation<DequantizeParams> {
  static constexpr const char* kName = "dequantize";
  static std::span<const select::Kernel<Dequantize>> kernels();
  static void samples(select::Samples<Params>& samples);
};

// It has no samples, since only a layer can prepare weights.
struct DequantizePrepared : select::Operation<DequantizePreparedParams> {
  static std::span<const select::Kernel<DequantizePrepared>> kernels();
};

}  // namespace ops

namespace cpu {
void dequantize(const DequantizeParams& params);
void dequantize(const DequantizePreparedParams& params);
}  // namespace cpu

namespace cuda {
void launch_dequantize(const Stream& stream, size_t tile, const DequantizeParams& params);
void launch_dequantize_prepared(const Stream& stream, size_t tile, const DequantizePreparedParams& params);
}  // namespace cuda

}  // namespace billfish
