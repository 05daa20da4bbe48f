#pragma once

#include <span>

#include "checkpoint/output_file.hpp"
#include "checkpoint/tensor.hpp"

namespace billfish::checkpoint {

// Writes a safetensors file as a stream: the tensors' bytes follow in the order given, in pieces of any size.
// The file appears at commit(), or not at all.
class SafetensorsWriter {
 public:
  SafetensorsWriter(const std::filesystem::path& path, std::span<const TensorSpec> tensors);

  void write(const void* data, size_t bytes);
  template <typename T>
  void write(const std::vector<T>& values) {
    write(values.data(), values.size() * sizeof(T));
  }
  void commit();

 private:
  OutputFile file_;
  int64_t expected_ = 0;
  int64_t written_ = 0;
};

}  // namespace billfish::checkpoint
