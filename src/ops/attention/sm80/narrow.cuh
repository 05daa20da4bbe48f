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
// only __syncwarp(). Each batch of keys starts with two more barriers: after their locations, and after their
// scales.
//
// The order of a sum's terms is free. So lane 4 g + t has the 16 neighbouring values from 16 t of a group, of
// keys g, g + 8 and so on, or of head g. In FP8 that is one 16-byte load. Its pair j is values j and j + 8 of
// those, so after the transposition it has the eight neighbouring values from 8 g, and stores them as they
// are.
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
    return offsetof(SharedStorage, stages) + size_t{kStages} * stage_bytes(has_bf16);
  }

  __device__ __forceinline__ explicit Narrow(const Arguments& arguments)
      : arguments_(arguments), shared_(ptx::shared_storage<SharedStorage>()) {}

  __device__ __forceinline__ void run() {
    const Params& params = arguments_.params;
    ptx::pdl_wait();
    ptx::pdl_launch_dependents();
    for (int number = 0;; ++number) {
      const Work work(arguments_, kHeads);
      const QueryValues query_values = load_queries(work);
      const Batch<kKeys> batch(arguments_, work, number);
      const auto refill = [&](int step, uint32_t stage) {
        if (step < batch.steps) copy_keys(batch.is_fp8(params, step), step, stage);
        ptx::cp_async_commit();
      };
      locate_keys<kThreads>(arguments_, work.row, batch, thread_index(), shared_.list);
      __syncthreads();
      const uint32_t ring = ptx::shared_address(shared_.stages);
#pragma unroll 1
      for (int step = 0; step < kStages; ++step) refill(step, ring + step * arguments_.stage_bytes);
      zip_queries(query_values);  // only now, so that nothing above waits for them
      ptx::cp_async_wait<kStages>();
      __syncthreads();

#pragma unroll 1
      for (int step = 0, slot = 0; step < batch.steps; ++step, slot = slot + 1 == kStages ? 0 : slot + 1) {
        const uint32_t stage = ring + slot * arguments_.stage_bytes;
        StepKeys keys;
        ptx::cp_async_wait<kStages - 1>();
        __syncwarp();
        read_keys(batch.is_fp8(params, step), step, stage, keys);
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

  struct QueryValues {
    Vector<4> halves[kHeadTiles][kGroups][2];
  };

  struct SharedStorage {
    KeyList list;
    Floats<4> logits[2][kWarps][kHeadTiles][kKeyTiles][kWarp];
    alignas(kSwizzleBytes) uint8_t stages[1];  // as long as shared_bytes() says
  };

  [[nodiscard]] __device__ __forceinline__ uint32_t column(int which) const {
    return (which == 0 ? warp_ : 2 * kWarps - 1 - warp_) * kColumnBytes;
  }

  __device__ __forceinline__ static void zip(const uint32_t (&low)[4], const uint32_t (&high)[4],
                                             uint32_t (&pairs)[kLanePairs]) {
#pragma unroll
    for (int j = 0; j < kLanePairs; ++j)
      pairs[j] = ptx::permute_bytes(low[j / 2], high[j / 2], j % 2 == 0 ? 0x5410 : 0x7632);
  }

  [[nodiscard]] __device__ __forceinline__ QueryValues load_queries(const Work& work) const {
    QueryValues values;
#pragma unroll
    for (int tile = 0; tile < kHeadTiles; ++tile) {
      const int head = min(work.first_head + 8 * tile + lane_ / 4, arguments_.params.heads - 1);
      const uint8_t* own = arguments_.params.query_at(work.row, head) +
                           (warp_ * kWarpValues + lane_ % 4 * 16) * sizeof(uint16_t);
#pragma unroll
      for (size_t group = 0; group < kGroups; ++group) {
        values.halves[tile][group][0] = Vector<4>::load(own + group * kSwizzleBytes);
        values.halves[tile][group][1] = Vector<4>::load(own + group * kSwizzleBytes + kChunkBytes);
      }
    }
    return values;
  }

  __device__ __forceinline__ void zip_queries(const QueryValues& values) {
#pragma unroll
    for (int i = 0; i < kHeadTiles * kGroups; ++i) {
      const auto& halves = values.halves[i / kGroups][i % kGroups];
      zip(halves[0].word, halves[1].word, queries_[i / kGroups][i % kGroups]);
    }
  }

  // Eight lanes copy a key's 128 bytes of a column.
  __device__ __forceinline__ void copy_keys(bool is_fp8, int step, uint32_t stage) const {
    constexpr int kCopies = kKeys / 4;
    struct alignas(16) Locations {
      Location at[kCopies];
    };
    const int chunk = lane_ % kSwizzleChunks;
    const int first_key = lane_ / kSwizzleChunks * kCopies;
    const Locations locations =
        *reinterpret_cast<const Locations*>(&shared_.list.locations[step * kKeys + first_key]);
    const auto copy_column = [&](int which, int byte) {
      const uint32_t to = stage + column(which) + first_key * kSwizzleBytes;
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        ptx::cp_async_or_zeros(to + i * kSwizzleBytes + (chunk ^ i % 2 * kOddSwizzle) * kChunkBytes,
                               locations.at[i].address(), byte);
      }
    };
    const int byte = warp_ * (is_fp8 ? kWarpValues : 2 * kWarpValues) + chunk * kChunkBytes;
    if (!is_fp8 || byte < kFirstRotary) copy_column(0, byte);
    if (!is_fp8 || warp_ == kWarps - 1) copy_column(1, byte + (is_fp8 ? kGroupValues : kSwizzleBytes));
  }

  __device__ __forceinline__ void read_keys(bool is_fp8, int step, uint32_t stage, StepKeys& keys) const {
    const int key = lane_ / 4;
    const auto address = [&](int which, int chunk, int i) {
      return stage + column(which) + (key + 8 * i) * kSwizzleBytes +
             (chunk ^ key % 2 * kOddSwizzle) * kChunkBytes;
    };
    const auto read_bf16 = [&](int group) {
#pragma unroll
      for (int i = 0; i < kLaneKeys; ++i) {
        uint32_t halves[2][4];
        ptx::load_shared(halves[0], address(group, lane_ % 4 * 2, i));
        ptx::load_shared(halves[1], address(group, lane_ % 4 * 2 + 1, i));
        zip(halves[0], halves[1], keys[group][i]);
      }
    };
    if (is_fp8) {
      // The last warp reads a second group too, and drops it, so that all loads come before the branch.
      const auto* scale_bytes = reinterpret_cast<const uint8_t*>(&shared_.list.scales[step * kKeys + key]);
      uint32_t codes[kGroups][kLaneKeys][4];
      uint32_t scales[kGroups][kLaneKeys];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
#pragma unroll
        for (int i = 0; i < kLaneKeys; ++i) {
          ptx::load_shared(codes[group][i], address(0, 4 * group + lane_ % 4, i));
          scales[group][i] = scale_bytes[8 * i * kv_cache::Keys::kScaleBytes + warp_ * kGroups + group];
        }
      }
      dequantize<true>(codes[0], scales[0], keys[0]);
      if (warp_ < kWarps - 1) return dequantize<true>(codes[1], scales[1], keys[1]);
    } else {
      read_bf16(0);
    }
    read_bf16(1);
  }

  // An absent key is zeros, and gets a logit of -inf.
  __device__ __forceinline__ void store_partial_logits(int step, const StepKeys& keys) const {
#pragma unroll
    for (int key_tile = 0; key_tile < kKeyTiles; ++key_tile) {
      const Location* locations = &shared_.list.locations[step * kKeys + 16 * key_tile + lane_ / 4];
      const float masks[] = {locations[0].is_present() ? 0 : -INFINITY,
                             locations[8].is_present() ? 0 : -INFINITY};
#pragma unroll
      for (int tile = 0; tile < kHeadTiles; ++tile) {
        Floats<4> logits{};
#pragma unroll
        for (int i = 0; i < kGroups * kLanePairs; i += 2) {
          const int group = i / kLanePairs;
          const int pair = i % kLanePairs;
          const uint32_t* low = &keys[group][2 * key_tile][pair];
          const uint32_t* high = &keys[group][2 * key_tile + 1][pair];
          const uint32_t* query = &queries_[tile][group][pair];
          ptx::mma<BILLFISH_BF16>(logits.at, {low[0], high[0], low[1], high[1]}, query[0], query[1]);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) logits.at[i] = fmaf(logits.at[i], arguments_.scale, masks[i / 2]);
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
      Floats<4> logits[kKeyTiles];
#pragma unroll
      for (int key_tile = 0; key_tile < kKeyTiles; ++key_tile) {
        logits[key_tile] = shared_.logits[step % 2][0][tile][key_tile][lane_];
#pragma unroll
        for (int warp = 1; warp < kWarps; ++warp) {
          const Floats<4> part = shared_.logits[step % 2][warp][tile][key_tile][lane_];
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

  __device__ __forceinline__ void rescale(int tile, const Floats<2>& factors) {
#pragma unroll
    for (auto& fragment : numerators_[tile]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) fragment[i] *= factors.at[i % 2];
    }
  }

  __device__ __forceinline__ void store_results() {
    const Work work(arguments_, kHeads);
    const int first_head = work.first_head + lane_ % 4 * 2;
    const bool stores = warp_ == 0 && lane_ < 4;
    Floats<2> factors[kHeadTiles];
#pragma unroll
    for (int i = 0; i < 2 * kHeadTiles; ++i)
      factors[i / 2].at[i % 2] =
          softmaxes_[i / 2].finish(i % 2, arguments_, work, first_head + i / 2 * 8 + i % 2, stores);

    with_columns<kLanePairs>(arguments_, work, [&](auto columns_from) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const auto columns =
            columns_from(warp_ * kWarpValues + group * kGroupValues + lane_ / 4 * kLanePairs);
#pragma unroll
        for (int i = 0; i < 2 * kHeadTiles; ++i) {
          Floats<kLanePairs> values;
#pragma unroll
          for (int j = 0; j < kLanePairs; ++j)
            values.at[j] = numerators_[i / 2][(group * kLanePairs + j) / 2][j % 2 * 2 + i % 2] *
                           factors[i / 2].at[i % 2];
          const int head = first_head + i / 2 * 8 + i % 2;
          if (head < arguments_.params.heads) columns.store(head, values);
        }
      }
    });
  }

  const Arguments& arguments_;

  SharedStorage& shared_;
  const int warp_ = warp_index();
  const int lane_ = lane_index();
  uint32_t queries_[kHeadTiles][kGroups][kLanePairs];
  float numerators_[kHeadTiles][kWarpValues / 16][4] = {};
  LaneSoftmax<4, 16> softmaxes_[kHeadTiles];
};

template <int kTile>
__global__ __launch_bounds__(Narrow<kTile>::kThreads, Narrow<kTile>::kBlocks) void narrow_kernel(
    const __grid_constant__ Arguments arguments) {
  Narrow<kTile>(arguments).run();
}

}  // namespace billfish::cuda::attention
