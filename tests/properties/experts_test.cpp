#include <gtest/gtest.h>

#include <map>
#include <random>

#include "properties/layouts.hpp"

namespace billfish::testing {
namespace {

class DrawnExperts {
 public:
  DrawnExperts() : shape_{.encoding = draw_encoding()} {
    shape_.hidden = kDepthMultiple * draw("hidden", 1, 6);
    shape_.width = draw_depth("width", shape_.encoding, 160);
    shape_.experts = static_cast<int>(draw("experts", 1, 7));
    shape_.top_k = static_cast<int>(draw("top-k", 1, 10));
    shape_.gating = static_cast<billfish_gating>(draw("gating", BILLFISH_SWIGLU, BILLFISH_RELU2));
    if (shape_.gating == BILLFISH_SITU) {
      shape_.limit = shape_.up_limit = draw_one("limit", {0.5F, 7.0F});
    } else if (has_gate(shape_.gating)) {
      shape_.limit = draw_one("limit", {0.0F, 0.5F, 7.0F});
    }
    shape_.gate_up_bias = draw_flag("gate and up biases") ? 1 : 0;
    shape_.down_bias = draw_flag("down bias") ? 1 : 0;
    shape_.weights_on_input = shape_.gate_up_bias == 0 && draw_flag("weights on the input") ? 1 : 0;
    if (draw_flag("shared expert")) {
      shape_.shared_encoding = draw_encoding();
      shape_.shared_width = draw_depth("shared width", shape_.shared_encoding, 160);
      shape_.shared_gate = draw_flag("shared gate") ? 1 : 0;
    }
    if (draw_flag("latent width")) {
      shape_.latent = kDepthMultiple * draw("latent", 1, 6);
      shape_.latent_in_encoding = draw_encoding();
      shape_.latent_out_encoding = draw_encoding();
    }
    const uint64_t seed = draw_seed();
    const DType scales = draw_scales_dtype();
    for (const LayerPart& part : parts_of(shape_)) {
      for (int number = part.number; number < (part.number == 0 ? shape_.experts : part.number + 1); ++number)
        weights_[number] = reference::random_expert(shape_, number, seed, scales);
    }
  }

  [[nodiscard]] const ExpertsShape& shape() const { return shape_; }

  [[nodiscard]] Layer layer(const billfish_options& options, SpacedMatrices& matrices) const {
    Layer layer = Layer::experts(shape_, options);
    for (const auto& [expert, own] : weights_) {
      layer.prepare_expert(expert, matrices.add(own.gate), matrices.add(own.up), matrices.add(own.down));
    }
    return layer;
  }

  [[nodiscard]] std::vector<double> expected(const std::vector<double>& input,
                                             const reference::Choice& choice) const {
    return reference::experts(
        shape_, [this](int expert) { return weights_.at(expert).view(); }, input, choice);
  }

 private:
  ExpertsShape shape_;
  std::map<int, reference::OwnedExpert> weights_;
};

// Ids crowd on a few experts or spread over all, repeat, and miss. They come through an offset or a map.
class DrawnRouting {
 public:
  DrawnRouting(const ExpertsShape& shape, int64_t tokens)
      : top_k_(shape.top_k),
        ids_dtype_(draw_one("ids' dtype", {BILLFISH_I32, BILLFISH_I64})),
        weights_dtype_(draw_one("weights' dtype", {BILLFISH_F32, BILLFISH_BF16, BILLFISH_F16})),
        offset_(static_cast<int>(draw("expert offset", 0, 3))),
        weights_(tokens * top_k_ * dtype_bytes(weights_dtype_)) {
    std::mt19937_64 random(draw_seed());
    if (draw_flag("expert map")) map_.resize(offset_ + shape.experts);
    for (int32_t& expert : map_) expert = static_cast<int>(random() % (shape.experts + 2)) - 1;
    const int64_t spread = draw("ids in use", 1, shape.experts);
    const uint64_t missing_quarters = draw("quarters that miss", 0, 4);
    const bool wide = ids_dtype_ == BILLFISH_I64;
    const std::array<int64_t, 5> strays{-1, offset_ - 1, offset_ + shape.experts,
                                        wide ? INT64_MIN : INT32_MIN,
                                        wide ? (int64_t{1} << 32) + offset_ : INT32_MAX};
    for (int64_t slot = 0; slot < tokens * top_k_; ++slot) {
      const int64_t id = random() % 4 < missing_quarters ? strays[random() % strays.size()]
                                                         : offset_ + static_cast<int64_t>(random() % spread);
      wide_ids_.push_back(id);
      narrow_ids_.push_back(static_cast<int32_t>(id));
      choice_.ids.push_back(expert_for(id, shape.experts));
      choice_.weights.push_back(static_cast<double>(random() % 65) / 32);  // exact in every dtype
      store_float(weights_.data(), weights_dtype_, slot, static_cast<float>(choice_.weights.back()));
    }
  }

  [[nodiscard]] const reference::Choice& choice() const { return choice_; }

  [[nodiscard]] billfish_routing from(int64_t token) const {
    const int64_t slot = token * top_k_;
    return {.ids = ids_dtype_ == BILLFISH_I64 ? static_cast<const void*>(wide_ids_.data() + slot)
                                              : narrow_ids_.data() + slot,
            .weights = weights_.data() + slot * dtype_bytes(weights_dtype_),
            .ids_dtype = ids_dtype_,
            .weights_dtype = weights_dtype_,
            .expert_map = map_.empty() ? nullptr : map_.data(),
            .expert_map_size = static_cast<int32_t>(map_.size()),
            .expert_offset = map_.empty() ? offset_ : 0};
  }

 private:
  [[nodiscard]] int expert_for(int64_t id, int experts) const {
    if (id < 0 || id >= offset_ + experts) return -1;
    return map_.empty() ? static_cast<int>(id) - offset_ : map_[id];
  }

  int top_k_;
  DType ids_dtype_;
  DType weights_dtype_;
  int offset_;
  std::vector<uint8_t> weights_;
  std::vector<int32_t> map_;
  std::vector<int64_t> wide_ids_;
  std::vector<int32_t> narrow_ids_;
  reference::Choice choice_;
};

TEST(ExpertsProperty, AnyShapeAndRoutingMatchesTheOracle) {
  check_property([] {
    const DrawnExperts experts;
    const int64_t hidden = experts.shape().hidden;
    const int64_t tokens = draw("tokens", 0, 24);
    const DrawnRouting drawn(experts.shape(), tokens);
    const billfish_routing routing = drawn.from(0);
    const billfish_options common = draw_options();
    const Spacing spacing = draw_spacing();
    const Bits input = reference::random_normal(tokens * hidden, common.dtype, 1);
    const std::vector<double> expected =
        experts.expected(reference::widen(input, common.dtype), drawn.choice());
    for (const billfish_options& options : on_each_backend(common)) {
      SpacedMatrices matrices(spacing);
      const Bits output = output_of(experts.layer(options, matrices), input, spacing, &routing);
      demand_close(reference::widen(output, options.dtype), expected, hidden, reference::kLayerTolerance,
                   options.backend);
    }
  });
}

TEST(ExpertsProperty, PartOfAnInvariantBatchGivesTheSameBits) {
  check_property([] {
    const DrawnExperts experts;
    const int64_t hidden = experts.shape().hidden;
    const int64_t tokens = draw("tokens", 1, 24);
    const int64_t first = draw("first token", 0, tokens - 1);
    const int64_t end = draw("end", first + 1, tokens);
    const DrawnRouting drawn(experts.shape(), tokens);
    const billfish_routing of_whole = drawn.from(0);
    const billfish_routing of_part = drawn.from(first);
    billfish_options common = draw_options();
    common.batch_invariant = 1;
    common.activations = draw_one(
        "activations", {BILLFISH_ACTIVATIONS_EXACT, BILLFISH_ACTIVATIONS_FP8, BILLFISH_ACTIVATIONS_INT8});
    const Spacing spacing = draw_spacing();
    const auto part = [&](const Bits& rows) {
      return Bits(rows.begin() + first * hidden, rows.begin() + end * hidden);
    };
    const Bits input = reference::random_normal(tokens * hidden, common.dtype, 1);
    for (const billfish_options& options : on_each_backend(common)) {
      SpacedMatrices matrices(spacing);
      const Layer layer = experts.layer(options, matrices);
      demand(output_of(layer, part(input), spacing, &of_part) == part(output_of(layer, input, {}, &of_whole)),
             options.backend);
    }
  });
}

}  // namespace
}  // namespace billfish::testing
