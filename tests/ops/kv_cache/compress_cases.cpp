// billfish_compress, at both ratios.
#include "ops/kv_cache/rig.hpp"

namespace billfish::testing::caches {
namespace {

constexpr std::array kRatios{4, 128};

class Compress : public CacheTest {
 protected:
  Layer layer_of(const LayerShape& shape) { return {device_, GetParam(), shape}; }

  // Sequence 0 goes in one call. The others go side by side, in random pieces of which some rows are
  // rejected.
  void check_random_pieces(const LayerShape& shape, int longest) {
    Layer layer = layer_of(shape);
    layer.run({{0, 0, shape.length}});
    layer.check({shape.length});
    Ints reached(shape.sequences);
    reached[0] = shape.length;
    while (std::ranges::min(reached) < shape.length) {
      std::vector<Piece> pieces;
      for (int sequence = 1; sequence < shape.sequences; ++sequence) {
        const int wanted = random_below(3) == 0 ? 1 : random_below(longest + 1);
        const int count = std::min(wanted, shape.length - reached[sequence]);
        const int rejected = random_below(std::min(shape.drafts, count) + 1);
        pieces.push_back({sequence, reached[sequence], count, rejected});
        reached[sequence] += count - rejected;
      }
      std::rotate(pieces.begin(), pieces.begin() + random_below(shape.sequences - 1), pieces.end());
      layer.run(pieces);
    }
    expect_all_alike(layer);
  }

  static void expect_all_alike(const Layer& layer) {
    const Bytes first = layer.entries_of(0);
    for (int sequence = 1; sequence < layer.shape.sequences; ++sequence)
      EXPECT_TRUE(layer.entries_of(sequence) == first)
          << "sequence " << sequence << ", ratio " << layer.shape.ratio;
  }
};

TEST_P(Compress, TakesPromptsAndDecodingRowsTogether) {
  for (const int r : kRatios) {
    for (const DType dtype : {BILLFISH_F32, BILLFISH_BF16}) {
      Layer layer = layer_of({.ratio = r, .sequences = 4, .length = 3 * r + 2, .dtype = dtype, .gap = 8});
      layer.run({{0, 0, r - 1}, {1, 0, 2 * r + 1}, {2, 0, 1}, {3, 0, r}});
      layer.check({r - 1, 2 * r + 1, 1, r});
      layer.run({{2, 1, 3 * r + 1}, {1, 2 * r + 1, 0}, {0, r - 1, 1}, {3, r, 1}});
      layer.check({r, 2 * r + 1, 3 * r + 2, r + 1});
    }
  }
}

TEST_P(Compress, TakesEitherCompressorAloneAndPagesOfAnySize) {
  for (const int size : {512, 128}) {
    Layer layer = layer_of(
        {.ratio = 4, .sequences = 2, .length = 30, .sizes = {size}, .page_entries = 3, .page_gap = 8});
    layer.run({{0, 0, 6}, {1, 0, 29}});
    layer.run({{1, 29, 1}, {0, 6, 24}});
    layer.check({30, 30});
  }
}

// More than one round of the GPU's search, with empty sequences among the others.
LABELLED_TEST_P(Compress, FindsTheSequencesOfRowsInALargeBatch, "values") {
  Layer layer = layer_of({.ratio = 4, .sequences = 70, .length = 13, .sizes = {128}, .page_entries = 2});
  std::vector<Piece> pieces;
  Ints ends;
  for (int sequence = 0; sequence < 70; ++sequence) {
    ends.push_back(random_below(4) == 0 ? 0 : 7 + random_below(7));
    pieces.push_back({sequence, 0, ends.back()});
  }
  layer.run(pieces);
  layer.check(ends);
}

LABELLED_TEST_P(Compress, GivesTheSameBytesHoweverAPromptIsCut, "values") {
  const Ints cuts{1, 2, 3, 127, 129, 256};
  for (const int ratio : kRatios) {
    Layer layer = layer_of({.ratio = ratio, .sequences = 7, .length = 300, .shift = 0});
    layer.run({{0, 0, 300}});
    layer.check({300});
    std::vector<Piece> before;
    std::vector<Piece> after;
    for (int i = 0; i < std::ssize(cuts); ++i) {
      before.push_back({i + 1, 0, cuts[i]});
      after.push_back({i + 1, cuts[i], 300 - cuts[i]});
    }
    layer.run(before);
    layer.run(after);
    expect_all_alike(layer);
  }
}

TEST_P(Compress, ResumesInASlotThatHeldAnotherRequest) {
  for (const int r : kRatios) {
    for (const int cut : r == 4 ? Ints{8, 9, 10, 11} : Ints{131}) {
      Layer layer = layer_of({.ratio = r, .sequences = 3, .length = 2 * r + 9});
      layer.run({{0, 0, cut}, {1, 0, r + 3}});
      layer.copy_state(layer.slots[0], layer.slots[1]);
      layer.slots = {layer.slots[1], -1, layer.slots[0]};  // sequence 2 starts in the state that 0 has left
      layer.run({{2, 0, r}, {0, cut, 2 * r + 9 - cut}});
      layer.check({2 * r + 9, r + 3, r});
    }
  }
}

TEST_P(Compress, RedoesRejectedRowsInRandomPieces) {
  check_random_pieces({.ratio = 4, .sequences = 4, .length = 40, .drafts = 5, .shift = 0}, 12);
  check_random_pieces({.ratio = 4, .sequences = 3, .length = 40, .dtype = BILLFISH_BF16, .shift = 0}, 9);
  check_random_pieces({.ratio = 128, .sequences = 3, .length = 256, .drafts = 5, .shift = 0}, 140);
}

LABELLED_TEST_P(Compress, VerifiesSixDraftsAroundAnEntrysEnd, label::large()) {
  for (const int ratio : kRatios) {
    Layer layer = layer_of({.ratio = ratio, .sequences = 49, .length = 256, .drafts = 5, .shift = 0});
    layer.run({{0, 0, 122}});
    for (int position = 122; position < 144; ++position) layer.run({{0, position, 1}});
    layer.run({{0, 144, 112}});
    layer.check({256});
    std::array<std::vector<Piece>, 11> calls;
    for (int sequence = 1; sequence < 49; ++sequence) {
      const int start = 122 + sequence % 8;
      const int accepted = 1 + (sequence - 1) / 8;
      calls[0].push_back({sequence, 0, start});
      calls[1].push_back({sequence, start, 6, 6 - accepted});
      for (int i = 0; i < 8; ++i) calls[2 + i].push_back({sequence, start + accepted + i, 1});
      calls[10].push_back({sequence, start + accepted + 8, 256 - (start + accepted + 8)});
    }
    for (const auto& pieces : calls) layer.run(pieces);
    expect_all_alike(layer);
  }
}

TEST_P(Compress, SkipsPaddingSequences) {
  for (const int r : kRatios) {
    Layer layer = layer_of({.ratio = r, .sequences = 1, .length = 2 * r});
    layer.run({{0, 0, r - 1}, {Piece::kPadding, 0, 2 * r}});
    const Bytes state = layer.compressors[0].state.to_host<uint8_t>();
    Layer::Batch junk = layer.batch_of(std::vector(4, Piece{Piece::kPadding, r - 2, 3}));
    junk.state_slots = {1, INT32_MIN, 0, 0};
    junk.positions[6] = -2;
    junk.positions[9] = INT32_MAX - 1;
    layer.place(junk);
    layer.launch();
    EXPECT_TRUE(layer.compressors[0].state.to_host<uint8_t>() == state);
    layer.check({r - 1});
    layer.run({{Piece::kPadding, r - 1, 1}, {0, r - 1, 1}, {Piece::kPadding, r - 1, 1}});
    layer.check({r});
  }
}

// The state still moves on, so the entries on good pages are right.
TEST_P(Compress, SkipsEntriesThatHaveNoPage) {
  Layer layer = layer_of({.ratio = 4, .sequences = 1, .length = 20, .page_entries = 1});
  Layer::Batch batch = layer.batch_of({{0, 0, 14}});
  batch.table = {-1, 5, INT32_MAX, 1, 0};
  layer.place(batch);
  layer.launch();
  layer.run({{0, 14, 6}});
  batch = layer.batch_of({{0, 0, 20}});
  batch.positions[0] = 20;  // past the table
  layer.place(batch);
  layer.launch();
  layer.check({20}, {12});
}

// What is written is then undefined, but the host model and the sanitizers would see a stray access.
TEST_P(Compress, StaysInBoundsWhateverTheQueryStartsAre) {
  for (const int r : kRatios) {
    Layer layer = layer_of({.ratio = r, .sequences = 3, .length = 2 * r, .page_entries = 2});
    Layer::Batch batch = layer.batch_of({{0, 0, r}, {1, 0, 2 * r}, {2, 0, 3}});
    for (const Ints& starts : {Ints{-5, r, 0, INT32_MAX}, Ints{INT32_MAX, INT32_MIN, 3 * r + 2, 3 * r + 9}}) {
      batch.query_starts = starts;
      layer.place(batch);
      layer.launch();
    }
    layer.run({{0, 0, 2 * r}, {1, 0, 2 * r}, {2, 0, 2 * r}});
    layer.check({2 * r, 2 * r, 2 * r});
  }
}

LABELLED_TEST_P(Compress, TakesGatesFarApartAndMinusInfinity, "values") {
  for (const int r : kRatios) {
    Layer layer = layer_of({.ratio = r, .sequences = 1, .length = 2 * r});
    for (Layer::Compressor& own : layer.compressors) {
      for (int64_t i = 0; i < std::ssize(own.gates.values); ++i) {
        double& gate = own.gates.values[i];
        const bool is_masked = i % 3 == 0 && i / own.gates.columns % r < r / 2;
        gate = is_masked ? -INFINITY
                         : static_cast<float>(gate * (i % 5 == 0 ? 64 : 1) + (i % 4 == 0 ? -500 : 300));
      }
    }
    layer.run({{0, 0, r + 1}});
    layer.run({{0, r + 1, r - 1}});
    layer.check({2 * r});
  }
}

// Pages 2 and 3, and the same states, pass 2^31 and 2^32 bytes.
LABELLED_TEST_P(Compress, ReachesPagesAndStatesBeyond4GiB, label::large()) {
  constexpr int64_t kGap = int64_t{1'002'240} * 1429;
  for (const auto& [r, size] : {std::pair{4, 512}, {4, 128}, {128, 512}}) {
    for (const int64_t page_gap : {int64_t{0}, kGap}) {
      Layer layer = layer_of({.ratio = r,
                              .sequences = 4,
                              .length = 2 * r,
                              .sizes = {size},
                              .page_gap = page_gap,
                              .state_gap = kGap - page_gap});
      layer.run({{0, 0, 3}, {1, 0, 3}, {2, 0, 3}, {3, 0, 3}});
      layer.run({{0, 3, 2 * r - 3}, {1, 3, 2 * r - 3}, {2, 3, r}, {3, 3, r}});
      layer.check({2 * r, 2 * r, r + 3, r + 3});
    }
  }
}

// More tasks than a GPU runs at once, so that a race on the state would have its chance.
LABELLED_TEST_P(Compress, GivesTheSameBytesInACrowd, label::large()) {
  const int sequences = device_.kind == BILLFISH_CUDA ? 200 : 8;
  check_random_pieces({.ratio = 4, .sequences = sequences, .length = 128, .drafts = 1, .shift = 0}, 30);
  check_random_pieces(
      {.ratio = 128, .sequences = sequences, .length = 512, .dtype = BILLFISH_BF16, .shift = 0}, 300);
}

BILLFISH_RUN_ON(Compress, kBackends);

}  // namespace
}  // namespace billfish::testing::caches
