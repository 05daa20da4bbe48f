// MXFP8: e4m3 values, with an e8m0 scale for each 32 of a row.
#pragma once

#include "formats/e4m3.hpp"
#include "formats/mxfp8/packed.hpp"

namespace billfish {

struct Mxfp8 : E4m3Codes {
  static constexpr FormatInfo kInfo{.id = BILLFISH_MXFP8,
                                    .name = "mxfp8",
                                    .title = "MXFP8",
                                    .element = kE4m3,
                                    .scales = {BILLFISH_E8M0},
                                    .block_k = kMxBlock,
                                    .fp8_activations = true};

  using Layouts = List<cuda::PackedMxfp8, cuda::PackedMxfp8E4m3, cuda::PackedMxfp8Scaled>;

  struct Step : cpu::E4m3Step {
    static cpu::RowSurvey survey(const Encoding& /*encoding*/, const Matrix& matrix, int64_t row) {
      for (int64_t block = 0; block < matrix.k / kMxBlock; ++block) {
        if (!cpu::is_moderate(scale_row(matrix, row)[block]) && !is_zero_block<8>(matrix, row, block))
          return {};
      }
      return {{.fuses_to_bf16 = true}};
    }

    uint8_t scales[cpu::kPanelRows];
  };
};

}  // namespace billfish
