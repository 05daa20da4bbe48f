// The main loop for few heads. Keys are the MMA's 16 rows and heads its 8 columns, so nothing is padded.
//
// A CTA has four warps, and warp w has values 128 w to 128 w + 127 of every key, query and output: two groups
// of 64 that each share an FP8 scale. In a step, a warp
//   1. reads its part of the keys from its own ring of stages, widens it to bf16, and refills the stage;
//   2. multiplies it by the queries, and leaves these partial logits in shared memory;
//   3. transposes the keys in its registers, since the second product sums over keys and not over values;
//   4. adds all four warps' partial logits, and takes the softmax, as each of the others does;
//   5. multiplies the keys by the weights.
// The one __syncthreads() of a step comes before 4, and the partial logits have two buffers. A stage needs
// only
// __syncwarp(). Each batch of keys starts with two more barriers: after their locations, and after their
// scales.
//
// The order of a sum's terms is free, so lane (g, t) has the 16 neighbouring values from 16 t of a group, of
// keys g, g + 8 and so on, or of head g. In FP8 that is one 16-byte load.
#pragma once

#include "ops/attention/sm80/softmax.cuh"

namespace billfish::cuda::attention {

template <int kTile>
class Narrow {
 public:
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * kWarp;
  static constexpr int kHeads = kTiles[kTile].heads;
  static constexpr int kBlocks = kTiles[kTile].blocks;

  // A stage is made of columns, each 128 bytes of every key. A warp has two in bf16. In FP8 it has one, and
  // the last warp has a second for the rotary values.
  static constexpr int stage_bytes(bool has_bf16) {
    return (has_bf16 ? 2 * kWarps : kWarps + 1) * kColumnBytes;
  }
  static constexpr size_t shared_bytes(bool has_bf16) {
    return offsetof(SharedStorage, stages) +
           std::max<size_t>(kStages * stage_bytes(has_bf16), sizeof(Results[kWarps]));
  }

  __device__ __forceinline__ explicit Narrow(const Arguments& arguments)
      : arguments_(arguments), work_(arguments, kHeads), shared_(ptx::shared_storage<SharedStorage>()) {}

  __device__ __forceinline__ void run() {
    const Params& params = arguments_.params;
    ptx::pdl_wait();
    ptx::pdl_launch_dependents();
    load_queries();
    for (int number = 0;; ++number) {
      const Batch<kKeys> batch(arguments_, work_, number);
      const auto refill = [&](int step, uint32_t stage) {
        if (step < batch.steps) copy_keys(batch.source_of(params, step), step, stage);
        ptx::cp_async_commit();
      };
      locate_keys<kThreads>(params, work_.row, batch, thread_index(), shared_.list);
      __syncthreads();
      const uint32_t ring = ptx::shared_address(shared_.stages);
#pragma unroll 1
      for (int step = 0; step < kStages; ++step) refill(step, ring + step * arguments_.stage_bytes);
      ptx::cp_async_wait<kStages>();
      __syncthreads();

#pragma unroll 1
      for (int step = 0, slot = 0; step < batch.steps; ++step, slot = slot + 1 == kStages ? 0 : slot + 1) {
        const uint32_t stage = ring + slot * arguments_.stage_bytes;
        StepKeys keys;
        ptx::cp_async_wait<kStages - 1>();
        __syncwarp();
        read_keys(batch.source_of(params, step).is_fp8(), step, stage, keys);
        __syncwarp();
        refill(step + kStages, stage);
        store_partial_logits(step, keys);
        transpose(keys);
        __syncthreads();
        accumulate(step, keys);
      }
      if (batch.is_last) break;
    }
    store_results();
  }

 private:
  static constexpr int kKeys = kTiles[kTile].keys;
  static constexpr int kStages = kTiles[kTile].stages;
  static constexpr int kHeadTiles = kHeads / 8;
  static constexpr int kKeyTiles = kKeys / 16;
  static constexpr int kLaneKeys = kKeys / 8;
  static constexpr int kGroups = 2;  // of a warp
  static constexpr int kGroupValues = kv_cache::Keys::kGroup;
  static constexpr int kWarpValues = kGroups * kGroupValues;
  static constexpr int kLanePairs = 8;  // of a group
  static constexpr int kColumnBytes = kKeys * kSwizzleBytes;

  // An odd key's chunk c lies at c ^ 5. A quarter of a warp reads two keys: four neighbouring chunks of each
  // in FP8, and every other chunk in bf16. Neither then has a bank conflict.
  static constexpr int kOddSwizzle = 5;

  using StepKeys = uint32_t[kGroups][kLaneKeys][kLanePairs];
  using Results = StagedResults<8, kWarpValues, 4>;

  struct SharedStorage {
    KeyList list;
    Floats4 logits[2][kWarps][kHeadTiles][kKeyTiles][kWarp];
    alignas(kSwizzleBytes) uint8_t stages[1];  // as long as shared_bytes() says; at the end, the results
  };

  [[nodiscard]] __device__ __forceinline__ uint32_t column(int which) const {
    return (which == 0 ? warp_ : 2 * kWarps - 1 - warp_) * kColumnBytes;
  }

  __device__ __forceinline__ void load_queries() {
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      const int head = min(work_.first_head + 8 * tile + lane_ / 4, arguments_.params.heads - 1);
      const uint8_t* own = arguments_.params.query_at(work_.row, head) +
                           (warp_ * kWarpValues + lane_ % 4 * 16) * sizeof(uint16_t);
#pragma unroll
      for (size_t group = 0; group < kGroups; ++group) {
#pragma unroll
        for (size_t half = 0; half < 2; ++half)
          queries_[tile][group][half] = Vector<4>::load(own + group * kSwizzleBytes + half * kChunkBytes);
      }
    }
  }

  // Eight lanes copy a key's 128 bytes of a column.
  __device__ __forceinline__ void copy_keys(const Source& source, int step, uint32_t stage) const {
    constexpr int kCopies = kKeys / 4;
    struct alignas(16) Locations {
      Location at[kCopies];
    };
    const int chunk = lane_ % kSwizzleChunks;
    const int first_key = lane_ / kSwizzleChunks * kCopies;
    const Locations locations =
        *reinterpret_cast<const Locations*>(&shared_.list.locations[step * kKeys + first_key]);
    const auto copy_column = [&](int which, int first_byte) {
      const uint8_t* from = static_cast<const uint8_t*>(source.cache) + (first_byte + chunk * kChunkBytes);
      const uint32_t to = stage + column(which) + first_key * kSwizzleBytes;
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        ptx::cp_async_zfill_exact(to + i * kSwizzleBytes + (chunk ^ i % 2 * kOddSwizzle) * kChunkBytes,
                                  from + locations.at[i].offset(), locations.at[i].is_present());
      }
    };
    const bool is_fp8 = source.is_fp8();
    const int first_byte = warp_ * (is_fp8 ? kWarpValues : 2 * kWarpValues);
    if (!is_fp8 || first_byte + chunk * kChunkBytes < kFirstRotary) copy_column(0, first_byte);
    if (!is_fp8 || warp_ == kWarps - 1) copy_column(1, is_fp8 ? kFirstRotary : first_byte + kSwizzleBytes);
  }

  __device__ __forceinline__ void read_keys(bool is_fp8, int step, uint32_t stage, StepKeys& keys) const {
    const int key = lane_ / 4;
    const auto address = [&](int which, int chunk, int i) {
      return stage + column(which) + (key + 8 * i) * kSwizzleBytes +
             (chunk ^ key % 2 * kOddSwizzle) * kChunkBytes;
    };
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (is_fp8 && (group == 0 || warp_ < kWarps - 1)) {
        const auto* scale_bytes = reinterpret_cast<const uint8_t*>(&shared_.list.scales[step * kKeys + key]);
        uint32_t codes[kLaneKeys][4];
        uint32_t scales[kLaneKeys];
#pragma unroll
        for (int i = 0; i < kLaneKeys; ++i) {
          ptx::load_shared(codes[i], address(0, 4 * group + lane_ % 4, i));
          scales[i] = scale_bytes[8 * i * kv_cache::Keys::kScaleBytes + warp_ * kGroups + group];
        }
        dequantize(codes, scales, keys[group]);
      } else {
#pragma unroll
        for (int i = 0; i < 2 * kLaneKeys; ++i) {
          uint32_t pairs[4];
          ptx::load_shared(pairs, address(group, lane_ % 4 * 2 + i % 2, i / 2));
#pragma unroll
          for (int j = 0; j < 4; ++j) keys[group][i / 2][i % 2 * 4 + j] = pairs[j];
        }
      }
    }
  }

  // An absent key is zeros, and gets a logit of -inf.
  __device__ __forceinline__ void store_partial_logits(int step, const StepKeys& keys) const {
    const float scale = arguments_.params.scale * kLog2E;
#pragma unroll
    for (int key_tile = 0; key_tile < kKeyTiles; ++key_tile) {
      const Location* locations = &shared_.list.locations[step * kKeys + 16 * key_tile + lane_ / 4];
      const float masks[] = {locations[0].is_present() ? 0 : -INFINITY,
                             locations[8].is_present() ? 0 : -INFINITY};
#pragma unroll
      for (int tile = 0; tile < kHeadTiles; ++tile) {
        Floats4 logits{};
#pragma unroll
        for (int i = 0; i < kGroups * kLanePairs; i += 2) {
          const int group = i / kLanePairs;
          const int pair = i % kLanePairs;
          const uint32_t* low = &keys[group][2 * key_tile][pair];
          const uint32_t* high = &keys[group][2 * key_tile + 1][pair];
          const uint32_t* query = &queries_[tile][group][pair / 4].word[pair % 4];
          ptx::mma<BILLFISH_BF16>(logits.at, {low[0], high[0], low[1], high[1]}, query[0], query[1]);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) logits.at[i] = fmaf(logits.at[i], scale, masks[i / 2]);
        shared_.logits[step % 2][warp_][tile][key_tile][lane_] = logits;
      }
    }
  }

  __device__ __forceinline__ static void transpose(StepKeys& keys) {
#pragma unroll
    for (auto& group : keys) {
#pragma unroll
      for (auto& key : group) {
#pragma unroll
        for (uint32_t& pair : key) pair = ptx::movmatrix(pair);
      }
    }
  }

  // Element i of an accumulator is of the lane's head i % 2, in both products.
  __device__ __forceinline__ void accumulate(int step, const StepKeys& keys) {
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      auto& softmax = softmaxes_[tile];
      Floats4 logits[kKeyTiles];
#pragma unroll
      for (int key_tile = 0; key_tile < kKeyTiles; ++key_tile) {
        logits[key_tile] = shared_.logits[step % 2][0][tile][key_tile][lane_];
#pragma unroll
        for (int warp = 1; warp < kWarps; ++warp) {
          const Floats4 part = shared_.logits[step % 2][warp][tile][key_tile][lane_];
#pragma unroll
          for (int i = 0; i < 4; ++i) logits[key_tile].at[i] += part.at[i];
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) softmax.note(i % 2, logits[key_tile].at[i]);
      }
      if (softmax.is_behind()) rescale(tile, {softmax.catch_up(0), softmax.catch_up(1)});

#pragma unroll
      for (int key_tile = 0; key_tile < kKeyTiles; ++key_tile) {
        uint32_t weights[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float* own = &logits[key_tile].at[2 * half];
          weights[half] = ptx::movmatrix(
              ptx::round_to_pair<BILLFISH_BF16>(softmax.weigh(0, own[0]), softmax.weigh(1, own[1])));
        }
#pragma unroll
        for (int i = 0; i < kGroups * kLanePairs; i += 2) {
          const uint32_t* low = &keys[i / kLanePairs][2 * key_tile][i % kLanePairs];
          const uint32_t* high = &keys[i / kLanePairs][2 * key_tile + 1][i % kLanePairs];
          ptx::mma<BILLFISH_BF16>(numerators_[tile][i / 2], {low[0], low[1], high[0], high[1]}, weights[0],
                                  weights[1]);
        }
      }
    }
  }

  __device__ __forceinline__ void rescale(int tile, const Floats2& factors) {
#pragma unroll
    for (auto& fragment : numerators_[tile]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment[i] *= factors.at[i % 2];
    }
  }

  // Every read of a stage came before the last step's barrier.
  __device__ __forceinline__ void store_results() {
    Results& results = reinterpret_cast<Results*>(shared_.stages)[warp_];
    const OutputColumns output(arguments_.params, work_.row, warp_ * kWarpValues + Results::lane_value());
    const int head = lane_ % 4 * 2;
    const int row = lane_ / 4;  // of the transposed keys: value row % 2 of a pair that lane t = row / 2 read
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      const int first_head = work_.first_head + 8 * tile;
      const bool stores = warp_ == 0 && row == 0;
      rescale(tile, {softmaxes_[tile].finish(0, arguments_, work_, first_head + head, stores),
                     softmaxes_[tile].finish(1, arguments_, work_, first_head + head + 1, stores)});
#pragma unroll
      for (int pair = 0; pair < kGroups * kLanePairs; ++pair) {
        const int value = pair / kLanePairs * kGroupValues + row / 2 * 16 + pair % kLanePairs * 2 + row % 2;
#pragma unroll
        for (int i = 0; i < 2; ++i)
          results.values[head + i][value] = numerators_[tile][pair / 2][pair % 2 * 2 + i];
      }
      results.store(arguments_, work_, first_head, warp_ * kWarpValues, output);
    }
  }

  const Arguments& arguments_;
  const Work work_;
  SharedStorage& shared_;
  const int warp_ = warp_index();
  const int lane_ = lane_index();
  Vector<4> queries_[kHeadTiles][kGroups][2];
  float numerators_[kHeadTiles][kWarpValues / 16][4] = {};
  LaneSoftmax<4, 16> softmaxes_[kHeadTiles];
};

template <int kTile>
__global__ __launch_bounds__(Narrow<kTile>::kThreads, Narrow<kTile>::kBlocks) void narrow_kernel(
    const __grid_constant__ Arguments arguments) {
  Narrow<kTile>(arguments).run();
}

}  // namespace billfish::cuda::attention
