// Which shard has each tensor. One sorted array, since a tree takes seconds to fill with a large model's
// names.
#pragma once

#include <cstdint>
#include <memory_resource>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace billfish::checkpoint {

class TensorNames {
 public:
  struct Entry {
    std::string_view name;
    uint32_t position;                      // in the order of adding
    uint32_t shard;                         // the last that the name was added with
    std::optional<uint32_t> earlier_shard;  // if it was added more than once
  };

  void add(std::string_view name, size_t shard);
  void clear();
  // Comes after the last add() and before any look-up.
  void sort();

  [[nodiscard]] size_t size() const { return entries_.size(); }
  [[nodiscard]] const Entry* find(std::string_view name) const;
  [[nodiscard]] std::span<const Entry> under(std::string_view prefix) const;

 private:
  std::pmr::monotonic_buffer_resource text_;
  std::vector<Entry> entries_;
};

}  // namespace billfish::checkpoint
