#pragma once

#include <cuda_runtime_api.h>

namespace billfish::cuda {

// Throws a Failure that says what was being done, unless `result` is success.
void check(cudaError_t result, const char* doing);

}  // namespace billfish::cuda
