#include "cpu/panels.hpp"

#include <bit>
#include <cstring>

#include "cpu/threads.hpp"

namespace billfish::cpu {
namespace {

static_assert(std::endian::native == std::endian::little, "published bytes are read as words");

void pack_row(const Encoding& /*encoding*/, const Matrix& matrix, int64_t row, int lane, Mxfp4Step* steps) {
  const uint8_t* values = value_row(matrix, row);
  const uint8_t* scales = scale_row(matrix, row);
  int64_t word = 0;
  for (int64_t step = 0; step < matrix.k / kStepColumns; ++step) {
    for (auto& words : steps[step].words) words[lane] = load_unaligned<uint32_t>(values, word++);
    steps[step].scales[lane] = scales[step];
  }
}

void pack_row(const Encoding& encoding, const Matrix& matrix, int64_t row, int lane, Fp8Step* steps) {
  const uint8_t* values = value_row(matrix, row);
  for (int64_t step = 0; step < matrix.k / kStepColumns; ++step) {
    for (auto& column : steps[step].values) column[lane] = *values++;
    if (lane % kHalfRows != 0) continue;
    steps[step].scales[lane / kHalfRows] =
        load_float(scale_row(matrix, row / encoding.block_rows), matrix.scales_dtype,
                   step * kStepColumns / encoding.block_k);
  }
}

}  // namespace

void pack_panels(const Projection& projection, const PrepareJob& job) {
  const PanelLayout layout(projection);
#pragma omp parallel for if (is_worth_threads(projection.features * projection.k))
  for (int64_t index = 0; index < layout.panels; ++index) {
    uint8_t* panel = job.prepared + index * layout.panel_bytes;
    std::memset(panel, 0, layout.panel_bytes);
    for (int lane = 0; lane < kPanelRows; ++lane) {
      const Matrix& matrix = lane < layout.panel_features ? job.first : job.second;
      const int64_t row = index * layout.panel_features + lane % layout.panel_features;
      if (row >= projection.features) continue;
      if (layout.format == BILLFISH_MXFP4) {
        pack_row(projection.encoding, matrix, row, lane, reinterpret_cast<Mxfp4Step*>(panel));
      } else {
        pack_row(projection.encoding, matrix, row, lane, reinterpret_cast<Fp8Step*>(panel));
      }
      store_float(panel + layout.bias_offset, BILLFISH_F32, lane, bias_at(matrix, row));
    }
  }
  const size_t used = layout.panels * layout.panel_bytes;
  std::memset(job.prepared + used, 0, layout.bytes() - used);
}

}  // namespace billfish::cpu
