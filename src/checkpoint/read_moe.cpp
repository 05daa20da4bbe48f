// Reads a MoE layer that has been found.
#include <algorithm>

#include "checkpoint/stored_moe.hpp"
#include "checkpoint/tensor_store.hpp"

namespace billfish::checkpoint {
namespace {

std::vector<int32_t> experts_in(const Tensor& table, const ModelConfig& config) {
  std::vector<int32_t> experts;
  for (const int64_t id : table.integers()) {
    if (id < 0 || id >= config.experts) {
      fail(BILLFISH_BAD_DATA, "{}: row {} names expert {}, but the experts are 0 to {}", table.label(),
           experts.size() / config.top_k, id, config.experts - 1);
    }
    experts.push_back(static_cast<int32_t>(id));
  }
  return experts;
}

// Some libraries widen a BF16 router when they save it. Rounding a truly wider one could change its choices.
void read_weight(const Tensor& tensor, RouterWeights& router) {
  std::vector<float> values = tensor.floats();
  if (std::ranges::all_of(values, [](float value) { return bf16_to_float(float_to_bf16(value)) == value; })) {
    router.weight.resize(values.size());
    std::ranges::transform(values, router.weight.begin(), float_to_bf16);
  } else {
    router.f32_weight = std::move(values);
    router.settings.weight_dtype = BILLFISH_F32;
  }
}

RouterWeights read_router(const TensorStore& tensors, const ModelConfig& config, const StoredRouter& stored) {
  if (stored.weight == nullptr) {
    return {.absence =
                fmt::format("{}: Billfish runs only the routed experts of a {} layer, since {}. It has no "
                            "router for them, so give the experts and the weights that the model chose",
                            config.file, config.family->model_type, config.family->routed_only)};
  }
  tensors.require_whole(stored.weight->name);
  for (const Tensor* tensor : {stored.weight, stored.logit_bias, stored.selection_bias}) {
    if (tensor != nullptr) tensor->require_finite();
  }
  RouterWeights router{{.struct_size = sizeof(Router),
                        .score = config.score,
                        .hidden = config.hidden,
                        .experts = config.experts,
                        .top_k = config.top_k,
                        .groups = config.groups,
                        .groups_kept = config.groups_kept,
                        .normalize = config.normalize ? 1 : 0,
                        .scale = config.routed_scale.value_or(1)}};
  read_weight(*stored.weight, router);
  if (stored.logit_bias != nullptr) router.logit_bias = stored.logit_bias->floats();
  if (stored.selection_bias != nullptr) router.selection_bias = stored.selection_bias->floats();
  if (stored.hash_table != nullptr) {
    router.hash_table = experts_in(*stored.hash_table, config);
    router.settings.vocabulary = stored.hash_table->shape[0];
  }
  return router;
}

}  // namespace

MoeLayer read_moe(const std::shared_ptr<const TensorStore>& tensors, const ModelConfig& config,
                  const StoredMoe& stored) {
  MatrixReader reader(tensors);
  const auto read = [&](const StoredExpert& expert) {
    return ExpertMatrices{expert.gate ? reader.read(*expert.gate) : Matrix{}, reader.read(expert.up),
                          reader.read(expert.down)};
  };
  MoeLayer layer{.shape = stored.shape,
                 .router = read_router(*tensors, config, stored.router),
                 .first_expert = stored.first_expert,
                 .files = reader.owner()};
  for (const StoredExpert& expert : stored.experts) layer.experts.push_back(read(expert));
  if (stored.shared) layer.shared = read(*stored.shared);
  if (stored.shared_gate) layer.shared_gate = reader.read(*stored.shared_gate);
  if (stored.latent) layer.latent = read(*stored.latent);
  return layer;
}

void sample_moe(const std::shared_ptr<const TensorStore>& tensors, const StoredMoe& stored) {
  MatrixReader reader(tensors);
  const auto sample = [&](const StoredMatrix& matrix) {
    if (!matrix.depends_on_contents()) return;
    static_cast<void>(
        reader.read(matrix.with_rows({0, std::min<int64_t>(matrix.rows.count, kDepthMultiple)})));
  };
  for (const auto& expert : {std::optional(stored.experts.front()), stored.shared, stored.latent}) {
    if (!expert) continue;
    if (expert->gate) sample(*expert->gate);
    sample(expert->up);
    sample(expert->down);
  }
  if (stored.shared_gate) sample(*stored.shared_gate);
}

}  // namespace billfish::checkpoint
