// The host model of src/cuda/ptx/prefetch.cuh.
#pragma once

namespace billfish::cuda::ptx {

// AddressSanitizer checks the read.
inline void prefetch_line_to_l2(const void* address) { (void)*static_cast<const volatile char*>(address); }

}  // namespace billfish::cuda::ptx
