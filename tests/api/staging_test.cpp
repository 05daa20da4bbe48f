// Preparing from host memory, which passes through a staging buffer.
#include "ops/gemm/packing/prepare.hpp"

#include "cuda/model/runtime.hpp"
#include "cuda/runtime/runtime.hpp"
#include "formats/packed.hpp"
#include "ops/moe/op.hpp"
#include "support/examples.hpp"
#include "support/subjects.hpp"

namespace billfish::testing {
namespace {

constexpr size_t kExtraLimit = 256'000'000;
constexpr Encoding kPerTensorFp8{BILLFISH_FP8_BLOCK, kMaxDimension, kMaxDimension};

size_t extra_device_bytes(const Projection& projection, int experts) {
  // Every row is the same row, so that a matrix of any size costs the host nothing.
  const OwnedMatrix row = reference::random_matrix({projection.encoding, 1, projection.k, false, true}, 1);
  Matrix matrix = row.view();
  matrix.features = projection.features;
  matrix.values_stride = matrix.scales_stride = matrix.bias_stride = 0;
  const std::vector<PackParams> batch(experts, {matrix, matrix, nullptr});

  const gpu_model::DryRun dry_run;
  cuda::backends().back()->prepare({cuda::describe_device(0)}, projection, batch, BILLFISH_HOST_MEMORY,
                                   nullptr);
  return dry_run.extra_bytes();
}

TEST(Staging, DoesNotGrowWithTheExperts) {
  for (const Encoding& encoding : {kMxfp4, kFp8Block}) {
    const Projection gate_up{encoding, 3072, 7168, true, true};
    const size_t for_one = extra_device_bytes(gate_up, 1);
    EXPECT_GT(for_one, 0);
    EXPECT_LE(for_one, kExtraLimit);
    EXPECT_EQ(extra_device_bytes(gate_up, kMaxExperts), for_one);
  }
}

TEST(Staging, IsBoundedForAnyShape) {
  for (const Encoding& encoding : {kMxfp4, kFp8Block, kPerTensorFp8, kNvfp4, kPlainBf16}) {
    for (const bool gated : {false, true}) {
      for (const int64_t k : {32, 7168, 1 << 20}) {
        EXPECT_LE(extra_device_bytes({encoding, kMaxDimension, k, gated, true}, 1), kExtraLimit)
            << "format " << encoding.format << ", gated " << gated << ", k " << k;
      }
    }
  }
}

TEST(Staging, InPiecesGivesTheSameBytes) {
  const cuda::Stream stream{cuda::describe_device(0), nullptr};
  for (const Encoding& encoding :
       {kMxfp4, kFp8Block, kPerTensorFp8, kNvfp4, kPlainBf16, Encoding{BILLFISH_FP8_BLOCK, 96, 32},
        Encoding{BILLFISH_INT4, 0, 32}, Encoding{BILLFISH_FP8_ROW}, Encoding{BILLFISH_MXFP8}}) {
    for (const bool gated : {false, true}) {
      const Projection projection{encoding, 810, 96, gated, true};
      const OwnedMatrix first = reference::random_matrix(projection, 1);
      const OwnedMatrix second = reference::random_matrix(projection, 2);
      const auto prepared = [&](size_t staging_bytes) {
        const Buffer packed_blocks(stream.device, cuda::packed_layout(projection).bytes);
        const PackParams params{first.view(), second.view(), packed_blocks.data()};
        cuda::pack_weights(stream, projection, {&params, 1}, BILLFISH_HOST_MEMORY, cuda::Packing::kExact,
                           staging_bytes);
        return packed_blocks.to_host<uint8_t>();
      };
      const std::vector<uint8_t> whole = prepared(cuda::kStagingBytes);
      for (const size_t staging_bytes : {1, 45'000}) {
        EXPECT_TRUE(prepared(staging_bytes) == whole)
            << "blocks of " << block_rows(encoding) << " rows, gated " << gated << ", " << staging_bytes;
      }
    }
  }
}

}  // namespace
}  // namespace billfish::testing
