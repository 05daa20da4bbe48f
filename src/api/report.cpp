#include "api/report.hpp"

#include <algorithm>
#include <new>

namespace billfish::api {

void FreeReport::operator()(billfish_candidate* first) const noexcept { ::operator delete(first); }

Report report_of(const select::Selection& selection) {
  const std::vector<select::Finding>& findings = selection.report;
  size_t bytes = findings.size() * sizeof(billfish_candidate);
  for (const select::Finding& finding : findings) bytes += finding.reason.size() + 1;
  Report report(static_cast<billfish_candidate*>(::operator new(bytes)));

  billfish_candidate* entry = report.get();
  char* text = reinterpret_cast<char*>(entry + findings.size());
  for (const select::Finding& finding : findings) {
    *entry = {.struct_size = sizeof(billfish_candidate),
              .next = &finding == &findings.back() ? nullptr : entry + 1,
              .backend = finding.backend->name(),
              .reason = text,
              .device = {finding.device.kind, finding.device.index},
              .verdict = finding.verdict,
              .activations = finding.activations,
              .probe_milliseconds = finding.probe_milliseconds};
    text = std::copy_n(finding.reason.c_str(), finding.reason.size() + 1, text);
    ++entry;
  }
  return report;
}

}  // namespace billfish::api
