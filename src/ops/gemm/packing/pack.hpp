// The kernels of preparation and export. All pointers are to the GPU's memory, and a batch has at most
// kProjectionsPerLaunch projections.
#pragma once

#include <span>

#include "cuda/runtime/stream.hpp"
#include "formats/packed.hpp"
#include "formats/weight_faults.hpp"

namespace billfish::cuda {

inline constexpr size_t kProjectionsPerLaunch = 16;  // they travel as kernel arguments, which end at 4 KB

// Asks the exact layout of the format, which is among the first kCount formats and has validate().
template <size_t kCount = kFormats.size()>
BILLFISH_HOST_DEVICE WeightFault validate_layout(const Encoding& encoding, const Matrix& matrix,
                                                 int64_t row) {
  constexpr auto kLast = static_cast<billfish_format>(kCount - 1);
  if constexpr (requires { &PackedFor<kLast>::validate; }) {
    if (kCount == 1 || encoding.format == kLast) return PackedFor<kLast>::validate(encoding, matrix, row);
  }
  if constexpr (kCount > 1) return validate_layout<kCount - 1>(encoding, matrix, row);
  return {};
}

// find_row_fault, and the scales that the GPU's layouts cannot apply exactly.
BILLFISH_HOST_DEVICE WeightFault find_block_fault(const Encoding& encoding, const Matrix& matrix,
                                                  int64_t row) {
  const WeightFault fault = find_row_fault(encoding, matrix, row);
  const auto validates = []<typename Format>(Format) {
    return requires { &PackedFor<Format::kInfo.id>::validate; };
  };
  if (fault.kind != WeightFault::kNone || !format_has(encoding, validates)) return fault;
  return validate_layout(encoding, matrix, row);
}

// Sets `unfit[i]` to 1 if projection i has a row whose scales do not fuse.
void launch_find_unfit(const Stream& stream, const Projection& projection, std::span<const PackParams> batch,
                       Packing packing, int* unfit);

// A fault as one number, so that the smallest is the first: matrix (2 * projection, plus 1 for up), row,
// column, kind.
using FaultKey = unsigned long long;
inline constexpr FaultKey kNoFault = ~FaultKey{0};
inline constexpr int kFaultIndexBits = 20;
inline constexpr int kFaultKindBits = 3;
static_assert(kMaxDimension <= 1 << kFaultIndexBits && WeightFault::kScaleWide < 1 << kFaultKindBits);

// Lowers `*first_fault` to the batch's first fault. Its projections are numbered from `first_index`.
void launch_find_faults(const Stream& stream, const Projection& projection, std::span<const PackParams> batch,
                        size_t first_index, FaultKey* first_fault);

struct RowBlockRange {
  int first;
  int count;
};

// The matrices start at the range's first row, and their scales at the block that holds it.
void launch_repack(const Stream& stream, const Projection& projection, std::span<const PackParams> batch,
                   RowBlockRange row_blocks, Packing packing);

// The inverse of launch_repack, whether or not the scales fitted `packing`.
void launch_export(const Stream& stream, const Projection& projection, std::span<const UnpackParams> batch,
                   Packing packing);

}  // namespace billfish::cuda
