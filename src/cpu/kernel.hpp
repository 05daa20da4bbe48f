// All that differs between instruction sets: one panel times a few rows of inputs.
#pragma once

#include <span>
#include <tuple>

#include "cpu/panels.hpp"

namespace billfish::cpu {

template <int kStepColumns>
struct alignas(sizeof(PanelValues)) DecodedStep {
  static constexpr int kColumns = kStepColumns;
  PanelValues columns[kColumns];  // not yet scaled
  PanelValues scales;
};

// Adds each input's products to its entry of `sums`. A step is summed column by column and only then scaled,
// so no scale overflows a weight. An input's bits must not depend on how many others there are.
template <typename Step>
using PanelProduct = void (*)(std::span<const Step> panel, std::span<const float* const> inputs,
                              PanelValues* sums);

struct Kernel {
  const char* name;
  const char* missing_instructions;  // null if this CPU can run it
  std::tuple<PanelProduct<Mxfp4Step>, PanelProduct<Nvfp4Step>, PanelProduct<Fp8Step>, PanelProduct<Bf16Step>>
      products;
};

Kernel portable_kernel();
Kernel avx2_kernel();  // only built for x86

}  // namespace billfish::cpu
