// What only the CPU backends promise, and the edges of their arithmetic. backends_test checks the rest.
#include <algorithm>
#include <cmath>
#include <ranges>

#include "cpu/system.hpp"
#include "ops/gemm/cpu/work.hpp"
#include "ops/moe/op.hpp"
#include "support/labels.hpp"

namespace billfish::cpu {
namespace {

using reference::OwnedMatrix;

constexpr Encoding kMx{BILLFISH_MXFP4};
constexpr Encoding kNv{BILLFISH_NVFP4};
constexpr Encoding kBlock{BILLFISH_FP8_BLOCK, 128, 128};
constexpr Encoding kPlain{BILLFISH_PLAIN_BF16};
constexpr Encoding kGroups{BILLFISH_INT4, 0, 32};
constexpr Encoding kRows{BILLFISH_FP8_ROW};
constexpr Encoding kMx8{BILLFISH_MXFP8};
constexpr auto kExact = BILLFISH_ACTIVATIONS_EXACT;
constexpr auto kFp8 = BILLFISH_ACTIVATIONS_FP8;
constexpr auto kInt8 = BILLFISH_ACTIVATIONS_INT8;

// The parameter is a place in the lists of backends.
class CpuBackends : public ::testing::TestWithParam<size_t> {
 protected:
  static const Backend& backend() { return *backends()[GetParam()]; }
  [[nodiscard]] Target in_place() const {
    Target changed = target;
    changed.weights_in_place = true;
    return changed;
  }

  [[nodiscard]] Bits random_rows(int64_t tokens, int64_t k) const {
    return reference::random_normal(tokens * k, target.dtype, 1);
  }

  [[nodiscard]] static api::Linear linear(const Encoding& encoding, const Matrix& weight,
                                          const Target& where) {
    api::Linear layer({sizeof(LinearShape), weight.features, weight.k, encoding, weight.bias != nullptr},
                      where, backend());
    layer.prepare(weight, {});
    return layer;
  }

  [[nodiscard]] Bits run(const api::Linear& layer, std::span<const uint16_t> input) const {
    const int64_t tokens = std::ssize(input) / layer.info().inputs;
    Bits output(tokens * layer.info().outputs);
    const Buffer workspace(target.device, layer.workspace_bytes(tokens));
    layer.run(call_of(input.data(), tokens, output, workspace));
    return output;
  }

  // The layer has three experts and a shared one, and a token names one twice or none now and then.
  [[nodiscard]] RowsOf experts(const Encoding& encoding, const Target& where) const {
    const ExpertsShape shape{sizeof shape, kHidden, 96, 32, 3, 3, encoding, kBlock};
    const auto layer = std::make_shared<api::Experts>(shape, where, backend());
    const auto published = std::make_shared<std::vector<reference::OwnedExpert>>();
    for (int expert = BILLFISH_SHARED_EXPERT; expert < shape.experts; ++expert) {
      layer->prepare(
          expert, std::array{published->emplace_back(reference::random_expert(shape, expert, 1)).view()}, {});
    }
    std::vector<int32_t> ids(kTokens * 3);
    for (size_t slot = 0; slot < ids.size(); ++slot) ids[slot] = static_cast<int32_t>(slot * slot % 11 % 4);
    return [this, layer, published, ids, input = random_rows(kTokens, kHidden),
            weights = reference::random_normal(kTokens * 3, BILLFISH_BF16, 2)](int64_t first, int64_t count) {
      Bits output(count * kHidden);
      const Buffer workspace(target.device, layer->workspace_bytes(count));
      layer->run(call_of(&input[first * kHidden], count, output, workspace),
                 {sizeof(Routing), &ids[first * 3], &weights[first * 3], BILLFISH_I32, BILLFISH_BF16});
      return output;
    };
  }

  // With few inputs and with many, each result is the oracle's, rounded once.
  void expect_exact(const OwnedMatrix& weight, const Bits& input) const {
    const api::Linear layer = linear(weight.encoding, weight.view(), target);
    ASSERT_EQ(layer.info().exact_matrices, 0);
    const std::vector<double> exact =
        reference::linear(weight.encoding, weight.view(), reference::widen(input, target.dtype));
    Bits expected(exact.size());
    for (int64_t index = 0; index < std::ssize(exact); ++index) {
      store_float(expected.data(), target.dtype, index, static_cast<float>(exact[index]));
    }
    EXPECT_EQ(run(layer, input), expected);
    expected.resize(weight.features);
    EXPECT_EQ(run(layer, std::span(input).first(weight.k)), expected);
  }

  // Fp16 outputs keep more of a difference in the order of sums.
  Target target{describe_device(), BILLFISH_F16};
};

TEST_P(CpuBackends, GiveExpertsTheSameBitsOnAnyThreadsAndInAnyBatch) {
  for (const auto activations : {kExact, kFp8, kInt8}) {
    target.activations = activations;
    const RowsOf rows = experts(kMx, target);
    expect_independent_of_threads(rows);
    expect_independent_of_tokens(rows);
  }
}

TEST_P(CpuBackends, GiveALinearLayerTheSameBitsOnAnyThreadsAndInAnyBatch) {
  const Bits input = random_rows(kTokens, kHidden);
  for (const auto& [encoding, activations] : {std::pair{kMx, kExact},
                                              {kBlock, kExact},
                                              {kNv, kExact},
                                              {kPlain, kExact},
                                              {kGroups, kExact},
                                              {kRows, kExact},
                                              {kMx8, kExact},
                                              {kGroups, kInt8},
                                              {kMx, kInt8},
                                              {kNv, kInt8}}) {
    target.activations = activations;
    const api::Linear layer =
        linear(encoding, reference::random_matrix({encoding, 201, kHidden, false, true}, 1).view(), target);
    const RowsOf rows = [&](int64_t first, int64_t count) {
      return run(layer, std::span(input).subspan(first * kHidden, count * kHidden));
    };
    expect_independent_of_threads(rows);
    expect_independent_of_tokens(rows);
  }
}

// Some backends multiply a batch of them in another way than a single token.
TEST_P(CpuBackends, GiveBf16TokensTheSameBitsOnAnyThreadsAndOnRequestInAnyBatch) {
  target.dtype = BILLFISH_BF16;
  expect_independent_of_threads(experts(kMx, target));
  target.batch_invariant = true;
  expect_independent_of_tokens(experts(kMx, target));
}

// Batches of bf16 tokens multiply the codes alone, where the scales could not be fused into them exactly.
TEST_P(CpuBackends, ScaleEachBlockInABatchOfBf16Tokens) {
  target.dtype = BILLFISH_BF16;
  for (const Encoding& encoding :
       {kBlock, Encoding{BILLFISH_FP8_BLOCK, 32, 96}, Encoding{BILLFISH_FP8_BLOCK, 64, 640}, kGroups,
        Encoding{BILLFISH_INT4, 0, 384}, kRows, kMx8}) {
    constexpr int64_t kFeatures = 150;
    constexpr int64_t kDepth = 1312;
    const OwnedMatrix weight = reference::random_matrix({encoding, kFeatures, kDepth}, 5, BILLFISH_F32);
    const Bits input = random_rows(kTokens, kDepth);
    const Bits output = run(linear(encoding, weight.view(), target), input);
    EXPECT_EQ(run(linear(encoding, weight.view(), in_place()), input), output);
    const std::vector<double> exact =
        reference::linear(encoding, weight.view(), reference::widen(input, target.dtype));
    const double largest = std::ranges::max(exact);
    for (size_t index = 0; index < exact.size(); ++index) {
      // Half a step of bf16, and a little for the fp32 sums.
      ASSERT_NEAR(bf16_to_float(output[index]), exact[index], std::abs(exact[index]) / 256 + 1e-5 * largest);
    }
  }
}

LABELLED_TEST_P(CpuBackends, RoundInt8ToTheNearestOf127StepsInEachGroup, "amx-loops", "vnni-loops") {
  target.activations = kInt8;
  constexpr int64_t kColumns = 288;
  OwnedMatrix identity{kMx, kColumns, kColumns};
  identity.values.resize(kColumns * kColumns / 2);
  identity.scales.assign(kColumns * kColumns / kMxBlock, 127);
  for (int64_t row = 0; row < kColumns; ++row) identity.values[row * (kColumns + 1) / 2] = 2 << row % 2 * 4;
  Bits input(kColumns);
  std::vector<double> expected(kColumns);
  for (int64_t column = 0; column < kColumns; ++column) {
    const float step = std::array{1.0F, 0x1p-10F, 16.0F}[column / 128];
    const float steps = column % 128 == 9 ? -127 : static_cast<float>(column * 37 % 801 - 400) / 4;
    input[column] = float_to_f16(steps * step);
    expected[column] = std::nearbyint(steps) * step;
  }
  EXPECT_EQ(reference::widen(run(linear(kMx, identity.view(), target), input), target.dtype), expected);
}

// Every product has the largest size, so that a sum which is too narrow overflows.
LABELLED_TEST_P(CpuBackends, SumTheLargestInt8ProductsExactly, "amx-loops", "vnni-loops") {
  target = {target.device, BILLFISH_BF16, kInt8};
  Bits input(size_t{19} * 288);
  for (size_t index = 0; index < input.size(); ++index)
    input[index] = float_to_bf16(index / 288 % 2 == 0 ? 127 : -127);
  for (const int spread : {0, 3, 4, 11}) {
    OwnedMatrix weight = reference::random_matrix({kMx, 34, 288}, 1);
    for (size_t byte = 0; byte < weight.values.size(); ++byte)
      weight.values[byte] = byte / 144 % 2 == 0 ? 0x77 : 0xFF;
    for (size_t block = 0; block < weight.scales.size(); ++block)
      weight.scales[block] = 100 + block / 9 + (block % 9 == 8 ? 0 : spread);
    SCOPED_TRACE(spread);
    expect_exact(weight, input);
  }
  OwnedMatrix weight = reference::random_matrix({kNv, 34, 288}, 1);
  for (size_t byte = 0; byte < weight.values.size(); ++byte)
    weight.values[byte] = byte / 144 % 2 == 0 ? 0x77 : 0xFF;
  weight.scales.assign(weight.scales.size(), float_to_e4m3(448));
  weight.global_scale = {1};
  expect_exact(weight, input);
  weight = reference::random_matrix({kGroups, 34, 288}, 1);
  for (size_t byte = 0; byte < weight.values.size(); ++byte)
    weight.values[byte] = byte / 144 % 2 == 0 ? 0x00 : 0xFF;
  for (int index = 0; index < 34 * 9; ++index) store_float(weight.scales.data(), BILLFISH_BF16, index, 3);
  expect_exact(weight, input);
}

LABELLED_TEST_P(CpuBackends, KeepInt8ForRowsOfZerosAndLeaveItOnePastTheWidestSpread, "amx-loops",
                "vnni-loops") {
  target = {target.device, BILLFISH_BF16, kInt8};
  OwnedMatrix weight = reference::random_matrix({kMx, 2, 64}, 1);
  std::fill_n(weight.values.begin(), 32, 0x80);
  weight.scales = {0, 254, 120, 131};
  expect_exact(weight, Bits(size_t{9} * 64, float_to_bf16(127)));
  ++weight.scales.back();
  EXPECT_EQ(linear(kMx, weight.view(), target).info().exact_matrices, 1);
}

// One large value in a group is the worst case for int8, whose steps it widens for all the others.
LABELLED_TEST_P(CpuBackends, HoldInt8ToTheErrorOfDeepSeekV4WithLoneOutliersAtDepth, "amx-loops",
                "vnni-loops") {
  target = {target.device, BILLFISH_BF16, kInt8};
  for (const Encoding& encoding : {kMx, kNv, kGroups}) {
    const OwnedMatrix weight = reference::random_matrix({encoding, 40, 4096}, 1);
    const api::Linear layer = linear(encoding, weight.view(), target);
    for (const auto& [period, factor] : {std::pair{1, 1.0F}, {128, 100.0F}, {512, 1000.0F}}) {
      Bits input = random_rows(64, 4096);
      for (size_t index = 0; index < input.size(); index += period) {
        input[index] = float_to_bf16(factor * bf16_to_float(input[index]));
      }
      const std::vector<double> wide = reference::widen(input, target.dtype);
      const std::vector<double> exact = reference::linear(encoding, weight.view(), wide);
      const auto error_of = [&](const std::vector<double>& rows) {
        return reference::worst_row_error(rows, exact, std::ssize(exact));
      };
      const double ratio =
          error_of(reference::widen(run(layer, input), target.dtype)) /
          error_of(reference::linear(encoding, weight.view(), wide, reference::Arithmetic::kDeepSeekV4));
      EXPECT_LE(ratio, 1.15) << format_name(encoding) << ", one channel in " << period;
    }
  }
}

// Deep enough for several stretches, with a ragged last one, in rows that lie at odd addresses.
LABELLED_TEST_P(CpuBackends, GiveTheSameBitsWithWeightsInPlace, "amx-loops") {
  target.dtype = BILLFISH_BF16;
  for (const Encoding& encoding : {kMx, kNv, kBlock, kPlain, kGroups, kRows, kMx8}) {
    const int64_t k = 1120 + k_multiple(encoding);
    const OwnedMatrix wider = reference::random_matrix({encoding, 140, k + 128, false, true}, 1);
    Matrix weight = wider.view();
    weight.k = k;
    if (has_scales(encoding)) weight.values = value_row(weight, 0) + 1;
    for (const auto activations : {kExact, kFp8, kInt8}) {
      target.activations = activations;
      const api::Linear copied = linear(encoding, weight, target);
      const api::Linear left = linear(encoding, weight, in_place());
      EXPECT_EQ(left.info().exact_matrices, copied.info().exact_matrices);
      for (const int64_t tokens : {1, 9}) {
        const Bits input = random_rows(tokens, k);
        EXPECT_TRUE(run(left, input) == run(copied, input)) << format_name(encoding) << ", " << activations;
      }
    }
    EXPECT_TRUE(experts(encoding, in_place())(0, 20) == experts(encoding, target)(0, 20))
        << format_name(encoding);
  }
}

LABELLED_TEST_P(CpuBackends, ExportWeightsThatAreInPlace, "amx-loops") {
  for (const Encoding& encoding : {kMx, kNv, kBlock, kGroups, kRows, kMx8}) {
    const OwnedMatrix weight = reference::random_matrix({encoding, 140, 608}, 1);
    OwnedMatrix back = reference::random_matrix({encoding, 140, 608}, 2);
    linear(encoding, weight.view(), in_place())
        .export_to({.struct_size = sizeof(Destination),
                    .features = 140,
                    .k = 608,
                    .values = back.values.data(),
                    .scales = back.scales.data(),
                    .scales_dtype = back.scales_dtype,
                    .global_scale = encoding.format == BILLFISH_NVFP4 ? back.global_scale.data() : nullptr},
                   {});
    EXPECT_TRUE(back.values == weight.values && back.scales == weight.scales &&
                back.global_scale == weight.global_scale)
        << format_name(encoding);
  }
}

TEST_P(CpuBackends, RefuseAGpu) {
  EXPECT_EQ(backend().unsupported({{.kind = BILLFISH_CUDA}}, {kBlock, 32, 32}), "it runs on CPUs only");
}

TEST_P(CpuBackends, KeepWeightsPacked) {
  constexpr double kWeights = 2048 * 4096;
  EXPECT_LE(backend().prepared_bytes(target, {kMx, 2048, 4096}), 1.01 * kWeights * 4.25 / 8);
  EXPECT_LE(backend().prepared_bytes(target, {kNv, 2048, 4096}), 1.01 * kWeights * 4.5 / 8);
  EXPECT_LE(backend().prepared_bytes(target, {kBlock, 2048, 4096}), 1.02 * kWeights);
  EXPECT_LE(backend().prepared_bytes(target, {kGroups, 2048, 4096}), 1.01 * kWeights * 5 / 8);
  EXPECT_LE(backend().prepared_bytes(target, {kRows, 2048, 4096}), 1.01 * kWeights);
  EXPECT_LE(backend().prepared_bytes(target, {kMx8, 2048, 4096}), 1.01 * kWeights * 8.25 / 8);
  EXPECT_LE(backend().prepared_bytes(in_place(), {kMx, 2048, 4096}), 0.01 * kWeights * 4.25 / 8);
}

testing::Variant variant_of(size_t place) {
  const Backend* backend = backends()[place];
  std::string name = backend->name();
  std::ranges::replace(name, '-', '_');
  const auto missing = [backend] { return backend->unsupported({describe_device()}, {kBlock, 32, 32}); };
  return {name, {"cpu", {backend->name(), missing}}};
}

BILLFISH_RUN_ON(CpuBackends, std::views::iota(size_t{0}, backends().size()));

}  // namespace
}  // namespace billfish::cpu
