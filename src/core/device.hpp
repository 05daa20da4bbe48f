#pragma once

#include <billfish/billfish.h>

#include <algorithm>
#include <string>

namespace billfish {

// What planning needs to know. It is plain data, so that plans for any GPU can be tested without one.
struct Device {
  billfish_device_kind kind = BILLFISH_CPU;  // CPU or CUDA
  int index = 0;
  std::string name;
  int architecture = 0;  // 80 for SM80
  int processors = 0;    // multiprocessors, or threads
  size_t shared_bytes_per_block = 0;
  size_t cache_bytes = 0;  // the last level
  bool has_clusters = false;
  // A GPU's peaks by its data sheet (core/gpus.hpp). Operations are mma.sync's, two for each product.
  double bytes_per_microsecond = 0;
  double mma_operations_per_microsecond = 0;  // on bf16 or fp16, with float32 sums
  double int8_operations_per_microsecond = 0;

  static constexpr size_t kReservedSharedBytes = 1024;  // the driver's, in each block

  [[nodiscard]] size_t shared_bytes_per_processor() const {
    return shared_bytes_per_block + kReservedSharedBytes;
  }

  // How many such blocks a multiprocessor holds at once, or 0 if one does not fit. `most` is the limit that
  // the kernel's registers set, as in its __launch_bounds__.
  [[nodiscard]] int resident_blocks(int threads, size_t shared_bytes, int most = 16) const {
    const bool is_large = architecture == 80 || architecture / 10 == 9 || architecture / 10 == 10;
    const auto by_shared = shared_bytes_per_processor() / (shared_bytes + kReservedSharedBytes);
    return std::min({most, (is_large ? 2048 : 1536) / threads, static_cast<int>(by_shared)});
  }
};

inline std::string device_label(const Device& device) {
  return device.kind == BILLFISH_CUDA ? "cuda:" + std::to_string(device.index) : "cpu";
}

}  // namespace billfish
