// The grouped wgmma kernels for MXFP8 and FP8 by rows.
#include "formats/mxfp8/dequant.cuh"
#include "ops/gemm/sm90/gemm.cuh"

namespace billfish::cuda::sm90 {

template void launch_gemm<false, PackedMxfp8>(const Stream&, size_t, const GemmArguments&);
template void launch_gemm<true, PackedE4m3Rows>(const Stream&, size_t, const GemmArguments&);

}  // namespace billfish::cuda::sm90
