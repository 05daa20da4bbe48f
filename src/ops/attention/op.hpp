#pragma once

#include <tuple>

namespace billfish::ops {

using AttentionOps = std::tuple<>;

}  // namespace billfish::ops
