// Every kind of probe that there is, and a dry run of such a layer.
#pragma once

#include <gtest/gtest.h>

#include <array>

#include "select/select.hpp"

namespace billfish::testing {

inline constexpr std::array kEveryEncoding{Encoding{BILLFISH_MXFP4},
                                           Encoding{BILLFISH_NVFP4},
                                           Encoding{BILLFISH_FP8_BLOCK, 128, 128},
                                           Encoding{BILLFISH_FP8_BLOCK, 32, 32},
                                           Encoding{BILLFISH_PLAIN_BF16},
                                           Encoding{BILLFISH_INT4, 0, 32},
                                           Encoding{BILLFISH_INT4, BILLFISH_F32_SCALES, 32},
                                           Encoding{BILLFISH_FP8_ROW},
                                           Encoding{BILLFISH_MXFP8}};

// Calls visit(target, projection) for each that the backend takes, and returns how many those are.
template <typename Visit>
int for_every_kind(const Backend& backend, const Device& device, const Visit& visit) {
  int taken = 0;
  for (const billfish_activations activations :
       {BILLFISH_ACTIVATIONS_EXACT, BILLFISH_ACTIVATIONS_FP8, BILLFISH_ACTIVATIONS_INT8}) {
    for (const DType dtype : {BILLFISH_BF16, BILLFISH_F16}) {
      for (const Encoding& encoding : kEveryEncoding) {
        for (const bool gated : {false, true}) {
          const Target target{device, dtype, activations};
          const Projection projection{encoding, 2880, 2880, gated};
          if (backend.unsupported(target, projection)) continue;
          SCOPED_TRACE(
              fmt::format("{} on architecture {}: {} in blocks of {}, dtype {}, activations {}, gated {}",
                          backend.name(), device.architecture, format_name(encoding), block_k(encoding),
                          static_cast<int>(dtype), static_cast<int>(activations), gated));
          visit(target, projection);
          ++taken;
        }
      }
    }
  }
  return taken;
}

inline ExpertsShape square_experts(const Encoding& encoding) {
  return {.hidden = 2880, .width = 2880, .experts = 32, .top_k = 4, .encoding = encoding};
}

// The host model refuses a launch whose shared memory the device lacks. No pointer is followed in a dry run.
inline void launch_dry(const Backend& backend, const Target& target, const Projection& projection,
                       int64_t tokens) {
  alignas(kBufferAlignment) static std::array<uint8_t, kBufferAlignment> memory;
  uint8_t* any = memory.data();
  const int64_t stride = 2 * projection.k;
  const Call call{.tokens = tokens,
                  .input = any,
                  .input_stride = stride,
                  .output = any,
                  .output_stride = stride,
                  .workspace = any};
  if (projection.gated) {
    backend.run(target, square_experts(projection.encoding), {any, any, kBufferAlignment}, call,
                {.ids = any, .weights = any, .ids_dtype = BILLFISH_I32, .weights_dtype = BILLFISH_F32});
  } else {
    backend.run(target, {.features = projection.features, .k = projection.k, .encoding = projection.encoding},
                any, call);
  }
}

}  // namespace billfish::testing
