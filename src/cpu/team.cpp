#include "cpu/team.hpp"

#include <omp.h>

#include <algorithm>
#include <cstdlib>

#include "cpu/system.hpp"

namespace billfish::cpu {

int team_size() {
  static const bool is_chosen = std::getenv("OMP_NUM_THREADS") != nullptr;
  if (is_chosen) return omp_get_max_threads();
  static const int quota = cgroup_processors("").value_or(INT32_MAX);
  return std::min({omp_get_max_threads(), omp_get_num_procs(), quota});
}

Shares::Shares(int64_t items, int threads) : count_(std::min(threads, kMostShares)) {
  for (int share = 0; share < count_; ++share) {
    shares_[share] = {items * share / count_, items * (share + 1) / count_};
  }
}

int Shares::own_share() const { return omp_get_thread_num() * count_ / omp_get_num_threads(); }

}  // namespace billfish::cpu
