#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace billfish::checkpoint {

// A regular file, read-only. Pages are read when they are first used.
class MappedFile {
 public:
  // Refuses a Git LFS pointer and a GGUF file, which stand where a model's file was meant.
  explicit MappedFile(const std::filesystem::path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  [[nodiscard]] std::string_view bytes() const { return {static_cast<const char*>(memory_), size_}; }

 private:
  void* memory_ = nullptr;
  size_t size_ = 0;
};

}  // namespace billfish::checkpoint
