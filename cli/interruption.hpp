#pragma once

#include <array>
#include <csignal>

namespace billfish::cli {

// Holds back the signals that end a program, so that a command can first remove what it has half written.
// One that came meanwhile is delivered when this is destroyed.
class DeferredInterruption {
 public:
  DeferredInterruption();
  ~DeferredInterruption();
  DeferredInterruption(const DeferredInterruption&) = delete;
  DeferredInterruption& operator=(const DeferredInterruption&) = delete;

  static void throw_if_pending();

 private:
  static constexpr std::array kSignals{SIGHUP, SIGINT, SIGTERM};
  std::array<void (*)(int), kSignals.size()> earlier_{};
};

}  // namespace billfish::cli
