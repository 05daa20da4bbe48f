#include "formats/random_weights.hpp"

#include <algorithm>
#include <cmath>
#include "cpu/threads.hpp"

namespace billfish::reference {
namespace {

constexpr uint64_t kEachByte = 0x0101010101010101;
constexpr int64_t kThreadedCount = 1 << 17;

// Root mean squares: of a factor drawn evenly from 1, 2, 4 and 8, and of the e4m3 codes from 16 to 240.
constexpr double kScaleSpreadRms = 4.61;
constexpr double kE4m3ScaleRms = 108;

// SplitMix64's output function. It needs no state, so any thread can make any part of a sequence.
uint64_t mix(uint64_t bits) {
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

class Sequence {
 public:
  explicit Sequence(uint64_t seed) : start_(mix(seed + kStep)) {}
  uint64_t operator[](int64_t index) const { return mix(start_ + static_cast<uint64_t>(index) * kStep); }

 private:
  static constexpr uint64_t kStep = 0x9E3779B97F4A7C15;
  uint64_t start_;
};

// `adjust` maps eight random bytes to the eight that are kept.
template <typename Adjust>
std::vector<uint8_t> random_bytes(int64_t count, uint64_t seed, Adjust adjust) {
  const Sequence sequence(seed);
  const int64_t words = ceil_div(count, 8);
  std::vector<uint8_t> bytes(words * 8);
  uint8_t* data = bytes.data();
  const auto draw = [sequence, data, adjust](int64_t index) {
    const uint64_t word = adjust(sequence[index]);
    std::memcpy(data + index * 8, &word, sizeof word);
  };
  parallel_for(words > kThreadedCount ? thread_count() : 1, words, draw, grain_for(1));
  bytes.resize(count);
  return bytes;
}

std::vector<uint8_t> random_scales(int64_t count, DType dtype, double smallest, uint64_t seed) {
  if (dtype == BILLFISH_E8M0) {
    const auto lowest = static_cast<uint64_t>(127 + std::lround(std::log2(smallest)));
    return random_bytes(count, seed,
                        [lowest](uint64_t word) { return (word & 3 * kEachByte) + lowest * kEachByte; });
  }
  const Sequence sequence(seed);
  const auto exponent = static_cast<int>(std::lround(std::log2(smallest / 1.5)));
  std::vector<uint8_t> scales(count * dtype_bytes(dtype));
  for (int64_t index = 0; index < count; ++index) {
    const uint64_t word = sequence[index];
    const float mantissa = 1.125F + 0.75F * static_cast<float>(word >> 40) * 0x1p-24F;
    store_float(scales.data(), dtype, index, std::ldexp(mantissa, exponent + static_cast<int>(word & 3)));
  }
  return scales;
}

void add_global_scale(OwnedMatrix& matrix, double wanted, uint64_t seed) {
  const uint64_t word = Sequence(seed)[-1];
  const double factor = wanted * (0.75 + 0.5 * static_cast<double>(word >> 40) * 0x1p-24);
  matrix.global_scale_divides = (word & 1) != 0;
  matrix.global_scale = {static_cast<float>(matrix.global_scale_divides ? 1 / factor : factor)};
}

void fill_plain(OwnedMatrix& matrix, uint64_t seed) {
  const std::vector<uint16_t> bits = random_normal(matrix.features * matrix.k, BILLFISH_BF16, seed,
                                                   1 / std::sqrt(static_cast<float>(matrix.k)));
  const auto* bytes = reinterpret_cast<const uint8_t*>(bits.data());
  matrix.values.assign(bytes, bytes + bits.size() * sizeof(uint16_t));
}

template <typename Format>
void fill_quantised(OwnedMatrix& matrix, const Sequence& seeds) {
  const Encoding& encoding = matrix.encoding;
  matrix.values =
      random_bytes(matrix.features * value_row_bytes(encoding, matrix.k), seeds[0], [](uint64_t word) {
        if constexpr (requires { &Format::without_nans; }) word = Format::without_nans(word);
        return word;
      });
  const double unscaled_rms = std::sqrt(static_cast<double>(matrix.k)) * Format::kRms;
  const int64_t count = scale_rows(encoding, matrix.features) * scale_columns(encoding, matrix.k);
  // E4m3 cannot be made small enough, and leaves that to the global scale.
  const bool e4m3 = matrix.scales_dtype == BILLFISH_E4M3;
  matrix.scales =
      e4m3 ? random_bytes(count, seeds[1],
                          [](uint64_t word) { return (word & 31 * kEachByte) + 0x58 * kEachByte; })
           : random_scales(count, matrix.scales_dtype, 1 / (unscaled_rms * kScaleSpreadRms), seeds[1]);
  if (Format::kInfo.global_scale)
    add_global_scale(matrix, e4m3 ? 1 / unscaled_rms / kE4m3ScaleRms : 1, seeds[1]);
}

}  // namespace

Matrix OwnedMatrix::view() const {
  return {.struct_size = sizeof(Matrix),
          .name = "random.weight",
          .scales_name = "random.scale",
          .features = features,
          .k = k,
          .values = values.data(),
          .values_stride = value_row_bytes(encoding, k),
          .scales = scales.empty() ? nullptr : scales.data(),
          .scales_stride = scale_columns(encoding, k) * dtype_bytes(scales_dtype),
          .bias = bias.empty() ? nullptr : bias.data(),
          .bias_stride = sizeof(uint16_t),
          .scales_dtype = scales_dtype,
          .bias_dtype = BILLFISH_BF16,
          .global_scale = global_scale.empty() ? nullptr : global_scale.data(),
          .global_scale_name = "random.global_scale",
          .global_scale_divides = global_scale_divides ? 1 : 0};
}

OwnedMatrix random_matrix(const Projection& projection, uint64_t seed, DType scales_dtype) {
  const Encoding& encoding = projection.encoding;
  const Sequence seeds(seed);
  OwnedMatrix matrix{encoding, projection.features, projection.k};
  with_format(encoding.format, [&]<typename Format>(Format) {
    if constexpr (Format::kInfo.has_scales()) {
      matrix.scales_dtype = Format::kInfo.takes_scales(scales_dtype) ? scales_dtype : Format::kInfo.scales[0];
      fill_quantised<Format>(matrix, seeds);
    } else {
      fill_plain(matrix, seeds[0]);
    }
  });
  if (projection.bias) matrix.bias = random_normal(matrix.features, BILLFISH_BF16, seeds[2], 0.5F);
  return matrix;
}

OwnedExpert random_expert(const ExpertsShape& shape, int expert, uint64_t seed, DType scales_dtype) {
  const std::vector<LayerPart> parts = parts_of(shape);
  const std::vector<Projection>& projections =
      std::ranges::find(parts, std::min(expert, 0), &LayerPart::number)->projections;
  const Sequence seeds(Sequence{seed}[expert]);
  OwnedExpert part{.down = random_matrix(projections.back(), seeds[2], scales_dtype)};
  if (projections.size() > 1) part.up = random_matrix(projections[0], seeds[1], scales_dtype);
  if (projections[0].gated) part.gate = random_matrix(projections[0], seeds[0], scales_dtype);
  return part;
}

std::vector<uint16_t> random_normal(int64_t count, DType dtype, uint64_t seed, float deviation) {
  const Sequence sequence(seed);
  // The sum of four even draws from [0, 1) has mean 2 and variance 1/3.
  const float factor = deviation * std::sqrt(3.0F) * 0x1p-16F;
  std::vector<uint16_t> bits(count);
  const auto draw = [&](int64_t index) {
    const uint64_t word = sequence[index];
    const uint64_t sum = (word & 0xFFFF) + (word >> 16 & 0xFFFF) + (word >> 32 & 0xFFFF) + (word >> 48);
    store_float(bits.data(), dtype, index, static_cast<float>(static_cast<int>(sum) - 2 * 0xFFFF) * factor);
  };
  parallel_for(count > kThreadedCount ? thread_count() : 1, count, draw, grain_for(1));
  return bits;
}

std::vector<double> widen(std::span<const uint16_t> bits, DType dtype) {
  std::vector<double> values(bits.size());
  std::ranges::transform(bits, values.begin(), dtype == BILLFISH_BF16 ? bf16_to_float : f16_to_float);
  return values;
}

}  // namespace billfish::reference
