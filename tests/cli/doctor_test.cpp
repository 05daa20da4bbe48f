// `billfish doctor`, and what the other commands say about selection.
#include <billfish/tiles.h>
#include <gmock/gmock.h>

#include <fmt/core.h>

#include <future>

#include "cli/program_fixture.hpp"
#include "common.hpp"
#include "doctor/tiles.hpp"
#include "select/scoped_variable.hpp"
#include "support/labels.hpp"

namespace billfish::testing {
namespace {

using Json = std::map<std::string, std::string>;

// The paths of an array's elements.
std::vector<std::string> elements(const Json& json, const std::string& array) {
  std::vector<std::string> paths;
  while (json.contains(array + "." + std::to_string(paths.size()))) {
    paths.push_back(array + "." + std::to_string(paths.size()));
  }
  return paths;
}

std::string unquoted(const std::string& text) { return text.substr(1, text.size() - 2); }

std::string advice_for(const cli::Survey& survey) {
  std::string text;
  for (const std::string& paragraph : cli::advice_on(survey)) text += paragraph + "\n";
  return text;
}

TEST_F(Program, DoctorGivesAChoiceForEachFormatAndTypeOfActivations) {
  const Outcome outcome = billfish({"doctor", "--json", "--device", "cpu"});
  ASSERT_TRUE(ends_with_code(outcome, 0));
  const Json json = outcome.json();
  EXPECT_GT(json.at("device").size(), 2U);
  std::string seen;
  for (const std::string& choice : elements(json, "choices")) {
    const std::string activations = unquoted(json.at(choice + ".activations"));
    seen += fmt::format("{}/{} ", unquoted(json.at(choice + ".format")), activations);
    EXPECT_TRUE(activations != "exact" || json.at(choice + ".backend").starts_with("\"cpu"));
    for (const std::string& rejected : elements(json, choice + ".rejected")) {
      EXPECT_NE(json.at(rejected + ".backend"), json.at(choice + ".backend"));
      EXPECT_GT(json.at(rejected + ".reason").size(), 2U);
    }
  }
  EXPECT_EQ(
      seen,
      "mxfp4/exact mxfp4/fp8 mxfp4/int8 fp8_block/exact fp8_block/fp8 fp8_block/int8 nvfp4/exact nvfp4/fp8 "
      "nvfp4/int8 int4/exact int4/fp8 int4/int8 fp8_row/exact fp8_row/fp8 fp8_row/int8 mxfp8/exact "
      "mxfp8/fp8 mxfp8/int8 ");
}

TEST_F(Program, DoctorProbesEveryOtherOperation) {
  const Json json = billfish({"doctor", "--json", "--device", "cpu"}).json();
  std::string seen;
  for (const std::string& operation : elements(json, "operations")) {
    seen += unquoted(json.at(operation + ".operation")) + " ";
    EXPECT_EQ(json.at(operation + ".backends.0"), "\"cpu\"");
    EXPECT_GT(std::stod(json.at(operation + ".probe_ms")), 0);
  }
  EXPECT_TRUE(seen.starts_with("quantize requantize scales gemm router prenorm indexer topk ")) << seen;
}

Label::Reason finds_a_gpu() { return cuda::unavailable() ? Label::Reason() : "this machine has one"; }
Label::Reason missing_cuda() { return BILLFISH_CUDA_BUILT ? Label::Reason() : "this build has none"; }

LABELLED_TEST_F(Program, DoctorSaysWhyThereIsNoGpu, {"no-gpu", finds_a_gpu}) {
  const auto reason = cuda::unavailable();
  const Outcome outcome = billfish({"doctor"});
  EXPECT_TRUE(ends_with_code(outcome, 0));
  EXPECT_TRUE(mentions(outcome.out, {billfish_version(), "mxfp4", "layers run on the CPU"}));
  if (!BILLFISH_CUDA_BUILT) return;
  EXPECT_TRUE(mentions(outcome.out, {*reason}));
  EXPECT_TRUE(ends_with_code(billfish({"check", "model"}), 0, {"Running on the CPU", *reason}));
  EXPECT_EQ(billfish({"check", "model", "--device", "cpu"}).err.find("Running on"), std::string::npos);
}

LABELLED_TEST_F(Program, DoctorSaysThatADriverIsTooOld, {"cuda-build", missing_cuda}) {
  const ScopedVariable driver("LD_LIBRARY_PATH", BILLFISH_OLD_DRIVER);
  const Outcome outcome = billfish({"doctor", "--json"});
  ASSERT_TRUE(ends_with_code(outcome, 0));
  const Json json = outcome.json();
  EXPECT_EQ(unquoted(json.at("cuda_driver")), "11.8");
  EXPECT_TRUE(mentions(json.at("choices.0.rejected.0.reason"), {"supports CUDA 11.8"}));
  EXPECT_TRUE(mentions(json.at("advice.0"), {"too old", "Install"}));
  EXPECT_TRUE(ends_with_code(billfish({"check", "model", "--device", "cuda"}), 1, {"supports CUDA 11.8"}));
}

TEST_F(Program, DoctorPlansForEveryListedArchitecture) {
  for (const char* name : {"sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_103", "sm_120", "sm_121"}) {
    const Outcome outcome = billfish({"doctor", "--as-device", name, "--json"});
    ASSERT_TRUE(ends_with_code(outcome, 0));
    const Json json = outcome.json();
    EXPECT_EQ(unquoted(json.at("device")), name);
    EXPECT_EQ(json.at("choices.0.probe_ms"), "null");
    if (json.at("choices.0.backend") == "null") {
      EXPECT_TRUE(mentions(json.at("advice.0"), {"build again with"}));
    } else {
      EXPECT_TRUE(json.at("choices.0.backend").starts_with("\"sm"));
    }
  }
  EXPECT_EQ(billfish({"doctor", "--as-device", "sm_120a", "--json"}).json()["architecture"], "120");
  EXPECT_EQ(billfish({"doctor", "--as-device", "sm90", "--json"}).json()["architecture"], "90");
  EXPECT_EQ(billfish({"doctor", "--as-device", "sm_75", "--json"}).json()["choices.0.backend"], "null");
}

TEST_F(Program, AWrongCallOfDoctorExitsWithTwo) {
  EXPECT_TRUE(ends_with_code(billfish({"doctor", "--as-device", "h100"}), 2, {"sm_86"}));
  EXPECT_TRUE(ends_with_code(billfish({"doctor", "--as-device", "sm_"}), 2, {"sm_XX"}));
  EXPECT_TRUE(ends_with_code(billfish({"doctor", "--as-device", "sm_85"}), 2, {"85", "121"}));
  EXPECT_TRUE(ends_with_code(billfish({"doctor", "--as-device", "sm_86", "--full"}), 2, {"excludes"}));
}

TEST_F(Program, DoctorHeedsTheEnvironmentAndNoticesATypo) {
  const std::string fastest =
      unquoted(billfish({"doctor", "--json", "--device", "cpu"}).json()["choices.0.backend"]);
  const ScopedVariable disabled("BILLFISH_DISABLE", fastest + ",sm_90");
  EXPECT_TRUE(mentions(billfish({"doctor", "--device", "cpu"}).out,
                       {fastest + ": BILLFISH_DISABLE turns it off", "'sm_90', which is no backend"}));
  EXPECT_TRUE(ends_with_code(billfish({"check", "model", "--backend", fastest}), 1, {"BILLFISH_DISABLE"}));
}

TEST_F(Program, TheFullDoctorTriesAndTimesABackend) {
  const std::string fastest = billfish({"doctor", "--json", "--device", "cpu"}).json()["choices.0.backend"];
  const ScopedVariable demand("BILLFISH_BACKEND", unquoted(fastest));
  const Outcome outcome = billfish({"doctor", "--full", "--json"});
  ASSERT_TRUE(ends_with_code(outcome, 0));
  const Json json = outcome.json();
  EXPECT_GE(elements(json, "trials").size(), cli::kSurveyedFormats.size());
  for (const std::string& trial : elements(json, "trials")) {
    EXPECT_EQ(json.at(trial + ".backend"), fastest);
    EXPECT_EQ(json.at(trial + ".cases_passed"), "6");
    EXPECT_GT(std::stod(json.at(trial + ".probe_ms")), 0);
    EXPECT_GT(std::stod(json.at(trial + ".error_over_limit")), 0);
  }
  EXPECT_GT(std::stod(json.at("trials.0.timings.1.us")), 0);
  EXPECT_TRUE(elements(json, "tiles").empty());
}

TEST_F(Program, TheFullDoctorDoesNotPassByTryingNothing) {
  std::string names;
  for (const Candidate& candidate : plan_linear({.features = 1, .k = 32})) names += candidate.backend + ",";
  const ScopedVariable disabled("BILLFISH_DISABLE", names);
  EXPECT_TRUE(ends_with_code(billfish({"doctor", "--full"}), 1));
}

TEST_F(Program, WidenedWeightsPassTheCheck) {
  EXPECT_TRUE(ends_with_code(billfish({"check", "model", "--widen-weights", "--allow-requantizing"}), 0));
  const auto prepared_bytes = [&](std::vector<std::string> arguments) {
    arguments.insert(arguments.begin(),
                     {"bench", "model", "--tokens", "1", "--json", "--allow-requantizing"});
    return std::stod(billfish(arguments).json().at("prepared_bytes"));
  };
  EXPECT_GT(prepared_bytes({"--widen-weights"}), 1.5 * prepared_bytes({}));
}

TEST_F(Program, EightProcessesStartAtOnceWithNoCompilerAndWriteNoCache) {
  const Scratch home;
  const ScopedVariable path("PATH", home.path());
  const ScopedVariable home_folder("HOME", home.path());
  const ScopedVariable cache("XDG_CACHE_HOME", home.path());
  const ScopedVariable no_jit("CUDA_DISABLE_PTX_JIT", "1");
  const ScopedVariable no_driver_cache("CUDA_CACHE_DISABLE", "1");
  std::vector<std::future<Outcome>> runs(8);
  for (auto& run : runs) run = std::async(std::launch::async, [&] { return billfish({"check", "model"}); });
  for (auto& run : runs) EXPECT_TRUE(ends_with_code(run.get(), 0));
  EXPECT_TRUE(std::filesystem::is_empty(home.path()));
}

TEST(Advice, NamesTheCauseAndTheCure) {
  const auto without_gpu = [](int runtime, int driver) {
    return advice_for({.cuda = {runtime, driver}, .no_gpu = "CUDA finds no GPU"});
  };
  EXPECT_TRUE(mentions(without_gpu(0, 0), {"built without CUDA", "-DBILLFISH_WITH_CUDA=ON"}));
  EXPECT_TRUE(mentions(without_gpu(13000, 0), {"no NVIDIA driver", "install NVIDIA driver 580", "--gpus"}));
  EXPECT_TRUE(mentions(without_gpu(13000, 12040), {"too old", "CUDA 12.4", "driver 580", "toolkit 12.9"}));
  EXPECT_TRUE(mentions(without_gpu(12090, 11080), {"too old", "CUDA 11.8", "driver 525 or later."}));
  EXPECT_TRUE(mentions(without_gpu(13010, 13000), {"CUDA finds no GPU", "CUDA_VISIBLE_DEVICES"}));

  const auto with_gpu = [](int architecture, billfish_verdict verdict) {
    const Candidate candidate{.backend = "sm80", .verdict = verdict};
    cli::Choice choice{.rejected = {candidate}};
    if (verdict == BILLFISH_CHOSEN) choice = {.chosen = candidate};
    return advice_for({.device = {.kind = BILLFISH_CUDA, .architecture = architecture},
                       .cuda = {13000, 13000},
                       .choices = {choice}});
  };
  EXPECT_TRUE(mentions(with_gpu(75, BILLFISH_DECLINED), {"SM75", "SM80 (Ampere) or later", "--device cpu"}));
  EXPECT_TRUE(mentions(with_gpu(110, BILLFISH_DECLINED), {"-DBILLFISH_ARCHITECTURES=110"}));
  EXPECT_TRUE(mentions(with_gpu(86, BILLFISH_FAILED_PROBE), {"sm80 failed its probe", "doctor --full"}));
  EXPECT_EQ(with_gpu(86, BILLFISH_EXCLUDED), "");
  EXPECT_EQ(with_gpu(86, BILLFISH_CHOSEN), "");
}

// The planner's own time is under "".
cli::Contest contest_of(const std::map<std::string, double>& times) {
  const auto time = [&](const char* tile) -> std::optional<double> {
    const auto found = times.find(tile == nullptr ? "" : tile);
    if (found == times.end()) return std::nullopt;
    if (found->second < 0) throw std::runtime_error("it is wrong");
    return found->second;
  };
  return cli::hold_contest("topk", "1 x 2", {"sm80/a", "sm80/b", "sm80/c"}, time);
}

TEST(Contests, ShowWhereThePlannerLosesAndWhatFails) {
  const std::vector contests{contest_of({{"", 10.5}, {"sm80/a", 10}, {"sm80/b", 30}}),
                             contest_of({{"", 12}, {"sm80/a", 12}, {"sm80/b", -1}, {"sm80/c", 8}}),
                             contest_of({{"", -1}, {"sm80/a", 1}})};
  using ::testing::ContainsRegex;
  EXPECT_THAT(cli::contest_lines(contests),
              ::testing::ElementsAre(
                  ContainsRegex("^operation"), ContainsRegex("^topk +1 x 2 +12.0 +8.0  sm80/c$"),
                  "FAILED: topk, 1 x 2, sm80/b: it is wrong", "FAILED: topk, 1 x 2, as planned: it is wrong",
                  "The planner loses by over 10% in 1 of 3 calls, from 4 timings of tiles."));
}

TEST(TileNames, AreListedForLayersAndOperations) {
  EXPECT_THAT(billfish_tile_name("topk", 0), ::testing::StartsWith("sm80/"));
  EXPECT_STRNE(billfish_tile_name("topk", 0), billfish_tile_name("topk", 1));
  EXPECT_EQ(billfish_tile_name("layers", 0) != nullptr, BILLFISH_CUDA_BUILT != 0);
  for (const int index : {-1, 1000}) EXPECT_EQ(billfish_tile_name("topk", index), nullptr);
  EXPECT_EQ(billfish_tile_name("nothing", 0), nullptr);
  EXPECT_EQ(billfish_tile_name(nullptr, 0), nullptr);
}

TEST(Fallback, IsAnnouncedUnlessTheCallerAskedForIt) {
  const billfish_candidate cpu{
      .backend = "cpu", .reason = "", .device = {BILLFISH_CPU}, .verdict = BILLFISH_CHOSEN};
  const auto notes = [&](billfish_verdict verdict) {
    const billfish_candidate gpu{.next = &cpu,
                                 .backend = "sm80",
                                 .reason = "it is shy",
                                 .device = {BILLFISH_CUDA},
                                 .verdict = verdict};
    return cli::fallback_notes(&gpu);
  };
  EXPECT_TRUE(notes(BILLFISH_EXCLUDED).empty());
  EXPECT_TRUE(mentions(notes(BILLFISH_DECLINED).at(0), {"Running on the CPU", "it is shy"}));
  EXPECT_EQ(notes(BILLFISH_FAILED_PROBE).at(0), "sm80 is not used, because it is shy.");
}

}  // namespace
}  // namespace billfish::testing
