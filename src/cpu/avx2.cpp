// The kernel for x86 with AVX2, FMA and F16C. A panel's 16 rows are two vectors.
//
// Functions name their instructions by attribute. A flag for the whole file would also apply to the inline
// functions of headers, whose copies the linker may then give to code that runs on any CPU.
#include <cpuid.h>
#include <immintrin.h>

#include <algorithm>

#include "cpu/kernel.hpp"

#define BILLFISH_AVX2 [[gnu::target("avx2,fma,f16c")]]
#define BILLFISH_AVX2_INLINE BILLFISH_AVX2 [[gnu::always_inline]] inline

namespace billfish::cpu {
namespace {

constexpr size_t kMostInputs = 6;        // twelve sums, two weights and an input fill the registers
constexpr size_t kMostFusedInputs = 3;   // which leaves registers for decoding
constexpr size_t kDecodedColumns = 256;  // 16 KiB, which stay in the first-level cache
constexpr int kRunColumns = kWordColumns;

// One value for each row of a panel.
struct Column {
  __m256 low;
  __m256 high;
};

BILLFISH_AVX2_INLINE Column load(const PanelValues& values) {
  return {_mm256_loadu_ps(values.data()), _mm256_loadu_ps(values.data() + kHalfRows)};
}

BILLFISH_AVX2_INLINE void store(const Column& column, PanelValues& values) {
  _mm256_storeu_ps(values.data(), column.low);
  _mm256_storeu_ps(values.data() + kHalfRows, column.high);
}

BILLFISH_AVX2_INLINE Column multiply_add(const Column& left, const Column& right, const Column& sum) {
  return {_mm256_fmadd_ps(left.low, right.low, sum.low), _mm256_fmadd_ps(left.high, right.high, sum.high)};
}

BILLFISH_AVX2_INLINE __m256 decode_e2m1(const uint32_t* words, int nibble) {
  // Shifting a code to the top puts its sign in place, and its other three bits where the table cancels them.
  const __m256i magnitudes = _mm256_castps_si256(_mm256_setr_ps(0, 0.5F, 1, 1.5F, 2, 3, 4, 6));
  const __m256i table =
      _mm256_xor_si256(magnitudes, _mm256_slli_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), 28));
  const __m256i codes =
      _mm256_srli_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(words)), 4 * nibble);
  return _mm256_castsi256_ps(
      _mm256_xor_si256(_mm256_permutevar8x32_epi32(table, codes), _mm256_slli_epi32(codes, 28)));
}

BILLFISH_AVX2_INLINE __m256 decode_e8m0(const uint8_t* bytes) {
  const __m256i exponents = _mm256_cvtepu8_epi32(_mm_loadu_si64(bytes));
  const __m256i smallest = _mm256_set1_epi32(1 << 22);  // byte 0 is a subnormal
  return _mm256_castsi256_ps(_mm256_max_epi32(_mm256_slli_epi32(exponents, 23), smallest));
}

template <int kColumns>
BILLFISH_AVX2_INLINE Column column_of(const E2m1Step<kColumns>& step, int run, int place) {
  return {decode_e2m1(step.words[run], place), decode_e2m1(step.words[run] + kHalfRows, place)};
}

BILLFISH_AVX2_INLINE Column scales_of(const Mxfp4Step& step) {
  return {decode_e8m0(step.scales), decode_e8m0(step.scales + kHalfRows)};
}

// An e4m3 code's fields at the bottom of fp16's exponent mean its value divided by 256, subnormals included.
BILLFISH_AVX2_INLINE Column decode_e4m3(const uint8_t* bytes) {
  const __m128i codes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes));
  const __m256i halves =
      _mm256_andnot_si256(_mm256_set1_epi16(0x4000), _mm256_slli_epi16(_mm256_cvtepi8_epi16(codes), 7));
  const __m256 factor = _mm256_set1_ps(256);
  return {_mm256_mul_ps(_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), factor),
          _mm256_mul_ps(_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)), factor)};
}

BILLFISH_AVX2_INLINE Column scales_of(const Nvfp4Step& step) { return decode_e4m3(step.scales); }

BILLFISH_AVX2_INLINE Column column_of(const Fp8Step& step, int run, int place) {
  return decode_e4m3(step.values[run * kRunColumns + place]);
}

BILLFISH_AVX2_INLINE Column scales_of(const Fp8Step& step) {
  return {_mm256_set1_ps(step.scales[0]), _mm256_set1_ps(step.scales[1])};
}

BILLFISH_AVX2_INLINE Column column_of(const Bf16Step& step, int run, int place) {
  const __m256i pairs =
      _mm256_loadu_si256(reinterpret_cast<const __m256i*>(step.values[run * kRunColumns + place]));
  return {_mm256_castsi256_ps(_mm256_slli_epi32(pairs, 16)),
          _mm256_castsi256_ps(_mm256_andnot_si256(_mm256_set1_epi32(0xFFFF), pairs))};
}

BILLFISH_AVX2_INLINE Column scales_of(const Bf16Step& /*step*/) {
  return {_mm256_set1_ps(1), _mm256_set1_ps(1)};
}

template <int kColumns>
BILLFISH_AVX2_INLINE Column column_of(const DecodedStep<kColumns>& step, int run, int place) {
  return load(step.columns[run * kRunColumns + place]);
}

template <int kColumns>
BILLFISH_AVX2_INLINE Column scales_of(const DecodedStep<kColumns>& step) {
  return load(step.scales);
}

template <typename Step>
BILLFISH_AVX2_INLINE void decode(const Step& step, DecodedStep<Step::kColumns>& decoded) {
  for (int run = 0; run < Step::kColumns / kRunColumns; ++run) {
#pragma GCC unroll 8
    for (int place = 0; place < kRunColumns; ++place) {
      store(column_of(step, run, place), decoded.columns[run * kRunColumns + place]);
    }
  }
  store(scales_of(step), decoded.scales);
}

// The only arithmetic, so an input's bits are the same in a group of any size, decoded ahead or not.
template <size_t kInputs, typename Step>
BILLFISH_AVX2 void add_steps(std::span<const Step> steps, const float* const* inputs, size_t column,
                             PanelValues* sums) {
  for (const Step& step : steps) {
    Column unscaled[kInputs] = {};
#pragma GCC unroll 1
    for (int run = 0; run < Step::kColumns / kRunColumns; ++run) {
#pragma GCC unroll 8
      for (int place = 0; place < kRunColumns; ++place, ++column) {
        const Column weights = column_of(step, run, place);
#pragma GCC unroll 6
        for (size_t input = 0; input < kInputs; ++input) {
          const __m256 value = _mm256_set1_ps(inputs[input][column]);
          unscaled[input] = multiply_add(weights, {value, value}, unscaled[input]);
        }
      }
    }
    const Column scales = scales_of(step);
#pragma GCC unroll 6
    for (size_t input = 0; input < kInputs; ++input) {
      store(multiply_add(unscaled[input], scales, load(sums[input])), sums[input]);
    }
  }
}

// For one to kInputs inputs.
template <size_t kInputs, typename Step>
void add_group(std::span<const Step> steps, std::span<const float* const> inputs, size_t column,
               PanelValues* sums) {
  if constexpr (kInputs > 1) {
    if (inputs.size() < kInputs) return add_group<kInputs - 1>(steps, inputs, column, sums);
  }
  add_steps<kInputs>(steps, inputs.data(), column, sums);
}

template <typename Step>
BILLFISH_AVX2 void multiply(std::span<const Step> panel, std::span<const float* const> inputs,
                            PanelValues* sums) {
  if (inputs.size() <= kMostFusedInputs) return add_group<kMostFusedInputs>(panel, inputs, 0, sums);
  using Decoded = DecodedStep<Step::kColumns>;
  constexpr size_t kDecodedSteps = kDecodedColumns / Step::kColumns;
  Decoded decoded[kDecodedSteps];
  for (size_t first = 0; first < panel.size(); first += kDecodedSteps) {
    const size_t steps = std::min(kDecodedSteps, panel.size() - first);
    for (size_t step = 0; step < steps; ++step) decode(panel[first + step], decoded[step]);
    for (size_t input = 0; input < inputs.size(); input += kMostInputs) {
      add_group<kMostInputs, Decoded>({decoded, steps}, inputs.subspan(input), first * Step::kColumns,
                                      sums + input);
    }
  }
}

// The built-in also asks whether the system saves the wide registers, but not every compiler knows F16C.
bool is_supported() {
  unsigned unused = 0;
  unsigned features = 0;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __get_cpuid(1, &unused, &unused, &features, &unused) != 0 && (features & bit_F16C) != 0;
}

}  // namespace

Kernel avx2_kernel() {
  __builtin_cpu_init();  // a caller's static constructor may get here first
  return {"cpu-avx2",
          is_supported() ? nullptr : "AVX2, FMA and F16C",
          {multiply<Mxfp4Step>, multiply<Nvfp4Step>, multiply<Fp8Step>, multiply<Bf16Step>}};
}

}  // namespace billfish::cpu
