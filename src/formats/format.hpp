// What describes a weight format. Each is a struct in a folder of its own, listed in table.hpp, with
//   kInfo                  its FormatInfo
//   value(code)            the float64 value of a code, from the number type's definition
//   nearest_code(value)    the inverse
//   Layouts                its GPU layouts, the exact one first (packed_block.hpp)
//   Step                   its CPU layout (panel.hpp)
// and where they apply
//   is_finite_at(row, k)   if some codes are not finite
//   kRms, without_nans()   for random codes, if it has scales (random_weights.cpp)
//   Quantizer              how a 4-bit block's scale is chosen (least_error.hpp)
#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <string_view>
#include <tuple>

#include "formats/matrix.hpp"

// `#pragma unroll`, in code that host compilers read too.
#ifdef __CUDA_ARCH__
#define BILLFISH_CUDA_PRAGMA(text) _Pragma(#text)
#define BILLFISH_CUDA_UNROLL(count) BILLFISH_CUDA_PRAGMA(unroll count)
#else
#define BILLFISH_CUDA_UNROLL(count)
#endif

namespace billfish {

template <typename... Types>
struct List {
  using Tuple = std::tuple<Types...>;
};

template <size_t kIndex, typename Types>
using TypeAt = std::tuple_element_t<kIndex, typename Types::Tuple>;

// The number type of a weight before it is scaled. Two 4-bit codes share a byte, the low nibble first.
struct Element {
  constexpr bool operator==(const Element& other) const { return std::string_view(name) == other.name; }

  const char* name;
  int bits;
};
inline constexpr Element kE2m1{"e2m1", 4};
inline constexpr Element kE4m3{"e4m3", 8};
inline constexpr Element kInt4{"int4", 4};
inline constexpr int kInt4Zero = 8;  // the code that means 0

inline constexpr int kWholeRow = kMaxDimension;  // a block_k that gives any row one scale

struct FormatInfo {
  billfish_format id;
  const char* name;   // in Python, on the command line and in JSON
  const char* title;  // in messages
  Element element;
  std::array<DType, 4> scales{};  // the types that scales may have, the usual one first
  // The weights that share a scale. A variable side is each matrix's own, and this is only the usual one.
  int block_rows = 1;
  int block_k;
  bool variable_rows = false;
  bool variable_k = false;
  int k_multiple = block_k;
  bool global_scale = false;  // one fp32 factor for the matrix, besides the blocks' scales
  // The 8-bit activations that it can meet. With any others, its GEMMs stay exact.
  bool fp8_activations = false;
  bool gpu_int8_activations = false;
  bool cpu_int8_activations = false;
  // Whether they need its block scales fused into 8-bit weights, which not every matrix's scales allow.
  bool fuses_scales = false;
  bool can_quantize = false;    // billfish_quantize makes it
  bool can_requantize = false;  // its blocks can be moved to power-of-two scales

  [[nodiscard]] constexpr bool has_scales() const { return scales[0] != BILLFISH_DTYPE_UNSET; }
  [[nodiscard]] constexpr std::span<const DType> scale_dtypes() const& {
    return {scales.begin(), std::find(scales.begin(), scales.end(), BILLFISH_DTYPE_UNSET)};
  }
  [[nodiscard]] constexpr bool takes_scales(DType dtype) const {
    return dtype != BILLFISH_DTYPE_UNSET && std::find(scales.begin(), scales.end(), dtype) != scales.end();
  }
  // A weight times such a scale need not fit 16 bits, so exact GEMMs apply it to the accumulators.
  [[nodiscard]] constexpr bool has_float_scales() const {
    return takes_scales(BILLFISH_F32) || takes_scales(BILLFISH_BF16) || takes_scales(BILLFISH_F16);
  }
  [[nodiscard]] constexpr bool meets(billfish_activations activations, billfish_device_kind device) const {
    if (activations != BILLFISH_ACTIVATIONS_INT8)
      return activations == BILLFISH_ACTIVATIONS_FP8 && fp8_activations;
    return device == BILLFISH_CPU ? cpu_int8_activations : gpu_int8_activations;
  }
  [[nodiscard]] constexpr Encoding usual_encoding() const {
    return {id, variable_rows ? block_rows : 0, variable_k ? block_k : 0};
  }
};

// Why a row of a matrix is refused.
struct WeightFault {
  enum Kind : int { kNone, kScaleNotFinite, kValueNan, kScaleSpread, kGlobalScale, kScaleSigned, kScaleWide };
  Kind kind = kNone;
  int64_t column = 0;  // of the values for kValueNan, otherwise of the scale grid
};

}  // namespace billfish
