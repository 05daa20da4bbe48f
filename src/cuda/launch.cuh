#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "cuda/check.hpp"
#include "cuda/queue.hpp"

namespace billfish::cuda {

// From SM90 on, the kernel may start while its predecessor runs. So every kernel calls
// ptx::wait_for_predecessor() before it touches what an earlier one may use, and before its grid ends.
template <auto kKernel, typename Arguments>
void launch(const Queue& queue, const Grid& grid, const Arguments& arguments) {
  constexpr size_t kDefaultSharedLimit = 48 * 1024;
  static std::atomic<uint64_t> configured_devices{0};
  const uint64_t device_bit = queue.device.index < 64 ? uint64_t{1} << queue.device.index : 0;
  if (grid.shared_bytes > kDefaultSharedLimit && (configured_devices & device_bit) == 0) {
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(queue.device.shared_bytes_per_block)),
          "raising a kernel's shared memory");
    configured_devices |= device_bit;
  }
  if (grid.blocks > INT32_MAX) check(cudaErrorInvalidConfiguration, "launching more than 2^31 blocks");

  // Kernels share a multiprocessor only if they agree on its division into L1 and shared memory.
  const bool leaves_room = grid.shared_bytes > 0 || grid.blocks <= 4 * queue.device.processors;
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributePreferredSharedMemoryCarveout;
  attributes[1].val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared;
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(grid.blocks)),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = static_cast<cudaStream_t>(queue.stream),
                                  .attrs = attributes,
                                  .numAttrs = queue.device.architecture < 90 ? 0U
                                              : leaves_room                  ? 2U
                                                                             : 1U};
  check(cudaLaunchKernelEx(&config, kKernel, arguments), "launching a kernel");
}

}  // namespace billfish::cuda
