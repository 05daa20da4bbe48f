// The doctor's report as lines of text, fit to be pasted into a bug report.
#pragma once

#include "doctor/trials.hpp"

namespace billfish::cli {

using Lines = std::vector<std::string>;

// The versions and the environment, which are known even if the survey fails.
Lines heading_lines();
Lines survey_lines(const Survey& survey);
Lines trials_heading_lines(const Device& device);
Lines trial_lines(const Trial& trial);

}  // namespace billfish::cli
