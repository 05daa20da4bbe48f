#pragma once

#include <algorithm>

#include "core/error.hpp"
#include "ops/moe/gpu_backend.hpp"

namespace billfish::cuda {

// The prepared projections that follow one header.
struct WeightsAfterHeader {
  const uint8_t* first;
  uint64_t layout_hash;
};

// One GEMM, from its description to its launch. It starts out dense.
class PlannedGemm {
 public:
  PlannedGemm(const GpuBackend& backend, const Target& target, GemmParams problem, const uint8_t* weights,
              const WeightsAfterHeader& after_header)
      : plan_(backend.plan(target, problem)), is_down_(problem.is_down) {
    const Projection& projection = problem.projection;
    gemm_ = {.weights = weights,
             .header_distance = static_cast<size_t>(weights - after_header.first) + kHeaderBytes,
             .layout_hash = after_header.layout_hash,
             .layout = packed_layout(projection, problem.packing),
             .k = static_cast<int>(projection.k),
             .gated = projection.gated && !problem.defers_gating,
             .fine_scales = problem.has_fine_scales(),
             .slots_per_input_row = 1,
             .output_dtype = target.dtype,
             .source = TileSource::kDense,
             .slots = static_cast<int>(problem.slots),
             .tile_count = static_cast<int>(ceil_div(problem.slots, tile().tokens))};
    if (tile().splitting != nullptr) gemm_.splits = plan_splits(target.device, problem, *tile().splitting);
  }

  // A linear layer's.
  PlannedGemm(const GpuBackend& backend, const Target& target, const Projection& projection, int64_t tokens,
              const uint8_t* weights)
      : PlannedGemm(backend, target, {projection, tokens, 1, true}, weights,
                    {weights, layout_hash(backend, target, {&projection, 1})}) {}

  [[nodiscard]] const ops::Gemm::Tile& tile() const { return plan_.kernel->tiles[plan_.tile]; }
  [[nodiscard]] GemmArguments& arguments() { return gemm_; }

  void connect(const void* input, int64_t input_stride, void* output, int64_t output_stride) {
    if (input_stride > UINT32_MAX) {
      fail(BILLFISH_UNSUPPORTED, "input_stride is {} bytes, and on a GPU the limit is {}", input_stride,
           UINT32_MAX);
    }
    gemm_.input = static_cast<const uint8_t*>(input);
    gemm_.input_stride = static_cast<uint32_t>(input_stride);
    gemm_.output = static_cast<uint8_t*>(output);
    gemm_.output_stride = output_stride;
  }

  // A dense GEMM needs split_bytes() of workspace.
  void keep_splits_in(float* sums) { gemm_.splits.sums = sums; }

  // Turns to the rows that `params` write, if any, and completes them with the rows that they have to read.
  [[nodiscard]] ActivationsParams read_quantized(ActivationsParams params) {
    if (params.rows == 0) return params;
    // Rows in order read their scales as runs. Gathered ones find the next in the same sector.
    if (gemm_.source == TileSource::kDense) {
      params.output.scale_row_step = 1;
      params.output.scale_group_step = params.rows;
    }
    params.input = gemm_.input;
    params.input_stride = gemm_.input_stride;
    params.weights = reinterpret_cast<const Trailer*>(gemm_.weights + gemm_.layout.trailer_offset);
    params.routing = gemm_.routing;
    params.experts = is_down_ || gemm_.routing.skip_padding != 0 ? gemm_.experts : 0;
    params.weighted = gemm_.weighted;
    gemm_.quantized = params.output;
    if (params.bf16_copy != nullptr)
      connect(params.bf16_copy, int64_t{gemm_.k} * 2, gemm_.output, gemm_.output_stride);
    return params;
  }

  // Turns to the caller's e4m3 rows, once it is connected to them.
  void read_e4m3(const Call& call) {
    gemm_.quantized = {const_cast<uint8_t*>(gemm_.input),
                       const_cast<float*>(call.input_scales),
                       gemm_.input_stride,
                       gemm_.k,
                       static_cast<uint32_t>(call.input_scales_stride / sizeof(float)),
                       static_cast<uint32_t>(call.input_scales_group_stride / sizeof(float))};
  }

  void launch(const Stream& stream, Pdl pdl, Prefetch prefetch = {}) {
    gemm_.pdl = pdl;
    gemm_.prefetch = prefetch;
    plan_.kernel->launch(stream, plan_.tile, gemm_);
  }

  // With more tokens there are several waves of blocks, and separate grids fit more of them. Every block of
  // the joint grid has shared memory for either format, and smaller multiprocessors would hold too few.
  [[nodiscard]] bool can_launch_with(const PlannedGemm& shared, const Device& device) const {
    return tile().launch_with_shared != nullptr && shared.plan_.kernel->layout.joins_grid &&
           shared.gemm_.slots == 1 && device.shared_bytes_per_block > 2 * select::kPortableSharedBytes;
  }

  void launch_with(PlannedGemm& shared, const Stream& stream, Pdl pdl) {
    gemm_.pdl = shared.gemm_.pdl = pdl;
    tile().launch_with_shared(stream, gemm_, shared.gemm_);
  }

  // Of a dense GEMM, with their header and trailer, if memory bounds it and they can stay in L2.
  [[nodiscard]] Prefetch early_weights(const Device& device) const {
    const size_t bytes = gemm_.header_distance + gemm_.layout.bytes;
    if (gemm_.slots > kMaxUngroupedSlots || bytes > device.cache_bytes * 2 / 5) return {};
    return {gemm_.weights - gemm_.header_distance, static_cast<uint32_t>(bytes),
            static_cast<uint32_t>(bytes)};
  }

  // Of a grouped GEMM, which starts with the first experts that have tokens.
  [[nodiscard]] Prefetch first_experts_weights(const Device& device) const {
    const size_t bytes = std::min(gemm_.layout.shifts_offset * gemm_.experts, device.cache_bytes / 4);
    return {gemm_.weights, static_cast<uint32_t>(bytes),
            static_cast<uint32_t>(std::min<size_t>(bytes, gemm_.layout.shifts_offset)), gemm_.expert_bytes};
  }

 private:
  select::Plan<ops::Gemm> plan_;
  bool is_down_;
  GemmArguments gemm_{};
};

}  // namespace billfish::cuda
