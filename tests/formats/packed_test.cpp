// The bit tricks of prepared weights against the formats' definitions, and what the layout costs.
#include "formats/packed.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "bench/models.hpp"
#include "formats/reference.hpp"
#include "select/backend.hpp"

namespace billfish::cuda {
namespace {

using reference::bf16_value;

TEST(PackedBlocks, GiveALaneFourConsecutiveRowsAndEachRowOnce) {
  std::set<int> rows;
  for (int atom = 0; atom < kRowBlockAtoms; atom += 2) {
    for (int g = 0; g < 8; ++g) {
      for (int i = 0; i < 4; ++i) {
        const int row = row_block_row(atom + i / 2, g, i % 2);
        EXPECT_EQ(row, row_block_row(atom, g, 0) + i);
        rows.insert(row);
      }
    }
  }
  EXPECT_EQ(rows.size(), kRowBlockRows);
  EXPECT_EQ(*rows.begin(), 0);
  EXPECT_EQ(*rows.rbegin(), kRowBlockRows - 1);
}

// All 2^32 words would be slow, and the halves of a word hold the same four fields. So the four low codes
// take every value, and so do the four high ones, beside changing neighbours.
TEST(PackedBlocks, UnpackEveryFourCodesThatShareBits) {
  for (uint32_t low = 0; low < 1 << 16; ++low) {
    for (const uint32_t high : {0U, 0xFFFFU, low * 40503 & 0xFFFF}) {
      uint32_t bytes[4];
      for (int i = 0; i < 4; ++i) bytes[i] = (low >> 4 * i & 0xF) | (high >> 4 * i & 0xF) << 4;
      uint32_t pairs[4];
      unpack_e2m1(pack_e2m1(bytes), pairs);
      for (int i = 0; i < 8; ++i) {
        const uint32_t code = bytes[i / 2] >> i % 2 * 4 & 0xF;
        const double value = bf16_value(pairs[i / 2] >> i % 2 * 16 & 0xFFFF) * 0x1p126;
        ASSERT_TRUE(value == reference::e2m1_value(code) && std::signbit(value) == (code >= 8))
            << "code " << i << " of " << std::hex << low << " and " << high << " gives " << value;
      }
    }
  }
}

TEST(PackedBlocks, KeepFourMultipliersApart) {
  for (uint32_t exponent = 0; exponent < 256; ++exponent) {
    const uint32_t exponents[2][2] = {{exponent, 255 - exponent}, {exponent * 7 % 256, exponent ^ 0x55}};
    for (int block = 0; block < 2; ++block) {
      ASSERT_EQ(unpack_scales(pack_scales(exponents), block),
                exponents[block][0] << 7 | exponents[block][1] << 23);
    }
  }
}

template <typename Multipliers>
void expect_exact_multipliers(double placed_unit) {
  for (int largest = 0; largest < kE8m0Nan; ++largest) {
    const int shift = Multipliers::row_shift(largest);
    for (int scale = shift == 0 ? 0 : largest - Multipliers::kMaxShiftedSpread; scale <= largest; ++scale) {
      const uint32_t exponent = Multipliers::exponent(scale, shift);
      ASSERT_LT(exponent, 255) << scale << " under " << largest;
      ASSERT_EQ(placed_unit * bf16_value(exponent << 7) * row_factor(shift, false),
                reference::e8m0_value(scale))
          << scale << " under " << largest;
    }
  }
}

TEST(PackedBlocks, ApplyEveryAcceptedScaleExactly) {
  expect_exact_multipliers<PackedMxfp4::Multipliers>(0x1p-126);
  expect_exact_multipliers<PackedMxfp8::Multipliers>(0x1p-120);
}

TEST(PackedBlocks, FuseIntoNormalE4m3AndBackExactly) {
  for (int offset = 0; offset <= kMaxFusedOffset; ++offset) {
    for (int code = 1; code < 8; ++code) {
      const double fused = std::ldexp(reference::e2m1_value(code), offset - 5);
      EXPECT_GE(fused, 0x1p-6);
      EXPECT_EQ(reference::round_to_e4m3(fused), fused);
      for (int shift = 0; shift + kMaxFusedOffset < kE8m0Nan; ++shift) {
        ASSERT_EQ(fused * row_factor(shift, true),
                  reference::e2m1_value(code) * reference::e8m0_value(shift + offset));
      }
    }
  }
}

// Four codes' signs are the top bits of the word's bytes, and the next four's are after a shift by four.
TEST(PackedBlocks, FuseEveryCodeInEveryPlace) {
  for (int place = 0; place < 8; ++place) {
    for (uint32_t code = 0; code < 16; ++code) {
      const uint32_t word = fuse_e2m1(code << 4 * place);
      const uint64_t signs = (word & 0x80808080U) | uint64_t{word << 4 & 0x80808080U} << 32;
      EXPECT_EQ(word & 0x77777777U, (code & 7) << 4 * place);
      EXPECT_EQ(signs, uint64_t{code >> 3} << (8 * place + 7));
    }
  }
}

// An FP8 MMA's lane q takes k from 4 * q and from 16 + 4 * q, four at a time, and a packed block is two MMAs.
TEST(PackedBlocks, PutActivationsWhereTheirFusedWeightsAre) {
  for (int column = 0; column < 5 * kStepDepth; ++column) {
    const int q = column % kStepDepth / 16;
    const int held = column % 16;
    const int position = column / kStepDepth * kStepDepth + held / 4 * 16 + 4 * q + held % 4;
    ASSERT_EQ(fused_position(column), position);
    ASSERT_EQ(fused_position(position), column);
  }
}

TEST(PackedBlocks, LayoutsHoldEveryPartAlignedAndApart) {
  for (const FormatInfo& format : kFormats) {
    const Encoding encoding = format.usual_encoding();
    for (const auto& [features, k] : {std::pair<int64_t, int64_t>{1, 32}, {33, 96}, {1 << 20, 1 << 20}}) {
      for (const bool gated_with_bias : {false, true}) {
        const PackedLayout layout = packed_layout({encoding, features, k, gated_with_bias, gated_with_bias});
        const size_t rows = round_up(features * (gated_with_bias ? 2 : 1), kRowBlockRows);
        EXPECT_GE(layout.shifts_offset,
                  rows * value_row_bytes(encoding, round_up(k, kStepDepth)) + (has_scales(encoding) ? 1 : 0));
        EXPECT_GE(layout.bias_offset, layout.shifts_offset + rows);
        EXPECT_GE(layout.trailer_offset, layout.bias_offset + (gated_with_bias ? rows * sizeof(float) : 0));
        EXPECT_GE(layout.bytes, layout.trailer_offset + sizeof(Trailer));
        EXPECT_EQ((layout.shifts_offset | layout.bias_offset | layout.trailer_offset) % 16, 0);
        EXPECT_EQ(layout.bytes % kBufferAlignment, 0);
      }
    }
  }
}

// With the format's usual scales, and the narrowest biases that any checkpoint has.
int64_t published_bytes(const Projection& projection) {
  const auto& [encoding, features, k, gated, bias] = projection;
  const int64_t scales = scale_rows(encoding, features) * scale_columns(encoding, k) *
                         dtype_bytes(format_info(encoding).scales[0]);
  return (gated ? 2 : 1) * (features * value_row_bytes(encoding, k) + scales + (bias ? features * 2 : 0));
}

TEST(PackedBlocks, TakeAtMostATwentiethMoreThanThePublishedModels) {
  for (const char* name :
       {"deepseek-v4-flash", "deepseek-v4-pro", "deepseek-v4.1-flash", "gpt-oss-20b", "gpt-oss-120b",
        "deepseek-v3", "qwen3-30b-a3b", "kimi-k2.5", "kimi-k3", "glm-5", "minimax-m2.5", "minimax-m3",
        "deepseek-v4-flash-nvfp4", "deepseek-r1-nvfp4", "qwen3-235b-a22b-nvfp4"}) {
    for (const Projection& projection : select::projections_of(cli::find_model(name).shape)) {
      EXPECT_LE(packed_layout(projection).bytes, 1.05 * published_bytes(projection))
          << name << ", [" << projection.features << ", " << projection.k << "]";
    }
  }
}

}  // namespace
}  // namespace billfish::cuda
