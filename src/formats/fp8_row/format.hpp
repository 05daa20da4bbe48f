// FP8 by rows: e4m3 values, with a float scale for each row, which multiplies the finished sums.
#pragma once

#include "formats/e4m3.hpp"
#include "formats/fp8_row/packed.hpp"

namespace billfish {

struct Fp8Row : E4m3Codes {
  static constexpr FormatInfo kInfo{.id = BILLFISH_FP8_ROW,
                                    .name = "fp8_row",
                                    .title = "FP8 by rows",
                                    .element = kE4m3,
                                    .scales = {BILLFISH_F32, BILLFISH_BF16, BILLFISH_F16},
                                    .block_k = kWholeRow,
                                    .k_multiple = kDepthMultiple,
                                    .fp8_activations = true};

  using Layouts = List<cuda::PackedMxfp8, cuda::PackedE4m3Rows, cuda::PackedMxfp8Scaled>;

  struct Step : cpu::E4m3Step {
    static cpu::RowSurvey survey(const Encoding& /*encoding*/, const Matrix& /*matrix*/, int64_t /*row*/) {
      return {{.fuses_to_bf16 = true}};
    }
  };
};

}  // namespace billfish
