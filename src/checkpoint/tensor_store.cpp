#include "checkpoint/tensor_store.hpp"

#include <algorithm>
#include <tuple>
#include <unordered_map>

#include "checkpoint/json.hpp"

namespace billfish::checkpoint {

TensorStore::TensorStore(const ModelFiles& files) {
  if (!files.index.empty()) {
    source_ = files.index;
    read_index(files);
    const auto is_named = [&](const Shard& shard) {
      return shard.path.lexically_normal() == files.named_weights.lexically_normal();
    };
    // An index that leaves that file out is another model's.
    has_index_ = files.named_weights.empty() || std::ranges::any_of(shards_, is_named);
    if (has_index_) return;
    shards_.clear();
    names_.clear();
    names_text_.release();
  }
  source_ = files.weights.size() == 1 ? files.weights.front() : files.folder;
  read_headers(files);
}

void TensorStore::check_counts(size_t tensors, size_t files) const {
  if (tensors > kMaxTensors) {
    fail(BILLFISH_BAD_DATA, "{}: the model has more tensors than the limit of {}", source_, kMaxTensors);
  }
  if (files > kMaxShards) {
    fail(BILLFISH_BAD_DATA, "{}: the model has more files than the limit of {}", source_, kMaxShards);
  }
}

void TensorStore::read_index(const ModelFiles& files) {
  const MappedFile index = map_json_file(files.index, kMaxIndexBytes);
  if (has_more_members(index.bytes(), source_, 2, kMaxTensors)) check_counts(SIZE_MAX, 0);
  std::unordered_map<std::string, size_t> numbers;
  bool has_map = false;
  visit_python_json(index.bytes(), source_, [&](JsonPath path, const JsonValue& value) {
    if (path[0] != std::string_view("weight_map")) return;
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
    add_name(path[1], number->second);
    check_counts(names_.size(), shards_.size());
  });
  if (!has_map) fail(BILLFISH_BAD_DATA, "{}: the index has no weight_map object", source_);
  sort_names();
}

void TensorStore::read_headers(const ModelFiles& files) {
  check_counts(0, files.weights.size());
  for (const std::filesystem::path& path : files.weights) {
    const size_t shard = shards_.size();
    shards_.push_back({path});
    try {
      for (const Tensor& tensor : open(shard).tensors()) add_name(tensor.name, shard);
    } catch (const Failure& failure) {
      if (!unreadable_) unreadable_ = failure;
    }
    check_counts(names_.size(), 0);
  }
  sort_names();
}

void TensorStore::add_name(std::string_view name, size_t shard) {
  auto* copy = static_cast<char*>(names_text_.allocate(name.size() + 1, 1));
  copy[name.size()] = '\0';
  names_.push_back({{copy, name.copy(copy, name.size())},
                    static_cast<uint32_t>(names_.size()),
                    static_cast<uint32_t>(shard)});
}

void TensorStore::sort_names() {
  const auto by_name = [](const Entry& left, const Entry& right) {
    return std::tie(left.name, left.position) < std::tie(right.name, right.position);
  };
  // Most indexes are written in order.
  if (!std::ranges::is_sorted(names_, by_name)) std::ranges::sort(names_, by_name);
  size_t kept = 0;
  for (Entry entry : names_) {
    if (kept > 0 && names_[kept - 1].name == entry.name) entry.earlier_shard = names_[--kept].shard;
    names_[kept++] = entry;
  }
  names_.resize(kept);
}

const TensorStore::Entry* TensorStore::find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(names_, name, {}, &Entry::name);
  return found != names_.end() && found->name == name ? &*found : nullptr;
}

TensorStore::Listing TensorStore::names_under(std::string_view prefix) const {
  const auto first = std::ranges::lower_bound(names_, prefix, {}, &Entry::name);
  const auto is_under = [prefix](const Entry& entry) { return entry.name.starts_with(prefix); };
  // Most prefixes are a weight's, which has only a few tensors.
  const ptrdiff_t left = names_.end() - first;
  ptrdiff_t bound = 2;
  while (bound < left && is_under(first[bound])) bound *= 2;
  return {first, std::partition_point(first, first + std::min(bound, left), is_under)};
}

const Tensor& TensorStore::at(const std::string& name) const {
  const Entry* found = find(name);
  if (found == nullptr) {
    if (unreadable_) {
      fail(unreadable_->status(), "{}; no other file has the tensor {}", unreadable_->what(), name);
    }
    throw Missing(fmt::format("{}: the tensor {} is missing{}", source_, name,
                              shards_.empty() ? ", since there are no safetensors files" : ""));
  }
  return at(*found);
}

const Tensor& TensorStore::at(const Entry& listed) const {
  if (!has_index_ && listed.earlier_shard) {
    fail(BILLFISH_BAD_DATA, "{} is in both {} and {}, and there is no index to choose between them",
         listed.name, shard_path(*listed.earlier_shard).native(), shard_path(listed.shard).native());
  }
  return open(listed.shard).at(listed.name);
}

void TensorStore::require_whole(const std::string& name) const {
  const Tensor& tensor = at(name);
  open(find(name)->shard).require_whole(tensor);
}

const SafetensorsFile& TensorStore::open(size_t shard) const {
  const std::lock_guard lock(opening_);
  const Shard& entry = shards_[shard];
  if (!entry.file) {
    auto file = std::make_unique<SafetensorsFile>(entry.path);
    file->refuse_gaps();
    entry.file = std::move(file);
  }
  return *entry.file;
}

}  // namespace billfish::checkpoint
