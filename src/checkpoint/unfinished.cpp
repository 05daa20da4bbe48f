// Downloaders give a file its full size first, so what never arrived reads as zeros, and zeros are valid
// weights. A model's own zeros (padding, an unused expert) fill whole rows or tensors, and a gap does not.
#include <algorithm>
#include <iterator>

#include "checkpoint/safetensors.hpp"

namespace billfish::checkpoint {
namespace {

// Downloaders work in pieces of at least a page, and most in pieces of a MiB or more.
constexpr int64_t kShortestGap = 4096;
constexpr int64_t kLongGap = 1 << 20;
constexpr int64_t kLeastSamples = 8;  // of a tensor, in the search for gaps
constexpr int64_t kSampleBytes = 64;
constexpr int64_t kZerosByChance = 8;  // that a row of weights may end in
constexpr int kMatricesInAnExpert = 3;

bool is_nonzero(uint8_t byte) { return byte != 0; }

// A third of the bytes is enough, since F32 that was widened from BF16 is half zeros.
bool is_dense(const uint8_t* bytes, int64_t count) {
  return 3 * std::count_if(bytes, bytes + count, is_nonzero) > count;
}

// gpt-oss's four-dimensional values split each row into blocks.
int64_t row_bytes(const Tensor& tensor) {
  const size_t row_dimensions = tensor.shape.size() == 4 ? 2 : 1;
  int64_t bytes = tensor.bytes;
  for (size_t dimension = 0; dimension + row_dimensions < tensor.shape.size(); ++dimension) {
    bytes /= std::max<int64_t>(tensor.shape[dimension], 1);
  }
  return std::max<int64_t>(bytes, 1);
}

// Whether dense values stop `offset` bytes into a tensor, in a column where the row before goes on.
bool stops_within_a_row(const Tensor& tensor, int64_t offset) {
  const int64_t row = row_bytes(tensor);
  const int64_t zeros = (row - offset % row) % row;
  const int64_t sample = std::min(offset, kSampleBytes);
  return offset >= row && zeros >= kZerosByChance && is_dense(tensor.data + offset - sample, sample) &&
         is_dense(tensor.data + offset - row, std::min(zeros, kSampleBytes));
}

// The mirror image: dense values start there, and the next row has them in the columns before.
bool starts_within_a_row(const Tensor& tensor, int64_t offset) {
  const int64_t row = row_bytes(tensor);
  const int64_t zeros = std::min(offset % row, kSampleBytes);
  return offset + row < tensor.bytes && zeros >= kZerosByChance &&
         is_dense(tensor.data + offset, std::min(tensor.bytes - offset, kSampleBytes)) &&
         is_dense(tensor.data + offset + row - zeros, zeros);
}

bool is_weight_matrix(const Tensor& tensor) {
  const std::string& name = tensor.name;
  return tensor.shape.size() >= 2 && (name.ends_with("weight") || name.ends_with("packed") ||
                                      name.ends_with("blocks") || name.ends_with("_proj"));
}

// Fails if the zeros around `known` are a gap. `known` has only zeros, may be empty, and lies in `data`,
// which is all that `tensors` hold. Only the zeros and a few bytes near them are read. Returns where they
// begin.
const uint8_t* refuse_gap(std::span<const Tensor> tensors, std::span<const uint8_t> data,
                          std::span<const uint8_t> known) {
  const uint8_t* const data_end = data.data() + data.size();
  const uint8_t* begin =
      std::find_if(std::reverse_iterator(known.data()), std::reverse_iterator(data.data()), is_nonzero)
          .base();
  const uint8_t* end = std::find_if(known.data() + known.size(), data_end, is_nonzero);
  if (end - begin < kShortestGap) return begin;

  const Tensor* first = nullptr;
  const Tensor* last = nullptr;  // that has the byte after the zeros
  int whole_matrices = 0;
  for (const Tensor& tensor : tensors) {
    if (tensor.data <= begin && begin < tensor.data + tensor.bytes) first = &tensor;
    if (tensor.data <= end && end < tensor.data + tensor.bytes) last = &tensor;
    if (tensor.data >= begin && tensor.data + tensor.bytes <= end && is_weight_matrix(tensor))
      ++whole_matrices;
  }
  if (first == nullptr) return begin;
  const int64_t offset = begin - first->data;
  const bool inside = offset > 0 && first->bytes - offset >= kZerosByChance;
  const bool stops = stops_within_a_row(*first, offset);
  const bool starts = last != nullptr && starts_within_a_row(*last, end - last->data);
  // The rows of dead neurons can round to zero partway, so inside one tensor a single edge proves little.
  const bool far =
      end == data_end || end - begin >= kLongGap || end - first->data >= first->bytes + kSampleBytes;
  const bool most_of_file = end == data_end && 2 * (end - begin) >= std::ssize(data);
  if ((stops && starts) || ((stops || starts) && far) || (inside && whole_matrices >= kMatricesInAnExpert) ||
      (most_of_file && whole_matrices > kMatricesInAnExpert)) {
    fail(BILLFISH_BAD_DATA,
         "{}: this is an unfinished download or a damaged file: it has {} bytes of zeros from byte {} of {} "
         "on",
         first->file, end - begin, offset, first->name);
  }
  return begin;
}

}  // namespace

void SafetensorsFile::refuse_gaps() const {
  const auto data_start = std::ssize(file_.bytes()) - std::ssize(data());
  for (const auto& [begin, end] : holes_) {
    if (begin >= data_start) refuse_gap(tensors_, data(), data().subspan(begin - data_start, end - begin));
  }
  refuse_gap(tensors_, data(), data().last(0));
}

void SafetensorsFile::require_whole(const Tensor& tensor) const {
  // This comes first, as a read past the end of a file that has shrunk would end the process.
  if (was_rewritten(name_, version_)) {
    fail(BILLFISH_BAD_DATA, "{}: the file has changed since the checkpoint was opened; open it again", name_);
  }
  const int64_t step = std::clamp(tensor.bytes / kLeastSamples, kShortestGap, kLongGap);
  for (int64_t at = tensor.bytes - 1; at >= 0; at -= step) {
    if (tensor.data[at] == 0) at = refuse_gap(tensors_, data(), {tensor.data + at, 1}) - tensor.data;
  }
}

}  // namespace billfish::checkpoint
