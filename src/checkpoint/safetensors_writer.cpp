#include "checkpoint/safetensors_writer.hpp"

#include <set>

#include "checkpoint/json.hpp"
#include "checkpoint/safetensors.hpp"

namespace billfish::checkpoint {

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path, std::span<const TensorSpec> tensors)
    : file_(path) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::set<std::string_view> names{kMetadataKey};
  for (const TensorSpec& tensor : tensors) {
    if (!names.insert(tensor.name).second) {
      fail(BILLFISH_INVALID_ARGUMENT, "{}: {} would be in the header twice", file_.name(), tensor.name);
    }
    const std::optional<int64_t> bytes = tensor_bytes(tensor);
    if (!bytes) {
      fail(BILLFISH_INVALID_ARGUMENT, "{}: {} cannot have dtype {} with shape {}", file_.name(), tensor.name,
           tensor.dtype, shape_text(tensor.shape));
    }
    header +=
        fmt::format(R"(,{}:{{"dtype":"{}","shape":{},"data_offsets":[{},{}]}})", json_string(tensor.name),
                    tensor.dtype, shape_text(tensor.shape), expected_, expected_ + *bytes);
    expected_ += *bytes;
  }
  header += '}';
  const uint64_t length = round_up(std::ssize(header), 8);
  if (length > kMaxHeaderBytes) {
    fail(BILLFISH_INVALID_ARGUMENT, "{}: the header would have {} bytes, and the limit is {}", file_.name(),
         length, kMaxHeaderBytes);
  }
  header.resize(length, ' ');
  file_.write(&length, sizeof length);
  file_.write(header.data(), header.size());
}

void SafetensorsWriter::write(const void* data, size_t bytes) {
  file_.write(data, bytes);
  written_ += static_cast<int64_t>(bytes);
}

void SafetensorsWriter::commit() {
  if (written_ != expected_) {
    fail(BILLFISH_INTERNAL_ERROR, "{}: the tensors have {} bytes, but {} were given", file_.name(), expected_,
         written_);
  }
  file_.commit();
}

}  // namespace billfish::checkpoint
