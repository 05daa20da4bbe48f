#include "core/boundary.hpp"
#include "core/call_checks.hpp"
#include "core/struct_size.hpp"
#include "ops/hyper/op.hpp"
#include "select/run.hpp"

namespace billfish {
namespace {

// Checks a call a part at a time, and fills in its strides. Without tokens it looks at no pointer.
class HyperChecks {
 public:
  explicit HyperChecks(const billfish_hyper_call* call) : params_{read_struct("call", call)} {
    check_named_device("call.device", params_.device);
    check_tokens("call.tokens", params_.tokens);
    require_range("call.width", params_.width, HyperParams::kWidthMultiple, HyperParams::kMaxWidth);
    require_multiple("call.width", params_.width, HyperParams::kWidthMultiple);
  }

  [[nodiscard]] size_t workspace_bytes() const {
    return select::workspace_bytes<ops::Hyper>(params_.device.kind, params_);
  }

  void merge() {
    params_.features = 0;
    if (params_.tokens == 0) return;
    require_pointer("call.y", params_.y);
    check_streams();
    run();
  }

  void connect() {
    if (params_.features != HyperParams::kFeatures && params_.features != kStreams) {
      fail(BILLFISH_INVALID_ARGUMENT, "call.features is {}, but must be 24, or 4 for the head",
           params_.features);
    }
    require_eps("call.eps", params_.eps, 1e-12F);  // which keeps Sinkhorn's factors in range
    require_eps("call.norm_eps", params_.norm_eps, 0);
    require_range("call.iterations", params_.iterations, 1, 1000);
    if (params_.tokens == 0) return;
    check_weights();
    check_streams();
    output(rows("call.x", params_.x, params_.x_stride, params_.width));
    if (params_.features == HyperParams::kFeatures) {
      output(vectors("call.post", params_.post, params_.tokens * kStreams));
      output(vectors("call.comb", params_.comb, params_.tokens * kStreams * kStreams));
    }
    require_bytes("call.workspace_bytes", params_.workspace_bytes, workspace_bytes());
    require_aligned("call.workspace", params_.workspace, kBufferAlignment);
    output({"call.workspace", params_.workspace, workspace_bytes()});
    run();
  }

 private:
  static constexpr int64_t kStreams = HyperParams::kStreams;

  static void require_eps(const char* name, float eps, float lowest) {
    if (eps >= lowest && eps <= 0.5F) return;
    fail(BILLFISH_INVALID_ARGUMENT, "{} is {}, but must be from {} to 0.5", name, eps, lowest);
  }

  Region rows(const char* name, const void* first, int64_t& stride, int64_t values) const {
    const int64_t alignment = row_alignment_on(params_.device, kActivationBytes);
    require_aligned(name, first, alignment);
    stride = aligned_stride({name, "_stride"}, stride, values * kActivationBytes, alignment);
    return Region(name, first, params_.tokens, values * kActivationBytes, stride);
  }

  Region vectors(const char* name, const void* first, int64_t values, int64_t value_bytes = 4) const {
    require_aligned(name, first, row_alignment_on(params_.device, value_bytes));
    return Region(name, first, values * value_bytes);
  }

  void input(const Region& region) { regions_[count_++] = region; }

  // Every input comes before the first output.
  void output(const Region& region) {
    for (const std::optional<Region>& other : regions_) {
      if (other) region.require_apart({*other});
    }
    input(region);
  }

  void check_weights() {
    input(vectors("call.fn", params_.fn, params_.features * kStreams * params_.width));
    input(check_array("call.scale", params_.scale, params_.features == kStreams ? 1 : 3, 4));
    input(check_array("call.base", params_.base, params_.features, 4));
    if (params_.norm == nullptr) return;
    require_dtype("call.norm_dtype", params_.norm_dtype, {BILLFISH_BF16, BILLFISH_F16, BILLFISH_F32});
    input(vectors("call.norm", params_.norm, params_.width, dtype_bytes(params_.norm_dtype)));
  }

  void check_streams() {
    input(rows("call.streams", params_.streams, params_.streams_stride, kStreams * params_.width));
    if (params_.y == nullptr) return;
    input(rows("call.y", params_.y, params_.y_stride, params_.width));
    input(vectors("call.update_post", params_.update_post, params_.tokens * kStreams));
    input(vectors("call.update_comb", params_.update_comb, params_.tokens * kStreams * kStreams));
    output(rows("call.updated", params_.updated, params_.updated_stride, kStreams * params_.width));
  }

  void run() const {
    select::run<ops::Hyper>({select::device_of(params_.device), params_.stream}, params_, params_.backend);
  }

  HyperParams params_;
  std::array<std::optional<Region>, 13> regions_;  // one for each pointer to an array
  size_t count_ = 0;
};

}  // namespace
}  // namespace billfish

billfish_status billfish_hyper_workspace_bytes(const billfish_hyper_call* call, size_t* bytes) {
  using namespace billfish;
  return guarded([&] {
    require_pointer("bytes", bytes);
    *bytes = HyperChecks(call).workspace_bytes();
  });
}

billfish_status billfish_hyper_connect(const billfish_hyper_call* call) {
  return billfish::profiled(__func__, [&] { billfish::HyperChecks(call).connect(); });
}

billfish_status billfish_hyper_merge(const billfish_hyper_call* call) {
  return billfish::profiled(__func__, [&] { billfish::HyperChecks(call).merge(); });
}
