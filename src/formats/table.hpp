// The weight formats. Code outside formats/ asks for a property, never for a name.
#pragma once

#include "formats/bf16/format.hpp"
#include "formats/fp8_block/format.hpp"
#include "formats/fp8_row/format.hpp"
#include "formats/int4/format.hpp"
#include "formats/mxfp4/format.hpp"
#include "formats/mxfp8/format.hpp"
#include "formats/nvfp4/format.hpp"

namespace billfish {

using Formats = List<Mxfp4, Fp8Block, Nvfp4, PlainBf16, Int4, Fp8Row, Mxfp8>;  // in the order of their ids

// Calls `body` with a value of each format's type.
template <typename Body>
constexpr void for_each_format(Body body) {
  [&]<typename... Format>(List<Format...>) { (body(Format{}), ...); }(Formats{});
}

inline constexpr auto kFormats = []<typename... Format>(List<Format...>) {
  return std::array{Format::kInfo...};
}(Formats{});

inline constexpr int kLeastKMultiple = 16;  // each format's k_multiple is this or 32

template <billfish_format kId>
using FormatOf = TypeAt<kId, Formats>;

// These throw a Failure.
[[noreturn]] void refuse_unknown_format(billfish_format id);
[[noreturn]] void refuse_format(billfish_format id, const char* what_it_lacks);

// For the host and constant expressions. At run time, a kernel asks format_has.
constexpr const FormatInfo& format_info(billfish_format id) {
  if (static_cast<size_t>(id) >= kFormats.size()) refuse_unknown_format(id);
  return kFormats[id];
}
constexpr const FormatInfo& format_info(const Encoding& encoding) { return format_info(encoding.format); }

// Calls `body` with a value of the format's type.
template <typename Body, size_t kIndex = 0>
constexpr auto with_format(billfish_format id, const Body& body) {
  if constexpr (kIndex + 1 < kFormats.size()) {
    if (id != kFormats[kIndex].id) return with_format<Body, kIndex + 1>(id, body);
  } else {
    if (id != kFormats[kIndex].id) refuse_unknown_format(id);
  }
  return body(FormatOf<kFormats[kIndex].id>{});
}

// Whether a format satisfies a lambda on its type. It compiles to comparisons of the id, and reads no table.
template <typename Predicate, typename... Format>
BILLFISH_HOST_DEVICE constexpr bool format_has(const Encoding& encoding, Predicate /*predicate*/,
                                               List<Format...> /*all*/) {
  return (... || (std::bool_constant<Predicate{}(Format{})>::value && encoding.format == Format::kInfo.id));
}
template <typename Predicate>
BILLFISH_HOST_DEVICE constexpr bool format_has(const Encoding& encoding, Predicate predicate) {
  return format_has(encoding, predicate, Formats{});
}

// ---- The geometry of a matrix whose format has been checked, for host and device ----

constexpr const char* format_name(const Encoding& encoding) { return format_info(encoding).title; }

BILLFISH_HOST_DEVICE constexpr bool is_e2m1(const Encoding& encoding) {
  return format_has(encoding, [](auto format) { return format.kInfo.element == kE2m1; });
}
BILLFISH_HOST_DEVICE constexpr bool has_scales(const Encoding& encoding) {
  return !format_has(encoding, [](auto format) { return !format.kInfo.has_scales(); });
}
BILLFISH_HOST_DEVICE constexpr bool has_global_scale(const Encoding& encoding) {
  return format_has(encoding, [](auto format) { return format.kInfo.global_scale; });
}
// One scale for each row, whatever the encoding's block. GEMMs apply it to the finished sums.
BILLFISH_HOST_DEVICE constexpr bool has_row_scales(const Encoding& encoding) {
  return format_has(encoding, [](auto format) { return format.kInfo.block_k == kWholeRow; });
}
BILLFISH_HOST_DEVICE constexpr int k_multiple(const Encoding& encoding) {
  return format_has(encoding, [](auto format) { return format.kInfo.k_multiple == kLeastKMultiple; })
             ? kLeastKMultiple
             : 32;
}
BILLFISH_HOST_DEVICE constexpr int64_t value_row_bytes(const Encoding& encoding, int64_t k) {
  if (format_has(encoding, [](auto format) { return format.kInfo.element.bits == 4; })) return k / 2;
  return format_has(encoding, [](auto format) { return format.kInfo.element.bits == 8; }) ? k : k * 2;
}

// The rows and columns of weights that share one scale.
BILLFISH_HOST_DEVICE constexpr int block_rows(const Encoding& encoding) {
  return format_has(encoding, [](auto format) { return format.kInfo.variable_rows; }) ? encoding.block_rows
                                                                                      : 1;
}
BILLFISH_HOST_DEVICE constexpr int block_k(const Encoding& encoding) {
  if (has_row_scales(encoding)) return kWholeRow;
  return format_has(encoding, [](auto format) { return format.kInfo.variable_k; }) ? encoding.block_k
                                                                                   : k_multiple(encoding);
}

BILLFISH_HOST_DEVICE constexpr int64_t scale_rows(const Encoding& encoding, int64_t features) {
  return has_scales(encoding) ? ceil_div(features, block_rows(encoding)) : 0;
}
BILLFISH_HOST_DEVICE constexpr int64_t scale_columns(const Encoding& encoding, int64_t k) {
  return has_scales(encoding) ? ceil_div(k, block_k(encoding)) : 0;
}

// Calls visit(data, stride, rows, row_bytes) for each array that a Matrix or a Destination has, so that it
// can be copied and pointed at its copy. The global scale is one row.
template <typename AnyMatrix, typename Visit>
void for_each_array(const Encoding& encoding, AnyMatrix& matrix, Visit visit) {
  const auto present = [&](auto& data, int64_t& stride, int64_t rows, int64_t row_bytes) {
    if (data != nullptr) visit(data, stride, rows, row_bytes);
  };
  int64_t scalar = sizeof(float);
  present(matrix.values, matrix.values_stride, matrix.features, value_row_bytes(encoding, matrix.k));
  present(matrix.scales, matrix.scales_stride, scale_rows(encoding, matrix.features),
          scale_columns(encoding, matrix.k) * dtype_bytes(matrix.scales_dtype));
  present(matrix.bias, matrix.bias_stride, matrix.features, dtype_bytes(matrix.bias_dtype));
  present(matrix.global_scale, scalar, 1, sizeof(float));
}

}  // namespace billfish
