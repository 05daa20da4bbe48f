// The tensor binding of billfish_route.
#include "core/call_checks.hpp"
#include "core/tensor_binding.hpp"

namespace billfish::binding {
namespace {

void route(Arguments& arguments) {
  const Tensor weight = arguments.tensor("weight");
  const Tensor input = arguments.tensor("input");
  const Tensor logit_bias = arguments.optional_tensor("logit_bias");
  const Tensor selection_bias = arguments.optional_tensor("selection_bias");
  const Tensor hash_table = arguments.optional_tensor("hash_table");
  const Tensor token_ids = arguments.optional_tensor("token_ids");
  weight.require_rank(2);
  weight.require_dtype({kBfloat16, kFloat32});
  require_range("the count of experts", weight.size(0), 1, kMaxExperts);
  const billfish_router router{.struct_size = sizeof router,
                               .device = arguments.device(),
                               .dtype = input.code(),
                               .score = arguments.choice<billfish_score>("score", kScores),
                               .hidden = weight.size(1),
                               .experts = static_cast<int32_t>(weight.size(0)),
                               .top_k = arguments.int32("top_k"),
                               .groups = arguments.int32("groups"),
                               .groups_kept = arguments.int32("groups_kept"),
                               .normalize = arguments.int32("normalize"),
                               .scale = static_cast<float>(arguments.real("scale")),
                               .weight = weight.data,
                               .logit_bias = logit_bias.as<float>(),
                               .selection_bias = selection_bias.as<float>(),
                               .hash_table = hash_table.as<int32_t>(),
                               .vocabulary = hash_table ? hash_table.size(0) : 0,
                               .weight_dtype = weight.code()};
  for (const Tensor* bias : {&logit_bias, &selection_bias}) {
    bias->require_dtype({kFloat32});
    bias->require_shape({router.experts});
  }
  hash_table.require_dtype({kInt32});
  hash_table.require_shape({router.vocabulary, router.top_k});
  const int64_t tokens = input.require_rows_of(router.hidden);
  token_ids.require_dtype({kInt64});
  token_ids.require_tokens(input.leading(), {});
  for (const Tensor* each : {&weight, &logit_bias, &selection_bias, &hash_table, &token_ids})
    each->make_contiguous();
  const int64_t input_stride = input.make_rows(kGpuLoadBytes);

  size_t bytes = 0;
  check(billfish_route_workspace_bytes(&router, tokens, &bytes));
  auto* ids = static_cast<int32_t*>(arguments.output(kInt32, input.leading(), router.top_k));
  auto* weights = static_cast<float*>(arguments.output(kFloat32, input.leading(), router.top_k));
  const billfish_call call{.struct_size = sizeof call,
                           .tokens = tokens,
                           .input = input.data,
                           .input_stride = input_stride,
                           .workspace = arguments.workspace(bytes),
                           .workspace_bytes = bytes,
                           .stream = arguments.stream()};
  check(billfish_route(&router, &call, token_ids.as<int64_t>(), ids, weights));
}

const Binding kRouteBinding("route", route);

}  // namespace
}  // namespace billfish::binding
