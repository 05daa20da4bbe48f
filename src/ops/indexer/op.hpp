// The logits by which sparse attention's indexer chooses keys: billfish_indexer_logits.
#pragma once

#include <billfish/direct.h>

#include "core/dtype.hpp"
#include "select/kernel.hpp"

namespace billfish {

// Checked, with no stride left at 0.
struct IndexerParams : billfish_indexer_call {
  static constexpr int kMaxHeads = 64;
  static constexpr int kMaxHeadSize = 128;
  static constexpr int kKeyTile = 16;  // a page has a multiple of these

  // The keys that exist and have a column, and the key of column 0.
  struct Span {
    int first;
    int end;
    int origin;
  };

  [[nodiscard]] BILLFISH_HOST_DEVICE Span span_of(int64_t query) const {
    const int64_t keys = page_keys * (table == nullptr ? 1 : table_pages);
    const int64_t start = starts == nullptr ? 0 : starts[query];
    const int64_t first = start < 0 ? 0 : (start < keys ? start : keys);
    const int64_t origin = from_start != 0 ? first : 0;
    int64_t end = ends[query] < keys ? ends[query] : keys;
    end = end < origin + columns ? end : origin + columns;
    return {static_cast<int>(first), static_cast<int>(end < first ? first : end), static_cast<int>(origin)};
  }

  // Where a key is: the offset of its page, which is negative if that does not exist, and its index there.
  struct KeyLocation {
    int64_t page_offset;
    int key;
  };

  // It may not exist.
  [[nodiscard]] BILLFISH_HOST_DEVICE int page_of(int query, int key) const {
    return table == nullptr
               ? 0
               : table[query / queries_per_row * (table_stride / 4) + key / static_cast<int>(page_keys)];
  }

  [[nodiscard]] BILLFISH_HOST_DEVICE KeyLocation locate_in(int page, int key) const {
    if (table == nullptr) return {0, key};
    return {page >= 0 && page < pages ? page * page_stride : -1, key % static_cast<int>(page_keys)};
  }

  [[nodiscard]] BILLFISH_HOST_DEVICE KeyLocation locate(int query, int key) const {
    return locate_in(page_of(query, key), key);
  }

  [[nodiscard]] BILLFISH_HOST_DEVICE const uint8_t* values_at(KeyLocation location) const {
    return static_cast<const uint8_t*>(key_values) + location.page_offset + int64_t{location.key} * head_size;
  }
  [[nodiscard]] BILLFISH_HOST_DEVICE const float& scale_at(KeyLocation location) const {
    return key_scales[location.page_offset / 4 + location.key];
  }

  [[nodiscard]] BILLFISH_HOST_DEVICE const uint8_t* head_of(int64_t query, int head) const {
    return static_cast<const uint8_t*>(query_values) + (query * heads + head) * head_size;
  }
  // In two steps, so that a kernel need not wait for the load.
  [[nodiscard]] BILLFISH_HOST_DEVICE uint32_t weight_bits(int64_t query, int head) const {
    const uint8_t* row = static_cast<const uint8_t*>(weights) + query * weights_stride;
    if (weights_dtype == BILLFISH_F32) return float_bits(reinterpret_cast<const float*>(row)[head]);
    return reinterpret_cast<const uint16_t*>(row)[head];
  }
  [[nodiscard]] BILLFISH_HOST_DEVICE float weight_from(uint32_t bits) const {
    return float_from_bits(weights_dtype == BILLFISH_F32 ? bits : bits << 16);
  }
  [[nodiscard]] BILLFISH_HOST_DEVICE float weight_of(int64_t query, int head) const {
    return weight_from(weight_bits(query, head));
  }

  [[nodiscard]] BILLFISH_HOST_DEVICE uint8_t* logits_of(int64_t query) const {
    return static_cast<uint8_t*>(logits) + query * logits_stride;
  }

  BILLFISH_HOST_DEVICE void store(int64_t query, int column, float logit) const {
    uint8_t* row = logits_of(query);
    if (logits_dtype == BILLFISH_F32) {
      reinterpret_cast<float*>(row)[column] = logit;
    } else {
      reinterpret_cast<uint16_t*>(row)[column] = float_to_bf16(logit);
    }
  }
};

namespace ops {
struct Indexer : select::Operation<IndexerParams> {
  static constexpr const char* kName = "indexer";
  static std::span<const select::Kernel<Indexer>> kernels();
  static void samples(select::Samples<Params>& samples);
};
}  // namespace ops

namespace reference {
struct Logit {
  double value;
  double size;  // the sum of the magnitudes of its terms
};

// For one query and one key, both in e4m3. The query has a head for each weight.
Logit indexer_logit(const uint8_t* query, std::span<const double> head_weights, std::span<const uint8_t> key,
                    double key_scale);
}  // namespace reference

namespace cpu {
void run_indexer(const IndexerParams& params);
}

namespace cuda::indexer {
void launch_indexer(const Stream& stream, size_t tile, const IndexerParams& params);
}

namespace cuda::sm90::indexer {
inline constexpr int kTileKeys = 64;
// For one page, or pages of whole tiles.
void launch_indexer(const Stream& stream, size_t tile, const IndexerParams& params);
}  // namespace cuda::sm90::indexer

}  // namespace billfish
