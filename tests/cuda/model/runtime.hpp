// What the model's side of cuda/runtime/runtime.hpp tells tests.
#pragma once

#include <cstddef>
#include <vector>

#include "cuda/runtime/stream.hpp"

namespace billfish::gpu_model {

// From now on the one device is an SM89, SM90, SM120 or SM130, or else an SM86. SM130 has no machine code.
void act_as(int architecture);

// The same for any device, which must outlive its use. Null undoes it.
void act_as(const Device* device);

// As after a kernel's fault: every wait for the device fails.
void set_context_lost(bool lost);

// While one exists, launches and copies do nothing, so that a test can follow host code at any size.
class DryRun {
 public:
  DryRun();
  ~DryRun();
  DryRun(const DryRun&) = delete;
  DryRun& operator=(const DryRun&) = delete;

  static bool is_active();
  // Those that would have been launched since this began.
  static std::vector<cuda::Grid>& grids();
  // The most device memory that has been held at once since this began, beyond what was held then.
  [[nodiscard]] size_t extra_bytes() const;

 private:
  size_t initial_bytes_;
};

}  // namespace billfish::gpu_model
