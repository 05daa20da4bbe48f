#include "cuda/sm80/gemm.cuh"

namespace billfish::cuda::sm80 {

template void launch_gemm<BILLFISH_MXFP4, BILLFISH_BF16>(const Queue&, size_t, const GemmArguments&);
template void launch_with_shared<BILLFISH_MXFP4>(const Queue&, const GemmArguments&, const GemmArguments&);

}  // namespace billfish::cuda::sm80
