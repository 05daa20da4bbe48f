#include "support/examples.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "formats/reference.hpp"

namespace billfish::testing {
namespace {

uint16_t code_of(const Encoding& encoding, double value) {
  if (!has_scales(encoding) && reference::round_to_bf16(value) == value)
    return float_to_bf16(static_cast<float>(value));
  return with_format(encoding.format, [value]<typename Format>(Format) {
    const std::vector<double>& values = reference::values_by_code<Format>();
    const auto found = std::ranges::find(values, value);
    if (found == values.end())
      throw std::invalid_argument("the format has no code for " + std::to_string(value));
    return static_cast<uint16_t>(found - values.begin());
  });
}

// The standard shuffle differs between libraries.
void shuffle_first(std::vector<int32_t>& ids, size_t count, int64_t seed) {
  for (size_t place = 0; place < std::min(count, ids.size()); ++place) {
    std::swap(ids[place], ids[place + scramble(seed, place) % (ids.size() - place)]);
  }
}

}  // namespace

uint32_t scramble(int64_t first, int64_t second) {
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
  uint64_t bits = ((first + 1) * kOdd + second) * kOdd;
  bits = (bits ^ bits >> 29) * kOdd;
  return bits >> 32;
}

Bits rows_of(int64_t rows, int64_t columns, DType dtype, const Pattern& pattern) {
  Bits bits(rows * columns);
  for (int64_t index = 0; index < rows * columns; ++index) {
    store_float(bits.data(), dtype, index, static_cast<float>(pattern(index / columns, index % columns)));
  }
  return bits;
}

Bits slice_rows(const Bits& rows, int64_t columns, int64_t first, int64_t count) {
  return {rows.begin() + first * columns, rows.begin() + (first + count) * columns};
}

void add_outlier_channels(Bits& rows, int64_t columns, DType dtype) {
  for (int64_t index = 0; index < std::ssize(rows); ++index) {
    if (index % columns % 61 != 7) continue;
    store_float(rows.data(), dtype, index, 50 * load_float(rows.data(), dtype, index));
  }
}

OwnedMatrix matrix_of(const Encoding& encoding, int64_t features, int64_t k, const Pattern& pattern) {
  const FormatInfo& format = format_info(encoding);
  OwnedMatrix matrix{encoding, features, k, format.has_scales() ? format.scales[0] : BILLFISH_E8M0};
  if (format.global_scale) matrix.global_scale = {1};
  matrix.values.resize(features * value_row_bytes(encoding, k));
  matrix.scales.resize(scale_rows(encoding, features) * scale_columns(encoding, k) *
                       dtype_bytes(matrix.scales_dtype));
  set_scales(matrix, [](int64_t /*row*/, int64_t /*column*/) { return 1; });
  for (int64_t index = 0; index < features * k; ++index) {
    const uint16_t code = code_of(encoding, pattern(index / k, index % k));
    if (format.element.bits == 4) {
      matrix.values[index / 2] |= code << index % 2 * 4;
    } else if (has_scales(encoding)) {
      matrix.values[index] = code;
    } else {
      std::memcpy(&matrix.values[2 * index], &code, sizeof code);
    }
  }
  return matrix;
}

void set_scales(OwnedMatrix& matrix, const Pattern& pattern) {
  const int64_t columns = scale_columns(matrix.encoding, matrix.k);
  for (int64_t index = 0; index < scale_rows(matrix.encoding, matrix.features) * columns; ++index) {
    const auto scale = static_cast<float>(pattern(index / columns, index % columns));
    if (matrix.scales_dtype == BILLFISH_E4M3) {
      matrix.scales[index] = float_to_e4m3(scale);
    } else {
      restore_float(matrix.scales.data(), matrix.scales_dtype, index, scale);
    }
  }
}

void widen_scales(OwnedMatrix& matrix, float factor) {
  const int64_t count = std::ssize(matrix.scales) / dtype_bytes(matrix.scales_dtype);
  std::vector<uint8_t> wide(count * sizeof(float));
  for (int64_t index = 0; index < count; ++index) {
    store_float(wide.data(), BILLFISH_F32, index,
                factor * load_float(matrix.scales.data(), matrix.scales_dtype, index));
  }
  matrix.scales = std::move(wide);
  matrix.scales_dtype = BILLFISH_F32;
}

void round_scales_to_powers_of_two(OwnedMatrix& matrix) {
  if (matrix.encoding.format != BILLFISH_FP8_BLOCK || matrix.scales_dtype == BILLFISH_E8M0) return;
  for (int64_t index = 0; index < std::ssize(matrix.scales) / dtype_bytes(matrix.scales_dtype); ++index) {
    const float scale = load_float(matrix.scales.data(), matrix.scales_dtype, index);
    store_float(matrix.scales.data(), matrix.scales_dtype, index, std::ldexp(1.0F, std::ilogb(scale)));
  }
}

Batch random_batch(const ExpertsShape& shape, int64_t tokens, DType dtype, uint64_t seed) {
  Batch batch{reference::random_normal(tokens * shape.hidden, dtype, seed * 1000 + tokens)};
  std::vector<int32_t> experts(shape.experts);
  std::iota(experts.begin(), experts.end(), 0);
  for (int64_t token = 0; token < tokens; ++token) {
    shuffle_first(experts, shape.top_k, scramble(seed + tokens, token));
    for (int choice = 0; choice < shape.top_k; ++choice) {
      batch.ids.push_back(experts[choice % shape.experts]);
      batch.weights.push_back(static_cast<float>(16 + scramble(seed, batch.ids.size()) % 64) / 64);
    }
  }
  return batch;
}

std::vector<int32_t> ids_with_counts(const std::vector<int>& counts) {
  std::vector<int32_t> ids;
  for (int32_t expert = 0; expert < std::ssize(counts); ++expert)
    ids.insert(ids.end(), counts[expert], expert);
  shuffle_first(ids, ids.size(), 1);
  return ids;
}

Model::Model(const ExpertsShape& layer_shape, uint64_t seed, DType scales_dtype) : shape(layer_shape) {
  for (int expert = 0; expert < shape.experts; ++expert) {
    routed.push_back(reference::random_expert(shape, expert, seed, scales_dtype));
  }
  for (const LayerPart& part : parts_of(shape)) {
    if (part.number == 0) continue;
    (part.number == BILLFISH_SHARED_EXPERT ? shared : others[part.number]) =
        reference::random_expert(shape, part.number, seed, scales_dtype);
  }
}

ExpertMatrices Model::view(int expert) const {
  if (expert < BILLFISH_SHARED_EXPERT) return others.at(expert).view();
  return (expert == BILLFISH_SHARED_EXPERT ? shared : routed[expert]).view();
}

std::vector<ExpertMatrices> Model::routed_views() const {
  std::vector<ExpertMatrices> views(routed.size());
  std::ranges::transform(routed, views.begin(), &OwnedExpert::view);
  return views;
}

void Model::prepare(ExpertsRig& rig) const {
  rig.prepare(0, routed_views());
  if (shape.shared_width > 0) rig.prepare(BILLFISH_SHARED_EXPERT, {shared.view()});
  for (const auto& [number, part] : others) rig.prepare(number, {part.view()});
}

Expectation Model::expectation(const Batch& batch, DType dtype) const {
  return [this, &batch, dtype](Arithmetic arithmetic) {
    return reference::experts(
        shape, [this](int expert) { return view(expert); }, reference::widen(batch.input, dtype),
        {batch.ids, {batch.weights.begin(), batch.weights.end()}}, arithmetic);
  };
}

}  // namespace billfish::testing
