#include "backends/subjects.hpp"

#include <algorithm>
#include <cctype>

#include "cpu/backends.hpp"
#include "cuda/backends.hpp"

namespace billfish::testing {
namespace {

// The list of cases must not depend on which GPU is present, so this asks about imagined ones.
bool is_offered(const Subject& subject) {
  Target target{{.kind = subject.kind, .processors = 100, .shared_bytes_per_block = 227 * 1024},
                BILLFISH_BF16,
                subject.activations};
  return std::ranges::any_of(std::array{80, 86, 89, 90, 100, 103, 120, 121}, [&](int architecture) {
    target.device.architecture = architecture;
    return !subject.backend->refusal(target, plain_projection(subject.format));
  });
}

void add_subjects(std::span<const Backend* const> backends, billfish_device_kind kind, bool forced,
                  std::vector<Subject>& subjects) {
  for (const Backend* backend : backends) {
    const size_t before = subjects.size();
    for (const auto activations : {BILLFISH_ACTIVATIONS_EXACT, BILLFISH_ACTIVATIONS_FP8}) {
      for (const auto format : {BILLFISH_MXFP4, BILLFISH_FP8_BLOCK}) {
        const Subject subject{backend, kind, activations, format, forced};
        if (is_offered(subject)) subjects.push_back(subject);
      }
    }
    // One that can run nowhere is reported as skipped, with its reason.
    if (subjects.size() == before) {
      subjects.push_back({backend, kind, BILLFISH_ACTIVATIONS_EXACT, BILLFISH_MXFP4, forced});
    }
  }
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Subject& subject) {
  std::string name = subject.backend->name();
  std::ranges::replace_if(
      name, [](unsigned char letter) { return std::isalnum(letter) == 0; }, '_');
  return stream << name << (subject.activations == BILLFISH_ACTIVATIONS_EXACT ? "_exact" : "_fp8")
                << (subject.format == BILLFISH_MXFP4 ? "_mxfp4" : "_block");
}

std::vector<Subject> all_subjects() {
  std::vector<Subject> subjects;
  if (!runs_on_gpu_model()) add_subjects(cpu::backends(), BILLFISH_CPU, false, subjects);
  add_subjects(cuda::backends(), BILLFISH_CUDA, false, subjects);
  add_subjects(cuda::forced_backends(), BILLFISH_CUDA, true, subjects);
  return subjects;
}

std::vector<Subject> large_subjects() {
  return runs_on_gpu_model() ? std::vector<Subject>() : all_subjects();
}

std::vector<Subject> unforced_gpu_subjects() {
  std::vector<Subject> subjects = large_subjects();
  std::erase_if(subjects,
                [](const Subject& subject) { return subject.kind != BILLFISH_CUDA || subject.forced; });
  return subjects;
}

Projection plain_projection(billfish_format format) {
  const int block = format == BILLFISH_MXFP4 ? 0 : 128;
  return {{format, block, block}, 256, 256, false, false};
}

}  // namespace billfish::testing
