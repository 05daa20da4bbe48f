// `billfish run`
#include <algorithm>
#include <utility>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/tensor_store.hpp"
#include "common.hpp"
#include "comparison.hpp"
#include "core/limits.hpp"

namespace billfish::cli {
namespace {

namespace fs = std::filesystem;
using checkpoint::SafetensorsFile;
using checkpoint::Tensor;

constexpr int64_t kTokensAtOnce = 4096;  // bounds the workspace, however long the input is

// With links followed as far as there are files.
fs::path real_path(const fs::path& path) {
  std::error_code ignored;
  return fs::weakly_canonical(fs::absolute(checkpoint::link_target(path), ignored), ignored);
}

// A shard that has not been downloaded yet has only its path to go by.
bool is_same_file(const fs::path& a, const fs::path& b) {
  std::error_code absent;
  return !b.empty() && (fs::equivalent(a, b, absent) || real_path(a) == real_path(b));
}

bool is_earlier_output(const fs::path& path) {
  try {
    const SafetensorsFile file(path);
    return file.find("output") != nullptr && std::ranges::all_of(file.tensors(), [](const Tensor& tensor) {
             return tensor.name == "output" || tensor.name.starts_with("topk_");
           });
  } catch (const Failure&) {
    return false;
  }
}

// Shards may lie in a subfolder of their index's.
bool is_in_a_model(const fs::path& file) {
  std::error_code ignored;
  fs::path folder = fs::weakly_canonical(fs::absolute(file, ignored).parent_path(), ignored);
  if (checkpoint::is_present(folder / checkpoint::kConfigName)) return true;
  for (; folder.has_relative_path(); folder = folder.parent_path()) {
    if (checkpoint::is_present(folder / checkpoint::kIndexName)) return true;
  }
  return false;
}

// Refuses an output that would lose the input or a file of any model, or hide a model's weights. In a model's
// folder, only an earlier output may be replaced.
void refuse_harmful_output(const fs::path& output, const fs::path& input,
                           const checkpoint::Checkpoint& files) {
  const checkpoint::TensorStore& tensors = files.tensors();
  const auto refuse = [&](const fs::path& source) {
    if (!is_same_file(output, source)) return;
    fail(BILLFISH_INVALID_ARGUMENT, "--output would overwrite {}, which this command reads", source.native());
  };
  for (const fs::path& source : std::initializer_list<fs::path>{
           input, files.config().file, files.config().quant_file, tensors.source()}) {
    refuse(source);
  }
  const bool earlier_output = is_earlier_output(output);
  // Without an index, an earlier output in the folder is among the shards.
  for (size_t shard = 0; shard < tensors.shards() && !earlier_output; ++shard)
    refuse(tensors.shard_path(shard));

  // In a hub cache the link is in the model's folder; elsewhere its target may be.
  for (const fs::path& path : {output, real_path(output)}) {
    if (!is_in_a_model(path)) continue;
    std::error_code absent;
    if (fs::is_regular_file(path, absent) && !earlier_output) {
      fail(BILLFISH_INVALID_ARGUMENT, "--output would overwrite {}, which is in a model's folder",
           path.native());
    }
    const std::string name = path.filename();
    if (name == checkpoint::kWholeModelName || name == checkpoint::kIndexName ||
        name.ends_with(checkpoint::kConfigName)) {
      fail(BILLFISH_INVALID_ARGUMENT, "--output is {}, which loaders would take for a file of the model",
           path.native());
    }
  }
}

// The input's rows. F32 is rounded to BF16 on the way in, and widened again on the way out.
class HiddenStates {
 public:
  HiddenStates(const SafetensorsFile& file, int64_t columns)
      : tensor_(file.at("hidden_states")), stored_(tensor_.float_dtype()), columns_(columns) {
    if (tensor_.shape.size() != 2 || tensor_.shape[1] != columns) {
      fail(BILLFISH_BAD_DATA, "{} has shape {}, but the layer takes [tokens, {}]", tensor_.label(),
           checkpoint::shape_text(tensor_.shape), columns);
    }
    if (tokens() > kMaxTokens) {
      fail(BILLFISH_BAD_DATA, "{} has {} tokens, and the limit is {}", tensor_.label(), tokens(), kMaxTokens);
    }
  }

  [[nodiscard]] int64_t tokens() const { return tensor_.shape[0]; }
  [[nodiscard]] const std::string& stored_dtype() const { return tensor_.dtype; }
  [[nodiscard]] DType layer_dtype() const { return stored_ == BILLFISH_F32 ? BILLFISH_BF16 : stored_; }

  [[nodiscard]] std::vector<uint16_t> rows(int64_t first, int64_t count) const {
    const uint8_t* start = tensor_.data + first * columns_ * dtype_bytes(stored_);
    std::vector<uint16_t> bits(count * columns_);
    for (int64_t index = 0; index < std::ssize(bits); ++index) {
      bits[index] = stored_ == BILLFISH_F32 ? float_to_bf16(load_unaligned<float>(start, index))
                                            : load_unaligned<uint16_t>(start, index);
    }
    return bits;
  }

  void write_alike(checkpoint::SafetensorsWriter& writer, const std::vector<uint16_t>& bits) const {
    if (stored_ != BILLFISH_F32) return writer.write(bits);
    std::vector<float> values(bits.size());
    for (size_t index = 0; index < bits.size(); ++index) values[index] = bf16_to_float(bits[index]);
    writer.write(values);
  }

 private:
  const Tensor& tensor_;
  DType stored_;
  int64_t columns_;
};

HostRouting given_routing(const SafetensorsFile& file, int64_t tokens, int top_k) {
  const Tensor& ids = file.at("topk_ids");
  const Tensor& weights = file.at("topk_weights");
  ids.require_shape({tokens, top_k});
  weights.require_shape({tokens, top_k});
  HostRouting routing{.weights = weights.floats()};
  // An id too large for 32 bits is no expert, and must not wrap round to one.
  for (const int64_t id : ids.integers()) routing.ids.push_back(std::in_range<int32_t>(id) ? id : -1);
  return routing;
}

std::vector<int64_t> token_ids_of(const SafetensorsFile& file, const std::string& path, int64_t tokens,
                                  int64_t vocabulary) {
  const Tensor* tensor = file.find("token_ids");
  if (tensor == nullptr) {
    fail(BILLFISH_BAD_DATA, "{}: the tensor token_ids is missing, and this layer routes by token id", path);
  }
  tensor->require_shape({tokens});
  std::vector<int64_t> ids = tensor->integers();
  for (int64_t token = 0; token < tokens; ++token) {
    if (ids[token] < 0 || ids[token] >= vocabulary) {
      fail(BILLFISH_BAD_DATA, "{}: element {} is {}, but token ids are 0 to {}", tensor->label(), token,
           ids[token], vocabulary - 1);
    }
  }
  return ids;
}

Layer load(const RunOptions& options, DType dtype) {
  Progress progress("Loading");
  const billfish_options settings = options.target.options(dtype, &progress);
  const Checkpoint files(options.checkpoint, options.family);
  return options.layer ? files.load_moe(*options.layer, settings)
                       : files.load_linear(options.linear, settings);
}

// Writes the output's rows, and returns the routing that was used. Only a hash table needs `token_ids`.
HostRouting run_batches(const Layer& layer, const HiddenStates& states,
                        const std::optional<HostRouting>& given, std::span<const int64_t> token_ids,
                        checkpoint::SafetensorsWriter& writer) {
  const int top_k = layer.info().top_k;
  HostRouting used;
  Progress progress("Tokens");
  for (int64_t first = 0; first < states.tokens(); first += kTokensAtOnce) {
    progress.update(first, states.tokens());
    const int64_t count = std::min(kTokensAtOnce, states.tokens() - first);
    const std::vector<uint16_t> rows = states.rows(first, count);
    HostRouting routing;
    if (given) {
      routing = given->rows(first, count, top_k);
    } else if (top_k > 0) {
      routing = route_tokens(layer, rows, token_ids.empty() ? token_ids : token_ids.subspan(first, count));
    }
    states.write_alike(writer, run_tokens(layer, rows, routing));
    used.append(routing);
  }
  return used;
}

}  // namespace

int run_layer(const RunOptions& options) {
  if (!options.layer && options.linear.empty())
    fail(BILLFISH_INVALID_ARGUMENT, "run needs --layer N or --linear NAME");
  // Whatever headers can reveal is refused before the weights load, which takes a while.
  const checkpoint::Checkpoint files(options.checkpoint, options.family, /*any_model=*/!options.layer);
  refuse_harmful_output(options.output, options.input, files);
  const checkpoint::StoredMoe moe =
      options.layer ? files.stored_moe(*options.layer) : checkpoint::StoredMoe{};
  const int top_k = moe.shape.top_k;
  const LinearShape shape = options.layer ? LinearShape{.features = moe.shape.hidden, .k = moe.shape.hidden}
                                          : files.linear(options.linear).shape;
  const SafetensorsFile input(options.input);
  const HiddenStates states(input, shape.k);
  const int64_t tokens = states.tokens();

  std::optional<HostRouting> given;
  std::vector<int64_t> token_ids;
  std::vector<checkpoint::TensorSpec> outputs{{"output", states.stored_dtype(), {tokens, shape.features}}};
  if (options.layer) {
    if (input.find("topk_ids") != nullptr || input.find("topk_weights") != nullptr) {
      given = given_routing(input, tokens, top_k);
    } else if (moe.router.weight == nullptr) {
      given = drawn_routing(tokens, moe.shape.experts, top_k);
      print_message("{} has no topk_ids, so the routing is drawn at random. It is not the model's.",
                    options.input);
    } else if (const Tensor* table = moe.router.hash_table) {
      token_ids = token_ids_of(input, options.input, tokens, table->shape[0]);
    }
    outputs.push_back({"topk_ids", "I32", {tokens, top_k}});
    outputs.push_back({"topk_weights", "F32", {tokens, top_k}});
  }
  checkpoint::SafetensorsWriter writer(options.output, outputs);

  const Layer layer = load(options, states.layer_dtype());
  warn_about(layer.info());
  const HostRouting used = run_batches(layer, states, given, token_ids, writer);
  writer.write(used.ids);
  writer.write(used.weights);
  writer.commit();
  if (files.config().random_weights) print_message(kRandomWeightsNote);
  if (options.layer) note_routed_only(files.config());
  print_message("Wrote {} token(s) to {}, with {} on {}.", tokens, options.output, layer.info().backend,
                layer.info().device_name);
  return kExitSuccess;
}

}  // namespace billfish::cli
