// Real widths, long batches, 64-bit offsets and published weights.
#include <algorithm>

#include "support/harness.hpp"
#include "support/pooled_layer.hpp"
#include "support/real_data.hpp"

namespace billfish::testing {
namespace {

class LargeLayers : public BackendTest {
 protected:
  static ExpertsShape shape_of(int64_t hidden, int64_t width, int experts, int top_k) {
    ExpertsShape shape = small_shape(experts, top_k);
    shape.hidden = hidden;
    shape.width = width;
    shape.limit = 10;
    return shape;
  }

  PooledLayer& pooled(const char* name, const ExpertsShape& shape, DType dtype = BILLFISH_BF16) {
    use(dtype);
    return PooledLayer::named(name, shape, dtype);
  }

  PooledLayer& v4_flash(int ranks) {
    ExpertsShape shape = shape_of(4096, 2048 / ranks, ranks == 1 ? 3 : 8, ranks == 1 ? 2 : 6);
    shape.shared_width = shape.width;
    return pooled(ranks == 1 ? "V4-Flash" : "a shard of V4-Flash", shape);
  }

  PooledLayer& gpt_oss() {
    ExpertsShape shape = shape_of(2880, 2880, 3, 2);
    shape.gating = BILLFISH_SWIGLU_GPT_OSS;
    shape.limit = 7;
    shape.gate_up_bias = shape.down_bias = 1;
    return pooled("gpt-oss", shape, BILLFISH_F16);
  }

  Bits check_batch(const ExpertsRig& rig, PooledLayer& layer, const PooledBatch& batch) {
    Bits output = rig.run(batch);
    expect_close(reference::widen(output, target.dtype), layer.expectation(batch), layer.model().shape.hidden,
                 reference::kLayerTolerance);
    return output;
  }

  // Three experts get one token less than an edge, the edge, and one more. The other slots are empty.
  static PooledBatch batch_around(const PooledLayer& layer, int edge) {
    const int top_k = layer.model().shape.top_k;
    std::vector<int32_t> ids = ids_with_counts({edge - 1, edge, edge + 1});
    ids.resize(round_up(ids.size(), top_k), -1);
    return layer.batch(ids);
  }

  // A CPU has one size of tile, which the small cases cover, and would take minutes over all of these.
  void check_small_batches_and_tile_edges(PooledLayer& layer) {
    const ExpertsRig rig = prepared(layer.model());
    for (int64_t tokens = 1; tokens <= 9; tokens += is_gpu() ? 1 : 4) {
      check_batch(rig, layer, layer.random_batch(tokens));
    }
    for (int edge = 8; edge <= (is_gpu() ? 256 : 8); edge += edge < 128 ? 8 : 128) {
      SCOPED_TRACE("around " + std::to_string(edge));
      check_batch(rig, layer, batch_around(layer, edge));
    }
  }
};

TEST_P(LargeLayers, V4Flash) { check_small_batches_and_tile_edges(v4_flash(1)); }

TEST_P(LargeLayers, V4FlashOnEightRanks) { check_small_batches_and_tile_edges(v4_flash(8)); }

TEST_P(LargeLayers, GptOss) { check_small_batches_and_tile_edges(gpt_oss()); }

TEST_P(LargeLayers, ThousandsOfTokens) {
  ExpertsShape narrow = shape_of(512, 96, 8, 6);
  narrow.shared_width = 96;
  PooledLayer& layer = is_gpu() ? v4_flash(8) : pooled("narrow", narrow);
  const ExpertsRig rig = prepared(layer.model());
  const PooledBatch batch = layer.random_batch(3001);
  const Bits output = check_batch(rig, layer, batch);
  EXPECT_TRUE(same_bits(rig.run(batch, {.in_place = true}), output));
}

TEST_P(LargeLayers, SlotsAroundTwoToTheSixteenth) {
  PooledLayer& layer = pooled("many slots", is_gpu() ? shape_of(128, 128, 64, 8) : shape_of(32, 32, 64, 8));
  const ExpertsRig rig = prepared(layer.model());
  for (const int64_t tokens : {8191, 8192, 8193}) check_batch(rig, layer, layer.random_batch(tokens));
}

TEST_P(LargeLayers, TheMostExperts) {
  const Model model(shape_of(32, 32, kMaxExperts, 4));
  Batch batch = batch_for(model.shape, 1500);
  batch.ids.back() = kMaxExperts - 1;
  check(model, batch);
}

TEST_P(LargeLayers, RepeatBitForBit) {
  PooledLayer& layer = pooled("sixteen experts", shape_of(1024, 512, 16, 4));
  const ExpertsRig rig = prepared(layer.model());
  const PooledBatch batch = layer.random_batch(is_gpu() ? 2048 : 32);
  const Bits first = check_batch(rig, layer, batch);
  for (int repeat = 1; repeat < (is_gpu() ? 20 : 4); ++repeat) ASSERT_TRUE(same_bits(rig.run(batch), first));
}

// Equal tokens with equal routing lie all over each batch.
TEST_P(LargeLayers, AreBatchInvariantOnRequest) {
  target.batch_invariant = true;
  PooledLayer& layer = v4_flash(8);
  const ExpertsRig rig = prepared(layer.model());
  std::map<int, Bits> seen;
  for (const int64_t tokens : {1, 2, 4, 16, 64, 257, 1100}) {
    if (!is_gpu() && tokens > 64) break;
    std::vector<int32_t> ids(tokens * 6);
    for (size_t slot = 0; slot < ids.size(); ++slot) ids[slot] = std::array{5, 0, 7, -1, 2, -1}[slot % 6];
    const PooledBatch batch = layer.batch(ids);
    const Bits output = rig.run(batch);
    for (int64_t token = 0; token < tokens; ++token) {
      const Bits row = slice_rows(output, 4096, token, 1);
      ASSERT_TRUE(same_bits(row, seen.try_emplace(batch.sources[token], row).first->second))
          << "token " << token << " of " << tokens;
    }
  }
}

TEST_P(LargeLayers, LinearIsBatchInvariantOnRequest) {
  target.batch_invariant = true;
  use(BILLFISH_F16);  // which keeps more of a difference in the order of sums
  const OwnedMatrix weight = random_weight(200, 1056);
  const LinearRig rig = prepared(weight);
  const int64_t tokens = is_gpu() ? 600 : 70;
  const Bits input = random_rows(tokens, weight.k);
  const Bits whole = rig.run(input);
  for (const int64_t count : {1, 4, 16, 33, 64, 257}) {
    if (count > tokens) break;
    const int64_t first = (tokens - count) / 3;
    EXPECT_TRUE(same_bits(rig.run(slice_rows(input, weight.k, first, count)),
                          slice_rows(whole, weight.features, first, count)))
        << count << " tokens";
  }
}

// Block FP8 has other kernels in bf16, where it takes many outputs to show a difference in rounding.
TEST_P(LargeLayers, LinearIsBatchInvariantInBf16Too) {
  target.batch_invariant = true;
  const OwnedMatrix weight = random_weight(2048, 544);
  const LinearRig rig = prepared(weight);
  const Bits input = random_rows(72, weight.k);
  const Bits whole = rig.run(input);
  for (int64_t first = 0; first < 72; first += 8) {
    EXPECT_TRUE(same_bits(rig.run(slice_rows(input, weight.k, first, 8)),
                          slice_rows(whole, weight.features, first, 8)))
        << "from " << first;
  }
}

// FP8 tensor cores drop the low bits of each product, so these are the inputs that a long sum could suffer
// on.
TEST_P(LargeLayers, TakeOneSignedInputsAndOutliersAtDepth) {
  for (const int64_t k : {4096, 16384}) {
    const OwnedMatrix weight = random_weight(128, k);
    Bits input = random_rows(16, k);
    for (uint16_t& bits : input) bits &= 0x7FFF;
    check(weight, input);
    add_outlier_channels(input, k, target.dtype);
    check(weight, input);
  }
}

// More tiles than a GPU has multiprocessors, an odd number each way, with ragged last ones.
LABELLED_TEST_P(LargeLayers, LinearWithThousandsOfTokens, "memcheck-dense") {
  constexpr int64_t kDistinct = 61;
  const OwnedMatrix weight = random_weight(is_gpu() ? 2100 : 40, 416, true);
  const Bits distinct = random_rows(kDistinct, weight.k);
  Bits input;
  for (int copy = 0; copy < 69; ++copy) input.insert(input.end(), distinct.begin(), distinct.end());
  target.batch_invariant = true;
  const Bits output = prepared(weight).run(input);
  const Bits first = slice_rows(output, weight.features, 0, kDistinct);
  expect_close(first, weight, distinct);
  for (int64_t row = 0; row < std::ssize(output) / weight.features; row += kDistinct) {
    ASSERT_TRUE(same_bits(slice_rows(output, weight.features, row, kDistinct), first)) << "from row " << row;
  }
}

// Long enough to wrap the deepest pipeline, with the tokens and features for the dense kernel to run in
// pairs. It is no larger than that, since the sanitizers run it too.
LABELLED_TEST_P(LargeLayers, WrapEveryPipelineOnHundredsOfTokens, "racecheck-dense") {
  constexpr int64_t kDepth = 2208;
  for (const bool deep_down : {false, true}) {
    ExpertsShape shape = shape_of(deep_down ? 224 : kDepth, 32, 2, 1);
    shape.shared_width = deep_down ? kDepth : 128;
    shape.shared_encoding = encoding();
    PooledLayer& layer = pooled(deep_down ? "a deep down" : "a deep gate", shape);
    check_batch(prepared(layer.model()), layer, layer.random_batch(is_gpu() ? 515 : 5));
  }
}

TEST_P(LargeLayers, Linear) {
  for (const auto& [features, k] : {std::pair{1027, 4096}, {4096, 256}, {200, 16384}}) {
    const OwnedMatrix weight = random_weight(features, k, features == 1027);
    const LinearRig rig = prepared(weight);
    constexpr int64_t kPool = 7;
    const Bits pool = random_rows(kPool, k);
    for (const int64_t tokens : {1, 9, is_gpu() ? 600 : 50}) {
      const auto drawn = [tokens](const auto& rows) {
        const auto columns = std::ssize(rows) / kPool;
        std::remove_cvref_t<decltype(rows)> all;
        for (int64_t token = 0; token < tokens; ++token) {
          const auto row = rows.begin() + scramble(tokens, token) % kPool * columns;
          all.insert(all.end(), row, row + columns);
        }
        return all;
      };
      const auto expected = [&](Arithmetic arithmetic) {
        return drawn(
            reference::linear(encoding(), weight.view(), reference::widen(pool, target.dtype), arithmetic));
      };
      expect_close(reference::widen(rig.run(drawn(pool)), target.dtype), expected, features,
                   reference::kGemmTolerance);
    }
  }
}

// Only the rows and the expert in use are touched, so most of the memory never becomes real on a CPU.
TEST_P(LargeLayers, RowsAndExpertsPastFourGibibytes) {
  constexpr size_t kStride = size_t{1} << 31;
  const Model one(shape_of(4096, 256, 1, 1));
  ExpertsShape shape = one.shape;
  shape.experts = static_cast<int>(2 * kStride / experts_layer(shape).info().expert_bytes + 2);
  api::Experts layer = experts_layer(shape);
  const Buffer storage(target.device, layer.info().storage_bytes);
  layer.prepare(shape.experts - 1, one.routed_views(),
                {sizeof(api::Transfer), storage.data(), storage.size()});

  Batch batch = batch_for(one.shape, 3);
  std::ranges::fill(batch.ids, shape.experts - 1);
  const size_t row_bytes = shape.hidden * sizeof(uint16_t);
  Buffer rows(target.device, 2 * kStride + row_bytes);
  for (size_t token = 0; token < 3; ++token)
    rows.write(token * kStride, &batch.input[token * 4096], row_bytes);
  const GuardedBuffer workspace(target.device, layer.workspace_bytes(3));
  layer.run({sizeof(Call), 3, rows.data(), kStride, rows.data(), kStride, storage.data(), workspace.data(),
             workspace.size()},
            DeviceRouting(target.device, batch).routing);
  Bits output(batch.input.size());
  for (size_t token = 0; token < 3; ++token) rows.read(token * kStride, &output[token * 4096], row_bytes);
  std::ranges::fill(batch.ids, 0);
  expect_close(output, one, batch);
}

BILLFISH_RUN_ON(LargeLayers, large_subjects(), label::large());

class LargeGpuBatch : public LargeLayers {};

// The slots' outputs have more than 2^31 elements.
TEST_P(LargeGpuBatch, IsRightInItsLastRows) {
  constexpr int64_t kTokens = 37450;
  constexpr int64_t kChecked = 64;
  PooledLayer& layer = pooled("wide rows", shape_of(7168, 128, 16, 8));
  PooledBatch batch = layer.random_batch(kTokens);
  const Bits last = slice_rows(prepared(layer.model()).run(batch), 7168, kTokens - kChecked, kChecked);
  batch.sources.erase(batch.sources.begin(), batch.sources.end() - kChecked);
  batch.ids.erase(batch.ids.begin(), batch.ids.end() - kChecked * 8);
  expect_close(reference::widen(last, target.dtype), layer.expectation(batch), 7168,
               reference::kLayerTolerance);
}

BILLFISH_RUN_ON(LargeGpuBatch, unforced_gpu_subjects(), label::large());

class LargePublishedWeights : public RealDataTest, public Harness {
 protected:
  void SetUp() override {
    RealDataTest::SetUp();
    if (!IsSkipped()) begin();
  }
  void TearDown() override { finish(); }

  [[nodiscard]] std::vector<uint8_t> bytes(const std::string& name) const {
    return read_data<uint8_t>("v4_flash_0731/" + name + ".bin");
  }

  // A published input, then random ones with outlier channels.
  void check_with_input(const OwnedMatrix& weight, const std::string& name) {
    Bits input = random_rows(64, weight.k);
    add_outlier_channels(input, weight.k, target.dtype);
    std::ranges::copy(read_data<uint16_t>("v4_flash_0731/v4_routed_expert_real/" + name + ".bf16.bin"),
                      input.begin());
    check(weight, input);
  }
};

TEST_P(LargePublishedWeights, OfV4FlashMatchTheOracle) {
  if (!is_mxfp4()) {
    return check_with_input({kFp8Block, 512, 4096, BILLFISH_E8M0, bytes("v5_attn_ratio0_real/wkv.fp8"),
                             bytes("v5_attn_ratio0_real/wkv-scale.e8m0")},
                            "input");
  }
  check_with_input({kMxfp4, 8, 2048, BILLFISH_E8M0, bytes("v4_routed_expert_real/w2-rows0-8.fp4"),
                    bytes("v4_routed_expert_real/w2-scale-rows0-8.e8m0")},
                   "hidden-after-route");
  // Of this matrix only the scales are published here.
  OwnedMatrix gate = random_weight(2048, 4096);
  gate.scales = bytes("v4_routed_expert_real/w1-scale.e8m0");
  check_with_input(gate, "input");
  EXPECT_EQ(prepared(gate).layer.info().exact_matrices, 0);
}

std::vector<Subject> v4_subjects() {
  std::vector<Subject> subjects = large_subjects();
  std::erase_if(subjects, [](const Subject& subject) {
    return subject.format != BILLFISH_MXFP4 && subject.format != BILLFISH_FP8_BLOCK;
  });
  return subjects;
}

BILLFISH_RUN_ON(LargePublishedWeights, v4_subjects(), label::large());

}  // namespace
}  // namespace billfish::testing
