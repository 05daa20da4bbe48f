// Symmetric INT4: a code less 8, with a float scale for each group of a row's columns.
#pragma once

#include "formats/int4/packed.hpp"
#include "formats/panel.hpp"

namespace billfish {

struct Int4 {
  static constexpr FormatInfo kInfo{.id = BILLFISH_INT4,
                                    .name = "int4",
                                    .title = "INT4",
                                    .element = kInt4,
                                    .scales = {BILLFISH_BF16, BILLFISH_F16, BILLFISH_F32},
                                    .block_k = 32,
                                    .variable_k = true,
                                    .cpu_int8_activations = true};

  static double value(int code) { return code - kInt4Zero; }
  static uint32_t nearest_code(float value) {
    return std::clamp<int>(static_cast<int>(__builtin_rintf(value)) + kInt4Zero, 0, 15);
  }
  static constexpr double kRms = 4.637;

  using Layouts = List<cuda::PackedInt4, cuda::PackedWideInt4>;

  struct Step : cpu::PanelStep<kDepthMultiple> {
    static constexpr int kPlacesAtOnce = 4;
    static constexpr float kInt8Unit = 2;  // its weights are integers without being doubled

    static cpu::RowSurvey survey(const Encoding& /*encoding*/, const Matrix& /*matrix*/, int64_t /*row*/) {
      return {{.int8 = true}};
    }

    uint32_t codes[kColumns / cpu::kRunColumns][cpu::kPanelRows];  // the lowest nibble is the first column
    float scales[cpu::kPanelRows];
  };
};

}  // namespace billfish
