// Transposes a square in registers, in the compiler's vector types.
#pragma once

#include <bit>
#include <cstddef>
#include <utility>

namespace billfish::cpu {

template <size_t kFirst, typename Vector, size_t... kLanes>
[[gnu::always_inline]] inline Vector interleave(Vector even, Vector odd, std::index_sequence<kLanes...>) {
  constexpr size_t kCount = sizeof...(kLanes);
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(even, odd, (kFirst + kLanes / 2 + kLanes % 2 * kCount)...);
#else
  return __builtin_shuffle(even, odd, Vector{(kFirst + kLanes / 2 + kLanes % 2 * kCount)...});
#endif
}

// Interleaving the two halves of a square of 2^n rows, n times over, transposes it.
template <typename Vector, size_t kSide>
[[gnu::always_inline]] inline void transpose_square(Vector (&square)[kSide]) {
  constexpr auto kLanes = std::make_index_sequence<kSide>();
  constexpr int kRounds = std::countr_zero(kSide);
#pragma GCC unroll 4
  for (int round = 0; round < kRounds; ++round) {
    Vector mixed[kSide];
#pragma GCC unroll 8
    for (size_t row = 0; row < kSide / 2; ++row) {
      mixed[2 * row] = interleave<0>(square[row], square[row + kSide / 2], kLanes);
      mixed[2 * row + 1] = interleave<kSide / 2>(square[row], square[row + kSide / 2], kLanes);
    }
#pragma GCC unroll 16
    for (size_t row = 0; row < kSide; ++row) square[row] = mixed[row];
  }
}

}  // namespace billfish::cpu
