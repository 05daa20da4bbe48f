#pragma once

#include "doctor/survey.hpp"

namespace billfish::cli {

// "13.0"
std::string cuda_version_text(int version);

// What is wrong and what to do about it, a paragraph for each matter.
std::vector<std::string> advice_on(const Survey& survey);

}  // namespace billfish::cli
