#include "soak/summary.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace billfish::soak {

bool report_work(const Tally& first, const Tally& second) {
  constexpr double kErrorRatio = 1.15;
  constexpr int64_t kRowsToJudgeRatio = 100;
  const auto sum = [&](auto Tally::*member) { return first.*member + second.*member; };
  auto calls = first.calls;
  for (const auto& [label, counts] : second.calls) {
    for (size_t format = 0; format < counts.size(); ++format) calls[label][format] += counts[format];
  }
  fmt::print("{:<24}", "calls");
  for (const FormatInfo& format : kFormats) fmt::print("{:>11}", format.name);
  for (const auto& [label, counts] : calls) {
    fmt::print("\n{:<24}", label);
    for (const int64_t count : counts) fmt::print("{:>11}", count);
  }
  fmt::print("\nother calls: {} router, {} quantiser, {} indexer\n", sum(&Tally::router_calls),
             sum(&Tally::quantizer_calls), sum(&Tally::indexer_calls));
  fmt::print("layers created and destroyed: {}\nupdates: {} whole, {} partial\n", sum(&Tally::layers),
             sum(&Tally::whole_updates), sum(&Tally::partial_updates));
  fmt::print("graphs: {}, with {} replays, {} of them the first after an update\n", sum(&Tally::graphs),
             sum(&Tally::replays), sum(&Tally::replays_after_updates));
  fmt::print("rows: {} repeated bit for bit, {} held to the oracle\n", sum(&Tally::repeated_rows),
             sum(&Tally::oracle_rows));
  auto worst = first.worst_errors;
  for (const auto& [stage, share] : second.worst_errors) worst[stage] = std::max(worst[stage], share);
  for (const auto& [stage, share] : worst)
    fmt::print("  the worst of {}: {:.2f} of its limit\n", stage, share);
  if (sum(&Tally::rounded_rows) < kRowsToJudgeRatio) return true;
  const double ratio = std::sqrt(sum(&Tally::rounding_error) / sum(&Tally::reference_error));
  fmt::print("8-bit activations: {:.2f} times the error of DeepSeek-V4's arithmetic{}\n", ratio,
             ratio <= kErrorRatio ? "" : ", which is too much");
  return ratio <= kErrorRatio;
}

bool report_memory(const std::string& name, const std::vector<int64_t>& bytes) {
  // The driver keeps pools, which take a few rounds to fill.
  constexpr int kRoundsCompared = 3;
  constexpr int64_t kSlack = 32 << 20;
  const int64_t early = *std::max_element(bytes.begin(), bytes.begin() + kRoundsCompared);
  const int64_t late = *std::min_element(bytes.end() - kRoundsCompared, bytes.end());
  const bool is_steady = late - early <= kSlack;
  fmt::print("{}, in MiB after each round:", name);
  for (const int64_t reading : bytes) fmt::print(" {}", reading >> 20);
  fmt::print("{}\n", is_steady ? "" : ", so it grows");
  return is_steady;
}

}  // namespace billfish::soak
