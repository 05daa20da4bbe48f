#include "support/subjects.hpp"

#include <algorithm>
#include <cctype>

#include "cpu/system.hpp"
#include "ops/moe/op.hpp"

namespace billfish::testing {
namespace {

constexpr std::array kActivationNames{"exact", "fp8", "int8"};
constexpr std::array kFormatNames{"mxfp4", "block", "nvfp4", "bf16", "int4", "rows", "mxfp8"};

// Such as sm90, for sm90/256x64.
std::string family_of(const Subject& subject) {
  const std::string name = subject.backend->name();
  return name.substr(0, name.find('/'));
}

// On any GPU, present or not.
bool is_offered(const Subject& subject) {
  Target target{{.kind = subject.kind, .processors = 100, .shared_bytes_per_block = 227 * 1024},
                BILLFISH_BF16,
                subject.activations};
  return std::ranges::any_of(std::array{80, 86, 89, 90, 100, 103, 120, 121}, [&](int architecture) {
    target.device.architecture = architecture;
    return !subject.backend->unsupported(target, plain_projection(subject));
  });
}

// These formats run as with exact activations, whatever is asked.
bool stays_exact(const Subject& subject) {
  const Target target{{.kind = subject.kind}, BILLFISH_BF16, subject.activations};
  return subject.activations != BILLFISH_ACTIVATIONS_EXACT &&
         !subject.backend->narrows(target, plain_projection(subject));
}

bool has_its_tile(const Subject& subject) {
  const Target target{{.kind = BILLFISH_CUDA, .processors = 100}, BILLFISH_BF16, subject.activations};
  return !stays_exact(subject) &&
         cuda::forces_tile(*subject.backend, target, plain_projection(subject).encoding);
}

bool repeats_another(const Subject& subject) {
  const auto is_among = [&](std::initializer_list<std::string_view> tiles) {
    return std::ranges::count(tiles, subject.backend->name()) > 0;
  };
  // The other formats run every tile of mma.sync. These take one for each way through their own code.
  if (subject.forced && subject.format == BILLFISH_INT4)
    return !is_among({"sm80/16x8k16", "sm80/256x64", "sm90/256x32", "sm90/192x128"});
  if (subject.forced && subject.format == BILLFISH_MXFP8)
    return !is_among({"sm80/16x8k16", "sm80/128x128s", "sm90/256x32", "sm90/256x128"});
  if (subject.format == BILLFISH_FP8_ROW) {
    const bool has_own_kernel =
        subject.activations == BILLFISH_ACTIVATIONS_FP8 && family_of(subject) != "sm120";
    return subject.forced ? !has_own_kernel || !is_among({"sm90/dense128x128", "sm90/256x128"})
                          : subject.activations == BILLFISH_ACTIVATIONS_INT8 && subject.kind == BILLFISH_CUDA;
  }
  if (subject.kind == BILLFISH_CUDA && (subject.format == BILLFISH_INT4 || subject.format == BILLFISH_MXFP8))
    return stays_exact(subject);
  // int8 and sm89's block FP8 run every A8 tile. The other three dequants take the narrowest, a middle one
  // and the widest.
  return is_among({"sm120/128x16", "sm120/128x32", "sm120/128x128"}) ||
         (subject.format == BILLFISH_MXFP4 && is_among({"sm89/128x16", "sm89/128x32", "sm89/128x80"}));
}

void add_subjects(std::span<const Backend* const> backends, billfish_device_kind kind, bool forced,
                  std::vector<Subject>& subjects) {
  for (const Backend* backend : backends) {
    const size_t before = subjects.size();
    for (const auto activations :
         {BILLFISH_ACTIVATIONS_EXACT, BILLFISH_ACTIVATIONS_FP8, BILLFISH_ACTIVATIONS_INT8}) {
      for (const FormatInfo& format : kFormats) {
        Subject subject{backend, kind, activations, format.id, forced};
        if (!is_offered(subject) || (forced && !has_its_tile(subject))) continue;
        subject.repeats = repeats_another(subject);
        subjects.push_back(subject);
      }
      const Subject fine{backend, kind, activations, BILLFISH_FP8_BLOCK, forced, 32};
      if (!forced && is_offered(fine)) subjects.push_back(fine);
    }
    // One that can run nowhere is reported as left out, with its reason.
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
  return stream << name << '_' << kActivationNames.at(subject.activations) << '_'
                << kFormatNames.at(subject.format) << (subject.block == 32 ? "32" : "");
}

Variant variant_of(const Subject& subject) {
  const auto missing = [subject]() -> Label::Reason {
    if (runs_on_gpu_model()) return std::nullopt;  // which acts as each case's own architecture
    return subject.backend->unsupported({device_of(subject.kind), BILLFISH_BF16, subject.activations},
                                        plain_projection(subject));
  };
  std::vector<Label> labels{label::device(subject.kind),
                            {family_of(subject), missing},
                            kActivationNames.at(subject.activations),
                            kFormatNames.at(subject.format)};
  if (subject.forced) labels.emplace_back("tile");
  if (is_dense_tile(subject)) labels.emplace_back("dense");
  if (subject.repeats) labels.emplace_back("repeat");
  return {::testing::PrintToString(subject), labels};
}

Device device_of(billfish_device_kind kind) {
  return kind == BILLFISH_CPU ? cpu::describe_device() : cuda::describe_device(0);
}

bool is_dense_tile(const Subject& subject) {
  return std::string_view(subject.backend->name()).starts_with("sm90/dense");
}

std::vector<Subject> all_subjects() {
  std::vector<Subject> subjects;
  if (!runs_on_gpu_model()) add_subjects(cpu::backends(), BILLFISH_CPU, false, subjects);
  add_subjects(cuda::backends(), BILLFISH_CUDA, false, subjects);
  add_subjects(cuda::forced_backends(), BILLFISH_CUDA, true, subjects);
  return subjects;
}

std::vector<Subject> subjects_with(std::initializer_list<billfish_format> formats) {
  std::vector<Subject> subjects = all_subjects();
  std::erase_if(subjects,
                [&](const Subject& subject) { return std::ranges::count(formats, subject.format) == 0; });
  return subjects;
}

std::vector<Subject> block_subjects() {
  std::vector<Subject> subjects = subjects_with({BILLFISH_FP8_BLOCK});
  std::erase_if(subjects, [](const Subject& subject) { return subject.block != 128; });
  return subjects;
}

std::vector<Subject> unforced(std::vector<Subject> subjects) {
  std::erase_if(subjects, [](const Subject& subject) { return subject.forced; });
  return subjects;
}

// The small cases show what stays exact.
std::vector<Subject> large_subjects() {
  if (runs_on_gpu_model()) return {};
  std::vector<Subject> subjects = all_subjects();
  std::erase_if(subjects,
                [](const Subject& subject) { return subject.block != 128 || stays_exact(subject); });
  return subjects;
}

std::vector<Subject> unforced_gpu_subjects() {
  std::vector<Subject> subjects = large_subjects();
  std::erase_if(subjects,
                [](const Subject& subject) { return subject.kind != BILLFISH_CUDA || subject.forced; });
  return subjects;
}

bool needs_powers_of_two(const Subject& subject, const Target& target) {
  return subject.backend->needs_power_of_two_scales(target, {{BILLFISH_FP8_BLOCK, 128, 128}, 256, 256});
}

Projection plain_projection(const Subject& subject) {
  if (subject.format != BILLFISH_FP8_BLOCK) return {format_info(subject.format).usual_encoding(), 256, 256};
  return {{subject.format, subject.block, subject.block}, 256, 256};
}

}  // namespace billfish::testing
