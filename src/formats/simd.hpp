// What the CPU's decoders and GEMM loops share. They are written once, in the compiler's vector types, over a
// small wrapper `Isa` of one instruction set, and are included between BILLFISH_BEGIN_TARGET and
// BILLFISH_END_TARGET. Each function is either always inlined or a template of a wrapper that is private to
// its source file, so no two targets share a symbol.
//
// A wrapper has:
//   kName, kMissing             as in Kernel
//   Floats, Ints, Words, Bytes  vectors of one size, with a row of the panel in each 32-bit lane
//   Dots                        the same size, in the unsigned elements that dot() adds to
//   kFloatVectors               how many of a panel's vectors are multiplied by several fp32 inputs at once
//   kFloatInputs                how many inputs' accumulators then fit the registers
//   kDecodingInputs             the same, while weights are decoded in the same loop
//   kInt8Inputs                 the same for int8, with the whole panel
//   kBias                       12 if dot() needs unsigned weights, or else 0
//   in_register(vector)         forces it into a register here. Compilers otherwise load weights again for
//                               each input, and reassociate integer sums until the registers run out
//   multiply_add(a, b, c)       a * b + c
//   widen(bytes)                a byte for each lane
//   e4m3(bytes)                 a code for each lane, over kE4m3Unit
//   e2m1(words, odd, columns)   the four even or odd nibbles of each word, as floats
//   doubled(codes)              twice the value of the e2m1 code in each byte, plus kBias
//   dot(dots, weights, inputs)  adds each lane's four products, modulo the size of an element
//   multiplier(shifts)          for total(); a shift over 11 may give any
//   total(dots, multiplier)     each lane's signed sum, times 2^shift
//
// A format's cpu.hpp overloads two functions for its Step. Both serve the rows of one vector of the panel:
//   decode_weights<Isa>(step, run, place, vector, to)   kPlacesAtOnce places of a run, not yet scaled
//   decode_scales<Isa>(step, vector)                    their scales
// and, if it takes int8 inputs, decode_integers<Isa>(step, codes), which gives what dot() multiplies.
#pragma once

#include "formats/e2m1.hpp"
#include "formats/e4m3.hpp"

#define BILLFISH_UNROLL _Pragma("GCC unroll 32")
#define BILLFISH_INLINE [[gnu::always_inline]] inline

namespace billfish::cpu {

template <typename Isa>
inline constexpr int kLanes = sizeof(typename Isa::Floats) / sizeof(float);
template <typename Isa>
inline constexpr int kVectors = kPanelRows / kLanes<Isa>;

inline constexpr int kDoubledLimit = 12;  // twice e2m1's largest value

// What a byte shuffle needs for doubled(), once for each 16 bytes of the widest vector.
constexpr std::array<uint8_t, 64> doubled_table(int bias) {
  std::array<uint8_t, 64> table{};
  for (int code = 0; code < 64; ++code) {
    table[code] = static_cast<uint8_t>(bias + static_cast<int>(2 * kE2m1Values[code % 16]));
  }
  return table;
}

// Byte 2 or 3 of each e2m1 code's float. The other two are zero.
constexpr std::array<uint8_t, 64> float_byte_table(int byte) {
  std::array<uint8_t, 64> table{};
  for (int code = 0; code < 64; ++code) {
    table[code] = static_cast<uint8_t>(__builtin_bit_cast(uint32_t, kE2m1Values[code % 16]) >> 8 * byte);
  }
  return table;
}

template <typename To, typename From>
BILLFISH_INLINE To as(From from) {
  return __builtin_bit_cast(To, from);
}

template <typename Vector>
BILLFISH_INLINE Vector load(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <typename Vector>
BILLFISH_INLINE void store(Vector vector, void* to) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

// Unlike adding zero, subtracting it changes no float, and so costs nothing.
template <typename Vector, typename Element>
BILLFISH_INLINE Vector splat(Element element) {
  return element - Vector{};
}

// The even or the odd nibbles, each in its byte.
template <typename Isa>
BILLFISH_INLINE typename Isa::Bytes nibbles(typename Isa::Words words, int odd) {
  return as<typename Isa::Bytes>(words >> 4 * odd & 0x0F0F0F0FU);
}

template <typename Isa, int kBlock>
BILLFISH_INLINE void decode_weights(const E2m1Step<kBlock>& step, int run, int place, int vector,
                                    typename Isa::Floats* to) {
  Isa::e2m1(load<typename Isa::Words>(&step.codes[run][vector * kLanes<Isa>]), place / 4, to);
}

template <typename Isa, int kBlock>
BILLFISH_INLINE typename Isa::Bytes decode_integers(const E2m1Step<kBlock>& /*step*/,
                                                    typename Isa::Bytes codes) {
  return Isa::doubled(codes);
}

template <typename Isa>
BILLFISH_INLINE void decode_weights(const E4m3Step& step, int run, int place, int vector,
                                    typename Isa::Floats* to) {
  *to = Isa::e4m3(&step.codes[run * kRunColumns + column_at(place)][vector * kLanes<Isa>]);
}

template <typename Isa>
BILLFISH_INLINE typename Isa::Floats decode_e8m0(const uint8_t* bytes) {
  using Ints = typename Isa::Ints;
  const auto bits = as<Ints>(Isa::widen(bytes) << 23);
  const auto smallest = splat<Ints>(1 << 22);  // byte 0 is a subnormal
  return as<typename Isa::Floats>(bits > smallest ? bits : smallest);
}

// The hardware's prefetchers stop at the end of a page, and fall behind a loop that has work to do.
template <int kBytes>
BILLFISH_INLINE void prefetch(const uint8_t* bytes) {
  BILLFISH_UNROLL
  for (int offset = 0; offset < kBytes; offset += kLineBytes) __builtin_prefetch(bytes + offset);
}

}  // namespace billfish::cpu
