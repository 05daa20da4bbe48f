// The first bytes of each expert's prepared weights, or of a linear layer's. They say that the rest is
// prepared, for what, and what was done to it, wherever the caller moves it.
#pragma once

#include <array>
#include <vector>

#include "layer/backend.hpp"
#include "layer/limits.hpp"

namespace billfish::api {

using Record = billfish_record;

inline constexpr uint64_t kStampMark = 0xB1F15A7E5D0C93A6;  // no published tensor is likely to start so
inline constexpr size_t kStampBytes = kBufferAlignment;

struct Stamp {
  uint64_t mark;
  uint64_t layout;
  std::array<Record, 3> records;
  std::array<uint8_t, kStampBytes - 2 * sizeof(uint64_t) - 3 * sizeof(Record)> zeros;
};
static_assert(sizeof(Stamp) == kStampBytes);

// A hash of all that decides the meaning of these projections' prepared bytes.
uint64_t layout_hash(const Backend& backend, const Target& target, std::span<const Projection> projections);

// `address` is on `device`, which is current. Only reading synchronises the stream.
void write_stamps(const Device& device, uint8_t* address, size_t stride, std::span<const Stamp> stamps,
                  void* stream);
Stamp read_stamp(const Device& device, const uint8_t* address, void* stream);

// Throws if a checked matrix's values or scales are prepared weights.
void require_published(const Encoding& encoding, const Matrix& matrix, billfish_memory memory, void* stream);

}  // namespace billfish::api
