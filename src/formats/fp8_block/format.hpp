// Block FP8: e4m3 values, with a scale for each block of rows and columns. Its quantiser is fp8_scale and
// fp8_code in quantizing.hpp, which activations use too.
#pragma once

#include "formats/e4m3.hpp"
#include "formats/fp8_block/packed.hpp"

namespace billfish {

struct Fp8Block : E4m3Codes {
  static constexpr FormatInfo kInfo{.id = BILLFISH_FP8_BLOCK,
                                    .name = "fp8_block",
                                    .title = "block FP8",
                                    .element = kE4m3,
                                    .scales = {BILLFISH_E8M0, BILLFISH_F32, BILLFISH_BF16, BILLFISH_F16},
                                    .block_rows = 128,
                                    .block_k = 128,
                                    .variable_rows = true,
                                    .variable_k = true,
                                    .k_multiple = kDepthMultiple,
                                    .fp8_activations = true,
                                    .can_quantize = true,
                                    .can_requantize = true};

  using Layouts = List<cuda::PackedFp8, cuda::PackedE4m3>;

  struct Step : cpu::E4m3Step {
    // A block's scales are looked at with its first row.
    static cpu::RowSurvey survey(const Encoding& encoding, const Matrix& matrix, int64_t row) {
      const uint8_t* grid_row = scale_row(matrix, row / encoding.block_rows);
      for (int64_t block = 0; row % encoding.block_rows == 0 && block * encoding.block_k < matrix.k;
           ++block) {
        const uint32_t bits = float_bits(load_float(grid_row, matrix.scales_dtype, block));
        if ((bits & 0x7FFFFFU) != 0 || !cpu::is_moderate(static_cast<int>(bits >> 23))) return {};
      }
      return {{.fuses_to_bf16 = true}};
    }

    float scales[2];  // half a panel never crosses a block's edge
  };
};

}  // namespace billfish
