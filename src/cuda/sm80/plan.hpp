#pragma once

#include <cstddef>
#include <cstdint>

#include "layer/device.hpp"

namespace billfish::cuda::sm80 {

// The index in kTiles for `slots` that fall on `experts` experts. It depends on no device data.
size_t choose_tile(const Device& device, int64_t slots, int experts);

}  // namespace billfish::cuda::sm80
