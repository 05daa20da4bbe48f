// Times billfish_hyper_connect with the planner's tile and with each of the others, beside the time that its
// bytes would take at the measured bandwidth. The last call of each run is compared with the reference, and
// the exit status is 1 if any is wrong.
#include <fmt/core.h>

#include <cmath>
#include <cstdio>

#include "bench/ceilings.hpp"
#include "core/dtype.hpp"
#include "cuda/runtime/buffer.hpp"
#include "cuda/runtime/runtime.hpp"
#include "formats/random_weights.hpp"
#include "formats/reference.hpp"
#include "ops/hyper/op.hpp"

namespace billfish::cli {
namespace {

using Entry = billfish_status (*)(const billfish_hyper_call*);

// A chain of calls, as in a model: each has its own weights, which together are three times the cache, and
// merges the x, post and comb of the call before into the streams that it left.
class HyperBench {
 public:
  HyperBench(const Device& device, int64_t width, int64_t most_tokens)
      : device_(device), width_(width), weights_(weights_bytes() / 4) {
    const auto normal = reference::random_normal(std::ssize(weights_), BILLFISH_F16, 1, 0.008F);
    std::ranges::transform(normal, weights_.begin(), f16_to_float);
    std::fill(weights_.begin() + 97 * width, weights_.end(), 1.0F);  // the scales and the base
    for (int64_t i = 0; i < width; ++i) store_float(&weights_[96 * width], BILLFISH_BF16, i, 1);  // the norm
    layers_ = static_cast<int>(3 * device.cache_bytes / weights_bytes() + 1);
    all_weights_ = Buffer(device, layers_ * weights_bytes());
    for (int layer = 0; layer < layers_; ++layer)
      all_weights_.write(layer * weights_bytes(), weights_.data(), weights_bytes());

    const std::vector<uint16_t> bits = reference::random_normal(width * 4 * 61, BILLFISH_BF16, 2);
    for (Buffer& state : states_) state = Buffer(device, most_tokens * token_bytes());
    for (size_t offset = 0; offset < states_[2].size(); offset += bits.size() * 2)
      states_[2].write(offset, bits.data(), std::min(bits.size() * 2, states_[2].size() - offset));
    const billfish_hyper_call call = call_of(most_tokens, 0);
    size_t bytes = 0;
    billfish_hyper_workspace_bytes(&call, &bytes);
    workspace_ = Buffer(device, bytes);
  }

  // Each array once.
  [[nodiscard]] double bytes(int64_t tokens) const {
    return static_cast<double>(2 * tokens * token_bytes() + weights_bytes());
  }

  // Nothing if the result is wrong.
  std::optional<double> microseconds(int64_t tokens, const char* backend,
                                     Entry entry = billfish_hyper_connect) {
    const int calls = tokens > 256 ? 8 : layers_;  // the streams of a long batch clear the cache themselves
    const double time = median_microseconds(device_, calls, [&](int index, void* stream) {
      billfish_hyper_call call = call_of(tokens, index);
      call.stream = stream;
      call.backend = backend;
      if (entry(&call) != BILLFISH_OK) throw std::runtime_error(billfish_last_error());
    });
    if (!is_last_token_right(call_of(tokens, calls - 1), entry == billfish_hyper_connect))
      return std::nullopt;
    return time;
  }

 private:
  [[nodiscard]] size_t weights_bytes() const { return (97 * width_ + 64) * sizeof(float); }
  [[nodiscard]] int64_t token_bytes() const { return 10 * width_ + 80; }

  // The first call reads the third state, which never changes.
  [[nodiscard]] billfish_hyper_call call_of(int64_t tokens, int index) const {
    const uint8_t* from = states_[index == 0 ? 2 : (index - 1) % 2].data();
    uint8_t* to = states_[index % 2].data();
    const int64_t x = tokens * 8 * width_;
    const int64_t post = tokens * 10 * width_;
    const int64_t comb = post + tokens * 16;
    const float* weights = all_weights_.data<float>() + index % layers_ * weights_.size();
    return {.struct_size = sizeof(billfish_hyper_call),
            .device = {device_.kind, device_.index},
            .tokens = tokens,
            .width = width_,
            .streams = from,
            .y = from + x,
            .update_post = reinterpret_cast<const float*>(from + post),
            .update_comb = reinterpret_cast<const float*>(from + comb),
            .updated = to,
            .fn = weights,
            .scale = weights + 97 * width_,
            .base = weights + 97 * width_,
            .norm = weights + 96 * width_,
            .norm_dtype = BILLFISH_BF16,
            .features = HyperParams::kFeatures,
            .eps = 1e-6F,
            .norm_eps = 1e-6F,
            .iterations = 20,
            .x = to + x,
            .post = reinterpret_cast<float*>(to + post),
            .comb = reinterpret_cast<float*>(to + comb),
            .workspace = workspace_.data(),
            .workspace_bytes = workspace_.size()};
  }

  [[nodiscard]] bool is_last_token_right(billfish_hyper_call call, bool has_x) const {
    std::vector<std::vector<uint8_t>> copies;
    const auto last = [&](const void* array, int64_t bytes) {
      uint8_t* copy = copies.emplace_back(bytes).data();
      const uint8_t* row = static_cast<const uint8_t*>(array) + (call.tokens - 1) * bytes;
      for (const Buffer& state : states_) {
        if (row >= state.data() && row < state.data() + state.size())
          state.read(row - state.data(), copy, bytes);
      }
      return static_cast<void*>(copy);
    };
    const auto matches = [&](const void* array, DType dtype, const std::vector<double>& wanted) {
      const void* found = last(array, std::ssize(wanted) * dtype_bytes(dtype));
      const double largest = std::ranges::max(wanted);
      for (int64_t i = 0; i < std::ssize(wanted); ++i) {
        if (!(std::abs(reference::element_value(found, dtype, i) - wanted[i]) <= largest / 64)) return false;
      }
      return true;
    };
    call.streams = last(call.streams, 8 * width_);
    call.y = last(call.y, 2 * width_);
    call.update_post = static_cast<float*>(last(call.update_post, 16));
    call.update_comb = static_cast<float*>(last(call.update_comb, 64));
    call.fn = weights_.data();
    call.norm = &weights_[96 * width_];
    call.scale = call.base = &weights_[97 * width_];
    const std::vector<double> streams = reference::hyper_merge(call, 0);
    const reference::HyperToken wanted = reference::hyper_connect(call, streams);
    return matches(call.updated, BILLFISH_BF16, streams) &&
           (!has_x || (matches(call.x, BILLFISH_BF16, reference::hyper_norm(call, wanted.collapsed)) &&
                       matches(call.comb, BILLFISH_F32, wanted.comb)));
  }

  Device device_;
  int64_t width_;
  std::vector<float> weights_;  // of one call
  int layers_ = 0;
  Buffer all_weights_;
  std::array<Buffer, 3> states_;  // streams, then x, post and comb
  Buffer workspace_;
};

// Returns whether every output was right.
bool print_times(const Device& device) {
  const bool is_gpu = device.kind == BILLFISH_CUDA;
  const std::vector<int64_t> token_counts =
      is_gpu ? std::vector<int64_t>{1, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192}
             : std::vector<int64_t>{1, 16, 512};
  const Ceilings ceilings = measure_ceilings(device, BILLFISH_ACTIVATIONS_EXACT);
  fmt::print("Microseconds on {}\n{:>6}{:>7}{:>9}{:>11}{:>11}", device.name, "width", "tokens", "floor",
             "planned", "merge");
  if (is_gpu) {
    fmt::print("{:>11}", "no PDL");
    for (const auto& tile : cuda::hyper::kTiles) fmt::print("{:>11}", tile.name);
  }
  bool is_right = true;
  const auto print = [&](std::optional<double> time) {
    is_right &= time.has_value();
    fmt::print("{:>11}", time ? fmt::format("{:.1f}", *time) : "WRONG");
  };
  for (const int64_t width : {4096, 7168}) {
    HyperBench bench(device, width, token_counts.back());
    for (const int64_t tokens : token_counts) {
      fmt::print("\n{:>6}{:>7}{:>9.1f}", width, tokens, ceilings.floor_microseconds({bench.bytes(tokens)}));
      print(bench.microseconds(tokens, nullptr));
      print(bench.microseconds(tokens, nullptr, billfish_hyper_merge));
      if (!is_gpu) continue;
      billfish_set_pdl(0);  // as before SM90
      print(bench.microseconds(tokens, nullptr));
      billfish_set_pdl(1);
      for (const auto& tile : cuda::hyper::kTiles) print(bench.microseconds(tokens, tile.name));
      std::fflush(stdout);
    }
  }
  fmt::print("\n");
  return is_right;
}

}  // namespace
}  // namespace billfish::cli

int main() try {
  using namespace billfish;
  const Device cpu{.name = "the CPU", .cache_bytes = size_t{32} << 20};
  return cli::print_times(cuda::unavailable() ? cpu : cuda::describe_device(0)) ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
