// Hyper-connections in graphs, back to back and in long batches, for which the host model is unfit.
#include "ops/hyper/rig.hpp"
#include "support/stream.hpp"

namespace billfish::testing {
namespace {

class HyperStreams : public HyperTest {};

// Each call takes the outputs of the one before, and they share a workspace, so an early start would show.
LABELLED_TEST_P(HyperStreams, ReplayAChainOnNewStreamsAndWeights, "graph") {
  const HyperSettings settings{.tokens = 5, .width = device_.kind == BILLFISH_CUDA ? 4096 : 512};
  std::deque<Placed> chain;
  for (int layer = 0; layer < 6; ++layer) {
    billfish_hyper_call& call = chain.emplace_back(device_, problem_of(settings)).call;
    if (layer == 0) continue;
    const billfish_hyper_call& before = chain[layer - 1].call;
    call.streams = before.updated;
    call.y = before.x;
    call.update_post = before.post;
    call.update_comb = before.comb;
    call.workspace = before.workspace;
  }
  const Stream stream(device_);
  const auto replay = stream.capture([&] {
    for (Placed& placed : chain) placed.launch(stream.handle());
  });
  check(problem_of({.tokens = 40, .width = 64}));  // another size, outside the graph
  for (int round = 0; round < 3; ++round) {
    const HyperProblem next = problem_of(settings);
    chain[0].streams.write(0, next.streams.data(), chain[0].streams.size());
    chain[3].fn.write(0, next.fn.data(), chain[3].fn.size());
    replay();
    stream.wait();
    const HyperOutputs replayed = chain.back().outputs();
    for (Placed& placed : chain) {
      placed.blank();
      placed.launch(stream.handle());
      stream.wait();
    }
    EXPECT_TRUE(replayed == chain.back().outputs());
  }
}

// Copies of 13 tokens lie at every place in a group, and each warp has several groups.
LABELLED_TEST_P(HyperStreams, GiveATokenTheSameBitsAnywhereInALongBatchEveryTime, label::large()) {
  const bool is_gpu = device_.kind == BILLFISH_CUDA;
  const HyperProblem few = problem_of({.tokens = 13, .width = is_gpu ? 4096 : 264});
  const HyperOutputs checked = check(few);
  for (const int copies : {19, is_gpu ? 330 : 20}) {
    HyperProblem many = few;
    many.tokens *= copies;
    const auto repeat = [&](auto& values) {
      const auto once = values;
      for (int copy = 1; copy < copies; ++copy) values.insert(values.end(), once.begin(), once.end());
    };
    repeat(many.streams);
    repeat(many.y);
    repeat(many.update_post);
    repeat(many.update_comb);
    const HyperOutputs found = run(many);
    const auto repeats = [&](const Bytes& bytes, int64_t token_bytes) {
      return std::memcmp(bytes.data(), &bytes[13 * token_bytes], (many.tokens - 13) * token_bytes) == 0;
    };
    EXPECT_TRUE(repeats(found.updated, few.width * 8) && repeats(found.x, few.width * 2));
    EXPECT_TRUE(repeats(found.post, 16) && repeats(found.comb, 64));
    EXPECT_EQ(row_of(found.updated, 0, few.width * 4 * 13), row_of(checked.updated, 0, few.width * 4 * 13));
    // A long batch may have wider slices, whose sums round otherwise.
    using ::testing::DoubleNear, ::testing::Pointwise;
    EXPECT_THAT(row_of(found.comb, 0, 208, BILLFISH_F32),
                Pointwise(DoubleNear(1e-5), row_of(checked.comb, 0, 208, BILLFISH_F32)));
    EXPECT_THAT(row_of(found.x, 0, few.width),
                Pointwise(DoubleNear(0x1p-4), row_of(checked.x, 0, few.width)));
    EXPECT_TRUE(run(many) == found);
  }
}

BILLFISH_RUN_ON(HyperStreams, hyper_backends());

}  // namespace
}  // namespace billfish::testing
