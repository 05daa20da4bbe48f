#include "soak/job.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>

namespace billfish::soak {
namespace {

constexpr size_t kRepeatedBytes = 4 << 20;
constexpr int kSampledTokens = 8;

template <typename T>
void upload(const Stream& stream, const Buffer& to, const std::vector<T>& from) {
  stream.copy(to.data(), from.data(), to.size());
}

void append(std::vector<double>& rows, const void* elements, DType dtype, int64_t first, int64_t count) {
  for (int64_t index = first; index < first + count; ++index) {
    rows.push_back(load_float(elements, dtype, index));
  }
}

}  // namespace

Job::Layout Job::lay_out(const Block& block, int64_t tokens) {
  const auto after = [tokens](size_t start, int64_t row_bytes) {
    return start + round_up(tokens * row_bytes, kBufferAlignment);
  };
  Layout layout{.projected_stride = round_up(block.linear_shape.features * 2, 16)};
  layout.ids = after(0, layout.projected_stride);
  layout.weights = after(layout.ids, block.shape.top_k * sizeof(int32_t));
  layout.output = after(layout.weights, block.shape.top_k * sizeof(float));
  layout.bytes = after(layout.output, block.shape.hidden * 2);
  return layout;
}

Job::Job(const Block& block, const Buffer& workspace, int64_t tokens, Dice& dice, Tally& tally)
    : block_(block),
      workspace_(workspace),
      tokens_(tokens),
      layout_(lay_out(block, tokens)),
      repeats_(std::clamp(static_cast<int>(kRepeatedBytes / layout_.bytes), 2,
                          block.stream.device().kind == BILLFISH_CUDA ? 32 : 2)),
      routed_(dice.one_in(2)),
      ids_(tokens * block.shape.top_k),
      weights_(ids_.size()),
      device_input_(block.stream.device(), tokens * block.linear_shape.k * 2),
      device_ids_(block.stream.device(), ids_.size() * sizeof(int32_t)),
      device_weights_(block.stream.device(), weights_.size() * sizeof(float)),
      outputs_(block.stream.device(), repeats_ * layout_.bytes) {
  // Before there is any data, which a graph must not depend on.
  if (dice.one_in(2)) {
    replay_ = block.stream.capture([this] {
      for (int repeat = 0; repeat < repeats_ / 2; ++repeat) call(repeat);
    });
    ++tally.graphs;
  }
  renew(dice);
}

std::string Job::describe() const {
  return fmt::format("{} tokens, {}, {}; {}", tokens_, routed_ ? "routed" : "given ids",
                     replay_ ? "in a graph" : "no graph", block_.describe());
}

void Job::renew(Dice& dice) {
  judged_version_ = -1;
  input_ = reference::random_normal(tokens_ * block_.linear_shape.k, block_.dtype, dice.seed());
  // From even loads to all on one expert, and from no empty slots to most.
  const int experts = block_.shape.experts;
  const int first = dice.below(experts);
  const int busy = dice.among({experts, dice.spread(1, experts)});
  const int empty_eighths = dice.among({0, 0, 1, 7});
  for (size_t slot = 0; slot < ids_.size(); ++slot) {
    ids_[slot] = dice.below(8) < empty_eighths ? -1 : (first + dice.below(busy)) % experts;
    weights_[slot] = static_cast<float>(16 + dice.below(64)) / 64;
  }
  upload(block_.stream, device_input_, input_);
  upload(block_.stream, device_ids_, ids_);
  upload(block_.stream, device_weights_, weights_);
}

void Job::poison_outputs() const { block_.stream.fill(outputs_, 0xFF); }

void Job::enqueue(int repeat) const {
  if (!replay_ || repeat >= repeats_ / 2) return call(repeat);
  if (repeat == 0) replay_();
}

void Job::call(int repeat) const {
  uint8_t* outputs = outputs_.data() + repeat * layout_.bytes;
  billfish_call call{.tokens = tokens_,
                     .input = device_input_.data(),
                     .output = outputs,
                     .output_stride = layout_.projected_stride,
                     .workspace = workspace_.data(),
                     .workspace_bytes = workspace_.size(),
                     .stream = block_.stream.handle()};
  block_.linear.layer.run(call);

  call.input = outputs;
  call.input_stride = layout_.projected_stride;
  call.output = outputs + layout_.output;
  call.output_stride = 0;
  auto* ids = routed_ ? reinterpret_cast<int32_t*>(outputs + layout_.ids) : device_ids_.data<int32_t>();
  auto* weights =
      routed_ ? reinterpret_cast<float*>(outputs + layout_.weights) : device_weights_.data<float>();
  if (routed_) {
    route(block_.router_with(block_.device_router_weight.data<uint16_t>()), call, nullptr, ids, weights);
  }
  block_.experts.layer.run(
      call, {.ids = ids, .weights = weights, .ids_dtype = BILLFISH_I32, .weights_dtype = BILLFISH_F32});
}

void Job::check(Dice& dice, Tally& tally) {
  const auto outputs = std::make_unique_for_overwrite<uint8_t[]>(outputs_.size());
  block_.stream.copy(outputs.get(), outputs_.data(), outputs_.size());
  const bool is_new = judged_version_ != block_.version;
  if (is_new) {
    expected_.assign(outputs.get(), outputs.get() + layout_.bytes);
    judge(block_, sample(dice), tally);
    if (replay_ && judged_version_ >= 0) ++tally.replays_after_updates;
    judged_version_ = block_.version;
  }
  for (int repeat = is_new ? 1 : 0; repeat < repeats_; ++repeat) {
    const uint8_t* actual = outputs.get() + repeat * layout_.bytes;
    if (std::memcmp(actual, expected_.data(), layout_.bytes) != 0) {
      const size_t offset = std::mismatch(expected_.begin(), expected_.end(), actual).second - actual;
      throw std::runtime_error(
          fmt::format("repeat {} of {} has other bits, from {}", repeat, repeats_, place_of(offset)));
    }
    tally.repeated_rows += tokens_ * (routed_ ? 3 : 2);
  }
  for (const ChosenLayer* layer : {&block_.linear, &block_.experts}) {
    tally.calls[layer->label].at(layer->format) += repeats_;
  }
  if (routed_) tally.router_calls += repeats_;
  if (replay_) ++tally.replays;
}

Sample Job::sample(Dice& dice) const {
  Sample sample{.routed = routed_};
  for (int place = 0; place < std::min<int64_t>(tokens_, kSampledTokens); ++place) {
    // One from each of several equal runs, and always the last token, which ends a ragged tile.
    const int64_t run = ceil_div(tokens_, kSampledTokens);
    const int64_t token = tokens_ - 1 - place * run - (place == 0 ? 0 : dice.below(run));
    if (token >= 0) sample.tokens.push_back(token);
  }
  const void* ids = routed_ ? static_cast<const void*>(&expected_[layout_.ids]) : ids_.data();
  const void* weights = routed_ ? static_cast<const void*>(&expected_[layout_.weights]) : weights_.data();
  const int64_t k = block_.linear_shape.k;
  const int64_t hidden = block_.shape.hidden;
  const int top_k = block_.shape.top_k;
  for (const int64_t token : sample.tokens) {
    const uint8_t* projected = &expected_[token * layout_.projected_stride];
    append(sample.input, input_.data(), block_.dtype, token * k, k);
    append(sample.projected, projected, block_.dtype, 0, block_.linear_shape.features);
    append(sample.hidden, projected, block_.dtype, 0, hidden);
    append(sample.output, &expected_[layout_.output], block_.dtype, token * hidden, hidden);
    append(sample.choice.weights, weights, BILLFISH_F32, token * top_k, top_k);
    const int32_t* chosen = static_cast<const int32_t*>(ids) + token * top_k;
    sample.choice.ids.insert(sample.choice.ids.end(), chosen, chosen + top_k);
  }
  return sample;
}

std::string Job::place_of(size_t offset) const {
  const auto row_and_column = [](const char* name, size_t bytes, size_t stride) {
    return fmt::format("token {}, column {} of {}", bytes / stride, bytes % stride / 2, name);
  };
  if (offset < layout_.ids) return row_and_column("the linear layer", offset, layout_.projected_stride);
  if (offset < layout_.output) return "the router";
  return row_and_column("the experts", offset - layout_.output, block_.shape.hidden * 2);
}

}  // namespace billfish::soak
