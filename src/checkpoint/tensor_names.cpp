#include "checkpoint/tensor_names.hpp"

#include <algorithm>
#include <tuple>

namespace billfish::checkpoint {

void TensorNames::add(std::string_view name, size_t shard) {
  auto* copy = static_cast<char*>(text_.allocate(name.size() + 1, 1));
  entries_.push_back(
      {{copy, name.copy(copy, name.size())}, static_cast<uint32_t>(size()), static_cast<uint32_t>(shard)});
}

void TensorNames::clear() {
  entries_.clear();
  text_.release();
}

void TensorNames::sort() {
  const auto by_name = [](const Entry& left, const Entry& right) {
    return std::tie(left.name, left.position) < std::tie(right.name, right.position);
  };
  // Most indexes are written in order.
  if (!std::is_sorted(entries_.begin(), entries_.end(), by_name)) {
    std::sort(entries_.begin(), entries_.end(), by_name);
  }
  size_t kept = 0;
  for (Entry entry : entries_) {
    if (kept > 0 && entries_[kept - 1].name == entry.name) entry.earlier_shard = entries_[--kept].shard;
    entries_[kept++] = entry;
  }
  entries_.resize(kept);
}

const TensorNames::Entry* TensorNames::find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(entries_, name, {}, &Entry::name);
  return found != entries_.end() && found->name == name ? &*found : nullptr;
}

std::span<const TensorNames::Entry> TensorNames::under(std::string_view prefix) const {
  const auto first = std::ranges::lower_bound(entries_, prefix, {}, &Entry::name);
  const auto is_under = [prefix](const Entry& entry) { return entry.name.starts_with(prefix); };
  // Most prefixes are a weight's, which has only a few tensors.
  const ptrdiff_t left = entries_.end() - first;
  ptrdiff_t bound = 2;
  while (bound < left && is_under(first[bound])) bound *= 2;
  return {first, std::partition_point(first, first + std::min(bound, left), is_under)};
}

}  // namespace billfish::checkpoint
