// The cases on the host model. The count of multiprocessors decides the size of teams, so they run as both
// of the model's devices.
#include <cstdio>

#include "api/last_error.hpp"
#include "cuda/model/runtime.hpp"
#include "quantize/rig.hpp"

bool billfish::testing::runs_on_gpu_model() { return true; }

const char* billfish_last_error() { return billfish::api::last_error(); }

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  billfish::gpu_model::act_as(argc > 1 && std::string_view(argv[1]) == "sm90" ? 90 : 86);
  std::puts("These kernels run on a host model of a GPU. This is not a run on hardware.");
  return RUN_ALL_TESTS();
}
