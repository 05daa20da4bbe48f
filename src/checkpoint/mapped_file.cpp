#include "checkpoint/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <array>

#include "checkpoint/descriptor.hpp"
#include "checkpoint/missing.hpp"

namespace billfish::checkpoint {
namespace {

void refuse_stand_ins(const Descriptor& file, const std::string& name) {
  std::array<char, 32> start{};
  if (pread(file.get(), start.data(), start.size(), 0) < 0) fail_io(name, "read");
  const std::string_view text(start.data(), start.size());
  if (text.starts_with("version https://git-lfs")) {
    fail(BILLFISH_BAD_DATA, "{}: this is a Git LFS pointer, not the file itself; `git lfs pull` downloads it",
         name);
  }
  if (text.starts_with("GGUF")) {
    fail(BILLFISH_UNSUPPORTED, "{}: this is a GGUF file; Billfish reads a model's safetensors files", name);
  }
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  const std::string& name = path.native();
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if (!file.valid()) {
    if (errno != ENOENT) fail_io(name, "open");
    throw Missing(fmt::format("{}: the file is missing{}", name,
                              lstat(path.c_str(), &status) == 0 ? " (the link leads nowhere)" : ""));
  }
  if (fstat(file.get(), &status) != 0) fail_io(name, "read");
  if (!S_ISREG(status.st_mode)) {
    fail(BILLFISH_BAD_DATA, "{}: this is {}, not a regular file", name,
         S_ISDIR(status.st_mode) ? "a folder" : "a pipe or a device");
  }
  if (status.st_size == 0) fail(BILLFISH_BAD_DATA, "{}: the file is empty", name);
  refuse_stand_ins(file, name);
  size_ = status.st_size;
  memory_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (memory_ == MAP_FAILED) fail_io(name, "map into memory");
}

MappedFile::~MappedFile() { munmap(memory_, size_); }

}  // namespace billfish::checkpoint
