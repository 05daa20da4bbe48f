#include "cpu/panels.hpp"

#include <bit>
#include <cstring>

#include "cpu/threads.hpp"

namespace billfish::cpu {
namespace {

static_assert(std::endian::native == std::endian::little, "published bytes are read as words");

uint8_t* row_at(void* rows, int64_t stride, int64_t row) {
  return static_cast<uint8_t*>(rows) + row * stride;
}

template <int kBlock>
void pack_row(const Encoding& /*encoding*/, const Matrix& matrix, int64_t row, int lane,
              E2m1Step<kBlock>* steps) {
  const uint8_t* values = value_row(matrix, row);
  const uint8_t* scales = scale_row(matrix, row);
  int64_t word = 0;
  for (int64_t step = 0; step < matrix.k / kBlock; ++step) {
    for (auto& words : steps[step].words) words[lane] = load_unaligned<uint32_t>(values, word++);
    steps[step].scales[lane] = scales[step];
  }
}

template <int kBlock>
void unpack_row(const Encoding& /*encoding*/, const Destination& to, int64_t row, int lane,
                const E2m1Step<kBlock>* steps) {
  uint8_t* values = row_at(to.values, to.values_stride, row);
  uint8_t* scales = row_at(to.scales, to.scales_stride, row);
  for (int64_t step = 0; step < to.k / kBlock; ++step) {
    for (const auto& words : steps[step].words) {
      std::memcpy(values, &words[lane], sizeof(uint32_t));
      values += sizeof(uint32_t);
    }
    scales[step] = steps[step].scales[lane];
  }
}

void pack_row(const Encoding& encoding, const Matrix& matrix, int64_t row, int lane, Fp8Step* steps) {
  const uint8_t* values = value_row(matrix, row);
  for (int64_t step = 0; step < matrix.k / Fp8Step::kColumns; ++step) {
    for (auto& column : steps[step].values) column[lane] = *values++;
    if (lane % kHalfRows != 0) continue;
    steps[step].scales[lane / kHalfRows] =
        load_float(scale_row(matrix, row / encoding.block_rows), matrix.scales_dtype,
                   step * Fp8Step::kColumns / encoding.block_k);
  }
}

void unpack_row(const Encoding& encoding, const Destination& to, int64_t row, int lane,
                const Fp8Step* steps) {
  uint8_t* values = row_at(to.values, to.values_stride, row);
  for (int64_t step = 0; step < to.k / Fp8Step::kColumns; ++step) {
    for (const auto& column : steps[step].values) *values++ = column[lane];
  }
  if (row % encoding.block_rows != 0) return;
  uint8_t* scales = row_at(to.scales, to.scales_stride, row / encoding.block_rows);
  for (int64_t block = 0; block < scale_columns(encoding, to.k); ++block) {
    const Fp8Step& first = steps[block * encoding.block_k / Fp8Step::kColumns];
    restore_float(scales, to.scales_dtype, block, first.scales[lane / kHalfRows]);
  }
}

void pack_row(const Encoding& /*encoding*/, const Matrix& matrix, int64_t row, int lane, Bf16Step* steps) {
  const uint8_t* values = value_row(matrix, row);
  int64_t index = 0;
  for (int64_t step = 0; step < matrix.k / Bf16Step::kColumns; ++step) {
    for (auto& column : steps[step].values) {
      column[lane % kHalfRows][lane / kHalfRows] = load_unaligned<uint16_t>(values, index++);
    }
  }
}

void unpack_row(const Encoding& /*encoding*/, const Destination& to, int64_t row, int lane,
                const Bf16Step* steps) {
  uint8_t* values = row_at(to.values, to.values_stride, row);
  for (int64_t step = 0; step < to.k / Bf16Step::kColumns; ++step) {
    for (const auto& column : steps[step].values) {
      std::memcpy(values, &column[lane % kHalfRows][lane / kHalfRows], sizeof(uint16_t));
      values += sizeof(uint16_t);
    }
  }
}

// Calls visit(matrix, row, lane) for each of a panel's rows that is not padding.
template <typename Job, typename Visit>
void for_each_row(const PanelLayout& layout, const Job& job, int64_t panel, const Visit& visit) {
  for (int lane = 0; lane < kPanelRows; ++lane) {
    const int64_t row = panel * layout.panel_features + lane % layout.panel_features;
    if (row < job.first.features) visit(lane < layout.panel_features ? job.first : job.second, row, lane);
  }
}

PanelTrailer trailer_of(const Projection& projection, const PrepareJob& job, Rounding rounding) {
  PanelTrailer trailer{.rounding = rounding};
  trailer.factors.fill(1);
  if (projection.encoding.format != BILLFISH_NVFP4) return trailer;
  for (int lane = 0; lane < kPanelRows; ++lane) {
    const Matrix& matrix = projection.gated && lane >= kHalfRows ? job.second : job.first;
    trailer.factors[lane] = global_factor(matrix);
    trailer.global_scales[lane / kHalfRows] = load_unaligned<float>(matrix.global_scale);
  }
  return trailer;
}

}  // namespace

void pack_panels(const Projection& projection, const PrepareJob& job, Rounding rounding) {
  const PanelLayout layout(projection);
#pragma omp parallel for if (is_worth_threads(projection.features * projection.k))
  for (int64_t index = 0; index < layout.panels; ++index) {
    uint8_t* panel = job.prepared + index * layout.panel_bytes;
    std::memset(panel, 0, layout.panel_bytes);
    for_each_row(layout, job, index, [&](const Matrix& matrix, int64_t row, int lane) {
      with_step_type(layout.format, [&]<typename Step>() {
        pack_row(projection.encoding, matrix, row, lane, reinterpret_cast<Step*>(panel));
      });
      store_float(panel + layout.bias_offset, BILLFISH_F32, lane, bias_at(matrix, row));
    });
  }
  const PanelTrailer trailer = trailer_of(projection, job, rounding);
  std::memset(job.prepared + layout.trailer_offset, 0, layout.bytes() - layout.trailer_offset);
  std::memcpy(job.prepared + layout.trailer_offset, &trailer, sizeof trailer);
}

void unpack_panels(const Projection& projection, const ExportJob& job) {
  const PanelLayout layout(projection);
#pragma omp parallel for if (is_worth_threads(projection.features * projection.k))
  for (int64_t index = 0; index < layout.panels; ++index) {
    const uint8_t* panel = job.prepared + index * layout.panel_bytes;
    for_each_row(layout, job, index, [&](const Destination& to, int64_t row, int lane) {
      with_step_type(layout.format, [&]<typename Step>() {
        unpack_row(projection.encoding, to, row, lane, reinterpret_cast<const Step*>(panel));
      });
      if (!projection.bias) return;
      restore_float(row_at(to.bias, to.bias_stride, row), to.bias_dtype, 0,
                    load_unaligned<float>(panel + layout.bias_offset, lane));
    });
  }
  if (layout.format != BILLFISH_NVFP4) return;
  const PanelTrailer trailer = layout.trailer(job.prepared);
  restore_float(job.first.global_scale, BILLFISH_F32, 0, trailer.global_scales[0]);
  if (projection.gated) restore_float(job.second.global_scale, BILLFISH_F32, 0, trailer.global_scales[1]);
}

}  // namespace billfish::cpu
