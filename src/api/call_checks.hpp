// Checks of a run's arguments, for calls with at least one token. Inline, since every run makes them.
#pragma once

#include "api/region.hpp"
#include "layer/call.hpp"
#include "layer/limits.hpp"

namespace billfish::api {

inline constexpr int64_t kActivationBytes = 2;  // BF16 and F16 alike
inline constexpr int64_t kGpuLoadBytes = 16;    // what a kernel reads at a time

inline void check_tokens(Name name, int64_t tokens) { require_range(name, tokens, 0, kMaxTokens); }

// Fills in the stride.
inline Region check_input(Call& call, int64_t columns, billfish_device_kind device) {
  const int64_t alignment = device == BILLFISH_CUDA ? kGpuLoadBytes : kActivationBytes;
  const int64_t row_bytes = columns * kActivationBytes;
  require_aligned("call.input", call.input, alignment);
  call.input_stride = checked_stride("call.input_stride", call.input_stride, call.tokens, row_bytes);
  require_multiple("call.input_stride", call.input_stride, alignment);
  return Region("call.input", call.input, call.tokens, row_bytes, call.input_stride);
}

// Fills in the stride.
inline Region check_output(Call& call, int64_t columns) {
  const int64_t row_bytes = columns * kActivationBytes;
  require_aligned("call.output", call.output, kActivationBytes);
  call.output_stride = checked_stride("call.output_stride", call.output_stride, call.tokens, row_bytes);
  require_multiple("call.output_stride", call.output_stride, kActivationBytes);
  return Region("call.output", call.output, call.tokens, row_bytes, call.output_stride);
}

// Cuts the workspace down to what is needed, so that the caller may keep other things in the rest.
inline Region check_workspace(Call& call, size_t needed) {
  require_bytes("call.workspace_bytes", call.workspace_bytes, needed);
  if (needed > 0) require_aligned("call.workspace", call.workspace, kBufferAlignment);
  call.workspace_bytes = needed;
  return {"call.workspace", call.workspace, needed};
}

inline Region check_array(Name name, const void* array, int64_t count, int64_t element_bytes) {
  require_aligned(name, array, element_bytes);
  return {name, array, static_cast<size_t>(count * element_bytes)};
}

inline Region check_optional_array(Name name, const void* array, int64_t count, int64_t element_bytes) {
  return array == nullptr ? Region(name, nullptr, 0) : check_array(name, array, count, element_bytes);
}

}  // namespace billfish::api
