#include "checkpoint/tensor_store.hpp"

#include <algorithm>

#include "checkpoint/json.hpp"
#include "checkpoint/missing.hpp"

namespace billfish::checkpoint {
namespace {

bool stays_inside(const std::string& name) {
  const std::filesystem::path path(name);
  return !name.empty() && name.find('\0') == std::string::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

}  // namespace

TensorStore::TensorStore(const ModelFiles& files) {
  if (!files.index.empty()) {
    source_ = files.index;
    read_index(files);
    const auto is_named = [&](const Shard& shard) {
      return shard.path.filename() == files.named_weights.filename();
    };
    // A file that is asked for by name, but is no part of the index, is another model.
    if (files.named_weights.empty() || std::ranges::any_of(shards_, is_named)) return;
    shards_.clear();
    shard_of_.clear();
  }
  source_ = files.weights.size() == 1 ? files.weights.front() : files.folder;
  read_headers(files);
}

void TensorStore::read_index(const ModelFiles& files) {
  std::unordered_map<std::string, size_t> numbers;
  bool has_map = false;
  visit_json_file(files.index, kMaxIndexBytes, [&](JsonPath path, const JsonValue& value) {
    if (path[0] != "weight_map") return;
    if (path.size() == 1) has_map = value.kind == JsonValue::kObject;
    if (path.size() == 1 || !has_map) return;
    const auto [number, is_new] = numbers.try_emplace(value.text, shards_.size());
    if (is_new) {
      if (!stays_inside(value.text)) {
        fail(BILLFISH_BAD_DATA, "{}: {} is said to be in {}, which is not a file inside the model's folder",
             source_, path[1], value.describe());
      }
      shards_.push_back({files.folder / value.text});
    }
    shard_of_[path[1]] = number->second;
    if (shard_of_.size() > kMaxTensors || shards_.size() > kMaxShards) {
      fail(BILLFISH_BAD_DATA, "{}: the index passes the limit of {} tensors in {} files", source_,
           kMaxTensors, kMaxShards);
    }
  });
  if (!has_map) fail(BILLFISH_BAD_DATA, "{}: the index has no weight_map object", source_);
}

void TensorStore::read_headers(const ModelFiles& files) {
  if (files.weights.size() > kMaxShards) {
    fail(BILLFISH_BAD_DATA, "{}: the folder has {} safetensors files, and the limit is {}", source_,
         files.weights.size(), kMaxShards);
  }
  for (const std::filesystem::path& path : files.weights) {
    const size_t shard = shards_.size();
    shards_.push_back({path});
    try {
      for (const Tensor& tensor : open(shard).tensors()) {
        if (!shard_of_.emplace(tensor.name, shard).second) also_in_.emplace(tensor.name, shard);
      }
    } catch (const Failure& failure) {
      if (!unreadable_) unreadable_ = failure;
    }
  }
}

bool TensorStore::lists_prefix(std::string_view prefix) const {
  const auto first = shard_of_.lower_bound(prefix);
  return first != shard_of_.end() && first->first.starts_with(prefix);
}

std::vector<std::string_view> TensorStore::names_under(std::string_view prefix) const {
  std::vector<std::string_view> names;
  for (auto entry = shard_of_.lower_bound(prefix);
       entry != shard_of_.end() && entry->first.starts_with(prefix); ++entry) {
    names.emplace_back(entry->first);
  }
  return names;
}

bool TensorStore::takes_from(size_t shard, const std::string& name) const {
  const auto found = shard_of_.find(name);
  return found != shard_of_.end() && found->second == shard;
}

const Tensor& TensorStore::at(const std::string& name) const {
  const auto found = shard_of_.find(name);
  if (found == shard_of_.end()) {
    if (unreadable_) {
      fail(unreadable_->status(), "{}; no other file has the tensor {}", unreadable_->what(), name);
    }
    throw Missing(fmt::format("{}: the tensor {} is missing{}", source_, name,
                              shards_.empty() ? ", since there are no safetensors files" : ""));
  }
  if (const auto other = also_in_.find(name); other != also_in_.end()) {
    fail(BILLFISH_BAD_DATA, "{} is in both {} and {}, and there is no index to choose between them", name,
         shard_path(found->second).native(), shard_path(other->second).native());
  }
  return open(found->second).at(name);
}

const SafetensorsFile& TensorStore::open(size_t shard) const {
  const std::lock_guard lock(opening_);
  const Shard& entry = shards_[shard];
  if (!entry.file) entry.file = std::make_unique<SafetensorsFile>(entry.path);
  return *entry.file;
}

}  // namespace billfish::checkpoint
