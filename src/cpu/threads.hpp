#pragma once

#include <cstdint>

namespace billfish::cpu {

// Below this many weights or multiply-adds, waking threads costs more than it saves.
constexpr bool is_worth_threads(int64_t work) { return work >= int64_t{1} << 21; }

}  // namespace billfish::cpu
