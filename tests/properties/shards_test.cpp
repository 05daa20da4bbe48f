// A model cut into files, and a layer cut among ranks.
#include <random>

#include "checkpoint/tiny_model.hpp"
#include "properties/layouts.hpp"

namespace billfish::testing {
namespace {

constexpr int kMoeLayer = 1;

TinyModel draw_model() {
  const int64_t family = draw("family", 0, 3);
  if (family == 0) return TinyModel::deepseek(draw_one("format", {BILLFISH_MXFP4, BILLFISH_FP8_BLOCK}));
  if (family == 1) return TinyModel::gpt_oss(draw_flag("original layout"));
  const auto draw_tool = [](const char* name) {
    return draw_one(name, {Tool::kFp8, Tool::kPlain, Tool::kModelOptNvfp4, Tool::kCompressedNvfp4,
                           Tool::kCompressedMxfp4, Tool::kCompressedFp8});
  };
  const Tool routed = draw_tool("routed experts");
  const Tool shared = draw_tool("shared expert");
  return TinyModel::deepseek_v3(routed, shared, kDepthMultiple * draw("width", 1, 10));
}

// A few tokens that reach every expert.
struct Probe {
  static constexpr int64_t kTokens = 4;

  explicit Probe(const TrueLayer& truth) {
    for (int slot = 0; slot < kTokens * truth.shape.top_k; ++slot) {
      ids.push_back(slot % truth.shape.experts);
      weights.push_back(1.0F / static_cast<float>(1 + slot % 3));
    }
    expected = truth.output(reference::widen(input, BILLFISH_BF16), {ids, {weights.begin(), weights.end()}});
  }

  [[nodiscard]] std::vector<double> through(const Layer& layer, int first_expert = 0) const {
    const billfish_routing routing{.ids = ids.data(),
                                   .weights = weights.data(),
                                   .ids_dtype = BILLFISH_I32,
                                   .weights_dtype = BILLFISH_F32,
                                   .expert_offset = first_expert};
    return reference::widen(output_of(layer, input, {}, &routing), BILLFISH_BF16);
  }

  Bits input = reference::random_normal(kTokens * TinyModel::kHidden, BILLFISH_BF16, 1);
  std::vector<int32_t> ids;
  std::vector<float> weights;
  std::vector<double> expected;
};

billfish_options draw_backend() {
  billfish_options common = draw_options();
  common.dtype = BILLFISH_BF16;
  const std::vector<billfish_options> all = on_each_backend(common);
  return all[draw("backend", 0, std::ssize(all) - 1)];
}

std::vector<double> rank_output(const Checkpoint& files, const billfish_share& share,
                                const billfish_options& options, const Probe& probe) {
  billfish_source* source = nullptr;
  detail::throw_unless_ok(billfish_moe_source(files.get(), kMoeLayer, &share, &source));
  const std::unique_ptr<billfish_source, void (*)(billfish_source*)> owner(source, billfish_source_destroy);
  const ExpertsShape& shape = *source->experts_shape;
  Layer layer = Layer::experts(shape, options);
  for (int at = 0; at < shape.experts + (shape.shared_width > 0 ? 1 : 0); ++at) {
    layer.prepare_expert(at < shape.experts ? at : BILLFISH_SHARED_EXPERT, source->gate[at], source->up[at],
                         source->down[at]);
  }
  return probe.through(layer, source->first_expert);
}

TEST(ShardsProperty, TensorsMayBeInAnyFiles) {
  check_property([] {
    TinyModel model = draw_model();
    const int64_t files = draw("files", 1, 4);
    std::mt19937_64 random(draw_seed());
    for (auto& [name, tensor] : model.tensors)
      tensor.file = fmt::format("{}-of-n.safetensors", random() % files);
    // It comes first in its file, and so shifts the others off their alignment.
    const int64_t shift = draw("shift", 0, 7);
    model.tensors["a"] = {"U8", {shift}, std::string(shift, '\xFF'), "0-of-n.safetensors"};
    const Scratch scratch;
    model.write_sharded(scratch.path());
    if (draw_flag("no index")) std::filesystem::remove(scratch / "model.safetensors.index.json");
    const billfish_options options = draw_backend();
    const Layer layer = Checkpoint(scratch / draw_one("path", {"", "config.json", "0-of-n.safetensors"}))
                            .load_moe(kMoeLayer, options);
    const Probe probe(model.layers[kMoeLayer]);
    demand_close(probe.through(layer), probe.expected, TinyModel::kHidden, reference::kLayerTolerance,
                 options.backend);
  });
}

TEST(ShardsProperty, TheRanksAddUpToTheLayer) {
  check_property([] {
    const TinyModel model = draw_model();
    const ExpertsShape& shape = model.layers[kMoeLayer].shape;
    const int64_t groups = shape.width / k_multiple(shape.encoding);
    // Any number of ranks that leaves the last one something.
    const auto tensor_ranks =
        static_cast<int>(ceil_div(groups, ceil_div(groups, draw("tensor ranks", 1, 6))));
    const auto expert_ranks = static_cast<int>(draw("expert ranks", 1, shape.experts));
    const billfish_options options = draw_backend();
    const Scratch scratch;
    model.write_single(scratch.path());
    const Checkpoint files(scratch.path());
    const Probe probe(model.layers[kMoeLayer]);
    std::vector<double> sum(probe.expected.size());
    for (int rank = 0; rank < tensor_ranks * expert_ranks; ++rank) {
      const billfish_share share{sizeof share, rank % tensor_ranks, tensor_ranks, rank / tensor_ranks,
                                 expert_ranks};
      const std::vector<double> part = rank_output(files, share, options, probe);
      for (size_t index = 0; index < sum.size(); ++index) sum[index] += part[index];
    }
    demand_close(sum, probe.expected, TinyModel::kHidden, reference::kLayerTolerance, options.backend);
  });
}

}  // namespace
}  // namespace billfish::testing
