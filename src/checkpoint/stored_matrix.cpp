#include "checkpoint/stored_matrix.hpp"

#include <algorithm>
#include <numeric>

#include "checkpoint/tensor_store.hpp"

namespace billfish::checkpoint {
namespace {

// The largest side of a block whose grid starts with the span and crosses no edge of the blocks of this side.
int side_for(int side, Span span) {
  const int64_t inside = span.first % side;
  return inside + span.count <= side ? side : static_cast<int>(std::gcd<int64_t>(side, inside));
}

void require_symmetric(const Int4Extras& extras) {
  const Tensor& zeros = *extras.zero_points;
  const auto* end = zeros.data + zeros.bytes;
  if (std::count(zeros.data, end, static_cast<uint8_t>(extras.zero * 0x11)) == zeros.bytes) return;
  fail(BILLFISH_UNSUPPORTED, "{} has zero points other than {}, but Billfish reads only symmetric INT4",
       zeros.label(), kInt4Zero);
}

void require_groups_in_order(const Tensor& groups, int64_t k, int group) {
  const std::vector<int64_t> numbers = groups.integers();
  // compressed-tensors fills an order that it never used with -1.
  if (std::ranges::count(numbers, -1) == std::ssize(numbers)) return;
  for (int64_t index = 0; index < std::ssize(numbers); ++index) {
    if (numbers[index] == index % k / group) continue;
    fail(BILLFISH_UNSUPPORTED, "{} puts column {} in group {}, but Billfish does not read reordered groups",
         groups.label(), index % k, numbers[index]);
  }
}

void check_extras(const StoredMatrix& matrix) {
  const Int4Extras& extras = matrix.extras;
  const Dimensions shape{matrix.published_features, matrix.published_k};
  if (extras.shape != nullptr && extras.shape->integers() != shape) {
    fail(BILLFISH_UNSUPPORTED, "{} is {}, but 4-bit integers would make it {}; Billfish reads no other width",
         extras.shape->label(), shape_text(extras.shape->integers()), shape_text(shape));
  }
  if (extras.zero_points != nullptr) require_symmetric(extras);
  if (extras.column_groups != nullptr)
    require_groups_in_order(*extras.column_groups, matrix.published_k, block_k(matrix.published));
  if (extras.zero_bias != nullptr &&
      std::ranges::any_of(extras.zero_bias->floats(), [](float bias) { return bias != 0; })) {
    fail(BILLFISH_UNSUPPORTED, "{} is not all zeros, but this family has no bias there",
         extras.zero_bias->label());
  }
}

Grid grid_of(const StoredArray& array, int64_t element_bytes, Span rows, int64_t row_step, Span columns) {
  return {
      array.tensor->data + array.offset + rows.first * array.row_stride + columns.first * array.column_stride,
      rows.count,
      columns.count,
      element_bytes,
      rows.count == 1 ? columns.count * element_bytes : array.row_stride * row_step,
      array.column_stride};
}

Grid values_of(const StoredMatrix& matrix) {
  const StoredArray& values = matrix.values;
  const bool plain = values.dtype != BILLFISH_DTYPE_UNSET;
  const int64_t bytes = std::max(dtype_bits(values.tensor->dtype).value_or(0) / 8, 1);
  const auto elements = [&](int64_t k) { return plain ? k : value_row_bytes(matrix.published, k) / bytes; };
  const Grid grid =
      with_dense_rows(grid_of(values, bytes, matrix.rows, matrix.row_step,
                              {elements(matrix.columns.first), elements(matrix.columns.count)}));
  return plain ? converted(grid, values.dtype, BILLFISH_BF16, *values.tensor) : grid;
}

// For each wanted block along one side, the published block that it is in, counted from the first of those.
std::vector<int64_t> blocks_along(Span span, int64_t step, int64_t side, int64_t published_side) {
  std::vector<int64_t> blocks(ceil_div(span.count, side));
  for (int64_t block = 0; block < std::ssize(blocks); ++block)
    blocks[block] = (span.first + block * side * step) / published_side - span.first / published_side;
  return blocks;
}

Grid scales_of(const StoredMatrix& matrix, DType dtype) {
  const int64_t tall = block_rows(matrix.published);
  const int64_t wide = block_k(matrix.published);
  // Where each row has scales of its own, a stride skips the other half's.
  const int64_t skip = tall == 1 ? matrix.row_step : 1;
  const std::vector<int64_t> rows =
      blocks_along(matrix.rows, matrix.row_step / skip, block_rows(matrix.encoding), tall);
  const std::vector<int64_t> columns = blocks_along(matrix.columns, 1, block_k(matrix.encoding), wide);
  const StoredArray& scales = matrix.scales;
  const Grid grid = grid_of(scales, dtype_bytes(scales.dtype), {matrix.rows.first / tall, rows.back() + 1},
                            skip, {matrix.columns.first / wide, columns.back() + 1});
  return repeated(converted(with_dense_rows(grid), scales.dtype, dtype, *scales.tensor), rows, columns);
}

}  // namespace

StoredMatrix StoredMatrix::of_expert(int expert) const {
  StoredMatrix one = *this;
  for (StoredArray* array : {&one.values, &one.scales, &one.global_scale, &one.bias})
    array->offset += expert * array->expert_stride;
  return one;
}

std::pair<StoredMatrix, StoredMatrix> StoredMatrix::halves(bool interleaved) const {
  const int64_t width = rows.count / 2;
  StoredMatrix gate = *this;
  gate.rows.count = width;
  gate.row_step = interleaved ? 2 : 1;
  int32_t& side = gate.encoding.block_rows;
  if (format_info(encoding).variable_rows && side < rows.count) {
    side = interleaved ? side / 2 : std::gcd<int64_t>(side, width);
    if (side % kDepthMultiple != 0) {
      fail(BILLFISH_UNSUPPORTED,
           "{}: its gate and up share blocks, and would need blocks of {} rows, which is no multiple of {}",
           values.tensor->label(), side, kDepthMultiple);
    }
  }
  StoredMatrix up = gate;
  up.rows.first = interleaved ? 1 : width;
  for (StoredArray* array : {&up.scales, &up.global_scale}) array->offset += array->up_offset;
  return {gate, up};
}

StoredMatrix StoredMatrix::with_rows(Span span) const {
  StoredMatrix part = *this;
  part.rows = {rows.first + span.first * row_step, span.count};
  if (format_info(encoding).variable_rows) part.encoding.block_rows = side_for(encoding.block_rows, span);
  return part;
}

StoredMatrix StoredMatrix::with_columns(Span span) const {
  StoredMatrix part = *this;
  part.columns = {columns.first + span.first, span.count};
  if (format_info(encoding).variable_k) part.encoding.block_k = side_for(encoding.block_k, span);
  return part;
}

DType StoredMatrix::scales_dtype() const {
  const FormatInfo& format = format_info(encoding);
  if (format.takes_scales(scales.dtype)) return scales.dtype;
  return format.has_float_scales() ? BILLFISH_F32 : format.scales[0];
}

bool StoredMatrix::depends_on_contents() const {
  if (!has_scales(encoding)) return values.dtype != BILLFISH_BF16;
  return format_info(encoding).element == kInt4 || !format_info(encoding).takes_scales(scales.dtype);
}

MatrixReader::MatrixReader(std::shared_ptr<const TensorStore> tensors)
    : tensors_(*tensors), owned_(std::make_shared<std::vector<std::shared_ptr<const void>>>()) {
  owned_->push_back(std::move(tensors));
}

// A stack's tensors serve every expert.
void MatrixReader::check_once(const StoredMatrix& stored) {
  if (!checked_.insert(stored.values.tensor).second) return;
  for (const Tensor* tensor : {stored.values.tensor, stored.scales.tensor}) {
    if (tensor != nullptr) tensors_.require_whole(tensor->name);
  }
  if (stored.bias.tensor != nullptr) stored.bias.tensor->require_finite();
  check_extras(stored);
}

const uint8_t* MatrixReader::keep(const Grid& grid) {
  if (grid.copy) owned_->push_back(grid.copy);
  return grid.data;
}

Matrix MatrixReader::read(const StoredMatrix& stored) {
  check_once(stored);
  const Grid values = values_of(stored);
  Matrix matrix{.struct_size = sizeof(Matrix),
                .name = stored.values.tensor->name.c_str(),
                .features = stored.rows.count,
                .k = stored.columns.count,
                .values = keep(values),
                .values_stride = values.row_stride};
  if (const StoredArray& scales = stored.scales; scales.tensor != nullptr) {
    matrix.scales_dtype = stored.scales_dtype();
    const Grid grid = scales_of(stored, matrix.scales_dtype);
    matrix.scales_name = scales.tensor->name.c_str();
    matrix.scales = keep(grid);
    matrix.scales_stride = grid.row_stride;
  }
  if (const StoredArray& global = stored.global_scale; global.tensor != nullptr) {
    const Grid one = grid_of(global, dtype_bytes(global.dtype), {0, 1}, 1, {0, 1});
    matrix.global_scale = keep(converted(one, global.dtype, BILLFISH_F32, *global.tensor));
    matrix.global_scale_name = global.tensor->name.c_str();
    matrix.global_scale_divides = stored.global_scale_divides ? 1 : 0;
  }
  if (const StoredArray& bias = stored.bias; bias.tensor != nullptr) {
    const Grid column = grid_of(bias, dtype_bytes(bias.dtype), stored.rows, stored.row_step, {0, 1});
    matrix.bias = column.data;
    matrix.bias_dtype = bias.dtype;
    matrix.bias_stride = column.row_stride;
  }
  return matrix;
}

}  // namespace billfish::checkpoint
