// Sparse attention in graphs and on several streams, which the host model lacks.
#include "ops/attention/rig.hpp"
#include "support/stream.hpp"

namespace billfish::testing {
namespace {

class AttentionStreams : public AttentionTest {};

// Failure kinds 9 and 20.
LABELLED_TEST_P(AttentionStreams, ReplayWithNewLengthsAndTables, "graph") {
  KeysProblem window = with_random_indices(random_cache(BILLFISH_E4M3, 128, 2), 2, 128);
  KeysProblem entries = random_cache(BILLFISH_E4M3, 2, 100);
  entries.table_blocks = 40000;
  entries.table = random_numbers(2 * entries.table_blocks, entries.pages);
  entries.lengths = {80000, 80000};
  AttentionProblem problem = completed({.rows = 2, .keys = {window, entries}});
  Placed placed(device_, problem);
  const Stream stream(device_);
  const auto replay = stream.capture([&] { launch(placed.call, stream.handle()); });
  check(completed({.rows = 3, .keys = {random_cache(BILLFISH_BF16, 1, 50)}}), {0});  // outside the graph
  const auto update = [&](const int32_t* array, Ints& own, const Ints& numbers) {
    own = numbers;
    placed.holding(array).write(0, own.data(), own.size() * sizeof(int32_t));
  };
  for (const Ints& lengths : {Ints{300, 5000}, Ints{1, 0}}) {
    update(placed.keys[0].indices, problem.keys[0].indices, random_numbers(256, 256));
    update(placed.keys[1].table, problem.keys[1].table,
           random_numbers(2 * entries.table_blocks, entries.pages));
    update(placed.keys[1].lengths, problem.keys[1].lengths, lengths);
    replay();
    stream.wait();
    expect_answer(placed, expected(problem));
    EXPECT_EQ(output_of(placed), check(problem, {0}));
  }
}

// Failure kinds 10 and 11, with more CTAs than a GPU runs at once.
LABELLED_TEST_P(AttentionStreams, GiveTheSameBitsEveryTimeSideBySide, label::large()) {
  const bool on_gpu = device_.kind == BILLFISH_CUDA;
  const int rows = on_gpu ? 300 : 6;
  for (const DType dtype : {BILLFISH_E4M3, BILLFISH_BF16}) {
    KeysProblem keys = with_random_indices(random_cache(dtype, 64, 16), rows, 700);
    keys.lengths = random_numbers(rows, 800);
    const AttentionProblem problem =
        completed({.rows = rows, .heads = 20, .keys = {keys}, .splits = dtype == BILLFISH_BF16 ? 2 : 1});
    std::array placed{Placed(device_, problem), Placed(device_, problem)};
    const std::array streams{Stream(device_), Stream(device_)};
    launch(placed[0].call);
    const std::vector<uint16_t> first = output_of(placed[0]);
    for (int round = 0; round < (on_gpu ? 20 : 2); ++round) {
      for (int side = 0; side < 2; ++side)
        streams[side].fill(placed[side].holding(placed[side].call.output), 0xFF);
      for (int side = 0; side < 2; ++side) launch(placed[side].call, streams[side].handle());
      for (int side = 0; side < 2; ++side) {
        streams[side].wait();
        ASSERT_TRUE(output_of(placed[side]) == first) << "in round " << round;
      }
    }
  }
}

BILLFISH_RUN_ON(AttentionStreams, attention_backends());

}  // namespace
}  // namespace billfish::testing
