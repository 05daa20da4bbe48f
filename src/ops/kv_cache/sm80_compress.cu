// billfish_compress, in the tasks of compress_tasks.hpp. Each thread has 4 channels, and pools them with an
// online softmax over batches of rows whose loads are all in flight together.
//
// Ratio 4: a window is one batch. A CTA of four warps takes a task for keys, and meets at one barrier for
// each entry's norm. After those come CTAs in which each warp takes a task for index keys, with no barrier. A
// thread saves the same columns of the state that it has read, so it need not wait for any other.
//
// Ratio 128: one SM must read a whole window, so its rows are split among several sets of four warps. They
// merge their softmaxes in a fixed order after a first barrier, which also lets them overwrite the state.
#include <cfloat>

#include "cuda/runtime/launch.cuh"
#include "ops/kv_cache/compress_tasks.hpp"
#include "ops/kv_cache/fragments.cuh"

namespace billfish::cuda::compress {
namespace {

using namespace fragments;
using kv_cache::Chunk;
using kv_cache::CompressTask;
using kv_cache::CompressTasks;

constexpr int kKeyThreads = kEntryThreads<Keys>;
constexpr int kKeyWarps = kKeyThreads / kWarp;

template <int kRatio>
constexpr int kSplits = kRatio == CompressParams::kIndexedRatio ? 1 : 4;

using Channels = Fragment<kEntryValues>;

// A softmax-weighted mean so far, for each channel.
struct alignas(16) Pool {
  // Each row's gates and values. Against a peak of -FLT_MAX, a gate of -inf has no weight.
  template <int kRows>
  __device__ __forceinline__ void add(const Channels (&gates)[kRows], const Channels (&values)[kRows]) {
#pragma unroll
    for (int i = 0; i < kEntryValues; ++i) {
      float greatest = gates[0][i];
#pragma unroll
      for (int row = 1; row < kRows; ++row) greatest = fmaxf(greatest, gates[row][i]);
      raise_peak(i, greatest);
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const float weight = weight_of(i, gates[row][i]);
        total[i] += weight;
        sum[i] = fmaf(weight, values[row][i], sum[i]);
      }
    }
  }

  __device__ __forceinline__ void merge(const Pool& other) {
#pragma unroll
    for (int i = 0; i < kEntryValues; ++i) {
      raise_peak(i, other.peak[i]);
      const float weight = weight_of(i, other.peak[i]);
      total[i] = fmaf(weight, other.total[i], total[i]);
      sum[i] = fmaf(weight, other.sum[i], sum[i]);
    }
  }

  static __device__ __forceinline__ Pool empty() {
    return {{-FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX}, {}, {}};
  }

  [[nodiscard]] __device__ __forceinline__ float weight_of(int channel, float gate) const {
    constexpr float kLog2E = 1.44269504F;
    return ptx::fast_exp2((gate - peak[channel]) * kLog2E);
  }

  __device__ __forceinline__ void raise_peak(int channel, float gate) {
    const float old = peak[channel];
    peak[channel] = fmaxf(old, gate);
    const float shrink = weight_of(channel, old);
    total[channel] *= shrink;
    sum[channel] *= shrink;
  }

  Channels peak;
  Channels total;
  Channels sum;
};

template <int kRatio>
struct SharedStorage {
  float squares[2][kKeyWarps];  // a task has at most two entries, and consecutive ones alternate
  Pool pools[kSplits<kRatio> == 1 ? 1 : kSplits<kRatio> * kKeyThreads];
};

// Four channels of a row, of the state in F32 or of the input in kDtype.
template <DType kDtype>
struct LoadedChannels {
  __device__ __forceinline__ void load(const uint8_t* from, bool is_input) {
    if constexpr (kDtype == BILLFISH_F32) {
      words = load_words<4>(from);
    } else {
      const Vector<2> low = load_words<2>(from);
      const Vector<2> high = is_input ? Vector<2>{} : load_words<2>(from + 8);
      words = {{low.word[0], low.word[1], high.word[0], high.word[1]}};
    }
  }

  [[nodiscard]] __device__ __forceinline__ float at(int channel, bool is_input) const {
    return kDtype == BILLFISH_BF16 && is_input
               ? ptx::widen_half<BILLFISH_BF16>(words.word[channel / 2], channel % 2)
               : float_from_bits(words.word[channel]);
  }

  Vector<4> words{};
};

// Walks down a sequence's rows at one thread's channels. Those before the chunk come from the state. Every
// address moves by a stride and one is selected, which takes a third of the instructions of a branch.
template <int kRatio, DType kDtype, int kSize>
class Cursor {
 public:
  // A thread's channels in one half of a row. The state's gates already have their ape.
  struct Row {
    __device__ __forceinline__ void widen_to(Channels& wide_values, Channels& wide_gates) const {
#pragma unroll
      for (int i = 0; i < kEntryValues; ++i) {
        wide_values[i] = values.at(i, is_input);
        wide_gates[i] = gates.at(i, is_input) + float_from_bits(ape.word[i]);
      }
    }

    LoadedChannels<kDtype> values, gates;
    Vector<4> ape;
    bool is_input;
  };

  // `position` may be as low as the start of entry 0's window.
  __device__ __forceinline__ Cursor(const billfish_compressor& own, const Chunk& chunk, int ring, int column,
                                    int position)
      : own_(own),
        values_(row_at(own.values, chunk.row_of(position), own.values_stride) + column * dtype_bytes(kDtype)),
        gates_(row_at(own.gates, chunk.row_of(position), own.gates_stride) + column * dtype_bytes(kDtype)),
        ape_(own.ape + column),
        state_(reinterpret_cast<uint8_t*>(own.state + column) + chunk.slot * own.state_stride),
        ring_bytes_(ring * kRowBytes),
        ring_offset_(static_cast<uint32_t>(position + ring) % ring * kRowBytes),
        position_(position),
        chunk_start_(chunk.start) {}

  [[nodiscard]] __device__ __forceinline__ int position() const { return position_; }

  __device__ __forceinline__ void advance() {
    ++position_;
    values_ += own_.values_stride;
    gates_ += own_.gates_stride;
    ring_offset_ = ring_offset_ + kRowBytes == ring_bytes_ ? 0 : ring_offset_ + kRowBytes;
  }

  // A row that does not exist has values of 0 and gates of -inf.
  [[nodiscard]] __device__ __forceinline__ Row load(int half, bool exists, bool may_be_saved) const {
    const uint32_t bias = exists ? 0 : float_bits(-INFINITY);
    Row row{.ape = {{bias, bias, bias, bias}}, .is_input = !may_be_saved || position_ >= chunk_start_};
    const int offset = half * kSize * dtype_bytes(kDtype);
    const uint8_t* values = row.is_input ? values_ + offset : saved_values(half);
    const uint8_t* gates = row.is_input ? gates_ + offset : saved_values(half) + ring_bytes_;
    const float* ape = ape_ + ((position_ & (kRatio - 1)) * kWidth + half * kSize);
    if (exists) row.values.load(values, row.is_input);
    if (exists) row.gates.load(gates, row.is_input);
    if (exists && row.is_input) row.ape = load_words<4>(ape);
    return row;
  }

  __device__ __forceinline__ void save(const Row& row, int half) const {
    Channels values;
    Channels gates;
    row.widen_to(values, gates);
    words_of(values).store(saved_values(half));
    words_of(gates).store(saved_values(half) + ring_bytes_);
  }

 private:
  static constexpr int kWidth = CompressParams::overlap_of(kRatio) * kSize;
  static constexpr uint32_t kRowBytes = kWidth * sizeof(float);

  static __device__ __forceinline__ Vector<4> words_of(const Channels& floats) {
    return {{float_bits(floats[0]), float_bits(floats[1]), float_bits(floats[2]), float_bits(floats[3])}};
  }

  [[nodiscard]] __device__ __forceinline__ uint8_t* saved_values(int half) const {
    return state_ + ring_offset_ + half * kSize * sizeof(float);
  }

  const billfish_compressor& own_;
  const uint8_t* values_;
  const uint8_t* gates_;
  const float* ape_;
  uint8_t* state_;
  uint32_t ring_bytes_;
  uint32_t ring_offset_;
  int position_;
  int chunk_start_;
};

// One thread's share of a task.
template <int kRatio, DType kDtype, typename Layout>
class Compressor {
 public:
  __device__ __forceinline__ Compressor(const CompressParams& params, const billfish_compressor& own,
                                        const Chunk& chunk)
      : params_(params),
        own_(own),
        chunk_(chunk),
        column_(static_cast<int>(threadIdx.x % kEntryThreads<Layout>) * kEntryValues),
        split_(kIsSplit ? static_cast<int>(threadIdx.x / kKeyThreads) : 0) {}

  __device__ __forceinline__ void run(const CompressTask& task, SharedStorage<kRatio>& shared) const {
#pragma unroll 1
    for (int entry = task.first_entry; entry < task.end_entry; ++entry) write(entry, shared);
    save(chunk_.end - task.saved_rows);
  }

 private:
  using Tasks = CompressTasks<kRatio>;
  using Rows = Cursor<kRatio, kDtype, Layout::kSize>;
  static constexpr bool kIsSplit = kSplits<kRatio> != 1;

  [[nodiscard]] __device__ __forceinline__ Rows rows_from(int position) const {
    return {own_, chunk_, Tasks(params_).ring(), column_, position};
  }

  [[nodiscard]] __device__ __forceinline__ Pool pool_rows(int entry) const {
    constexpr int kRows = Tasks::kWindow / kSplits<kRatio>;
    constexpr int kBatch = kIsSplit ? 4 : kRows;
    Rows cursor = rows_from(Tasks::window_start(entry) + split_ * kRows);
    Pool pool = Pool::empty();
#pragma unroll 1
    for (int done = 0; done < kRows; done += kBatch) {
      typename Rows::Row rows[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i, cursor.advance())
        rows[i] = cursor.load(i / kRatio, Tasks::kOverlap == 1 || i >= kRatio || entry > 0, true);
      Channels values[kBatch];
      Channels gates[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) rows[i].widen_to(values[i], gates[i]);
      pool.add(gates, values);
    }
    return pool;
  }

  __device__ __forceinline__ void write(int entry, SharedStorage<kRatio>& shared) const {
    Loaded<kEntryValues> norm;
    norm.load(own_.norm, column_, own_.norm_dtype);
    const Rotation<kEntryValues> rotation(params_.rotations, chunk_.row_of(Tasks::last_position(entry)),
                                          column_, Layout::kSize);
    const kv_cache::Place place = kv_cache::place_of_entry(params_, own_.cache, chunk_.sequence, entry);
    Pool pool = pool_rows(entry);
    if constexpr (kIsSplit) {
      shared.pools[thread_index()] = pool;
      __syncthreads();
#pragma unroll
      for (int split = 1; split < kSplits<kRatio>; ++split) {
        if (split_ == 0) pool.merge(shared.pools[split * kKeyThreads + thread_index()]);
      }
    }

    Channels values;
#pragma unroll
    for (int i = 0; i < kEntryValues; ++i) values[i] = pool.sum[i] * ptx::fast_reciprocal(pool.total[i]);
    round_to_bf16(values);
    float sum = sum_of_warp(sum_of_squares(values));
    if constexpr (kEntryThreads<Layout> != kWarp) {
      float(&squares)[kKeyWarps] = shared.squares[entry & 1];
      if (split_ == 0 && lane_index() == 0) squares[threadIdx.x / kWarp] = sum;
      __syncthreads();
      sum = (squares[0] + squares[1]) + (squares[2] + squares[3]);
    }
    if (split_ != 0) return;
    apply_norm(values, kv_cache::inverse_rms(sum, Layout::kSize, params_.eps), norm, own_.norm_dtype);
    EntryPart<Layout>(values, rotation).store(kv_cache::destination_of<Layout>(own_.cache, place), column_);
  }

  // The chunk's rows from position `start` on. The splits take turns at a few rows each.
  __device__ __forceinline__ void save(int start) const {
    constexpr int kRows = 4 / Tasks::kOverlap;
#pragma unroll 1
    for (int first = start + split_ * kRows; first < chunk_.end; first += kSplits<kRatio> * kRows) {
      Rows from = rows_from(first);
      Rows to = from;
      typename Rows::Row rows[kRows][Tasks::kOverlap];
#pragma unroll
      for (int i = 0; i < kRows; ++i, from.advance()) {
#pragma unroll
        for (int half = 0; half < Tasks::kOverlap; ++half)
          rows[i][half] = from.load(half, i == 0 || from.position() < chunk_.end, false);
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i, to.advance()) {
        if (to.position() >= chunk_.end) break;
#pragma unroll
        for (int half = 0; half < Tasks::kOverlap; ++half) to.save(rows[i][half], half);
      }
    }
  }

  const CompressParams& params_;
  const billfish_compressor& own_;
  Chunk chunk_;
  int column_;
  int split_;
};

// The last sequence that starts at or before the row. Each round, the lanes try 32 evenly spaced ones.
__device__ __forceinline__ int sequence_of(const CompressParams& params, int row) {
  int first = 0;
  for (auto count = static_cast<int>(params.sequences); count > 1;) {
    const int step = ceil_div(count, kWarp);
    const int tried = lane_index() * step;
    const int passed =
        __popc(__ballot_sync(kAllLanes, tried < count && params.query_starts[first + tried] <= row));
    const int skipped = max(passed - 1, 0) * step;
    first += skipped;
    count = min(step, count - skipped);
  }
  return first;
}

struct Arguments : CompressParams {
  int key_blocks;
};

template <int kRatio, DType kDtype>
__global__ void __launch_bounds__(kSplits<kRatio>* kKeyThreads, 1)
    compress_kernel(const __grid_constant__ Arguments params) {
  __shared__ SharedStorage<kRatio> shared;
  const CompressTasks<kRatio> tasks(params);
  const bool is_for_index = kRatio == CompressParams::kIndexedRatio && block_index() >= params.key_blocks;
  const int index =
      is_for_index ? (block_index() - params.key_blocks) * kKeyWarps + warp_index() : block_index();
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (index >= tasks.count()) return;

  const CompressTask task = tasks.at(index, [&](int row) { return sequence_of(params, row); });
  if (is_for_index) {
    Compressor<kRatio, kDtype, IndexKeys>(params, params.index_compressor, task.chunk).run(task, shared);
  } else {
    Compressor<kRatio, kDtype, Keys>(params, params.key_compressor, task.chunk).run(task, shared);
  }
}

template <int kRatio>
void launch_at_ratio(const Stream& stream, const CompressParams& params) {
  const int tasks = CompressTasks<kRatio>(params).count();
  const Arguments arguments{params, params.key_compressor.ape == nullptr ? 0 : tasks};
  const int index_blocks = params.index_compressor.ape == nullptr ? 0 : ceil_div(tasks, kKeyWarps);
  const Grid grid{.blocks = arguments.key_blocks + index_blocks,
                  .threads = kSplits<kRatio> * kKeyThreads,
                  .needs_l1 = true};
  if (params.dtype == BILLFISH_F32)
    return launch<compress_kernel<kRatio, BILLFISH_F32>>(stream, grid, arguments);
  launch<compress_kernel<kRatio, BILLFISH_BF16>>(stream, grid, arguments);
}

}  // namespace
}  // namespace billfish::cuda::compress

void billfish::cuda::launch_compress(const Stream& stream, size_t /*tile*/, const CompressParams& params) {
  if (params.ratio == CompressParams::kIndexedRatio)
    return compress::launch_at_ratio<CompressParams::kIndexedRatio>(stream, params);
  compress::launch_at_ratio<CompressParams::kDenseRatio>(stream, params);
}
