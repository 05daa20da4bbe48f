// How much memory this process holds, in bytes.
#pragma once

#include <cstdint>

namespace billfish::soak {

// After giving the heap's free pages back.
int64_t resident_bytes();

// Make it once CUDA has started.
class DeviceMeter {
 public:
  DeviceMeter();

  [[nodiscard]] const char* method() const;
  [[nodiscard]] int64_t bytes() const;

 private:
  void* nvml_ = nullptr;  // null unless it knows this process
};

}  // namespace billfish::soak
