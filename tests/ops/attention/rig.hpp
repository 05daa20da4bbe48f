// Runs billfish_sparse_attention, and compares every element of its outputs with the reference.
#pragma once

#include <cstring>
#include <numeric>

#include "formats/random_weights.hpp"
#include "ops/attention/op.hpp"
#include "support/direct_rig.hpp"

namespace billfish::testing {

using Ints = std::vector<int32_t>;

inline std::vector<const char*> attention_backends() {
  std::vector<const char*> backends{"cpu"};
  for (const cuda::attention::TileShape& tile : cuda::attention::kTiles) backends.push_back(tile.name);
  return backends;
}

// In both of these, an empty array is null.
struct KeysProblem {
  DType dtype = BILLFISH_E4M3;
  int page_entries = 1;
  int64_t pages = 0;
  int64_t page_stride = 0;
  Bytes cache;
  Ints indices, lengths, starts, table;
  int64_t table_blocks = 0;

  [[nodiscard]] uint8_t* values_of(int64_t slot) {
    return &cache[slot / page_entries * page_stride +
                  slot % page_entries * (dtype == BILLFISH_E4M3 ? 576 : 1024)];
  }
  [[nodiscard]] uint8_t* scales_of(int64_t slot) {
    return &cache[slot / page_entries * page_stride + page_entries * int64_t{576} + slot % page_entries * 8];
  }
};

struct AttentionProblem {
  int64_t rows = 1;
  int heads = 8;
  std::vector<KeysProblem> keys;
  int splits = 0;
  float scale = 0.125F;  // logits have a deviation of about 3
  std::vector<uint16_t> queries;
  std::vector<float> sinks, rotations;
  Ints sequences;
  int64_t gap = 0;  // elements after each row of queries and of the output
};

class AttentionTest : public DirectTest {
 protected:
  static constexpr uint16_t kUntouched = 0xFFFF;

  // A problem in a device's memory, in which outputs and the workspace start as NaNs.
  class Placed {
   public:
    Placed(const Device& device, const AttentionProblem& problem) : device_(device) {
      for (const KeysProblem& own : problem.keys) {
        keys.push_back({.struct_size = sizeof(billfish_keys),
                        .cache = add(own.cache),
                        .dtype = own.dtype,
                        .page_entries = own.page_entries,
                        .pages = own.pages,
                        .page_stride = own.page_stride,
                        .indices = add(own.indices),
                        .width = std::ssize(own.indices) / problem.rows,
                        .lengths = add(own.lengths),
                        .starts = add(own.starts),
                        .table = add(own.table),
                        .table_sequences = own.table.empty() ? 0 : std::ssize(own.table) / own.table_blocks,
                        .table_blocks = own.table_blocks});
      }
      const int64_t step = problem.heads * int64_t{512} + problem.gap;
      const std::vector<float> unwritten(problem.rows * problem.heads, NAN);
      call = {.struct_size = sizeof call,
              .device = {device.kind, device.index},
              .rows = problem.rows,
              .heads = problem.heads,
              .scale = problem.scale,
              .queries = add(problem.queries),
              .queries_stride = problem.gap == 0 ? 0 : 2 * step,
              .keys = keys.data(),
              .key_sources = static_cast<int32_t>(keys.size()),
              .splits = problem.splits,
              .sequences = add(problem.sequences),
              .sinks = add(problem.sinks),
              .rotations = add(problem.rotations),
              .output = add(std::vector(problem.rows * step + 8, kUntouched)),
              .output_stride = problem.gap == 0 ? 0 : 2 * step,
              .lse = add(unwritten),
              .max_logits = add(unwritten)};
      EXPECT_EQ(billfish_sparse_attention_workspace_bytes(&call, &call.workspace_bytes), BILLFISH_OK)
          << billfish_last_error();
      call.workspace = buffers_.emplace_back(device, call.workspace_bytes).data();
      // To initcheck, poison is data.
      if (call.workspace_bytes > 0 && std::getenv("BILLFISH_TEST_UNWRITTEN_WORKSPACE") == nullptr)
        buffers_.back().fill(0xFF);
    }

    // The buffer of one of the call's arrays.
    Buffer& holding(const void* array) {
      return *std::ranges::find(buffers_, array, [](const Buffer& each) { return each.data<const void>(); });
    }

    std::vector<billfish_keys> keys;
    billfish_sparse_attention_call call{};

   private:
    template <typename T>
    T* add(const std::vector<T>& contents) {
      return contents.empty() ? nullptr : buffers_.emplace_back(device_, contents).template data<T>();
    }

    Device device_;
    std::deque<Buffer> buffers_;
  };

  static void launch(billfish_sparse_attention_call call, void* stream = nullptr) {
    call.backend = GetParam();
    call.stream = stream;
    ASSERT_EQ(billfish_sparse_attention(&call), BILLFISH_OK) << billfish_last_error();
  }

  static reference::Attention expected(const AttentionProblem& problem) {
    return reference::sparse_attention(Placed(Device{}, problem).call);
  }

  static std::vector<uint16_t> output_of(Placed& placed) {
    return placed.holding(placed.call.output).to_host<uint16_t>();
  }

  static void expect_answer(Placed& placed, const reference::Attention& answer) {
    const auto is_near = [](double found, double wanted, double tolerance) {
      return found == wanted || std::abs(found - wanted) <= tolerance;
    };
    const std::vector<uint16_t> output = output_of(placed);
    const int64_t columns = placed.call.heads * int64_t{512};
    const int64_t step = std::max(columns, placed.call.output_stride / 2);
    for (int64_t i = 0; i < std::ssize(output); ++i) {
      const int64_t element = i / step * columns + i % step;
      if (i % step >= columns || i / step >= placed.call.rows) {
        ASSERT_EQ(output[i], kUntouched) << "element " << i << " was written";
      } else if (!is_near(bf16_to_float(output[i]), answer.output[element], answer.tolerance[element])) {
        FAIL() << "value " << element % 512 << " of head " << i % step / 512 << " of row " << i / step
               << " is " << bf16_to_float(output[i]) << ", not " << answer.output[element] << " +- "
               << answer.tolerance[element];
      }
    }
    const auto lse = placed.holding(placed.call.lse).to_host<float>();
    const auto max_logits = placed.holding(placed.call.max_logits).to_host<float>();
    for (size_t i = 0; i < lse.size(); ++i) {
      ASSERT_PRED3(is_near, lse[i], answer.lse[i], answer.logit_tolerance[i]) << "of head " << i;
      ASSERT_PRED3(is_near, max_logits[i], answer.max_logits[i], answer.logit_tolerance[i])
          << "of head " << i;
    }
  }

  // With each number of splits. Returns the last output.
  std::vector<uint16_t> check(AttentionProblem problem, std::initializer_list<int> splits = {1, 3}) {
    const reference::Attention answer = expected(problem);
    std::vector<uint16_t> output;
    for (const int count : splits) {
      SCOPED_TRACE(::testing::Message() << problem.heads << " heads in " << count << " splits");
      problem.splits = count;
      Placed placed(device_, problem);
      launch(placed.call);
      expect_answer(placed, answer);
      output = output_of(placed);
    }
    return output;
  }

  // Every byte is 0xFF, which is NaN as a value and as a scale.
  static KeysProblem poisoned_cache(DType dtype, int page_entries, int64_t pages, int64_t padding = 0) {
    const int64_t stride =
        round_up(page_entries * int64_t{dtype == BILLFISH_E4M3 ? 584 : 1024}, 16) + padding;
    return {dtype, page_entries, pages, stride, Bytes(pages * stride, 0xFF)};
  }

  void write_random_key(KeysProblem& keys, int64_t slot) {
    const std::vector<uint16_t> values = reference::random_normal(512, BILLFISH_BF16, ++seed_);
    const int64_t quantized = keys.dtype == BILLFISH_E4M3 ? 448 : 0;
    uint8_t* bytes = keys.values_of(slot);
    for (int i = 0; i < quantized; ++i) bytes[i] = float_to_e4m3(128 * bf16_to_float(values[i]));
    std::memcpy(bytes + quantized, &values[quantized], 2 * (512 - quantized));
    for (int group = 0; group < quantized / 64; ++group) keys.scales_of(slot)[group] = 119 + random_below(3);
  }

  KeysProblem random_cache(DType dtype, int page_entries, int64_t pages, int64_t padding = 0) {
    KeysProblem keys = poisoned_cache(dtype, page_entries, pages, padding);
    for (int64_t slot = 0; slot < pages * page_entries; ++slot) write_random_key(keys, slot);
    return keys;
  }

  Ints random_numbers(int64_t count, int64_t end) {
    Ints numbers(count);
    std::ranges::generate(numbers, [&] { return random_below(static_cast<int>(end)); });
    return numbers;
  }

  KeysProblem with_random_indices(KeysProblem keys, int64_t rows, int64_t width) {
    keys.indices = random_numbers(rows * width, keys.pages * keys.page_entries);
    return keys;
  }

  // Adds random queries, sinks and rotations.
  AttentionProblem completed(AttentionProblem problem) {
    problem.queries = reference::random_normal(problem.rows * (problem.heads * int64_t{512} + problem.gap),
                                               BILLFISH_BF16, ++seed_);
    for (int head = 0; head < problem.heads; ++head) problem.sinks.push_back(4 + 4 * random_normal());
    problem.rotations.resize(problem.rows * 64);
    for (int64_t i = 0; i < problem.rows * 32; ++i) {
      const float angle = 3 * random_normal();
      problem.rotations[i / 32 * 64 + i % 32] = std::cos(angle);
      problem.rotations[i / 32 * 64 + i % 32 + 32] = std::sin(angle);
    }
    return problem;
  }

 private:
  uint64_t seed_ = 0;
};

}  // namespace billfish::testing
