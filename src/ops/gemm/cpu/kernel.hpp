// All that differs between instruction sets: a range of one panel times a tile of inputs, and the work on
// rows before and after it.
#pragma once

#include <span>
#include <vector>

#include "ops/gemm/cpu/panels.hpp"

namespace billfish::cpu {

inline constexpr int kTileInputs = 64;     // that share one decoding of a panel
inline constexpr int kGroupColumns = 128;  // int8 activations that share a scale
inline constexpr int kInputSlack = 15;     // entries that a kernel may read past a tile's last, and ignore

// 128 columns of one input, quantised. Columns past the end of the row are zero.
struct alignas(kLineBytes) Int8Group {
  int8_t values[kGroupColumns];         // in the order of column_at
  uint32_t starts[kGroupColumns / 16];  // what each block's sum starts from, to cancel the weights' bias
  uint32_t fused_start;                 // the same for a whole group of fused weights
  float scale;                          // halved, since weights are doubled
};

// 32 columns of one input. Columns past the end of the row are zero.
struct alignas(kLineBytes) Bf16Group {
  static constexpr int kColumns = 32;
  uint16_t values[kColumns];
};

// Consecutive steps of one panel. `first_column` is a multiple of kGroupColumns.
struct StepRange {
  billfish_format format;
  const uint8_t* steps;
  int64_t count;
  int64_t first_column;
  const uint8_t* bases;
  bool fuses_to_bytes;
  bool fuses_to_bf16;
  const uint8_t* ahead;  // as many bytes as the steps have are prefetched from here on
};

// Up to kPanelRows rows of bf16 weights, as they are published. `k` is a multiple of 32.
struct RowMajorPanel {
  const uint8_t* first;
  int64_t stride;
  int rows;
  int64_t k;
};

// Int8 and bf16 inputs are laid out as [group][input], from the row's first column on.
template <typename Input>
using Multiply = void (*)(const StepRange& range, const Input* inputs, int count, PanelValues* acc);

// Each multiply adds to one entry of `acc` for each input, and an input's bits do not depend on the others.
// The results are in units of Step::kUnit or, for int8 under Step::kShiftScales, of the row's base.
struct Kernel {
  const char* name;
  const char* (*missing)();  // what this machine lacks to run it, or null
  Multiply<const float*> multiply_floats;
  Multiply<Int8Group> multiply_int8;
  Multiply<Bf16Group> multiply_bf16;  // null without instructions for it
  // It overwrites `acc`. The inputs are rows of bf16.
  void (*multiply_row_major)(const RowMajorPanel& panel, const uint8_t* const* inputs, int count,
                             PanelValues* acc);
  // `block` is the columns in a step of the weights. The row's groups are `stride` entries apart.
  void (*quantize)(std::span<const float> row, int block, Int8Group* groups, int stride);
  // Writes `columns` values for each entry of `acc`, in rows that are `stride` apart. That is kHalfRows or,
  // without a gate, up to a whole panel.
  void (*gate)(const Activation& activation, std::span<const PanelValues> acc, int columns, float* gated,
               int64_t stride);
};

// Fastest first, whether this CPU can run them or not.
std::vector<Kernel> built_kernels();
const Kernel& fastest_kernel();

Kernel portable_kernel();
// Each of these is built only for its architecture.
Kernel avx2_kernel();
Kernel avx512_kernel();
Kernel avx512_bf16_kernel();
Kernel amx_kernel();
Kernel neon_kernel();

}  // namespace billfish::cpu
