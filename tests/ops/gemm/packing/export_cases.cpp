// Export after prepare gives back every byte, and writes no other.
#include <fmt/core.h>

#include <algorithm>
#include <deque>

#include "api/storage.hpp"
#include "support/harness.hpp"

namespace billfish::testing {
namespace {

// Poisoned memory for a copy of a matrix, at odd addresses and with `gap` bytes after each row.
class Receiver {
 public:
  Receiver(const Device& device, const Encoding& encoding, const Matrix& matrix, int64_t gap)
      : device_(device),
        gap_(gap),
        to_{.struct_size = sizeof(Destination),
            .features = matrix.features,
            .k = matrix.k,
            .scales_dtype = matrix.scales_dtype,
            .bias_dtype = matrix.bias_dtype} {
    to_.values =
        add("values", matrix.values, matrix.features, value_row_bytes(encoding, matrix.k), to_.values_stride);
    to_.scales = add("scales", matrix.scales, scale_rows(encoding, matrix.features),
                     scale_columns(encoding, matrix.k) * dtype_bytes(matrix.scales_dtype), to_.scales_stride);
    to_.bias = add("bias", matrix.bias, matrix.features, dtype_bytes(matrix.bias_dtype), to_.bias_stride);
    int64_t unused = 0;
    to_.global_scale = add("global scale", matrix.global_scale, 1, sizeof(float), unused);
  }

  [[nodiscard]] const Destination& destination() const { return to_; }

  void expect_the_matrix() const {
    for (const Tensor& tensor : tensors_) {
      EXPECT_TRUE(tensor.memory.read() == tensor.expected) << "in the " << tensor.name;
      tensor.memory.expect_intact(tensor.name);
    }
  }

  [[nodiscard]] bool is_untouched() const {
    return std::ranges::all_of(tensors_, [](const Tensor& tensor) {
      return tensor.memory.read() == std::vector(tensor.expected.size(), kPoison);
    });
  }

 private:
  struct Tensor {
    const char* name;
    GuardedBuffer memory;
    std::vector<uint8_t> expected;
  };

  void* add(const char* name, const void* dense, int64_t rows, int64_t row_bytes, int64_t& stride) {
    if (dense == nullptr) return nullptr;
    stride = gap_ == 0 ? 0 : row_bytes + gap_;
    std::vector expected(1 + rows * (row_bytes + gap_), kPoison);
    for (int64_t row = 0; row < rows; ++row) {
      std::copy_n(static_cast<const uint8_t*>(dense) + row * row_bytes, row_bytes,
                  &expected[1 + row * (row_bytes + gap_)]);
    }
    tensors_.push_back({name, GuardedBuffer(device_, expected.size()), expected});
    return tensors_.back().memory.data() + 1;
  }

  Device device_;
  int64_t gap_;
  Destination to_;
  std::vector<Tensor> tensors_;
};

class Export : public BackendTest {
 protected:
  // Prepares `matrix`, which is dense and has the shape of `like`, and exports it in every way.
  void expect_round_trip(const OwnedMatrix& like, const Matrix& matrix) const {
    SCOPED_TRACE(fmt::format("a weight of [{}, {}]", like.features, like.k));
    LinearRig rig = unprepared(like);
    rig.prepare(matrix);
    const std::vector<uint8_t> before = rig.storage.read();
    for (const billfish_memory memory : {BILLFISH_HOST_MEMORY, BILLFISH_DEVICE_MEMORY}) {
      for (const int64_t gap : {0, 3}) {
        const Receiver receiver(memory == BILLFISH_HOST_MEMORY ? Device() : target.device, like.encoding,
                                matrix, gap);
        rig.layer.export_to(receiver.destination(), rig.transfer(memory));
        receiver.expect_the_matrix();
      }
    }
    EXPECT_TRUE(rig.storage.read() == before);
  }
  void expect_round_trip(const OwnedMatrix& weight) const { expect_round_trip(weight, weight.view()); }

  void expect_experts(const ExpertsRig& rig, const Model& model, int first, int count,
                      billfish_memory memory) const {
    const bool shared = first == BILLFISH_SHARED_EXPERT;
    std::deque<Receiver> receivers;
    const auto receive = [&](const Matrix& matrix) {
      return receivers
          .emplace_back(memory == BILLFISH_HOST_MEMORY ? Device() : target.device,
                        shared ? model.shape.shared_encoding : encoding(), matrix, count % 2)
          .destination();
    };
    std::vector<ExpertDestinations> experts;
    for (int expert = first; expert < first + count; ++expert) {
      const ExpertMatrices view = model.view(expert);
      experts.push_back({receive(view.gate), receive(view.up), receive(view.down)});
    }
    rig.layer.export_to(first, experts, rig.transfer(memory));
    for (const Receiver& receiver : receivers) receiver.expect_the_matrix();
  }

  void suit_scales(OwnedMatrix& matrix) const {
    if (needs_powers_of_two(GetParam(), target)) round_scales_to_powers_of_two(matrix);
  }
};

TEST_P(Export, GivesBackALinearLayerOfAnyShape) {
  const int64_t step = k_multiple(encoding());
  for (const auto& [features, k] : {std::pair{1, step}, {67, 3 * step}, {129, 256 + step}, {256, 128}}) {
    expect_round_trip(random_weight(features, k, features % 2 == 1));
  }
}

TEST_P(Export, GivesBackBiasesInTheirOwnType) {
  const OwnedMatrix weight = random_weight(70, 32, true);
  std::vector<uint32_t> bits(70);
  for (size_t index = 0; index < bits.size(); ++index) bits[index] = scramble(1, index);
  bits[0] = 0x80000000;  // negative zero
  bits[1] = 0xFF817D01;  // NaNs with payloads
  for (const DType dtype : {BILLFISH_BF16, BILLFISH_F16, BILLFISH_F32}) {
    Matrix matrix = weight.view();
    matrix.bias = bits.data();
    matrix.bias_dtype = dtype;
    matrix.bias_stride = 0;
    expect_round_trip(weight, matrix);
  }
}

LABELLED_TEST_P(Export, GivesBackAllExpertsOrSomeAfterAnUpdate, "racecheck-small") {
  ExpertsShape shape = small_shape(19);
  shape.encoding = encoding_for_f32();
  shape.width = 160;
  shape.shared_width = 32;
  shape.gate_up_bias = shape.down_bias = 1;
  Model model(shape, 1, BILLFISH_BF16);
  OwnedExpert update = reference::random_expert(shape, 2, 2, BILLFISH_F32);
  const auto suit_expert = [&](OwnedExpert& expert) {
    for (OwnedMatrix* matrix : {&expert.gate, &expert.up, &expert.down}) suit_scales(*matrix);
  };
  std::ranges::for_each(model.routed, suit_expert);
  suit_expert(model.shared);
  suit_expert(update);
  ExpertsRig rig = prepared(model);
  model.routed[2] = update;
  rig.prepare(2, {model.view(2)});
  expect_experts(rig, model, 0, shape.experts, BILLFISH_DEVICE_MEMORY);
  expect_experts(rig, model, 1, 2, BILLFISH_HOST_MEMORY);
  expect_experts(rig, model, BILLFISH_SHARED_EXPERT, 1, BILLFISH_HOST_MEMORY);
}

// The way from a GPU to the host, which this takes on a CPU too.
TEST_P(Export, MayPassThroughDenseStandIns) {
  const OwnedMatrix weight = random_weight(130, 160, true);
  const LinearRig rig = prepared(weight);
  const Receiver receiver({}, encoding(), weight.view(), 3);
  const UnpackParams params{receiver.destination(), {}, rig.storage.data() + kHeaderBytes};
  api::export_to_host(*GetParam().backend, target, {encoding(), 130, 160, false, true}, {&params, 1},
                      nullptr);
  receiver.expect_the_matrix();
}

TEST_P(Export, RefusesAnotherTypeBeforeItWrites) {
  const OwnedMatrix weight = random_weight(8, 32, true);
  const LinearRig rig = prepared(weight);
  Matrix other = weight.view();
  other.bias_dtype = BILLFISH_F16;
  const Receiver receiver({}, encoding(), other, 0);
  EXPECT_TRUE(is_refused([&] { rig.layer.export_to(receiver.destination(), rig.transfer()); },
                         BILLFISH_INVALID_ARGUMENT, {"bias_dtype is F16, but must be BF16"}));
  EXPECT_TRUE(receiver.is_untouched());
}

BILLFISH_RUN_ON(Export, unforced(all_subjects()));

class ExportOfScales : public Export {};

// The first byte is far from the others, as a backend that shifts or fuses a row's scales must remember.
TEST_P(ExportOfScales, GivesBackExtremeOnesAndThoseOfZeros) {
  for (const auto& [first, others] : {std::pair{0, 1}, {0, 124}, {126, 0}, {3, 250}, {254, 160}}) {
    OwnedMatrix weight = random_weight(40, 256);
    // Of e4m3 this leaves no NaN, and for a GPU no sign.
    const int mask = weight.scales_dtype != BILLFISH_E4M3 ? 0xFF : is_gpu() ? 0x77 : 0xF7;
    const int64_t columns = scale_columns(encoding(), 256);
    for (int64_t index = 0; index < std::ssize(weight.scales); ++index) {
      weight.scales[index] = (index % columns == 0 ? first : others + index % 3) & mask;
    }
    for (int64_t row = 0; row < 40; ++row) {
      std::fill_n(&weight.values[row * value_row_bytes(encoding(), 256)],
                  value_row_bytes(encoding(), block_k(encoding())), row % 2 * 0x80);
    }
    expect_round_trip(weight);
  }
}

TEST_P(ExportOfScales, GivesBackEveryByte) {
  const int count = GetParam().format == BILLFISH_NVFP4 ? 0x7F : 0xFF;
  OwnedMatrix weight = random_weight(count, 64);
  const int64_t columns = scale_columns(encoding(), 64);
  for (int64_t index = 0; index < std::ssize(weight.scales); ++index) weight.scales[index] = index / columns;
  expect_round_trip(weight);
}

BILLFISH_RUN_ON(ExportOfScales,
                unforced(subjects_with({BILLFISH_MXFP4, BILLFISH_NVFP4, BILLFISH_FP8_BLOCK, BILLFISH_MXFP8})),
                "memcheck-small");

class ExportOfBlocks : public Export {};

TEST_P(ExportOfBlocks, GivesBackAnySidesAndAnyTypeOfScale) {
  for (const auto& [rows, k] : {std::pair{32, 32}, {128, 128}, {96, 160}, {1 << 20, 1 << 20}}) {
    for (const DType dtype : {BILLFISH_E8M0, BILLFISH_F32, BILLFISH_BF16, BILLFISH_F16}) {
      OwnedMatrix weight = reference::random_matrix({{BILLFISH_FP8_BLOCK, rows, k}, 200, 352}, 1, dtype);
      suit_scales(weight);
      expect_round_trip(weight);
    }
  }
}

BILLFISH_RUN_ON(ExportOfBlocks, unforced(block_subjects()));

class ExportOfFloatScales : public Export {};

TEST_P(ExportOfFloatScales, GivesBackAnyGroupsAndAnyTypeOfScale) {
  const bool has_groups = GetParam().format == BILLFISH_INT4;
  for (const int group : has_groups ? std::vector{32, 64, 96, 352, kWholeRow} : std::vector{0}) {
    for (const DType dtype : {BILLFISH_F32, BILLFISH_BF16, BILLFISH_F16}) {
      const int rows = dtype == BILLFISH_F32 && group < 352 ? BILLFISH_F32_SCALES : 0;
      OwnedMatrix weight = reference::random_matrix({{GetParam().format, rows, group}, 70, 352}, 1, dtype);
      // Negative zero, and the smallest subnormal.
      restore_float(weight.scales.data(), dtype, 0, -0.0F);
      std::fill_n(&weight.scales[dtype_bytes(dtype)], dtype_bytes(dtype), 0);
      weight.scales[dtype_bytes(dtype)] = 1;
      expect_round_trip(weight);
    }
  }
}

BILLFISH_RUN_ON(ExportOfFloatScales, unforced(subjects_with({BILLFISH_INT4, BILLFISH_FP8_ROW})));

}  // namespace
}  // namespace billfish::testing
