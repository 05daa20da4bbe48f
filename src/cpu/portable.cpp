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

const std::array<float, 256>& e4m3_values() {
  static const auto values = tabulate<256>(e4m3_to_float);
  return values;
}

template <int kColumns>
void decode(const E2m1Step<kColumns>& step, DecodedStep<kColumns>& decoded) {
  static const auto e2m1 = tabulate<16>(e2m1_to_float);
  for (int column = 0; column < kColumns; ++column) {
    const uint32_t* words = step.words[column / kWordColumns];
    const int shift = column % kWordColumns * 4;
    for (int row = 0; row < kPanelRows; ++row) decoded.columns[column][row] = e2m1[words[row] >> shift & 15];
  }
  const auto& e4m3 = e4m3_values();
  for (int row = 0; row < kPanelRows; ++row) {
    decoded.scales[row] = kColumns == kMxBlock ? e8m0_to_float(step.scales[row]) : e4m3[step.scales[row]];
  }
}

void decode(const Fp8Step& step, DecodedStep<Fp8Step::kColumns>& decoded) {
  const auto& e4m3 = e4m3_values();
  for (int column = 0; column < Fp8Step::kColumns; ++column) {
    for (int row = 0; row < kPanelRows; ++row) decoded.columns[column][row] = e4m3[step.values[column][row]];
  }
  for (int row = 0; row < kPanelRows; ++row) decoded.scales[row] = step.scales[row / kHalfRows];
}

void decode(const Bf16Step& step, DecodedStep<Bf16Step::kColumns>& decoded) {
  for (int column = 0; column < Bf16Step::kColumns; ++column) {
    for (int row = 0; row < kHalfRows; ++row) {
      decoded.columns[column][row] = bf16_to_float(step.values[column][row][0]);
      decoded.columns[column][kHalfRows + row] = bf16_to_float(step.values[column][row][1]);
    }
  }
  decoded.scales.fill(1);
}

template <int kColumns>
void add_step(const DecodedStep<kColumns>& decoded, const float* input, PanelValues& sums) {
  PanelValues unscaled{};
  for (int column = 0; column < kColumns; ++column) {
#pragma omp simd
    for (int row = 0; row < kPanelRows; ++row) unscaled[row] += decoded.columns[column][row] * input[column];
  }
  for (int row = 0; row < kPanelRows; ++row) sums[row] += unscaled[row] * decoded.scales[row];
}

template <typename Step>
void multiply(std::span<const Step> panel, std::span<const float* const> inputs, PanelValues* sums) {
  DecodedStep<Step::kColumns> decoded;
  for (size_t step = 0; step < panel.size(); ++step) {
    decode(panel[step], decoded);
    for (size_t input = 0; input < inputs.size(); ++input) {
      add_step(decoded, inputs[input] + step * Step::kColumns, sums[input]);
    }
  }
}

}  // namespace

Kernel portable_kernel() {
  return {"cpu-portable",
          nullptr,
          {multiply<Mxfp4Step>, multiply<Nvfp4Step>, multiply<Fp8Step>, multiply<Bf16Step>}};
}

}  // namespace billfish::cpu
