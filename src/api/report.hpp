// A selection's report, as the C ABI hands it out.
#pragma once

#include <memory>

#include "select/select.hpp"

namespace billfish::api {

struct FreeReport {
  void operator()(billfish_candidate* first) const noexcept;
};

// The entries and their text are one allocation, so that the first entry's address frees it all.
using Report = std::unique_ptr<billfish_candidate, FreeReport>;

Report report_of(const select::Selection& selection);

}  // namespace billfish::api
