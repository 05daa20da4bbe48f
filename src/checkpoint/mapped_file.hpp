#pragma once

#include <string_view>

#include "checkpoint/input_file.hpp"

namespace billfish::checkpoint {

// A regular file, read-only. Pages are read when they are first used.
class MappedFile {
 public:
  explicit MappedFile(const InputFile& file);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  [[nodiscard]] std::string_view bytes() const { return {static_cast<const char*>(memory_), size_}; }

 private:
  void* memory_ = nullptr;
  size_t size_ = 0;
};

}  // namespace billfish::checkpoint
