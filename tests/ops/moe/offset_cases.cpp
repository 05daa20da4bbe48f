// Tensors of more than 2^31 elements and 2^32 bytes. Each repeats a few rows, and is made and mostly left on
// the GPU. The periods are no powers of two, so an offset that wraps finds another row.
#include "core/error.hpp"
#include "support/harness.hpp"

namespace billfish::testing {
namespace {

template <typename T>
Buffer repeated(const Device& device, const std::vector<T>& period, size_t bytes) {
  Buffer buffer(device, bytes);
  if (bytes == 0) return buffer;
  buffer.write(0, period.data(), period.size() * sizeof(T));
  for (size_t done = period.size() * sizeof(T); done < bytes; done *= 2) {
    buffer.write(done, buffer.data(), std::min(done, bytes - done));
  }
  return buffer;
}

Bits read_elements(const Buffer& buffer, int64_t first, int64_t count) {
  Bits bits(count);
  buffer.read(first * sizeof(uint16_t), bits.data(), count * sizeof(uint16_t));
  return bits;
}

class LargeGpuOffsets : public BackendTest {
 protected:
  static constexpr int64_t kTokens = kMaxTokens;
  static constexpr int64_t kPeriod = 1021;  // enough short rows that the error of fp8 is no matter of chance

  static void unless_out_of_memory(const std::function<void()>& body) {
    try {
      body();
    } catch (const Failure& failure) {
      if (failure.status() != BILLFISH_OUT_OF_MEMORY) throw;
      GTEST_SKIP() << "the GPU has less than 16 GB free";
    }
  }

  // Runs `kTokens` rows that repeat `period`, and returns the first period's output. Some periods along the
  // batch, and its last rows, must have the same bits.
  template <typename SomeRig, typename... Routings>
  [[nodiscard]] Bits run_the_most_tokens(const SomeRig& rig, const Bits& period,
                                         const Routings&... routing) const {
    const billfish_layer_info info = rig.layer.info();
    const Buffer input = repeated(target.device, period, kTokens * info.inputs * 2);
    Buffer output(target.device, kTokens * info.outputs * 2);
    Buffer workspace(target.device, rig.layer.workspace_bytes(kTokens));
    output.fill(kPoison);
    workspace.fill(kPoison);
    rig.layer.run({.struct_size = sizeof(Call),
                   .tokens = kTokens,
                   .input = input.data(),
                   .output = output.data(),
                   .storage = rig.storage.data(),
                   .workspace = workspace.data(),
                   .workspace_bytes = workspace.size()},
                  routing...);
    Bits first = read_elements(output, 0, kPeriod * info.outputs);
    for (int64_t eighths = 1; eighths <= 8; ++eighths) {
      const int64_t token = (kTokens * eighths / 8 - 1) / kPeriod * kPeriod;
      const int64_t count = std::min(kPeriod, kTokens - token);
      EXPECT_TRUE(same_bits(read_elements(output, token * info.outputs, count * info.outputs),
                            slice_rows(first, info.outputs, 0, count)))
          << "from token " << token;
    }
    return first;
  }
};

TEST_P(LargeGpuOffsets, ReachTheMostTokensInALinearLayer) {
  target.batch_invariant = true;
  const OwnedMatrix weight = random_weight(136, 160, true);
  const Bits period = random_rows(kPeriod, weight.k);
  unless_out_of_memory([&] { expect_close(run_the_most_tokens(prepared(weight), period), weight, period); });
}

TEST_P(LargeGpuOffsets, ReachTheMostTokensInExperts) {
  target.batch_invariant = true;
  ExpertsShape shape = small_shape(5, 2);
  shape.hidden = 32;
  const Model model(shape);
  const Batch period = batch_for(shape, kPeriod);
  unless_out_of_memory([&] {
    const Buffer ids = repeated(target.device, period.ids, kTokens * shape.top_k * sizeof(int32_t));
    const Buffer weights = repeated(target.device, period.weights, ids.size());
    const Routing routing{sizeof(Routing), ids.data(), weights.data(), BILLFISH_I32, BILLFISH_F32};
    expect_close(run_the_most_tokens(prepared(model), period.input, routing), model, period);
  });
}

TEST_P(LargeGpuOffsets, ReachTheLastRowsOfAMatrixPastFourGibibytes) {
  constexpr int64_t kRowBytes = 4224;
  constexpr int64_t kRows = 384;  // whole blocks of scales
  constexpr int64_t kFeatures = kMaxDimension / kRows * kRows;
  const OwnedMatrix period = random_weight(kRows, kRowBytes * 32 / value_row_bytes(encoding(), 32));
  unless_out_of_memory([&] {
    const Buffer values = repeated(target.device, period.values, kFeatures / kRows * period.values.size());
    const Buffer scales = repeated(target.device, period.scales, kFeatures / kRows * period.scales.size());
    const Buffer global_scale(target.device, period.global_scale);
    Matrix matrix = period.view();
    matrix.features = kFeatures;
    matrix.values = values.data();
    matrix.scales = scales.data();
    matrix.global_scale = global_scale.data();
    const LinearShape shape{sizeof(LinearShape), kFeatures, period.k, encoding()};
    LinearRig rig(target.device, {shape, target, *GetParam().backend});
    rig.prepare(matrix, BILLFISH_DEVICE_MEMORY);
    // On either side of where SM90 changes kernels.
    for (const int64_t tokens : {2, 33}) {
      const Bits input = random_rows(tokens, period.k);
      const Bits output = rig.run(input);
      Bits last;
      for (auto row_end = output.begin(); row_end != output.end();) {
        row_end += kFeatures;
        last.insert(last.end(), row_end - kRows, row_end);
      }
      expect_close(last, period, input);
    }
  });
}

BILLFISH_RUN_ON(LargeGpuOffsets, unforced_gpu_subjects(), label::large());

}  // namespace
}  // namespace billfish::testing
