#include "checkpoint/matrices.hpp"

#include "checkpoint/tensor_store.hpp"
#include "layer/limits.hpp"

namespace billfish::checkpoint {
namespace {

constexpr Encoding kMxfp4{BILLFISH_MXFP4};

DType scales_dtype_of(const Tensor& scales, const Encoding& encoding) {
  if (encoding.format == BILLFISH_MXFP4) {
    scales.require_dtype({"F8_E8M0", "U8"});
    return BILLFISH_E8M0;
  }
  scales.require_dtype({"F8_E8M0", "F32", "BF16", "F16"});
  return scales.dtype == "F8_E8M0" ? BILLFISH_E8M0 : scales.float_dtype();
}

Matrix matrix_of(const Tensor& values, const Tensor& scales, const Encoding& encoding, int64_t features,
                 int64_t k) {
  const DType scales_dtype = scales_dtype_of(scales, encoding);
  return {.struct_size = sizeof(Matrix),
          .name = values.name.c_str(),
          .scales_name = scales.name.c_str(),
          .features = features,
          .k = k,
          .values = values.data,
          .values_stride = value_row_bytes(encoding, k),
          .scales = scales.data,
          .scales_stride = scale_columns(encoding, k) * dtype_bytes(scales_dtype),
          .scales_dtype = scales_dtype};
}

// `count` rows of an MXFP4 matrix with a bias, `step` apart from row `first` on.
Matrix rows_of(Matrix matrix, int64_t first, int64_t count, int64_t step) {
  matrix.features = count;
  matrix.values = value_row(matrix, first);
  matrix.scales = scale_row(matrix, first);
  matrix.bias = static_cast<const uint8_t*>(matrix.bias) + first * matrix.bias_stride;
  matrix.values_stride *= step;
  matrix.scales_stride *= step;
  matrix.bias_stride *= step;
  return matrix;
}

// A weight's tensor, whose dtype tells its encoding.
struct Values {
  const Tensor& tensor;
  Encoding encoding;
  int per_element;  // values in each element of the tensor's shape
};

Values find_values(const Checkpoint& checkpoint, const std::string& name) {
  const Tensor& tensor = checkpoint.tensors().at(name + ".weight");
  if (checkpoint.tensors().lists(name + ".weight_scale_2")) {
    fail(BILLFISH_UNSUPPORTED, "{} is NVFP4, but only MXFP4 and block FP8 are supported", tensor.label());
  }
  if (tensor.dtype == "F8_E4M3") return {tensor, checkpoint.config().fp8, 1};
  if (tensor.dtype == "I8" || tensor.dtype == "U8") return {tensor, kMxfp4, 2};
  if (tensor.dtype == "F4") return {tensor, kMxfp4, 1};
  fail(BILLFISH_UNSUPPORTED, "{} has dtype {}, but must be MXFP4 (I8, U8 or F4) or block FP8 (F8_E4M3)",
       tensor.label(), tensor.dtype);
}

Matrix with_scales(const Checkpoint& checkpoint, const std::string& name, const Values& values,
                   int64_t features, int64_t k) {
  if (const Dimensions expected{features, k / values.per_element}; values.tensor.shape != expected) {
    fail(BILLFISH_BAD_DATA, "{} has shape {}, but the config's {} x {} weights in dtype {} need shape {}",
         values.tensor.label(), shape_text(values.tensor.shape), features, k, values.tensor.dtype,
         shape_text(expected));
  }
  const Tensor& scales = checkpoint.tensors().at(name + std::string(checkpoint.layout().scales));
  scales.require_shape({scale_rows(values.encoding, features), scale_columns(values.encoding, k)});
  return matrix_of(values.tensor, scales, values.encoding, features, k);
}

// All that go through one reader must share an encoding, which the first one sets.
class SeparateReader {
 public:
  SeparateReader(const Checkpoint& checkpoint, int64_t width) : checkpoint_(checkpoint), width_(width) {}

  ExpertMatrices expert(const std::string& prefix) {
    const SeparateExperts& names = checkpoint_.layout().separate;
    const int64_t hidden = checkpoint_.config().hidden;
    return {matrix(prefix + std::string(names.gate), width_, hidden),
            matrix(prefix + std::string(names.up), width_, hidden),
            matrix(prefix + std::string(names.down), hidden, width_)};
  }

  [[nodiscard]] const Encoding& encoding() const { return encoding_; }

 private:
  Matrix matrix(const std::string& name, int64_t features, int64_t k) {
    const Values values = find_values(checkpoint_, name);
    if (first_ == nullptr) {
      first_ = &values.tensor;
      encoding_ = values.encoding;
    } else if (values.encoding.format != encoding_.format) {
      fail(BILLFISH_BAD_DATA, "{} has dtype {}, but must have the format of {}, which is {}",
           values.tensor.label(), values.tensor.dtype, first_->name, first_->dtype);
    }
    return with_scales(checkpoint_, name, values, features, k);
  }

  const Checkpoint& checkpoint_;
  int64_t width_;
  const Tensor* first_ = nullptr;
  Encoding encoding_{};
};

void add_separate_experts(const Checkpoint& checkpoint, const std::string& prefix, MoeLayer& layer) {
  const SeparateExperts& names = checkpoint.layout().separate;
  SeparateReader routed(checkpoint, layer.shape.width);
  for (int expert = 0; expert < layer.shape.experts; ++expert) {
    layer.experts.push_back(routed.expert(fmt::format("{}{}{}.", prefix, names.routed, expert)));
  }
  layer.shape.encoding = routed.encoding();

  const std::string shared_prefix = prefix + std::string(names.shared);
  if (layer.shape.shared_width > 0) {
    SeparateReader shared(checkpoint, layer.shape.shared_width);
    layer.shared = shared.expert(shared_prefix);
    layer.shape.shared_encoding = shared.encoding();
  } else if (const std::string gate = fmt::format("{}{}.weight", shared_prefix, names.gate);
             checkpoint.tensors().lists(gate)) {
    fail(BILLFISH_BAD_DATA, "{}: n_shared_experts is 0, but the model has {}", checkpoint.config().file,
         gate);
  }
}

// Every expert's rows, as one matrix.
Matrix stacked_matrix(const Checkpoint& checkpoint, const std::string& prefix, const StackedProjection& names,
                      int64_t features, int64_t k, std::vector<const Tensor*>& biases) {
  const int64_t experts = checkpoint.config().experts;
  const Tensor& values = checkpoint.tensors().at(prefix + std::string(names.values));
  const Tensor& scales = checkpoint.tensors().at(prefix + std::string(names.scales));
  const Tensor& bias = checkpoint.tensors().at(prefix + std::string(names.bias));
  values.require_dtype({"U8", "I8"});
  values.require_shape({experts, features, k / kMxBlock, kMxBlock / 2});
  scales.require_shape({experts, features, k / kMxBlock});
  bias.require_shape({experts, features});
  Matrix matrix = matrix_of(values, scales, kMxfp4, experts * features, k);
  attach_bias(matrix, bias);
  biases.push_back(&bias);
  return matrix;
}

void add_stacked_experts(const Checkpoint& checkpoint, const std::string& prefix, MoeLayer& layer,
                         std::vector<const Tensor*>& biases) {
  const int64_t hidden = layer.shape.hidden;
  const int64_t width = layer.shape.width;
  const Layout& layout = checkpoint.layout();
  const Matrix gate_up = stacked_matrix(checkpoint, prefix, layout.gate_up, 2 * width, hidden, biases);
  const Matrix down = stacked_matrix(checkpoint, prefix, layout.down, hidden, width, biases);
  for (int64_t expert = 0; expert < layer.shape.experts; ++expert) {
    layer.experts.push_back({rows_of(gate_up, expert * 2 * width, width, 2),
                             rows_of(gate_up, expert * 2 * width + 1, width, 2),
                             rows_of(down, expert * hidden, hidden, 1)});
  }
  layer.shape.encoding = kMxfp4;
  layer.shape.gate_up_bias = 1;
  layer.shape.down_bias = 1;
}

}  // namespace

void attach_bias(Matrix& matrix, const Tensor& bias) {
  matrix.bias = bias.data;
  matrix.bias_dtype = bias.float_dtype();
  matrix.bias_stride = dtype_bytes(matrix.bias_dtype);
}

LinearLayer find_weight(const Checkpoint& checkpoint, const std::string& name) {
  const Values values = find_values(checkpoint, name);
  const Dimensions& shape = values.tensor.shape;
  if (shape.size() != 2 || shape[0] < 1 || shape[0] > kMaxDimension || shape[1] < 1 ||
      shape[1] > kMaxDimension / values.per_element || shape[1] * values.per_element % kDepthMultiple != 0) {
    fail(BILLFISH_BAD_DATA,
         "{} has shape {}, but must be a matrix of at most {} a side, with a multiple of {} values in a row",
         values.tensor.label(), shape_text(shape), kMaxDimension, kDepthMultiple);
  }
  const int64_t k = shape[1] * values.per_element;
  return {{sizeof(LinearShape), shape[0], k, values.encoding},
          with_scales(checkpoint, name, values, shape[0], k)};
}

MoeLayer find_experts(const Checkpoint& checkpoint, int layer, std::vector<const Tensor*>& biases) {
  const ModelConfig& config = checkpoint.config();
  MoeLayer found{.shape = {.struct_size = sizeof(ExpertsShape),
                           .hidden = config.hidden,
                           .width = config.width,
                           .shared_width = config.shared_experts * config.width,
                           .experts = config.experts,
                           .top_k = config.top_k,
                           .gating = config.family->gating,
                           .limit = config.limit.value_or(0)}};
  const std::string prefix = checkpoint.layout().moe_prefix(layer);
  if (checkpoint.layout().stacked()) {
    add_stacked_experts(checkpoint, prefix, found, biases);
  } else {
    add_separate_experts(checkpoint, prefix, found);
  }
  return found;
}

}  // namespace billfish::checkpoint
