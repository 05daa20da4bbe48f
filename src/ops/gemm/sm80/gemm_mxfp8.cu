// The mma.sync kernels for MXFP8, which FP8 by rows takes too.
#include "formats/mxfp8/dequant.cuh"
#include "ops/gemm/sm80/gemm.cuh"

namespace billfish::cuda::sm80 {

template void launch_gemm<BILLFISH_MXFP8, BILLFISH_BF16>(const Stream&, size_t, const GemmArguments&);
template void launch_gemm<BILLFISH_MXFP8, BILLFISH_F16>(const Stream&, size_t, const GemmArguments&);

}  // namespace billfish::cuda::sm80
