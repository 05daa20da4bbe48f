#include "cuda/model/block.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <span>
#include <utility>

#include "cuda/model/fiber.hpp"

namespace billfish::gpu_model {
namespace {

static_assert(kMaxThreads <= fiber::kCount);
constexpr uint32_t kEveryLane = 0xFFFFFFFFU;

// Each mask has a bit for each lane. A lane that has returned is in none.
struct Warp {
  uint32_t ready = kEveryLane;
  uint32_t at_barrier = 0;
  uint32_t at_operation = 0;
  uint32_t asleep = 0;
  WarpOperation operation = nullptr;
  LaneOperands operands;
};

struct {
  const std::function<void()>* kernel;
  Order order;
  int warp_count;
  std::array<Warp, kMaxThreads / kLanes> warps;
} block;

Warp& own_warp() { return block.warps[position.thread.x / kLanes]; }
uint32_t own_bit() { return 1U << position.thread.x % kLanes; }

int first_ready_in(int warp) {
  const uint32_t ready = block.warps[warp].ready;
  return warp * kLanes +
         (block.order.last_lane_first ? kLanes - 1 - std::countl_zero(ready) : std::countr_zero(ready));
}

// -1 if there is none.
int first_ready() {
  for (int turn = 0; turn < block.warp_count; ++turn) {
    const int warp = block.order.last_warp_first ? block.warp_count - 1 - turn : turn;
    if (block.warps[warp].ready != 0) return first_ready_in(warp);
  }
  return -1;
}

// For when no thread is ready.
void open_barrier() {
  for (Warp& warp : std::span(block.warps).first(block.warp_count)) {
    if (const uint32_t stuck = warp.asleep != 0 ? warp.asleep : warp.at_operation) {
      position.thread.x = (&warp - block.warps.data()) * kLanes + std::countr_zero(stuck);
      fault(warp.asleep != 0 ? "deadlock: this thread waits at a barrier that nobody will complete"
                             : "deadlock: this lane waits for others of its warp, which will not come");
    }
    warp.ready = std::exchange(warp.at_barrier, 0);
  }
}

// Returns when the thread is ready again, which for one that has returned is in a later block.
void suspend() {
  const int own = static_cast<int>(position.thread.x);
  own_warp().ready &= ~own_bit();
  int next = own_warp().ready != 0 ? first_ready_in(own / kLanes) : first_ready();
  if (next < 0) {
    open_barrier();
    next = first_ready();
  }
  if (next < 0) return fiber::leave(own);
  position.thread.x = next;
  fiber::pass(own, next);
}

[[noreturn]] void run_thread() {
  for (;;) {
    (*block.kernel)();
    suspend();
  }
}

}  // namespace

void run_block(const std::function<void()>& kernel, Order order) {
  block.kernel = &kernel;
  block.order = order;
  block.warp_count = static_cast<int>(position.threads.x) / kLanes;
  std::fill_n(block.warps.begin(), block.warp_count, Warp{});
  position.thread.x = first_ready();
  fiber::enter(static_cast<int>(position.thread.x), run_thread);
}

void meet_block() {
  own_warp().at_barrier |= own_bit();
  suspend();
}

void meet_warp(WarpOperation operation, void* operands) {
  Warp& warp = own_warp();
  if (warp.at_operation != 0 && warp.operation != operation) fault("lanes meet at different instructions");
  warp.operation = operation;
  warp.operands[position.thread.x % kLanes] = operands;
  warp.at_operation |= own_bit();
  if (warp.at_operation != kEveryLane) return suspend();
  operation(warp.operands);
  warp.ready = std::exchange(warp.at_operation, 0);
}

void Sleepers::sleep() {
  threads_.push_back(position.thread.x);
  own_warp().asleep |= own_bit();
  suspend();
}

void Sleepers::wake_all() {
  for (const unsigned thread : threads_) {
    Warp& warp = block.warps[thread / kLanes];
    warp.asleep &= ~(1U << thread % kLanes);
    warp.ready |= 1U << thread % kLanes;
  }
  threads_.clear();
}

void fault(const char* what) {
  std::fprintf(stderr, "Fault on the host model, in block %u, thread %u: %s\n", position.block.x,
               position.thread.x, what);
  std::abort();
}

}  // namespace billfish::gpu_model
