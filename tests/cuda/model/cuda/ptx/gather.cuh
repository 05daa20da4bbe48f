// The host model of src/cuda/ptx/gather.cuh.
#pragma once

#include "cuda/ptx/memory.cuh"

namespace billfish::cuda::ptx {

inline void cp_async_or_zeros(uint32_t to, int64_t from, int offset) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the kernel keeps addresses as integers
  cp_async_zfill(to, reinterpret_cast<const void*>(from + offset), from >= 0);
}

inline void cp_async_two_words(uint32_t to, const void* from) {
  gpu_model::copy_to_shared<2>(to, from, true);
}

inline uint32_t movmatrix(uint32_t pair) { return gpu_model::movmatrix(pair); }

inline void ldmatrix_x4_trans(uint32_t (&fragments)[4], uint32_t row_address) {
  ldmatrix_x4(fragments, row_address);
  for (uint32_t& fragment : fragments) fragment = movmatrix(fragment);
}

inline const void* row_address(const void* rows, uint32_t row, uint32_t stride) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): an absent row's address lies outside every object
  return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(rows) + uint64_t{row} * stride);
}

inline void cp_async_unless_negative(int sign, uint32_t to, const void* from, bool present) {
  if (sign >= 0) cp_async_zfill(to, from, present);
}

}  // namespace billfish::cuda::ptx
