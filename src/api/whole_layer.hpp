#pragma once

#include "api/layer.hpp"
#include "core/call_checks.hpp"
#include "core/workspace.hpp"
#include "ops/router/op.hpp"

namespace billfish::api {

// A layer with its router. They use the workspace in turn, and the choice lies before their part of it.
class WholeLayer {
 public:
  WholeLayer(const Experts& experts, const Router& router, int64_t tokens, void* workspace)
      : experts_(experts), router_(checked_router(router)) {
    const Target& target = experts_.target();
    if (router_.device.kind != target.device.kind ||
        (target.device.kind == BILLFISH_CUDA && router_.device.index != target.device.index))
      fail(BILLFISH_INVALID_ARGUMENT, "router.device is not the layer's, which is {}", target.device.name);
    require_dtype("router.dtype", router_.dtype, {target.dtype});
    require_range("router.hidden", router_.hidden, experts_.shape().hidden, experts_.shape().hidden);
    require_range("router.top_k", router_.top_k, experts_.shape().top_k, experts_.shape().top_k);
    steps_bytes_ = std::max(experts_.workspace_bytes(tokens), route_workspace_bytes(router_, tokens));
    WorkspaceCutter cutter(workspace);
    ids_ = cutter.take<int32_t>(tokens * router_.top_k);
    weights_ = cutter.take<float>(tokens * router_.top_k);
    steps_ = cutter.take<uint8_t>(static_cast<int64_t>(steps_bytes_));
    bytes_ = cutter.bytes();
  }

  [[nodiscard]] size_t workspace_bytes() const { return bytes_; }

  void run(Call call, const int64_t* token_ids, int32_t expert_offset) const {
    if (call.tokens == 0) return;
    check_workspace(call, bytes_);
    call.workspace = steps_;
    call.workspace_bytes = steps_bytes_;
    const Routing routing{.struct_size = sizeof(Routing),
                          .ids = ids_,
                          .weights = weights_,
                          .ids_dtype = BILLFISH_I32,
                          .weights_dtype = BILLFISH_F32,
                          .expert_offset = expert_offset};
    const auto choose = [&] { route(router_, call, {token_ids, ids_, weights_}); };
    experts_.run(call, routing, std::ref(choose));  // a reference, since a run must not allocate
  }

 private:
  const Experts& experts_;
  Router router_;
  int32_t* ids_;
  float* weights_;
  uint8_t* steps_;
  size_t steps_bytes_;
  size_t bytes_;
};

}  // namespace billfish::api
