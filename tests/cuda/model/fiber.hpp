// Stacks that take turns on one host thread.
#pragma once

namespace billfish::gpu_model::fiber {

inline constexpr int kCount = 1024;

// Leaves the host's stack for fiber `first`, until one calls leave(). A new fiber starts in `entry`, which
// never returns; any other goes on from where it last stopped.
void enter(int first, void (*entry)());
void pass(int from, int to);
void leave(int from);

}  // namespace billfish::gpu_model::fiber
