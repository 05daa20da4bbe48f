// A layer's prepared weights: where they go, and whether the layer's own copy is complete.
#pragma once

#include <vector>

#include "api/region.hpp"
#include "cuda/buffer.hpp"
#include "layer/backend.hpp"
#include "layer/limits.hpp"

namespace billfish::api {

using Transfer = billfish_transfer;

// The matrices of one projection, and where in the storage their prepared form goes.
struct Placement {
  Matrix first;
  Matrix second;
  std::string first_role;  // such as "gate of expert 3", for a matrix without a name
  std::string second_role;
  size_t offset;
};

struct Batch {
  Projection projection;
  std::vector<Placement> placements;
};

// It is prepared in parts: the routed experts and then the shared one, or a linear layer's only weight.
class Storage {
 public:
  Storage() = default;
  Storage(size_t bytes, int parts)
      : bytes_(bytes), prepared_(parts), missing_(parts), exact_matrices_(parts) {}

  [[nodiscard]] size_t bytes() const { return bytes_; }
  // Of each part's latest preparation, whoever owns the storage.
  [[nodiscard]] int64_t exact_matrices() const;

  // Each batch has one placement for each part from `first_part` on. All are checked before any is written.
  void prepare(const Backend& backend, const Target& target, int first_part, std::span<const Batch> batches,
               const Transfer& transfer);

  // The caller's storage or, for null, the layer's own. Null if that is incomplete.
  [[nodiscard]] const uint8_t* for_run(const void* given) const {
    if (given == nullptr) return missing_ == 0 ? own_.data() : nullptr;
    require_aligned("call.storage", given, kBufferAlignment);
    return static_cast<const uint8_t*>(given);
  }

  [[nodiscard]] int first_missing_part() const;

 private:
  uint8_t* destination(const Device& device, const Transfer& transfer);
  void mark(int first_part, size_t parts, bool prepared);

  size_t bytes_ = 0;
  Buffer own_;
  std::vector<bool> prepared_;
  int missing_ = 0;
  std::vector<int> exact_matrices_;
};

}  // namespace billfish::api
