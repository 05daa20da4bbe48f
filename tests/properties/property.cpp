#include "properties/property.hpp"

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <cstdlib>

namespace billfish::testing {

void check_property(const std::function<void()>& property) {
  setenv("RC_PARAMS", "seed=1 max_success=100", /*overwrite=*/0);
  const std::string name = ::testing::UnitTest::GetInstance()->current_test_info()->name();
  EXPECT_TRUE(rc::check(name, [&] { property(); }));
}

int64_t draw(const char* name, int64_t least, int64_t most) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(least, most + 1)).as(name);
}

void demand(bool holds, const std::string& fault) {
  if (!holds) RC_FAIL(fault);
}

}  // namespace billfish::testing
