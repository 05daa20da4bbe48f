// The tile configurations of the mma.sync kernel.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "cuda/runtime/stream.hpp"
#include "ops/gemm/arguments.hpp"

namespace billfish::cuda::sm80 {

inline constexpr size_t kSharedLimit = 99 * 1024;        // SM86, SM89 and SM12x
inline constexpr size_t kLargeSharedLimit = 163 * 1024;  // SM80, and at least that on SM90 and SM100

constexpr bool has_most_stages(const Device& device) {
  return device.shared_bytes_per_block >= kLargeSharedLimit;
}

// Under each of the two limits.
struct StageCounts {
  int fewest;
  int most;
};

// When a warp starts the copies of a later stage. All at once, they would keep the tensor cores waiting.
enum class Copies {
  kFirst,
  kMidway,     // through its MMAs. Past the end of k they write zeros, so that they need no branch
  kStaggered,  // for eight warps: of a scheduler's two, one before its MMAs and one after
};

struct TileShape {
  int row_blocks;      // of 64 weight rows, for each CTA. With one atom for each warp, it is just that atom
  int tokens;          // the most; a tile multiplies only the groups of 8 that it has
  int warp_atoms = 2;  // MMA atoms of 16 rows, for each warp: 1, 2 or 4
  int k_warps = 1;     // warps that share rows and split each stage's k
  int warp_k_blocks = 1;    // for one warp in one stage. A k-block is 128 bytes of each token
  int stages = 4;           // if they fit
  int min_blocks;           // CTAs on each SM, which caps the registers
  bool every_width = true;  // see with_groups()
  bool can_split = false;   // k among CTAs
  Copies copies = Copies::kFirst;
  int most_tiles = 1;  // that a persistent CTA takes in turn, all of the same tokens

  // The pipeline reaches only into the next tile, so it must be shorter than k. With a long k, the last wave
  // of longer CTAs loses more than their overlap gains.
  [[nodiscard]] constexpr int tiles_for(int steps) const {
    constexpr int kMostSteps = 32;
    return most_tiles == 1 || steps < stages || 2 * steps > kMostSteps
               ? 1
               : (steps * most_tiles <= kMostSteps ? most_tiles : 2);
  }

  [[nodiscard]] constexpr int row_warps() const {
    return warp_atoms == 1 ? 1 : row_blocks * kRowBlockAtoms / warp_atoms;
  }
  [[nodiscard]] constexpr int rows() const { return row_warps() * warp_atoms * 16; }
  [[nodiscard]] constexpr int threads() const { return row_warps() * k_warps * 32; }
  [[nodiscard]] constexpr int stage_k_blocks() const { return k_warps * warp_k_blocks; }
  [[nodiscard]] constexpr bool can_sum() const { return row_blocks == 1; }

  [[nodiscard]] constexpr int first_atom(int warp) const { return warp % row_warps() * warp_atoms; }
  [[nodiscard]] constexpr int k_warp(int warp) const { return k_warps == 1 ? 0 : warp / row_warps(); }

  // A wide tile gives up stages so that an SM holds more CTAs, which hide each other's waits.
  [[nodiscard]] constexpr StageCounts stage_counts(size_t stage_bytes, size_t other_bytes) const {
    const auto within = [&](size_t limit) {
      for (int blocks = copies != Copies::kFirst ? min_blocks : 1;; --blocks) {
        const size_t share = (limit + Device::kReservedSharedBytes) / blocks - Device::kReservedSharedBytes;
        const auto count = static_cast<int>((share - round_up(other_bytes, 128)) / stage_bytes);
        if (count >= 2 || blocks == 1) return std::min(stages, count);
      }
    };
    const int most = within(copies != Copies::kFirst || min_blocks == 1 ? kLargeSharedLimit : kSharedLimit);
    return {std::min(within(kSharedLimit), most), most};
  }
};

template <size_t kFirst, size_t kSecond>
constexpr auto join(const std::array<TileShape, kFirst>& first,
                    const std::array<TileShape, kSecond>& second) {
  std::array<TileShape, kFirst + kSecond> all{};
  std::ranges::copy(second, std::ranges::copy(first, all.begin()).out);
  return all;
}

// A table lists a kernel's tiles, and then once more those that can split k, as tiles that do.
template <typename Shapes>
constexpr size_t count_with_splits(const Shapes& shapes) {
  return shapes.size() + std::ranges::count(shapes, true, &TileShape::can_split);
}

template <typename Shapes>
constexpr size_t kernel_of_tile(const Shapes& shapes, size_t tile) {
  size_t next = shapes.size();
  for (size_t kernel = 0; kernel < shapes.size(); ++kernel) {
    if (shapes[kernel].can_split && next++ == tile) return kernel;
  }
  return tile;
}

// "sm80/64x8k4" has 64 weight rows, 8 tokens and 4 warps along k. A last "s" means that it splits k among
// CTAs, and "p4" that a CTA is persistent for four tiles.
using TileName = std::array<char, 24>;

constexpr TileName tile_name(std::string_view prefix, int rows, int tokens, int k_warps = 1,
                             bool splits = false, int most_tiles = 1) {
  TileName name{};
  char* end = std::ranges::copy(prefix, name.data()).out;
  const auto append = [&](int number) {
    for (int power = number < 10 ? 1 : (number < 100 ? 10 : 100); power > 0; power /= 10)
      *end++ = static_cast<char>('0' + number / power % 10);
  };
  append(rows);
  *end++ = 'x';
  append(tokens);
  if (k_warps > 1) {
    *end++ = 'k';
    append(k_warps);
  }
  if (most_tiles > 1) {
    *end++ = 'p';
    append(most_tiles);
  }
  if (splits) *end = 's';
  return name;
}

template <typename Shapes>
constexpr TileName tile_name(std::string_view prefix, const Shapes& shapes, size_t tile) {
  const TileShape& shape = shapes[kernel_of_tile(shapes, tile)];
  return tile_name(prefix, shape.rows(), shape.tokens, shape.k_warps, tile >= shapes.size(),
                   shape.most_tiles);
}

// For 16-bit activations, while memory bounds a GEMM. From the least work in a CTA to the most.
inline constexpr std::array kSmallTiles{
    TileShape{.row_blocks = 1, .tokens = 8, .k_warps = 4, .warp_k_blocks = 1, .min_blocks = 3},
    TileShape{.row_blocks = 1, .tokens = 8, .k_warps = 2, .warp_k_blocks = 1, .stages = 5, .min_blocks = 6},
    TileShape{.row_blocks = 2, .tokens = 8, .warp_k_blocks = 2, .min_blocks = 5},
    TileShape{.row_blocks = 2, .tokens = 16, .warp_k_blocks = 2, .min_blocks = 4},
};

inline constexpr auto kFourBitTiles =
    join(kSmallTiles,
         std::array{
             TileShape{.row_blocks = 4, .tokens = 40, .warp_atoms = 4, .min_blocks = 3},
             TileShape{.row_blocks = 2, .tokens = 64, .min_blocks = 3, .can_split = true},
             TileShape{.row_blocks = 4, .tokens = 64, .warp_atoms = 4, .min_blocks = 2, .can_split = true},
         });

// NVFP4's dequant has no registers for this one. A tile of 128 rows by 128 tokens ties with it where routing
// is even, but keeps too few weights in flight for the small experts of skewed routing.
inline constexpr auto kMxfp4Tiles = join(
    kFourBitTiles,
    std::array{
        TileShape{.row_blocks = 4, .tokens = 80, .warp_atoms = 4, .min_blocks = 2, .copies = Copies::kMidway},
        TileShape{.row_blocks = 4,
                  .tokens = 80,
                  .warp_atoms = 4,
                  .min_blocks = 2,
                  .copies = Copies::kMidway,
                  .most_tiles = 4}});

// An A100's SM would hold only one CTA of the last small tile, so one of 40 tokens takes its place. 144
// tokens suit experts that have about 128.
inline constexpr std::array kFp8Tiles{
    kSmallTiles[0],
    kSmallTiles[1],
    kSmallTiles[2],
    TileShape{.row_blocks = 2, .tokens = 40, .min_blocks = 3},
    TileShape{.row_blocks = 2, .tokens = 64, .stages = 3, .min_blocks = 3, .can_split = true},
    TileShape{.row_blocks = 2,
              .tokens = 128,
              .min_blocks = 2,
              .every_width = false,
              .can_split = true,
              .copies = Copies::kMidway},
    TileShape{.row_blocks = 2, .tokens = 144, .min_blocks = 2, .copies = Copies::kMidway},
    TileShape{.row_blocks = 2, .tokens = 144, .min_blocks = 2, .copies = Copies::kMidway, .most_tiles = 4},
};

// Dequantising to fp16 takes more registers, and so does scaling the accumulators.
inline constexpr auto kF16Tiles =
    join(kSmallTiles, std::array{
                          TileShape{.row_blocks = 2, .tokens = 40, .min_blocks = 3},
                          TileShape{.row_blocks = 2, .tokens = 64, .min_blocks = 3, .can_split = true},
                      });

// So INT4 has those in bf16 too, and one that reads each token's fragments for twice the rows.
inline constexpr auto kInt4Tiles = [] {
  std::array tiles =
      join(kF16Tiles, std::array{TileShape{.row_blocks = 4, .tokens = 64, .warp_atoms = 4, .min_blocks = 2}});
  // Its packed blocks are larger than MXFP4's. With seven CTAs on an SM too, a token's experts take one wave.
  tiles[1].stages = 4;
  tiles[1].min_blocks = 7;
  return tiles;
}();

// With this tile, 4-bit experts can take a block-FP8 shared expert into their grid.
inline constexpr size_t kJointTile = 1;

// For skinny.cu, whose CTAs take one MMA atom and not a whole row block.
inline constexpr TileShape kSkinnyShape{
    .row_blocks = 1, .tokens = 8, .warp_atoms = 1, .k_warps = 16, .stages = 2, .min_blocks = 2};

// Plain bf16 needs no dequantising and has packed blocks of 8 KB, so it has tiles of its own.
inline constexpr std::array kPlainTiles{
    TileShape{.row_blocks = 1, .tokens = 8, .k_warps = 2, .min_blocks = 3},
    TileShape{.row_blocks = 1, .tokens = 16, .min_blocks = 5},
    TileShape{.row_blocks = 2, .tokens = 64, .stages = 3, .min_blocks = 3, .can_split = true},
};

inline constexpr auto kPlainBf16Tiles =
    join(kPlainTiles, std::array{TileShape{.row_blocks = 4,
                                           .tokens = 128,
                                           .stages = 3,
                                           .min_blocks = 1,
                                           .every_width = false,
                                           .can_split = true,
                                           .copies = Copies::kStaggered}});

template <billfish_format kFormat, DType kType>
inline constexpr auto kA16Tiles = [] {
  using Packed = PackedFor<kFormat>;
  constexpr size_t kWeights = size_t{kRowBlockRows} * kStepDepth;
  if constexpr (!Packed::kScaled && kType == BILLFISH_BF16) {
    return kPlainBf16Tiles;
  } else if constexpr (!Packed::kScaled) {
    return kPlainTiles;
  } else if constexpr (kType == BILLFISH_F16) {
    return kF16Tiles;
  } else if constexpr (Packed::kPromotes) {
    return kInt4Tiles;
  } else if constexpr (sizeof(Packed::codes) == kWeights) {
    return kFp8Tiles;
  } else if constexpr (sizeof(Packed::scales) <= kWeights / kMxBlock) {
    return kMxfp4Tiles;
  } else {
    return kFourBitTiles;
  }
}();

// For 8-bit activations, whose k-blocks are twice as deep.
inline constexpr std::array kA8Tiles{
    TileShape{.row_blocks = 1, .tokens = 8, .k_warps = 2, .stages = 3, .min_blocks = 4},
    TileShape{.row_blocks = 2, .tokens = 16, .stages = 3, .min_blocks = 4},
    TileShape{.row_blocks = 2, .tokens = 32, .stages = 3, .min_blocks = 3},
    TileShape{.row_blocks = 2, .tokens = 64, .stages = 3, .min_blocks = 3},
    TileShape{.row_blocks = 2, .tokens = 128, .stages = 3, .min_blocks = 2},
    TileShape{.row_blocks = 4, .tokens = 112, .stages = 3, .min_blocks = 1},
};

// The last is for GPUs whose 99 KB hold only one CTA of the one before.
inline constexpr auto kInt8Tiles = [] {
  std::array tiles = kA8Tiles;
  tiles[1].can_split = tiles[3].can_split = true;
  tiles[4].copies = Copies::kMidway;
  tiles.back() = {.row_blocks = 4, .tokens = 128, .stages = 3, .min_blocks = 1, .copies = Copies::kMidway};
  return tiles;
}();

// The same on e4m3 mma.sync. SM90 and SM100 widen e4m3 to fp16 for each MMA, which takes 64 more registers,
// so the widest tiles hold fewer tokens.
inline constexpr auto kE4m3Tiles = [] {
  std::array tiles = kA8Tiles;
  for (TileShape& shape : tiles) {
    shape.tokens = std::min(shape.tokens, 80);
    shape.min_blocks = std::min(shape.min_blocks, shape.tokens <= 16 ? 3 : 2);
  }
  return tiles;
}();

// `tile` is one of the `Dequant`'s kTiles. It is instantiated beside the definition of each `Dequant`.
template <typename Dequant>
void launch_a8_gemm(const Stream& stream, size_t tile, const GemmArguments& gemm);

// `tile` is one of kA16Tiles, as kernel_of_tile() counts them.
template <billfish_format kFormat, DType kType>
void launch_gemm(const Stream& stream, size_t tile, const GemmArguments& gemm);

// For PackedWideInt4, whose tiles are kF16Tiles in either type.
template <DType kType>
void launch_wide_int4(const Stream& stream, size_t tile, const GemmArguments& gemm);

template <billfish_format kFormat>
void launch_skinny(const Stream& stream, size_t tile, const GemmArguments& gemm);

template <billfish_format kFormat>
void launch_with_shared(const Stream& stream, const GemmArguments& routed, const GemmArguments& shared);

}  // namespace billfish::cuda::sm80
