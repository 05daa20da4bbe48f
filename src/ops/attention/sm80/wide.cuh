// The main loop for 64 heads, which are the MMA's rows. A step has 16 keys, in bf16 in shared memory.
//
// The queries take a quarter of an SM's registers and the outputs a half, so warps specialise:
//   4 logit warps   Each has 16 whole queries. It takes their logits and softmax with no help from another
//   warp,
//                   and leaves the weights in shared memory.
//   8 value warps   Each has 64 values of every head's output. They also copy the keys, and widen FP8 ones in
//   place.
// Each scheduler gets one of the first kind and two of the second, so one's MMAs overlap another's other
// work.
//
// All twelve meet at one barrier in each iteration. In iteration i, step i + 3 starts its copy, step i + 1 is
// widened, step i gets its weights, and step i - 1 is multiplied by them. So there are five stages, and two
// buffers of weights. Each batch of keys starts with two more barriers: after their locations, and after
// their scales.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "ops/attention/sm80/softmax.cuh"

namespace billfish::cuda::attention::wide {

inline constexpr int kHeads = kTiles.back().heads;
inline constexpr int kKeys = kTiles.back().keys;
inline constexpr int kStages = kTiles.back().stages;
inline constexpr int kAhead =
    kStages - 2;  // steps from the one that gets weights to the one whose copy starts
inline constexpr int kLogitWarps = kHeads / 16;
inline constexpr int kValueWarps = 8;
inline constexpr int kWarpValues = kHeadSize / kValueWarps;
inline constexpr int kThreads = (kLogitWarps + kValueWarps) * kWarp;

inline constexpr int kKeyPitch =
    kHeadBytes + kChunkBytes;  // so that one chunk of eight keys covers every bank

using Results = StagedResults<16, kWarpValues, 8>;

// What the logit warps hand over.
struct Weights {
  Vector<4> fragments[kLogitWarps][kWarp];
  Vector<kLogitWarps> rescales;     // whether each warp has left factors
  Floats2 factors[kLogitWarps][8];  // for the numerators of heads g and g + 8
};

struct SharedStorage {
  union {
    alignas(kSwizzleBytes) uint8_t stages[kStages][kKeys][kKeyPitch];
    Results results[kValueWarps];
  };
  KeyList list;
  Weights weights[2];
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
  __device__ __forceinline__ LogitWarp(const Arguments& arguments, const Work& work, int warp)
      : arguments_(arguments), work_(work), warp_(warp) {}

  __device__ __forceinline__ void run() {
    copy_queries();
    Batch<kKeys> batch(arguments_, work_, 0);
    ptx::cp_async_wait_all();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kDepthSteps; ++i)
      ptx::ldmatrix_x4(queries_[i], matrix_row(shared_, warp_) + i * 2 * kChunkBytes);
    for (int number = 1;; ++number) {
      meet();
      meet();
      meet();  // iteration -1
#pragma unroll 1
      for (int step = 0, slot = 0; step < batch.steps; ++step, slot = next_slot(slot, 1)) {
        weigh(step, slot);
        meet();
      }
      meet();  // the last step's values
      if (batch.is_last) break;
      batch = {arguments_, work_, number};
    }
    const bool stores = lane_ % 4 == 0;
    const Floats2 factors{softmax_.finish(0, arguments_, work_, head_of(0), stores),
                          softmax_.finish(1, arguments_, work_, head_of(1), stores)};
    if (stores) shared_.weights[0].factors[warp_][lane_ / 4] = factors;
    meet();
  }

 private:
  static constexpr int kDepthSteps = kHeadSize / 16;

  [[nodiscard]] __device__ __forceinline__ int head_of(int half) const {
    return work_.first_head + 16 * warp_ + 8 * half + lane_ / 4;
  }

  // They pass through a stage, while the value warps locate the first keys.
  __device__ __forceinline__ void copy_queries() const {
    const Params& params = arguments_.params;
#pragma unroll 4
    for (int head = 0; head < 16; ++head) {
      const uint8_t* query =
          params.query_at(work_.row, min(work_.first_head + 16 * warp_ + head, params.heads - 1));
#pragma unroll
      for (int pass = 0; pass < 2; ++pass) {
        const int byte = (pass * kWarp + lane_) * kChunkBytes;
        ptx::cp_async(ptx::shared_address(&shared_.stages[warp_][head][byte]), query + byte);
      }
    }
  }

  // Element i of an accumulator is of the lane's head i / 2.
  __device__ __forceinline__ void weigh(int step, int slot) {
    // Matrices 0 and 1 are keys 0 to 7, since an MMA takes them in neighbouring registers.
    const uint32_t keys =
        ptx::shared_address(shared_.stages[slot][lane_ / 16 * 8 + lane_ % 8]) + lane_ / 8 % 2 * kChunkBytes;
    // With more accumulators, ptxas would have no registers left to load ahead.
    float logits[2][4] = {};
#pragma unroll
    for (int i = 0; i < kDepthSteps; ++i) {
      uint32_t pairs[4];
      ptx::ldmatrix_x4(pairs, keys + i * 2 * kChunkBytes);
      ptx::mma<BILLFISH_BF16>(logits[0], queries_[i], pairs[0], pairs[1]);
      ptx::mma<BILLFISH_BF16>(logits[1], queries_[i], pairs[2], pairs[3]);
    }

    const float scale = arguments_.params.scale * kLog2E;
    const Location* locations = &shared_.list.locations[step * kKeys + lane_ % 4 * 2];

#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const bool is_present = locations[i / 4 * 8 + i % 2].is_present();
      logits[i / 4][i % 4] = is_present ? logits[i / 4][i % 4] * scale : -INFINITY;
      softmax_.note(i % 4 / 2, logits[i / 4][i % 4]);
    }
    Weights& weights = shared_.weights[step % 2];
    const bool rescales = softmax_.is_behind();
    if (rescales) {
      const Floats2 factors{softmax_.catch_up(0), softmax_.catch_up(1)};
      if (lane_ % 4 == 0) weights.factors[warp_][lane_ / 4] = factors;
    }
    if (lane_ == 0) weights.rescales.word[warp_] = rescales ? 1 : 0;
    Vector<4> fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float first = softmax_.weigh(i % 2, logits[i / 2][i % 2 * 2]);
      const float second = softmax_.weigh(i % 2, logits[i / 2][i % 2 * 2 + 1]);
      fragment.word[i] = ptx::round_to_pair<BILLFISH_BF16>(first, second);
    }
    weights.fragments[warp_][lane_] = fragment;
  }

  const Arguments& arguments_;
  const Work& work_;
  SharedStorage& shared_ = ptx::shared_storage<SharedStorage>();
  const int warp_;
  const int lane_ = lane_index();
  uint32_t queries_[kDepthSteps][4];
  LaneSoftmax<1, 2> softmax_;
};

// Half a warp copies a key, and widens it.
class ValueWarp {
 public:
  __device__ __forceinline__ ValueWarp(const Arguments& arguments, const Work& work, int warp)
      : arguments_(arguments), work_(work), warp_(warp) {}

  __device__ __forceinline__ void run() {
    const Params& params = arguments_.params;
    for (int number = 0;; ++number) {
      const Batch<kKeys> batch(arguments_, work_, number);
      const auto refill = [&](int step, int slot) {
        if (step < batch.steps) copy_key(batch.source_of(params, step), step, slot);
        ptx::cp_async_commit();
      };
      locate_keys<kValueWarps * kWarp>(params, work_.row, batch, warp_ * kWarp + lane_, shared_.list);
      meet();
#pragma unroll 1
      for (int step = 0; step < kAhead - 1; ++step) refill(step, step);
      ptx::cp_async_wait<kAhead - 1>();
      meet();

#pragma unroll 1
      for (int step = -1, slot = kStages - 1; step <= batch.steps; ++step, slot = next_slot(slot, 1)) {
        refill(step + kAhead, next_slot(slot, kAhead));
        // Widening comes first, while the logit warp has the tensor core.
        if (step + 1 < batch.steps && batch.source_of(params, step + 1).is_fp8()) {
          ptx::cp_async_wait<kAhead - 1>();
          widen_key(step + 1, next_slot(slot, 1));
        }
        if (step > 0) accumulate(shared_.weights[(step - 1) & 1], next_slot(slot, kStages - 1));
        ptx::cp_async_wait<kAhead - 1>();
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

  __device__ __forceinline__ void copy_key(const Source& source, int step, int slot) const {
    const Location location = shared_.list.locations[step * kKeys + own_key()];
    const int own_byte = lane_ % kKeyLanes * kChunkBytes;
    const int start = (source.is_fp8() ? kFp8Start : 0) + own_byte;
    const uint8_t* from = static_cast<const uint8_t*>(source.cache) + location.offset() + own_byte;
    const uint32_t to = ptx::shared_address(shared_.stages[slot][own_key()]) + start;
#pragma unroll
    for (int byte = 0; byte < kHeadBytes; byte += kKeyLanes * kChunkBytes) {
      if (byte < 2 * kKeyLanes * kChunkBytes || start + byte < kHeadBytes)
        ptx::cp_async_zfill_exact(to + byte, from + byte, location.is_present());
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
    dequantize(codes, scales, pairs);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int value = (pass * kKeyLanes + chunk) * kCodes;
      if (pass < kPasses - 1 || value < kFirstRotary)
        Vector<4>{pairs[pass][0], pairs[pass][1], pairs[pass][2], pairs[pass][3]}.store(
            key + value * sizeof(uint16_t));
    }
  }

  __device__ __forceinline__ void accumulate(const Weights& weights, int slot) {
    const Vector<kLogitWarps> rescales = weights.rescales;
    if ((rescales.word[0] | rescales.word[1] | rescales.word[2] | rescales.word[3]) != 0) {
#pragma unroll
      for (int tile = 0; tile < kLogitWarps; ++tile) {
        if (rescales.word[tile] != 0) rescale(tile, weights.factors[tile][lane_ / 4]);
      }
    }
    const uint32_t keys = matrix_row(shared_, slot) + warp_ * kWarpValues * 2;
    uint32_t values[kWarpValues / 16][4];
#pragma unroll
    for (int i = 0; i < kWarpValues / 16; ++i) ptx::ldmatrix_x4_trans(values[i], keys + i * 2 * kChunkBytes);
#pragma unroll
    for (int tile = 0; tile < kLogitWarps; ++tile) {
      const Vector<4> fragment = weights.fragments[tile][lane_];
#pragma unroll
      for (int i = 0; i < kWarpValues / 8; ++i)
        ptx::mma<BILLFISH_BF16>(numerators_[tile][i], fragment.word, values[i / 2][i % 2 * 2],
                                values[i / 2][i % 2 * 2 + 1]);
    }
  }

  __device__ __forceinline__ void rescale(int tile, Floats2 factors) {
#pragma unroll
    for (auto& fragment : numerators_[tile]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment[i] *= factors.at[i / 2];
    }
  }

  __device__ __forceinline__ void store_results() {
    Results& results = shared_.results[warp_];
    const OutputColumns output(arguments_.params, work_.row, warp_ * kWarpValues + Results::lane_value());
#pragma unroll
    for (int tile = 0; tile < kLogitWarps; ++tile) {
      rescale(tile, shared_.weights[0].factors[tile][lane_ / 4]);
#pragma unroll
      for (int i = 0; i < kWarpValues / 4; ++i) {
        const float* pair = &numerators_[tile][i / 2][i % 2 * 2];
        *reinterpret_cast<Floats2*>(&results.values[i % 2 * 8 + lane_ / 4][i / 2 * 8 + lane_ % 4 * 2]) = {
            pair[0], pair[1]};
      }
      results.store(arguments_, work_, work_.first_head + 16 * tile, warp_ * kWarpValues, output);
    }
  }

  const Arguments& arguments_;
  const Work& work_;
  SharedStorage& shared_ = ptx::shared_storage<SharedStorage>();
  const int warp_;
  const int lane_ = lane_index();
  float numerators_[kLogitWarps][kWarpValues / 8][4] = {};
};

static __global__ __launch_bounds__(kThreads,
                                    1) void wide_kernel(const __grid_constant__ Arguments arguments) {
  const Work work(arguments, kHeads);
  const int warp = warp_index();
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (warp < kLogitWarps) {
    LogitWarp(arguments, work, warp).run();
  } else {
    ValueWarp(arguments, work, warp - kLogitWarps).run();
  }
}

}  // namespace billfish::cuda::attention::wide
