// A model's tensors by name, whichever files they are in.
#pragma once

#include <memory>
#include <memory_resource>
#include <mutex>

#include "checkpoint/model_files.hpp"
#include "checkpoint/safetensors.hpp"

namespace billfish::checkpoint {

inline constexpr size_t kMaxIndexBytes = size_t{256} << 20;
inline constexpr size_t kMaxShards = 32768;

// With an index, a shard is opened when one of its tensors is first wanted. Without one, every header is read
// at once. Either way, a shard that is damaged or missing only fails those who need it. Thread-safe.
class TensorStore {
 public:
  struct Entry {
    std::string_view name;                  // with a NUL after it
    uint32_t position;                      // in the order of adding
    uint32_t shard;                         // the last that the name was added with
    std::optional<uint32_t> earlier_shard;  // if it was added more than once
  };
  using Listing = std::span<const Entry>;

  explicit TensorStore(const ModelFiles& files);

  // The names that the index or the headers have. These open nothing.
  [[nodiscard]] const Entry* find(std::string_view name) const;
  [[nodiscard]] bool lists(std::string_view name) const { return find(name) != nullptr; }
  [[nodiscard]] Listing names_under(std::string_view prefix) const;

  [[nodiscard]] const Tensor& at(const std::string& name) const;
  [[nodiscard]] const Tensor& at(const Entry& listed) const;
  // Refuses a tensor that an unfinished download has left a gap in, or whose file has changed.
  void require_whole(const std::string& name) const;

  // The index, or else the only file, or else the folder.
  [[nodiscard]] const std::string& source() const { return source_; }
  [[nodiscard]] bool has_index() const { return has_index_; }
  [[nodiscard]] size_t shards() const { return shards_.size(); }
  [[nodiscard]] const std::filesystem::path& shard_path(size_t shard) const { return shards_[shard].path; }
  [[nodiscard]] const SafetensorsFile& open(size_t shard) const;

 private:
  struct Shard {
    std::filesystem::path path;
    mutable std::unique_ptr<SafetensorsFile> file;
  };

  void check_counts(size_t tensors, size_t files) const;
  void add_name(std::string_view name, size_t shard);
  void sort_names();  // after the last add_name(), and before any look-up
  void read_index(const ModelFiles& files);
  void read_headers(const ModelFiles& files);

  std::string source_;
  std::vector<Shard> shards_;
  // One sorted array, since a tree takes seconds to fill with a large model's names.
  std::vector<Entry> names_;
  std::pmr::monotonic_buffer_resource names_text_;
  bool has_index_ = false;
  std::optional<Failure> unreadable_;  // without an index, the first file that could not be read
  mutable std::mutex opening_;
};

}  // namespace billfish::checkpoint
