// What both main loops know of keys: which are a CTA's, where they lie, and how FP8 ones become bf16.
#pragma once

#include "cuda/pipeline/global.cuh"
#include "cuda/ptx/gather.cuh"
#include "cuda/ptx/math.cuh"
#include "ops/attention/op.hpp"

namespace billfish::cuda::attention {

// Divides numbers below 2^31 by a multiplication and a shift. With few keys, the time of a call is mostly the
// latency of its set-up, in which each division would be twenty dependent instructions.
class IndexDivisor {
 public:
  IndexDivisor() = default;
  explicit IndexDivisor(int value) : value_(value) {
    while ((uint64_t{1} << (shift_ - 31)) < static_cast<uint64_t>(value)) ++shift_;
    multiplier_ = static_cast<uint32_t>(ceil_div(uint64_t{1} << shift_, value));
  }

  [[nodiscard]] BILLFISH_HOST_DEVICE int value() const { return value_; }
  [[nodiscard]] __device__ __forceinline__ int quotient(int number) const {
    return static_cast<int>(uint64_t{static_cast<uint32_t>(number)} * multiplier_ >> shift_);
  }
  [[nodiscard]] __device__ __forceinline__ int remainder(int number) const {
    return number - quotient(number) * value_;
  }

 private:
  int value_ = 0;
  uint32_t multiplier_ = 0;
  int shift_ = 31;
};

struct Arguments {
  Params params;
  Partials partials;
  IndexDivisor splits;
  IndexDivisor head_tiles;
  IndexDivisor heads;
  IndexDivisor page_entries[kMaxSources];
  int most_keys[kMaxSources];
  float scale;      // for logits in units of log 2
  int stage_bytes;  // of the narrow kernel, which depend on the caches' types
};

// What a CTA computes. Those that read the same keys are neighbours, so that L2 serves all but the first.
//
// The main loops have no registers to spare, so it is made anew for each use. The shuffle stops the compiler
// from keeping an earlier one.
struct Work {
  __device__ __forceinline__ Work(const Arguments& arguments, int tile_heads) {
    const int block = uniform(block_index());
    const int part = arguments.head_tiles.quotient(block);
    row = arguments.splits.quotient(part);
    split = arguments.splits.remainder(part);
    first_head = arguments.head_tiles.remainder(block) * tile_heads;
  }

  int row;
  int split;
  int first_head;
};

// A key's address, which is negative if it is absent. Until locate_keys() has finished, the words hold its
// intermediate results.
struct alignas(8) Location {
  [[nodiscard]] __device__ __forceinline__ bool is_present() const { return high >= 0; }
  [[nodiscard]] __device__ __forceinline__ int64_t address() const {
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
// The row's splits share the steps evenly, and each takes its own in batches. Its steps count from 0.
template <int kKeys>
struct Batch {
  static constexpr int kMostSteps = KeyList::kCapacity / kKeys;

  __device__ __forceinline__ Batch(const Arguments& arguments, const Work& work, int number)
      : spans{arguments.params.sources[0].stated_span(work.row),
              arguments.params.sources[1].stated_span(work.row)},
        sequence(arguments.params.sequence_of(work.row)) {
#pragma unroll
    for (int i = 0; i < kMaxSources; ++i) spans[i] = Source::clamped(spans[i], arguments.most_keys[i]);
    const uint32_t first_steps = ceil_div(static_cast<uint32_t>(spans[0].length), kKeys);
    const uint32_t row_steps = first_steps + ceil_div(static_cast<uint32_t>(spans[1].length), kKeys);
    const int share = arguments.splits.quotient(static_cast<int>(row_steps) + arguments.splits.value() - 1);
    first = work.split * share + number * kMostSteps;
    const int left = min((work.split + 1) * share, static_cast<int>(row_steps)) - first;
    steps = max(min(left, kMostSteps), 0);
    is_last = left <= kMostSteps;
    second = static_cast<int>(first_steps) - first;
  }

  [[nodiscard]] __device__ __forceinline__ bool is_fp8(const Params& params, int step) const {
    return step < second ? params.sources[0].is_fp8() : params.sources[1].is_fp8();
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
__device__ __forceinline__ void locate_keys(const Arguments& arguments, int row, const Batch<kKeys>& batch,
                                            int thread, KeyList& list) {
  const int end = batch.steps * kKeys;
  const int boundary = min(max(batch.second, 0), batch.steps) * kKeys;
  // Calls `body` with each source that has keys here, and this thread's range of them.
  const auto for_each_source = [&](auto body) {
#pragma unroll 1
    for (int i = boundary > 0 ? 0 : 1; i < (boundary < end ? 2 : 1); ++i)
      body(i, arguments.params.sources[i], (i == 0 ? 0 : boundary) + thread, i == 0 ? boundary : end);
  };

  for_each_source([&](int i, const Source& source, int key, int last) {
    const int first_place = (i == 0 ? batch.first : -batch.second) * kKeys;
    const Source::Span span{i == 0 ? batch.spans[0].first : batch.spans[1].first,
                            i == 0 ? batch.spans[0].length : batch.spans[1].length};
    const int32_t* indices = source.indices == nullptr ? nullptr : source.index_at(row, 0);
#pragma unroll 1
    for (; key < last; key += kThreads) {
      const int place = first_place + key;
      int32_t& number = list.locations[key].low;
      if (indices != nullptr && place < span.length) {
        ptx::cp_async_word(ptx::shared_address(&number), indices + place);
      } else {
        number = place < span.length ? span.first + place : -1;
      }
    }
  });
  ptx::cp_async_wait_all();

  // With a table, a number becomes a page and an entry in it.
  for_each_source([&](int i, const Source& source, int key, int last) {
    if (source.table == nullptr) return;
    const IndexDivisor entries = arguments.page_entries[i];
#pragma unroll 1
    for (; key < last; key += kThreads) {
      Location& location = list.locations[key];
      const int number = max(location.low, 0);
      const int32_t* page =
          location.low < 0 ? nullptr : source.page_at(batch.sequence, entries.quotient(number));
      location.high = entries.remainder(number);
      if (page != nullptr) {
        ptx::cp_async_word(ptx::shared_address(&location.low), page);
      } else {
        location.low = -1;
      }
    }
  });
  ptx::cp_async_wait_all();

  for_each_source([&](int i, const Source& source, int key, int last) {
    const IndexDivisor entries = arguments.page_entries[i];
    const auto* cache = static_cast<const uint8_t*>(source.cache);
#pragma unroll 1
    for (; key < last; key += kThreads) {
      Location& location = list.locations[key];
      int page = location.low;
      int entry = location.high;
      if (source.table == nullptr && page >= 0) {
        entry = entries.remainder(page);
        page = entries.quotient(page);
      }
      if (!source.has_page(page)) {
        location = {0, -1};
        list.scales[key] = {};
        continue;
      }
      const kv_cache::Offsets offsets = source.offsets_of(page, entry);
      const auto address = reinterpret_cast<int64_t>(cache + offsets.values);
      location = {static_cast<int32_t>(address), static_cast<int32_t>(address >> 32)};
      if (source.is_fp8())
        ptx::cp_async_two_words(ptx::shared_address(&list.scales[key]), cache + offsets.scales);
    }
  });
  ptx::cp_async_commit();
}

// Widens kParts runs of e4m3 values to bf16 pairs, each run times its e8m0 scale. That is exact. Pair i has
// values 2 i and 2 i + 1, or with kZipped, value i of each half of the run.
template <bool kZipped, int kParts, int kWords>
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
      // Two codes, each sign-extended to 16 bits.
      const uint32_t extended = kZipped
                                    ? ptx::permute_bytes(codes[part][i / 4], codes[part][kWords / 2 + i / 4],
                                                         0xC480 + i % 4 * 0x1111)
                                    : ptx::permute_bytes(codes[part][i / 2], 0, i % 2 == 0 ? 0x9180 : 0xB3A2);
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
