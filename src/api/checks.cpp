#include "api/checks.hpp"

#include "core/call_checks.hpp"
#include "cuda/runtime/buffer.hpp"
#include "formats/activation.hpp"

namespace billfish::api {
namespace {

void check_encoding(const char* name, const Encoding& encoding) {
  require_range({name, ".format"}, encoding.format, 0, std::ssize(kFormats) - 1);
  const FormatInfo& format = format_info(encoding);
  if (format.variable_rows) check_depth({name, ".block_rows"}, encoding.block_rows);
  if (format.variable_k) check_depth({name, ".block_k"}, encoding.block_k);
}

void check_projection(const char* encoding_name, const char* k_name, const Encoding& encoding, int64_t k) {
  check_encoding(encoding_name, encoding);
  check_depth(k_name, k, k_multiple(encoding));
}

void check_scales(const Encoding& encoding, Matrix& matrix) {
  const char* name = matrix.scales_name;
  if (!has_scales(encoding)) {
    if (matrix.scales == nullptr) return;
    fail(BILLFISH_INVALID_ARGUMENT, "{}: scales are given, but {} has none", matrix.name,
         format_name(encoding));
  }
  require_pointer({name, ": scales"}, matrix.scales);
  if (const FormatInfo& format = format_info(encoding); !format.takes_scales(matrix.scales_dtype)) {
    std::string choices;
    for (const DType each : format.scale_dtypes())
      choices += (choices.empty() ? "" : " or ") + dtype_text(each);
    fail(BILLFISH_INVALID_ARGUMENT, "{}: scales_dtype is {}, but must be {}", name,
         dtype_text(matrix.scales_dtype), choices);
  }
  matrix.scales_stride =
      checked_stride({name, ": scales_stride"}, matrix.scales_stride, scale_rows(encoding, matrix.features),
                     scale_columns(encoding, matrix.k) * dtype_bytes(matrix.scales_dtype));
}

void check_global_scale(const Encoding& encoding, const Matrix& matrix) {
  if (has_global_scale(encoding)) {
    require_pointer({matrix.name, ": global_scale"}, matrix.global_scale);
  } else if (matrix.global_scale != nullptr) {
    fail(BILLFISH_INVALID_ARGUMENT, "{}: global_scale is given, but {} has none", matrix.name,
         format_name(encoding));
  }
}

void check_bias(bool expected, Matrix& matrix) {
  if (expected != (matrix.bias != nullptr)) {
    fail(BILLFISH_INVALID_ARGUMENT, "{}: bias is {}, but the layer's shape has {}", matrix.name,
         expected ? "null" : "given", expected ? "one" : "none");
  }
  if (!expected) return;
  require_dtype({matrix.name, ": bias_dtype"}, matrix.bias_dtype,
                {BILLFISH_BF16, BILLFISH_F16, BILLFISH_F32});
  matrix.bias_stride = checked_stride({matrix.name, ": bias_stride"}, matrix.bias_stride, matrix.features,
                                      dtype_bytes(matrix.bias_dtype));
}

}  // namespace

void check_options(const billfish_options& options) {
  check_device("options.device", options.device);
  require_dtype("options.dtype", or_bf16(options.dtype), {BILLFISH_BF16, BILLFISH_F16});
  require_range("options.activations", options.activations, BILLFISH_ACTIVATIONS_EXACT,
                BILLFISH_ACTIVATIONS_INT8);
  require_range("options.reserved", options.reserved, 0, 0);
  require_range("options.lossy_changes", options.lossy_changes, 0, BILLFISH_ALLOW_REQUANTIZING);
  if (options.weights_in_place != 0 && options.widen_weights != 0) {
    fail(BILLFISH_INVALID_ARGUMENT,
         "options.weights_in_place is set, but options.widen_weights needs a copy");
  }
}

void check_shape(const ExpertsShape& shape) {
  const bool own_downs = shape.has_down_encodings != 0;
  const bool has_latent = shape.latent != 0;
  check_projection("shape.encoding", has_latent ? "shape.latent" : "shape.hidden", shape.encoding,
                   has_latent ? shape.latent : shape.hidden);
  check_projection(own_downs ? "shape.down_encoding" : "shape.encoding", "shape.width",
                   down_of(shape).encoding, shape.width);
  require_range("shape.experts", shape.experts, 1, kMaxExperts);
  // One rank of an expert-parallel model may hold fewer experts than a token chooses.
  require_range("shape.top_k", shape.top_k, 1, kMaxTopK);
  if (shape.shared_width != 0) {
    check_projection("shape.shared_encoding", "shape.hidden", shape.shared_encoding, shape.hidden);
    check_projection(own_downs ? "shape.shared_down_encoding" : "shape.shared_encoding", "shape.shared_width",
                     shared_down_of(shape).encoding, shape.shared_width);
  } else if (shape.shared_gate != 0) {
    fail(BILLFISH_INVALID_ARGUMENT, "shape.shared_gate is set, but the layer has no shared expert");
  }
  if (has_latent) {
    check_projection("shape.latent_in_encoding", "shape.hidden", shape.latent_in_encoding, shape.hidden);
    check_projection("shape.latent_out_encoding", "shape.latent", shape.latent_out_encoding, shape.latent);
  }
  // A gated GEMM writes whole runs of its own format's multiple.
  check_depth("shape.width", shape.width, k_multiple(shape.encoding));
  if (shape.shared_width != 0)
    check_depth("shape.shared_width", shape.shared_width, k_multiple(shape.shared_encoding));
  if (shape.weights_on_input != 0 && shape.gate_up_bias != 0)
    fail(BILLFISH_UNSUPPORTED, "shape.weights_on_input is set, which cannot go with shape.gate_up_bias");
  check_activation("shape", shape);
}

void check_shape(const LinearShape& shape) {
  require_range("shape.features", shape.features, 1, kMaxDimension);
  check_encoding("shape.encoding", shape.encoding);
  check_depth("shape.k", shape.k, k_multiple(shape.encoding));
}

Matrix checked_matrix(const Projection& projection, Matrix matrix, const std::string& role,
                      std::deque<std::string>& names) {
  if (matrix.name == nullptr) matrix.name = names.emplace_back(role).c_str();
  if (matrix.scales_name == nullptr) {
    matrix.scales_name = names.emplace_back(fmt::format("scales of {}", matrix.name)).c_str();
  }
  if (matrix.global_scale_name == nullptr) matrix.global_scale_name = matrix.name;
  require_range({matrix.name, ": reserved"}, matrix.reserved, 0, 0);
  if (matrix.features != projection.features || matrix.k != projection.k) {
    fail(BILLFISH_INVALID_ARGUMENT, "{}: the shape is [{}, {}], but the layer needs [{}, {}]", matrix.name,
         matrix.features, matrix.k, projection.features, projection.k);
  }
  require_pointer({matrix.name, ": values"}, matrix.values);
  matrix.values_stride = checked_stride({matrix.name, ": values_stride"}, matrix.values_stride,
                                        matrix.features, value_row_bytes(projection.encoding, matrix.k));
  check_scales(projection.encoding, matrix);
  check_global_scale(projection.encoding, matrix);
  check_bias(projection.bias, matrix);
  return matrix;
}

void check_memory(const Region& storage, const Encoding& encoding, const Matrix& matrix, const Device& holder,
                  void* stream) {
  const std::initializer_list<Region> tensors = {
      Region(matrix.name, matrix.values, matrix.features, value_row_bytes(encoding, matrix.k),
             matrix.values_stride),
      Region(matrix.scales_name, matrix.scales, scale_rows(encoding, matrix.features),
             scale_columns(encoding, matrix.k) * dtype_bytes(matrix.scales_dtype), matrix.scales_stride),
      Region({matrix.name, "'s bias"}, matrix.bias, matrix.features, dtype_bytes(matrix.bias_dtype),
             matrix.bias_stride),
      Region({matrix.name, "'s global scale"}, matrix.global_scale, sizeof(float))};
  storage.require_apart(tensors);
  require_reachable(holder, stream, tensors);
}

}  // namespace billfish::api
