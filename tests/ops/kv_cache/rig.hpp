// Calls of billfish/kv_cache.h on random rows, with every byte that they may write held to the reference.
#pragma once

#include <billfish/kv_cache.h>

#include <map>

#include "ops/kv_cache/reference.hpp"
#include "support/direct_rig.hpp"

namespace billfish::testing::caches {

using Ints = std::vector<int32_t>;
using reference::keys::Entry;
using reference::keys::Values;

inline constexpr std::array kBackends{"cpu", "sm80"};
inline constexpr float kEps = 1e-6F;

// Rows of values that their dtype holds exactly.
struct Rows {
  // Normal, with a deviation that differs between groups of 64, by up to 2^spread each way.
  Rows(int64_t rows, int64_t width, DType type, uint32_t seed, int spread = 0);
  static Rows rotations(int64_t rows, uint32_t seed);

  [[nodiscard]] Values from(int64_t first) const { return Values(values).subspan(first * columns); }
  [[nodiscard]] Values row(int64_t index) const { return from(index).first(columns); }
  // With `gap` NaNs after each row.
  [[nodiscard]] Bytes bytes(int64_t gap = 0) const;
  [[nodiscard]] int64_t stride(int64_t gap) const {
    return gap == 0 ? 0 : (columns + gap) * dtype_bytes(dtype);
  }

  int64_t columns;
  DType dtype;
  std::vector<double> values;
};

// A paged cache that starts with every bit set. It states the layouts again, so that they are tested too.
class Pages {
 public:
  // `size` is 512 or 128. Of the `gap` after each page only the first bytes are touched, so it may be huge.
  Pages(const Device& device, int size, int64_t pages, int64_t page_entries, int64_t gap = 0);

  [[nodiscard]] const billfish_paged_cache& cache() const { return cache_; }
  // Each one's values and then its scales.
  [[nodiscard]] Bytes entries(const std::vector<int64_t>& slots) const;
  // The slots that are not listed must be as they started, and so must the gaps.
  void expect(const std::map<int64_t, Entry>& wanted) const;

 private:
  [[nodiscard]] Bytes page(int64_t index) const;
  [[nodiscard]] Bytes entry_in(const Bytes& page, int64_t index) const;

  int64_t value_bytes_, scale_bytes_, touched_bytes_;
  Buffer memory_;
  billfish_paged_cache cache_;
};

struct StoreProblem {
  Ints slots;
  Ints extra_slots;  // empty for no second cache
  int latent_size = 0;
  DType key_norm = BILLFISH_BF16;
  DType latent_norm = BILLFISH_BF16;
  int64_t pages = 3;
  int64_t page_entries = 2;
  int64_t page_gap = 0;
  int64_t gap = 0;  // after each row of the inputs
};

// Tests may change the rows before they call upload().
class StoreRun {
 public:
  StoreRun(const Device& device, const StoreProblem& given);
  void upload();
  void launch(const char* backend, void* stream = nullptr) const;
  void check() const;

  StoreProblem problem;
  int64_t tokens;
  Rows keys, key_norm, latent, latent_norm, rotations;
  Pages cache, extra_cache;

 private:
  Device device_;
  std::array<Buffer, 7> inputs_;
  Buffer normed_;
};

struct QueriesProblem {
  int64_t tokens;
  int heads;
  int index_heads = 0;
  DType weights = BILLFISH_F32;
  int64_t gap = 0;
};

class QueriesRun {
 public:
  QueriesRun(const Device& device, const QueriesProblem& given);
  void upload();
  void launch(const char* backend, void* stream = nullptr) const;
  void check() const;

  QueriesProblem problem;
  Rows queries, index_queries, weights, rotations;
  Buffer rotated, quantized, scaled;

 private:
  Device device_;
  std::array<Buffer, 4> inputs_;
};

struct LayerShape {
  int ratio;
  int sequences;
  int length;  // that each may reach
  DType dtype = BILLFISH_F32;
  int drafts = 0;
  std::vector<int> sizes = ratio == 4 ? std::vector{512, 128} : std::vector{512};
  int64_t page_entries = 256 / ratio;
  int64_t page_gap = 0;
  int64_t state_gap = 0;
  int64_t gap = 0;
  int shift = 1;  // sequence s reads the layer's projections from row s * shift, so 0 gives all one prompt
};

// Rows of one sequence in a call.
struct Piece {
  static constexpr int kPadding = -1;

  int sequence;
  int start;
  int count;
  int rejected = 0;  // the last rows hold other values than the sequence's own
};

// A layer's compressors, with a state and pages for each sequence. States start as NaN.
class Layer {
 public:
  struct Compressor {
    int size;
    Rows values, gates, ape, norm;
    Pages pages;
    Buffer state;
    int64_t state_bytes;
    std::array<Buffer, 4> inputs;
  };

  // The index tensors of a call, which a test may spoil before it is placed.
  struct Batch {
    std::vector<Piece> pieces;
    Ints query_starts, positions, state_slots, table;
  };

  Layer(const Device& device, const char* backend, LayerShape given);

  [[nodiscard]] Batch batch_of(const std::vector<Piece>& pieces) const;
  // A batch of the same sizes as the last goes to the same addresses.
  void place(const Batch& batch);
  void launch(void* stream = nullptr) const;
  void run(const std::vector<Piece>& pieces);

  void copy_state(int from_slot, int to_slot);
  // Each sequence must have its entries from position starts[s], or 0, to ends[s], and no others.
  void check(const Ints& ends, const Ints& starts = {}) const;
  [[nodiscard]] Bytes entries_of(int sequence) const;

  LayerShape shape;
  std::vector<Compressor> compressors;
  Ints slots;  // of each sequence's state

 private:
  [[nodiscard]] int64_t slot_of(int sequence, int entry) const;

  Device device_;
  const char* backend_;
  int table_pages_;
  Rows rotations_;  // of each entry
  std::array<Buffer, 5> inputs_;
};

class CacheTest : public DirectTest {
 protected:
  template <typename Run>
  static void check(Run&& run) {
    run.upload();
    run.launch(GetParam());
    run.check();
  }
};

}  // namespace billfish::testing::caches
