// The operands of the indexer's logits on mma.sync. A tile is 16 keys (the MMA's M) by all heads of one query
// (its N), both widened from e4m3 to fp16. A warp keeps its query's heads in registers.
#pragma once

#include "cuda/pipeline/global.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/memory.cuh"
#include "ops/indexer/shared.cuh"

namespace billfish::cuda::indexer {

inline constexpr int kSteps = IndexerParams::kMaxHeadSize / 16;
inline constexpr int kTile = IndexerParams::kKeyTile;

// A lane's quarter of a head or a key. Each word serves one k16 MMA.
struct Quarter {
  Quarter() = default;
  __device__ __forceinline__ Quarter(const uint8_t* row, int size) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (const int byte = (i * 4 + lane_index() % 4) * 16; byte < size)
        chunks[i] = *reinterpret_cast<const Vector<4>*>(row + byte);
    }
  }

  __device__ __forceinline__ void widen(int step, uint32_t (&pairs)[2]) const {
    ptx::widen_e4m3_word(chunks[step / 4].word[step % 4], pairs);
  }

  Vector<4> chunks[2] = {};
};

// A tile's keys. Lane 4 * g + t has a quarter of keys g and g + 8, and the scale of key g + 8 * (t % 2).
struct Keys {
  [[nodiscard]] __device__ __forceinline__ Vector<4> fragment(int step) const {
    uint32_t upper[2];
    uint32_t lower[2];
    values[0].widen(step, upper);
    values[1].widen(step, lower);
    return {{upper[0], lower[0], upper[1], lower[1]}};
  }

  Quarter values[2];
  float scale;
  bool has_page;
};

// A warp's tiles, `stride` keys apart, with kStages of them on their way to shared memory. A lane reads only
// what it has copied, so there is no barrier. Keys from `end` on are zero.
template <int kStages>
class KeyStream {
 public:
  struct Stage {
    Vector<4> chunks[4][kWarp];
    float scales[kWarp];
  };

  __device__ __forceinline__ KeyStream(const IndexerParams& params, Stage (&stages)[kStages], int query,
                                       int first, int end, int stride)
      : params_(params), stages_(stages), query_(query), next_(first), end_(end), stride_(stride) {
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) refill();
  }

  // Call refill() before the next.
  [[nodiscard]] __device__ __forceinline__ Keys take() const {
    ptx::cp_async_wait<kStages - 1>();
    const Stage& stage = stages_[stage_];
    Keys keys{.scale = stage.scales[lane_index()], .has_page = (have_pages_ >> (kStages - 1) & 1) != 0};
#pragma unroll
    for (int i = 0; i < 4; ++i) keys.values[i / 2].chunks[i % 2] = stage.chunks[i][lane_index()];
    return keys;
  }

  __device__ __forceinline__ void refill() {
    if (looked_up_ == kWarp) look_up();
    const int page = __shfl_sync(kAllLanes, page_, looked_up_);
    const int key = __shfl_sync(kAllLanes, key_in_page_, looked_up_) + lane_index() / 4;
    const IndexerParams::KeyLocation location{page * params_.page_stride, key};
    const int left = page < 0 ? 0 : end_ - next_ - lane_index() / 4;
    const int byte = lane_index() % 4 * 16;
    const uint8_t* values = params_.values_at(location) + byte;
    Stage& stage = stages_[stage_];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ptx::cp_async_zfill(ptx::shared_address(&stage.chunks[i][lane_index()]),
                          values + (i / 2 * 8 * params_.head_size + i % 2 * 64),
                          i / 2 * 8 < left && byte + i % 2 * 64 < params_.head_size);
    }
    if (const int own = lane_index() % 2 * 8; own < left) {
      ptx::cp_async_word(ptx::shared_address(&stage.scales[lane_index()]),
                         &params_.scale_at({location.page_offset, key + own}));
    } else {
      stage.scales[lane_index()] = 0;
    }
    ptx::cp_async_commit();
    have_pages_ = have_pages_ << 1 | (page < 0 ? 0 : 1);
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
    next_ += stride_;
    ++looked_up_;
  }

 private:
  // Each lane finds one of the next 32 tiles, so that the table's latency and the divisions are paid seldom.
  __device__ __forceinline__ void look_up() {
    const int key = next_ + lane_index() * stride_;
    const int page = key < end_ ? params_.page_of(query_, key) : -1;
    page_ = page >= 0 && page < params_.pages ? page : -1;
    key_in_page_ = key < end_ ? params_.locate_in(page, key).key : 0;
    looked_up_ = 0;
  }

  const IndexerParams& params_;
  Stage* stages_;
  int query_;
  int next_;
  int end_;
  int stride_;
  int stage_ = 0;
  int looked_up_ = kWarp;  // the lane that has the next tile's page
  int page_ = -1;
  int key_in_page_ = 0;
  uint32_t have_pages_ = 0;  // a bit for each tile in flight, with the newest lowest
};

// A query as it is stored. It loads while the warp finds its keys.
template <int kGroups>
struct Query {
  __device__ __forceinline__ Query(const IndexerParams& params, int query) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int head = group * 8 + lane_index() / 4;
      heads[group] = Quarter(params.head_of(query, min(head, params.heads - 1)),
                             head < params.heads ? params.head_size : 0);
    }
#pragma unroll
    for (int i = 0; i < kGroups / 4; ++i) {
      const int head = i * kWarp + lane_index();
      weights[i] = head < params.heads ? params.weight_bits(query, head) : 0;
    }
  }

  Quarter heads[kGroups];
  uint32_t weights[kGroups / 4];  // of heads l and l + 32, in lane l
};

template <int kGroups>
class Heads {
 public:
  __device__ __forceinline__ Heads(const IndexerParams& params, const Query<kGroups>& query) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) query.heads[group].widen(step, fragments_[group][step]);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int lane = group % 4 * 8 + lane_index() % 4 * 2 + i;
        weights_[group][i] =
            0.5F * __shfl_sync(kAllLanes, params.weight_from(query.weights[group / 4]), lane);
      }
    }
  }

  // Over this lane's quarter of the heads, for its two keys. `fragment(step)` gives the keys for one MMA.
  template <typename Fragment>
  __device__ __forceinline__ void sum(float (&sums)[2], Fragment fragment) const {
    float scores[kGroups][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Vector<4> keys = fragment(step);
#pragma unroll
      for (int group = 0; group < kGroups; ++group)
        ptx::mma<BILLFISH_F16>(scores[group], keys.word, fragments_[group][step][0],
                               fragments_[group][step][1]);
    }
    sums[0] = sums[1] = 0;
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      // Twice the ReLU, exactly. An addition issues at twice the rate of a maximum.
      const float score = scores[i / 4][i % 4];
      sums[i % 4 / 2] = fmaf(score + fabsf(score), weights_[i / 4][i % 2], sums[i % 4 / 2]);
    }
  }

 private:
  uint32_t fragments_[kGroups][kSteps][2];
  float weights_[kGroups][2];  // halved
};

}  // namespace billfish::cuda::indexer
