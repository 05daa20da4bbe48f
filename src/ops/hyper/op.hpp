#pragma once

#include <tuple>

namespace billfish::ops {

using HyperOps = std::tuple<>;

}  // namespace billfish::ops
