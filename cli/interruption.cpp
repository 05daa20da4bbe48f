#include "interruption.hpp"

#include <atomic>
#include <stdexcept>

namespace billfish::cli {
namespace {

std::atomic<int> pending_signal{0};  // the handler may run on any of OpenMP's threads

}  // namespace

DeferredInterruption::DeferredInterruption() {
  for (size_t index = 0; index < kSignals.size(); ++index) {
    earlier_[index] = std::signal(kSignals[index], [](int number) { pending_signal = number; });
    if (earlier_[index] == SIG_IGN) std::signal(kSignals[index], SIG_IGN);  // as under nohup
  }
}

DeferredInterruption::~DeferredInterruption() {
  for (size_t index = 0; index < kSignals.size(); ++index) std::signal(kSignals[index], earlier_[index]);
  if (const int number = pending_signal.exchange(0)) std::raise(number);
}

void DeferredInterruption::throw_if_pending() {
  if (pending_signal != 0) throw std::runtime_error("interrupted");
}

}  // namespace billfish::cli
