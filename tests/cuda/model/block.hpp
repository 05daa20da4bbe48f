// The threads of one block. A warp runs as far as it can before another does, and so does a lane, which
// makes a missing barrier as harmful as it can be.
#pragma once

#include <array>
#include <functional>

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

// Ends the program as a sanitizer does, with the thread's position and its calls.
[[noreturn]] void fault(const char* what);

}  // namespace billfish::gpu_model
