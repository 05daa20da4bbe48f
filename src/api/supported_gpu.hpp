#pragma once

#include "cuda/runtime.hpp"
#include "layer/error.hpp"

namespace billfish::api {

// For the calls that choose no backend.
inline const Device& supported_gpu(int index) {
  constexpr int kOldestArchitecture = 80;
  const Device& gpu = cuda::describe_device(index);
  if (gpu.architecture < kOldestArchitecture) {
    fail(BILLFISH_UNSUPPORTED, "cuda:{} is SM{}, but SM{} or later is needed", gpu.index, gpu.architecture,
         kOldestArchitecture);
  }
  return gpu;
}

}  // namespace billfish::api
