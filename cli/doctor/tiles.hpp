// `doctor --full` on a GPU: every tile, timed beside the planner's choice.
#pragma once

#include "doctor/survey.hpp"

namespace billfish::cli {

struct TileTiming {
  std::string tile;
  double microseconds;
};

// One call, as it is planned and on each tile that takes it.
struct Contest {
  // Less than this is within the noise of so short a timing.
  static constexpr double kMargin = 1.1;

  std::string operation;
  std::string shape;
  double planned_microseconds = 0;
  std::vector<TileTiming> timings;  // fastest first
  std::vector<std::string> failures;

  [[nodiscard]] bool planner_loses() const {
    return !timings.empty() && planned_microseconds > kMargin * timings.front().microseconds;
  }
};

// Gives the time of a call on a tile, or as it is planned if that is null, or nothing if the tile does not
// take the call. It throws if the call fails.
using TileTimer = std::function<std::optional<double>(const char* tile)>;

Contest hold_contest(std::string operation, std::string shape, const std::vector<const char*>& tiles,
                     const TileTimer& time);

// None for a CPU.
std::vector<Contest> hold_contests(const Survey& survey);

// A line for each contest that the planner loses or that has failed, and then a summary.
std::vector<std::string> contest_lines(const std::vector<Contest>& contests);

}  // namespace billfish::cli
