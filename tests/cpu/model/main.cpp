// The shared cases and the CPU's own, on the backends that run on the model. The large ones would take
// minutes, and run only when a filter asks for them.
#include "../../backends/subjects.hpp"

bool billfish::testing::runs_on_gpu_model() { return false; }

int main(int argc, char** argv) {
  GTEST_FLAG_SET(filter, "*/cpu_avx512*:*/cpu_amx*:-Large*");
  ::testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
