#include "fuzz/readers.hpp"

#include <algorithm>
#include <deque>

#include "checkpoint/json.hpp"
#include "checkpoint/tensor_store.hpp"
#include "checkpoint/tiny_model.hpp"

namespace billfish::testing {
namespace {

namespace fs = std::filesystem;

constexpr int kLayer = 1;
constexpr int64_t kMostDataBytes = 1 << 20;

void require(bool holds, std::string_view fault) {
  if (!holds) throw std::logic_error(std::string(fault));
}

// Each is written both as one file and in shards.
struct WrittenModel {
  explicit WrittenModel(TinyModel tiny) : model(std::move(tiny)) {
    model.write_single(scratch / "single");
    model.write_sharded(scratch / "sharded");
  }

  Scratch scratch;
  TinyModel model;
};

const std::deque<WrittenModel>& written_models() {
  static const std::deque<WrittenModel> models = [] {
    std::deque<WrittenModel> all;
    for (const TinyModel& model : {TinyModel::deepseek(), TinyModel::gpt_oss(false),
                                   TinyModel::deepseek_v3(Tool::kModelOptNvfp4, Tool::kFp8)}) {
      all.emplace_back(model);
    }
    return all;
  }();
  return models;
}

// An input's first byte chooses the model that the rest is a file of.
const WrittenModel& take_model(std::string_view& bytes) {
  const size_t number = bytes.empty() ? 0 : static_cast<uint8_t>(bytes.front());
  bytes.remove_prefix(bytes.empty() ? 0 : 1);
  return written_models()[number % written_models().size()];
}

std::vector<std::string> of_each_model(std::string (*file)(const WrittenModel&)) {
  std::vector<std::string> inputs;
  for (const WrittenModel& written : written_models())
    inputs.push_back(static_cast<char>(inputs.size()) + file(written));
  return inputs;
}

// A sanitizer cannot see past the end of a tensor, since the next one is mapped there.
void require_inside(const checkpoint::StoredArray& array, int64_t rows, int64_t row_bytes) {
  if (array.tensor == nullptr) return;
  const int64_t bytes = std::max(checkpoint::dtype_bits(array.tensor->dtype).value_or(0) / 8, 1);
  const int64_t last =
      array.offset + (rows - 1) * array.row_stride + (row_bytes / bytes - 1) * array.column_stride;
  require(array.offset >= 0 && last + bytes <= array.tensor->bytes, "a matrix leaves its tensor");
}

void require_inside(const checkpoint::StoredExpert& expert) {
  for (const checkpoint::StoredMatrix& matrix : {expert.gate.value_or(expert.up), expert.up, expert.down}) {
    const Encoding& encoding = matrix.published;
    const int64_t rows = matrix.published_features;
    const int64_t k = matrix.published_k;
    require_inside(
        matrix.values, rows,
        has_scales(encoding) ? value_row_bytes(encoding, k) : k * dtype_bytes(matrix.values.dtype));
    require_inside(matrix.scales, scale_rows(encoding, rows),
                   scale_columns(encoding, k) * dtype_bytes(matrix.scales.dtype));
    require_inside(matrix.global_scale, 1, dtype_bytes(matrix.global_scale.dtype));
    require_inside(matrix.bias, rows, dtype_bytes(matrix.bias.dtype));
  }
}

template <typename Action>
bool is_accepted(const fs::path& folder, const Action& action) {
  try {
    action();
    return true;
  } catch (const Failure& failure) {
    require(failure.status() != BILLFISH_INTERNAL_ERROR && failure.status() != BILLFISH_OUT_OF_MEMORY,
            failure.what());
    require(mentions(failure.what(), {folder.native()}),
            std::string("no file is named in: ") + failure.what());
    return false;
  }
}

bool gives_layer(const fs::path& path) {
  const fs::path folder = path.parent_path();
  return is_accepted(folder, [&] {
    const checkpoint::Checkpoint files(path, "", /*any_model=*/true);
    const checkpoint::TensorStore& tensors = files.tensors();
    for (size_t shard = 0; shard < tensors.shards(); ++shard) {
      require(tensors.shard_path(shard).lexically_normal().native().starts_with(folder.native() + '/'),
              "a shard is outside the folder");
    }
    is_accepted(folder, [&] { (void)files.linear(TinyModel::kLinear); });
    is_accepted(folder, [&] { (void)files.moe_layer(0); });
    const checkpoint::StoredMoe layer = files.stored_moe(kLayer);
    for (const checkpoint::StoredExpert& expert : layer.experts) require_inside(expert);
    if (layer.shared) require_inside(*layer.shared);
    (void)files.moe_layer(kLayer);
  });
}

// The bytes of data that a header describes, or 0 if it is not JSON.
int64_t data_bytes(std::string_view header) {
  int64_t end = 0;
  try {
    checkpoint::visit_json(header, "", [&](checkpoint::JsonPath path, const checkpoint::JsonValue& value) {
      if (path.size() == 3 && path[1] == "data_offsets") end = std::max(end, value.integer.value_or(0));
    });
  } catch (const Failure&) {
    return 0;
  }
  return std::min(end, kMostDataBytes);
}

// Mutations would never keep a file's lengths right, so JSON is taken as a header and given a length and
// data.
bool read_safetensors(std::string_view bytes) {
  const fs::path path = take_model(bytes).scratch / "single/fuzzed";
  if (bytes.starts_with('{')) {
    // Zeros would be refused as an unfinished download.
    write_file(path,
               bytes_of(std::vector<uint64_t>{bytes.size()}).append(bytes).append(data_bytes(bytes), '\1'));
  } else {
    write_file(path, bytes);
  }
  const bool opens = is_accepted(path, [&] {
    const checkpoint::SafetensorsFile file(path);
    auto left = static_cast<int64_t>(fs::file_size(path));
    for (const checkpoint::Tensor& tensor : file.tensors()) {
      require(tensor.bytes >= 0 && (left -= tensor.bytes) > 0, "the tensors are larger than the file");
      require(file.find(tensor.name) == &tensor, "a tensor cannot be found");
    }
  });
  return opens && gives_layer(path);
}

std::vector<std::string> header_examples() {
  return of_each_model([](const WrittenModel& written) {
    const std::string file = read_file(written.scratch / "single/model.safetensors");
    return file.substr(sizeof(uint64_t), load_unaligned<uint64_t>(file.data()));
  });
}

bool read_index(std::string_view bytes) {
  const fs::path path = take_model(bytes).scratch / "sharded/fuzzed.index.json";
  write_file(path, bytes);
  return gives_layer(path);
}

std::vector<std::string> index_examples() {
  return of_each_model([](const WrittenModel& written) {
    return read_file(written.scratch / "sharded/model.safetensors.index.json");
  });
}

bool read_config(std::string_view bytes) {
  const fs::path path = take_model(bytes).scratch / "single/fuzzed.json";
  write_file(path, bytes);
  return gives_layer(path);
}

// Each model's own, and the same with settings that only other models have.
std::vector<std::string> config_examples() {
  std::vector<std::string> inputs =
      of_each_model([](const WrittenModel& written) { return written.model.config_text(); });
  const std::vector<std::string> nested = of_each_model([](const WrittenModel& written) {
    TinyModel model{written.model.config};
    model.config.insert({{"mlp_layer_types", R"(["dense", "sparse"])"},
                         {"moe_layer_freq", "[0, 1]"},
                         {"mlp_only_layers", "[0]"},
                         {"moe_layers_enum", R"("0,1")"},
                         {"swiglu_limits", "[0, 0]"},
                         {"hybrid_override_pattern", R"("ME")"},
                         {"quantization", R"({"quantized_layers": {"a.experts": {"quant_algo": "NVFP4"}},
                           "config_groups": {"a": {"weights": {"type": "float", "block_structure": [128, 128]}}},
                           "global_quant_config": {"weight": {"dtype": "fp4"}}})"}});
    return R"({"text_config": )" + model.config_text() + "}";
  });
  inputs.insert(inputs.end(), nested.begin(), nested.end());
  return inputs;
}

}  // namespace

const FuzzedReader kFuzzedSafetensors{read_safetensors, header_examples};
const FuzzedReader kFuzzedIndex{read_index, index_examples};
const FuzzedReader kFuzzedConfig{read_config, config_examples};

}  // namespace billfish::testing
