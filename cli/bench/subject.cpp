#include "bench/workload.hpp"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>

#include "core/workspace.hpp"
#include "cpu/system.hpp"
#include "cuda/runtime/runtime.hpp"

namespace billfish::cli {
namespace {

// Weights are used again only after this many times the cache's size has been read.
constexpr double kCacheMargin = 4;

Layer routed_part(ExpertsShape shape, billfish_options options, const billfish_layer_info& whole) {
  shape.shared_width = shape.shared_gate = 0;
  options.device = whole.device;
  options.backend = whole.backend;
  return Layer::experts(shape, options);
}

// Points the layer's matrices at copies on the device, and returns the copies. Experts that repeat share one.
std::map<const void*, Buffer> upload(const Device& device, checkpoint::MoeLayer& layer) {
  std::map<const void*, Buffer> copies;
  const auto upload_array = [&](const void*& data, int64_t stride, int64_t rows, int64_t /*row_bytes*/) {
    const auto [copy, is_new] = copies.try_emplace(data, device, stride * rows);
    if (is_new) copy->second.write(0, data, stride * rows);
    data = copy->second.data();
  };
  checkpoint::for_each_matrix(layer, [&](const Encoding& encoding, Matrix& matrix) {
    for_each_array(encoding, matrix, upload_array);
  });
  return copies;
}

struct RouterScratch {
  int32_t* ids;
  float* weights;
  uint8_t* workspace;
  size_t workspace_bytes;
  size_t bytes;
};

RouterScratch cut_router_scratch(const Router& router, int64_t tokens, void* memory) {
  const size_t workspace_bytes = route_workspace_bytes(router, tokens);
  WorkspaceCutter cutter(memory);
  return {cutter.take<int32_t>(tokens * router.top_k), cutter.take<float>(tokens * router.top_k),
          cutter.take<uint8_t>(static_cast<int64_t>(workspace_bytes)), workspace_bytes, cutter.bytes()};
}

}  // namespace

Subject::Subject(const checkpoint::MoeLayer& layer, const billfish_options& options, bool stage_on_gpu)
    : whole_(Layer::experts(layer.shape, options)),
      routed_(routed_part(layer.shape, options, info())),
      device_(info().device.kind == BILLFISH_CUDA ? cuda::describe_device(info().device.index)
                                                  : cpu::describe_device()) {
  const cuda::DeviceScope scope(device_);
  storage_.emplace_back(device_, info().storage_bytes);
  prepare(layer, stage_on_gpu && device_.kind == BILLFISH_CUDA);
  copy_weights(layer);
  place_router(layer.router);
  router_.dtype = options.dtype;
}

void Subject::prepare(checkpoint::MoeLayer layer, bool stage_on_gpu) {
  std::map<const void*, Buffer> staged;
  if (stage_on_gpu) staged = upload(device_, layer);
  const billfish_transfer transfer{
      .storage = storage_.front().data(),
      .storage_bytes = storage_.front().size(),
      .source_memory = stage_on_gpu ? BILLFISH_DEVICE_MEMORY : BILLFISH_HOST_MEMORY};
  const auto start = std::chrono::steady_clock::now();
  prepare_all(whole_, layer, transfer);
  const std::chrono::duration<double, std::milli> taken = std::chrono::steady_clock::now() - start;
  if (stage_on_gpu) prepare_milliseconds_ = taken.count();
}

void Subject::copy_weights(const checkpoint::MoeLayer& layer) {
  const ExpertsShape& shape = layer.shape;
  const size_t bytes = storage_.front().size();
  const double wanted = kCacheMargin * static_cast<double>(device_.cache_bytes);
  double copies = wanted / static_cast<double>(bytes);
  if (layer.shared && device_.kind == BILLFISH_CUDA) {
    // Every call reads the shared expert, with as little as one token's experts in between.
    copies = wanted / static_cast<double>(shape.top_k * expert_bytes(shape));
  }
  constexpr size_t kMaxCopies = 64;
  while (static_cast<double>(storage_.size()) < copies && storage_.size() < kMaxCopies) {
    try {
      storage_.emplace_back(device_, bytes);
    } catch (const Failure& failure) {
      if (failure.status() != BILLFISH_OUT_OF_MEMORY) throw;
      storage_.resize(1);
      print_message("There is no memory for copies of the weights, so a cache may serve some of them.");
      return;
    }
    if (device_.kind == BILLFISH_CUDA) {
      cuda::copy_async(storage_.back().data(), storage_.front().data(), bytes, nullptr);
      cuda::synchronize(nullptr);
    } else {
      std::memcpy(storage_.back().data(), storage_.front().data(), bytes);
    }
  }
}

void Subject::place_router(const checkpoint::RouterWeights& weights) {
  constexpr int kCopies = 64;  // as many as a round has calls
  const int copies = device_.kind == BILLFISH_CUDA ? kCopies : 1;
  for (int copy = 0; copy < copies; ++copy) {
    router_weights_.push_back(weights.f32_weight.empty() ? Buffer(device_, weights.weight)
                                                         : Buffer(device_, weights.f32_weight));
  }
  logit_bias_ = Buffer(device_, weights.logit_bias);
  selection_bias_ = Buffer(device_, weights.selection_bias);
  router_ = weights.settings;
  router_.device = info().device;
  router_.weight = router_weights_.front().data();
  router_.logit_bias = logit_bias_.data<float>();
  router_.selection_bias = selection_bias_.data<float>();
  router_.vocabulary = 0;  // a hash layer is timed as one that chooses by score
}

size_t Subject::workspace_bytes(int64_t tokens) const {
  return std::max({whole_.workspace_bytes(tokens), routed_.workspace_bytes(tokens),
                   cut_router_scratch(router_, tokens, nullptr).bytes});
}

Measurement Subject::measure(Workload& workload, bool with_router, bool with_shared_expert) const {
  const auto run = [&](int index, Call call, const Routing& routing) {
    if (with_router) run_router(index, call);
    call.storage = storage_[index % storage_.size()].data();
    (with_shared_expert ? whole_ : routed_).run(call, routing);
  };
  return workload.measure(run, workspace_bytes(workload.tokens()), with_shared_expert);
}

Measurement Subject::measure(Workload& workload, const Layer& routed) const {
  const auto run = [&](int index, Call call, const Routing& routing) {
    call.storage = storage_[index % storage_.size()].data();
    routed.run(call, routing);
  };
  return workload.measure(run, routed.workspace_bytes(workload.tokens()), false);
}

double Subject::router_microseconds(const Workload& workload) const {
  const auto run = [&](int index, const Call& call, const Routing& /*routing*/) { run_router(index, call); };
  return workload.time(run, workspace_bytes(workload.tokens()));
}

void Subject::run_router(int index, Call call) const {
  Router router = router_;
  router.weight = router_weights_[index % router_weights_.size()].data();
  const RouterScratch scratch = cut_router_scratch(router, call.tokens, call.workspace);
  call.workspace = scratch.workspace;
  call.workspace_bytes = scratch.workspace_bytes;
  route(router, call, nullptr, scratch.ids, scratch.weights);
}

}  // namespace billfish::cli
