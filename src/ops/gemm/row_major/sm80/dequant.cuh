// The `Dequant`s of row-major weights (formats/dequant.cuh), which give bf16 fragments.
//
// A dot product does not care about the order of k. So each format takes the pairs that are cheapest to make,
// and `column_at` tells which column the input must have at each of the 32 positions.
#pragma once

#include "cuda/pipeline/warp.cuh"
#include "formats/fp8_block/dequant.cuh"
#include "ops/gemm/row_major/sm80/tiles.hpp"

namespace billfish::cuda::row_major {

// A CTA's weights for one k-block, in shared memory. A row has kRowBytes, whose chunks are swizzled so that
// ldmatrix's eight rows fall in different banks.
template <int kRows, int kRowBytes, int kWords>
struct WeightBlock {
  static constexpr int kChunks = kRowBytes / kChunkBytes;

  static constexpr uint32_t offset_of(int row, int chunk) {
    return (row * kChunks + (chunk ^ row * kChunks / kSwizzleChunks % kChunks)) * kChunkBytes;
  }
  static constexpr uint32_t scale_offset(int word, int row) {
    return kRows * kRowBytes + (word * kRows + row) * 4;
  }

  // Neighbouring threads copy one row's k-blocks, so these start in different banks.
  Words4 bytes[(scale_offset(kWords, 0) + kRowBytes % 128) / kChunkBytes];
};

// A warp's first k-block.
struct WarpPlace {
  uint32_t block;  // its address in stage 0
  int group;
  int first_row;  // of the CTA
  int first_atom;
  int column;
};

// Where a warp is in k, and where its weights and scales are in stage 0.
template <TileShape kShape, int kRowBytes, int kWords>
class RowReader {
 public:
  using Block = WeightBlock<kShape.rows(), kRowBytes, kWords>;
  static constexpr DType kType = BILLFISH_BF16;
  static constexpr int kScaleWords = kWords;  // for each row and k-block, at most
  static constexpr int kRows = 2 * kShape.warp_atoms;

  __device__ __forceinline__ RowReader(const RowMajorParams& params, const WarpPlace& place, int lane)
      : params_(params),
        column_(place.column - kStep),
        scales_address_(kWords == 0
                            ? 0
                            : ptx::opaque(place.block +
                                          Block::scale_offset(0, place.first_atom * 16 + lane / 4 * kRows))) {
#pragma unroll
    for (int i = 0; i < Block::kChunks / 2; ++i)
      addresses_[i] =
          ptx::opaque(place.block + Block::offset_of(place.first_atom * 16 + lane % 16, 2 * i + lane / 16));
  }

  // Call it for each of the warp's k-blocks in turn.
  __device__ __forceinline__ void load(uint32_t offset) {
    offset_ = offset;
    column_ += kStep;
  }

 protected:
  static constexpr int kStep = kShape.k_warps * kStepDepth;

  // 32 bytes of each of an atom's rows.
  __device__ __forceinline__ void load_words(uint32_t (&words)[4], int atom, int index) const {
    ptx::ldmatrix_x4(words, addresses_[index] + offset_ + atom * 16 * kRowBytes);
  }

  __device__ __forceinline__ void load_scale_words(uint32_t (&words)[kRows], int block) const {
    const bool is_second = block == 1 && params_.weights.word_shift() == 5;
    ptx::load_shared(words, scales_address_ + offset_ + (is_second ? kShape.rows() * 4 : 0));
  }

  // Of a lane's rows, for one half of 32 k.
  __device__ __forceinline__ void load_block_scales(float (&scales)[kRows], int block) const {
    uint32_t words[kRows];
    load_scale_words(words, block);
#pragma unroll
    for (int row = 0; row < kRows; ++row) scales[row] = float_from_bits(words[row]);
    if (params_.weights.scales_dtype != BILLFISH_E8M0) return;
    // The bytes of a word that lie past the last block may be anything.
    const int column = min(column_ + block * kDepthMultiple, static_cast<int>(params_.k) - 1);
#pragma unroll
    for (int row = 0; row < kRows; ++row) scales[row] = params_.weights.packed_scale_in(words[row], column);
  }

  const RowMajorParams& params_;
  int column_;

 private:
  uint32_t scales_address_;
  uint32_t addresses_[Block::kChunks / 2] = {};
  uint32_t offset_ = 0;
};

template <TileShape kShape>
class Bf16RowDequant : public RowReader<kShape, 128, 0> {
 public:
  static constexpr bool kScalesAccumulators = false;

  using RowReader<kShape, 128, 0>::RowReader;

  __device__ __forceinline__ void load_block(int block) { block_ = block; }

  __device__ __forceinline__ void dequantize(int atom, Fragment (&fragments)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) this->load_words(fragments[i], atom, 2 * block_ + i);
  }

 private:
  int block_ = 0;
};

struct E4m3Order {
  static constexpr int column_at(int position) {
    return position / 16 * 16 + position % 8 / 2 * 4 + position % 16 / 8 * 2 + position % 2;
  }
};

// Block FP8 without its scales.
template <TileShape kShape, int kWords>
class E4m3Reader : public RowReader<kShape, 64, kWords> {
 public:
  static constexpr bool kScalesAccumulators = true;  // a scale may be any float
  static constexpr int kScaleRows = 2 * kShape.warp_atoms;

  using RowReader<kShape, 64, kWords>::RowReader;

  __device__ __forceinline__ void load_block(int block) {
#pragma unroll
    for (int atom = 0; atom < kShape.warp_atoms; ++atom) this->load_words(words_[atom], atom, block);
  }

  __device__ __forceinline__ void dequantize(int atom, Fragment (&fragments)[2],
                                             uint32_t multipliers = kE4m3Rebias) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = words_[atom][i];
      // Adding 1 changes the top bit only of a NaN, or of the byte after one, which is in the same row.
      carries_[2 * atom + i % 2] |= (word + 0x01010101U) ^ word;
#pragma unroll
      for (int pair = 0; pair < 2; ++pair)
        fragments[i / 2][i % 2 + 2 * pair] = place_e4m3_pair<BILLFISH_BF16>(word, pair);
    }
    scale_fragments(fragments, multipliers);
  }

  // Dequantising turns a NaN into 480. This tells whether the lane has met one in a row.
  [[nodiscard]] __device__ __forceinline__ bool met_nan(int row) const {
    return (carries_[row] & 0x80808080U) != 0;
  }

 private:
  uint32_t words_[kShape.warp_atoms][4] = {};
  uint32_t carries_[kScaleRows] = {};
};

// For blocks of any shape. Each row's scales pass through the stages.
template <TileShape kShape>
class E4m3RowDequant : public E4m3Reader<kShape, 2> {
 public:
  using E4m3Reader<kShape, 2>::E4m3Reader;
  using E4m3Reader<kShape, 2>::kScaleRows;

  __device__ __forceinline__ void load_factors(int block) { this->load_block_scales(factors_, block); }
  [[nodiscard]] __device__ __forceinline__ float factor(int atom, int half) const {
    return factors_[2 * atom + half];
  }

  __device__ __forceinline__ void load_scales(float (&first)[kScaleRows], float (&second)[kScaleRows]) const {
    this->load_block_scales(first, 0);
#pragma unroll
    for (int row = 0; row < kScaleRows; ++row) second[row] = first[row];
    if (this->params_.weights.encoding.block_k == kDepthMultiple) this->load_block_scales(second, 1);
  }

 private:
  float factors_[kScaleRows] = {};
};

// For the usual blocks, of 128 k and a multiple of 32 rows, where a warp has one scale at a time. Each lane
// loads one of the next 32, so the main loop needs only a shuffle.
template <TileShape kShape>
class E4m3BlockDequant : public E4m3Reader<kShape, 0> {
 public:
  using Reader = E4m3Reader<kShape, 0>;
  using Reader::kScaleRows;
  static_assert(kShape.warp_atoms <= 2);

  __device__ __forceinline__ E4m3BlockDequant(const RowMajorParams& params, const WarpPlace& place, int lane)
      : Reader(params, place, lane),
        row_scales_(params.weights.row_scales(
            place.group, min(place.first_row + place.first_atom * 16, static_cast<int>(params.n) - 1))),
        next_column_(place.column) {
    if (params.k > 0) load_next_scales();
  }

  __device__ __forceinline__ void load(uint32_t offset) {
    Reader::load(offset);
    if (this->column_ >= next_column_) load_next_scales();
    scale_ = __shfl_sync(kAllLanes, own_scale_, kWarp - 1 - (next_column_ - 1U - this->column_) / kStride);
  }

  __device__ __forceinline__ void load_factors(int /*block*/) const {}
  [[nodiscard]] __device__ __forceinline__ float factor(int /*atom*/, int /*half*/) const { return scale_; }

  __device__ __forceinline__ void load_scales(float (&first)[kScaleRows], float (&second)[kScaleRows]) const {
#pragma unroll
    for (int row = 0; row < kScaleRows; ++row) first[row] = second[row] = scale_;
  }

 private:
  static constexpr int kStride = std::max(Reader::kStep, 128);  // from one of the warp's scales to its next

  __device__ __forceinline__ void load_next_scales() {
    const Operand& weights = this->params_.weights;
    const int column =
        min(next_column_ + fresh_thread_index() % kWarp * kStride, static_cast<int>(this->params_.k) - 1);
    own_scale_ = weights.scale_in(*weights.word_of(row_scales_, column), column);
    next_column_ += kWarp * kStride;
  }

  const uint8_t* row_scales_;
  int next_column_;  // of the first scale that no lane holds yet
  float own_scale_ = 0;
  float scale_ = 0;
};

struct E2m1Order {
  static constexpr int column_at(int position) {
    return position % 8 / 2 * 8 + position / 8 + position % 2 * 4;
  }
};

// As for prepared weights, one multiply both rebiases a pair and applies an e8m0 scale of at most 2. Other
// scales are general, and take a second.
template <TileShape kShape>
class E2m1RowDequant : public RowReader<kShape, 32, 2> {
 public:
  using Reader = RowReader<kShape, 32, 2>;
  static constexpr bool kScalesAccumulators = false;
  static constexpr bool kHasGeneralScales = true;

  using Reader::Reader;

  __device__ __forceinline__ void load(uint32_t offset) {
    Reader::load(offset);
    this->load_scale_words(exponents_, 0);
#pragma unroll
    for (int atom = 0; atom < kShape.warp_atoms; ++atom) this->load_words(words_[atom], atom, 0);
#pragma unroll
    for (uint32_t& word : exponents_)
      word = ptx::permute_bytes(word, 0, (this->column_ & kStepDepth) == 0 ? 0x4140 : 0x4342);
  }

  [[nodiscard]] __device__ __forceinline__ bool is_general() const {
    uint32_t carries = 0;
#pragma unroll
    for (const uint32_t pair : exponents_) carries |= pair + 0x007F007FU;
    const Operand& weights = this->params_.weights;
    return (carries & 0x01000100U) != 0 || weights.scales_dtype != BILLFISH_E8M0 ||
           weights.encoding.block_k != kDepthMultiple;
  }

  __device__ __forceinline__ void load_block(int block) { block_ = block; }

  __device__ __forceinline__ void dequantize(int atom, Fragment (&fragments)[2]) const {
    place(atom, fragments);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t multipliers = exponents_[2 * atom + i % 2] * 128 + 0x3F003F00U;  // times 2^126
      uint32_t& pair = fragments[i / 4][i % 4];
      pair = block_ == 0 ? ptx::scale_pair<BILLFISH_BF16, 0>(pair, multipliers)
                         : ptx::scale_pair<BILLFISH_BF16, 1>(pair, multipliers);
    }
  }

  __device__ __forceinline__ void dequantize_general(int atom, Fragment (&fragments)[2]) {
    constexpr uint32_t kTwoTo126 = 0x7E807E80U;
    if (atom == 0) this->load_block_scales(scales_, block_);
    place(atom, fragments);
    scale_fragments(fragments, kTwoTo126);
    scale_fragments(fragments, ptx::round_to_pair<BILLFISH_BF16>(scales_[2 * atom], scales_[2 * atom + 1]));
  }

 private:
  // Gives the values times 2^-126. A multiply makes two copies of each code: one gives bf16's sign, and the
  // other its magnitude.
  __device__ __forceinline__ void place(int atom, Fragment (&fragments)[2]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = words_[atom][2 * block_ + i % 2] >> i / 2 * 8;
      fragments[i / 2][i % 2] = (word & 0x000F000FU) * 0x1040U & kE2m1PairMask;
      fragments[i / 2][i % 2 + 2] = (word & 0x00F000F0U) * 0x104U & kE2m1PairMask;
    }
  }

  uint32_t words_[kShape.warp_atoms][4] = {};
  uint32_t exponents_[Reader::kRows] = {};  // the scale bytes of a row's two blocks, as a pair
  float scales_[Reader::kRows] = {};
  int block_ = 0;
};

}  // namespace billfish::cuda::row_major
