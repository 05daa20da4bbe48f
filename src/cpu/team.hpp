// How many of OpenMP's threads a call takes, and how they divide its work.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "cpu/threads.hpp"

namespace billfish::cpu {

// As many as OpenMP would start, but no more than the calling thread's affinity mask and the cgroup's quota
// can keep running, unless OMP_NUM_THREADS says otherwise.
int team_size();

inline int threads_for(int64_t work) { return is_worth_threads(work) ? team_size() : 1; }

// The items of one stage. Each thread starts on its own contiguous share, whose weights it touched first when
// they were prepared, and then takes what slower threads have left.
class Shares {
 public:
  Shares(int64_t items, int threads);

  // Every thread of the team calls this once, and leaves when all items are done.
  template <typename Visit>
  void work(const Visit& visit) {
    const int own = own_share();
    for (int turn = 0; turn < count_; ++turn) {
      Share& share = shares_[(own + turn) % count_];
      const std::atomic_ref next(share.next);
      // Looking first leaves the line of a finished share in every thread's cache.
      while (next.load(std::memory_order_relaxed) < share.end) {
        const int64_t item = next.fetch_add(1, std::memory_order_relaxed);
        if (item < share.end) visit(item);
      }
    }
#pragma omp barrier
  }

 private:
  static constexpr int kMostShares = 128;  // more threads go halves

  struct alignas(64) Share {
    int64_t next;
    int64_t end;
  };

  [[nodiscard]] int own_share() const;

  int count_;
  std::array<Share, kMostShares> shares_;
};

}  // namespace billfish::cpu
