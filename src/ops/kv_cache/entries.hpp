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
  const float mean_square = sum_of_squares * (1 / static_cast<float>(size)) + eps;
#ifdef __CUDA_ARCH__
  return rsqrtf(mean_square);
#else
  return 1 / std::sqrt(mean_square);
#endif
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

// The page is not yet checked.
struct Place {
  int page = -1;
  uint32_t entry = 0;
};

BILLFISH_HOST_DEVICE Place place_of_slot(const billfish_paged_cache& cache, int slot) {
  if (slot < 0) return {};
  const auto page_entries = static_cast<uint32_t>(cache.page_entries);
  return {static_cast<int>(slot / page_entries), slot % page_entries};
}

BILLFISH_HOST_DEVICE Place place_of_entry(const CompressParams& params, const billfish_paged_cache& cache,
                                          int sequence, int entry) {
  const Place in_table = place_of_slot(cache, entry);
  if (in_table.page < 0 || in_table.page >= params.table_pages) return {};
  const auto* pages = reinterpret_cast<const int32_t*>(row_at(params.table, sequence, params.table_stride));
  return {pages[in_table.page], in_table.entry};
}

// An entry's two parts. It converts to false if the cache has no such page.
struct Destination {
  BILLFISH_HOST_DEVICE explicit operator bool() const { return values != nullptr; }

  uint8_t* values = nullptr;
  uint8_t* scales = nullptr;
};

template <typename Layout>
BILLFISH_HOST_DEVICE Destination destination_of(const billfish_paged_cache& cache, Place place) {
  if (place.page < 0 || place.page >= cache.pages) return {};
  const Offsets offsets = Layout::offsets(place.page, place.entry, cache.page_entries, cache.page_stride);
  auto* data = static_cast<uint8_t*>(cache.data);
  return {data + offsets.values, data + offsets.scales};
}

BILLFISH_HOST_DEVICE Destination destination_of_slot(const billfish_paged_cache& cache, int slot) {
  return destination_of<Keys>(cache, place_of_slot(cache, slot));
}

}  // namespace billfish::kv_cache
