// The kernel in plain C++, for any CPU.
#include "cpu/kernel.hpp"

namespace billfish::cpu {
namespace {

template <size_t kCodes>
std::array<float, kCodes> tabulate(float (*value)(uint8_t)) {
  std::array<float, kCodes> table{};
  for (size_t code = 0; code < kCodes; ++code) table[code] = value(static_cast<uint8_t>(code));
  return table;
}

void decode(const Mxfp4Step& step, DecodedStep& decoded) {
  static const auto e2m1 = tabulate<16>(e2m1_to_float);
  for (int column = 0; column < kStepColumns; ++column) {
    const uint32_t* words = step.words[column / Mxfp4Step::kWordColumns];
    const int shift = column % Mxfp4Step::kWordColumns * 4;
    for (int row = 0; row < kPanelRows; ++row) decoded.columns[column][row] = e2m1[words[row] >> shift & 15];
  }
  for (int row = 0; row < kPanelRows; ++row) decoded.scales[row] = e8m0_to_float(step.scales[row]);
}

void decode(const Fp8Step& step, DecodedStep& decoded) {
  static const auto e4m3 = tabulate<256>(e4m3_to_float);
  for (int column = 0; column < kStepColumns; ++column) {
    for (int row = 0; row < kPanelRows; ++row) decoded.columns[column][row] = e4m3[step.values[column][row]];
  }
  for (int row = 0; row < kPanelRows; ++row) decoded.scales[row] = step.scales[row / kHalfRows];
}

void add_step(const DecodedStep& decoded, const float* input, PanelValues& sums) {
  PanelValues unscaled{};
  for (int column = 0; column < kStepColumns; ++column) {
#pragma omp simd
    for (int row = 0; row < kPanelRows; ++row) unscaled[row] += decoded.columns[column][row] * input[column];
  }
  for (int row = 0; row < kPanelRows; ++row) sums[row] += unscaled[row] * decoded.scales[row];
}

template <typename Step>
void multiply(std::span<const Step> panel, std::span<const float* const> inputs, PanelValues* sums) {
  DecodedStep decoded;
  for (size_t step = 0; step < panel.size(); ++step) {
    decode(panel[step], decoded);
    for (size_t input = 0; input < inputs.size(); ++input) {
      add_step(decoded, inputs[input] + step * kStepColumns, sums[input]);
    }
  }
}

}  // namespace

Kernel portable_kernel() { return {"cpu-portable", nullptr, multiply<Mxfp4Step>, multiply<Fp8Step>}; }

}  // namespace billfish::cpu
