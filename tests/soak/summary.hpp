// What the soak prints at its end, and the verdicts that need all of it.
#pragma once

#include <vector>

#include "soak/tally.hpp"

namespace billfish::soak {

// Both print, and return whether all is well.
bool report_work(const Tally& first, const Tally& second);
// `bytes` has a reading for each round.
bool report_memory(const std::string& name, const std::vector<int64_t>& bytes);

}  // namespace billfish::soak
