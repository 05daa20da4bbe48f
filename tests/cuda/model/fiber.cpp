// ucontext only starts a fiber: its switches make a system call, and the tests need hundreds of millions.
#include "cuda/model/fiber.hpp"

#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <array>
#include <cstddef>

namespace billfish::gpu_model::fiber {
namespace {

// Enough for a sanitizer's report. The odd part keeps the stacks' tops out of each other's cache sets.
constexpr size_t kStackBytes = 256 * 1024 + 17 * 64;

struct Context {
  void* registers[5];  // as __builtin_setjmp defines them
  bool started;
};

alignas(64) std::byte stacks[kCount][kStackBytes];
std::array<Context, kCount> fibers;
Context host{.started = true};
void (*entry_point)();

// AddressSanitizer is told that all the fibers are one stack, so passing between them costs it nothing.
struct {
  const void* bottom;
  size_t bytes;
  bool just_left;
} host_stack;

void note_arrival() {
  if (!host_stack.just_left) return;
  host_stack.just_left = false;
  __sanitizer_finish_switch_fiber(nullptr, &host_stack.bottom, &host_stack.bytes);
}

[[gnu::noinline]] void start(Context& context) {
  static ucontext_t fresh;
  context.started = true;
  getcontext(&fresh);
  fresh.uc_stack = {.ss_sp = stacks[&context - fibers.data()], .ss_size = kStackBytes};
  const auto begin = [] {
    note_arrival();
    entry_point();
  };
  makecontext(&fresh, +begin, 0);
  setcontext(&fresh);
}

// The compiler requires the jump to be in another function than its target.
[[gnu::noinline]] void resume(Context& context) {
  if (!context.started) start(context);
  __builtin_longjmp(context.registers, 1);
}

}  // namespace

void enter(int first, void (*entry)()) {
  static void* fake_stack;
  entry_point = entry;
  host_stack.just_left = true;
  __sanitizer_start_switch_fiber(&fake_stack, stacks, sizeof stacks);
  if (__builtin_setjmp(host.registers) == 0) resume(fibers[first]);
  __sanitizer_finish_switch_fiber(fake_stack, nullptr, nullptr);
}

void pass(int from, int to) {
  if (__builtin_setjmp(fibers[from].registers) == 0) resume(fibers[to]);
  note_arrival();
}

void leave(int from) {
  __sanitizer_start_switch_fiber(nullptr, host_stack.bottom, host_stack.bytes);
  if (__builtin_setjmp(fibers[from].registers) == 0) resume(host);
  note_arrival();
}

}  // namespace billfish::gpu_model::fiber

// Fibers cannot share a fake stack, and the leak check needs ptrace, which many containers forbid.
[[gnu::visibility("default")]] const char* __asan_default_options() {
  return "detect_stack_use_after_return=0:detect_leaks=0:handle_abort=1";
}
