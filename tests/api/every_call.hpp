#pragma once

#include "api/small_layers.hpp"

namespace billfish::testing {

// Experts, a linear layer and a router, each reading the output of the one before.
class EveryCall {
 public:
  EveryCall(const billfish_options& options, int64_t tokens, void* stream = nullptr)
      : experts_(random_experts(options)),
        linear_(random_linear(options)),
        router_({.kind = options.device.kind}),
        of_experts_(experts_, tokens),
        of_linear_(linear_, tokens),
        of_router_({.kind = options.device.kind}, tokens, route_workspace_bytes(router_.view, tokens)) {
    of_linear_.call.input = of_experts_.output.data();
    of_router_.call.input = of_linear_.output.data();
    of_experts_.call.stream = of_linear_.call.stream = of_router_.call.stream = stream;
  }

  void renew(int round) {
    for (Arguments* arguments : {&of_experts_, &of_linear_, &of_router_}) arguments->renew(round);
  }

  void update_weights(uint64_t seed) { prepare_random_experts(experts_, seed); }

  void run() const {
    experts_.run(of_experts_.call, of_experts_.routing);
    linear_.run(of_linear_.call);
    route(router_.view, of_router_.call, nullptr, of_router_.ids.data<int32_t>(),
          of_router_.weights.data<float>());
  }

  [[nodiscard]] bool wrote_outputs() const {
    return !of_experts_.output_untouched() && !of_linear_.output_untouched();
  }

  [[nodiscard]] std::vector<std::vector<uint8_t>> outputs() const {
    return {of_experts_.output.to_host<uint8_t>(), of_linear_.output.to_host<uint8_t>(),
            of_router_.ids.to_host<uint8_t>(), of_router_.weights.to_host<uint8_t>()};
  }

 private:
  Layer experts_;
  Layer linear_;
  RandomRouter router_;
  Arguments of_experts_;
  Arguments of_linear_;
  Arguments of_router_;
};

}  // namespace billfish::testing
