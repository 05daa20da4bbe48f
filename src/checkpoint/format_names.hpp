// How checkpoints name each format, in their configs and in their tensors' dtypes.
#pragma once

#include <array>
#include <string_view>

#include "formats/table.hpp"

namespace billfish::checkpoint {

struct FormatNames {
  billfish_format format;
  std::array<std::string_view, 2> words;         // a config's setting that has one of these means the format
  std::array<std::string_view, 3> value_dtypes;  // of safetensors
};

// The first row that fits wins, so the narrowest comes first: experts are the first weights to be narrowed,
// and "nvfp4" has "fp4" in it.
inline constexpr auto kFormatNames = std::to_array<FormatNames>({
    {BILLFISH_NVFP4, {"nvfp4", "modelopt_fp4"}, {"I8", "U8", "F4"}},
    {BILLFISH_MXFP4, {"fp4"}, {"I8", "U8", "F4"}},
    {BILLFISH_INT4, {}, {"I32"}},
    {BILLFISH_MXFP8, {"mxfp8"}, {"F8_E4M3"}},
    {BILLFISH_FP8_ROW, {"fp8_per_channel", "fbgemm_fp8"}, {"F8_E4M3"}},
    {BILLFISH_FP8_BLOCK, {"fp8"}, {"F8_E4M3"}},
    {BILLFISH_PLAIN_BF16, {"bf16", "bfloat16"}, {"BF16", "F16", "F32"}},
});

// For messages.
inline constexpr std::string_view kFormatList = "MXFP4, NVFP4, symmetric INT4, FP8, MXFP8 and BF16";
inline constexpr std::string_view kValueDtypeList =
    "MXFP4 or NVFP4 (I8, U8 or F4), INT4 (I32), FP8 (F8_E4M3) or BF16";

}  // namespace billfish::checkpoint
