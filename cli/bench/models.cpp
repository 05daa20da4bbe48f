#include "bench/models.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "common.hpp"
#include "layer/limits.hpp"

namespace billfish::cli {
namespace {

constexpr Encoding kMxfp4{BILLFISH_MXFP4};
constexpr Encoding kFp8{BILLFISH_FP8_BLOCK, 128, 128};
constexpr Encoding kFineFp8{BILLFISH_FP8_BLOCK, 32, 32};

constexpr ExpertsShape swiglu(int64_t hidden, int64_t width, int experts, int top_k, int shared_experts,
                              Encoding encoding, Encoding shared_encoding = kFp8, float limit = 0) {
  return {.struct_size = sizeof(ExpertsShape),
          .hidden = hidden,
          .width = width,
          .shared_width = width * shared_experts,
          .experts = experts,
          .top_k = top_k,
          .encoding = encoding,
          .shared_encoding = shared_encoding,
          .limit = limit};
}

constexpr ExpertsShape gpt_oss(int experts) {
  ExpertsShape shape = swiglu(2880, 2880, experts, 4, 0, kMxfp4, kMxfp4, 7);
  shape.gating = BILLFISH_SWIGLU_GPT_OSS;
  shape.gate_up_bias = 1;
  shape.down_bias = 1;
  return shape;
}

constexpr ExpertsShape kDeepSeekV3 = swiglu(7168, 2048, 256, 8, 1, kFp8);
constexpr ExpertsShape kGlm5 = swiglu(6144, 2048, 256, 8, 1, kFp8);
constexpr ExpertsShape kMiniMaxM2 = swiglu(3072, 1536, 256, 8, 0, kFp8);

constexpr std::array kModels{
    Model{"deepseek-v4-flash", swiglu(4096, 2048, 256, 6, 1, kMxfp4, kFp8, 10), BILLFISH_SQRT_SOFTPLUS},
    Model{"deepseek-v4-pro", swiglu(7168, 3072, 384, 6, 1, kMxfp4, kFp8, 10), BILLFISH_SQRT_SOFTPLUS},
    Model{"deepseek-v4.1-flash", swiglu(5120, 2304, 384, 6, 1, kMxfp4, kFineFp8, 10), BILLFISH_SQRT_SOFTPLUS},
    Model{"gpt-oss-20b", gpt_oss(32), BILLFISH_SOFTMAX},
    Model{"gpt-oss-120b", gpt_oss(128), BILLFISH_SOFTMAX},
    Model{"deepseek-v3", kDeepSeekV3, BILLFISH_SIGMOID},
    Model{"deepseek-r1", kDeepSeekV3, BILLFISH_SIGMOID},
    Model{"deepseek-v3.2", kDeepSeekV3, BILLFISH_SIGMOID},
    Model{"qwen3-30b-a3b", swiglu(2048, 768, 128, 8, 0, kFp8), BILLFISH_SOFTMAX},
    Model{"kimi-k3", swiglu(3584, 3072, 896, 16, 2, kMxfp4), BILLFISH_SIGMOID,
          "SwiGLU stands in for its activation, and the router and shared experts have the routed experts' "
          "input width"},
    Model{"glm-5", kGlm5, BILLFISH_SIGMOID},
    Model{"glm-5.2", kGlm5, BILLFISH_SIGMOID},
    Model{"minimax-m2.5", kMiniMaxM2, BILLFISH_SIGMOID},
    Model{"minimax-m2.7", kMiniMaxM2, BILLFISH_SIGMOID},
    Model{"minimax-m3", swiglu(6144, 3072, 128, 4, 1, kMxfp4), BILLFISH_SIGMOID,
          "MXFP4 stands in for NVFP4, and SwiGLU for its activation"},
};

int64_t rank_width(int64_t width, int ranks) {
  if (width % (int64_t{ranks} * kDepthMultiple) == 0) return width / ranks;
  throw UsageError(fmt::format("--tp is {}, but a width of {} does not divide into {} multiples of {}", ranks,
                               width, ranks, kDepthMultiple));
}

void narrow(ExpertMatrices& expert, int64_t width) {
  expert.gate.features = width;
  expert.up.features = width;
  expert.down.k = width;
}

}  // namespace

const Model& find_model(std::string_view name) {
  std::string known;
  for (const Model& model : kModels) {
    if (model.name == name) return model;
    known.append(known.empty() ? "" : ", ").append(model.name);
  }
  throw UsageError(fmt::format("--model is '{}', but must be one of {}", name, known));
}

ExpertsShape share_of(ExpertsShape shape, std::optional<int> experts, int ranks) {
  shape.width = rank_width(shape.width, ranks);
  shape.shared_width = rank_width(shape.shared_width, ranks);
  shape.experts = experts.value_or(shape.experts);
  shape.top_k = std::min(shape.top_k, shape.experts);
  return shape;
}

checkpoint::MoeLayer share_of(checkpoint::MoeLayer layer, std::optional<int> experts, int ranks) {
  if (experts > layer.shape.experts) {
    throw UsageError(fmt::format("--experts is {}, but the layer has {}", *experts, layer.shape.experts));
  }
  layer.shape = share_of(layer.shape, experts, ranks);
  layer.experts.resize(layer.shape.experts);
  for (ExpertMatrices& expert : layer.experts) narrow(expert, layer.shape.width);
  if (layer.shared) narrow(*layer.shared, layer.shape.shared_width);
  return layer;
}

RandomLayer::RandomLayer(const ExpertsShape& shape, billfish_score score) {
  // A prime, so that an expert mistaken for another is unlikely to have its weights.
  constexpr int kDistinct = 31;
  constexpr uint64_t kSeed = 1;
  for (int expert = 0; expert < std::min(kDistinct, shape.experts); ++expert) {
    distinct_.push_back(reference::random_expert(shape, expert, kSeed));
  }
  layer_.shape = shape;
  for (int expert = 0; expert < shape.experts; ++expert) {
    layer_.experts.push_back(distinct_[expert % kDistinct].view());
  }
  if (shape.shared_width > 0) {
    shared_ = reference::random_expert(shape, BILLFISH_SHARED_EXPERT, kSeed);
    layer_.shared = shared_.view();
  }

  checkpoint::RouterWeights& router = layer_.router;
  router.settings = {.struct_size = sizeof(Router),
                     .score = score,
                     .hidden = shape.hidden,
                     .experts = shape.experts,
                     .top_k = shape.top_k,
                     .normalize = 1};
  router.weight = reference::random_normal(shape.experts * shape.hidden, BILLFISH_BF16, kSeed,
                                           1 / std::sqrt(static_cast<float>(shape.hidden)));
  std::vector<float>& bias = score == BILLFISH_SOFTMAX ? router.logit_bias : router.selection_bias;
  for (const uint16_t bits : reference::random_normal(shape.experts, BILLFISH_BF16, kSeed + 1, 0.05F)) {
    bias.push_back(bf16_to_float(bits));
  }
}

}  // namespace billfish::cli
