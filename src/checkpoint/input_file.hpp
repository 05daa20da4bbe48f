#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "checkpoint/descriptor.hpp"

namespace billfish::checkpoint {

// An open regular file. Its size and first bytes are enough to refuse it before it takes any memory.
class InputFile {
 public:
  // Refuses what people often have in place of a model's file, such as a Git LFS pointer, and says what it
  // is.
  explicit InputFile(const std::filesystem::path& path);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] int descriptor() const { return file_.get(); }
  [[nodiscard]] size_t size() const { return size_; }
  [[nodiscard]] std::string_view start() const { return start_; }

 private:
  std::string name_;
  Descriptor file_;
  size_t size_ = 0;
  std::string start_;
};

// Whether a folder has the entry, even as a link that leads nowhere.
bool is_present(const std::filesystem::path& path);

}  // namespace billfish::checkpoint
