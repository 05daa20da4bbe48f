// Calls of the operations that have a choice of tiles and no layer, at the sizes that models make them.
// `doctor --full` times them, and the tests follow their launches on GPUs that are not present.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cuda/runtime/buffer.hpp"

namespace billfish::cli {

struct TypicalCall {
  const char* operation;
  std::string shape;
  bool is_large;  // enough work for every multiprocessor of any GPU
  // `backend` is null for the planner's choice. Calls with different indices read different memory.
  std::function<billfish_status(const char* backend, int index, void* stream)> run;
};

// Operands for any call. Only their times mean anything.
class CallMemory {
 public:
  explicit CallMemory(const Device& gpu);

  [[nodiscard]] billfish_device device() const { return where_; }
  // Each gives the `index`th piece of that size, of a pool that is larger than any L2.
  [[nodiscard]] const uint8_t* normal(int64_t bytes, int index = 0) const;  // bf16, or pairs as float32
  [[nodiscard]] const uint8_t* finite(int64_t bytes, int index = 0) const;  // small and positive in any type
  [[nodiscard]] const int32_t* entries(int64_t count, int index) const;     // below kEntries
  // Outputs and workspace.
  [[nodiscard]] uint8_t* scratch() const { return scratch_.data(); }

  static constexpr int64_t kPoolBytes = int64_t{256} << 20;
  static constexpr int32_t kEntries = 1 << 18;

 private:
  billfish_device where_;
  Buffer normal_;
  Buffer finite_;
  Buffer entries_;
  Buffer scratch_;
};

// They refer to `memory`.
std::vector<TypicalCall> typical_calls(const CallMemory& memory);

}  // namespace billfish::cli
