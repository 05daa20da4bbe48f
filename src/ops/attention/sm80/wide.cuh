// The main loop for 64 heads, which are the MMA's rows. A step has 16 keys, in bf16 in shared memory.
//
// The queries take a quarter of an SM's registers and the outputs a half, so warps specialise:
// - Each of 4 logit warps has 16 whole queries. It takes their logits and softmax with no help from another
//   warp, and leaves the weights in shared memory.
// - Each of 8 value warps has 64 values of every head's output. They also copy the keys, and widen FP8 ones
//   in place.
// A scheduler gets one of the first kind and two of the second, so one's MMAs overlap another's other work.
//
// All twelve meet at one barrier in each iteration. In iteration i, step i + 2 starts its copy, step i + 1 is
// widened, step i gets its logits, step i - 1 its weights, and step i - 2 is multiplied by those. So there
// are five stages, and two buffers of weights. The softmax comes first in an iteration, while the value warps
// keep shared memory busy. Each batch of keys starts with two more barriers: after their locations, and after
// their scales.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "ops/attention/sm80/softmax.cuh"

namespace billfish::cuda::attention::wide {

inline constexpr int kHeads = kTiles.back().heads;
inline constexpr int kKeys = kTiles.back().keys;
inline constexpr int kStages = kTiles.back().stages;
// In steps, from the one that gets its logits.
inline constexpr int kBehind = 2;                     // the one that is multiplied by its weights
inline constexpr int kAhead = kStages - 1 - kBehind;  // the one whose copy starts
inline constexpr int kLogitWarps = kHeads / 16;
inline constexpr int kValueWarps = 8;
inline constexpr int kWarpValues = kHeadSize / kValueWarps;
inline constexpr int kThreads = (kLogitWarps + kValueWarps) * kWarp;

// So that one chunk of eight keys covers every bank.
inline constexpr int kKeyPitch = kHeadBytes + kChunkBytes;

// A value warp's results pass through shared memory, half at a time, so that its stores are coalesced.
inline constexpr int kStagedHeads = kHeads / 2;
using Results = float[kStagedHeads][kWarpValues + 8];

// What the logit warps hand over.
struct Weights {
  Vector<4> fragments[kLogitWarps * kWarp];
  Floats<2> factors[kLogitWarps * 8];  // for the numerators of heads g and g + 8. They are nearly always 1.
};

struct SharedStorage {
  union {
    alignas(kSwizzleBytes) uint8_t stages[kStages][kKeys][kKeyPitch];
    Results results[kValueWarps];
  };
  KeyList list;
  Weights weights[2];
  int batch_steps;
  bool is_last_batch;
};

// The roles run different code, in which __syncthreads() may not be.
__device__ __forceinline__ void meet() { ptx::named_barrier_sync(1, kThreads); }

__device__ __forceinline__ int next_slot(int slot, int distance) {
  return slot + distance < kStages ? slot + distance : slot + distance - kStages;
}

// What a lane gives ldmatrix for the first 16 values of a stage's rows: matrices 1 and 3 are rows 8 to 15,
// and matrices 2 and 3 are values 8 to 15.
__device__ __forceinline__ uint32_t matrix_row(const SharedStorage& shared, int slot) {
  return ptx::shared_address(shared.stages[slot][lane_index() % 16]) + lane_index() / 16 * kChunkBytes;
}

class LogitWarp {
 public:
  __device__ __forceinline__ LogitWarp(const Arguments& arguments, int warp)
      : arguments_(arguments), warp_(warp) {}

  __device__ __forceinline__ void run() {
    copy_queries();
    ptx::cp_async_wait_all();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kDepthSteps; ++i)
      ptx::ldmatrix_x4(queries_[i], matrix_row(shared_, warp_) + i * 2 * kChunkBytes);
    for (bool is_last = false; !is_last;) {
      meet();
      is_last = uniform(shared_.is_last_batch ? 1 : 0) != 0;
      take_batch(uniform(shared_.batch_steps));
    }
    const Work work(arguments_, kHeads);
    const int head = work.first_head + 16 * warp_ + lane_ / 4;
    const bool stores = lane_ % 4 == 0;
    const Floats<2> factors{softmax_.finish(0, arguments_, work, head, stores),
                            softmax_.finish(1, arguments_, work, head + 8, stores)};
    if (stores) shared_.weights[0].factors[thread_index() / 4] = factors;
    meet();
  }

 private:
  static constexpr int kDepthSteps = kHeadSize / 16;

  // For two sets of eight keys. Element i is of the lane's head i / 2. With more accumulators than these,
  // ptxas would have no registers left to load ahead.
  using Logits = float[2][4];

  // They pass through a stage, while the value warps locate the first keys.
  __device__ __forceinline__ void copy_queries() const {
    const Work work(arguments_, kHeads);
    const Params& params = arguments_.params;
#pragma unroll 4
    for (int head = 0; head < 16; ++head) {
      const uint8_t* query =
          params.query_at(work.row, min(work.first_head + 16 * warp_ + head, params.heads - 1));
#pragma unroll
      for (int pass = 0; pass < 2; ++pass) {
        const int byte = (pass * kWarp + lane_) * kChunkBytes;
        ptx::cp_async(ptx::shared_address(&shared_.stages[warp_][head][byte]), query + byte);
      }
    }
  }

  __device__ __forceinline__ void take_batch(int steps) {
    meet();
    meet();  // iteration -1
#pragma unroll 1
    for (int step = 0, slot = 0; step < steps; ++step, slot = next_slot(slot, 1)) {
      Logits logits = {};
      multiply(first_keys_ + slot * sizeof(shared_.stages[0]), logits);
      scale_and_mask(locations_ + step * sizeof(Location[kKeys]), logits);
      meet();
      weigh(logits, shared_.weights[step % 2]);
    }
    meet();
    meet();  // the last step's values
  }

  __device__ __forceinline__ void multiply(uint32_t keys, Logits& logits) const {
#pragma unroll
    for (int i = 0; i < kDepthSteps; ++i) {
      uint32_t pairs[4];
      ptx::ldmatrix_x4(pairs, keys + i * 2 * kChunkBytes);
      ptx::mma<BILLFISH_BF16>(logits[0], queries_[i], pairs[0], pairs[1]);
      ptx::mma<BILLFISH_BF16>(logits[1], queries_[i], pairs[2], pairs[3]);
    }
  }

  // `locations` is the high word of the lane's first key's.
  __device__ __forceinline__ void scale_and_mask(uint32_t locations, Logits& logits) const {
#pragma unroll
    for (int key = 0; key < 4; ++key) {
      uint32_t high[1];
      ptx::load_shared(high, locations + (key / 2 * 8 + key % 2) * sizeof(Location));
#pragma unroll
      for (int head = 0; head < 2; ++head) {
        float& logit = logits[key / 2][2 * head + key % 2];
        logit = Location{.high = static_cast<int32_t>(high[0])}.is_present() ? logit * arguments_.scale
                                                                             : -INFINITY;
      }
    }
  }

  __device__ __forceinline__ void weigh(const Logits& logits, Weights& weights) {
#pragma unroll
    for (int i = 0; i < 8; ++i) softmax_.note(i % 4 / 2, logits[i / 4][i % 4]);
    Floats<2> factors{1, 1};
    if (softmax_.is_behind()) factors = {softmax_.catch_up(0), softmax_.catch_up(1)};
    if (thread_ % 4 == 0) weights.factors[thread_ / 4] = factors;
    Vector<4> fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float first = softmax_.weigh(i % 2, logits[i / 2][i % 2 * 2]);
      const float second = softmax_.weigh(i % 2, logits[i / 2][i % 2 * 2 + 1]);
      fragment.word[i] = ptx::round_to_pair<BILLFISH_BF16>(first, second);
    }
    weights.fragments[thread_] = fragment;
  }

  const Arguments& arguments_;

  SharedStorage& shared_ = ptx::shared_storage<SharedStorage>();
  const int warp_;
  const int lane_ = lane_index();
  // Any register that the loop keeps is one that ptxas cannot load ahead into. These are opaque, or it would
  // keep their terms. Matrices 0 and 1 are keys 0 to 7, since an MMA takes them in neighbouring registers.
  const uint32_t first_keys_ = ptx::opaque(
      ptx::shared_address(shared_.stages[0][lane_ / 16 * 8 + lane_ % 8]) + lane_ / 8 % 2 * kChunkBytes);
  const uint32_t locations_ = ptx::opaque(ptx::shared_address(&shared_.list.locations[lane_ % 4 * 2].high));
  const uint32_t thread_ = ptx::opaque(thread_index());
  uint32_t queries_[kDepthSteps][4];
  LaneSoftmax<1, 2> softmax_;
};

// Half a warp copies a key, and widens it.
class ValueWarp {
 public:
  __device__ __forceinline__ ValueWarp(const Arguments& arguments, int warp)
      : arguments_(arguments), warp_(warp) {}

  __device__ __forceinline__ void run() {
    const Params& params = arguments_.params;
    for (int number = 0;; ++number) {
      const Work work(arguments_, kHeads);
      const Batch<kKeys> batch(arguments_, work, number);
      const auto refill = [&](int step, int slot) {
        if (step < batch.steps) copy_key(batch.is_fp8(params, step), step, slot);
        ptx::cp_async_commit();
      };
      if (warp_ == 0 && lane_ == 0) {
        shared_.batch_steps = batch.steps;
        shared_.is_last_batch = batch.is_last;
      }
      locate_keys<kValueWarps * kWarp>(arguments_, work.row, batch, warp_ * kWarp + lane_, shared_.list);
      meet();
#pragma unroll 1
      for (int step = 0; step < kAhead - 1; ++step) refill(step, step);
      ptx::cp_async_wait<kAhead - 1>();
      meet();

#pragma unroll 1
      for (int step = -1, slot = kStages - 1; step < batch.steps + kBehind;
           ++step, slot = next_slot(slot, 1)) {
        refill(step + kAhead, next_slot(slot, kAhead));
        if (step >= kBehind)
          accumulate(shared_.weights[(step - kBehind) & 1], next_slot(slot, kStages - kBehind));
        ptx::cp_async_wait<kAhead - 1>();
        if (step + 1 < batch.steps && batch.is_fp8(params, step + 1)) widen_key(step + 1, next_slot(slot, 1));
        meet();
      }
      if (batch.is_last) break;
    }
    meet();
    store_results();
  }

 private:
  static constexpr int kKeyLanes = kWarp / 2;
  static constexpr int kPasses = kHeadBytes / (kKeyLanes * kChunkBytes);
  // An FP8 key is copied to the end of its row, where its rotary values belong.
  static constexpr int kFp8Start = kHeadBytes - kv_cache::Keys::kValueBytes;

  [[nodiscard]] __device__ __forceinline__ int own_key() const { return 2 * warp_ + lane_ / kKeyLanes; }

  __device__ __forceinline__ void copy_key(bool is_fp8, int step, int slot) const {
    const Location location = shared_.list.locations[step * kKeys + own_key()];
    const int own_byte = lane_ % kKeyLanes * kChunkBytes;
    const int start = (is_fp8 ? kFp8Start : 0) + own_byte;
    const uint32_t to = ptx::shared_address(shared_.stages[slot][own_key()]) + start;
#pragma unroll
    for (int byte = 0; byte < kHeadBytes; byte += kKeyLanes * kChunkBytes) {
      if (byte < 2 * kKeyLanes * kChunkBytes || start + byte < kHeadBytes)
        ptx::cp_async_or_zeros(to + byte, location.address(), own_byte + byte);
    }
  }

  // In each pass a lane turns eight codes into a chunk. In the last, half of the lanes have no codes.
  __device__ __forceinline__ void widen_key(int step, int slot) const {
    constexpr int kCodes = 8;
    const int chunk = lane_ % kKeyLanes;
    uint8_t* key = shared_.stages[slot][own_key()];
    const auto* scale_bytes =
        reinterpret_cast<const uint8_t*>(&shared_.list.scales[step * kKeys + own_key()]);
    uint32_t codes[kPasses][2];
    uint32_t scales[kPasses];
    __syncwarp();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int value = (pass * kKeyLanes + chunk) * kCodes;
      ptx::load_shared(codes[pass], ptx::shared_address(key) + kFp8Start + value);
      scales[pass] = scale_bytes[min(value / kv_cache::Keys::kGroup, kv_cache::Keys::kGroups - 1)];
    }
    __syncwarp();
    uint32_t pairs[kPasses][4];
    dequantize<false>(codes, scales, pairs);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int value = (pass * kKeyLanes + chunk) * kCodes;
      if (pass < kPasses - 1 || value < kFirstRotary)
        Vector<4>{pairs[pass][0], pairs[pass][1], pairs[pass][2], pairs[pass][3]}.store(
            key + value * sizeof(uint16_t));
    }
  }

  __device__ __forceinline__ void accumulate(const Weights& weights, int slot) {
    const Floats<2> factors = weights.factors[lane_];
    const uint32_t keys = matrix_row(shared_, slot) + warp_ * kWarpValues * 2;
    uint32_t values[kWarpValues / 16][4];
#pragma unroll
    for (int i = 0; i < kWarpValues / 16; ++i) ptx::ldmatrix_x4_trans(values[i], keys + i * 2 * kChunkBytes);
    const uint32_t rescales = __ballot_sync(kAllLanes, factors.at[0] != 1 || factors.at[1] != 1);
    if (rescales != 0) {
#pragma unroll
      for (int tile = 0; tile < kLogitWarps; ++tile) {
        if ((rescales >> 8 * tile & 0xFF) != 0) rescale(tile, weights);
      }
    }
#pragma unroll
    for (int tile = 0; tile < kLogitWarps; ++tile) {
      const Vector<4> fragment = weights.fragments[tile * kWarp + lane_];
#pragma unroll
      for (int i = 0; i < kWarpValues / 8; ++i)
        ptx::mma<BILLFISH_BF16>(numerators_[tile][i], fragment.word, values[i / 2][i % 2 * 2],
                                values[i / 2][i % 2 * 2 + 1]);
    }
  }

  __device__ __forceinline__ void rescale(int tile, const Weights& weights) {
    const Floats<2> factors = weights.factors[8 * tile + lane_ / 4];
#pragma unroll
    for (auto& fragment : numerators_[tile]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment[i] *= factors.at[i / 2];
    }
  }

  __device__ __forceinline__ void store_results() {
    const Work work(arguments_, kHeads);
    constexpr int kHeadLanes = kWarpValues / 4;
    Results& results = shared_.results[warp_];
    const int value = lane_ % kHeadLanes * 4;
#pragma unroll
    for (int tile = 0; tile < kLogitWarps; ++tile) {
      rescale(tile, shared_.weights[0]);
#pragma unroll
      for (int i = 0; i < kWarpValues / 4; ++i) {
        const float* pair = &numerators_[tile][i / 2][i % 2 * 2];
        *reinterpret_cast<Floats<2>*>(
            &results[16 * tile % kStagedHeads + i % 2 * 8 + lane_ / 4][i / 2 * 8 + lane_ % 4 * 2]) = {
            pair[0], pair[1]};
      }
      if (16 * (tile + 1) % kStagedHeads != 0) continue;
      __syncwarp();
      const int first_head = work.first_head + 16 * (tile + 1) - kStagedHeads;
      const int heads = min(arguments_.params.heads - first_head, kStagedHeads);
      with_columns<4>(arguments_, work, [&](auto columns_from) {
        const auto columns = columns_from(warp_ * kWarpValues + value);
#pragma unroll 4
        for (int head = lane_ / kHeadLanes; head < heads; head += kWarp / kHeadLanes)
          columns.store(first_head + head, *reinterpret_cast<const Floats<4>*>(&results[head][value]));
      });
      __syncwarp();
    }
  }

  const Arguments& arguments_;

  SharedStorage& shared_ = ptx::shared_storage<SharedStorage>();
  const int warp_;
  const int lane_ = lane_index();
  float numerators_[kLogitWarps][kWarpValues / 8][4] = {};
};

static __global__ __launch_bounds__(kThreads,
                                    1) void wide_kernel(const __grid_constant__ Arguments arguments) {
  const int warp = warp_index();
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (warp < kLogitWarps) {
    LogitWarp(arguments, warp).run();
  } else {
    ValueWarp(arguments, warp - kLogitWarps).run();
  }
}

}  // namespace billfish::cuda::attention::wide
