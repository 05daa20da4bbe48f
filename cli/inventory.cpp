#include "inventory.hpp"

#include <algorithm>
#include <array>

#include "checkpoint/missing.hpp"
#include "checkpoint/tensor_store.hpp"

namespace billfish::cli {
namespace {

using checkpoint::Checkpoint;
using checkpoint::Layout;
using checkpoint::Tensor;

constexpr const char* kRoutedExperts = "routed experts";

// How the name of a weight's scales ends, and how the weight's own name ends.
constexpr auto kScaleEndings =
    std::to_array<std::pair<std::string_view, std::string_view>>({{".scale", ".weight"},
                                                                  {"scales", "blocks"},
                                                                  {".weight_scale", ".weight"},
                                                                  {".weight_scale_2", ".weight"},
                                                                  {".input_scale", ".weight"}});

bool contains(std::string_view text, std::string_view part) {
  return !part.empty() && text.find(part) != std::string_view::npos;
}

std::optional<std::string> with_ending(std::string_view name, std::string_view from, std::string_view to) {
  if (!name.ends_with(from)) return std::nullopt;
  return std::string(name.substr(0, name.size() - from.size())).append(to);
}

const char* role_of(const Layout& layout, std::string_view name) {
  if (name.starts_with("mtp.")) return "draft layers";
  if (contains(name, "attn.")) return "attention";
  if (!name.starts_with(layout.layers)) {
    return contains(name, "embed") || name.ends_with("head.weight") ? "embedding and head" : "other";
  }
  const size_t moe = name.find(layout.moe);
  if (moe == std::string_view::npos) return "other";
  const std::string_view part = name.substr(moe + layout.moe.size());
  const auto is_one_of = [part](std::initializer_list<std::string_view> starts) {
    return std::ranges::any_of(starts,
                               [part](auto start) { return !start.empty() && part.starts_with(start); });
  };
  if (is_one_of({layout.router_weight, layout.logit_bias, layout.selection_bias, layout.hash_table}))
    return "routers";
  if (is_one_of({layout.separate.shared})) return "shared experts";
  const bool routed =
      is_one_of({layout.separate.routed, layout.gate_up.values, layout.gate_up.scales, layout.gate_up.bias,
                 layout.down.values, layout.down.scales, layout.down.bias});
  return routed ? kRoutedExperts : "other";
}

std::string format_of(const checkpoint::TensorStore& store, const Tensor& tensor) {
  const auto has_scales = [&](std::string_view weight, std::string_view scales) {
    const auto name = with_ending(tensor.name, weight, scales);
    return name && store.lists(*name);
  };
  if (has_scales(".weight", ".weight_scale_2")) return "nvfp4";
  if (has_scales(".weight", ".scale") || has_scales("blocks", "scales")) {
    if (tensor.dtype == "F8_E4M3") return "fp8_block";
    if (tensor.dtype == "I8" || tensor.dtype == "U8" || tensor.dtype == "F4") return "mxfp4";
  }
  return tensor.dtype;
}

using TensorsByName = std::unordered_map<std::string_view, const Tensor*>;

const Tensor& weight_of(const Tensor& tensor, const TensorsByName& tensors) {
  for (const auto& [scales, weight] : kScaleEndings) {
    const auto name = with_ending(tensor.name, scales, weight);
    if (name && tensors.contains(*name)) return *tensors.at(*name);
  }
  return tensor;
}

TensorsByName read_headers(const checkpoint::TensorStore& store, Inventory& inventory) {
  TensorsByName tensors;
  for (size_t shard = 0; shard < store.shards(); ++shard) {
    try {
      for (const Tensor& tensor : store.open(shard).tensors()) {
        if (store.takes_from(shard, tensor.name)) tensors.emplace(tensor.name, &tensor);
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

void check_layers(const Checkpoint& files, Inventory& inventory) {
  for (int layer = 0; layer < files.config().layers; ++layer) {
    try {
      static_cast<void>(files.moe_shape(layer));
      inventory.complete_layers.push_back(layer);
    } catch (const checkpoint::Missing& missing) {
      if (inventory.first_incomplete.empty()) {
        inventory.first_incomplete = fmt::format("Layer {} is not complete: {}", layer, missing.what());
      }
    } catch (const Failure& failure) {
      const std::string_view message = failure.what();
      const auto is_cause = [message](const std::string& problem) { return message.starts_with(problem); };
      if (std::ranges::none_of(inventory.problems, is_cause)) inventory.problems.emplace_back(message);
    }
  }
}

int64_t matrix_bytes(const checkpoint::ModelConfig& config, std::string_view format, int64_t features,
                     int64_t k) {
  constexpr int kNvfp4Block = 16;
  if (format == "nvfp4") return features * (k / 2 + k / kNvfp4Block);
  const Encoding encoding = format == "mxfp4" ? Encoding{BILLFISH_MXFP4} : config.fp8;
  return features * value_row_bytes(encoding, k) +
         scale_rows(encoding, features) * scale_columns(encoding, k);
}

int64_t routed_bytes_of(const Checkpoint& files, std::string_view format) {
  const checkpoint::ModelConfig& config = files.config();
  const int64_t bias_bytes = files.layout().stacked() ? 2 * (2 * config.width + config.hidden) : 0;
  const int64_t expert_bytes = 2 * matrix_bytes(config, format, config.width, config.hidden) +
                               matrix_bytes(config, format, config.hidden, config.width) + bias_bytes;
  int64_t bytes = 0;
  if (__builtin_mul_overflow(expert_bytes, int64_t{config.experts} * config.layers, &bytes)) {
    fail(BILLFISH_BAD_DATA, "{}: the experts would take more than the limit of 8 EiB", config.file);
  }
  return bytes;
}

}  // namespace

Inventory take_inventory(const Checkpoint& files) {
  Inventory inventory{.expert_format = files.config().expert_format};
  const TensorsByName tensors = read_headers(files.tensors(), inventory);
  for (const auto& [name, tensor] : tensors) {
    GroupSize& group =
        inventory
            .groups[{role_of(files.layout(), name), format_of(files.tensors(), weight_of(*tensor, tensors))}];
    ++group.tensors;
    group.bytes += tensor->bytes;
    inventory.bytes += tensor->bytes;
  }
  for (const char* format : {"mxfp4", "nvfp4", "fp8_block"}) {
    if (inventory.groups.contains({kRoutedExperts, format})) inventory.expert_format = format;
  }
  if (files.tensors().shards() > 0 && inventory.expert_format != "nvfp4") check_layers(files, inventory);
  inventory.routed_bytes = routed_bytes_of(files, inventory.expert_format);
  return inventory;
}

}  // namespace billfish::cli
