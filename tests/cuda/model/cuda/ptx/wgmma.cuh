// The host model of src/cuda/ptx/wgmma.cuh.
#pragma once

#include <cstdint>

#include "cuda/model/tensor_core.hpp"

namespace billfish::cuda::ptx {

inline void wgmma_fence() {}

inline void wgmma_commit() { gpu_model::commit_wgmmas(); }

template <int kPending>
void wgmma_wait() {
  gpu_model::wait_wgmmas(kPending);
}

inline void hold(float& /*value*/) {}
inline void hold(uint32_t& /*value*/) {}

template <int kWidth>
struct Wgmma {
  template <bool kE4m3, bool kAdds = true>
  static void run(float* sums, uint32_t (&a)[4], uint32_t b) {
    gpu_model::start_wgmma({kE4m3, kWidth, sums, a, b * 16, 0, kAdds});
  }

  static void run_from_shared(float* sums, uint32_t a, uint32_t b, bool adds) {
    const uint32_t own_rows = a * 16 + threadIdx.x / 32 % 4 * 16 * 128;
    gpu_model::start_wgmma({true, kWidth, sums, nullptr, b * 16, own_rows, adds});
  }
};

}  // namespace billfish::cuda::ptx
