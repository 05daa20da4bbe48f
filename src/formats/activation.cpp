#include "formats/activation.hpp"

#include <cmath>

#include "core/arguments.hpp"

namespace billfish {

// A constant that the function does not use must be 0, so that none is dropped unnoticed.
void check_activation(const char* owner, const ExpertsShape& shape) {
  require_range({owner, ".gating"}, shape.gating, BILLFISH_SWIGLU, BILLFISH_RELU2);
  const bool situ = shape.gating == BILLFISH_SITU;
  const auto check = [&](const char* name, float value, bool is_used, bool must_be_finite) {
    if (std::isnan(value) || value < 0)
      fail(BILLFISH_INVALID_ARGUMENT, "{}.{} is {}, but must be 0 or more", owner, name, value);
    if (!is_used && value != 0)
      fail(BILLFISH_INVALID_ARGUMENT, "{}.{} is {}, but this gating has none", owner, name, value);
    if (must_be_finite && std::isinf(value))
      fail(BILLFISH_INVALID_ARGUMENT, "{}.{} is {}, but must be finite", owner, name, value);
  };
  check("limit", shape.limit, has_gate(shape.gating), situ);
  check("shared_limit", shape.shared_limit, has_gate(shape.gating), situ);
  check("up_limit", shape.up_limit, situ, true);
  check("slope", shape.slope, shape.gating == BILLFISH_SWIGLU_GPT_OSS, true);
  if (situ && (shape.limit == 0 || shape.up_limit == 0)) {
    fail(BILLFISH_INVALID_ARGUMENT, "{}.limit is {} and {}.up_limit is {}, but SITU needs both", owner,
         shape.limit, owner, shape.up_limit);
  }
}

}  // namespace billfish
