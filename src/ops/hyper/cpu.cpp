// Hyper-connections on the CPU. The first pass has an item for each slice of columns and group of tokens, so
// even one token's fn is read by many threads. A token's bits depend on neither its batch nor the threads.
#include <algorithm>

#include "cpu/clones.hpp"
#include "cpu/floats.hpp"
#include "cpu/threads.hpp"
#include "ops/hyper/mixing.hpp"

namespace billfish::cpu {
namespace hyper_loops {
namespace {

using mixing::kStreams;

constexpr int kSlice = 256;  // columns, whose 96 KB of fn stay in L2 from one item to the next
constexpr int kGroup = 4;    // tokens, which share each load of fn
constexpr int kLanes = HyperParams::kWidthMultiple;

using Lanes [[gnu::vector_size(kLanes * sizeof(float))]] = float;
using Slice = float[kStreams][kSlice];

struct Math {
  static float exp(float value) { return std::exp(value); }
  static float reciprocal(float value) { return 1 / value; }
  static float rsqrt(float value) { return 1 / std::sqrt(value); }
};

struct Columns {
  int first;
  int count;
};

int slices_of(const HyperParams& params) { return static_cast<int>(ceil_div(params.width, kSlice)); }

Columns columns_of(const HyperParams& params, int slice) {
  return {slice * kSlice, std::min(kSlice, static_cast<int>(params.width) - slice * kSlice)};
}

void load_slice(const HyperParams& params, const uint8_t* streams, Columns columns, Slice& slice) {
  for (int i = 0; i < kStreams; ++i)
    decode_bf16_run(streams + i * params.width * 2, columns.first, columns.count, slice[i]);
}

void store_run(const float* values, Columns columns, uint8_t* row) {
  for (int i = 0; i < columns.count; ++i) store_float(row, BILLFISH_BF16, columns.first + i, values[i]);
}

float sum_of(const Lanes& lanes) {
  return ((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) + ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7]));
}

float squares_of(const float* values, int count) {
  Lanes sums{};
  for (int first = 0; first < count; first += kLanes) {
    Lanes lanes;
    std::memcpy(&lanes, values + first, sizeof lanes);
    sums += lanes * lanes;
  }
  return sum_of(sums);
}

void merge(const HyperParams& params, int64_t token, Columns columns) {
  Slice streams;
  float y[kSlice];
  load_slice(params, params.streams_of(token), columns, streams);
  decode_bf16_run(params.y_of(token), columns.first, columns.count, y);
  for (int j = 0; j < kStreams; ++j) {
    float sums[kSlice];
    const float post = params.update_post[token * kStreams + j];
    const float* comb = params.update_comb + token * kStreams * kStreams + j;
    for (int column = 0; column < columns.count; ++column) {
      sums[column] = post * y[column] + comb[0] * streams[0][column] + comb[4] * streams[1][column] +
                     comb[8] * streams[2][column] + comb[12] * streams[3][column];
    }
    store_run(sums, columns, params.updated_of(token) + j * params.width * 2);
  }
}

// Multiplies kTokens slices by fn, as many features at a time as leave eight sums in registers, or four.
template <int kTokens>
void project(const HyperParams& params, const Slice* slices, Columns columns, float* sums,
             int64_t sums_step) {
  constexpr int kRows = kTokens == 1 ? 4 : 8 / kTokens;
  const int64_t depth = kStreams * params.width;
  for (int feature = 0; feature < params.features; feature += kRows) {
    Lanes acc[kTokens][kRows] = {};
    for (int i = 0; i < kStreams; ++i) {
      const float* weights = params.fn + feature * depth + i * params.width + columns.first;
      for (int column = 0; column < columns.count; column += kLanes) {
#pragma GCC unroll 8
        for (int pair = 0; pair < kTokens * kRows; ++pair) {
          Lanes weight;
          Lanes value;
          std::memcpy(&weight, weights + pair % kRows * depth + column, sizeof weight);
          std::memcpy(&value, &slices[pair / kRows][i][column], sizeof value);
          acc[pair / kRows][pair % kRows] += weight * value;
        }
      }
    }
#pragma GCC unroll 8
    for (int pair = 0; pair < kTokens * kRows; ++pair)
      sums[pair / kRows * sums_step + feature + pair % kRows] = sum_of(acc[pair / kRows][pair % kRows]);
  }
}

BILLFISH_FOR_EACH_WIDTH void merge_and_project(const HyperParams& params, int64_t first_token, int slice) {
  const Columns columns = columns_of(params, slice);
  const auto tokens = static_cast<int>(std::min<int64_t>(kGroup, params.tokens - first_token));
  for (int i = 0; i < tokens && params.y != nullptr; ++i) merge(params, first_token + i, columns);
  if (params.features == 0) return;

  alignas(64) Slice slices[kGroup];
  const int64_t step = int64_t{slices_of(params)} * HyperParams::kSums;
  float* sums = params.sums_of(first_token, slices_of(params)) + int64_t{slice} * HyperParams::kSums;
  for (int i = 0; i < tokens; ++i) {
    load_slice(params, params.merged_of(first_token + i), columns, slices[i]);
    float squares = 0;
    for (const auto& stream : slices[i]) squares += squares_of(stream, columns.count);
    sums[i * step + HyperParams::kFeatures] = squares;
  }
  if (tokens == kGroup) return project<kGroup>(params, slices, columns, sums, step);
  for (int i = 0; i < tokens; ++i) project<1>(params, slices + i, columns, sums + i * step, step);
}

// Writes the token's post and comb, and returns its pre.
std::array<float, kStreams> mix(const HyperParams& params, int64_t token) {
  const int slices = slices_of(params);
  const auto total = [&](int index) {
    float sum = 0;
    for (int slice = 0; slice < slices; ++slice)
      sum += params.sums_of(token, slices)[slice * HyperParams::kSums + index];
    return sum;
  };
  const float inverse = mixing::inverse_rms<Math>(total(HyperParams::kFeatures),
                                                  kStreams * static_cast<int>(params.width), params.norm_eps);
  const auto logit = [&](int feature) {
    return total(feature) * inverse * params.scale_of(feature) + params.base[feature];
  };
  std::array<float, kStreams> pre{};
  for (int i = 0; i < kStreams; ++i) pre[i] = mixing::sigmoid<Math>(logit(i)) + params.eps;
  if (params.features == kStreams) return pre;

  float comb[kStreams][kStreams];
  for (int i = 0; i < kStreams; ++i) {
    params.post[token * kStreams + i] = 2 * mixing::sigmoid<Math>(logit(kStreams + i));
    for (int j = 0; j < kStreams; ++j) comb[i][j] = logit(HyperParams::kFirstOfComb + i * kStreams + j);
  }
  mixing::sinkhorn<Math>(comb, params.eps, static_cast<int>(params.iterations));
  std::memcpy(params.comb + token * kStreams * kStreams, comb, sizeof comb);
  return pre;
}

template <DType kNorm>
void apply_norm(const HyperParams& params, float inverse, uint8_t* x) {
  const void* norm = params.norm;
  for (int64_t column = 0, width = params.width; column < width; ++column) {
    store_float(x, BILLFISH_BF16, column,
                load_float(x, BILLFISH_BF16, column) * inverse * load_float(norm, kNorm, column));
  }
}

BILLFISH_FOR_EACH_WIDTH void collapse(const HyperParams& params, int64_t token) {
  const std::array<float, kStreams> pre = mix(params, token);
  uint8_t* x = params.x_of(token);
  float squares = 0;
  for (int slice = 0; slice < slices_of(params); ++slice) {
    const Columns columns = columns_of(params, slice);
    Slice streams;
    float sums[kSlice];
    load_slice(params, params.merged_of(token), columns, streams);
    for (int i = 0; i < columns.count; ++i)
      sums[i] =
          pre[0] * streams[0][i] + pre[1] * streams[1][i] + pre[2] * streams[2][i] + pre[3] * streams[3][i];
    store_run(sums, columns, x);
    decode_bf16_run(x, columns.first, columns.count, sums);
    squares += squares_of(sums, columns.count);
  }
  if (params.norm == nullptr) return;
  const float inverse = mixing::inverse_rms<Math>(squares, static_cast<int>(params.width), params.norm_eps);
  if (params.norm_dtype == BILLFISH_BF16) return apply_norm<BILLFISH_BF16>(params, inverse, x);
  if (params.norm_dtype == BILLFISH_F16) return apply_norm<BILLFISH_F16>(params, inverse, x);
  apply_norm<BILLFISH_F32>(params, inverse, x);
}

void run_passes(const HyperParams& params) {
  const int64_t groups = ceil_div(params.tokens, kGroup);
  const int64_t values = params.tokens * kStreams * params.width;
  with_thread_group(threads_for(values * (params.features + 8)), [&](ThreadGroup& threads) {
    threads.for_each(groups * slices_of(params), [&](int64_t item) {
      merge_and_project(params, item % groups * kGroup, static_cast<int>(item / groups));
    });
    if (params.features > 0) threads.for_each(params.tokens, [&](int64_t token) { collapse(params, token); });
  });
}

}  // namespace
}  // namespace hyper_loops

size_t hyper_workspace_bytes(const HyperParams& params) {
  return HyperParams::sums_bytes(params.tokens, hyper_loops::slices_of(params));
}

void run_hyper(const HyperParams& params) { hyper_loops::run_passes(params); }

}  // namespace billfish::cpu
