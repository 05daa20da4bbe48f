// What the CPU's and the GPU's kernels share: the arithmetic of a row, and where its entry goes.
#pragma once

#include <cmath>

#include "core/dtype.hpp"
#include "ops/kv_cache/op.hpp"

namespace billfish::kv_cache {

inline constexpr int kRotary = Keys::kRotary;  // a head's last values, and the floats in a row of rotations
inline constexpr int kRotaryPairs = kRotary / 2;

BILLFISH_HOST_DEVICE const uint8_t* row_at(const void* rows, int64_t row, int64_t stride) {
  return static_cast<const uint8_t*>(rows) + row * stride;
}

BILLFISH_HOST_DEVICE float inverse_rms(float sum_of_squares, int size, float eps) {
  return 1 / sqrtf(sum_of_squares / static_cast<float>(size) + eps);
}

BILLFISH_HOST_DEVICE void rotate_pair(float& even, float& odd, float cosine, float sine) {
  const float turned = even * cosine - odd * sine;
  odd = even * sine + odd * cosine;
  even = turned;
}

// For a byte that scale_byte() gave.
BILLFISH_HOST_DEVICE float scale_of(uint8_t byte) { return float_from_bits(uint32_t{byte} << 23); }

// What each of the indexer's weights is multiplied by, beside its head's scale.
inline float index_weight_factor(int index_heads) {
  return static_cast<float>(1 / std::sqrt(double{IndexKeys::kSize} * index_heads));
}

// An entry's two parts. It converts to false if the cache has no such entry.
struct Destination {
  BILLFISH_HOST_DEVICE explicit operator bool() const { return values != nullptr; }

  uint8_t* values = nullptr;
  uint8_t* scales = nullptr;
};

template <typename Layout>
BILLFISH_HOST_DEVICE Destination destination_in(const billfish_paged_cache& cache, int page, int entry) {
  if (page < 0 || page >= cache.pages) return {};
  const Offsets offsets = Layout::offsets(page, entry, cache.page_entries, cache.page_stride);
  auto* data = static_cast<uint8_t*>(cache.data);
  return {data + offsets.values, data + offsets.scales};
}

BILLFISH_HOST_DEVICE Destination destination_of_slot(const billfish_paged_cache& cache, int slot) {
  if (slot < 0) return {};
  const auto page_entries = static_cast<int>(cache.page_entries);
  return destination_in<Keys>(cache, slot / page_entries, slot % page_entries);
}

// -1 if the table's row is too short.
BILLFISH_HOST_DEVICE int page_of_entry(const CompressParams& params, const billfish_paged_cache& cache,
                                       int sequence, int entry) {
  const int column = entry / static_cast<int>(cache.page_entries);
  if (column >= params.table_pages) return -1;
  return params.table[sequence * (params.table_stride / 4) + column];
}

}  // namespace billfish::kv_cache
