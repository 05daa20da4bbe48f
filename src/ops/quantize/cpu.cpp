// Quantising, requantising and converting scales on the CPU.
#include <algorithm>
#include <array>
#include <atomic>

#include "cpu/clones.hpp"
#include "cpu/threads.hpp"
#include "formats/least_error.hpp"
#include "formats/table.hpp"
#include "ops/quantize/op.hpp"

// Without the instruction, each fused multiply-add is a call into the C library.
#ifdef __x86_64__
#define BILLFISH_WITH_FMA_CLONE __attribute__((target_clones("fma", "default")))
#else
#define BILLFISH_WITH_FMA_CLONE
#endif

namespace billfish::cpu {
namespace {

// ---- Quantising. The loops apply the scalar rules, and the compiler vectorises them ----

constexpr int kVectorLanes = 16;               // FP4 blocks that are taken together
constexpr int kRun = kVectorLanes * kMxBlock;  // values of a row that are widened at a time

template <DType kType>
void widen_as(const uint8_t* from, int count, float* to) {
  for (int i = 0; i < count; ++i) to[i] = load_float(from, kType, i);
}

BILLFISH_FOR_EACH_WIDTH void widen(const Quantization& params, int64_t row, int first_k, int count,
                                   float* to) {
  const uint8_t* from = params.from.at(row, first_k * static_cast<int>(dtype_bytes(params.dtype)));
  if (params.dtype == BILLFISH_BF16) {
    widen_as<BILLFISH_BF16>(from, count, to);
  } else if (params.dtype == BILLFISH_F16) {
    widen_as<BILLFISH_F16>(from, count, to);
  } else {
    widen_as<BILLFISH_F32>(from, count, to);
  }
}

// Calls visit(row, first_k, count, values) for each run of the block.
template <typename Visit>
[[gnu::always_inline]] inline void for_each_run(const Quantization& params, const Block& block, Visit visit) {
  alignas(64) float values[kRun];
  const int end = block.first_k + block.k;
  for (int64_t row = block.first_row; row < block.first_row + block.rows; ++row) {
    for (int first = block.first_k; first < end; first += kRun) {
      const int count = std::min(kRun, end - first);
      widen(params, row, first, count, values);
      visit(row, first, count, values);
    }
  }
}

BILLFISH_FOR_EACH_WIDTH float amax_of(const Quantization& params, const Block& block) {
  uint32_t largest = 0;
  for_each_run(params, block, [&](int64_t, int, int count, const float* values) {
    for (int i = 0; i < count; ++i) largest = std::max(largest, magnitude_bits(values[i]));
  });
  return float_from_bits(largest);
}

BILLFISH_FOR_EACH_WIDTH void quantize_fp8(const Quantization& params, const Block& block) {
  const float scale = fp8_scale(amax_of(params, block), params.power_of_two);
  params.scales.store(block.cell, scale);
  for_each_run(params, block, [&params, scale](int64_t row, int first_k, int count, const float* values) {
    uint8_t* to = params.to.at(row, first_k);
    for (int i = 0; i < count; ++i) to[i] = fp8_code(values[i], scale);
  });
}

// Up to kVectorLanes blocks of one row, of which `first` is the first.
template <typename Scales>
[[gnu::always_inline]] inline void quantize_lanes(const Quantization& params, const Scales& format,
                                                  const Block& first) {
  constexpr int kValues = Scales::kValues;
  const int count = std::min(kVectorLanes * kValues, params.blocks.k - first.first_k);
  alignas(64) float values[kVectorLanes * kValues];
  widen(params, first.first_row, first.first_k, count, values);
  std::fill(values + count, values + kVectorLanes * kValues, 0.0F);

  alignas(64) float magnitudes[kValues][kVectorLanes];
  uint32_t largest[kVectorLanes];
  for (int lane = 0; lane < kVectorLanes; ++lane) {
    largest[lane] = 0;
    BILLFISH_UNROLL_FULLY
    for (int i = 0; i < kValues; ++i) {
      const uint32_t bits = magnitude_bits(values[lane * kValues + i]);
      magnitudes[i][lane] = float_from_bits(bits);
      largest[lane] = std::max(largest[lane], bits);
    }
  }
  int bytes[kVectorLanes];
  for (int lane = 0; lane < kVectorLanes; ++lane)
    bytes[lane] = format.plain_byte(float_from_bits(largest[lane]));
  if (params.least_error) choose_least_error(format, magnitudes, bytes);

  alignas(64) float scales[kVectorLanes * kValues];
  for (int lane = 0; lane < count / kValues; ++lane) {
    const float scale = format.scale(bytes[lane]);
    std::fill_n(scales + lane * kValues, kValues, scale);
    const Cell cell{first.cell.matrix, first.cell.row, first.cell.column + lane};
    if (params.scales.dtype == BILLFISH_E4M3) {
      *params.scales.at(cell) = bytes[lane];
    } else {
      params.scales.store(cell, scale);
    }
  }
  uint8_t* to = params.to.at(first.first_row, first.first_k / 2);
  for (int i = 0; i < count / 2; ++i) {
    to[i] = fp4_code(values[2 * i], scales[2 * i]) | fp4_code(values[2 * i + 1], scales[2 * i + 1]) << 4;
  }
}

// Finds the format without with_format's lambda, which Clang would not inline into each width's clone.
template <size_t kIndex = 0>
[[gnu::always_inline]] inline void quantize_lanes(const Quantization& params, const Block& first) {
  using Format = TypeAt<kIndex, Formats>;
  if constexpr (requires { typename Format::Quantizer; }) {
    if (params.format == Format::kInfo.id) {
      typename Format::Quantizer quantizer{};
      if constexpr (Format::kInfo.global_scale)
        quantizer.global_scale = params.global_scales[first.cell.matrix];
      return quantize_lanes(params, quantizer, first);
    }
  }
  if constexpr (kIndex + 1 < kFormats.size()) quantize_lanes<kIndex + 1>(params, first);
}

BILLFISH_FOR_EACH_WIDTH void quantize_fp4_row(const Quantization& params, int64_t row) {
  const Blocks& blocks = params.blocks;
  for (int column = 0; column < blocks.grid_columns; column += kVectorLanes) {
    quantize_lanes(params, blocks.at(row * blocks.grid_columns + column));
  }
}

template <typename Quantizer>
void find_global_scales(const Quantization& params, ThreadGroup& thread_group) {
  const Blocks& blocks = params.blocks;
  for (int matrix = 0; matrix < blocks.matrices; ++matrix) {
    std::atomic<uint32_t> largest = 0;
    const auto measure = [&](int64_t row) {
      const Block whole_row{.first_row = int64_t{matrix} * blocks.rows + row, .rows = 1, .k = blocks.k};
      const uint32_t bits = float_bits(amax_of(params, whole_row));
      uint32_t seen = largest;
      while (seen < bits && !largest.compare_exchange_weak(seen, bits)) {
      }
    };
    thread_group.for_each(blocks.rows, measure, grain_for(blocks.k));
    params.global_scales[matrix] = Quantizer::global_scale_for(float_from_bits(largest));
  }
}

// ---- Requantising. A block has at most 256 different codes, so each is converted once into a table ----

struct CodeTable {
  explicit CodeTable(const Rescaling& rescaling) {
    for (int old = 0; old < 256; ++old) {
      before[old] = rescaling.before(e4m3_to_float(old));
      const uint8_t code = float_to_e4m3(rescaling.unrounded_code(before[old]));
      after[old] = rescaling.after(e4m3_to_float(code));
      codes[old] = rescaling.keeps_block() ? old : code;
    }
  }

  std::array<float, 256> before;
  std::array<float, 256> after;
  std::array<uint8_t, 256> codes;
};

uint8_t largest_code(const Requantization& params, const Block& block) {
  uint8_t largest = 0;
  for (int row = 0; row < block.rows; ++row) {
    const uint8_t* from = params.from.at(block.first_row + row, block.first_k);
    for (int i = 0; i < block.k; ++i) largest = std::max<uint8_t>(largest, from[i] & 0x7F);
  }
  return largest;
}

BILLFISH_WITH_FMA_CLONE BlockSums convert_row(const CodeTable& table, const uint8_t* from, uint8_t* to,
                                              int k) {
  constexpr PieceSums kEmpty;  // Clang does not emit a constructor that only a cloned function calls
  BlockSums sums{};
  for (int first = 0; first < k; first += kPiece) {
    PieceSums piece = kEmpty;
    for (int i = first; i < first + kPiece; ++i) {
      const uint8_t old = from[i];
      piece.add(table.before[old], table.after[old]);
      to[i] = table.codes[old];
    }
    sums = sums + piece.fixed();
  }
  return sums;
}

Loss convert_block(const Requantization& params, const Block& block) {
  const Rescaling rescaling(params.from_scales.load(block.cell), largest_code(params, block));
  params.to_scales.store(block.cell, rescaling.scale());
  const CodeTable table(rescaling);
  BlockSums sums{};
  for (int64_t row = block.first_row; row < block.first_row + block.rows; ++row) {
    sums = sums +
           convert_row(table, params.from.at(row, block.first_k), params.to.at(row, block.first_k), block.k);
  }
  return rescaling.loss(sums);
}

Loss span_sum(const LossRound& round, int64_t span) {
  Loss sum{};
  std::array<Loss, 32> tree{};
  for (size_t first = 0; first < LossRound::kStrands; first += tree.size()) {
    for (size_t i = 0; i < tree.size(); ++i) tree[i] = round.strand_sum(span, first + i);
    for (size_t half = tree.size() / 2; half > 0; half /= 2) {
      for (size_t i = 0; i < half; ++i) tree[i] = combined(tree[i], tree[i + half]);
    }
    sum = combined(sum, tree[0]);
  }
  return sum;
}

// ---- Scale layouts ----

// A line is a row of `to`, counted over the whole stack.
int64_t lines_of(const ScaleConversion& params) { return int64_t{params.blocks.matrices} * params.to.rows; }

template <typename Visit>
void for_each_cell(const ScaleConversion& params, int64_t line, const Visit& visit) {
  Cell cell{static_cast<int>(line / params.to.rows), static_cast<int>(line % params.to.rows), 0};
  for (; cell.column < params.to.columns; ++cell.column) visit(cell);
}

}  // namespace

void convert(const Quantization& params) {
  const Blocks& blocks = params.blocks;
  with_thread_group(threads_for(blocks.values()), [&](ThreadGroup& thread_group) {
    if (format_info(params.format).element == kE4m3) {
      const auto quantize = [&](int64_t index) { quantize_fp8(params, blocks.at(index)); };
      thread_group.for_each(blocks.count(), quantize, grain_for(int64_t{blocks.block_rows} * blocks.block_k));
      return;
    }
    with_format(params.format, [&]<typename Format>(Format) {
      if constexpr (Format::kInfo.global_scale && Format::kInfo.can_quantize) {
        if (!params.global_scales_given) find_global_scales<typename Format::Quantizer>(params, thread_group);
      }
    });
    const auto quantize = [&](int64_t row) { quantize_fp4_row(params, row); };
    thread_group.for_each(int64_t{blocks.matrices} * blocks.rows, quantize, grain_for(blocks.k));
  });
}

void convert(const Requantization& params) {
  parallel_for(threads_for(params.blocks.values()), params.blocks.count(), [&](int64_t index) {
    const Loss loss = convert_block(params, params.blocks.at(index));
    if (params.loss != nullptr) params.block_losses[index] = loss;
  });
  if (params.loss == nullptr) return;
  for (LossRound round{params.block_losses, params.blocks.count(), 1, params.loss};; round = round.next()) {
    for (int64_t span = 0; span < round.spans(); ++span) round.result(span) = span_sum(round, span);
    if (round.spans() == 1) return;
  }
}

void convert(const ScaleConversion& params) {
  const auto convert_line = [&](int64_t line) {
    for_each_cell(params, line, [&](Cell cell) { params.to.store(cell, params.scale_for(cell)); });
  };
  const int64_t lines = lines_of(params);
  parallel_for(threads_for(lines * params.to.columns), lines, convert_line, grain_for(params.to.columns));
}

ScaleFault first_fault(const ScaleConversion& params) {
  const auto fault_in = [&](int64_t line) {
    ScaleFault first = kNoScaleFault;
    for_each_cell(params, line, [&](Cell cell) { first = std::min(first, params.fault_at(cell)); });
    return first;
  };
  const int64_t line = parallel_find(lines_of(params), params.to.columns,
                                     [&](int64_t each) { return fault_in(each) != kNoScaleFault; });
  return line < lines_of(params) ? fault_in(line) : kNoScaleFault;
}

}  // namespace billfish::cpu
