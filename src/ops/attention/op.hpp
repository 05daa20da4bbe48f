// Attention to listed or consecutive entries of up to two caches: billfish_sparse_attention.
#pragma once

#include <billfish/attention.h>

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <vector>

#include "formats/kv_cache.hpp"
#include "select/kernel.hpp"

namespace billfish {
namespace attention {

inline constexpr int kHeadSize = kv_cache::Keys::kSize;
inline constexpr int kHeadBytes = kHeadSize * 2;
inline constexpr int kFirstRotary = kv_cache::Keys::kQuantized;
inline constexpr int kAngles = kv_cache::Keys::kRotary / 2;
inline constexpr int kMaxSources = 2;
inline constexpr int kMaxSplits = 32;
inline constexpr float kLog2E = 1.44269504F;

// Checked, with no stride left at 0. One that the call lacks is all zeros, and has no keys.
struct Source : billfish_keys {
  // A row's keys are at places 0 to `length`. Without indices, place 0 has the number `first`.
  struct Span {
    int first;
    int length;
  };

  [[nodiscard]] BILLFISH_HOST_DEVICE bool is_fp8() const { return dtype == BILLFISH_E4M3; }

  [[nodiscard]] int64_t page_bytes() const {
    return int64_t{page_entries} * (is_fp8() ? kv_cache::Keys::kEntryBytes : kHeadBytes);
  }

  // The most keys that a row can have.
  [[nodiscard]] int most_keys() const {
    const int64_t count =
        indices != nullptr ? width : (table != nullptr ? table_blocks : pages) * page_entries;
    return static_cast<int>(std::min<int64_t>(count, INT32_MAX));
  }

  // Reading is apart from clamping, so that a kernel can have both sources' reads in flight at once.
  [[nodiscard]] BILLFISH_HOST_DEVICE Span stated_span(int64_t row) const {
    return {starts == nullptr ? 0 : starts[row], lengths == nullptr ? INT32_MAX : lengths[row]};
  }

  // The part of it that is from 0 to `most`.
  static BILLFISH_HOST_DEVICE Span clamped(Span stated, int most) {
    const int first = std::clamp(stated.first, 0, most);
    const int length = std::max(stated.length, 0) + std::min(stated.first, 0);
    return {first, std::clamp(length, 0, most - first)};
  }

  [[nodiscard]] Span span_of(int64_t row) const { return clamped(stated_span(row), most_keys()); }

  [[nodiscard]] BILLFISH_HOST_DEVICE const int32_t* index_at(int64_t row, int64_t place) const {
    return indices + row * (indices_stride >> 2) + place;
  }

  // Null if the table has no such block.
  [[nodiscard]] BILLFISH_HOST_DEVICE const int32_t* page_at(int sequence, int block) const {
    if (sequence < 0 || sequence >= table_sequences || block < 0 || block >= table_blocks) return nullptr;
    return table + sequence * (table_stride >> 2) + block;
  }

  [[nodiscard]] BILLFISH_HOST_DEVICE bool has_page(int page) const { return page >= 0 && page < pages; }

  [[nodiscard]] BILLFISH_HOST_DEVICE kv_cache::Offsets offsets_of(int page, int entry) const {
    if (is_fp8()) return kv_cache::Keys::offsets(page, entry, page_entries, page_stride);
    return {page * page_stride + int64_t{entry} * kHeadBytes, 0};
  }
};

// An online softmax over some of a head's keys. Logits are in units of log 2.
struct alignas(16) Softmax {
  float base = -FLT_MAX;  // subtracted from each logit. It is finite, so that -inf minus it is no NaN.
  float sum = 0;          // of 2^(logit - base)
  float maximum = -INFINITY;
};

// Where the splits of a row's keys leave their results: [rows, heads, splits] of each.
struct Partials {
  float* values;  // kHeadSize numerators each
  Softmax* softmaxes;
};

// Checked, with no stride left at 0.
struct Params : billfish_sparse_attention_call {
  Source sources[kMaxSources];

  [[nodiscard]] int64_t most_keys() const { return int64_t{sources[0].most_keys()} + sources[1].most_keys(); }

  [[nodiscard]] bool has_bf16() const {
    return sources[0].dtype == BILLFISH_BF16 || sources[1].dtype == BILLFISH_BF16;
  }

  // No planner goes beyond this, so it sizes the workspace.
  [[nodiscard]] int most_splits() const {
    constexpr int64_t kLeastKeys = 32;
    constexpr int64_t kMostPartials = 12288;  // 64 heads on each of 192 multiprocessors
    if (splits > 0) return splits;
    const int64_t useful = std::min(ceil_div(most_keys(), kLeastKeys), kMostPartials / (rows * heads));
    return static_cast<int>(std::clamp<int64_t>(useful, 1, kMaxSplits));
  }

  [[nodiscard]] size_t partials_bytes(int count) const {
    return count == 1 ? 0 : rows * heads * count * (kHeadSize * sizeof(float) + sizeof(Softmax));
  }

  [[nodiscard]] Partials partials(int count) const {
    if (count == 1) return {};
    auto* values = static_cast<float*>(workspace);
    return {values, reinterpret_cast<Softmax*>(values + rows * heads * count * kHeadSize)};
  }

  [[nodiscard]] BILLFISH_HOST_DEVICE int sequence_of(int row) const {
    return sequences == nullptr ? row : sequences[row];
  }

  [[nodiscard]] BILLFISH_HOST_DEVICE const uint8_t* query_at(int64_t row, int head) const {
    return static_cast<const uint8_t*>(queries) + row * queries_stride + int64_t{head} * kHeadBytes;
  }

  [[nodiscard]] BILLFISH_HOST_DEVICE uint8_t* output_at(int64_t row, int head) const {
    return static_cast<uint8_t*>(output) + row * output_stride + int64_t{head} * kHeadBytes;
  }

  [[nodiscard]] BILLFISH_HOST_DEVICE float sink_of(int head) const {
    return sinks == nullptr ? -INFINITY : sinks[head];
  }

  // What a head's numerators are divided by, once its softmax has all of its keys.
  static BILLFISH_HOST_DEVICE float denominator(const Softmax& softmax, float sink) {
    return softmax.sum == 0 ? INFINITY : softmax.sum + exp2f(sink * kLog2E - softmax.base);
  }

  BILLFISH_HOST_DEVICE void store_statistics(int64_t row, int head, const Softmax& softmax) const {
    constexpr float kLn2 = 0.693147181F;
    if (lse != nullptr)
      lse[row * heads + head] = softmax.sum == 0 ? INFINITY : (softmax.base + log2f(softmax.sum)) * kLn2;
    if (max_logits != nullptr) max_logits[row * heads + head] = softmax.maximum * kLn2;
  }

  // The angle of a pair of a head's values.
  struct Rotation {
    float cosine = 1;
    float sine = 0;

    BILLFISH_HOST_DEVICE void turn_back(float& first, float& second) const {
      const float turned = first * cosine + second * sine;
      second = second * cosine - first * sine;
      first = turned;
    }
  };

  [[nodiscard]] BILLFISH_HOST_DEVICE bool is_rotated(int value) const {
    return rotations != nullptr && value >= kFirstRotary;
  }

  [[nodiscard]] BILLFISH_HOST_DEVICE Rotation rotation_of(int64_t row, int value) const {
    const float* cosine = rotations + row * (rotations_stride >> 2) + (value - kFirstRotary) / 2;
    return {cosine[0], cosine[kAngles]};
  }
};

}  // namespace attention

namespace ops {
struct SparseAttention : select::Operation<attention::Params> {
  static constexpr const char* kName = "sparse_attention";
  static std::span<const select::Kernel<SparseAttention>> kernels();
  static void samples(select::Samples<Params>& samples);
};

}  // namespace ops

namespace reference {

struct Attention {
  std::vector<double> output;     // [rows, heads, 512]
  std::vector<double> tolerance;  // for each of those: what the roundings that attention.h allows can add
  std::vector<double> lse;        // [rows, heads], as are the next two
  std::vector<double> max_logits;
  std::vector<double> logit_tolerance;
};

// The answer to a valid call on host memory. It writes none of the call's outputs.
Attention sparse_attention(const billfish_sparse_attention_call& call);

}  // namespace reference

namespace cpu {
int attention_splits(const attention::Params& params);
void run_attention(const attention::Params& params);
}  // namespace cpu

namespace cuda::attention {

using namespace billfish::attention;  // NOLINT(google-build-using-namespace): the same op

struct TileShape {
  const char* name;
  int heads;   // of a CTA
  int keys;    // in a step of its main loop
  int stages;  // steps that shared memory holds
  int blocks;  // CTAs that an SM's registers hold
};

// The last is wide.cuh's, and the others are narrow.cuh's.
inline constexpr std::array kTiles{TileShape{"sm80/8x32", 8, 32, 2, 3}, TileShape{"sm80/8x16", 8, 16, 3, 4},
                                   TileShape{"sm80/16x32", 16, 32, 2, 2},

                                   TileShape{"sm80/64x16", 64, 16, 5, 1}};

// How many CTAs share the keys of a row's tile of heads.
int plan_splits(const Device& device, size_t tile, const Params& params);

void launch_attention(const Stream& stream, size_t tile, const Params& params);

}  // namespace cuda::attention
}  // namespace billfish
