// All that differs between instruction sets: one panel times a few rows of inputs.
#pragma once

#include <array>
#include <span>

#include "cpu/panels.hpp"

namespace billfish::cpu {

using PanelValues = std::array<float, kPanelRows>;  // one for each row

struct alignas(sizeof(PanelValues)) DecodedStep {
  PanelValues columns[kStepColumns];  // not yet scaled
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
  PanelProduct<Mxfp4Step> mxfp4;
  PanelProduct<Fp8Step> fp8;
};

Kernel portable_kernel();
Kernel avx2_kernel();  // only built for x86

}  // namespace billfish::cpu
