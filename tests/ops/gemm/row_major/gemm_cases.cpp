// billfish_gemm beside a float64 statement of its formula.
#include <functional>
#include <map>
#include <thread>

#include "ops/gemm/row_major/sm80/tiles.hpp"
#include "ops/gemm/row_major/sm90/tiles.hpp"
#include "support/direct_rig.hpp"

namespace billfish::testing {
namespace {

struct Kind {
  billfish_encoding encoding;
  DType scales_dtype = BILLFISH_F32;
  bool scales_by_column = false;
};

constexpr Kind kPlainRows{{BILLFISH_PLAIN_BF16}};
constexpr Kind kTokenRows{{BILLFISH_FP8_BLOCK, 1, 128}, BILLFISH_F32, true};
constexpr Kind kPackedRows{{BILLFISH_FP8_BLOCK, 1, 128}, BILLFISH_E8M0, true};
constexpr Kind kFinePacked{{BILLFISH_FP8_BLOCK, 1, 32}, BILLFISH_E8M0, true};
constexpr Kind kBlockRows{{BILLFISH_FP8_BLOCK, 128, 128}};
constexpr Kind kPackedBlocks{{BILLFISH_FP8_BLOCK, 32, 128}, BILLFISH_E8M0};
constexpr Kind kMxRows{{BILLFISH_MXFP4, 1, 32}, BILLFISH_E8M0};

constexpr std::pair<Kind, Kind> kUsualPairs[] = {
    {kTokenRows, kBlockRows}, {kPackedRows, kMxRows}, {kPlainRows, kPlainRows}};
constexpr std::pair<Kind, Kind> kFinePair{kFinePacked, kMxRows};
constexpr std::array kPairsWithFine{kUsualPairs[0], kUsualPairs[1], kUsualPairs[2], kFinePair};

// Stacked matrices on the host. Whatever lies between their rows, or past their scales, is NaN.
struct Matrices {
  [[nodiscard]] int64_t value_bits() const {
    return kind.encoding.format == BILLFISH_MXFP4 ? 4 : (kind.encoding.format == BILLFISH_FP8_BLOCK ? 8 : 16);
  }

  [[nodiscard]] uint8_t* scale_at(int64_t group, int64_t row, int64_t column) {
    const int64_t block = column / kind.encoding.block_k;
    const int64_t in_word = kind.scales_dtype == BILLFISH_E8M0 ? 4 : 1;
    return &scales.at(group * layout.scales_group_stride +
                      row / kind.encoding.block_rows * layout.scales_row_stride +
                      block / in_word * layout.scales_word_stride + block % in_word);
  }

  [[nodiscard]] uint8_t* row_at(int64_t group, int64_t row) {
    return values.data() + group * layout.group_stride + row * layout.stride;
  }

  [[nodiscard]] std::vector<double> decoded(int64_t group, int64_t row, int64_t k) {
    const uint8_t* bytes = row_at(group, row);
    std::vector<double> result(k);
    for (int64_t column = 0; column < k; ++column) {
      if (value_bits() == 16) {
        result[column] = reference::element_value(bytes, BILLFISH_BF16, column);
        continue;
      }
      const double value = value_bits() == 8
                               ? reference::e4m3_value(bytes[column])
                               : reference::e2m1_value(bytes[column / 2] >> column % 2 * 4 & 15);
      result[column] = value * reference::element_value(scale_at(group, row, column), kind.scales_dtype, 0);
    }
    return result;
  }

  Kind kind;
  billfish_operand layout{};
  Bytes values;
  Bytes scales;
};

struct Problem {
  std::pair<Kind, Kind> kinds;
  billfish_gemm_call call;
  std::vector<int32_t> layout;
  std::vector<int> row_groups;  // for all stacks; -1 is padding, and -2 a gap that is zeroed
  int64_t gap = 0;              // after each row of every buffer, in units of its alignment
  bool interleaved = false;     // the groups' rows, in the input and the output
  bool adds = false;
  bool exact = false;
  bool may_give_nan = false;
  bool by_accuracy_rule = false;  // which judges the whole output, and not each element
  bool on_new_thread = false;
  std::function<void(Matrices& input, Matrices& weights)> change;
};

class DirectGemm : public DirectTest {
 protected:
  void check(Problem problem) {
    billfish_gemm_call& call = problem.call;
    call.output_dtype = or_bf16(call.output_dtype);
    SCOPED_TRACE(::testing::Message() << call.m << " x " << call.n << " x " << call.k << " in format "
                                      << problem.kinds.second.encoding.format);
    const int groups = std::max(call.groups, 1);
    const int stacks = call.grouping == BILLFISH_GROUPS_STACKED ? groups : 1;
    Matrices input = random_matrices(problem.kinds.first, stacks, call.m, problem, problem.interleaved);
    Matrices weights = random_matrices(problem.kinds.second, groups, call.n, problem, false);
    if (problem.change) problem.change(input, weights);
    const bool taken = takes(problem);

    const int64_t row = call.n + problem.gap;
    const int64_t row_step = problem.interleaved ? stacks * row : row;
    const int64_t group_step = problem.interleaved ? row : call.m * row;
    ExpectedOutput expected(call.output_dtype, stacks * call.m * row + 8);
    Bytes initial = expected.blank();
    std::vector<std::vector<double>> decoded(groups * call.n);
    Products own_products;
    const bool shares = call.m * call.n * call.k > 1 << 24 && !problem.change;
    Products& products = shares ? shared_products(problem) : own_products;
    std::vector<std::pair<int64_t, double>> sums;  // with their places in the output
    size_t next = 0;
    for (int64_t number = 0; taken && number < stacks * call.m; ++number) {
      const int64_t stack = number / call.m;
      const int64_t group = problem.row_groups.empty() ? stack : problem.row_groups[number];
      if (group == -1) continue;
      const std::vector<double> token = input.decoded(stack, number % call.m, call.k);
      for (int64_t feature = 0; feature < call.n; ++feature) {
        const int64_t index = stack * group_step + number % call.m * row_step + feature;
        expected.set(index, 0);
        if (group < 0) continue;
        const int addend = problem.adds ? random_below(64) - 32 : 0;
        if (problem.adds) store_float(initial.data(), call.output_dtype, index, static_cast<float>(addend));
        if (next == products.size()) {
          std::vector<double>& weight = decoded[group * call.n + feature];
          if (weight.empty()) weight = weights.decoded(group, feature, call.k);
          products.push_back(product_of(token, weight));
        }
        const auto [sum, norm] = products[next++];
        expected.set(index, sum + addend, problem.exact ? 0 : norm * tolerance(problem.kinds.first));
        if (problem.may_give_nan || problem.by_accuracy_rule) sums.emplace_back(index, sum);
      }
    }

    const Buffer& output = place(initial);
    call.output = output.data();
    call.addend = problem.adds ? output.data() : nullptr;
    call.output_stride = row_step * dtype_bytes(call.output_dtype);
    call.output_group_stride = group_step * dtype_bytes(call.output_dtype);
    if (!problem.layout.empty()) call.layout = place(problem.layout).data<int32_t>();
    run(call, placed(input), placed(weights), taken ? BILLFISH_OK : BILLFISH_UNSUPPORTED,
        problem.on_new_thread);
    const Bytes actual = output.to_host<uint8_t>();
    if (problem.by_accuracy_rule) return expect_accuracy_rule(actual, sums);
    for (const auto& [index, sum] : sums) {
      if (std::isnan(reference::element_value(actual.data(), call.output_dtype, index)))
        expected.set(index, NAN);
    }
    expected.check(actual);
  }

  // Makes every input positive, and one weight in `one_in`. With 0, weights and inputs share a
  // pattern of signs.
  void check_correlated_signs(const std::pair<Kind, Kind>& kinds, int m, int n, int k, int one_in) {
    SCOPED_TRACE(::testing::Message() << "one in " << one_in);
    const auto change = [&](Matrices& input, Matrices& weights) {
      for (Matrices* matrices : {&input, &weights}) {
        const int64_t bits = matrices->value_bits();
        for (int64_t index = 0; index < std::ssize(matrices->values) * 8 / bits; ++index) {
          if (matrices == &weights && one_in > 1 && random_below(one_in) != 0) continue;
          const int sign = 1 << (index * bits % 8 + bits - 1);
          uint8_t& byte = matrices->values[index * bits / 8];
          byte = one_in == 0 && index % k % 7 < 3 ? byte | sign : byte & ~sign;
        }
      }
      // Small products then lie beside large sums.
      for (size_t i = 0; weights.value_bits() == 4 && i < weights.scales.size(); ++i)
        weights.scales[i] = 120 + random_below(8);
    };
    check({.kinds = kinds, .call = {.m = m, .n = n, .k = k}, .by_accuracy_rule = true, .change = change});
  }

 private:
  // The input is e4m3 already, so all the error of DeepSeek-V4's arithmetic is the rounding of its output.
  static void expect_accuracy_rule(const Bytes& output, const std::vector<std::pair<int64_t, double>>& sums) {
    double error = 0;
    double reference_error = 0;
    for (const auto& [index, sum] : sums) {
      error += std::pow(reference::element_value(output.data(), BILLFISH_BF16, index) - sum, 2);
      reference_error += std::pow(reference::round_to_bf16(sum) - sum, 2);
    }
    EXPECT_LE(std::sqrt(error), 1.15 * std::sqrt(reference_error));
  }

  // What a backend does not take, it must refuse with nothing written.
  static bool takes(const Problem& problem) {
    if (!on_wgmma()) return true;
    const std::string_view name = GetParam();
    const auto& [input, weights] = problem.kinds;
    const auto [format, rows, columns] = weights.encoding;
    if (problem.call.k == 0 || (name != "sm90" && name.starts_with("sm90/mx") != (format == BILLFISH_MXFP4)))
      return false;
    if (format == BILLFISH_MXFP4) return weights.scales_dtype == BILLFISH_E8M0 && columns == 32;
    return format == BILLFISH_FP8_BLOCK && rows % 32 == 0 && columns == 128 && input.encoding.block_k == 128;
  }

  // Of the norm of the products that are summed.
  static double tolerance(const Kind& input) {
    // Each of 128 products is cut to 14 bits of a partial sum that may be several times their norm.
    if (on_wgmma()) return 0x1p-8;
    // Each input may be off by half a step of bf16, at random, unless its scales are powers of two.
    return input.encoding.format == BILLFISH_FP8_BLOCK && input.scales_dtype == BILLFISH_F32 ? 0x1.8p-7
                                                                                             : 0x1p-15;
  }

  // Each sum, and the norm of its products.
  using Products = std::vector<std::pair<double, double>>;

  // A case draws the same values on every backend, and the large ones take seconds to multiply.
  static Products& shared_products(const Problem& problem) {
    static std::map<std::array<int64_t, 4>, Products> known;
    return known[{problem.call.m, problem.call.n, problem.call.k, problem.kinds.second.encoding.format}];
  }

  static std::pair<double, double> product_of(const std::vector<double>& token,
                                              const std::vector<double>& weight) {
    double sum = 0;
    double squares = 0;
#pragma omp simd reduction(+ : sum, squares)
    for (size_t column = 0; column < token.size(); ++column) {
      const double product = token[column] * weight[column];
      sum += product;
      squares += product * product;
    }
    return {sum, std::sqrt(squares)};
  }

  Matrices random_matrices(const Kind& kind, int64_t groups, int64_t rows, const Problem& problem,
                           bool interleaved) {
    const int64_t k = problem.call.k;
    Matrices result{kind,
                    {.struct_size = sizeof(billfish_operand),
                     .encoding = kind.encoding,
                     .scales_dtype = kind.scales_dtype}};
    const int64_t row_bytes = k * result.value_bits() / 8;
    const int64_t pitch = row_bytes + 16 * problem.gap;
    result.layout.stride = interleaved ? groups * pitch : pitch;
    result.layout.group_stride = interleaved ? pitch : rows * pitch;
    result.values.assign(groups * rows * pitch, 0xFF);
    for (int64_t number = 0; number < groups * rows; ++number) {
      uint8_t* row = result.row_at(number / rows, number % rows);
      if (result.value_bits() == 8) std::ranges::copy(random_e4m3(k), row);
      for (int64_t i = 0; result.value_bits() == 4 && i < row_bytes; ++i) row[i] = random_below(256);
      for (int64_t i = 0; result.value_bits() == 16 && i < k; ++i)
        store_float(row, BILLFISH_BF16, i, random_normal());
    }
    if (result.value_bits() < 16) add_random_scales(result, groups, rows, k);
    return result;
  }

  void add_random_scales(Matrices& to, int64_t groups, int64_t rows, int64_t k) {
    const Kind& kind = to.kind;
    const int64_t grid_rows = ceil_div(rows, kind.encoding.block_rows);
    const int64_t words = ceil_div(k, kind.encoding.block_k * (kind.scales_dtype == BILLFISH_E8M0 ? 4 : 1));
    to.layout.scales_row_stride = 4 * (kind.scales_by_column ? 1 : words);
    to.layout.scales_word_stride = 4 * (kind.scales_by_column ? grid_rows : 1);
    to.layout.scales_group_stride = 4 * grid_rows * words;
    to.scales.assign(groups * to.layout.scales_group_stride, 0xFF);
    for (int64_t number = 0; number < groups * grid_rows; ++number) {
      for (int64_t column = 0; column < k; column += kind.encoding.block_k) {
        const bool any = kind.scales_dtype == BILLFISH_F32 && kind.encoding.format == BILLFISH_FP8_BLOCK;
        const float scale =
            std::ldexp(any ? 1 + static_cast<float>(random_below(1000)) / 999 : 1, random_below(4) - 8);
        restore_float(to.scale_at(number / grid_rows, number % grid_rows * kind.encoding.block_rows, column),
                      kind.scales_dtype, 0, scale);
      }
    }
  }

  billfish_operand placed(const Matrices& matrices) {
    billfish_operand operand = matrices.layout;
    operand.values = place(matrices.values).data();
    operand.scales = place(matrices.scales).data();
    return operand;
  }

  void run(billfish_gemm_call call, const billfish_operand& input, const billfish_operand& weights,
           billfish_status status, bool on_new_thread) {
    call.struct_size = sizeof call;
    call.device = device();
    call.backend = GetParam();
    ASSERT_EQ(billfish_gemm_workspace_bytes(&call, &input, &weights, &call.workspace_bytes), BILLFISH_OK);
    call.workspace = place(Bytes(call.workspace_bytes, 0xFF)).data();
    const auto multiply = [&] {
      ASSERT_EQ(billfish_gemm(&call, &input, &weights), status) << billfish_last_error();
    };
    on_new_thread ? std::thread(multiply).join() : multiply();
  }
};

TEST_P(DirectGemm, TakesEveryFormatAndKindOfScale) {
  constexpr Kind kFineTokens{{BILLFISH_FP8_BLOCK, 1, 32}};
  for (const auto& kinds : {kUsualPairs[0],
                            kUsualPairs[1],
                            kUsualPairs[2],
                            {kPackedRows, kPackedRows},
                            {kPackedRows, kTokenRows},
                            {kPackedRows, {{BILLFISH_FP8_BLOCK, 32, 32}}},
                            {kPackedRows, kPackedBlocks},
                            {kFinePacked, kFinePacked},
                            {kTokenRows, kMxRows},
                            {kFineTokens, kMxRows},
                            {kFinePacked, {kMxRows.encoding, BILLFISH_E8M0, true}},
                            {kFineTokens, {{BILLFISH_MXFP4, 1, 32}}},
                            {kFinePacked, {{BILLFISH_MXFP4, 1, 128}, BILLFISH_E8M0, true}}}) {
    check({kinds, {.m = 9, .n = 136, .k = 672, .output_dtype = BILLFISH_F32}});
  }
}

TEST_P(DirectGemm, TakesRaggedShapes) {
  for (const auto& kinds : kUsualPairs) {
    for (const auto [m, n, k] :
         {std::array{1, 1, 32}, {17, 35, 96}, {131, 20, 160}, {2, 260, 288}, {37, 200, 32}})
      check({kinds, {.m = m, .n = n, .k = k}});
  }
}

// Such a thread has no CUDA context yet.
TEST_P(DirectGemm, RunsOnAThreadThatHasDoneNothingElse) {
  for (const bool on_new_thread : {false, true})
    check({.kinds = kUsualPairs[0], .call = {.m = 3, .n = 8, .k = 128}, .on_new_thread = on_new_thread});
}

TEST_P(DirectGemm, TakesALongDepth) {
  for (const auto& kinds : kPairsWithFine) check({kinds, {.m = 3, .n = 8, .k = 2880}});
}

// A warp loads 32 block scales at a time, which in the narrowest tile cover 16384 k.
LABELLED_TEST_P(DirectGemm, TakesMoreBlockScalesThanAWarpHolds, "values") {
  check({{kTokenRows, kBlockRows}, {.m = 1, .n = 4, .k = 16928}});
  check({{kPackedRows, kPackedBlocks}, {.m = 9, .n = 40, .k = 4384}});
}

LABELLED_TEST_P(DirectGemm, HonoursStrides, "values") {
  for (const auto& kinds : kPairsWithFine) {
    for (const int gap : {1, 8})
      check({.kinds = kinds, .call = {.m = 5, .n = 40, .k = 160, .groups = 2}, .gap = gap});
  }
}

TEST_P(DirectGemm, TakesGroupsThatLieBetweenEachOthersRows) {
  for (const auto& kinds : kPairsWithFine)
    check({.kinds = kinds, .call = {.m = 18, .n = 16, .k = 256, .groups = 3}, .interleaved = true});
}

TEST_P(DirectGemm, AddsToItsOutput) {
  for (const DType dtype : {BILLFISH_BF16, BILLFISH_F32}) {
    for (const auto& [pair, k] : {std::pair{0, 0}, {0, 128}, {1, 128}})
      check({.kinds = kUsualPairs[pair],
             .call = {.m = 5, .n = 24, .k = k, .output_dtype = dtype},
             .adds = true});
  }
}

// The group of each row, in stacks of `rows`.
std::vector<int> groups_by_count(const std::vector<int32_t>& counts, int rows) {
  std::vector<int> row_groups(counts.size() * rows);
  for (int row = 0; row < std::ssize(row_groups); ++row)
    row_groups[row] = row % rows < counts[row / rows] ? row / rows : -1;
  return row_groups;
}

TEST_P(DirectGemm, StopsEachStackAtItsCount) {
  constexpr int kRows = 70;
  const std::vector<int32_t> counts{65, 0, 1, -3, kRows + 9};
  const std::vector<int> row_groups = groups_by_count(counts, kRows);
  for (const auto& kinds : kPairsWithFine)
    check({kinds, {.m = kRows, .n = 16, .k = 160, .groups = 5}, counts, row_groups});
}

// Enough work tiles that every CTA has several, and its pipeline runs on from one to the next.
TEST_P(DirectGemm, FindsTheRowsOfManyGroups) {
  constexpr int kGroups = 450;
  std::vector<int32_t> counts(kGroups);
  for (int group = 0; group < kGroups; ++group)
    counts[group] = group < 40 || group % 16 == 0 ? 0 : 1 + random_below(2);
  const std::vector<int> row_groups = groups_by_count(counts, 2);
  for (const auto& kinds : {kUsualPairs[0], kUsualPairs[1]})
    check({kinds, {.m = 2, .n = 8, .k = 32, .groups = kGroups}, counts, row_groups});
}

// As DeepEP delivers them: a large capacity and few rows. Some stacks have several tiles, and so do the
// weights.
TEST_P(DirectGemm, SkipsThePaddingOfMostlyEmptyStacks) {
  constexpr int kGroups = 35;
  constexpr int kRows = 200;
  std::vector<int32_t> counts(kGroups);
  for (const auto& [group, count] : {std::pair{1, 2}, {2, 129}, {3, 17}, {20, 1}, {34, 33}})
    counts[group] = count;
  const std::vector<int> row_groups = groups_by_count(counts, kRows);
  check({kUsualPairs[1], {.m = kRows, .n = 136, .k = 32, .groups = kGroups}, counts, row_groups});
  std::ranges::fill(counts, 0);
  check({kUsualPairs[1], {.m = 2, .n = 8, .k = 32, .groups = kGroups}, counts, std::vector<int>(70, -1)});
}

// Scales for each 32 come four to a word. These depths end at each place in one, and in either line of a
// stage.
TEST_P(DirectGemm, IgnoresTheBytesPastTheInputsLastScale) {
  for (int k = 288; k <= 512; k += 32) check({kFinePair, {.m = 35, .n = 8, .k = k}});
}

TEST_P(DirectGemm, TakesEveryNumberOfTokensInATile) {
  for (const auto& kinds : {kUsualPairs[1], kFinePair}) {
    for (int m = 15; m < 128; m += 16) {
      check({kinds, {.m = m, .n = 8, .k = 160}});
      check({kinds, {.m = m, .n = 24, .k = 256}});
    }
  }
}

TEST_P(DirectGemm, GivesEachRowItsOwnGroupWhereverItLies) {
  std::vector<int32_t> ids;
  for (const auto& [id, count] :
       {std::pair{2, 3}, {-1, 61}, {0, 70}, {1, 1}, {3, 2}, {INT32_MIN, 1}, {1, 9}, {-2, 2}, {2, 1}})
    ids.insert(ids.end(), count, id);
  std::vector<int> row_groups(ids.size());
  std::ranges::transform(ids, row_groups.begin(), [](int id) { return id >= 0 && id < 3 ? id : -1; });
  for (const auto& kinds : kPairsWithFine)
    check({kinds,
           {.m = std::ssize(ids), .n = 24, .k = 160, .groups = 3, .grouping = BILLFISH_GROUPS_BY_ROW},
           ids,
           row_groups});
}

// Rows of 24 outputs are whole vectors, and rows of 12 are not.
TEST_P(DirectGemm, ZeroesThePaddingRowsAmongRowIds) {
  std::vector<int32_t> ids;
  for (const auto& [id, count] : {std::pair{-1, 2}, {1, 3}, {-1, 123}, {0, 5}, {2, 1}, {-1, 135}})
    ids.insert(ids.end(), count, id);
  std::vector<int> row_groups(ids.size());
  std::ranges::transform(ids, row_groups.begin(), [](int id) { return id == 0 || id == 1 ? id : -2; });
  for (const auto& [pair, n] : {std::pair{0, 12}, {0, 24}, {1, 24}, {2, 12}, {3, 24}}) {
    check({kPairsWithFine[pair],
           {.m = std::ssize(ids),
            .n = n,
            .k = 128,
            .groups = 2,
            .grouping = BILLFISH_GROUPS_BY_ROW,
            .zero_gaps = 1},
           ids,
           row_groups});
  }
}

TEST_P(DirectGemm, StartsEachGroupAtTheMultipleAfterTheLastEnd) {
  for (const int alignment : {24, 32, 128}) {
    std::vector<int32_t> ends;
    std::vector<int> row_groups;
    for (const int count : {0, 3, 0, alignment, alignment + 2}) {
      row_groups.insert(row_groups.end(), count, static_cast<int>(ends.size()));
      ends.push_back(static_cast<int32_t>(row_groups.size()));
      row_groups.resize(round_up(row_groups.size(), alignment), alignment == 32 ? -2 : -1);
    }
    row_groups.resize(row_groups.size() + 5, -1);
    for (const auto& [pair, n] : {std::pair{0, 12}, {0, 16}, {1, 12}, {1, 16}, {2, 12}, {3, 16}}) {
      check({kPairsWithFine[pair],
             {.m = std::ssize(row_groups),
              .n = n,
              .k = 128,
              .groups = 5,
              .grouping = BILLFISH_GROUPS_BY_END,
              .row_alignment = alignment,
              .zero_gaps = alignment == 32},
             ends,
             row_groups});
    }
  }
}

// Each column of tiles zeroes some of a gap's rows. On Hopper, the last pair of blocks has only one column.
TEST_P(DirectGemm, ZeroesWholeGapsOfAWideOutput) {
  std::vector<int> row_groups(512, -1);
  std::fill_n(row_groups.begin(), 32, -2);
  row_groups[0] = 1;
  for (const auto& kinds : {kUsualPairs[0], kUsualPairs[1]}) {
    check({kinds,
           {.m = 512,
            .n = 264,
            .k = 32,
            .groups = 2,
            .grouping = BILLFISH_GROUPS_BY_END,
            .row_alignment = 32,
            .zero_gaps = 1},
           {0, 1},
           row_groups});
  }
}

// The weights ignore the large block, so a kernel that gives a line one scale must notice what that loses.
TEST_P(DirectGemm, KeepsABlockOfTheInputBesideAFarGreaterOne) {
  static constexpr int kLarge = 160;
  for (const auto& [row, distance] : {std::pair{0, 6}, {7, 11}, {35, 14}, {69, 18}, {69, 60}}) {
    check({.kinds = kFinePair,
           .call = {.m = 70, .n = 8, .k = 256, .groups = 2},
           .change = [row, distance](Matrices& input, Matrices& weights) {
             for (int feature = 0; feature < 8; ++feature)
               std::fill_n(weights.row_at(1, feature) + kLarge / 2, 16, 0);
             for (int column = 0; column < 256; column += 32)
               *input.scale_at(1, row, column) = column == kLarge ? 120 + distance : 120;
           }});
  }
}

// At its neighbour's scale, this block's largest value would be just below 1 and its other one would vanish.
TEST_P(DirectGemm, MovesNoInputByAThousandthOfItsBlocksMaximum) {
  check({.kinds = kFinePair,
         .call = {.m = 1, .n = 8, .k = 128, .output_dtype = BILLFISH_F32},
         .exact = true,
         .change = [](Matrices& input, Matrices& weights) {
           std::ranges::fill(input.values, 0);
           std::ranges::fill(input.scales, 127);
           *input.scale_at(0, 0, 32) += 8;
           input.values[0] = float_to_e4m3(240);
           input.values[2] = float_to_e4m3(0.25F);
           for (int feature = 0; feature < 8; ++feature) *weights.row_at(0, feature) = 0;
         }});
}

TEST_P(DirectGemm, TakesAnyNumberOfExpectedRows) {
  constexpr int kGroups = 600;
  constexpr int kRows = 9;
  std::vector<int32_t> counts(kGroups);
  counts[7] = kRows;
  for (const int expected : {1, INT32_MAX}) {
    check({kFinePair,
           {.m = kRows, .n = 1, .k = 128, .groups = kGroups, .expected_rows = expected},
           counts,
           groups_by_count(counts, kRows)});
  }
}

// With powers of two, and values that stay normal, one scale for a line changes nothing.
TEST_P(DirectGemm, PairsEachColumnOfAFinelyScaledInputWithItsWeight) {
  for (const DType dtype : {BILLFISH_E8M0, BILLFISH_F32}) {
    check({.kinds = {{kFinePacked.encoding, dtype}, kMxRows},
           .call = {.m = 160, .n = 8, .k = 160, .output_dtype = BILLFISH_F32},
           .exact = true,
           .change = [dtype](Matrices& input, Matrices& /*weights*/) {
             std::ranges::fill(input.values, 0);
             for (int row = 0; row < 160; ++row) {
               input.row_at(0, row)[row] = float_to_e4m3(-240);
               for (int block = 0; block < 5; ++block)
                 restore_float(input.scale_at(0, row, 32 * block), dtype, 0,
                               std::ldexp(1.0F, (row + 3 * block) % 8));
             }
           }});
  }
}

// With one-hot tokens, each output is one decoded weight.
void make_one_hot(Matrices& input, int64_t rows, int64_t k) {
  std::ranges::fill(input.values, 0);
  std::ranges::fill(input.scales, 127);
  for (int64_t row = 0; row < rows; ++row) input.row_at(0, row)[row % k] = float_to_e4m3(1);
}

LABELLED_TEST_P(DirectGemm, DecodesEveryCodeInEveryColumn, "values") {
  for (const Kind& kind : {kPackedRows, kPackedBlocks, kMxRows}) {
    check({.kinds = {kPackedRows, kind},
           .call = {.m = 64, .n = 256, .k = 64, .output_dtype = BILLFISH_F32},
           .exact = true,
           .change = [](Matrices& input, Matrices& weights) {
             make_one_hot(input, 64, 64);
             for (int64_t i = 0; i < std::ssize(weights.values); ++i) {
               const auto byte =
                   static_cast<uint8_t>(i / weights.layout.stride + i % weights.layout.stride * 37);
               weights.values[i] = weights.value_bits() == 8 && e4m3_is_nan(byte) ? 0 : byte;
             }
           }});
  }
}

LABELLED_TEST_P(DirectGemm, DecodesEveryInputCode, "values") {
  check({.kinds = {kPackedRows, kPackedBlocks},
         .call = {.m = 256, .n = 32, .k = 32, .output_dtype = BILLFISH_F32},
         .exact = true,
         .change = [](Matrices& input, Matrices& weights) {
           make_one_hot(weights, 32, 32);
           std::ranges::fill(input.values, 0);
           for (int row = 0; row < 256; ++row) input.row_at(0, row)[row % 32] = row;
         }});
}

LABELLED_TEST_P(DirectGemm, HonoursExtremeScales, "values") {
  for (const Kind& kind : {kPackedRows, kPackedBlocks, kMxRows}) {
    check({.kinds = {kPackedRows, kind},
           .call = {.m = 2, .n = 192, .k = 32, .output_dtype = BILLFISH_F32},
           .exact = true,
           .change = [](Matrices& input, Matrices& weights) {
             make_one_hot(input, 2, 32);
             std::ranges::fill(weights.values, weights.value_bits() == 8 ? float_to_e4m3(1) : 0x22);
             int block = 0;
             for (const int byte : {0, 1, 127, 134, 254, 255}) *weights.scale_at(0, 32 * block++, 0) = byte;
           }});
  }
}

TEST_P(DirectGemm, GivesNoNanForInputScalesFarFromOne) {
  for (const Kind& kind : {kPackedBlocks, kMxRows}) {
    check({.kinds = {kPackedRows, kind},
           .call = {.m = 2, .n = 8, .k = 32, .output_dtype = BILLFISH_F32},
           .exact = true,
           .change = [](Matrices& input, Matrices& /*weights*/) {
             make_one_hot(input, 2, 32);
             *input.scale_at(0, 0, 0) = 127 - 100;
             *input.scale_at(0, 1, 0) = 127 + 90;
           }});
  }
}

uint8_t e2m1_code(float value) {
  uint8_t code = 0;
  while (reference::e2m1_value(code) != value) ++code;
  return code;
}

// One product, whose two scales are both far from 1.
Problem one_product(const std::pair<Kind, Kind>& kinds, float input, int input_exponent, float weight,
                    int weight_exponent) {
  return {.kinds = kinds,
          .call = {.m = 11, .n = 40, .k = 32, .output_dtype = BILLFISH_F32},
          .exact = true,
          .change = [=](Matrices& inputs, Matrices& weights) {
            std::ranges::fill(inputs.values, 0);
            std::ranges::fill(weights.values, 0);
            inputs.row_at(0, 9)[0] = float_to_e4m3(input);
            weights.row_at(0, 37)[0] = weights.value_bits() == 8 ? float_to_e4m3(weight) : e2m1_code(weight);
            restore_float(inputs.scale_at(0, 9, 0), inputs.kind.scales_dtype, 0,
                          std::ldexp(1.0F, input_exponent));
            restore_float(weights.scale_at(0, 37, 0), weights.kind.scales_dtype, 0,
                          std::ldexp(1.0F, weight_exponent));
          }};
}

TEST_P(DirectGemm, IsRightOrNanWhereASumOverflowsOnTheWay) {
  for (Problem problem :
       {one_product(kUsualPairs[1], 256, 119, 6, -119), one_product(kFinePair, -256, 119, 6, -119),
        one_product(kUsualPairs[0], 0x1p-6F, 70, -0x1p-6F, 65)}) {
    problem.may_give_nan = on_wgmma();
    check(problem);
  }
}

TEST_P(DirectGemm, KeepsATinyInputThatMeetsAHugeWeight) {
  check(one_product(kUsualPairs[1], 2, -127, 1.5F, 120));
  // The other backends round the input to bf16, which cannot hold this one.
  if (on_wgmma()) check(one_product({kTokenRows, kMxRows}, 0x1.2p-6F, -145, 1, 120));
}

// Its bits are those of the other scale, less a multiple of 2^23.
TEST_P(DirectGemm, TakesAnInputScaleOfZeroBesideATinyOne) {
  check({.kinds = {{kFinePacked.encoding}, kMxRows},
         .call = {.m = 1, .n = 8, .k = 128, .output_dtype = BILLFISH_F32},
         .exact = true,
         .change = [](Matrices& input, Matrices& weights) {
           std::ranges::fill(input.values, 0);
           std::ranges::fill(weights.scales, 127 + 20);
           input.values[0] = input.values[32] = float_to_e4m3(256);
           for (int column = 0; column < 128; column += 32)
             restore_float(input.scale_at(0, 0, column), BILLFISH_F32, 0, column == 0 ? 0 : 0x1p-120F);
         }});
}

// An FP8 tensor core cuts products towards zero, which adds up where they have one sign.
TEST_P(DirectGemm, KeepsTheAccuracyRuleOnOneSignedWeights) {
  for (const auto& kinds : {kUsualPairs[0], kUsualPairs[1], kFinePair})
    check_correlated_signs(kinds, 19, 40, 1280, 1);
}

LABELLED_TEST_P(DirectGemm, KeepsTheAccuracyRuleOnCorrelatedSignsAtLargeDepth, label::large()) {
  const bool cpu = device_.kind == BILLFISH_CPU;
  for (const auto& kinds : {kUsualPairs[0], kUsualPairs[1], kFinePair}) {
    for (const int one_in : {0, 1, 2, 3, 8})
      check_correlated_signs(kinds, cpu ? 4 : 20, cpu ? 64 : 256, 16384, one_in);
  }
  // On Hopper, pairs of blocks share these tokens.
  if (!cpu) check_correlated_signs(kUsualPairs[0], 530, 328, 1024, 1);
}

// A kernel that fuses weight scales must notice the one that does not fit, early or late in its row.
TEST_P(DirectGemm, HonoursAScaleAtAnyDistanceFromTheRestOfItsRow) {
  static constexpr int kDistances[] = {-120, -15, -12, -9, -8, -7, 3, 4, 5, 11, 12, 16, 120};
  for (const int column : {32, 608}) {
    check({.kinds = {kPackedRows, kMxRows},
           .call = {.m = 9, .n = 32 * std::ssize(kDistances), .k = 640},
           .exact = true,
           .change = [column](Matrices& input, Matrices& weights) {
             make_one_hot(input, 1, 1);
             for (int row = 1; row < 9; ++row) input.row_at(0, row)[column + 3 * row] = float_to_e4m3(1);
             std::ranges::fill(weights.scales, 127);
             for (int i = 0; i < std::ssize(kDistances); ++i)
               *weights.scale_at(0, 34 * i, column) += kDistances[i];
           }});
  }
}

LABELLED_TEST_P(DirectGemm, KeepsANanInItsRowOrItsColumn, "values") {
  for (const auto& kinds : {kUsualPairs[0], kUsualPairs[1], kFinePair}) {
    check({.kinds = kinds,
           .call = {.m = 11, .n = 70, .k = 288},
           .change = [](Matrices& input, Matrices& weights) {
             input.row_at(0, 9)[257] = 0x7F;
             weights.row_at(0, 1)[3] = 0xFF;
             weights.row_at(0, 66)[100] = 0x7F;
             if (weights.value_bits() == 4) *weights.scale_at(0, 40, 256) = 0xFF;
             if (input.kind.scales_dtype == BILLFISH_E8M0) *input.scale_at(0, 4, 256) = 0xFF;
           }});
  }
}

// On Hopper, pairs of blocks share these tokens. The columns of tiles are odd in number, and k wraps every
// pipeline.
LABELLED_TEST_P(DirectGemm, TakesALargeBatch, label::large()) {
  check({kUsualPairs[0], {.m = 530, .n = 136 + 192, .k = 1408}});
  std::vector<int32_t> ids(640, -1);
  std::fill_n(ids.begin(), 300, 1);
  std::fill_n(ids.begin() + 384, 20, 0);
  for (const auto& kinds : {kUsualPairs[0], kUsualPairs[1]})
    check(
        {kinds, {.m = 640, .n = 264, .k = 1408, .groups = 2, .grouping = BILLFISH_GROUPS_BY_ROW}, ids, ids});
}

LABELLED_TEST_P(DirectGemm, TakesLargeShapesOfV4Flash, label::large()) {
  if (device_.kind == BILLFISH_CPU) return check({kUsualPairs[1], {.m = 33, .n = 512, .k = 4096}});
  check({kUsualPairs[0], {.m = 600, .n = 1024, .k = 4096}});
  check({.kinds = kUsualPairs[0], .call = {.m = 33, .n = 1024, .k = 4096, .groups = 8}, .interleaved = true});
  check({kUsualPairs[1], {.m = 130, .n = 4096, .k = 2048, .groups = 2}});
  check({kFinePair, {.m = 200, .n = 1024, .k = 4096}});
}

std::vector<const char*> gemm_backends() {
  std::vector<const char*> names{"cpu", "sm80", "sm90"};
  for (const auto& tile : cuda::sm90::row_major::kFp8Tiles) names.push_back(tile.name);
  for (const auto& tile : cuda::sm90::row_major::kMxfp4Tiles) names.push_back(tile.name);
  for (const auto& name : cuda::row_major::kTileNames) names.push_back(name.data());
  return names;
}

BILLFISH_RUN_ON(DirectGemm, gemm_backends());

}  // namespace
}  // namespace billfish::testing
