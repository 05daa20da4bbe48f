// Cuts billfish_compress into tasks that may run in any order, or at once.
//
// A sequence's rows in a call are its chunk. Its state is a ring of values and a ring of gates, with position
// p in row p % ring. An entry's window is the positions that it pools. There are three kinds of task:
//
//   one for each sequence       the entries whose windows start before the chunk: only they read the state
//   another for each sequence   saves to the state the rows that later entries will need
//   one for each `ratio` rows   the entry of the first of those rows, if its window is all in the chunk
//
// If the saved rows could wrap round to those that are being read, the first task saves them, after it reads.
#pragma once

#include "ops/kv_cache/entries.hpp"

namespace billfish::kv_cache {

struct Chunk {
  [[nodiscard]] BILLFISH_HOST_DEVICE int row_of(int position) const { return first_row + (position - start); }

  int sequence = 0;
  int slot = 0;
  int first_row = 0;
  int start = 0;  // positions; a padding sequence has none
  int end = 0;
};

struct CompressTask {
  Chunk chunk;
  int first_entry = 0;
  int end_entry = 0;
  int saved_rows = 0;  // the chunk's last
};

template <int kRatio>
class CompressTasks {
 public:
  static constexpr int kOverlap = CompressParams::overlap_of(kRatio);
  static constexpr int kWindow = kOverlap * kRatio;

  BILLFISH_HOST_DEVICE explicit CompressTasks(const CompressParams& params) : params_(params) {}

  // Negative for entry 0 if windows overlap.
  static BILLFISH_HOST_DEVICE int window_start(int entry) { return (entry + 1) * kRatio - kWindow; }
  static BILLFISH_HOST_DEVICE int last_position(int entry) { return (entry + 1) * kRatio - 1; }

  [[nodiscard]] BILLFISH_HOST_DEVICE int ring() const { return kWindow + params_.drafts; }

  [[nodiscard]] BILLFISH_HOST_DEVICE int count() const {
    const auto tokens = static_cast<int>(params_.tokens);
    return 2 * static_cast<int>(params_.sequences) + (tokens < kWindow ? 0 : ceil_div(tokens, kRatio));
  }

  // `sequence_of(row)` finds the last sequence that starts at or before the row, or else 0.
  template <typename SequenceOf>
  [[nodiscard]] BILLFISH_HOST_DEVICE CompressTask at(int index, SequenceOf sequence_of) const {
    const auto sequences = static_cast<int>(params_.sequences);
    const int row = (index - 2 * sequences) * kRatio;
    const bool resumes = index < sequences;
    const Chunk chunk = chunk_of(row >= 0 ? sequence_of(row) : index - (resumes ? 0 : sequences));
    const int first_entry = entry_of(chunk.start);
    const int end_entry = entry_of(chunk.end);
    const int first_inside = least(entry_of(chunk.start + kWindow - 1), end_entry);
    if (row >= 0) {
      const int entry = entry_of(chunk.start + row - chunk.first_row);
      if (row < chunk.first_row || entry < first_inside || entry >= end_entry) return {};
      return {chunk, entry, entry + 1};
    }

    const int earliest_resume = chunk.end - least(params_.drafts, chunk.end);
    const int needed = chunk.end - window_start(entry_of(earliest_resume));
    const bool wraps = first_inside > first_entry && chunk.end - window_start(first_entry) > ring();
    return {chunk, first_entry, resumes ? first_inside : first_entry,
            resumes == wraps ? least(needed, chunk.end - chunk.start) : 0};
  }

 private:
  static BILLFISH_HOST_DEVICE int least(int a, int b) { return a < b ? a : b; }
  // Unsigned, so that it is only a shift.
  static BILLFISH_HOST_DEVICE int entry_of(uint32_t position) { return static_cast<int>(position / kRatio); }

  [[nodiscard]] BILLFISH_HOST_DEVICE Chunk chunk_of(int sequence) const {
    const int slot = params_.state_slots[sequence];
    const int first_row = params_.query_starts[sequence];
    const auto tokens = static_cast<int>(params_.tokens);
    const int end_row = least(params_.query_starts[sequence + 1], tokens);
    // When decoding, sequence b has row b. Guessing that saves a GPU a trip to memory.
    const int guess = params_.positions[least(sequence, tokens - 1)];
    // Not `||`, which would make each load wait for the one before.
    if ((slot < 0) | (slot >= params_.state_count) | (first_row < 0) | (first_row >= end_row)) return {};
    const int start = first_row == sequence ? guess : params_.positions[first_row];
    if (start < 0 || start > CompressParams::kMaxPosition) return {};
    return {sequence, slot, first_row, start, start + (end_row - first_row)};
  }

  const CompressParams& params_;
};

}  // namespace billfish::kv_cache
