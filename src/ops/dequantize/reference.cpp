#include "formats/reference.hpp"

#include <cmath>

#include "formats/random_weights.hpp"
#include "ops/dequantize/op.hpp"
#include "select/samples.hpp"

void billfish::ops::Dequantize::samples(select::Samples<Params>& samples) {
  constexpr int64_t kFeatures = 5;
  constexpr int64_t kK = 160;
  constexpr std::array kOutputs{std::pair{BILLFISH_F32, 0x1p-22}, std::pair{BILLFISH_BF16, 0x1p-8},
                                std::pair{BILLFISH_F16, 0x1p-11}};
  for (const FormatInfo& format : kFormats) {
    const auto [dtype, rounding] = kOutputs[format.id % kOutputs.size()];
    const auto weight = reference::random_matrix({format.usual_encoding(), kFeatures, kK}, format.id);
    Params params{weight.encoding, weight.view(), dtype};
    std::vector<double> expected(kFeatures * kK);
    for (int64_t row = 0; row < kFeatures; ++row)
      reference::decode_row(params.encoding, params.matrix, row, &expected[row * kK]);
    std::vector<double> tolerances(expected.size());
    // F16's subnormals are 2^-24 apart.
    std::ranges::transform(expected, tolerances.begin(),
                           [least = dtype == BILLFISH_F16 ? 0x1p-24 : 0, relative = rounding](double value) {
                             return std::abs(value) * relative + least;
                           });
    params.matrix.values = samples.input(weight.values);
    if (format.has_scales()) params.matrix.scales = samples.input(weight.scales);
    if (format.global_scale) params.matrix.global_scale = samples.input(weight.global_scale);
    params.output = samples.output("output", dtype, expected, tolerances);
    samples.check(params);
  }
}
