#include "bench/ceilings.hpp"

#include <algorithm>
#include <chrono>
#include <memory>
#include <vector>

#if BILLFISH_CUDA_BUILT
#include "cuda/runtime/driver.hpp"
#endif

namespace billfish::cli {
namespace {

// `round` returns its own time. The first one warms up and does not count.
double median_round(size_t most_rounds, const std::function<double()>& round) {
  constexpr size_t kMinRounds = 3;
  constexpr double kEnoughMicroseconds = 1e6;
  round();
  std::vector<double> times;
  for (double total = 0; times.size() < most_rounds; total += times.back()) {
    if (times.size() >= kMinRounds && total > kEnoughMicroseconds) break;
    times.push_back(round());
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

#if BILLFISH_CUDA_BUILT
template <typename Handle, typename Create>
auto owned(cudaError_t (*destroy)(Handle*), Create create) {
  Handle* handle = nullptr;
  cuda::check(create(&handle), "setting up a benchmark");
  return std::unique_ptr<Handle, cudaError_t (*)(Handle*)>(handle, destroy);
}

double median_replay(int calls, const TimedCall& call, int most_rounds) {
  const auto stream = owned(cudaStreamDestroy, cudaStreamCreate);
  const auto start = owned(cudaEventDestroy, cudaEventCreate);
  const auto stop = owned(cudaEventDestroy, cudaEventCreate);
  cuda::check(cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal), "capturing a graph");
  for (int index = 0; index < calls; ++index) call(index, stream.get());
  const auto graph =
      owned(cudaGraphDestroy, [&](cudaGraph_t* made) { return cudaStreamEndCapture(stream.get(), made); });
  const auto replay = owned(cudaGraphExecDestroy, [&](cudaGraphExec_t* made) {
    return cudaGraphInstantiate(made, graph.get(), 0);
  });
  return median_round(most_rounds, [&] {
    cuda::check(cudaEventRecord(start.get(), stream.get()), "timing a graph");
    cuda::check(cudaGraphLaunch(replay.get(), stream.get()), "replaying a graph");
    cuda::check(cudaEventRecord(stop.get(), stream.get()), "timing a graph");
    cuda::check(cudaEventSynchronize(stop.get()), "waiting for a graph");
    float milliseconds = 0;
    cuda::check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()), "timing a graph");
    return milliseconds * 1e3;
  });
}
#endif

}  // namespace

double median_microseconds([[maybe_unused]] const Device& device, int calls, const TimedCall& call,
                           int most_rounds) {
#if BILLFISH_CUDA_BUILT
  if (device.kind == BILLFISH_CUDA) return median_replay(calls, call, most_rounds) / calls;
#endif
  return median_round(most_rounds, [&] {
    const auto start = std::chrono::steady_clock::now();
    for (int index = 0; index < calls; ++index) call(index, nullptr);
    return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() /
           calls;
  });
}

}  // namespace billfish::cli
