// A matrix as it lies in a checkpoint. Cutting it reads nothing, so only the part that is wanted is ever
// copied.
#pragma once

#include <memory>
#include <unordered_set>

#include "checkpoint/copies.hpp"
#include "formats/shape.hpp"

namespace billfish::checkpoint {

class TensorStore;

// A run of rows or of columns.
struct Span {
  int64_t first;
  int64_t count;
};

// Where one of a matrix's arrays is in its tensor. Strides are in bytes, and follow the matrix's rows and
// columns whichever way the tensor lies.
struct StoredArray {
  const Tensor* tensor = nullptr;      // null if the matrix has no such array
  DType dtype = BILLFISH_DTYPE_UNSET;  // UNSET for quantised values
  int64_t offset = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  int64_t expert_stride = 0;  // in a stack
  int64_t up_offset = 0;      // where a joined gate and up have one scale each
};

// Tensors that come with INT4 weights, and must change nothing. Each may be null.
struct Int4Extras {
  const Tensor* zero_points = nullptr;
  const Tensor* column_groups = nullptr;
  const Tensor* shape = nullptr;
  const Tensor* zero_bias = nullptr;  // AutoGPTQ gave every layer a bias
  int zero = 0;                       // as zero_points must have it
};

struct StoredMatrix {
  // Of the matrix in the file.
  Encoding published{};
  int64_t published_features = 0;
  int64_t published_k = 0;
  StoredArray values;
  StoredArray scales;
  StoredArray global_scale;
  StoredArray bias;
  bool global_scale_divides = false;
  Int4Extras extras;

  // Of the part that is wanted. Its blocks are finer where it starts inside a published one.
  Encoding encoding = published;
  Span rows{0, published_features};
  int64_t row_step = 1;
  Span columns{0, published_k};

  [[nodiscard]] StoredMatrix of_expert(int expert) const;
  // The gate and the up of a joined matrix.
  [[nodiscard]] std::pair<StoredMatrix, StoredMatrix> halves(bool interleaved) const;
  [[nodiscard]] StoredMatrix with_rows(Span span) const;
  [[nodiscard]] StoredMatrix with_columns(Span span) const;
  // The dtype that the library gets its scales in.
  [[nodiscard]] DType scales_dtype() const;
  // Whether reading may refuse it for numbers that a sound file has: zero points, reordered groups, or a
  // dtype that cannot be narrowed.
  [[nodiscard]] bool depends_on_contents() const;
  // Each may be null.
  [[nodiscard]] std::array<const Tensor*, 6> tensors_of_format() const {
    return {values.tensor,      scales.tensor,        global_scale.tensor,
            extras.zero_points, extras.column_groups, extras.shape};
  }
};

// Gives matrices as the library takes them: in the mapped files where they lie that way, and otherwise in
// copies.
class MatrixReader {
 public:
  explicit MatrixReader(std::shared_ptr<const TensorStore> tensors);

  // Refuses unfinished tensors, biases that are not finite, zero points and reordered groups. The result has
  // struct_size, names and strides filled in.
  [[nodiscard]] Matrix read(const StoredMatrix& stored);
  // Keeps the files mapped and the copies alive.
  [[nodiscard]] std::shared_ptr<const void> owner() const { return owned_; }

 private:
  void check_once(const StoredMatrix& stored);
  const uint8_t* keep(const Grid& grid);

  const TensorStore& tensors_;
  std::shared_ptr<std::vector<std::shared_ptr<const void>>> owned_;
  std::unordered_set<const Tensor*> checked_;
};

}  // namespace billfish::checkpoint
