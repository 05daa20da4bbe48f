#include "api/load.hpp"

#include <algorithm>

#include "api/shape_checks.hpp"
#include "select/select.hpp"

namespace billfish::api {
namespace {

// Small enough that progress moves, and that a batch is still in the page cache when it is repacked.
constexpr size_t kBatchBytes = size_t{128} << 20;

template <typename Shape>
select::Selection selection_for(const Shape& shape, const billfish_options& options) {
  check_options(options);
  check_shape(shape);
  return select::choose(select::this_machine(), options, select::projections_of(shape));
}

void report(const billfish_options& options, int64_t done, int64_t total) {
  if (options.progress != nullptr) options.progress(options.progress_context, done, total);
}

}  // namespace

Experts create(const ExpertsShape& shape, const billfish_options& options) {
  const select::Selection selection = selection_for(shape, options);
  return {shape, selection.target, {&selection.backend, 1}};
}

Linear create(const LinearShape& shape, const billfish_options& options) {
  const select::Selection selection = selection_for(shape, options);
  return {shape, selection.target, {&selection.backend, 1}};
}

LoadedRouter::LoadedRouter(const checkpoint::RouterWeights& source, const Target& target)
    : weight_(target.device, source.weight),
      logit_bias_(target.device, source.logit_bias),
      selection_bias_(target.device, source.selection_bias),
      hash_table_(target.device, source.hash_table),
      router_(source.view()) {
  router_.device = {target.device.kind, target.device.index};
  router_.dtype = target.dtype;
  router_.weight = weight_.data();
  router_.logit_bias = logit_bias_.data<float>();
  router_.selection_bias = selection_bias_.data<float>();
  router_.hash_table = hash_table_.data<int32_t>();
  router_ = checked_router(router_);
}

LoadedMoe load(const checkpoint::MoeLayer& source, const billfish_options& options) {
  const select::Selection selection = selection_for(source.shape, options);
  LoadedMoe layer{{source.shape, selection.target, {&selection.backend, 1}},
                  {source.router, selection.target}};

  const std::span experts(source.experts);
  const int64_t routed = std::ssize(experts);
  const int64_t total = routed + (source.shared ? 1 : 0);
  const int64_t batch = std::max<int64_t>(1, kBatchBytes / layer.experts.info().expert_bytes);
  report(options, 0, total);
  for (int64_t first = 0; first < routed; first += batch) {
    const int64_t count = std::min(batch, routed - first);
    layer.experts.prepare(static_cast<int>(first), experts.subspan(first, count), {});
    report(options, first + count, total);
  }
  if (source.shared) {
    layer.experts.prepare(BILLFISH_SHARED_EXPERT, {&*source.shared, 1}, {});
    report(options, total, total);
  }
  return layer;
}

Linear load(const checkpoint::LinearLayer& source, const billfish_options& options) {
  Linear layer = create(source.shape, options);
  report(options, 0, 1);
  layer.prepare(source.weight, {});
  report(options, 1, 1);
  return layer;
}

}  // namespace billfish::api
