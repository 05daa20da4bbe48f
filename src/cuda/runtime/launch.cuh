#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/runtime.hpp"
#include "cuda/runtime/stream.hpp"

namespace billfish::cuda {

// From SM90 on, the kernel may start while its predecessor runs. So every kernel calls
// ptx::pdl_wait() before it touches what an earlier one may use, and before its grid ends.
template <auto kKernel, typename Arguments>
void launch(const Stream& stream, const Grid& grid, const Arguments& arguments) {
  constexpr size_t kDefaultSharedLimit = 48 * 1024;
  static std::atomic<uint64_t> configured_devices{0};
  const uint64_t device_bit = stream.device.index < 64 ? uint64_t{1} << stream.device.index : 0;
  if (grid.shared_bytes > kDefaultSharedLimit && (configured_devices & device_bit) == 0) {
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(stream.device.shared_bytes_per_block)),
          "raising a kernel's shared memory");
    configured_devices |= device_bit;
  }
  if (grid.blocks > INT32_MAX) check(cudaErrorInvalidConfiguration, "launching more than 2^31 blocks");

  // Kernels share a multiprocessor only if they agree on its division into L1 and shared memory.
  const bool prefers_max_shared =
      !grid.needs_l1 && (grid.shared_bytes > 0 || grid.blocks <= 4 * stream.device.processors);
  cudaLaunchAttribute attributes[3] = {};
  cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(grid.blocks)),
                            .blockDim = dim3(grid.threads),
                            .dynamicSmemBytes = grid.shared_bytes,
                            .stream = static_cast<cudaStream_t>(stream.handle),
                            .attrs = attributes};
  const auto add = [&](cudaLaunchAttributeID id) -> cudaLaunchAttributeValue& {
    attributes[config.numAttrs].id = id;
    return attributes[config.numAttrs++].val;
  };
  if (stream.device.architecture >= 90) {
    if (pdl_enabled.load(std::memory_order_relaxed))
      add(cudaLaunchAttributeProgrammaticStreamSerialization).programmaticStreamSerializationAllowed = 1;
    // The carveout is only a hint, and drivers older than CUDA 12.5 do not know it as a launch attribute.
    static const bool takes_carveout = versions().driver >= 12050;
    if (prefers_max_shared && takes_carveout)
      add(cudaLaunchAttributePreferredSharedMemoryCarveout).sharedMemCarveout =
          cudaSharedmemCarveoutMaxShared;
  }
#ifdef BILLFISH_AS_SM80
  // Hopper's 228 KB would hold more blocks at once than Ampere does. The driver rounds the percentage up.
  if (const Device& device = stream.device;
      device.resident_blocks(grid.threads, grid.shared_bytes) < device.resident_blocks(grid.threads, 0)) {
    add(cudaLaunchAttributePreferredSharedMemoryCarveout).sharedMemCarveout =
        static_cast<unsigned>(100 * device.shared_bytes_per_processor() / (228 * 1024));
  }
#endif
  if (grid.cluster_blocks > 1)
    add(cudaLaunchAttributeClusterDimension).clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  check(cudaLaunchKernelEx(&config, kKernel, arguments), "launching a kernel");
}

}  // namespace billfish::cuda
