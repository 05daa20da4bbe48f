#include "checkpoint/mapped_file.hpp"

#include <sys/mman.h>

namespace billfish::checkpoint {

MappedFile::MappedFile(const InputFile& file)
    : memory_(mmap(nullptr, file.size(), PROT_READ, MAP_PRIVATE, file.descriptor(), 0)), size_(file.size()) {
  if (memory_ == MAP_FAILED) fail_io(file.name(), "map into memory");
}

MappedFile::~MappedFile() { munmap(memory_, size_); }

}  // namespace billfish::checkpoint
