#include "inventory.hpp"

#include <algorithm>
#include <charconv>
#include <unordered_map>
#include <utility>

#include "checkpoint/weight.hpp"

namespace billfish::cli {
namespace {

using checkpoint::contains;
using checkpoint::ModelConfig;
using checkpoint::Tensor;
using FormatsOfTensors = std::unordered_map<const Tensor*, billfish_format>;

constexpr const char* kRoutedExperts = "routed experts";
constexpr const char* kDraftLayers = "draft layers";
// By checkpoint::Role.
constexpr std::array kRoleNames{"routers",      kRoutedExperts, "shared experts", "latent projections",
                                "dense layers", "other"};

const char* role_of(const checkpoint::Checkpoint& files, std::string_view name) {
  const checkpoint::Layout& layout = files.layout();
  if (name.starts_with("mtp.")) return kDraftLayers;
  if (!name.starts_with(layout.layers)) {
    if (contains(name, "vision") || contains(name, "visual")) return "other";
    return contains(name, "embed") || name.ends_with("head.weight") ? "embedding and head" : "other";
  }
  int layer = 0;
  const char* end = name.data() + name.size();
  const std::string_view part(std::from_chars(name.data() + layout.layers.size(), end, layer).ptr, end);
  // DeepSeek-V3 numbers its draft layer after the last real one.
  if (layer >= files.config().layers) return kDraftLayers;
  if (contains(part, "attn.")) return "attention";
  const bool in_moe_layer = std::ranges::binary_search(files.moe_layers(), layer);
  if (files.config().family->one_mixer && !in_moe_layer) return "other mixers";
  return kRoleNames.at(static_cast<size_t>(checkpoint::role_of(layout, part, in_moe_layer)));
}

// Empty unless the weight is quantised. Whoever needs one that cannot be read is told why; here it is only
// counted.
std::string quantised_format(const checkpoint::Checkpoint& files, const std::string& weight) {
  try {
    const Encoding encoding =
        checkpoint::StoredWeight(files.tensors(), files.config(), weight).as_found().encoding;
    return has_scales(encoding) ? format_info(encoding).name : "";
  } catch (const Failure&) {
    return "";
  }
}

std::vector<const Tensor*> read_headers(const checkpoint::TensorStore& store, Inventory& inventory) {
  std::vector<const Tensor*> tensors;
  for (size_t shard = 0; shard < store.shards(); ++shard) {
    try {
      for (const Tensor& tensor : store.open(shard).tensors()) {
        const auto* listed = store.find(tensor.name);
        if (listed != nullptr && listed->shard == shard) tensors.push_back(&tensor);
      }
      ++inventory.files_read;
    } catch (const checkpoint::Missing&) {
      inventory.missing_files.push_back(store.shard_path(shard));
    } catch (const Failure& failure) {
      inventory.problems.emplace_back(failure.what());
    }
  }
  std::ranges::sort(inventory.missing_files);
  return tensors;
}

// Whether a tensor that no file has may still be on its way. Without an index, only the files' names can
// tell.
bool may_be_partial(const checkpoint::TensorStore& store, const Inventory& inventory) {
  if (!inventory.missing_files.empty()) return true;
  for (size_t shard = 0; shard < store.shards() && !store.has_index(); ++shard) {
    if (store.shard_path(shard).filename() != checkpoint::kWholeModelName) return true;
  }
  return false;
}

// Returns the formats of the stacks, which only their layer can tell.
FormatsOfTensors check_layers(const checkpoint::Checkpoint& files, Inventory& inventory) {
  FormatsOfTensors stacks;
  const auto note_stack = [&](const checkpoint::StoredMatrix& matrix) {
    if (matrix.values.tensor->shape.size() == 2 || !has_scales(matrix.encoding)) return;
    for (const Tensor* tensor : matrix.tensors_of_format()) stacks[tensor] = matrix.encoding.format;
  };
  const auto note_problem = [&](std::string_view message) {
    const auto is_cause = [message](const std::string& problem) { return message.starts_with(problem); };
    if (std::ranges::none_of(inventory.problems, is_cause)) inventory.problems.emplace_back(message);
  };
  if (const auto gap = files.config().gap()) note_problem(*gap);
  const bool partial = may_be_partial(files.tensors(), inventory);
  for (const int layer : files.moe_layers()) {
    try {
      const checkpoint::StoredExpert expert = files.stored_moe(layer).experts.front();
      for (const checkpoint::StoredMatrix& matrix : {expert.gate.value_or(expert.up), expert.up, expert.down})
        note_stack(matrix);
      inventory.complete_layers.push_back(layer);
    } catch (const checkpoint::Missing& missing) {
      // A file that has only some whole layers is an extract, and not damaged.
      if (!partial && !files.tensors().names_under(files.layout().moe_prefix(layer)).empty()) {
        note_problem(missing.what());
      } else if (inventory.first_incomplete.empty()) {
        inventory.first_incomplete = fmt::format("Layer {} is not complete: {}", layer, missing.what());
      }
    } catch (const Failure& failure) {
      note_problem(failure.what());
    }
  }
  if (!partial && inventory.complete_layers.empty() && inventory.problems.empty() &&
      !inventory.first_incomplete.empty())
    inventory.problems.push_back(std::exchange(inventory.first_incomplete, {}));
  return stacks;
}

// Block FP8's scales count as one byte each, which is at most 0.3% out.
int64_t estimate_routed_bytes(const ModelConfig& config, billfish_format id) {
  const FormatInfo& format = format_info(id);
  Encoding encoding = format.variable_rows ? config.fp8_blocks.front() : format.usual_encoding();
  if (format.element == kInt4)
    encoding.block_k = config.int4_groups.empty() ? kWholeRow : config.int4_groups.front();
  const int64_t scale_bytes = format.has_float_scales() && !format.variable_rows ? 2 : 1;
  const auto matrix_bytes = [&](int64_t features, int64_t k) {
    return features * (value_row_bytes(encoding, k) + (config.family->biases ? 2 : 0)) +
           scale_rows(encoding, features) * scale_columns(encoding, k) * scale_bytes;
  };
  const int64_t hidden = config.latent > 0 ? config.latent : config.hidden;
  const int64_t each = (has_gate(config.gating) ? 2 : 1) * matrix_bytes(config.width, hidden) +
                       matrix_bytes(hidden, config.width);
  int64_t bytes = 0;
  if (__builtin_mul_overflow(each, config.experts * std::ssize(config.moe_layers), &bytes)) {
    fail(BILLFISH_BAD_DATA, "{}: the experts would take more than the limit of 8 EiB", config.file);
  }
  return bytes;
}

// The quantised format with the most bytes. BF16 counts only where whole layers show that the weights are
// plain, and that it is not the dtype of scales whose weights are in a missing shard.
std::optional<billfish_format> commonest_expert_format(const Inventory& inventory) {
  std::optional<billfish_format> commonest;
  int64_t most = 0;
  for (const FormatInfo& format : kFormats) {
    const auto group = inventory.groups.find({kRoutedExperts, format.name});
    if (group == inventory.groups.end() || group->second.bytes <= most) continue;
    commonest = format.id;
    most = group->second.bytes;
  }
  return !commonest && !inventory.complete_layers.empty() ? BILLFISH_PLAIN_BF16 : commonest;
}

}  // namespace

Inventory take_inventory(const checkpoint::Checkpoint& files) {
  const ModelConfig& config = files.config();
  Inventory inventory;
  const std::vector<const Tensor*> tensors = read_headers(files.tensors(), inventory);
  const FormatsOfTensors stacks =
      files.tensors().shards() > 0 ? check_layers(files, inventory) : FormatsOfTensors();
  // A weight's tensors mostly come together, so its format is found once for them all.
  std::string weight;
  std::string weight_format;
  for (const Tensor* tensor : tensors) {
    std::string format = tensor->dtype;
    if (const auto stack = stacks.find(tensor); stack != stacks.end()) {
      format = format_info(stack->second).name;
    } else if (!tensor->name.ends_with(".bias")) {
      const std::string_view stem = std::string_view(tensor->name).substr(0, tensor->name.rfind('.'));
      if (stem != weight) weight_format = quantised_format(files, weight.assign(stem));
      if (!weight_format.empty()) format = weight_format;
    }
    const std::string role = role_of(files, tensor->name);
    GroupSize& group = inventory.groups[{role, format}];
    ++group.tensors;
    group.bytes += tensor->bytes;
    inventory.bytes += tensor->bytes;
    if (role == kRoutedExperts) inventory.routed_bytes += tensor->bytes;
    if (role == kDraftLayers) inventory.draft_bytes += tensor->bytes;
  }
  inventory.expert_format = commonest_expert_format(inventory).value_or(config.expert_format);
  if (const int multiple = k_multiple({inventory.expert_format});
      tensors.empty() && config.width % multiple != 0) {
    inventory.problems.push_back(fmt::format("{}: the experts' width is {}, but {} needs a multiple of {}",
                                             config.file, config.width,
                                             format_name({inventory.expert_format}), multiple));
  }
  const bool has_every_layer = inventory.complete_layers == config.moe_layers;
  if (!has_every_layer) inventory.routed_bytes = estimate_routed_bytes(config, inventory.expert_format);
  inventory.is_whole =
      has_every_layer && !tensors.empty() && inventory.missing_files.empty() && inventory.problems.empty();
  return inventory;
}

}  // namespace billfish::cli
