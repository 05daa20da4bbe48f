// The ops' tables with every GPU kernel built, on the host model. This is not a run on hardware.
#include <gmock/gmock.h>

#include <fstream>
#include <sstream>

#include "cuda/model/runtime.hpp"
#include "formats/table.hpp"
#include "select/every_operation.hpp"
#include "select/scoped_variable.hpp"

namespace billfish::testing {
namespace {

Device imagined_gpu(int architecture) { return select::imagined_machine(architecture).describe_gpu(0); }

TEST(OperationsOnHostModel, PassOnEveryTile) {
  gpu_model::act_as(90);
  expect_every_kernel_to_pass(cuda::describe_device(0));
  gpu_model::act_as(86);
}

// The tile, or the error.
std::string gemm_choice(int architecture, const char* backend = nullptr,
                        billfish_format format = BILLFISH_FP8_BLOCK) {
  const RowMajorParams params{{.m = 1, .n = 128, .k = 128, .groups = 1},
                              {{.encoding = {format, 1, 128}}},
                              {{.encoding = {format, 128, 128}}}};
  try {
    const auto [kernel, tile] =
        select::choose<ops::RowMajorGemm>(imagined_gpu(architecture), params, backend);
    return kernel->tiles[tile].name;
  } catch (const Failure& failure) {
    return failure.what();
  }
}

TEST(Steering, TakesTheFirstKernelThatCanRunTheCall) {
  EXPECT_EQ(gemm_choice(90), "sm90/32x64");
  EXPECT_EQ(gemm_choice(80), "sm80/16x16k8");
  EXPECT_EQ(gemm_choice(90, nullptr, BILLFISH_PLAIN_BF16), "sm80/16x16k8");
  EXPECT_EQ(gemm_choice(75),
            "this call cannot run on cuda:0: it needs wgmma, which only SM90 has, and this GPU is "
            "SM75; it needs SM80 or later, and this GPU is SM75");
}

TEST(Steering, NeverReplacesWhatTheCallNames) {
  const ScopedVariable demand("BILLFISH_BACKEND", "sm90");
  EXPECT_EQ(gemm_choice(90, "sm80"), "sm80/16x16k8");
  EXPECT_EQ(gemm_choice(90, "sm80/128x64"), "sm80/128x64");
  EXPECT_EQ(gemm_choice(90, "sm90", BILLFISH_PLAIN_BF16), "call.backend is 'sm90', but the weights are bf16");
  EXPECT_EQ(gemm_choice(90, "sm80/1x1"), "call.backend is 'sm80/1x1', but this call has no such tile");
  EXPECT_EQ(gemm_choice(90, "sm89"), "call.backend is 'sm89', but on a GPU it must be sm80 or sm90");
  EXPECT_EQ(gemm_choice(90, "cpu"), "call.backend is 'cpu', but on a GPU it must be sm80 or sm90");
}

TEST(Steering, ReadsTheBackendOfLayersFromTheEnvironment) {
  const auto with = [](const char* name, const char* value, int architecture,
                       billfish_format format = BILLFISH_FP8_BLOCK) {
    const ScopedVariable variable(name, value);
    return gemm_choice(architecture, nullptr, format);
  };
  for (const char* like_sm80 : {"sm80", "sm89", "sm120"})
    EXPECT_EQ(with("BILLFISH_BACKEND", like_sm80, 90), "sm80/16x16k8");
  EXPECT_EQ(with("BILLFISH_BACKEND", "cpu-avx2", 90), "sm90/32x64");
  EXPECT_EQ(with("BILLFISH_BACKEND", "sm90", 90, BILLFISH_PLAIN_BF16), "sm80/16x16k8");
  EXPECT_EQ(with("BILLFISH_BACKEND", "sm90", 80),
            "BILLFISH_BACKEND is 'sm90', but it needs wgmma, which only SM90 has, and this GPU is SM80");
  EXPECT_EQ(with("BILLFISH_BACKEND", "marlin", 90),
            "BILLFISH_BACKEND is 'marlin', but on a GPU it must be sm80 or sm90");
  EXPECT_EQ(with("BILLFISH_DISABLE", "sm120, sm90", 90), "sm80/16x16k8");
  EXPECT_EQ(with("BILLFISH_DISABLE", "sm80", 90, BILLFISH_PLAIN_BF16), "sm80/16x16k8");
}

TEST(Steering, GivesTheFallbacksReasonWhenTheEnvironmentsBackendIsNotTheCause) {
  const ScopedVariable demand("BILLFISH_BACKEND", "sm90");
  auto& failed = select::failed_rows<ops::RowMajorGemm>(imagined_gpu(90));
  const auto rows = ops::RowMajorGemm::kernels();
  const uint64_t before = failed.exchange(
      select::row_bit(*std::ranges::find(rows, select::kSm80, &select::Kernel<ops::RowMajorGemm>::family)));
  EXPECT_EQ(gemm_choice(90, nullptr, BILLFISH_PLAIN_BF16),
            "this call cannot run on cuda:0: the weights are bf16; it has failed its probe");
  const ScopedVariable disable("BILLFISH_DISABLE", "sm90");
  EXPECT_EQ(gemm_choice(90), "this call cannot run on cuda:0: it has failed its probe");
  EXPECT_EQ(gemm_choice(90, "sm90"), "sm90/32x64");
  failed = before;
}

// The host model lists 120 and not 121.
TEST(Families, RunOnSm121FromABuildForSm120) {
  EXPECT_EQ(select::unsupported_device(select::kSm120, imagined_gpu(121)), std::nullopt);
}

template <typename Op, typename Allows>
std::string support_row(const std::string& title, Allows allows) {
  std::string row = "| " + title + " |";
  for (const select::Family family : {select::kSm80, select::kSm89, select::kSm90, select::kSm120}) {
    size_t tiles = 0;
    for (const select::Kernel<Op>& kernel : Op::kernels()) {
      if (kernel.family == family && allows(kernel)) tiles += std::max<size_t>(kernel.tiles.size(), 1);
    }
    row += tiles == 0 ? " |" : fmt::format(" {} |", tiles);
  }
  return row.find_first_of("0123456789", title.size() + 2) == row.npos ? "" : row + "\n";
}

std::string support_table() {
  std::string names = "| |";
  std::string runs_on = "| Runs on |";
  std::string tested_on = "| Has run on |";
  for (const select::Family family : {select::kSm80, select::kSm89, select::kSm90, select::kSm120}) {
    const select::FamilyInfo& info = select::kFamilies[family];
    names += fmt::format(" `{}` |", info.name);
    const std::string later = info.newest == 0 ? " and later" : fmt::format(", SM{}", info.newest);
    runs_on += fmt::format(" SM{}{} |", info.oldest, info.newest == info.oldest ? "" : later);
    tested_on += info.tested_on == 0 ? " No GPU |" : fmt::format(" SM{} |", info.tested_on);
  }
  std::string table = names + "\n|---|--:|--:|--:|--:|\n" + runs_on + "\n" + tested_on + "\n";
  for (const FormatInfo& format : kFormats) {
    for (const auto& [activations, name] : {std::pair{BILLFISH_ACTIVATIONS_EXACT, "exact"},
                                            {BILLFISH_ACTIVATIONS_FP8, "fp8"},
                                            {BILLFISH_ACTIVATIONS_INT8, "int8"}}) {
      const auto is_for = [&, wanted = activations](const auto& kernel) {
        return kernel.layout.format == format.id && kernel.layout.activations() == wanted &&
               kernel.why_not({.projection = {format.usual_encoding(), 128, 128}, .dense = true}) == nullptr;
      };
      table += support_row<ops::Gemm>(fmt::format("Layers: {}, `{}`", format.title, name), is_for);
    }
  }
  ops::for_each_op([&]<typename Op>(Op) {
    table += support_row<Op>(fmt::format("`{}`", Op::kName), [](const auto&) { return true; });
  });
  return table;
}

TEST(SupportTable, IsInTheDocs) {
  std::stringstream page;
  page << std::ifstream(BILLFISH_DOCS "/selection.md").rdbuf();
  const std::string table = support_table();
  EXPECT_NE(page.str().find("\n" + table + "\n"), std::string::npos) << "docs/selection.md should have:\n\n"
                                                                     << table;
}

}  // namespace
}  // namespace billfish::testing
