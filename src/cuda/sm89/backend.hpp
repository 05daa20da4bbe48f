// Fp8 activations on e4m3 mma.sync, in the main loop of sm80/.
#pragma once

#include "cuda/slab_backend.hpp"

namespace billfish::cuda::sm89 {

class Mxfp4Decoder;
class BlockDecoder;

std::span<const Backend* const> variants();

}  // namespace billfish::cuda::sm89
