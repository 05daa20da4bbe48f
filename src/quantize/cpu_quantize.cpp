// Quantising and scale layouts on the CPU: the scalar rules, a block at a time.
#include <algorithm>

#include "cpu/threads.hpp"
#include "quantize/cpu.hpp"

namespace billfish::cpu {
namespace {

template <DType kType>
float widen(uint16_t bits) {
  return kType == BILLFISH_BF16 ? bf16_to_float(bits) : f16_to_float(bits);
}

const uint16_t* source_row(const Quantization& job, const Block& block, int row) {
  return reinterpret_cast<const uint16_t*>(job.from.at(block.first_row + row, 0)) + block.first_k;
}

template <DType kType>
float amax_of(const Quantization& job, const Block& block) {
  int16_t largest = 0;  // magnitudes order as their bits do
  for (int row = 0; row < block.rows; ++row) {
    const uint16_t* from = source_row(job, block, row);
    for (int i = 0; i < block.k; ++i) largest = std::max(largest, static_cast<int16_t>(from[i] & 0x7FFF));
  }
  return widen<kType>(largest);
}

template <DType kType>
void quantize_fp8(const Quantization& job, const Block block) {
  const float scale = fp8_scale(amax_of<kType>(job, block), job.power_of_two);
  job.scales.store(block.cell, scale);
  for (int row = 0; row < block.rows; ++row) {
    const uint16_t* from = source_row(job, block, row);
    uint8_t* to = job.to.at(block.first_row + row, block.first_k);
    for (int i = 0; i < block.k; ++i) to[i] = fp8_code(widen<kType>(from[i]), scale);
  }
}

template <DType kType>
void quantize_fp4(const Quantization& job, const Block block) {
  const float amax = amax_of<kType>(job, block);
  float scale = 0;
  if (job.format == BILLFISH_MXFP4) {
    scale = mxfp4_scale(amax);
    job.scales.store(block.cell, scale);
  } else {
    const float global_scale = job.global_scales[block.cell.matrix];
    const uint8_t byte = nvfp4_block_scale(amax, global_scale);
    *job.scales.at(block.cell) = byte;
    scale = e4m3_to_float(byte) * global_scale;
  }
  const uint16_t* from = source_row(job, block, 0);
  uint8_t* to = job.to.at(block.first_row, block.first_k / 2);
  for (int first = 0; first < block.k; first += kPiece) {
    uint8_t codes[kPiece];
    for (int i = 0; i < kPiece; ++i) codes[i] = fp4_code(widen<kType>(from[first + i]), scale);
    for (int i = 0; i < kPiece / 2; ++i) to[first / 2 + i] = codes[2 * i] | codes[2 * i + 1] << 4;
  }
}

template <DType kType>
void find_global_scales(const Quantization& job) {
  const Blocks& blocks = job.blocks;
  for (int matrix = 0; matrix < blocks.matrices; ++matrix) {
    uint32_t largest = 0;
#pragma omp parallel for reduction(max : largest) if (is_worth_threads(blocks.values() / blocks.matrices))
    for (int row = 0; row < blocks.rows; ++row) {
      const Block whole_row{.first_row = int64_t{matrix} * blocks.rows + row, .rows = 1, .k = blocks.k};
      largest = std::max(largest, float_bits(amax_of<kType>(job, whole_row)));
    }
    job.global_scales[matrix] = nvfp4_global_scale(float_from_bits(largest));
  }
}

template <DType kType>
void quantize_all(const Quantization& job) {
  if (job.format == BILLFISH_NVFP4 && !job.global_scales_given) find_global_scales<kType>(job);
  const auto quantize_block = job.format == BILLFISH_FP8_BLOCK ? quantize_fp8<kType> : quantize_fp4<kType>;
#pragma omp parallel for if (is_worth_threads(job.blocks.values()))
  for (int64_t index = 0; index < job.blocks.count(); ++index) quantize_block(job, job.blocks.at(index));
}

}  // namespace

void convert(const Quantization& job) {
  if (job.dtype == BILLFISH_BF16) {
    quantize_all<BILLFISH_BF16>(job);
  } else {
    quantize_all<BILLFISH_F16>(job);
  }
}

void convert(const ScaleConversion& job) {
  const int64_t lines = int64_t{job.blocks.matrices} * job.to.rows;
#pragma omp parallel for if (is_worth_threads(lines * job.to.columns))
  for (int64_t line = 0; line < lines; ++line) {
    Cell cell{static_cast<int>(line / job.to.rows), static_cast<int>(line % job.to.rows), 0};
    for (; cell.column < job.to.columns; ++cell.column) job.to.store(cell, job.scale_for(cell));
  }
}

}  // namespace billfish::cpu
