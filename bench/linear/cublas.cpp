#include "cublas.hpp"

#include <stdexcept>

namespace billfish::bench {
namespace {

constexpr size_t kWorkspaceBytes = size_t{32} << 20;
constexpr int kMostAlgorithms = 6;

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) throw std::runtime_error(cublasLtGetStatusString(status));
}

template <typename Object, typename Create>
auto owned(cublasStatus_t (*destroy)(Object*), Create create) {
  Object* object = nullptr;
  check(create(&object));
  return std::unique_ptr<Object, cublasStatus_t (*)(Object*)>(object, destroy);
}

// Each row of the grid is padded to a multiple of 4.
std::vector<float> padded_scales(const reference::OwnedMatrix& weight) {
  const int64_t rows = scale_rows(weight.encoding, weight.features);
  const int64_t columns = scale_columns(weight.encoding, weight.k);
  std::vector<float> padded(rows * round_up(columns, 4));
  for (int64_t index = 0; index < rows * columns; ++index) {
    padded[index / columns * round_up(columns, 4) + index % columns] =
        load_float(weight.scales.data(), weight.scales_dtype, index);
  }
  return padded;
}

}  // namespace

CublasGemm::Owned<cublasLtMatrixLayout_t> CublasGemm::layout(cudaDataType type, int64_t rows,
                                                             int64_t columns) {
  return owned(cublasLtMatrixLayoutDestroy,
               [&](auto* made) { return cublasLtMatrixLayoutCreate(made, type, rows, columns, rows); });
}

CublasGemm::CublasGemm(const Device& device, const reference::OwnedMatrix& weight,
                       const cuda::QuantizedRows& rows, int64_t tokens)
    : input_(rows.values),
      weight_scales_(device, padded_scales(weight)),
      workspace_(device, kWorkspaceBytes),
      library_(owned(cublasLtDestroy, cublasLtCreate)),
      operation_(
          owned(cublasLtMatmulDescDestroy,
                [](auto* made) { return cublasLtMatmulDescCreate(made, CUBLAS_COMPUTE_32F, CUDA_R_32F); })),
      weights_(layout(CUDA_R_8F_E4M3, weight.k, weight.features)),
      inputs_(layout(CUDA_R_8F_E4M3, weight.k, tokens)),
      outputs_(layout(CUDA_R_16BF, weight.features, tokens)),
      algorithms_(kMostAlgorithms) {
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    check(cublasLtMatmulDescSetAttribute(operation_.get(), attribute, &value, sizeof value));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
  set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
  set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, weight_scales_.data());
  set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, rows.scales);

  const auto preference = owned(cublasLtMatmulPreferenceDestroy, cublasLtMatmulPreferenceCreate);
  check(cublasLtMatmulPreferenceSetAttribute(preference.get(), CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                             &kWorkspaceBytes, sizeof kWorkspaceBytes));
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      library_.get(), operation_.get(), weights_.get(), inputs_.get(), outputs_.get(), outputs_.get(),
      preference.get(), kMostAlgorithms, algorithms_.data(), &found);
  algorithms_.resize(status == CUBLAS_STATUS_SUCCESS ? found : 0);
}

void CublasGemm::run(size_t algorithm, const void* weight_values, void* output, void* stream) const {
  const float one = 1;
  const float zero = 0;
  check(cublasLtMatmul(library_.get(), operation_.get(), &one, weight_values, weights_.get(), input_,
                       inputs_.get(), &zero, output, outputs_.get(), output, outputs_.get(),
                       &algorithms_[algorithm].algo, workspace_.data(), workspace_.size(),
                       static_cast<cudaStream_t>(stream)));
}

}  // namespace billfish::bench
