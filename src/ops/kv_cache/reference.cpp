#include "ops/kv_cache/reference.hpp"

#include <algorithm>
#include <cmath>

#include "formats/reference.hpp"

namespace billfish::reference::keys {
namespace {

// How far fp32 may be off, relative to the sum of the terms' magnitudes.
constexpr double kNormError = 0x1p-20;
constexpr double kProductError = 0x1p-22;
constexpr double kPoolError = 0x1p-20;

Range times(Range a, Range b) {
  const auto [low, high] = std::minmax({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
  return {low, high};
}

Range times(Range range, double factor) { return times(range, {factor, factor}); }

Range magnitude(Range range) {
  return {std::max({range.low, -range.high, 0.0}), std::max(-range.low, range.high)};
}

Range rounded(Range range, double error) {
  return {round_to_bf16(range.low - error), round_to_bf16(range.high + error)};
}

double scale_for(double greatest) { return std::exp2(std::ceil(std::log2(std::max(greatest, 1e-4) / 448))); }

}  // namespace

Ranges exactly(Values values) {
  Ranges ranges;
  for (const double value : values) ranges.push_back({value, value});
  return ranges;
}

Ranges norm(const Ranges& row, Values weights, double eps) {
  Range mean_square{eps, eps};
  for (const Range value : row) {
    const Range square = times(magnitude(value), magnitude(value));
    mean_square.low += square.low / static_cast<double>(row.size());
    mean_square.high += square.high / static_cast<double>(row.size());
  }
  const Range factor{1 / std::sqrt(mean_square.high), 1 / std::sqrt(mean_square.low)};
  Ranges normed;
  for (size_t i = 0; i < row.size(); ++i) {
    const Range value = times(times(row[i], factor), weights.empty() ? 1 : weights[i]);
    normed.push_back(rounded(value, kNormError * magnitude(value).high));
  }
  return normed;
}

Ranges rotate(Ranges row, Values rotation) {
  const auto sum = [](Range a, Range b) {
    return rounded({a.low + b.low, a.high + b.high}, kProductError * (magnitude(a).high + magnitude(b).high));
  };
  for (size_t pair = 0; pair < 32; ++pair) {
    const size_t even = row.size() - 64 + 2 * pair;
    const Range x = row[even];
    const Range y = row[even + 1];
    row[even] = sum(times(x, rotation[pair]), times(y, -rotation[32 + pair]));
    row[even + 1] = sum(times(x, rotation[32 + pair]), times(y, rotation[pair]));
  }
  return row;
}

Ranges pool(Values values, Values gates, Values ape, int ratio, int entry) {
  const int64_t width = std::ssize(ape) / ratio;
  const int64_t size = ratio == 4 ? width / 2 : width;
  const int64_t first = int64_t{entry} * ratio;
  Ranges pooled;
  std::vector<std::pair<double, double>> rows;  // gates and values
  for (int64_t channel = 0; channel < size; ++channel) {
    rows.clear();
    for (int64_t t = ratio == 4 && entry > 0 ? first - 4 : first; t < first + ratio; ++t) {
      const int64_t column = ratio == 4 && t >= first ? size + channel : channel;
      rows.emplace_back(static_cast<float>(gates[t * width + column] + ape[t % ratio * width + column]),
                        values[t * width + column]);
    }
    const double peak = std::ranges::max(rows).first;
    double total = 0;
    double sum = 0;
    double error = 0;
    for (const auto& [gate, value] : rows) {
      const double weight = std::exp(gate - peak);
      total += weight;
      sum += weight * value;
      // An exponential's relative error grows with its argument.
      if (weight > 0) error += kPoolError * weight * std::abs(value) * (1 + (peak - gate) / 4);
    }
    pooled.push_back(rounded({sum / total, sum / total}, error / total));
  }
  return pooled;
}

Entry quantize(Ranges row) {
  const size_t group = row.size() == 512 ? 64 : row.size();
  const size_t quantized = row.size() == 512 ? 448 : row.size();
  Ranges scales;
  for (size_t first = 0; first < quantized; first += group) {
    const std::span values(&row[first], group);
    Range greatest{0, 0};
    for (const Range value : values)
      greatest = {std::max(greatest.low, magnitude(value).low),
                  std::max(greatest.high, magnitude(value).high)};
    const Range scale = scales.emplace_back(Range{scale_for(greatest.low), scale_for(greatest.high)});
    const auto at = [](double value, double by) { return round_to_e4m3(value / by) * by; };
    for (Range& value : values) {
      value = {std::min(at(value.low, scale.low), at(value.low, scale.high)),
               std::max(at(value.high, scale.low), at(value.high, scale.high))};
    }
  }
  return {std::move(row), std::move(scales)};
}

Range index_weight(double weight, Range scale, int heads) {
  const Range exact = times(scale, weight / std::sqrt(128.0 * heads));
  const double error = kProductError * magnitude(exact).high;
  return {exact.low - error, exact.high + error};
}

}  // namespace billfish::reference::keys
