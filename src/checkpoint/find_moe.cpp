// Finds a MoE layer's tensors.
#include <algorithm>

#include "checkpoint/stored_moe.hpp"
#include "checkpoint/weight.hpp"

namespace billfish::checkpoint {
namespace {

bool same_encoding(const Encoding& a, const Encoding& b) {
  return a.format == b.format && a.block_rows == b.block_rows && a.block_k == b.block_k;
}

std::string encoding_text(const Encoding& encoding) {
  const FormatInfo& format = format_info(encoding);
  if (!format.variable_k) return format.title;
  if (!format.variable_rows) {
    return fmt::format("{} in groups of {}{}", format.title, encoding.block_k,
                       encoding.block_rows == BILLFISH_F32_SCALES ? " with F32 scales" : "");
  }
  if (encoding.block_k == kWholeMatrix.block_k) return "FP8 with one scale";
  return fmt::format("FP8 in {} x {} blocks", encoding.block_rows, encoding.block_k);
}

// One GEMM multiplies by every gate and up, and another by every down.
void require_alike(const StoredMatrix& matrix, const StoredMatrix& first) {
  if (same_encoding(matrix.encoding, first.encoding)) return;
  fail(BILLFISH_UNSUPPORTED, "{} is {}, but must have the format of {}, which is {}",
       matrix.values.tensor->label(), encoding_text(matrix.encoding), first.values.tensor->name,
       encoding_text(first.encoding));
}

class Finder {
 public:
  Finder(const TensorStore& tensors, const ModelConfig& config, int index)
      : tensors_(tensors), config_(config), index_(index), layer_{config.shape_of(index)} {}

  StoredMoe find() && {
    const ExpertsShape& shape = layer_.shape;
    if (is_whole_layer()) find_router();
    // This comes before the experts, which a layout that we do not know would only seem to lack.
    refuse_unused_tensors();
    for (const std::string& prefix : routed_prefixes())
      find_experts(prefix, routed_, routed_hidden(shape), shape.width, family_.biases, layer_.experts);
    if (shape.shared_width > 0) {
      std::vector<StoredExpert> one;
      find_experts(shared_.prefix, shared_, shape.hidden, shape.shared_width, /*bias=*/false, one);
      layer_.shared = one.front();
    }
    if (shape.shared_gate != 0) find_shared_gate();
    if (shape.latent > 0) {
      layer_.latent = {std::nullopt, matrix(kLatentIn, {shape.latent, shape.hidden}),
                       matrix(kLatentOut, {shape.hidden, shape.latent})};
    }
    layer_.describe_encodings();
    return std::move(layer_);
  }

 private:
  [[nodiscard]] bool is_whole_layer() const { return family_.routed_only.empty(); }

  [[nodiscard]] const Tensor* floats_of(const std::string& name, const Dimensions& shape) const {
    const Tensor& tensor = tensors_.at(name);
    tensor.require_dtype({"BF16", "F16", "F32"});
    // ERNIE's bias has a row for each kind of token.
    if (shape.size() != 1 || tensor.shape != Dimensions{1, shape[0]}) tensor.require_shape(shape);
    return &tensor;
  }

  // Otherwise its weight would only seem to be missing.
  void refuse_packed_router() const {
    const std::string weight = names_.router_weight();
    for (const std::string_view ending : kValueEndings) {
      const std::string name = weight.substr(0, weight.rfind('.')).append(ending);
      if (name == weight || !tensors_.lists(name)) continue;
      fail(BILLFISH_UNSUPPORTED, "{}: the model has {}, but a router must not be quantised",
           tensors_.source(), name);
    }
  }

  void find_router() {
    refuse_packed_router();
    StoredRouter& router = layer_.router;
    router.weight = floats_of(names_.router_weight(), {config_.experts, config_.hidden});
    if (family_.biases) router.logit_bias = floats_of(names_.logit_bias(), {config_.experts});
    const bool hashed =
        family_.hash_layers && (config_.hash_layers ? std::ranges::binary_search(*config_.hash_layers, index_)
                                                    : tensors_.lists(names_.of(kHashTable)));
    if (!hashed) {
      if (config_.selection_bias)
        router.selection_bias = floats_of(names_.selection_bias(), {config_.experts});
      return;
    }
    const Tensor& table = tensors_.at(names_.of(kHashTable));
    table.require_dtype({"I64", "I32"});
    const int64_t rows = table.shape.empty() ? 1 : std::max<int64_t>(1, table.shape[0]);
    table.require_shape({config_.vocabulary.value_or(rows), config_.top_k});
    router.hash_table = &table;
  }

  // One for each expert, or one for the stacks.
  [[nodiscard]] std::vector<std::string> routed_prefixes() const {
    if (routed_.stacked) return {routed_.prefix};
    std::vector<std::string> prefixes(config_.experts, routed_.prefix);
    for (int expert = 0; expert < config_.experts; ++expert) prefixes[expert] += fmt::format("{}.", expert);
    return prefixes;
  }

  // An expert's weights, with the down last.
  [[nodiscard]] std::vector<std::string_view> weights_of(const ExpertNames& names) const {
    const auto& [gate, up, down, gate_up] = names.projections;
    if (!has_gate(layer_.shape.gating)) return {up, down};
    return names.joined ? std::vector{gate_up, down} : std::vector{gate, up, down};
  }

  // By place among the model's names, whether a tensor is part of the layer. StoredWeight judges the rest of
  // a weight's names.
  [[nodiscard]] std::vector<bool> used_tensors(TensorStore::Listing all) const {
    std::vector<bool> used(all.size());
    const auto use_weight = [&](const std::string& name, bool stacked) {
      for (const TensorStore::Entry& listed : StoredWeight::listing(tensors_, name, stacked))
        used[&listed - all.data()] = true;
    };
    const auto use_expert = [&](const std::string& prefix, const ExpertNames& names) {
      for (const std::string_view weight : weights_of(names))
        use_weight(prefix + std::string(weight), names.stacked);
    };
    const auto use = [&](const std::string& name) {
      if (const TensorStore::Entry* listed = tensors_.find(name)) used[listed - all.data()] = true;
    };
    for (const std::string& prefix : routed_prefixes()) use_expert(prefix, routed_);
    if (layer_.shape.shared_width > 0) use_expert(shared_.prefix, shared_);
    if (layer_.shape.shared_gate != 0) use_weight(names_.of(kSharedGate), false);
    for (const std::string_view weight : {kLatentIn, kLatentOut}) {
      if (layer_.shape.latent > 0) use_weight(names_.of(weight), false);
    }
    const StoredRouter& router = layer_.router;
    for (const Tensor* tensor :
         {router.weight, router.logit_bias, router.selection_bias, router.hash_table}) {
      if (tensor != nullptr) use(tensor->name);
    }
    if (config_.layout.layers == kOriginalGptOssLayers) use(names_.of(kInputNorm));
    if (family_.text_only) use(names_.of(kImageBias));
    return used;
  }

  // Refuses a tensor that would be passed over, since a step of the model may go with it.
  void refuse_unused_tensors() const {
    const TensorStore::Listing all = tensors_.names_under("");
    const std::vector<bool> used = used_tensors(all);
    for (const std::string& prefix : names_.prefixes(!is_whole_layer())) {
      for (const TensorStore::Entry& listed : tensors_.names_under(prefix)) {
        if (!used[&listed - all.data()] && !is_calibration(listed.name)) refuse_unused(listed.name);
      }
    }
  }

  [[noreturn]] void refuse_unused(std::string_view name) const {
    const Setting<int>& shared =
        family_.shared_experts.is_read() ? family_.shared_experts : family_.shared_width;
    if (layer_.shape.shared_width == 0 && shared.is_read() && name.starts_with(shared_.prefix))
      fail(BILLFISH_BAD_DATA, "{}: {} is 0, but the model has {}", config_.file, shared.keys[0], name);
    if (name == names_.of(kImageBias)) {
      fail(BILLFISH_UNSUPPORTED,
           "{}: {} routes image tokens, which Billfish cannot tell from text. If every token is text, name "
           "the family deepseek_v41_text",
           tensors_.source(), name);
    }
    fail(BILLFISH_UNSUPPORTED,
         "{}: the model {} has the tensor {}, which is no part of a {} layer with this config",
         tensors_.source(), json_string(config_.model_type), name, family_.model_type);
  }

  // Adds the one expert under `prefix`, or all of its stacks'.
  void find_experts(const std::string& prefix, const ExpertNames& names, int64_t hidden, int64_t width,
                    bool bias, std::vector<StoredExpert>& experts) const {
    const bool joined = names.joined && has_gate(layer_.shape.gating);
    const int stacked = names.stacked ? config_.experts : 0;
    std::vector<std::pair<StoredWeight, WeightShape>> weights;
    for (const std::string_view name : weights_of(names)) {
      weights.emplace_back(StoredWeight(tensors_, config_, prefix + std::string(name), stacked),
                           WeightShape{joined ? 2 * width : width, hidden, joined, bias});
    }
    weights.back().second = {hidden, width, /*joined=*/false, bias};
    // A square stack lies as the others do.
    const bool inputs_first =
        names.stacked && std::ranges::any_of(weights, [](const auto& each) {
          return !each.first.fits(each.second, false) && each.first.fits(each.second, true);
        });
    std::vector<StoredMatrix> matrices;
    matrices.reserve(weights.size());
    for (const auto& [weight, shape] : weights) matrices.push_back(weight.as_shaped(shape, inputs_first));

    StoredExpert found{std::nullopt, matrices[matrices.size() - 2], matrices.back()};
    if (matrices.size() == 3) found.gate = matrices.front();
    if (joined) std::tie(found.gate, found.up) = matrices.front().halves(family_.interleaved);
    if (found.gate) require_alike(found.up, *found.gate);
    if (!experts.empty()) {
      require_alike(found.up, experts.front().up);
      require_alike(found.down, experts.front().down);
    }
    for (int expert = 0; expert < std::max(stacked, 1); ++expert) {
      experts.push_back({found.gate ? std::optional(found.gate->of_expert(expert)) : std::nullopt,
                         found.up.of_expert(expert), found.down.of_expert(expert)});
    }
  }

  [[nodiscard]] StoredMatrix matrix(std::string_view part, const WeightShape& shape) const {
    return StoredWeight(tensors_, config_, names_.of(part)).as_shaped(shape);
  }

  void find_shared_gate() {
    const StoredMatrix& gate = layer_.shared_gate.emplace(matrix(kSharedGate, {1, layer_.shape.hidden}));
    if (!has_scales(gate.encoding)) return;
    fail(BILLFISH_UNSUPPORTED, "{} is {}, but a shared expert's gate must not be quantised",
         gate.values.tensor->label(), encoding_text(gate.encoding));
  }

  const TensorStore& tensors_;
  const ModelConfig& config_;
  const Family& family_ = *config_.family;
  int index_;
  LayerNames names_{tensors_, config_.layout, index_};
  ExpertNames routed_ = names_.routed();
  ExpertNames shared_ = names_.shared();
  StoredMoe layer_;
};

}  // namespace

void StoredMoe::describe_encodings() {
  const StoredExpert& routed = experts.front();
  shape.encoding = routed.up.encoding;
  shape.shared_encoding = shared ? shared->up.encoding : Encoding{};
  const Encoding shared_down = shared ? shared->down.encoding : Encoding{};
  const bool own_downs = !same_encoding(routed.down.encoding, shape.encoding) ||
                         !same_encoding(shared_down, shape.shared_encoding);
  shape.has_down_encodings = own_downs ? 1 : 0;
  shape.down_encoding = own_downs ? routed.down.encoding : Encoding{};
  shape.shared_down_encoding = own_downs ? shared_down : Encoding{};
  if (!latent) return;
  shape.latent_in_encoding = latent->up.encoding;
  shape.latent_out_encoding = latent->down.encoding;
}

StoredMoe find_moe(const TensorStore& tensors, const ModelConfig& config, int index) {
  return Finder(tensors, config, index).find();
}

}  // namespace billfish::checkpoint
