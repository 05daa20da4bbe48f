// A layer's prepared weights, and the one step through which every loading route prepares them.
#pragma once

#include <billfish/dequantize.h>

#include <deque>
#include <vector>

#include "api/preparation.hpp"
#include "ops/gemm/header.hpp"

namespace billfish::api {

using Transfer = billfish_transfer;

// It starts each part, names its layout, and records what preparation did to each matrix.
struct Header : HeaderPrefix {
  std::array<Record, 3> records;
  std::array<uint8_t, kHeaderBytes - sizeof(HeaderPrefix) - 3 * sizeof(Record)> zeros;
};
static_assert(sizeof(Header) == kHeaderBytes);

// Exports from a GPU to host memory through dense buffers, for one projection at a time, so that a backend
// need only write to its own device.
void export_to_host(const Backend& backend, const Target& target, const Projection& projection,
                    std::span<const UnpackParams> batch, void* stream);

// Storage is made of parts: the routed experts and then the others, or a linear layer's only weight. A
// part is a header and then its projections. Lists of matrices run part by part, and within one as gate, up
// and down.
class Storage {
 public:
  // A linear layer has 0 for `experts`.
  Storage(const Backend& backend, Target target, int experts, std::span<const LayerPart> published);

  // The place of the part with a number from billfish.h, if the layer has it.
  [[nodiscard]] std::optional<int> find_part(int number) const;
  [[nodiscard]] int parts() const { return static_cast<int>(parts_.size()); }
  [[nodiscard]] int matrices_of(int part) const { return layout_of(part).matrices; }
  [[nodiscard]] std::string part_name(int part) const;

  [[nodiscard]] size_t bytes() const { return bytes_; }
  [[nodiscard]] size_t part_bytes() const { return layouts_[0].bytes; }  // of a routed expert
  [[nodiscard]] size_t offset(int part, size_t projection) const {
    return start_of(part) + layout_of(part).offsets[projection];
  }
  // The fields that all layers have. Its counts are of each part's latest preparation by this layer, whoever
  // owns the storage.
  [[nodiscard]] billfish_layer_info info() const;

  // These check every matrix before they write anything.
  void prepare(int first_part, std::vector<Matrix> matrices, const Transfer& transfer);
  void export_to(int first_part, std::vector<Destination> destinations, const Transfer& transfer) const;

  void dequantize(int first_part, const billfish_layer_dequantize_call& call) const;

  [[nodiscard]] std::vector<Record> records(const Transfer& transfer) const;

  // The caller's storage or, for null, the layer's own, which must be complete.
  [[nodiscard]] const uint8_t* for_run(const void* given) const;
  // The layer's own needs no check, and a GPU's cannot be read without synchronising.
  [[nodiscard]] bool can_check_in_run(const void* given) const {
    return given != nullptr && target_.device.kind == BILLFISH_CPU;
  }
  void check_in_run(const uint8_t* base, int part) const;

 private:
  struct Layout {
    // The projection of each matrix in turn.
    [[nodiscard]] size_t projection_at(size_t place) const { return published[0].gated ? place / 2 : place; }

    int number;
    const char* name;
    std::vector<Projection> published;    // what preparation takes
    std::vector<Projection> projections;  // what the backend holds, and an export gives
    std::vector<size_t> offsets;
    size_t bytes = 0;
    int matrices = 0;
    uint64_t hash = 0;
    size_t start = 0;
  };

  [[nodiscard]] Layout lay_out(const LayerPart& part) const;
  [[nodiscard]] const Layout& layout_of(int part) const {
    return layouts_[std::max(part + 1 - std::max(experts_, 1), 0)];
  }
  [[nodiscard]] size_t start_of(int part) const {
    return part < experts_ ? part * part_bytes() : layout_of(part).start;
  }

  void check_transfer(const Transfer& transfer) const;
  // Fills in names and strides.
  void check_matrices(int first_part, std::span<const Projection> projections, std::span<Matrix> matrices,
                      std::deque<std::string>& names) const;
  // They must be where the transfer says, and outside their parts of its storage.
  void check_places(int first_part, std::span<const Projection> projections, std::span<const Matrix> matrices,
                    const Transfer& transfer) const;
  void check_header(const char* name, int part, const HeaderPrefix& header) const;
  void require_in_own_storage(const char* name, int part) const;

  [[nodiscard]] const uint8_t* readable(const Transfer& transfer) const;
  [[nodiscard]] Header header_of(int part, const Transfer& transfer) const;
  // Of one projection, for each part that `matrices` covers.
  template <typename Params, typename AnyMatrix, typename Byte>
  std::vector<Params> batch_of(int first_part, size_t projection, const std::vector<AnyMatrix>& matrices,
                               Byte* base) const;
  void mark(int first_part, size_t parts, bool prepared);

  const Backend* backend_;
  Target target_;
  int experts_ = 0;              // routed ones; 0 for a linear layer
  std::vector<Layout> layouts_;  // the first is that of every routed expert
  size_t bytes_ = 0;
  Buffer own_;
  std::vector<PreparedPart> parts_;
  std::vector<bool> is_in_own_storage_;  // of each part
  int first_missing_ = 0;                // from the layer's own storage; the number of parts if none is
};

}  // namespace billfish::api
