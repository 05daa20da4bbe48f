#pragma once

#include <tuple>

namespace billfish::ops {

using KvCacheOps = std::tuple<>;

}  // namespace billfish::ops
