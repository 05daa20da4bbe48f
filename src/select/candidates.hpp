// Asks backends, in order, whether they take a layer. It knows no backend itself.
#pragma once

#include <vector>

#include "layer/backend.hpp"
#include "layer/error.hpp"

namespace billfish::select {

struct Rejection {
  std::string candidate;
  std::string reason;
};

inline std::string device_label(const Device& device) {
  return device.kind == BILLFISH_CUDA ? fmt::format("cuda:{}", device.index) : "cpu";
}

inline std::vector<Projection> projections_of(const ExpertsShape& shape) {
  if (shape.shared_width == 0) return {gate_up_of(shape), down_of(shape)};
  return {gate_up_of(shape), down_of(shape), shared_gate_up_of(shape), shared_down_of(shape)};
}

inline std::vector<Projection> projections_of(const LinearShape& shape) { return {projection_of(shape)}; }

// The first candidate that takes every projection, or null. Those before it are added to `rejections`.
inline const Backend* first_accepting(std::span<const Backend* const> candidates, const Target& target,
                                      std::span<const Projection> projections,
                                      std::vector<Rejection>& rejections) {
  for (const Backend* backend : candidates) {
    std::optional<std::string> reason;
    for (const Projection& projection : projections) {
      if (!reason) reason = backend->refusal(target, projection);
    }
    if (!reason) return backend;
    rejections.push_back({fmt::format("{} on {}", backend->name(), device_label(target.device)), *reason});
  }
  return nullptr;
}

[[noreturn]] inline void fail_with(std::span<const Rejection> rejections) {
  std::string message = "no backend can run this layer";
  const char* separator = ": ";
  for (const Rejection& rejection : rejections) {
    message += fmt::format("{}{} ({})", separator, rejection.candidate, rejection.reason);
    separator = "; ";
  }
  throw Failure(BILLFISH_UNSUPPORTED, message);
}

}  // namespace billfish::select
