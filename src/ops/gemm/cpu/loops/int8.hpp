// 4-bit formats times int8 inputs. INT4's weights and doubled e2m1 ones are integers, and a block is summed
// in whatever dot() adds to: its 16 products in a 16-bit element reach at most 16 * 12 * 127. Under
// kShiftScales the scales are shifts of those sums, so a whole group stays in integers. Other scales are
// applied in fp32.
//
// Integer sums are exact, so every way through this file gives the same bits.
#pragma once

#include "ops/gemm/cpu/loops/floats.hpp"

namespace billfish::cpu {

inline constexpr int kFusedColumns = 32;   // in a step under kShiftScales
inline constexpr int kFusedBiasRatio = 8;  // fused weights are up to this much larger, and so is their bias

template <typename Isa>
struct Int8Product {
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  using Words = typename Isa::Words;
  using Bytes = typename Isa::Bytes;
  using Dots = typename Isa::Dots;

  // Only accumulators of 32 bits have the range for fused weights.
  static constexpr bool kCanFuse = sizeof(Dots{}[0]) == sizeof(int32_t);

  // Decoded weights. A quad is the four bytes of each row that one dot() multiplies.
  template <int kColumns>
  struct Block {
    Bytes quads[kColumns / 4][kVectors<Isa>];
    Words scales[kVectors<Isa>];  // multipliers under kShiftScales, and otherwise floats
  };
  using FusedGroup = Bytes[kGroupColumns / 4][kVectors<Isa>];

  template <typename Step>
  BILLFISH_INLINE static Words shifts_of(const Step& step, const uint8_t* bases, int vector) {
    return Isa::widen(step.scales + vector * kLanes<Isa>) - Isa::widen(bases + vector * kLanes<Isa>);
  }

  template <typename Step>
  BILLFISH_INLINE static Bytes quad_of(const Step& step, int quad, int vector) {
    const auto words = load<Words>(&step.codes[quad / 2][vector * kLanes<Isa>]);
    return decode_integers<Isa>(step, nibbles<Isa>(words, quad % 2));
  }

  // Three sources of a group's weights. The first inputs decode them, and may keep them for the others, which
  // hides the decoding behind multiplications.
  template <typename Step, bool kKeeps>
  struct Packed {
    static constexpr int kColumns = Step::kColumns;
    static constexpr bool kShiftScales = Step::kShiftScales;
    const Step* steps;
    const uint8_t* bases;
    const uint8_t* ahead;
    Block<kColumns>* kept;

    BILLFISH_INLINE Bytes quad(int block, int index, int vector) const {
      if (index % 2 == 0 && vector == 0) {
        constexpr int kRunBytes = sizeof(Step) * kRunColumns / kColumns;
        prefetch<kRunBytes>(ahead + block * sizeof(Step) + index / 2 * kRunBytes);
      }
      const Bytes weights = quad_of(steps[block], index, vector);
      if constexpr (kKeeps) kept[block].quads[index][vector] = weights;
      return weights;
    }
    BILLFISH_INLINE Words scales(int block, int vector) const {
      Words scales;
      if constexpr (kShiftScales) {
        scales = Isa::multiplier(shifts_of(steps[block], bases, vector));
      } else {
        scales = as<Words>(decode_scales<Isa>(steps[block], vector));
      }
      if constexpr (kKeeps) kept[block].scales[vector] = scales;
      return scales;
    }
  };

  template <typename Step>
  struct Kept {
    static constexpr int kColumns = Step::kColumns;
    static constexpr bool kShiftScales = Step::kShiftScales;
    const Block<kColumns>* blocks;

    BILLFISH_INLINE Bytes quad(int block, int index, int vector) const {
      return blocks[block].quads[index][vector];
    }
    BILLFISH_INLINE Words scales(int block, int vector) const { return blocks[block].scales[vector]; }
  };

  struct Fused {
    static constexpr int kColumns = kFusedColumns;
    const Bytes (*quads)[kVectors<Isa>];

    BILLFISH_INLINE Bytes quad(int block, int index, int vector) const {
      return quads[block * (kColumns / 4) + index][vector];
    }
  };

  // Gives each doubled weight times its scale over its row's base, plus `bias`. Blocks past `count` are zero.
  template <typename Step>
  static void fuse(const Step* steps, int count, const uint8_t* bases, uint8_t bias, FusedGroup& fused) {
    static_assert(Step::kColumns == kFusedColumns);
    constexpr int kQuads = kFusedColumns / 4;
    for (int block = 0; block < count; ++block) {
      for (int vector = 0; vector < kVectors<Isa>; ++vector) {
        // Only a block of zeros can have a larger shift. Bytes without a sign shift as whole words.
        const Words shifts = shifts_of(steps[block], bases, vector) & 3U;
        const Bytes excess = as<Bytes>(splat<Words>(0x01010101U * kDoubledLimit) << shifts) - bias;
        BILLFISH_UNROLL
        for (int quad = 0; quad < kQuads; ++quad) {
          const Bytes raised = quad_of(steps[block], quad, vector) + uint8_t{kDoubledLimit - Isa::kBias};
          fused[block * kQuads + quad][vector] = as<Bytes>(as<Words>(raised) << shifts) - excess;
        }
      }
    }
    std::memset(fused + count * kQuads, bias, sizeof fused - count * kQuads * sizeof fused[0]);
  }

  template <int kInputs, typename Source>
  BILLFISH_INLINE static void add_block(const Source& source, int block, const Int8Group* inputs,
                                        Dots (&dots)[kInputs][kVectors<Isa>]) {
    BILLFISH_UNROLL
    for (int quad = 0; quad < Source::kColumns / 4; ++quad) {
      Bytes values[kInputs];
      BILLFISH_UNROLL
      for (int input = 0; input < kInputs; ++input) {
        values[input] = as<Bytes>(
            splat<Words>(load<uint32_t>(inputs[input].values + block * Source::kColumns + 4 * quad)));
      }
      BILLFISH_UNROLL
      for (int vector = 0; vector < kVectors<Isa>; ++vector) {
        const Bytes weights = Isa::in_register(source.quad(block, quad, vector));
        BILLFISH_UNROLL
        for (int input = 0; input < kInputs; ++input) {
          dots[input][vector] = Isa::in_register(Isa::dot(dots[input][vector], weights, values[input]));
        }
      }
    }
  }

  BILLFISH_INLINE static void add_scaled(Floats total, const Int8Group& input, PanelValues& acc, int vector) {
    float* sum = acc.data() + vector * kLanes<Isa>;
    store(Isa::multiply_add(total, splat<Floats>(input.scale), load<Floats>(sum)), sum);
  }

  template <int kInputs, typename Source>
  [[gnu::noinline]] static void add_group(Source source, int blocks, const Int8Group* inputs,
                                          PanelValues* acc) {
    constexpr int kAccumulators = kInputs * kVectors<Isa>;
    constexpr bool kInIntegers = Source::kShiftScales;
    using Total = std::conditional_t<kInIntegers, Ints, Floats>;
    Total totals[kInputs][kVectors<Isa>];
    BILLFISH_UNROLL
    for (int sum = 0; sum < kAccumulators; ++sum) totals[sum % kInputs][sum / kInputs] = Total{};
#pragma GCC unroll 1
    for (int block = 0; block < blocks; ++block) {
      Dots dots[kInputs][kVectors<Isa>];
      BILLFISH_UNROLL
      for (int sum = 0; sum < kAccumulators; ++sum) {
        dots[sum % kInputs][sum / kInputs] = as<Dots>(splat<Words>(inputs[sum % kInputs].starts[block]));
      }
      add_block<kInputs>(source, block, inputs, dots);
      BILLFISH_UNROLL
      for (int vector = 0; vector < kVectors<Isa>; ++vector) {
        const Words scales = source.scales(block, vector);
        BILLFISH_UNROLL
        for (int input = 0; input < kInputs; ++input) {
          Total& total = totals[input][vector];
          if constexpr (kInIntegers) {
            total += Isa::total(dots[input][vector], scales);
          } else {
            const Ints whole = Isa::total(dots[input][vector], Isa::multiplier(Words{}));
            total = Isa::multiply_add(__builtin_convertvector(whole, Floats), as<Floats>(scales), total);
          }
        }
      }
    }
    BILLFISH_UNROLL
    for (int sum = 0; sum < kAccumulators; ++sum) {
      const int input = sum % kInputs;
      add_scaled(__builtin_convertvector(totals[input][sum / kInputs], Floats), inputs[input], acc[input],
                 sum / kInputs);
    }
  }

  // With the scales fused into the weights, the loop is nothing but dot().
  template <int kInputs>
  [[gnu::noinline]] static void add_group(Fused source, int blocks, const Int8Group* inputs,
                                          PanelValues* acc) {
    constexpr int kAccumulators = kInputs * kVectors<Isa>;
    Dots dots[kInputs][kVectors<Isa>];
    BILLFISH_UNROLL
    for (int sum = 0; sum < kAccumulators; ++sum) {
      dots[sum % kInputs][sum / kInputs] = as<Dots>(splat<Words>(inputs[sum % kInputs].fused_start));
    }
#pragma GCC unroll 1
    for (int block = 0; block < blocks; ++block) add_block<kInputs>(source, block, inputs, dots);
    BILLFISH_UNROLL
    for (int sum = 0; sum < kAccumulators; ++sum) {
      const int input = sum % kInputs;
      add_scaled(__builtin_convertvector(as<Ints>(dots[input][sum / kInputs]), Floats), inputs[input],
                 acc[input], sum / kInputs);
    }
  }

  // For the first kInputs of `count` inputs, or all if there are fewer.
  template <int kInputs, typename Source>
  BILLFISH_INLINE static void add_some(Source source, int blocks, const Int8Group* inputs, int count,
                                       PanelValues* acc) {
    if constexpr (kInputs > 1) {
      if (count < kInputs) return add_some<kInputs - 1>(source, blocks, inputs, count, acc);
    }
    add_group<kInputs>(source, blocks, inputs, acc);
  }

  template <typename Step>
  static void multiply_steps(const StepRange& range, const Int8Group* inputs, int count, PanelValues* acc) {
    constexpr int kBlocks = kGroupColumns / Step::kColumns;
    constexpr int kMost = Isa::kInt8Inputs;
    inputs += range.first_column / kGroupColumns * count;
    for (int64_t first = 0; first < range.count; first += kBlocks, inputs += count) {
      const Step* steps = reinterpret_cast<const Step*>(range.steps) + first;
      const uint8_t* ahead = range.ahead + first * sizeof(Step);
      const auto blocks = static_cast<int>(std::min<int64_t>(kBlocks, range.count - first));
      if (count <= kMost) {
        add_some<kMost>(Packed<Step, false>{steps, range.bases, ahead}, blocks, inputs, count, acc);
        continue;
      }
      if constexpr (kCanFuse && Step::kShiftScales) {
        if (range.fuses_to_bytes) {
          FusedGroup fused;
          prefetch<kBlocks * sizeof(Step)>(ahead);
          fuse(steps, blocks, range.bases, kFusedBiasRatio * Isa::kBias, fused);
          for (int input = 0; input < count; input += kMost) {
            add_some<kMost>(Fused{fused}, blocks, inputs + input, count - input, acc + input);
          }
          continue;
        }
      }
      Block<Step::kColumns> kept[kBlocks];
      add_group<kMost>(Packed<Step, true>{steps, range.bases, ahead, kept}, blocks, inputs, acc);
      for (int input = kMost; input < count; input += kMost) {
        add_some<kMost>(Kept<Step>{kept}, blocks, inputs + input, count - input, acc + input);
      }
    }
  }

  static void multiply(const StepRange& range, const Int8Group* inputs, int count, PanelValues* acc) {
    with_format(range.format, [&]<typename Format>(Format) {
      if constexpr (Format::kInfo.cpu_int8_activations)
        multiply_steps<typename Format::Step>(range, inputs, count, acc);
    });
  }
};

}  // namespace billfish::cpu
