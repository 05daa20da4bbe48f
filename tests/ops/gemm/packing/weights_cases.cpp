// Preparation: published layouts, shards, updates, errors, and storage as plain bytes.
#include <algorithm>
#include <utility>

#include "core/error.hpp"
#include "support/harness.hpp"
#include "support/uploads.hpp"

namespace billfish::testing {
namespace {

class Weights : public BackendTest {
 protected:
  static ExpertsShape full_shape() {
    ExpertsShape shape = small_shape(3);
    shape.gate_up_bias = shape.down_bias = 1;
    shape.shared_width = 32;
    return shape;
  }
};

// Every second row of a matrix, as gpt-oss stores a gate and its up.
Matrix alternate_rows(Matrix matrix, int first) {
  const auto alternate = [first](const void*& rows, int64_t& stride) {
    rows = static_cast<const uint8_t*>(rows) + first * stride;
    stride *= 2;
  };
  matrix.features /= 2;
  alternate(matrix.values, matrix.values_stride);
  alternate(matrix.bias, matrix.bias_stride);
  alternate(matrix.scales, matrix.scales_stride);
  return matrix;
}

Matrix part_of(const OwnedMatrix& whole, int64_t row, int64_t features, int64_t column, int64_t k) {
  Matrix part = whole.view();
  part.values = value_row(part, row) + value_row_bytes(whole.encoding, column);
  if (has_scales(whole.encoding)) {
    part.scales = scale_row(part, row / block_rows(whole.encoding)) +
                  column / block_k(whole.encoding) * dtype_bytes(whole.scales_dtype);
  }
  part.features = features;
  part.k = k;
  return part;
}

TEST_P(Weights, MayBeInterleavedAsInGptOss) {
  ExpertsShape shape = full_shape();
  shape.shared_width = 0;
  shape.width = 160;
  shape.gating = BILLFISH_SWIGLU_GPT_OSS;
  shape.limit = 7;
  const Model model(shape);
  std::vector<ExpertMatrices> experts = model.routed_views();
  std::vector<OwnedMatrix> fused;
  fused.reserve(experts.size());
  for (ExpertMatrices& expert : experts) {
    // Whole blocks, so that each half has all of its rows of scales.
    const Matrix both =
        fused.emplace_back(reference::random_matrix({encoding(), 512, 96, false, true}, fused.size())).view();
    expert.gate = alternate_rows(both, 0);
    expert.up = alternate_rows(both, 1);
    expert.gate.features = expert.up.features = shape.width;
  }
  ExpertsRig rig = unprepared(shape);
  rig.prepare(0, experts);
  const Batch batch = batch_for(shape, 19);
  const auto expected = [&](Arithmetic arithmetic) {
    return reference::experts(
        shape, [&](int expert) { return experts[expert]; }, reference::widen(batch.input, target.dtype),
        {batch.ids, {batch.weights.begin(), batch.weights.end()}}, arithmetic);
  };
  expect_close(reference::widen(rig.run(batch), target.dtype), expected, 96, reference::kLayerTolerance);
}

// Shards of 64 start inside a block of 128. Shards of 96 cross a block's edge, so they need a finer grid.
TEST_P(Weights, InShardsAddUpToTheWholeLayer) {
  for (const auto& [block, width] : {std::pair{128, 64}, {32, 96}}) {
    ExpertsShape shape = small_shape(2, 1);
    shape.encoding = {GetParam().format, block, block};
    shape.width = 3 * width;
    const Model model(shape);
    const Batch batch = batch_for(shape, 12);
    shape.width = width;
    std::vector<double> sum(batch.input.size());
    for (int64_t first = 0; first < model.shape.width; first += width) {
      ExpertsRig rig = unprepared(shape);
      for (int index = 0; index < 2; ++index) {
        const OwnedExpert& expert = model.routed[index];
        rig.prepare(index,
                    {{part_of(expert.gate, first, width, 0, 96), part_of(expert.up, first, width, 0, 96),
                      part_of(expert.down, 0, 96, first, width)}});
      }
      const std::vector<double> share = reference::widen(rig.run(batch), target.dtype);
      for (size_t index = 0; index < sum.size(); ++index) sum[index] += share[index];
    }
    expect_close(sum, model.expectation(batch, target.dtype), 96, reference::kLayerTolerance);
  }
}

TEST_P(Weights, TakeBiasesOfEveryType) {
  const OwnedMatrix weight = random_weight(70, 32, true);
  const Bits input = random_rows(2, 32);
  const Bits expected = prepared(weight).run(input);
  for (const DType dtype : {BILLFISH_F16, BILLFISH_F32}) {
    std::vector<float> bias(70);
    for (int row = 0; row < 70; ++row) store_float(bias.data(), dtype, row, bf16_to_float(weight.bias[row]));
    Matrix matrix = weight.view();
    matrix.bias = bias.data();
    matrix.bias_dtype = dtype;
    matrix.bias_stride = 0;
    LinearRig rig = unprepared(weight);
    rig.prepare(matrix);
    EXPECT_TRUE(same_bits(rig.run(input), expected));
  }
}

LABELLED_TEST_P(Weights, PrepareAlikeFromDeviceMemoryAtAnyAlignment, "racecheck-small") {
  const Model model(full_shape());
  Uploads uploads(target.device);
  ExpertsRig rig = unprepared(model.shape);
  rig.prepare(0, uploads.add(model.routed), BILLFISH_DEVICE_MEMORY);
  rig.prepare(BILLFISH_SHARED_EXPERT, uploads.add(std::vector{model.shared}), BILLFISH_DEVICE_MEMORY);
  EXPECT_TRUE(rig.storage.read() == prepared(model).storage.read());
}

TEST_P(Weights, OverwriteEveryByteOfStorage) {
  const OwnedMatrix weight = random_weight(67, 96, true);
  LinearRig linear = unprepared(weight);
  linear.storage.write(std::vector<uint8_t>(linear.storage.size(), 0x5A));
  linear.prepare(weight.view());
  EXPECT_TRUE(linear.storage.read() == prepared(weight).storage.read());

  const Model model(full_shape());
  ExpertsRig experts = unprepared(model.shape);
  experts.storage.write(std::vector<uint8_t>(experts.storage.size(), 0x5A));
  model.prepare(experts);
  EXPECT_TRUE(experts.storage.read() == prepared(model).storage.read());
}

TEST_P(Weights, MayBeReplacedOneExpertAtATime) {
  Model model(full_shape());
  ExpertsRig rig = prepared(model);
  const std::vector<uint8_t> original = rig.storage.read();
  const OwnedExpert replaced = std::exchange(model.routed[1], reference::random_expert(model.shape, 1, 2));
  rig.prepare(1, {model.view(1)});
  EXPECT_TRUE(rig.storage.read() == prepared(model).storage.read());
  const Batch batch = batch_for(model.shape, 24);
  expect_close(rig.run(batch), model, batch);
  rig.prepare(1, {replaced.view()});
  EXPECT_TRUE(rig.storage.read() == original);
}

TEST_P(Weights, MayMoveAsPlainBytesExpertByExpert) {
  Model model(full_shape());
  ExpertsRig moved = unprepared(model.shape);
  std::vector<uint8_t> bytes = prepared(model).storage.read();
  const size_t expert_bytes = moved.layer.info().expert_bytes;
  std::swap_ranges(bytes.data(), bytes.data() + expert_bytes, bytes.data() + 2 * expert_bytes);
  std::swap(model.routed[0], model.routed[2]);
  moved.storage.write(bytes);
  const Batch batch = batch_for(model.shape, 24);
  expect_close(moved.run(batch), model, batch);
}

TEST_P(Weights, WithANanAreRefusedByNameAndChangeNothing) {
  ExpertsRig rig = prepared(Model(full_shape()));
  const std::vector<uint8_t> before = rig.storage.read();
  Model update(full_shape(), 2);
  OwnedMatrix& up = update.routed[2].up;
  const bool scaled = has_scales(encoding());
  std::fill_n((scaled ? up.scales : up.values).rbegin(), scaled ? dtype_bytes(up.scales_dtype) : 2, kPoison);
  const std::string position =
      fmt::format("row {}, column {}", 31 / block_rows(encoding()), scaled ? 95 / block_k(encoding()) : 95);
  Uploads uploads(target.device);
  for (const billfish_memory memory : {BILLFISH_HOST_MEMORY, BILLFISH_DEVICE_MEMORY}) {
    std::vector experts = memory == BILLFISH_HOST_MEMORY ? update.routed_views() : uploads.add(update.routed);
    experts[2].up.name = "experts.2.w3.weight";
    experts[2].up.scales_name = "experts.2.w3.scale";
    EXPECT_TRUE(is_refused([&] { rig.prepare(0, experts, memory); }, BILLFISH_BAD_DATA,
                           {scaled ? "experts.2.w3.scale" : "experts.2.w3.weight", "NaN", position.c_str()}));
    EXPECT_TRUE(rig.storage.read() == before);
  }
}

TEST_P(Weights, AreNotChangedByBeingPrepared) {
  const Model model(full_shape());
  Uploads uploads(target.device);
  const std::vector experts = uploads.add(model.routed);
  const std::vector before = uploads.contents();
  unprepared(model.shape).prepare(0, experts, BILLFISH_DEVICE_MEMORY);
  EXPECT_TRUE(uploads.contents() == before);
}

TEST_P(Weights, CannotBePreparedTwice) {
  const Model model(full_shape());
  ExpertsRig rig = prepared(model);
  const std::vector<uint8_t> before = rig.storage.read();
  const Buffer moved(target.device, before);
  Uploads uploads(target.device);
  for (const billfish_memory memory : {BILLFISH_HOST_MEMORY, BILLFISH_DEVICE_MEMORY}) {
    const bool on_host = memory == BILLFISH_HOST_MEMORY;
    ExpertMatrices expert = on_host ? model.view(0) : uploads.add(model.routed)[0];
    expert.down.name = "w2.weight";
    expert.down.values = (on_host ? before.data() : moved.data()) + rig.layer.info().expert_bytes;
    EXPECT_TRUE(is_refused([&] { rig.prepare(1, {expert}, memory); }, BILLFISH_INVALID_ARGUMENT,
                           {"w2.weight", "these are prepared weights"}));
    EXPECT_TRUE(rig.storage.read() == before);
  }
}

TEST_P(Weights, ComeWithJustTheScalesOfTheirFormat) {
  ExpertsRig rig = prepared(Model(full_shape()));
  const std::vector<uint8_t> before = rig.storage.read();
  const Model update(full_shape(), 2);
  for (const auto member : {&Matrix::scales, &Matrix::global_scale}) {
    std::vector experts = update.routed_views();
    Matrix& down = experts[2].down;
    down.name = down.scales_name = nullptr;
    down.*member = down.*member == nullptr ? down.values : nullptr;
    EXPECT_TRUE(is_refused([&] { rig.prepare(0, experts); }, BILLFISH_INVALID_ARGUMENT,
                           {"down of expert 2", "scale"}));
    EXPECT_TRUE(rig.storage.read() == before);
  }
}

TEST_P(Weights, ThatAreNotPreparedAreNamed) {
  const Model model(full_shape());
  ExpertsRig rig = unprepared(model.shape);
  const Batch batch = batch_for(model.shape, 12);
  const auto expect_error = [&](const char* words) {
    EXPECT_TRUE(
        is_refused([&] { (void)rig.layer.records(rig.transfer()); }, BILLFISH_INVALID_ARGUMENT, {words}));
    // A run on a GPU would have to synchronise to refuse, and gives NaN.
    if (is_gpu()) return;
    EXPECT_TRUE(is_refused([&] { (void)rig.run(batch); }, BILLFISH_INVALID_ARGUMENT, {words}));
  };
  rig.prepare(0, {model.view(0), model.view(1)});
  expect_error("expert 2 is not prepared");
  rig.prepare(2, {model.view(2)});
  expect_error("the shared expert is not prepared");

  // The same number of bytes, with another meaning.
  ExpertsShape other = model.shape;
  other.shared_encoding.block_k = 64;
  rig.storage.write(prepared(Model(other)).storage.read());
  expect_error("was prepared for another");
}

// The tiles of one kernel read the same prepared weights.
std::vector<Subject> with_tiles_as_repeats(std::vector<Subject> subjects) {
  for (Subject& subject : subjects) subject.repeats |= subject.forced && !is_dense_tile(subject);
  return subjects;
}

BILLFISH_RUN_ON(Weights, with_tiles_as_repeats(all_subjects()));

class WeightsWithE8m0 : public BackendTest {
 protected:
  // Of a matrix with ordinary scales.
  [[nodiscard]] static int64_t usual_exact_matrices() { return is_int8() && !is_mxfp4() ? 1 : 0; }

  // Block-scaled tensor cores take any scales.
  [[nodiscard]] static bool fuses() {
    return is_mxfp4() && !is_exact() && !std::string_view(GetParam().backend->name()).starts_with("sm120");
  }
};

// Lowers all but the first block of each row, further than the exponent of e4m3 can follow.
void spread_scales(OwnedMatrix& matrix) {
  const auto columns = static_cast<size_t>(scale_columns(matrix.encoding, matrix.k));
  for (size_t index = 0; index < matrix.scales.size(); ++index) {
    if (index % columns != 0) matrix.scales[index] -= 30;
  }
}

TEST_P(WeightsWithE8m0, WhoseScalesCannotFuseStayExactAndAreCounted) {
  OwnedMatrix weight = random_weight(40, 256);
  EXPECT_EQ(prepared(weight).layer.info().exact_matrices, usual_exact_matrices());
  spread_scales(weight);
  const LinearRig rig = prepared(weight);
  const int64_t counted = rig.layer.info().exact_matrices;
  EXPECT_EQ(counted, fuses() ? 1 : usual_exact_matrices());

  // Only the small blocks meet a non-zero input, so flushing them cannot pass.
  Bits input = random_rows(24, 256);
  for (int64_t token = 0; token < 24; ++token) std::fill_n(&input[token * 256], block_k(encoding()), 0);
  const Bits output = rig.run(input);
  expect_close(output, weight, input);
  if (counted == 0) return;
  const auto exact = reference::linear(encoding(), weight.view(), reference::widen(input, target.dtype));
  EXPECT_LE(reference::worst_row_error(reference::widen(output, target.dtype), exact, 40),
            reference::kGemmTolerance);
}

TEST_P(WeightsWithE8m0, ThatFuseAndThatDoNotMayShareALayer) {
  ExpertsShape shape = small_shape();
  shape.hidden = shape.width = 160;
  Model model(shape);
  spread_scales(model.routed[1].up);
  spread_scales(model.routed[2].down);
  ExpertsRig rig = prepared(model);
  const int64_t usual = usual_exact_matrices() * 3 * shape.experts;
  EXPECT_EQ(rig.layer.info().exact_matrices, fuses() ? 3 : usual) << "a gate shares its up's fate";
  for (const int64_t tokens : {2, 20}) {
    const Batch batch = batch_for(shape, tokens);
    expect_close(rig.run(batch), model, batch);
  }
  Model(shape).prepare(rig);
  EXPECT_EQ(rig.layer.info().exact_matrices, usual);
}

BILLFISH_RUN_ON(WeightsWithE8m0, subjects_with({BILLFISH_MXFP4, BILLFISH_FP8_BLOCK}), "memcheck-small");

}  // namespace
}  // namespace billfish::testing
