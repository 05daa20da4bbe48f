#include "bench/models.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/error.hpp"
#include "formats/random_weights.hpp"
#include "terminal.hpp"

namespace billfish::cli {
namespace {

constexpr Encoding kMxfp4{BILLFISH_MXFP4};
constexpr Encoding kNvfp4{BILLFISH_NVFP4};
constexpr Encoding kInt4Groups{BILLFISH_INT4, 0, 32};
constexpr Encoding kMxfp8{BILLFISH_MXFP8};
constexpr Encoding kBf16{BILLFISH_PLAIN_BF16};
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

constexpr Model deepseek_v3(std::string_view name, Encoding encoding, DType fp8_scales = BILLFISH_F32) {
  return {name, swiglu(7168, 2048, 256, 8, 1, encoding, encoding), BILLFISH_SIGMOID, fp8_scales, {8, 4}};
}

constexpr ExpertsShape kGlm5 = swiglu(6144, 2048, 256, 8, 1, kFp8);
constexpr ExpertsShape kMiniMaxM2 = swiglu(3072, 1536, 256, 8, 0, kFp8);

constexpr std::array kModels{
    Model{"deepseek-v4-flash", swiglu(4096, 2048, 256, 6, 1, kMxfp4, kFp8, 10), BILLFISH_SQRT_SOFTPLUS},
    Model{"deepseek-v4-flash-base", swiglu(4096, 2048, 256, 6, 1, kFp8, kFp8, 10), BILLFISH_SQRT_SOFTPLUS},
    Model{"deepseek-v4-flash-nvfp4", swiglu(4096, 2048, 256, 6, 1, kNvfp4, kFp8, 10), BILLFISH_SQRT_SOFTPLUS},
    Model{"deepseek-v4-pro", swiglu(7168, 3072, 384, 6, 1, kMxfp4, kFp8, 10), BILLFISH_SQRT_SOFTPLUS},
    Model{"deepseek-v4.1-flash", swiglu(5120, 2304, 384, 6, 1, kMxfp4, kFineFp8, 10), BILLFISH_SQRT_SOFTPLUS},
    Model{"gpt-oss-20b", gpt_oss(32), BILLFISH_SOFTMAX},
    Model{"gpt-oss-120b", gpt_oss(128), BILLFISH_SOFTMAX},
    deepseek_v3("deepseek-v3", kFp8),
    deepseek_v3("deepseek-r1", kFp8),
    deepseek_v3("deepseek-r1-nvfp4", kNvfp4),
    deepseek_v3("deepseek-v3.1", kFp8, BILLFISH_E8M0),
    deepseek_v3("deepseek-v3.2", kFp8, BILLFISH_E8M0),
    Model{"qwen3-30b-a3b", swiglu(2048, 768, 128, 8, 0, kFp8), BILLFISH_SOFTMAX, BILLFISH_F32},
    Model{"qwen3-235b-a22b-nvfp4", swiglu(4096, 1536, 128, 8, 0, kNvfp4), BILLFISH_SOFTMAX},
    Model{"kimi-k2.5", swiglu(7168, 2048, 384, 8, 1, kInt4Groups, kBf16), BILLFISH_SIGMOID},
    Model{.name = "kimi-k3",
          .shape = swiglu(3584, 3072, 896, 16, 2, kMxfp4, kBf16),
          .score = BILLFISH_SIGMOID,
          .stand_in =
              "SwiGLU stands in for its activation, and the router and shared experts have the routed "
              "experts' input width"},
    Model{"glm-5", kGlm5, BILLFISH_SIGMOID, BILLFISH_F32},
    Model{"glm-5.2", kGlm5, BILLFISH_SIGMOID, BILLFISH_F32},
    Model{"minimax-m2.5", kMiniMaxM2, BILLFISH_SIGMOID, BILLFISH_F32},
    Model{"minimax-m2.7", kMiniMaxM2, BILLFISH_SIGMOID, BILLFISH_F32},
    Model{.name = "minimax-m3",
          .shape = swiglu(6144, 3072, 128, 4, 1, kNvfp4, kMxfp8),
          .score = BILLFISH_SIGMOID,
          .stand_in = "SwiGLU stands in for its activation"},
};

constexpr uint64_t kWeightsSeed = 1;

checkpoint::RouterWeights random_router(const ExpertsShape& shape, billfish_score score,
                                        RouterGroups groups) {
  checkpoint::RouterWeights router;
  router.settings = {.struct_size = sizeof(Router),
                     .score = score,
                     .hidden = shape.hidden,
                     .experts = shape.experts,
                     .top_k = shape.top_k,
                     .groups = groups.count,
                     .groups_kept = groups.kept,
                     .normalize = 1};
  router.weight = reference::random_normal(shape.experts * shape.hidden, BILLFISH_BF16, kWeightsSeed,
                                           1 / std::sqrt(static_cast<float>(shape.hidden)));
  std::vector<float>& bias = score == BILLFISH_SOFTMAX ? router.logit_bias : router.selection_bias;
  for (const uint16_t bits :
       reference::random_normal(shape.experts, BILLFISH_BF16, kWeightsSeed + 1, 0.05F)) {
    bias.push_back(bf16_to_float(bits));
  }
  return router;
}

int64_t rank_width(int64_t width, const Encoding& encoding, int ranks) {
  if (width % (int64_t{ranks} * k_multiple(encoding)) == 0) return width / ranks;
  fail(BILLFISH_INVALID_ARGUMENT, "--tp is {}, but a width of {} does not divide into {} multiples of {}",
       ranks, width, ranks, k_multiple(encoding));
}

}  // namespace

const Model& find_model(std::string_view name) {
  std::string known;
  for (const Model& model : kModels) {
    if (model.name == name) return model;
    known.append(known.empty() ? "" : ", ").append(model.name);
  }
  fail(BILLFISH_INVALID_ARGUMENT, "--model is '{}', but must be one of {}", name, known);
}

ExpertsShape shape_in(const Model& model, std::string_view format) {
  if (format.empty()) return model.shape;
  const auto* found = std::ranges::find(kFormats, format, &FormatInfo::name);
  if (found == kFormats.end())
    fail(BILLFISH_INVALID_ARGUMENT, "--format is '{}', which is no format", format);
  ExpertsShape shape = model.shape;
  if (found->id != shape.encoding.format) shape.encoding = found->usual_encoding();
  return shape;
}

ExpertsShape share_of(ExpertsShape shape, std::optional<int> experts, int ranks) {
  shape.width = rank_width(shape.width, shape.encoding, ranks);
  shape.shared_width = rank_width(shape.shared_width, shape.shared_encoding, ranks);
  shape.experts = experts.value_or(shape.experts);
  shape.top_k = std::min(shape.top_k, shape.experts);
  return shape;
}

checkpoint::MoeLayer share_of(const checkpoint::Checkpoint& files, int index, std::optional<int> experts,
                              int ranks) {
  const ExpertsShape whole = files.stored_moe(index).shape;
  if (experts > whole.experts) {
    fail(BILLFISH_INVALID_ARGUMENT, "--experts is {}, but the layer has {}", *experts, whole.experts);
  }
  const ExpertsShape shape = share_of(whole, experts, ranks);
  checkpoint::MoeLayer layer = files.moe_layer(index, {.tensor_ranks = ranks, .expert_ranks = 1});
  layer.shape = shape;
  layer.experts.resize(shape.experts);
  if (layer.router.absence.empty() && !layer.latent) return layer;
  // The benchmark gives every part the same input, and these experts read another than their router does.
  print_message(
      "Only the routed experts are the checkpoint's: the router is random, and the rest is left out.");
  layer.shape.hidden = routed_hidden(shape);
  layer.shape.latent = layer.shape.shared_width = 0;
  layer.shared = layer.latent = std::nullopt;
  layer.router = random_router(layer.shape, files.config().score, {});
  return layer;
}

checkpoint::MoeLayer random_layer(const ExpertsShape& shape, billfish_score score, DType fp8_scales,
                                  RouterGroups groups) {
  // A prime, so that an expert mistaken for another is unlikely to have its weights.
  constexpr int kDistinct = 31;
  const auto owned = std::make_shared<std::vector<reference::OwnedExpert>>();
  const auto add = [&](int expert) {
    return owned->emplace_back(reference::random_expert(shape, expert, kWeightsSeed, fp8_scales)).view();
  };
  checkpoint::MoeLayer layer{.shape = shape, .files = owned};
  for (int expert = 0; expert < shape.experts; ++expert) {
    layer.experts.push_back(expert < kDistinct ? add(expert) : layer.experts[expert % kDistinct]);
  }
  if (shape.shared_width > 0) layer.shared = add(BILLFISH_SHARED_EXPERT);
  if (shape.shared_gate != 0) layer.shared_gate = add(BILLFISH_SHARED_GATE).down;
  if (shape.latent > 0)
    layer.latent = {.up = add(BILLFISH_LATENT_IN).down, .down = add(BILLFISH_LATENT_OUT).down};

  layer.router = random_router(shape, score, groups);
  return layer;
}

}  // namespace billfish::cli
