// What both main loops know of keys: which are a CTA's, where they lie, and how FP8 ones become bf16.
#pragma once

#include "cuda/pipeline/global.cuh"
#include "cuda/ptx/gather.cuh"
#include "cuda/ptx/math.cuh"
#include "ops/attention/op.hpp"

namespace billfish::cuda::attention {

struct Arguments {
  Params params;
  Partials partials;
  int splits;
  int head_tiles;
  int stage_bytes;  // of the narrow kernel, which depend on the caches' types
};

// What a CTA computes. Those that read the same keys are neighbours, so that L2 serves all but the first.
struct Work {
  __device__ __forceinline__ Work(const Arguments& arguments, int tile_heads) {
    const uint32_t part = blockIdx.x / arguments.head_tiles;
    row = static_cast<int>(part / arguments.splits);
    split = static_cast<int>(part % arguments.splits);
    first_head = static_cast<int>(blockIdx.x % arguments.head_tiles) * tile_heads;
  }

  int row;
  int split;
  int first_head;
};

// A key's offset in its cache. Until locate_keys() has finished, the words hold its intermediate results.
struct alignas(8) Location {
  [[nodiscard]] __device__ __forceinline__ bool is_present() const { return high >= 0; }
  [[nodiscard]] __device__ __forceinline__ int64_t offset() const {
    return static_cast<int64_t>(static_cast<uint64_t>(high) << 32 | static_cast<uint32_t>(low));
  }

  int32_t low;
  int32_t high;
};

// A batch of a CTA's keys. The pipeline drains between batches, so one holds V4-Flash's 128 + 512.
struct alignas(16) KeyList {
  static constexpr int kCapacity = 640;

  Location locations[kCapacity];
  Vector<2> scales[kCapacity];  // of FP8 keys
};

// A row's keys come in steps of kKeys: the first source's, and then the second's. No step has keys of both.
// The row's splits share the steps evenly, and each takes its own in batches. A batch counts its steps from
// 0.
template <int kKeys>
struct Batch {
  static constexpr int kMostSteps = KeyList::kCapacity / kKeys;

  __device__ __forceinline__ Batch(const Arguments& arguments, const Work& work, int number)
      : spans{arguments.params.sources[0].span_of(work.row), arguments.params.sources[1].span_of(work.row)},
        sequence(arguments.params.sequence_of(work.row)) {
    const uint32_t first_steps = ceil_div(static_cast<uint32_t>(spans[0].length), kKeys);
    const uint32_t row_steps = first_steps + ceil_div(static_cast<uint32_t>(spans[1].length), kKeys);
    const auto share = static_cast<int>(ceil_div(row_steps, arguments.splits));
    first = work.split * share + number * kMostSteps;
    const int left = min((work.split + 1) * share, static_cast<int>(row_steps)) - first;
    steps = max(min(left, kMostSteps), 0);
    is_last = left <= kMostSteps;
    second = static_cast<int>(first_steps) - first;
  }

  [[nodiscard]] __device__ __forceinline__ const Source& source_of(const Params& params, int step) const {
    return params.sources[step < second ? 0 : 1];
  }

  Source::Span spans[kMaxSources];
  int sequence;
  int first;  // which of the row's steps is step 0
  int steps;
  int second;  // the step at which the second source starts, which may be outside the batch
  bool is_last;
};

// Lists a batch's keys. Each needs up to three dependent reads: its index, its page and its scales. They go
// by cp.async, so all of a batch's are in flight at once and take no registers. It commits the scales as a
// group, and does not wait for them.
template <int kThreads, int kKeys>
__device__ __forceinline__ void locate_keys(const Params& params, int row, const Batch<kKeys>& batch,
                                            int thread, KeyList& list) {
  const auto for_each_key = [&](auto body) {
#pragma unroll 1
    for (uint32_t key = thread; key < static_cast<uint32_t>(batch.steps * kKeys); key += kThreads) {
      const auto step = static_cast<int>(key / kKeys);
      body(key, step, batch.source_of(params, step), list.locations[key]);
    }
  };
  for_each_key([&](uint32_t key, int step, const Source& source, Location& location) {
    const bool is_first = step < batch.second;
    const int place =
        (is_first ? batch.first + step : step - batch.second) * kKeys + static_cast<int>(key % kKeys);
    if (place >= (is_first ? batch.spans[0].length : batch.spans[1].length)) {
      location.low = -1;
    } else if (source.indices != nullptr) {
      ptx::cp_async_word(ptx::shared_address(&location.low), source.index_at(row, place));
    } else {
      location.low = (is_first ? batch.spans[0].first : batch.spans[1].first) + place;
    }
  });
  ptx::cp_async_wait_all();

  // From a number to a page, and an entry in it.
  for_each_key([&](uint32_t /*key*/, int /*step*/, const Source& source, Location& location) {
    if (location.low < 0) return;
    const auto number = static_cast<uint32_t>(location.low);
    const auto block = static_cast<int>(number / source.page_entries);
    location.high = static_cast<int>(number % source.page_entries);
    if (source.table == nullptr) {
      location.low = block;
    } else if (const int32_t* page = source.page_at(batch.sequence, block)) {
      ptx::cp_async_word(ptx::shared_address(&location.low), page);
    } else {
      location.low = -1;
    }
  });
  ptx::cp_async_wait_all();

  for_each_key([&](uint32_t key, int /*step*/, const Source& source, Location& location) {
    if (!source.has_page(location.low)) {
      location = {0, -1};
      list.scales[key] = {};
      return;
    }
    const kv_cache::Offsets offsets = source.offsets_of(location.low, location.high);
    location = {static_cast<int32_t>(offsets.values), static_cast<int32_t>(offsets.values >> 32)};
    if (source.is_fp8()) {
      ptx::cp_async_two_words(ptx::shared_address(&list.scales[key]),
                              static_cast<const uint8_t*>(source.cache) + offsets.scales);
    }
  });
  ptx::cp_async_commit();
}

// Widens kParts runs of e4m3 values to bf16 pairs, each run times its e8m0 scale. That is exact.
template <int kParts, int kWords>
__device__ __forceinline__ void dequantize(const uint32_t (&codes)[kParts][kWords],
                                           const uint32_t (&scales)[kParts],
                                           uint32_t (&pairs)[kParts][2 * kWords]) {
  // A code at the bottom of bf16's exponent is 2^-120 of its value. One factor makes up for that and applies
  // the scale, up to this scale. Only keys above 57344 need a second.
  constexpr uint32_t kLargestFolded = 134;
  constexpr int kExponentShift = 7;
  uint32_t largest = 0;
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const uint32_t factor = (min(scales[part], kLargestFolded) + 120) << kExponentShift;
    largest = max(largest, scales[part]);
#pragma unroll
    for (int i = 0; i < 2 * kWords; ++i) {
      const uint32_t extended = ptx::permute_bytes(codes[part][i / 2], 0, i % 2 == 0 ? 0x9180 : 0xB3A2);
      pairs[part][i] = ptx::scale_pair<BILLFISH_BF16, 0>(extended << 4 & 0x87F087F0U, factor);
    }
  }
  if (largest <= kLargestFolded) return;
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    constexpr uint32_t kNan = 0x7FFF;
    const uint32_t rest = (max(scales[part], kLargestFolded) - kLargestFolded + 127) << kExponentShift;
#pragma unroll
    for (uint32_t& pair : pairs[part])
      pair = ptx::scale_pair<BILLFISH_BF16, 0>(pair, scales[part] == kE8m0Nan ? kNan : rest);
  }
}

}  // namespace billfish::cuda::attention
