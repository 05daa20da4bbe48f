#include "soak/block.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "support/uploads.hpp"

namespace billfish::soak {
namespace {

constexpr int kNarrowest = 96;  // in a shorter row, the error of rounding is mostly chance
constexpr std::array kActivationNames{"exact", "fp8", "int8"};

Encoding draw_encoding(Dice& dice) {
  Encoding encoding = kFormats
                          .at(dice.one_in(3) ? dice.among<int>({BILLFISH_MXFP4, BILLFISH_FP8_BLOCK})
                                             : dice.below(kFormats.size()))
                          .usual_encoding();
  if (encoding.format == BILLFISH_FP8_BLOCK && dice.one_in(4)) encoding.block_rows = encoding.block_k = 32;
  // Both have room for F32 scales, which a block may draw.
  if (encoding.format == BILLFISH_INT4)
    encoding = dice.among({Encoding{BILLFISH_INT4, BILLFISH_F32_SCALES, 32}, Encoding{BILLFISH_INT4, 1, 64}});
  return encoding;
}

ExpertsShape draw_experts(Dice& dice, const Sizes& sizes) {
  ExpertsShape shape{.struct_size = sizeof(ExpertsShape), .encoding = draw_encoding(dice)};
  shape.hidden = draw_width(dice, sizes, kDepthMultiple);
  shape.width = draw_width(dice, sizes, k_multiple(shape.encoding));
  shape.experts =
      dice.spread(2, static_cast<int>(std::clamp<int64_t>(
                         sizes.most_weights / (3 * shape.hidden * shape.width), 2, sizes.most_experts)));
  shape.top_k = 1 + dice.below(std::min(shape.experts, 8));
  if (dice.one_in(2)) {
    shape.shared_encoding = dice.one_in(2) ? Encoding{BILLFISH_FP8_BLOCK, 128, 128} : draw_encoding(dice);
    shape.shared_width = draw_width(dice, sizes, k_multiple(shape.shared_encoding));
  }
  shape.gating = dice.among({BILLFISH_SWIGLU, BILLFISH_SWIGLU_GPT_OSS});
  shape.limit = dice.among({0.0F, 2.0F, 10.0F});
  shape.gate_up_bias = dice.one_in(4) ? 1 : 0;
  shape.down_bias = dice.one_in(4) ? 1 : 0;
  return shape;
}

LinearShape draw_linear(Dice& dice, const Sizes& sizes, int64_t hidden) {
  LinearShape shape{.struct_size = sizeof(LinearShape), .encoding = draw_encoding(dice)};
  shape.features = hidden + dice.among({0, dice.below(100)});
  shape.k = draw_width(dice, sizes, k_multiple(shape.encoding));
  shape.bias = dice.below(2);
  return shape;
}

template <typename Shape, typename Plan, typename Create>
ChosenLayer draw_layer(Dice& dice, const Block& block, const Shape& shape, Plan plan, Create create) {
  billfish_options options{.device = {block.stream.device().kind}, .dtype = block.dtype};
  options.batch_invariant = dice.one_in(4) ? 1 : 0;
  std::vector<Candidate> able;
  for (const billfish_activations activations :
       {dice.among({BILLFISH_ACTIVATIONS_EXACT, BILLFISH_ACTIVATIONS_EXACT, BILLFISH_ACTIVATIONS_FP8,
                    BILLFISH_ACTIVATIONS_FP8, BILLFISH_ACTIVATIONS_INT8}),
        BILLFISH_ACTIVATIONS_EXACT}) {
    options.activations = activations;
    for (const Candidate& candidate : plan(shape, options, 0)) {
      if (candidate.verdict == BILLFISH_FAILED_PROBE) {
        throw std::runtime_error(candidate.backend + " failed its probe: " + candidate.reason);
      }
      if (candidate.verdict == BILLFISH_CHOSEN || candidate.verdict == BILLFISH_OUTRANKED) {
        able.push_back(candidate);
      }
    }
    if (able.empty()) continue;
    const std::string& backend = able[dice.below(able.size())].backend;
    billfish_options named = options;
    named.backend = backend.c_str();
    return {create(shape, named), options, shape.encoding.format,
            backend + " " + kActivationNames.at(activations)};
  }
  throw std::runtime_error(fmt::format("no backend takes {}", format_name(shape.encoding)));
}

}  // namespace

int64_t draw_width(Dice& dice, const Sizes& sizes, int multiple) {
  return round_up(dice.spread(kNarrowest, sizes.widest), dice.among({multiple, 128}));
}

bool ChosenLayer::rounds_activations() const {
  const billfish_layer_info info = layer.info();
  return options.activations != BILLFISH_ACTIVATIONS_EXACT && info.exact_matrices < info.matrices;
}

std::string ChosenLayer::describe() const {
  return fmt::format("{} on {}{}", format_name({format}), label,
                     options.batch_invariant != 0 ? ", batch invariant" : "");
}

Block::Block(const Stream& on, const Sizes& sizes, Dice& dice)
    : stream(on),
      dtype(dice.among({BILLFISH_BF16, BILLFISH_BF16, BILLFISH_F16})),
      scales_dtype(dice.among({BILLFISH_E8M0, BILLFISH_F32})),
      shape(draw_experts(dice, sizes)),
      linear_shape(draw_linear(dice, sizes, shape.hidden)),
      score(dice.among({BILLFISH_SOFTMAX, BILLFISH_SIGMOID, BILLFISH_SQRT_SOFTPLUS})),
      linear(draw_layer(dice, *this, linear_shape, plan_linear, Layer::linear)),
      experts(draw_layer(dice, *this, shape, plan_experts, Layer::experts)),
      router_weight(reference::random_normal(shape.experts * shape.hidden, BILLFISH_BF16, dice.seed(),
                                             1 / std::sqrt(static_cast<float>(shape.hidden)))),
      device_router_weight(on.device(), router_weight) {
  replace_all(dice);
}

void Block::update(Dice& dice, Tally& tally) {
  ++version;
  if (dice.one_in(3)) {
    ++tally.whole_updates;
    return replace_all(dice);
  }
  ++tally.partial_updates;
  if (shape.shared_width > 0 && dice.one_in(4)) return replace_experts(BILLFISH_SHARED_EXPERT, 1, dice);
  const int first = dice.below(shape.experts);
  replace_experts(first, dice.spread(1, shape.experts - first), dice);
}

void Block::replace_all(Dice& dice) {
  linear_weight = reference::random_matrix(projection_of(linear_shape), dice.seed(), scales_dtype);
  linear.layer.prepare_linear(linear_weight.view(), {.stream = stream.handle()});
  replace_experts(0, shape.experts, dice);
  if (shape.shared_width > 0) replace_experts(BILLFISH_SHARED_EXPERT, 1, dice);
}

void Block::replace_experts(int first, int count, Dice& dice) {
  const bool uploaded = dice.one_in(2) && count <= 4;  // each tensor is an allocation of its own
  testing::Uploads uploads(stream.device());
  const auto source = [&](const reference::OwnedMatrix& matrix) {
    return uploaded ? uploads.add(matrix) : matrix.view();
  };
  std::vector<Matrix> gate;
  std::vector<Matrix> up;
  std::vector<Matrix> down;
  for (int expert = first; expert < first + count; ++expert) {
    const reference::OwnedExpert& weights = expert_weights[expert] =
        reference::random_expert(shape, expert, dice.seed(), scales_dtype);
    gate.push_back(source(weights.gate));
    up.push_back(source(weights.up));
    down.push_back(source(weights.down));
  }
  billfish_transfer transfer{.stream = stream.handle()};
  transfer.source_memory = uploaded ? BILLFISH_DEVICE_MEMORY : BILLFISH_HOST_MEMORY;
  experts.layer.prepare_experts(first, gate, up, down, transfer);
}

billfish_router Block::router_with(const uint16_t* weight) const {
  return {.struct_size = sizeof(billfish_router),
          .device = {stream.device().kind},
          .dtype = dtype,
          .score = score,
          .hidden = shape.hidden,
          .experts = shape.experts,
          .top_k = shape.top_k,
          .normalize = 1,
          .weight = weight};
}

size_t Block::workspace_bytes(int64_t tokens) const {
  return std::max({linear.layer.workspace_bytes(tokens), experts.layer.workspace_bytes(tokens),
                   route_workspace_bytes(router_with(device_router_weight.data<uint16_t>()), tokens)});
}

std::string Block::describe() const {
  return fmt::format(
      "{}, {} scales; linear [{}, {}], {}; top {} of {} experts, hidden {}, width {}, {}; shared width {}, "
      "{}",
      dtype == BILLFISH_BF16 ? "bf16" : "fp16", scales_dtype == BILLFISH_F32 ? "F32" : "E8M0",
      linear_shape.features, linear_shape.k, linear.describe(), shape.top_k, shape.experts, shape.hidden,
      shape.width, experts.describe(), shape.shared_width, format_name(shape.shared_encoding));
}

}  // namespace billfish::soak
