#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>

#include "formats/table.hpp"

namespace billfish::soak {

// What one thread has done.
struct Tally {
  std::map<std::string, std::array<int64_t, kFormats.size()>>
      calls;  // by backend and activations, then by format
  int64_t router_calls = 0;
  int64_t quantizer_calls = 0;
  int64_t indexer_calls = 0;
  int64_t layers = 0;
  int64_t whole_updates = 0;
  int64_t partial_updates = 0;
  int64_t graphs = 0;
  int64_t replays = 0;
  int64_t replays_after_updates = 0;
  int64_t repeated_rows = 0;
  int64_t oracle_rows = 0;
  std::map<std::string, double> worst_errors;  // of any row of each stage, as a share of its limit
  // Of the rows with 8-bit activations: the sums of squared relative errors, ours and DeepSeek-V4's.
  int64_t rounded_rows = 0;
  double rounding_error = 0;
  double reference_error = 0;
};

}  // namespace billfish::soak
