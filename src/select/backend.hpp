#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/call.hpp"
#include "core/device.hpp"
#include "formats/shape.hpp"

namespace billfish {

// Where and in which precision a layer runs.
struct Target {
  Device device;
  DType dtype = BILLFISH_BF16;
  billfish_activations activations = BILLFISH_ACTIVATIONS_EXACT;
  bool batch_invariant = false;
  bool may_requantize = false;
  bool widen_weights = false;     // a backend is then shown plain bf16, and need not know
  bool weights_in_place = false;  // prepared weights then refer to the published ones
};

// One family of kernels with its own layout of prepared weights. It holds no state. Arguments arrive
// checked, the target's GPU is already current, and failures are thrown as Failure.
class Backend {
 public:
  virtual ~Backend() = default;

  [[nodiscard]] virtual const char* name() const = 0;
  // Why it cannot run this projection on this target, or nothing if it can.
  [[nodiscard]] virtual std::optional<std::string> unsupported(const Target& target,
                                                               const Projection& projection) const = 0;

  // Why it runs only when it is asked for by name, or nothing if it may be chosen.
  [[nodiscard]] virtual std::optional<std::string> held_back() const { return std::nullopt; }

  // Whether it has a path for the target's 8-bit activations, so that such weights need not stay exact.
  [[nodiscard]] virtual bool narrows(const Target& target, const Projection& projection) const {
    return format_info(projection.encoding).meets(target.activations, target.device.kind);
  }

  // Of block FP8, though they may come in any dtype. Preparation supplies them or refuses the weights, so
  // prepare() never sees any others.
  [[nodiscard]] virtual bool needs_power_of_two_scales(const Target& /*target*/,
                                                       const Projection& /*projection*/) const {
    return false;
  }

  // Tells apart layouts of one size for the same kind of device and activations, so that none is taken for
  // another. A backend that needs power-of-two scales has one of its own.
  [[nodiscard]] virtual int layout_variant(const Target& /*target*/, const Projection& /*projection*/) const {
    return 0;
  }

  // A multiple of kBufferAlignment.
  [[nodiscard]] virtual size_t prepared_bytes(const Target& target, const Projection& projection) const = 0;
  // Throws, naming the tensor and the position, for a NaN or for scales that it cannot honour. Writes
  // nothing.
  virtual void check_weights(const Target& target, const Projection& projection,
                             std::span<const PackParams> batch, billfish_memory memory,
                             void* stream) const = 0;
  // Writes every prepared byte, and waits for that. The result may be moved as plain bytes. Returns how many
  // of the matrices stay on exact activations although the target asks for a narrower type.
  virtual int prepare(const Target& target, const Projection& projection, std::span<const PackParams> batch,
                      billfish_memory memory, void* stream) const = 0;
  // Gives back every byte that prepare() was given, and waits for that. The destinations are on the target's
  // device, at any alignment, and have the dtypes that prepare() saw.
  virtual void export_weights(const Target& target, const Projection& projection,
                              std::span<const UnpackParams> batch, void* stream) const = 0;

  // In a run, each gate_up and a linear layer's weights follow their header (ops/gemm/header.hpp). The host
  // cannot read a GPU's without synchronising, so there the kernels do, and weights with a wrong one give
  // NaN.
  [[nodiscard]] virtual size_t workspace_bytes(const Target& target, const ExpertsShape& shape,
                                               int64_t tokens) const = 0;
  virtual void run(const Target& target, const ExpertsShape& shape, const PreparedExperts& weights,
                   const Call& call, const Routing& routing) const = 0;

  [[nodiscard]] virtual size_t workspace_bytes(const Target& target, const LinearShape& shape,
                                               int64_t tokens) const = 0;
  virtual void run(const Target& target, const LinearShape& shape, const uint8_t* weights,
                   const Call& call) const = 0;
};

// A hash of all that decides the meaning of these projections' prepared bytes.
inline uint64_t layout_hash(const Backend& backend, const Target& target,
                            std::span<const Projection> projections) {
  constexpr int kLayoutVersion = 4;    // raise it when any backend's prepared bytes change
  uint64_t hash = 0xCBF29CE484222325;  // FNV-1a, by words
  const auto add = [&hash](auto... fields) {
    ((hash = (hash ^ static_cast<uint64_t>(fields)) * 0x100000001B3), ...);
  };
  add(kLayoutVersion, target.device.kind, target.activations);
  for (const Projection& projection : projections) {
    const Encoding& encoding = projection.encoding;
    add(encoding.format, block_rows(encoding), block_k(encoding), projection.features, projection.k,
        projection.gated, projection.bias, backend.prepared_bytes(target, projection),
        backend.layout_variant(target, projection));
  }
  return hash;
}

namespace select {

template <typename Shape>
std::vector<Projection> projections_of(const Shape& shape) {
  std::vector<Projection> all;
  for (const LayerPart& part : parts_of(shape))
    all.insert(all.end(), part.projections.begin(), part.projections.end());
  return all;
}

// A published shape or projection, as the target's backend sees it.
template <typename Shape>
Shape as_stored(const Target& target, Shape shape) {
  if (!target.widen_weights) return shape;
  shape.encoding = {BILLFISH_PLAIN_BF16};
  if constexpr (std::is_same_v<Shape, ExpertsShape>) {
    shape.shared_encoding = shape.latent_in_encoding = shape.latent_out_encoding = shape.encoding;
    shape.has_down_encodings = 0;
  }
  return shape;
}

// Why the backend cannot run all of these published projections, or nothing if it can.
inline std::optional<std::string> unsupported_reason(const Backend& backend, const Target& target,
                                                     std::span<const Projection> projections) {
  if (target.weights_in_place && target.device.kind != BILLFISH_CPU)
    return "only the CPU runs weights in place";
  for (const Projection& projection : projections) {
    if (auto reason = backend.unsupported(target, as_stored(target, projection))) return reason;
  }
  return std::nullopt;
}

}  // namespace select
}  // namespace billfish
