#include "ops/router/op.hpp"

#include <cmath>

#include "core/boundary.hpp"
#include "core/call_checks.hpp"
#include "core/struct_size.hpp"
#include "cuda/runtime/buffer.hpp"
#include "select/run.hpp"

namespace billfish::api {
namespace {

void check_groups(Router& router) {
  if (router.groups == 0) router.groups = 1;
  if (router.groups == 1 && router.groups_kept == 0) router.groups_kept = 1;
  require_range("router.groups", router.groups, 1, router.experts);
  require_range("router.groups_kept", router.groups_kept, 1, router.groups);
  if (router.experts % router.groups != 0) {
    fail(BILLFISH_INVALID_ARGUMENT, "router.groups is {}, which does not divide the {} experts",
         router.groups, router.experts);
  }
  const int group_size = router.experts / router.groups;
  if (router.groups > 1 && router.selection_bias != nullptr && group_size < 2) {
    fail(BILLFISH_INVALID_ARGUMENT,
         "router.groups is {}, which leaves 1 expert in each, but with a selection bias a group needs 2",
         router.groups);
  }
  if (router.top_k > router.groups_kept * group_size) {
    fail(BILLFISH_INVALID_ARGUMENT, "router.top_k is {}, but only {} experts compete", router.top_k,
         router.groups_kept * group_size);
  }
}

size_t needed_workspace(const Router& router, int64_t tokens) {
  return tokens == 0 ? 0
                     : select::workspace_bytes<ops::Route>(router.device.kind, {router, {.tokens = tokens}});
}

Call checked_call(const Device& device, const Router& router, Call call, const RouterChoice& choice) {
  refuse_input_scales(call);
  const bool hashed = router.hash_table != nullptr;
  const int64_t slots = call.tokens * router.top_k;
  if (router.device.kind == BILLFISH_CUDA) require_aligned("router.weight", router.weight, kGpuLoadBytes);
  const std::initializer_list<Region> read = {
      check_input(call, router.hidden, router.device.kind),
      check_array("router.weight", router.weight, router.experts * router.hidden,
                  dtype_bytes(router.weight_dtype)),
      check_optional_array("router.logit_bias", router.logit_bias, router.experts, sizeof(float)),
      check_optional_array("router.selection_bias", router.selection_bias, router.experts, sizeof(float)),
      check_optional_array("router.hash_table", router.hash_table,
                           hashed ? router.vocabulary * router.top_k : 0, sizeof(int32_t)),
      hashed ? check_array("token_ids", choice.token_ids, call.tokens, sizeof(int64_t))
             : Region("token_ids", nullptr, 0)};
  const Region ids = check_array("ids", choice.ids, slots, sizeof(int32_t));
  const Region weights = check_array("weights", choice.weights, slots, sizeof(float));
  const Region workspace = check_workspace(call, needed_workspace(router, call.tokens));
  ids.require_apart({weights, workspace});
  weights.require_apart({workspace});
  for (const Region* written : {&ids, &weights, &workspace}) written->require_apart(read);
  require_reachable(device, call.stream, read);
  require_reachable(device, call.stream, {ids, weights, workspace});
  return call;
}

// On the CPU only: a GPU's memory cannot be read without synchronising.
void check_hashed_tokens(const Router& router, std::span<const int64_t> token_ids) {
  for (size_t token = 0; token < token_ids.size(); ++token) {
    const int64_t row = token_ids[token];
    if (row < 0 || row >= router.vocabulary) {
      fail(BILLFISH_INVALID_ARGUMENT, "token_ids[{}] is {}, but the hash table has tokens 0 to {}", token,
           row, router.vocabulary - 1);
    }
    for (const int32_t expert : std::span(router.hash_table + row * router.top_k, router.top_k)) {
      if (expert >= 0 && expert < router.experts) continue;
      fail(BILLFISH_BAD_DATA,
           "router.hash_table gives token {} expert {}, but there are only experts 0 to {}", row, expert,
           router.experts - 1);
    }
  }
}

}  // namespace

Router checked_router(Router router) {
  check_named_device("router.device", router.device);
  router.dtype = or_bf16(router.dtype);
  require_dtype("router.dtype", router.dtype, {BILLFISH_BF16, BILLFISH_F16});
  router.weight_dtype = or_bf16(router.weight_dtype);
  require_dtype("router.weight_dtype", router.weight_dtype, {BILLFISH_BF16, BILLFISH_F32});
  require_range("router.reserved", router.reserved, 0, 0);
  require_range("router.score", router.score, BILLFISH_SOFTMAX, BILLFISH_SQRT_SOFTPLUS);
  check_depth("router.hidden", router.hidden);
  require_range("router.experts", router.experts, 1, kMaxExperts);
  require_range("router.top_k", router.top_k, 1, kMaxTopK);
  check_groups(router);
  if (!std::isfinite(router.scale)) {
    fail(BILLFISH_INVALID_ARGUMENT, "router.scale is {}, but must be finite", router.scale);
  }
  if (router.scale == 0) router.scale = 1;
  if (router.hash_table != nullptr) require_range("router.vocabulary", router.vocabulary, 1, INT32_MAX);
  return router;
}

size_t route_workspace_bytes(const Router& router, int64_t tokens) {
  check_tokens("tokens", tokens);
  return needed_workspace(checked_router(router), tokens);
}

void route(const Router& router, const Call& call, const RouterChoice& choice) {
  const Router settings = checked_router(router);
  check_tokens("call.tokens", call.tokens);
  if (call.tokens == 0) return;
  const Device& device = select::device_of(settings.device);
  const auto [kernel, tile] = select::choose<ops::Route>(device, {settings, call, choice});
  const cuda::DeviceScope scope(device);
  const RouteParams params{settings, checked_call(device, settings, call, choice), choice};
  if (device.kind == BILLFISH_CPU && settings.hash_table != nullptr)
    check_hashed_tokens(settings, std::span(choice.token_ids, call.tokens));
  kernel->launch({device, call.stream}, tile, params);
}

}  // namespace billfish::api

billfish_status billfish_route_workspace_bytes(const billfish_router* router, int64_t tokens, size_t* bytes) {
  using namespace billfish;
  return guarded([&] {
    require_pointer("bytes", bytes);
    *bytes = api::route_workspace_bytes(read_struct("router", router), tokens);
  });
}

billfish_status billfish_route(const billfish_router* router, const billfish_call* call,
                               const int64_t* token_ids, int32_t* ids, float* weights) {
  using namespace billfish;
  return profiled(__func__, [&] {
    api::route(read_struct("router", router), read_struct("call", call), {token_ids, ids, weights});
  });
}
