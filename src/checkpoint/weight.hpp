// One weight and its scales, whichever tool named them. Dtypes and shapes tell the format.
#pragma once

#include <array>

#include "checkpoint/config.hpp"
#include "checkpoint/stored_matrix.hpp"
#include "checkpoint/tensor_store.hpp"

namespace billfish::checkpoint {

// What follows a linear layer's name in the name of its values.
inline constexpr std::array<std::string_view, 3> kValueEndings{".weight", ".weight_packed", ".qweight"};

// Whether a tensor of this name only calibrates activations or caches for other libraries' kernels.
bool is_calibration(std::string_view tensor);

// FP8 with one scale for the tensor is block FP8 with a block that no matrix outgrows.
inline constexpr Encoding kWholeMatrix{BILLFISH_FP8_BLOCK, kMaxDimension, kMaxDimension};

// What a config says of a weight.
struct WeightShape {
  int64_t features;
  int64_t k;
  bool joined = false;  // it is a gate and an up
  bool bias = false;
};

// Only headers are read.
class StoredWeight {
 public:
  // `name` lacks the endings above. A stack has `experts` matrices, and 0 means that this is none.
  // Refuses formats that Billfish does not have.
  StoredWeight(const TensorStore& tensors, const ModelConfig& config, std::string name, int experts = 0);

  // The tensors that a weight of this name would have to account for.
  static TensorStore::Listing listing(const TensorStore& tensors, const std::string& name, bool stacked);

  // Whether the values have this shape, as [features, k] or with the inputs first.
  [[nodiscard]] bool fits(const WeightShape& shape, bool inputs_first) const;
  // A stack that fits both ways is taken as `inputs_first` says.
  [[nodiscard]] StoredMatrix as_shaped(const WeightShape& shape, bool inputs_first = false) const;
  // In the shape that its tensor shows, with its bias if it has one.
  [[nodiscard]] StoredMatrix as_found() const;

 private:
  enum Part { kValues, kScales, kGlobalScale, kBias, kZeroPoints, kColumnGroups, kShape, kParts };

  void sort_parts();
  void require_usable_parts();
  void choose_four_bit_format();
  [[nodiscard]] const Tensor& missing(std::string_view ending) const;
  [[nodiscard]] bool is_gptq() const;
  [[nodiscard]] int values_per_element() const;
  [[nodiscard]] Dimensions stacked(Dimensions shape) const;
  [[nodiscard]] Dimensions values_shape(const WeightShape& shape, bool inputs_first) const;
  [[nodiscard]] Dimensions grid_shape(const Tensor& tensor, bool inputs_first) const;
  [[nodiscard]] StoredArray array_of(const Tensor& tensor, DType dtype, int64_t rows, int64_t columns,
                                     bool inputs_first) const;
  [[nodiscard]] StoredArray single_scale(const Tensor& tensor, DType dtype, bool joined) const;
  [[nodiscard]] Encoding fp8_encoding(const WeightShape& shape, bool inputs_first) const;
  [[nodiscard]] Encoding int4_encoding(int64_t k, bool inputs_first) const;
  [[nodiscard]] StoredArray scales_of(const Encoding& encoding, const WeightShape& shape,
                                      bool inputs_first) const;
  [[nodiscard]] Int4Extras int4_extras(const Encoding& encoding, const WeightShape& shape) const;

  const TensorStore& tensors_;
  const ModelConfig& config_;
  std::string name_;
  int experts_;
  std::array<const Tensor*, kParts> parts_{};
  billfish_format format_ = BILLFISH_PLAIN_BF16;  // FP8_BLOCK stands for every kind of FP8
};

}  // namespace billfish::checkpoint
