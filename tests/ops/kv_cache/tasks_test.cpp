// The tasks of billfish_compress may run in any order. A run shows a race only by luck, so this tries every
// small chunk.
#include <gtest/gtest.h>

#include <numeric>

#include "ops/kv_cache/compress_tasks.hpp"

namespace billfish::kv_cache {
namespace {

// Returns what is wrong with the tasks of a chunk that follows `before` rows of padding, or null.
template <int kRatio>
const char* fault_of(int drafts, int before, int start, int count) {
  const std::array query_starts{0, before, before + count};
  const std::array slots{-1, 0};
  const std::vector positions(before + count, start);
  const CompressParams params{{.tokens = before + count,
                               .sequences = 2,
                               .ratio = kRatio,
                               .drafts = drafts,
                               .query_starts = query_starts.data(),
                               .positions = positions.data(),
                               .state_slots = slots.data(),
                               .state_count = 1}};
  const CompressTasks<kRatio> tasks(params);
  const int window = kRatio == 4 ? 8 : 128;
  const int ring = window + drafts;
  const int end = start + count;
  std::vector<int> entries;
  std::vector<int> reader(ring, -1);  // of each row of the ring
  int saver = -1;
  int saved = 0;
  for (int index = 0; index < tasks.count(); ++index) {
    const CompressTask task = tasks.at(index, [&](int row) { return row < before ? 0 : 1; });
    for (int entry = task.first_entry; entry < task.end_entry; ++entry) {
      entries.push_back(entry);
      for (int t = std::max((entry + 1) * kRatio - window, 0); t < start; ++t) reader[t % ring] = index;
    }
    if (task.saved_rows == 0) continue;
    if (saver >= 0) return "two tasks save rows";
    saver = index;
    saved = task.saved_rows;
  }
  std::vector<int> completed(end / kRatio - start / kRatio);
  std::iota(completed.begin(), completed.end(), start / kRatio);
  if (entries != completed) return "an entry is missed or repeated";
  if (saved > std::min(ring, count)) return "too many rows are saved";
  for (int t = end - saved; t < end; ++t) {
    if (reader[t % ring] >= 0 && reader[t % ring] != saver) return "one task saves over what another reads";
  }
  const int first_needed = (std::max(end - drafts, 0) / kRatio + 1) * kRatio - window;
  return end - saved > std::max(first_needed, start) ? "a row that is needed is not saved" : nullptr;
}

template <int kRatio>
void check_chunks(int step) {
  for (const int drafts : {0, 1, 5, 128}) {
    for (int start = 0; start < 4 * kRatio; start += step) {
      for (int count = 1; count <= 5 * kRatio; ++count) {
        const int before = (start + count) % (kRatio + 1);
        ASSERT_STREQ(fault_of<kRatio>(drafts, before, start, count), nullptr)
            << count << " rows from position " << start << ", with " << drafts << " drafts";
      }
    }
  }
}

TEST(CompressTasks, WriteEachEntryOnceAndNeverRaceOnTheState) {
  check_chunks<4>(1);
  check_chunks<128>(43);
}

}  // namespace
}  // namespace billfish::kv_cache
