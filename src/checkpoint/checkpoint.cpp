#include "checkpoint/checkpoint.hpp"

#include <algorithm>

#include "checkpoint/stored_moe.hpp"
#include "checkpoint/weight.hpp"

namespace billfish::checkpoint {

Checkpoint::Checkpoint(const std::filesystem::path& path, std::string_view family, bool any_model) {
  const Family* named = family_called(family);
  const ModelFiles files = find_model_files(path);
  try {
    config_ = read_config(files, named);
  } catch (const Failure&) {
    if (!any_model) throw;
    moe_unsupported_ = std::current_exception();
    config_ = read_linear_config(files, named);
  }
  tensors_ = std::make_shared<TensorStore>(files);
  config_.layout = layout_of(*tensors_, config_.family->layout, config_.moe_layers);
  std::erase_if(config_.moe_layers, [&](int layer) {
    return layer < config_.dense_by_default &&
           !tensors_->lists(LayerNames(*tensors_, config_.layout, layer).router_weight());
  });
}

StoredMatrix Checkpoint::stack(const std::string& name, int experts, const WeightShape& shape,
                               bool inputs_first) const {
  const StoredMatrix stored = StoredWeight(*tensors_, config_, name, experts).as_shaped(shape, inputs_first);
  static_cast<void>(MatrixReader(tensors_).read(stored.of_expert(0)));
  return stored;
}

LinearLayer Checkpoint::linear(std::string_view name) const {
  const std::string stem(name);
  for (const std::string_view ending : kValueEndings) {
    if (!stem.ends_with(ending) || !tensors_->lists(stem)) continue;
    fail(BILLFISH_INVALID_ARGUMENT, "{} is a tensor; the linear layer's name leaves out \"{}\"", stem,
         ending);
  }
  const StoredMatrix stored = StoredWeight(*tensors_, config_, stem).as_found();
  MatrixReader reader(tensors_);
  const Matrix weight = reader.read(stored);
  return {{sizeof(LinearShape), weight.features, weight.k, stored.encoding, weight.bias != nullptr ? 1 : 0},
          weight,
          reader.owner()};
}

const std::vector<int>& Checkpoint::moe_layers() const {
  if (moe_unsupported_) std::rethrow_exception(moe_unsupported_);
  return config_.moe_layers;
}

void Checkpoint::require_moe(int index) const {
  if (std::ranges::binary_search(moe_layers(), index)) return;
  if (index < 0 || index >= config_.layers) {
    fail(BILLFISH_INVALID_ARGUMENT, "there is no layer {}: {} has layers 0 to {}", index, config_.file,
         config_.layers - 1);
  }
  std::string example;
  for (const TensorStore::Entry& listed : tensors_->names_under(config_.layout.layer_prefix(index) + '.')) {
    const std::string_view part = listed.name.substr(config_.layout.layer_prefix(index).size());
    if (!example.empty() || role_of(config_.layout, part, /*in_moe_layer=*/false) != Role::kDense) continue;
    example = fmt::format(" such as {}", listed.name.substr(0, listed.name.rfind('.')));
  }
  fail(BILLFISH_INVALID_ARGUMENT, "{} makes layer {} dense: it has no experts, only linear layers{}",
       config_.file, index, example);
}

StoredMoe Checkpoint::stored_moe(int index) const {
  require_moe(index);
  StoredMoe stored = find_moe(*tensors_, config_, index);
  sample_moe(tensors_, stored);
  return stored;
}

MoeLayer Checkpoint::moe_layer(int index, const billfish_share& share) const {
  require_moe(index);
  if (const auto gap = config_.gap()) throw Failure(BILLFISH_BAD_DATA, *gap);
  return read_moe(tensors_, config_, part_for(find_moe(*tensors_, config_, index), share));
}

}  // namespace billfish::checkpoint
