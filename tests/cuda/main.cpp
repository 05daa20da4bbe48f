// The backends' cases, and this folder's, on the host model.
#include <cstdio>

#include "backends/subjects.hpp"
#include "cuda/model/grid.hpp"

bool billfish::testing::runs_on_gpu_model() { return true; }

namespace {

class OrderRestarter : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& /*test*/) override { billfish::gpu_model::restart_orders(); }
};

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  testing::UnitTest::GetInstance()->listeners().Append(new OrderRestarter);
  std::puts("These kernels run on a host model of a GPU. This is not a run on hardware.");
  return RUN_ALL_TESTS();
}
