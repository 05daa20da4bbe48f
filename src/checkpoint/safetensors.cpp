#include "checkpoint/safetensors.hpp"

#include <algorithm>

#include "checkpoint/json.hpp"
#include "layer/error.hpp"

namespace billfish::checkpoint {
namespace {

constexpr size_t kLengthBytes = 8;

struct Entry {
  TensorSpec spec;
  bool has_shape = false;
  std::vector<int64_t> offsets;  // where it begins and ends
};

std::string_view header_of(std::string_view bytes, const std::string& file) {
  if (bytes.size() <= kLengthBytes) {
    fail(BILLFISH_BAD_DATA, "{}: the file is truncated: it has only {} bytes", file, bytes.size());
  }
  if (std::string_view("{ \t\r\n").find(bytes[kLengthBytes]) == std::string_view::npos) {
    fail(BILLFISH_BAD_DATA, "{}: this is not a safetensors file: it has no JSON header", file);
  }
  const auto length = load_unaligned<uint64_t>(bytes.data());
  if (length > kMaxHeaderBytes) {
    fail(BILLFISH_BAD_DATA,
         "{}: this is not a safetensors file, or its header's {} bytes pass the limit of {}", file, length,
         kMaxHeaderBytes);
  }
  if (length > bytes.size() - kLengthBytes) {
    fail(BILLFISH_BAD_DATA, "{}: the file is truncated: it has {} bytes, and its header alone needs {}", file,
         bytes.size(), kLengthBytes + length);
  }
  return bytes.substr(kLengthBytes, length);
}

// `path` begins with the entry's name and the field's.
void read_field(Entry& entry, JsonPath path, const JsonValue& value, const std::string& file) {
  const std::string& field = path[1];
  if (field == "dtype" && path.size() == 2 && value.kind == JsonValue::kString) entry.spec.dtype = value.text;
  const bool is_shape = field == "shape";
  if (!is_shape && field != "data_offsets") return;
  if (path.size() == 2 && value.kind == JsonValue::kArray) {
    entry.has_shape |= is_shape;
    return;
  }
  if (path.size() != 3 || !value.integer || *value.integer < 0) {
    fail(BILLFISH_BAD_DATA, "{}: {} has {} in its {}, which must be a list of sizes", file, entry.spec.name,
         value.describe(), field);
  }
  std::vector<int64_t>& list = is_shape ? entry.spec.shape : entry.offsets;
  if (const size_t limit = is_shape ? kMaxRank : 2; list.size() == limit) {
    fail(BILLFISH_BAD_DATA, "{}: {} has more numbers in its {} than the limit of {}", file, entry.spec.name,
         field, limit);
  }
  list.push_back(*value.integer);
}

void check_entry(const Entry& entry, const std::string& file) {
  const TensorSpec& spec = entry.spec;
  if (spec.dtype.empty() || !entry.has_shape || entry.offsets.size() != 2 ||
      entry.offsets[0] > entry.offsets[1]) {
    fail(BILLFISH_BAD_DATA, "{}: {} needs a dtype, a shape and two rising data_offsets", file, spec.name);
  }
  // A dtype from a later version of the format only matters to whoever wants that tensor.
  const int64_t bytes = entry.offsets[1] - entry.offsets[0];
  if (dtype_bits(spec.dtype) && tensor_bytes(spec) != bytes) {
    fail(BILLFISH_BAD_DATA, "{}: {} has {} bytes, which is not the size of dtype {} with shape {}", file,
         spec.name, bytes, spec.dtype, shape_text(spec.shape));
  }
}

std::vector<Entry> read_entries(std::string_view header, const std::string& file) {
  std::vector<Entry> entries;
  visit_json(header, file, [&](JsonPath path, const JsonValue& value) {
    if (path[0] == "__metadata__") return;
    if (path.size() > 1) return read_field(entries.back(), path, value, file);
    if (!entries.empty()) check_entry(entries.back(), file);
    if (entries.size() == kMaxTensors) {
      fail(BILLFISH_BAD_DATA, "{}: the file has more tensors than the limit of {}", file, kMaxTensors);
    }
    entries.push_back({{path[0]}});
  });
  if (!entries.empty()) check_entry(entries.back(), file);
  return entries;
}

void check_coverage(std::vector<Entry>& entries, uint64_t data_start, uint64_t file_bytes,
                    const std::string& file) {
  std::sort(entries.begin(), entries.end(),
            [](const Entry& left, const Entry& right) { return left.offsets < right.offsets; });
  int64_t end = 0;
  for (const Entry& entry : entries) {
    if (entry.offsets[0] != end) {
      fail(BILLFISH_BAD_DATA, "{}: {} begins at offset {}, but the data before it ends at {}", file,
           entry.spec.name, entry.offsets[0], end);
    }
    end = entry.offsets[1];
  }
  if (const uint64_t expected = data_start + end; file_bytes != expected) {
    fail(BILLFISH_BAD_DATA, "{}: the file is {}: it has {} bytes, and its header describes {}", file,
         file_bytes < expected ? "truncated" : "too long", file_bytes, expected);
  }
}

}  // namespace

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : name_(path.native()), file_(path) {
  const std::string_view header = header_of(file_.bytes(), name_);
  std::vector<Entry> entries = read_entries(header, name_);
  check_coverage(entries, kLengthBytes + header.size(), file_.bytes().size(), name_);

  const auto* data = reinterpret_cast<const uint8_t*>(header.data() + header.size());
  tensors_.reserve(entries.size());
  for (Entry& entry : entries) {
    tensors_.push_back(
        {std::move(entry.spec), name_, data + entry.offsets[0], entry.offsets[1] - entry.offsets[0]});
  }
  std::ranges::sort(tensors_, {}, &Tensor::name);
  const auto repeated = std::ranges::adjacent_find(tensors_, {}, &Tensor::name);
  if (repeated != tensors_.end()) fail(BILLFISH_BAD_DATA, "{} is in the header twice", repeated->label());
}

const Tensor* SafetensorsFile::find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(tensors_, name, std::less<>(), &Tensor::name);
  return found != tensors_.end() && found->name == name ? &*found : nullptr;
}

const Tensor& SafetensorsFile::at(std::string_view name) const {
  const Tensor* tensor = find(name);
  if (tensor == nullptr) fail(BILLFISH_BAD_DATA, "{}: the tensor {} is missing", name_, name);
  return *tensor;
}

}  // namespace billfish::checkpoint
