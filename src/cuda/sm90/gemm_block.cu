#include "cuda/sm90/gemm.cuh"

namespace billfish::cuda::sm90 {

template void launch_gemm<true, E4m3Slab>(const Queue&, size_t, const GemmArguments&);

}  // namespace billfish::cuda::sm90
