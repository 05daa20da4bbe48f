// A GPU backend: one family of the GEMM's table, with sm80's kernels wherever that family has none.
#pragma once

#include "core/error.hpp"
#include "ops/gemm/op.hpp"

namespace billfish::cuda {

class GpuBackend final : public Backend {
 public:
  explicit GpuBackend(select::Family family, const char* forced_tile = nullptr)
      : family_(family), forced_tile_(forced_tile == nullptr ? "" : forced_tile) {}

  // The layout for the target's activations if the backend has one for this format, or else the exact one.
  [[nodiscard]] const ops::Gemm::Layout& layout_for(const Target& target, const Encoding& encoding) const;
  // Fills in what the target and the layout say of `params`, and chooses their kernel.
  [[nodiscard]] select::Plan<ops::Gemm> plan(const Target& target, GemmParams& params) const;

  [[nodiscard]] const char* name() const override;
  [[nodiscard]] std::optional<std::string> unsupported(const Target& target,
                                                       const Projection& projection) const override;
  [[nodiscard]] std::optional<std::string> held_back() const override;
  [[nodiscard]] bool narrows(const Target& target, const Projection& projection) const override {
    return packing_for(target, projection) != Packing::kExact;
  }
  [[nodiscard]] bool needs_power_of_two_scales(const Target& target,
                                               const Projection& projection) const override {
    return layout_for(target, projection.encoding).needs_power_of_two_scales;
  }
  [[nodiscard]] int layout_variant(const Target& target, const Projection& projection) const override {
    return static_cast<int>(packing_for(target, projection));
  }
  [[nodiscard]] size_t prepared_bytes(const Target& target, const Projection& projection) const override {
    return packed_layout(projection, packing_for(target, projection)).bytes;
  }
  void check_weights(const Target& target, const Projection& projection, std::span<const PackParams> batch,
                     billfish_memory memory, void* stream) const override {
    cuda::check_weights({target.device, stream}, projection, batch, memory);
  }
  int prepare(const Target& target, const Projection& projection, std::span<const PackParams> batch,
              billfish_memory memory, void* stream) const override;
  void export_weights(const Target& target, const Projection& projection, std::span<const UnpackParams> batch,
                      void* stream) const override {
    unpack_weights({target.device, stream}, projection, batch, packing_for(target, projection));
  }

  // The rest is in gpu.cpp.
  [[nodiscard]] size_t workspace_bytes(const Target& target, const ExpertsShape& shape,
                                       int64_t tokens) const override;
  void run(const Target& target, const ExpertsShape& shape, const PreparedExperts& weights, const Call& given,
           const Routing& routing) const override;

  [[nodiscard]] size_t workspace_bytes(const Target& target, const LinearShape& shape,
                                       int64_t tokens) const override;
  void run(const Target& target, const LinearShape& shape, const uint8_t* weights,
           const Call& call) const override;

 private:
  [[nodiscard]] Packing packing_for(const Target& target, const Projection& projection) const {
    return layout_for(target, projection.encoding).packing;
  }
  [[nodiscard]] bool uses(const select::Kernel<ops::Gemm>& kernel) const {
    return kernel.family == family_ || kernel.family == select::kSm80;
  }
  [[nodiscard]] const ops::Gemm::Layout* find_layout(billfish_format format,
                                                     billfish_activations activations) const;

  select::Family family_;
  std::string_view forced_tile_;  // in the table, and so followed by a null
};

}  // namespace billfish::cuda
