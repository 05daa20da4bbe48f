// The cases on the host model.
#include "quantize/rig.hpp"

bool billfish::testing::runs_on_gpu_model() { return true; }
