#include "checkpoint/copies.hpp"

#include <array>
#include <cstring>
#include <utility>

#include "cpu/threads.hpp"

namespace billfish::checkpoint {
namespace {

constexpr int64_t kVectorBytes = 16;
constexpr int64_t kCacheLine = 64;

// With dense rows, and memory that has not been written yet.
std::pair<Grid, uint8_t*> new_grid(int64_t rows, int64_t columns, int64_t element_bytes) {
  const std::shared_ptr<uint8_t> memory(new uint8_t[rows * columns * element_bytes],
                                        [](const uint8_t* bytes) { delete[] bytes; });
  return {{memory.get(), rows, columns, element_bytes, columns * element_bytes, element_bytes, memory},
          memory.get()};
}

// Transposes squares whose side is a vector, in registers. The source has the grid's rows kStep elements
// apart.
template <typename Element, int kStep>
struct Transposer {
  static constexpr int kSide = kVectorBytes / sizeof(Element);
  // NOLINTNEXTLINE(modernize-use-using): GCC drops the attribute from a dependent alias
  typedef Element Vector __attribute__((vector_size(kVectorBytes)));
  using Lanes = std::make_index_sequence<kSide>;

  template <size_t... kLane>
  static Vector load(const uint8_t* from, std::index_sequence<kLane...> /*lanes*/) {
    const auto low = load_unaligned<Vector>(from);
    if constexpr (kStep == 1) return low;
    // This one starts an element early, so that it ends with the last element that is wanted.
    const auto high = load_unaligned<Vector>(from + kVectorBytes - sizeof(Element));
    return __builtin_shufflevector(low, high, (2 * kLane + (2 * kLane >= kSide ? 1 : 0))...);
  }

  template <int kFirst, size_t... kLane>
  static Vector interleave(Vector a, Vector b, std::index_sequence<kLane...> /*lanes*/) {
    return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kSide)...);
  }

  static void square(const uint8_t* from, int64_t from_stride, uint8_t* to, int64_t to_stride) {
    Vector now[kSide];
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) now[i] = load(from + i * from_stride, Lanes());
#pragma GCC unroll 4
    for (int round = 1; round < kSide; round *= 2) {
      Vector next[kSide];
#pragma GCC unroll 8
      for (int i = 0; i < kSide / 2; ++i) {
        next[2 * i] = interleave<0>(now[i], now[i + kSide / 2], Lanes());
        next[2 * i + 1] = interleave<kSide / 2>(now[i], now[i + kSide / 2], Lanes());
      }
      std::memcpy(now, next, sizeof now);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) std::memcpy(to + i * to_stride, &now[i], kVectorBytes);
  }
};

// A thread takes a band of rows that is two cache lines wide in the source.
template <typename Element>
void transpose(const Grid& from, uint8_t* to) {
  constexpr int64_t kBytes = sizeof(Element);
  constexpr int64_t kSide = kVectorBytes / kBytes;
  constexpr int64_t kBand = 2 * kCacheLine / kBytes;
  const int64_t to_stride = from.columns * kBytes;
  const auto copy_square = [&](int64_t row, int64_t column) {
    const uint8_t* source = from.data + row * from.row_stride + column * from.column_stride;
    uint8_t* target = to + row * to_stride + column * kBytes;
    const int64_t rows = std::min(kSide, from.rows - row);
    const int64_t columns = std::min(kSide, from.columns - column);
    if (rows == kSide && columns == kSide) {
      if (from.row_stride == kBytes)
        return Transposer<Element, 1>::square(source, from.column_stride, target, to_stride);
      if (from.row_stride == 2 * kBytes)
        return Transposer<Element, 2>::square(source, from.column_stride, target, to_stride);
    }
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j)
        std::memcpy(target + i * to_stride + j * kBytes,
                    source + i * from.row_stride + j * from.column_stride, kBytes);
    }
  };
  parallel_for(threads_for(from.rows * from.columns), ceil_div(from.rows, kBand), [&](int64_t band) {
    const int64_t end = std::min(from.rows, (band + 1) * kBand);
    for (int64_t line = 0; line < from.columns; line += kCacheLine / kBytes) {
      const int64_t line_end = std::min(from.columns, line + kCacheLine / kBytes);
      for (int64_t row = band * kBand; row < end; row += kSide) {
        for (int64_t column = line; column < line_end; column += kSide) copy_square(row, column);
      }
    }
  });
}

// The first column that is not exact in `to`, or else `columns`.
int64_t convert_row(const uint8_t* source, DType from, uint8_t* target, DType to, int64_t columns) {
  for (int64_t column = 0; column < columns; ++column) {
    const float value = load_float(source, from, column);
    if (to == BILLFISH_E4M3) {
      target[column] = float_to_e4m3(value);
    } else {
      restore_float(target, to, column, value);
    }
    if (load_float(target, to, column) != value) return column;
  }
  return columns;
}

const char* type_name(DType dtype) {
  if (dtype == BILLFISH_E8M0) return "e8m0";
  return dtype == BILLFISH_E4M3 ? "e4m3" : "BF16";  // F32 holds every number
}

}  // namespace

Grid with_dense_rows(Grid grid) {
  if (grid.column_stride == grid.element_bytes || grid.columns == 1) return grid;
  const auto [dense, memory] = new_grid(grid.rows, grid.columns, grid.element_bytes);
  if (grid.element_bytes == 1) transpose<uint8_t>(grid, memory);
  if (grid.element_bytes == 2) transpose<uint16_t>(grid, memory);
  if (grid.element_bytes == 4) transpose<uint32_t>(grid, memory);
  return dense;
}

Grid converted(Grid grid, DType from, DType to, const Tensor& tensor) {
  if (from == to) return grid;
  const std::pair result = new_grid(grid.rows, grid.columns, dtype_bytes(to));
  const auto convert = [&](int64_t row) {
    return convert_row(grid.data + row * grid.row_stride, from, result.second + row * result.first.row_stride,
                       to, grid.columns);
  };
  const int64_t row =
      parallel_find(grid.rows, grid.columns, [&](int64_t each) { return convert(each) < grid.columns; });
  if (row == grid.rows) return result.first;
  const float value = load_float(grid.data + row * grid.row_stride, from, convert(row));
  if (!is_finite(value)) fail(BILLFISH_BAD_DATA, "{}: an element is NaN or infinite", tensor.label());
  fail(BILLFISH_UNSUPPORTED, "{} has dtype {} and the element {}, which {} cannot hold exactly",
       tensor.label(), tensor.dtype, value, type_name(to));
}

Grid repeated(Grid grid, std::span<const int64_t> rows, std::span<const int64_t> columns) {
  if (std::ssize(rows) == grid.rows && std::ssize(columns) == grid.columns) return grid;
  auto [finer, next] = new_grid(std::ssize(rows), std::ssize(columns), grid.element_bytes);
  for (const int64_t row : rows) {
    for (const int64_t column : columns) {
      next = std::copy_n(grid.data + row * grid.row_stride + column * grid.column_stride, grid.element_bytes,
                         next);
    }
  }
  return finer;
}

}  // namespace billfish::checkpoint
