// The grouped wgmma kernels for INT4.
#include "ops/gemm/sm90/gemm.cuh"

namespace billfish::cuda::sm90 {

template void launch_gemm<false, PackedInt4>(const Stream&, size_t, const GemmArguments&);

}  // namespace billfish::cuda::sm90
