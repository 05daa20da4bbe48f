// A projection's prepared weights on a GPU, for host and device. packed_block.hpp has the words.
//
//   packed blocks as [row block][k], a RowShift for each row, an fp32 bias for each row if any, a Trailer
#pragma once

#include <utility>

#include "formats/shape.hpp"

namespace billfish::cuda {

struct Trailer {
  Packing packing;
  uint8_t has_e8m0_scales;       // along k, under kRawE4m3. Its activations' are then powers of two too
  uint8_t has_correlated_signs;  // see ops/gemm/packing/signs.cuh. Only for Packing::kE4m3
  uint8_t scale_types;           // under kTypedScales. See scale_type()
  // Under kGlobalScale, of the even and the odd rows, which differ where they are a gate's and an up's.
  float global_factors[2];
  float global_scales[2];  // as published, since a reciprocal cannot be undone
};

// In which the even or the odd rows' scales are kept.
BILLFISH_HOST_DEVICE constexpr DType scale_type(uint32_t scale_types, int half) {
  return static_cast<DType>(scale_types >> 4 * half & 0xF);
}

// What is kept for each row: the byte that row_factor() takes or, under kRowScales, the factor itself.
template <typename Packed>
using RowShift = std::conditional_t<Packed::kRowScales, float, uint8_t>;

// A format's layout for exact activations.
template <billfish_format kFormat>
using PackedFor = TypeAt<0, typename FormatOf<kFormat>::Layouts>;

// Whether a layout meets 8-bit activations, and if so whether it needs a dequant.
template <typename Packed>
inline constexpr bool kIsA8 = Packed::kPacking != Packing::kExact;
template <typename Packed>
inline constexpr bool kIsE4m3 = Packed::kRawE4m3;
template <typename Packed>
inline constexpr bool kDequantsToA8 = kIsA8<Packed> && !kIsE4m3<Packed>;

template <typename Packed>
inline constexpr int kPackedK = Packed::kK;

template <typename Body, typename Packed, typename... Others>
constexpr auto with_layout(List<Packed, Others...> /*layouts*/, const Encoding& encoding, Packing packing,
                           Body body) {
  const bool fits = Packed::serves(packing) && Packed::holds(encoding);
  if constexpr (sizeof...(Others) > 0) {
    if (!fits) return with_layout(List<Others...>{}, encoding, packing, body);
  } else {
    if (!fits) refuse_format(encoding.format, "GPU layout for these activations");
  }
  return body(std::type_identity<Packed>{});
}

// Calls `body` with the std::type_identity of the encoding's layout for `packing`.
template <typename Body>
constexpr auto with_packed(const Encoding& encoding, Packing packing, Body body) {
  return with_format(encoding.format, [&]<typename Format>(Format) {
    return with_layout(typename Format::Layouts{}, encoding, packing, body);
  });
}

// What the epilogue multiplies a row's accumulators by, to undo its shift.
BILLFISH_HOST_DEVICE float row_factor(uint32_t shift, bool fused) {
  return float_from_bits((shift + (fused ? 5 : 127)) << 23);
}

// The shift in either kind of RowShift. A factor that is a row's own scale has none, and gives any.
BILLFISH_HOST_DEVICE int shift_in(uint8_t shift) { return shift; }
BILLFISH_HOST_DEVICE int shift_in(float factor) { return static_cast<int>(float_bits(factor) >> 23) - 127; }

struct PackedLayout {
  int rows;
  int row_blocks;
  int steps;
  bool has_bias;
  size_t shifts_offset;
  size_t bias_offset;
  size_t trailer_offset;
  size_t bytes;
};

constexpr PackedLayout packed_layout(const Projection& projection, Packing packing = Packing::kExact) {
  const auto [packed_bytes, depth, shift_bytes] =
      with_packed(projection.encoding, packing, []<typename Packed>(std::type_identity<Packed>) {
        return std::tuple{sizeof(Packed), kPackedK<Packed>, sizeof(RowShift<Packed>)};
      });
  PackedLayout layout{.rows = static_cast<int>(projection.features * (projection.gated ? 2 : 1)),
                      .steps = static_cast<int>(ceil_div(projection.k, depth)),
                      .has_bias = projection.bias};
  layout.row_blocks = ceil_div(layout.rows, kRowBlockRows);
  const size_t padded_rows = static_cast<size_t>(layout.row_blocks) * kRowBlockRows;
  layout.shifts_offset = packed_bytes * layout.row_blocks * layout.steps;
  layout.bias_offset = layout.shifts_offset + padded_rows * shift_bytes;
  layout.trailer_offset = layout.bias_offset + (projection.bias ? padded_rows * sizeof(float) : 0);
  layout.bytes = round_up(layout.trailer_offset + sizeof(Trailer), kBufferAlignment);
  return layout;
}

BILLFISH_HOST_DEVICE const Trailer& trailer_of(const PackedLayout& layout, const uint8_t* prepared) {
  return *reinterpret_cast<const Trailer*>(prepared + layout.trailer_offset);
}

}  // namespace billfish::cuda
