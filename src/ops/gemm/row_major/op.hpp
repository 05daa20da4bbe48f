// The grouped GEMM on row-major weights, as they are published: billfish_gemm.
#pragma once

#include <billfish/direct.h>

#include "core/dtype.hpp"
#include "core/limits.hpp"
#include "select/kernel.hpp"

namespace billfish {

struct Operand : billfish_operand {
  [[nodiscard]] BILLFISH_HOST_DEVICE const uint8_t* row(int64_t group, int64_t index) const {
    return static_cast<const uint8_t*>(values) + group * group_stride + index * stride;
  }

  [[nodiscard]] BILLFISH_HOST_DEVICE const uint8_t* row_scales(int64_t group, int index) const {
    return static_cast<const uint8_t*>(scales) + group * scales_group_stride +
           index / encoding.block_rows * scales_row_stride;
  }

  // Shifts that take a column to its block, and to its word of scales.
  [[nodiscard]] BILLFISH_HOST_DEVICE int block_shift() const {
    return encoding.block_k == kDepthMultiple ? 5 : 7;
  }
  [[nodiscard]] BILLFISH_HOST_DEVICE int word_shift() const {
    return block_shift() + (scales_dtype == BILLFISH_E8M0 ? 2 : 0);
  }

  [[nodiscard]] BILLFISH_HOST_DEVICE float packed_scale_in(uint32_t word, int column) const {
    return e8m0_to_float(static_cast<uint8_t>(word >> (column >> block_shift() & 3) * 8));
  }

  [[nodiscard]] BILLFISH_HOST_DEVICE float scale_in(uint32_t word, int column) const {
    return scales_dtype == BILLFISH_E8M0 ? packed_scale_in(word, column) : float_from_bits(word);
  }

  [[nodiscard]] BILLFISH_HOST_DEVICE const uint32_t* word_of(const uint8_t* row_scales, int column) const {
    const uint32_t word = static_cast<uint32_t>(column) >> word_shift();  // unsigned, for a cheaper product
    return reinterpret_cast<const uint32_t*>(row_scales + word * scales_word_stride);
  }

  [[nodiscard]] BILLFISH_HOST_DEVICE float scale(int64_t group, int index, int column) const {
    return scale_in(*word_of(row_scales(group, index), column), column);
  }
};

// Checked, with no stride left at 0.
struct RowMajorParams : billfish_gemm_call {
  // What a row has in place of a group.
  static constexpr int kPadding = -1;
  static constexpr int kZeroedGap = -2;

  // How many times the input and the output have `m` rows.
  [[nodiscard]] BILLFISH_HOST_DEVICE int stacks() const {
    return grouping == BILLFISH_GROUPS_STACKED ? groups : 1;
  }

  [[nodiscard]] BILLFISH_HOST_DEVICE bool widens_input() const {
    return input.encoding.format != BILLFISH_PLAIN_BF16;
  }

  // The bf16 rows that are multiplied.
  [[nodiscard]] size_t widened_bytes() const { return widens_input() ? stacks() * m * k * 2 : 0; }
  // What may follow them in the workspace, for the sums of splits of k. With less, k has fewer splits.
  [[nodiscard]] size_t split_bytes() const;
  [[nodiscard]] BILLFISH_HOST_DEVICE uint16_t* widened_row(int64_t stack, int row) const {
    return static_cast<uint16_t*>(workspace) + (stack * m + row) * k;
  }
  [[nodiscard]] BILLFISH_HOST_DEVICE const uint8_t* bf16_row(int64_t stack, int row) const {
    return widens_input() ? reinterpret_cast<const uint8_t*>(widened_row(stack, row)) : input.row(stack, row);
  }

  [[nodiscard]] BILLFISH_HOST_DEVICE int group_of(int stack, int row) const {
    if (row >= m) return kPadding;
    if (grouping == BILLFISH_GROUPS_STACKED)
      return layout == nullptr || row < layout[stack] ? stack : kPadding;
    const int gap = zero_gaps != 0 ? kZeroedGap : kPadding;
    if (grouping == BILLFISH_GROUPS_BY_ROW)
      return layout[row] >= 0 && layout[row] < groups ? layout[row] : gap;
    int ended = 0;
    for (int later = groups; ended < later;) {
      const int middle = ended + (later - ended) / 2;
      if (layout[middle] <= row) {
        ended = middle + 1;
      } else {
        later = middle;
      }
    }
    if (ended > 0 && row - row % row_alignment < layout[ended - 1]) return gap;
    return ended < groups ? ended : kPadding;
  }

  struct Rows {
    int first;
    int count;
    int gap;  // rows after them that are to be zeroed
  };

  // Unless groups are given by row.
  [[nodiscard]] BILLFISH_HOST_DEVICE Rows rows_of(int group) const {
    const auto within = [&](int row, int least) {
      return row < least ? least : (row < m ? row : static_cast<int>(m));
    };
    if (grouping == BILLFISH_GROUPS_STACKED)
      return {0, within(layout == nullptr ? INT32_MAX : layout[group], 0), 0};
    const auto aligned = [&](int end) {
      if (end == 0) return 0;
      // A GPU's first tile waits for a warp to do this for every group, and a division is slow there.
      if ((row_alignment & (row_alignment - 1)) == 0) return within(((end - 1) | (row_alignment - 1)) + 1, 0);
      return within(((end - 1) / row_alignment + 1) * row_alignment, 0);
    };
    const int first = aligned(within(group == 0 ? 0 : layout[group - 1], 0));
    const int end = within(layout[group], first);
    return {first, end - first, zero_gaps != 0 ? aligned(end) - end : 0};
  }

  [[nodiscard]] BILLFISH_HOST_DEVICE int64_t output_offset(int64_t stack, int64_t row) const {
    return stack * output_group_stride + row * output_stride;
  }

  BILLFISH_HOST_DEVICE void store(int64_t row_offset, int column, float sum) const {
    if (addend != nullptr)
      sum += load_float(static_cast<const uint8_t*>(addend) + row_offset, output_dtype, column);
    store_float(static_cast<uint8_t*>(output) + row_offset, output_dtype, column, sum);
  }

  Operand input;
  Operand weights;
};

namespace ops {
struct RowMajorGemm : select::Operation<RowMajorParams> {
  static constexpr const char* kName = "gemm";
  static std::span<const select::Kernel<RowMajorGemm>> kernels();
  static void samples(select::Samples<Params>& samples);
};
}  // namespace ops

namespace cpu {
void run_row_major(const RowMajorParams& params);
}

}  // namespace billfish
