// The tensor bindings of billfish_hyper_connect and billfish_hyper_merge.
#include "core/call_checks.hpp"
#include "core/tensor_binding.hpp"
#include "ops/hyper/op.hpp"

namespace billfish::binding {
namespace {

// Checks the streams and the update, whose post and comb are the next arguments.
billfish_hyper_call read_hyper_streams(Arguments& arguments, const Tensor& streams, const Tensor& y) {
  constexpr int64_t kStreams = HyperParams::kStreams;
  const int64_t width = streams.size(-1);
  const Sizes tokens = streams.leading(2);
  streams.require_dtype({kBfloat16});
  streams.require_shape(tokens, {kStreams, width});

  const Tensor post = y ? arguments.tensor("post") : arguments.optional_tensor("post");
  const Tensor comb = y ? arguments.tensor("comb") : arguments.optional_tensor("comb");
  y.require_dtype({kBfloat16});
  y.require_tokens(tokens, {width});
  post.require_tokens(tokens, {kStreams});
  comb.require_tokens(tokens, {kStreams, kStreams});
  for (const Tensor* weights : {&post, &comb}) {
    weights->require_dtype({kFloat32});
    weights->make_contiguous(kGpuLoadBytes);
  }
  // Flat tokens may lie any whole number of vectors apart.
  const int64_t stride = streams.rank() == 3 && streams.is_contiguous(1) ? streams.stride(0) : 0;
  const bool is_strided = stride >= kStreams * width * kActivationBytes &&
                          (reinterpret_cast<intptr_t>(streams.data) | stride) % kGpuLoadBytes == 0;
  if (!is_strided) streams.make_contiguous(kGpuLoadBytes);
  return {.struct_size = sizeof(billfish_hyper_call),
          .device = arguments.device(),
          .stream = arguments.stream(),
          .tokens = product(tokens),
          .width = width,
          .streams = streams.data,
          .streams_stride = is_strided ? stride : 0,
          .y = y.data,
          .y_stride = y.make_rows(kGpuLoadBytes),
          .update_post = post.as<float>(),
          .update_comb = comb.as<float>()};
}

void hyper_merge(Arguments& arguments) {
  const Tensor streams = arguments.tensor("streams");
  billfish_hyper_call call = read_hyper_streams(arguments, streams, arguments.tensor("y"));
  call.updated = arguments.output(kBfloat16, streams.leading(), call.width);
  check(billfish_hyper_merge(&call));
}

// It always has four outputs. Those that the call does not write have no columns.
void hyper_connect(Arguments& arguments) {
  constexpr int64_t kStreams = HyperParams::kStreams;
  const Tensor streams = arguments.tensor("streams");
  const Tensor y = arguments.optional_tensor("y");
  billfish_hyper_call call = read_hyper_streams(arguments, streams, y);
  const Tensor fn = arguments.tensor("fn");
  const Tensor scale = arguments.tensor("scale");
  const Tensor base = arguments.tensor("base");
  const Tensor norm = arguments.optional_tensor("norm");
  call.eps = static_cast<float>(arguments.real("eps"));
  call.norm_eps = static_cast<float>(arguments.real("norm_eps"));
  call.iterations = arguments.int64("iterations");

  const bool is_head = fn.size(0) == kStreams;
  call.features = is_head ? kStreams : HyperParams::kFeatures;
  for (const Tensor* weights : {&fn, &scale, &base}) weights->require_dtype({kFloat32});
  fn.require_shape({call.features, kStreams * call.width});
  if (!is_head || scale.rank() > 0) scale.require_shape({is_head ? 1 : 3});
  base.require_shape({call.features});
  norm.require_dtype({kBfloat16, torch_name(BILLFISH_F16), kFloat32});
  norm.require_shape({call.width});
  for (const Tensor* weights : {&fn, &norm}) weights->make_contiguous(kGpuLoadBytes);
  for (const Tensor* weights : {&scale, &base}) weights->make_contiguous();
  call.fn = fn.as<float>();
  call.scale = scale.as<float>();
  call.base = base.as<float>();
  call.norm = norm.data;
  call.norm_dtype = norm.code();

  check(billfish_hyper_workspace_bytes(&call, &call.workspace_bytes));
  call.updated = arguments.output(kBfloat16, streams.leading(), y ? call.width : 0);
  call.x = arguments.output(kBfloat16, streams.leading(2), call.width);
  call.post = static_cast<float*>(arguments.output(kFloat32, streams.leading(2), is_head ? 0 : kStreams));
  call.comb = static_cast<float*>(arguments.output(kFloat32, streams.leading(), is_head ? 0 : kStreams));
  call.workspace = arguments.workspace(call.workspace_bytes);
  check(billfish_hyper_connect(&call));
}

const Binding kHyperMergeBinding("hyper_merge", hyper_merge);
const Binding kHyperConnectBinding("hyper_connect", hyper_connect);

}  // namespace
}  // namespace billfish::binding
