// Runs billfish_hyper_connect, and compares every element of its outputs with the float64 reference.
#pragma once

#include <gmock/gmock.h>

#include "formats/random_weights.hpp"
#include "ops/hyper/op.hpp"
#include "support/direct_rig.hpp"

namespace billfish::testing {

using Bits = std::vector<uint16_t>;
using Floats = std::vector<float>;

inline std::vector<const char*> hyper_backends() {
  std::vector<const char*> backends{"cpu"};
  for (const cuda::hyper::TileShape& tile : cuda::hyper::kTiles) backends.push_back(tile.name);
  return backends;
}

struct HyperSettings {
  int64_t tokens;
  int64_t width;
  int features = 24;
  bool has_update = true;
  DType norm_dtype = BILLFISH_BF16;  // unset for no norm
  int64_t gap = 0;                   // values after each token's streams, y and x
  float eps = 1e-6F;
  float norm_eps = 1e-6F;
  int iterations = 20;
};

struct HyperProblem : HyperSettings {
  [[nodiscard]] int64_t streams_step() const { return 4 * width + gap; }
  [[nodiscard]] int64_t x_step() const { return width + gap; }

  Bits streams, y;
  Floats update_post, update_comb, fn, scale, base;
  Bytes norm;
};

struct HyperOutputs {
  bool operator==(const HyperOutputs&) const = default;

  Bytes updated, x, post, comb;
};

class HyperTest : public DirectTest {
 protected:
  // A problem in a device's memory. Each output has a spare element, and the workspace starts as NaNs.
  struct Placed {
    Placed(const Device& device, const HyperProblem& problem)
        : streams(device, problem.streams),
          y(device, problem.y),
          update_post(device, problem.update_post),
          update_comb(device, problem.update_comb),
          fn(device, problem.fn),
          scale(device, problem.scale),
          base(device, problem.base),
          norm(device, problem.norm),
          updated(device, (problem.streams.size() + 1) * 2),
          x(device, (problem.y.size() + 1) * 2),
          post(device, (problem.update_post.size() + 1) * 4),
          comb(device, (problem.update_comb.size() + 1) * 4) {
      call = {.struct_size = sizeof call,
              .device = {device.kind, device.index},
              .backend = GetParam(),
              .tokens = problem.tokens,
              .width = problem.width,
              .streams = streams.data(),
              .streams_stride = problem.streams_step() * 2,
              .y = problem.has_update ? y.data() : nullptr,
              .y_stride = problem.x_step() * 2,
              .update_post = update_post.data<float>(),
              .update_comb = update_comb.data<float>(),
              .updated = updated.data(),
              .updated_stride = problem.gap == 0 ? 0 : problem.streams_step() * 2,
              .fn = fn.data<float>(),
              .scale = scale.data<float>(),
              .base = base.data<float>(),
              .norm = problem.norm_dtype == BILLFISH_DTYPE_UNSET ? nullptr : norm.data(),
              .norm_dtype = problem.norm_dtype,
              .features = problem.features,
              .eps = problem.eps,
              .norm_eps = problem.norm_eps,
              .iterations = problem.iterations,
              .x = x.data(),
              .x_stride = problem.gap == 0 ? 0 : problem.x_step() * 2,
              .post = post.data<float>(),
              .comb = comb.data<float>()};
      EXPECT_EQ(billfish_hyper_workspace_bytes(&call, &call.workspace_bytes), BILLFISH_OK);
      workspace = Buffer(device, call.workspace_bytes);
      call.workspace = workspace.data();
      if (std::getenv("BILLFISH_TEST_UNWRITTEN_WORKSPACE") == nullptr) workspace.fill(0xFF);
      blank();
    }

    void blank() {
      for (Buffer* output : {&updated, &x, &post, &comb}) output->fill(ExpectedOutput::kUntouched);
    }

    void launch(void* stream = nullptr) {
      call.stream = stream;
      ASSERT_EQ(billfish_hyper_connect(&call), BILLFISH_OK) << billfish_last_error();
    }

    [[nodiscard]] HyperOutputs outputs() const {
      return {updated.to_host<uint8_t>(), x.to_host<uint8_t>(), post.to_host<uint8_t>(),
              comb.to_host<uint8_t>()};
    }

    Buffer streams, y, update_post, update_comb, fn, scale, base, norm, updated, x, post, comb, workspace;
    billfish_hyper_call call{};
  };

  Floats floats_of(int64_t count, float deviation = 1) {
    Floats values(count);
    for (float& value : values) value = deviation * random_normal();
    return values;
  }

  // The gaps hold NaNs.
  Bits rows_of(int64_t rows, int64_t values, int64_t gap) {
    Bits bits = reference::random_normal(rows * (values + gap), BILLFISH_BF16, random_below(1 << 30));
    for (int64_t row = 0; row < rows; ++row)
      std::fill_n(bits.begin() + row * (values + gap) + values, gap, 0xFFFF);
    return bits;
  }

  // Nothing is symmetric or zero, and the logits are spread over the sigmoid's slope.
  HyperProblem problem_of(const HyperSettings& settings) {
    const auto [tokens, width] = std::pair{settings.tokens, settings.width};
    HyperProblem problem{
        settings,
        rows_of(tokens, 4 * width, settings.gap),
        rows_of(tokens, width, settings.gap),
        floats_of(tokens * 4),
        floats_of(tokens * 16, 0.5F),
        floats_of(4 * width * settings.features, 0.5F / std::sqrt(static_cast<float>(width))),
        settings.features == 4 ? Floats{0.7F} : Floats{0.7F, 1.1F, 1.6F},
        floats_of(settings.features),
        Bytes(width * dtype_bytes(settings.norm_dtype))};
    for (int64_t i = 0; i < width && settings.norm_dtype != BILLFISH_DTYPE_UNSET; ++i)
      store_float(problem.norm.data(), settings.norm_dtype, i, 1 + random_normal() / 4);
    return problem;
  }

  HyperOutputs run(const HyperProblem& problem) {
    Placed placed(device_, problem);
    placed.launch();
    return placed.outputs();
  }

  // Each stage is judged on the bf16 values that the one before gave, so that no rounding hides an error.
  // `slack` is for pre, post and comb. TF32 weights would need ten times the default.
  HyperOutputs check(const HyperProblem& problem, double slack = 2e-5) {
    SCOPED_TRACE(::testing::Message() << problem.tokens << " tokens of " << problem.width);
    const Placed on_host(Device{}, problem);
    Placed placed(device_, problem);
    placed.launch();
    HyperOutputs found = placed.outputs();
    placed.call.norm = nullptr;
    if (on_host.call.norm != nullptr) placed.launch();
    const Bytes found_collapsed = placed.x.to_host<uint8_t>();

    ExpectedOutput updated(BILLFISH_BF16, std::ssize(found.updated) / 2);
    ExpectedOutput collapsed(BILLFISH_BF16, std::ssize(found.x) / 2);
    ExpectedOutput x = collapsed;
    ExpectedOutput post(BILLFISH_F32, std::ssize(found.post) / 4);
    ExpectedOutput comb(BILLFISH_F32, std::ssize(found.comb) / 4);
    for (int64_t token = 0; token < problem.tokens; ++token) {
      std::vector<double> streams = reference::hyper_merge(on_host.call, token);
      const double size =
          std::abs(std::ranges::max(streams, {}, [](double value) { return std::abs(value); }));
      if (problem.has_update) {
        expect_row(updated, token * problem.streams_step(), streams, 1e-6 * size);
        streams = row_of(found.updated, token * problem.streams_step(), 4 * problem.width);
      }
      const reference::HyperToken wanted = reference::hyper_connect(on_host.call, streams);
      expect_row(post, token * 4, wanted.post, slack);
      expect_row(comb, token * 16, wanted.comb, slack);
      const int64_t first = token * problem.x_step();
      expect_row(collapsed, first, wanted.collapsed, slack * size);
      const auto normed = reference::hyper_norm(on_host.call, row_of(found_collapsed, first, problem.width));
      for (int64_t i = 0; i < problem.width; ++i) x.set(first + i, normed[i], 2e-6 * std::abs(normed[i]));
    }
    const auto judge = [](const char* name, const ExpectedOutput& wanted, const Bytes& bytes) {
      SCOPED_TRACE(name);
      wanted.check(bytes);
    };
    judge("updated", updated, found.updated);
    judge("x without the norm", collapsed, found_collapsed);
    judge("x", x, found.x);
    judge("post", post, found.post);
    judge("comb", comb, found.comb);
    return found;
  }

  static std::vector<double> row_of(const Bytes& bytes, int64_t first, int64_t count,
                                    DType dtype = BILLFISH_BF16) {
    std::vector<double> values(count);
    for (int64_t i = 0; i < count; ++i) values[i] = reference::element_value(bytes.data(), dtype, first + i);
    return values;
  }

 private:
  static void expect_row(ExpectedOutput& output, int64_t first, std::span<const double> values,
                         double slack) {
    for (int64_t i = 0; i < std::ssize(values); ++i) output.set(first + i, values[i], slack);
  }
};

}  // namespace billfish::testing
