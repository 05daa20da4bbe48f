#pragma once

#include "cuda/convert/convert.hpp"
#include "cuda/runtime.hpp"
#include "quantize/cpu.hpp"

namespace billfish {

// Runs a job of format/conversions.hpp where its memory is.
template <typename Job>
void convert_on(const Device& device, void* stream, const Job& job) {
  if (device.kind == BILLFISH_CPU) {
    cpu::convert(job);
    return;
  }
  const cuda::DeviceScope scope(device);
  cuda::convert({device, stream}, job);
}

}  // namespace billfish
