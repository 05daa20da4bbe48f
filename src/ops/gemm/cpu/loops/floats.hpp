// Any format times fp32 inputs. A step is summed column by column and only then scaled, so no scale overflows
// a weight. A few inputs are multiplied as the weights are decoded; for more, a range is decoded first.
#pragma once

#include "formats/bf16/cpu.hpp"
#include "formats/fp8_block/cpu.hpp"
#include "formats/fp8_row/cpu.hpp"
#include "formats/int4/cpu.hpp"
#include "formats/mxfp4/cpu.hpp"
#include "formats/mxfp8/cpu.hpp"
#include "formats/nvfp4/cpu.hpp"
#include "ops/gemm/cpu/target.hpp"

namespace billfish::cpu {

// A step of any format, decoded once for many inputs.
template <typename Isa, int kColumns>
struct FloatStep : PanelStep<kColumns> {
  typename Isa::Floats places[kColumns][kVectors<Isa>];  // not yet scaled
  typename Isa::Floats scales[kVectors<Isa>];
};

template <typename Isa, int kColumns>
BILLFISH_INLINE void decode_weights(const FloatStep<Isa, kColumns>& step, int run, int place, int vector,
                                    typename Isa::Floats* to) {
  *to = step.places[run * kRunColumns + place][vector];
}

template <typename Isa, int kColumns>
BILLFISH_INLINE typename Isa::Floats decode_scales(const FloatStep<Isa, kColumns>& step, int vector) {
  return step.scales[vector];
}

template <typename Isa, typename Step>
BILLFISH_INLINE void decode_run(const Step& step, int run, int vector,
                                typename Isa::Floats (&places)[kRunColumns]) {
  BILLFISH_UNROLL
  for (int place = 0; place < kRunColumns; place += Step::kPlacesAtOnce) {
    decode_weights<Isa>(step, run, place, vector, places + place);
  }
}

template <typename Isa>
struct FloatProduct {
  using Floats = typename Isa::Floats;

  static constexpr int kDecodedColumns = 128;  // 16 KiB, which stay in the first-level cache

  // For kWidth of the panel's vectors, from `top` on.
  template <int kInputs, int kWidth, typename Step>
  BILLFISH_INLINE static void add_run(const Step& step, int run, int top, const float* const* inputs,
                                      int64_t column, Floats (&acc)[kInputs][kWidth]) {
    BILLFISH_UNROLL
    for (int first = 0; first < kRunColumns; first += Step::kPlacesAtOnce) {
      Floats decoded[kWidth][Step::kPlacesAtOnce];
      BILLFISH_UNROLL
      for (int place = 0; place < Step::kPlacesAtOnce; ++place) {
        BILLFISH_UNROLL
        for (int input = 0; input < kInputs; ++input) {
          const auto value = splat<Floats>(inputs[input][column + column_at(first + place)]);
          BILLFISH_UNROLL
          for (int vector = 0; vector < kWidth; ++vector) {
            if (input == 0 && place == 0)
              decode_weights<Isa>(step, run, first, top + vector, decoded[vector]);
            acc[input][vector] = Isa::multiply_add(decoded[vector][place], value, acc[input][vector]);
          }
        }
      }
    }
  }

  // Every path multiplies here, so an input's bits do not depend on how many others there are. A single input
  // takes all the panel's vectors at once, to hide the latency of the FMAs.
  template <int kInputs, typename Step>
  [[gnu::noinline]] static void add_steps(std::span<const Step> steps, const uint8_t* ahead,
                                          const float* const* inputs, int64_t column, PanelValues* acc) {
    constexpr int kWidth = kInputs == 1 ? kVectors<Isa> : Isa::kFloatVectors;
    constexpr int kRuns = Step::kColumns / kRunColumns;
    constexpr int kRunBytes = sizeof(Step) * kWidth / (kRuns * kVectors<Isa>);
    for (const Step& step : steps) {
#pragma GCC unroll 1
      for (int top = 0; top < kVectors<Isa>; top += kWidth) {
        Floats unscaled[kInputs][kWidth];
        BILLFISH_UNROLL
        for (int sum = 0; sum < kInputs * kWidth; ++sum) unscaled[sum % kInputs][sum / kInputs] = Floats{};
#pragma GCC unroll 1
        for (int run = 0; run < kRuns; ++run) {
          if constexpr (!std::is_same_v<Step, FloatStep<Isa, Step::kColumns>>) {
            prefetch<kRunBytes>(ahead);
            ahead += kRunBytes;
          }
          add_run(step, run, top, inputs, column + run * kRunColumns, unscaled);
        }
        BILLFISH_UNROLL
        for (int vector = 0; vector < kWidth; ++vector) {
          const Floats scales = decode_scales<Isa>(step, top + vector);
          BILLFISH_UNROLL
          for (int input = 0; input < kInputs; ++input) {
            float* sum = acc[input].data() + (top + vector) * kLanes<Isa>;
            store(Isa::multiply_add(unscaled[input][vector], scales, load<Floats>(sum)), sum);
          }
        }
      }
      column += Step::kColumns;
      asm volatile("" : : : "memory");  // or the compiler moves `acc` to the stack and back
    }
  }

  // For the first kInputs of `count` inputs, or all if there are fewer.
  template <int kInputs, typename Step>
  static void add_some(std::span<const Step> steps, const uint8_t* ahead, const float* const* inputs,
                       int count, int64_t column, PanelValues* acc) {
    if constexpr (kInputs > 1) {
      if (count < kInputs) return add_some<kInputs - 1>(steps, ahead, inputs, count, column, acc);
    }
    add_steps<kInputs>(steps, ahead, inputs, column, acc);
  }

  template <typename Step>
  BILLFISH_INLINE static void decode(const Step& step, FloatStep<Isa, Step::kColumns>& decoded) {
#pragma GCC unroll 1
    for (int vector = 0; vector < kVectors<Isa>; ++vector) {
      for (int run = 0; run < Step::kColumns / kRunColumns; ++run) {
        Floats places[kRunColumns];
        decode_run<Isa>(step, run, vector, places);
        BILLFISH_UNROLL
        for (int place = 0; place < kRunColumns; ++place) {
          decoded.places[run * kRunColumns + place][vector] = places[place];
        }
      }
      decoded.scales[vector] = decode_scales<Isa>(step, vector);
    }
  }

  template <typename Step>
  static void multiply_steps(const StepRange& range, const float* const* inputs, int count,
                             PanelValues* acc) {
    const std::span steps(reinterpret_cast<const Step*>(range.steps), range.count);
    if (count <= Isa::kDecodingInputs) {
      return add_some<Isa::kDecodingInputs>(steps, range.ahead, inputs, count, range.first_column, acc);
    }
    using Decoded = FloatStep<Isa, Step::kColumns>;
    constexpr size_t kSteps = kDecodedColumns / Step::kColumns;
    Decoded decoded[kSteps];
    for (size_t first = 0; first < steps.size(); first += kSteps) {
      const size_t taken = std::min(kSteps, steps.size() - first);
      for (size_t step = 0; step < taken; ++step) {
        prefetch<sizeof(Step)>(range.ahead + (first + step) * sizeof(Step));
        decode(steps[first + step], decoded[step]);
      }
      for (int input = 0; input < count; input += Isa::kFloatInputs) {
        add_some<Isa::kFloatInputs, Decoded>({decoded, taken}, nullptr, inputs + input, count - input,
                                             range.first_column + first * Step::kColumns, acc + input);
      }
    }
  }

  static void multiply(const StepRange& range, const float* const* inputs, int count, PanelValues* acc) {
    with_step_type(range.format, [&]<typename Step>() { multiply_steps<Step>(range, inputs, count, acc); });
  }
};

}  // namespace billfish::cpu
