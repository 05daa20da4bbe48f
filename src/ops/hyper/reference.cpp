#include "formats/reference.hpp"

#include <cmath>

#include "formats/random_weights.hpp"
#include "ops/hyper/op.hpp"
#include "select/samples.hpp"

namespace billfish {
namespace reference {
namespace {

double root_mean_square(std::span<const double> values, double eps) {
  double squares = 0;
  for (const double value : values) squares += value * value;
  return std::sqrt(squares / static_cast<double>(values.size()) + eps);
}

// Steps of 4 and 1 take the rows of a 4 x 4 matrix, and steps of 1 and 4 its columns.
void divide_by_sums(std::vector<double>& matrix, int64_t outer_step, int64_t inner_step, double eps) {
  for (int64_t i = 0; i < 4; ++i) {
    double sum = eps;
    for (int64_t j = 0; j < 4; ++j) sum += matrix[i * outer_step + j * inner_step];
    for (int64_t j = 0; j < 4; ++j) matrix[i * outer_step + j * inner_step] /= sum;
  }
}

std::vector<double> comb_of(const billfish_hyper_call& call, std::span<const double> logits) {
  std::vector<double> comb(16);
  for (size_t i = 0; i < 16; ++i)
    comb[i] = std::exp(logits[i] - std::ranges::max(logits.subspan(i / 4 * 4, 4)));
  divide_by_sums(comb, 4, 1, 0);
  for (double& value : comb) value += call.eps;
  for (int64_t iteration = 0; iteration < call.iterations; ++iteration) {
    if (iteration > 0) divide_by_sums(comb, 4, 1, call.eps);
    divide_by_sums(comb, 1, 4, call.eps);
  }
  return comb;
}

}  // namespace

std::vector<double> hyper_merge(const billfish_hyper_call& call, int64_t token) {
  const auto stream_at = [&](int64_t stream, int64_t column) {
    return element_value(call.streams, BILLFISH_BF16,
                         token * call.streams_stride / 2 + stream * call.width + column);
  };
  std::vector<double> merged;
  for (int64_t j = 0; j < 4; ++j) {
    for (int64_t column = 0; column < call.width; ++column) {
      if (call.y == nullptr) {
        merged.push_back(stream_at(j, column));
        continue;
      }
      double sum = call.update_post[token * 4 + j] *
                   element_value(call.y, BILLFISH_BF16, token * call.y_stride / 2 + column);
      for (int64_t i = 0; i < 4; ++i) sum += call.update_comb[token * 16 + i * 4 + j] * stream_at(i, column);
      merged.push_back(sum);
    }
  }
  return merged;
}

HyperToken hyper_connect(const billfish_hyper_call& call, std::span<const double> streams) {
  const double rms = root_mean_square(streams, call.norm_eps);
  std::vector<double> logits;
  for (int feature = 0; feature < call.features; ++feature) {
    double sum = 0;
    for (size_t k = 0; k < streams.size(); ++k) sum += call.fn[feature * streams.size() + k] * streams[k];
    logits.push_back(call.scale[std::min(feature / 4, 2)] * sum / rms + call.base[feature]);
  }
  HyperToken token{.collapsed = std::vector<double>(call.width)};
  for (int64_t i = 0; i < 4; ++i) {
    token.pre.push_back(1 / (1 + std::exp(-logits[i])) + call.eps);
    for (int64_t column = 0; column < call.width; ++column)
      token.collapsed[column] += token.pre[i] * streams[i * call.width + column];
  }
  if (call.features == 4) return token;
  for (int i = 4; i < 8; ++i) token.post.push_back(2 / (1 + std::exp(-logits[i])));
  token.comb = comb_of(call, std::span(logits).subspan(8));
  return token;
}

std::vector<double> hyper_norm(const billfish_hyper_call& call, std::span<const double> collapsed) {
  std::vector<double> x(collapsed.begin(), collapsed.end());
  const double rms = root_mean_square(collapsed, call.norm_eps);
  for (int64_t column = 0; call.norm != nullptr && column < call.width; ++column)
    x[column] *= element_value(call.norm, call.norm_dtype, column) / rms;
  return x;
}

}  // namespace reference

void ops::Hyper::samples(select::Samples<Params>& samples) {
  constexpr int64_t kTokens = 9;   // two MMAs' worth
  constexpr int64_t kWidth = 264;  // several slices of every tile, the last of them short
  uint64_t seed = 0;
  const auto bits_of = [&](int64_t count) { return reference::random_normal(count, BILLFISH_BF16, ++seed); };
  // Fp16 values need both of the bf16 terms that a GPU splits a weight into.
  const auto floats_of = [&](int64_t count, float deviation) {
    const auto wide =
        reference::widen(reference::random_normal(count, BILLFISH_F16, ++seed, deviation), BILLFISH_F16);
    return std::vector<float>(wide.begin(), wide.end());
  };
  const auto eighths_of = [&](int64_t count) {
    std::vector<float> values = floats_of(count, 4);
    for (float& value : values) value = std::round(value) / 8;
    return values;
  };
  // With few bits in each factor the merge's sums are exact, so they round to bf16 as the reference's do.
  const auto short_bits_of = [&](int64_t count) {
    std::vector<uint16_t> bits;
    for (const float value : floats_of(count, 64)) bits.push_back(float_to_bf16(std::round(value) / 64));
    return bits;
  };
  const std::vector<uint16_t> streams = short_bits_of(kTokens * 4 * kWidth);
  const std::vector<uint16_t> y = short_bits_of(kTokens * kWidth);
  const std::vector<float> update_post = eighths_of(kTokens * 4);
  const std::vector<float> update_comb = eighths_of(kTokens * 16);
  const std::vector<float> fn = floats_of(4 * kWidth * Params::kFeatures, 0.03F);
  const std::vector<float> scale{0.5F, 1, 2};
  const std::vector<float> base = floats_of(Params::kFeatures, 1);
  const std::vector<uint16_t> norm = bits_of(kWidth);

  // A sublayer, the head without an update, and the merge alone.
  for (const int features : {Params::kFeatures, 4, 0}) {
    Params params{{.device = samples.device(),
                   .tokens = kTokens,
                   .width = kWidth,
                   .streams = streams.data(),
                   .streams_stride = kWidth * 8,
                   .y = features == 4 ? nullptr : y.data(),
                   .y_stride = kWidth * 2,
                   .update_post = update_post.data(),
                   .update_comb = update_comb.data(),
                   .updated_stride = kWidth * 8,
                   .fn = fn.data(),
                   .scale = scale.data(),
                   .base = base.data(),
                   .norm = norm.data(),
                   .norm_dtype = BILLFISH_BF16,
                   .features = features,
                   .eps = 1e-6F,
                   .norm_eps = 1e-6F,
                   .iterations = 20,
                   .x_stride = kWidth * 2}};
    std::vector<double> updated;
    std::vector<double> x;
    std::vector<double> post;
    std::vector<double> comb;
    const auto append = [](auto& all, const auto& more) { all.insert(all.end(), more.begin(), more.end()); };
    for (int64_t token = 0; token < kTokens; ++token) {
      std::vector<double> merged = reference::hyper_merge(params, token);
      for (double& value : merged) value = reference::round_to_bf16(value);
      append(updated, merged);
      if (features == 0) continue;
      const reference::HyperToken result = reference::hyper_connect(params, merged);
      append(x, reference::hyper_norm(params, result.collapsed));
      append(post, result.post);
      append(comb, result.comb);
    }

    params.streams = samples.input(streams);
    if (params.y != nullptr) {
      params.y = samples.input(y);
      params.update_post = samples.input(update_post);
      params.update_comb = samples.input(update_comb);
      params.updated = samples.output("updated", BILLFISH_BF16, updated, 0.0);
    }
    if (features > 0) {
      params.fn = samples.input(fn);
      params.scale = samples.input(scale);
      params.base = samples.input(base);
      params.norm = samples.input(norm);
      std::vector<double> tolerances = x;
      for (double& value : tolerances) value = std::abs(value) * 0x1p-7 + 1e-3;  // it is rounded twice
      params.x = samples.output("x", BILLFISH_BF16, x, tolerances);
      params.workspace = samples.workspace(samples.workspace_bytes(params));
    }
    if (features == Params::kFeatures) {
      params.post = static_cast<float*>(samples.output("post", BILLFISH_F32, post, 5e-5));
      params.comb = static_cast<float*>(samples.output("comb", BILLFISH_F32, comb, 5e-5));
    }
    samples.check(params);
  }
}

}  // namespace billfish
