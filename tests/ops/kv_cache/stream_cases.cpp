// The cache's ops in graphs, which the host model lacks.
#include "ops/kv_cache/rig.hpp"
#include "support/stream.hpp"

namespace billfish::testing::caches {
namespace {

class CacheGraphs : public CacheTest {};

LABELLED_TEST_P(CacheGraphs, ReplayWithNewRowsAndSlots, "graph") {
  StoreRun store(device_, {.slots = {0, 1}, .extra_slots = {2, 3}, .latent_size = 1024});
  QueriesRun queries(device_, {2, 8, 64});
  store.upload();
  queries.upload();
  const Stream stream(device_);
  const auto replay = stream.capture([&] {
    store.launch(GetParam(), stream.handle());
    queries.launch(GetParam(), stream.handle());
  });
  check(StoreRun(device_, {.slots = {3, 4, 5}}));  // another size, outside the graph
  store.problem.slots = {-1, 5};
  store.problem.extra_slots = {9, 0};
  store.rotations = queries.rotations = Rows::rotations(2, 99);
  store.upload();
  queries.upload();
  replay();
  stream.wait();
  store.check();
  queries.check();
}

// The graph is captured on padding. Its rows are then shared differently in each replay.
LABELLED_TEST_P(CacheGraphs, ReplayWithNewPositionsAndSequences, "graph") {
  for (const int r : {4, 128}) {
    Layer layer(device_, GetParam(), {.ratio = r, .sequences = 2, .length = 5 * r});
    layer.place(layer.batch_of({{Piece::kPadding, 0, r}, {Piece::kPadding, 0, r}}));
    const Stream stream(device_);
    const auto replay = stream.capture([&] { layer.launch(stream.handle()); });
    Layer(device_, GetParam(), {.ratio = r, .sequences = 1, .length = 9}).run({{0, 0, 9}});
    const std::vector<std::vector<Piece>> steps{{{0, 0, 2 * r - 1}, {1, 0, 1}},
                                                {{1, 1, 2 * r - 1}, {0, 2 * r - 1, 1}},
                                                {{Piece::kPadding, 0, 0}, {1, 2 * r, 2 * r}},
                                                {{0, 2 * r, r + 1}, {1, 4 * r, r - 1}}};
    for (const auto& pieces : steps) {
      layer.place(layer.batch_of(pieces));
      replay();
      stream.wait();
    }
    layer.check({3 * r + 1, 5 * r - 1});
  }
}

BILLFISH_RUN_ON(CacheGraphs, kBackends);

}  // namespace
}  // namespace billfish::testing::caches
