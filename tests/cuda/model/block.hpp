// The threads of one block. A warp runs as far as it can before another does, and so does a lane, which
// makes a missing barrier as harmful as it can be.
#pragma once

#include <array>
#include <functional>
#include <vector>

namespace billfish::gpu_model {

inline constexpr int kLanes = 32;
inline constexpr int kMaxThreads = 1024;

// Grids and blocks have one dimension.
struct Index {
  unsigned x;
};

// Of the running thread.
struct Position {
  Index thread;
  Index block;
  Index threads;
  Index blocks;
};
inline Position position;

struct Order {
  bool last_warp_first;
  bool last_lane_first;
};

// Runs `kernel` in each thread of the block at `position`.
void run_block(const std::function<void()>& kernel, Order order);

// As on a GPU, threads that have returned count as arrived.
void meet_block();

// The last lane to arrive calls `operation` once, with every lane's operands.
using LaneOperands = std::array<void*, kLanes>;
using WarpOperation = void (*)(const LaneOperands&);
void meet_warp(WarpOperation operation, void* operands);

template <typename Operands>
Operands& operands_of(const LaneOperands& lanes, int lane) {
  return *static_cast<Operands*>(lanes[lane]);
}

// Threads that wait for another to wake them.
class Sleepers {
 public:
  void sleep();
  void wake_all();
  [[nodiscard]] int count() const { return static_cast<int>(threads_.size()); }

 private:
  std::vector<unsigned> threads_;
};

// Ends the program with the thread's position. AddressSanitizer adds its calls.
[[noreturn]] void fault(const char* what);

}  // namespace billfish::gpu_model
