#include "doctor/tiles.hpp"

#include <billfish/tiles.h>

#include <algorithm>

#include "bench/models.hpp"
#include "bench/workload.hpp"
#include "doctor/calls.hpp"
#include "formats/random_weights.hpp"

namespace billfish::cli {
namespace {

constexpr int kContestRounds = 3;
constexpr std::array<int64_t, 4> kContestTokens{1, 16, 128, 2048};

// Those of the families that the operation uses on this GPU.
std::vector<const char*> tiles_of(const char* operation, const std::vector<std::string>& families) {
  std::vector<const char*> tiles;
  for (int index = 0; const char* tile = billfish_tile_name(operation, index); ++index) {
    const std::string_view name = tile;
    if (std::ranges::count(families, name.substr(0, name.find('/'))) > 0) tiles.push_back(tile);
  }
  return tiles;
}

// A choice's layers, on each tile that is for its format and activations. They share one layout of weights.
class LayerContests {
 public:
  LayerContests(const Device& gpu, const Choice& choice, const Candidate& chosen)
      : gpu_(gpu),
        encoding_(choice.format->usual_encoding()),
        label_(fmt::format("{}, {}", choice.format->name, kActivationsNames.at(choice.activations))),
        options_{.device = {gpu.kind, gpu.index},
                 .activations = choice.activations,
                 .backend = chosen.backend.c_str()},
        tiles_(tiles_of("layers", {chosen.backend, "sm80"})) {
    std::erase_if(tiles_, [&](const char* tile) {
      const std::vector<Candidate> report = plan_linear(linear_shape(), on(tile));
      return std::ranges::find(report, std::string_view(tile), &Candidate::backend)->verdict ==
             BILLFISH_DECLINED;
    });
  }

  void add_experts(std::vector<Contest>& contests) const {
    const checkpoint::MoeLayer layer = random_layer(timed_shape(gpu_, encoding_), BILLFISH_SOFTMAX);
    const Subject subject(layer, options_, false);
    for (const int64_t tokens : kContestTokens) {
      Workload workload(layer, {gpu_, BILLFISH_BF16, options_.activations}, tokens, false, kContestRounds);
      const auto time = [&](const char* tile) {
        const Measurement measured = subject.measure(workload, Layer::experts(layer.shape, on(tile)));
        if (!measured.passed()) {
          fail(BILLFISH_INTERNAL_ERROR, "the error is {:.2e}, and the limit {:.2e}", measured.error,
               measured.tolerance);
        }
        return measured.microseconds;
      };
      contests.push_back(
          hold_contest("experts", fmt::format("{}, {} token(s)", label_, tokens), tiles_, time));
    }
  }

  void add_linear(const CallMemory& memory, std::vector<Contest>& contests) const {
    const LinearShape shape = linear_shape();
    Layer prepared = Layer::linear(shape, options_);
    const size_t bytes = round_up(prepared.info().storage_bytes, kBufferAlignment);
    const int copies = static_cast<int>(CallMemory::kPoolBytes / bytes);
    const Buffer storage(gpu_, copies * bytes);
    prepared.prepare_linear(reference::random_matrix(projection_of(shape), 1).view(),
                            {.storage = storage.data(), .storage_bytes = bytes});
    for (int copy = 1; copy < copies; ++copy)
      cuda::copy_async(storage.data() + copy * bytes, storage.data(), bytes, nullptr);
    cuda::synchronize(nullptr);
    for (const int64_t tokens : kContestTokens) {
      const auto time = [&](const char* tile) {
        const Layer layer = Layer::linear(shape, on(tile));
        const auto run = [&](int index, void* stream) {
          layer.run({.tokens = tokens,
                     .input = memory.normal(tokens * shape.k * 2),
                     .output = memory.scratch(),
                     .storage = storage.data() + index * bytes,
                     .workspace = memory.scratch() + CallMemory::kPoolBytes / 2,
                     .workspace_bytes = CallMemory::kPoolBytes / 2,
                     .stream = stream});
        };
        return median_microseconds(gpu_, tokens < 1024 ? copies : 2, run, kContestRounds);
      };
      const std::string sizes = fmt::format("{}, {} x {} x {}", label_, tokens, shape.features, shape.k);
      contests.push_back(hold_contest("linear", sizes, tiles_, time));
    }
  }

 private:
  [[nodiscard]] LinearShape linear_shape() const {
    return {.features = 4096, .k = 4096, .encoding = encoding_};
  }

  [[nodiscard]] billfish_options on(const char* tile) const {
    billfish_options options = options_;
    if (tile != nullptr) options.backend = tile;
    return options;
  }

  const Device& gpu_;
  Encoding encoding_;
  std::string label_;
  billfish_options options_;
  std::vector<const char*> tiles_;
};

void add_operation(const Survey& survey, const TypicalCall& call, std::vector<Contest>& contests) {
  std::vector<std::string> families;
  for (const Operation& operation : survey.operations) {
    for (const Candidate& candidate : operation.report) {
      if (std::string_view(operation.name) == call.operation && is_used(candidate))
        families.push_back(candidate.backend);
    }
  }
  const std::vector<const char*> tiles = tiles_of(call.operation, families);
  if (tiles.empty()) return;
  const auto time = [&](const char* tile) -> std::optional<double> {
    const billfish_status status = call.run(tile, 0, nullptr);
    if (status == BILLFISH_UNSUPPORTED && tile != nullptr) return std::nullopt;
    detail::throw_unless_ok(status);
    cuda::synchronize(nullptr);
    const auto run = [&](int index, void* stream) { detail::throw_unless_ok(call.run(tile, index, stream)); };
    return median_microseconds(survey.device, call.is_large ? 2 : 32, run, kContestRounds);
  };
  contests.push_back(hold_contest(call.operation, call.shape, tiles, time));
}

}  // namespace

Contest hold_contest(std::string operation, std::string shape, const std::vector<const char*>& tiles,
                     const TileTimer& time) {
  Contest contest{std::move(operation), std::move(shape)};
  const auto attempt = [&](const char* tile) -> std::optional<double> {
    try {
      return time(tile);
    } catch (const std::runtime_error& error) {
      contest.failures.push_back(fmt::format("{}: {}", tile == nullptr ? "as planned" : tile, error.what()));
      return std::nullopt;
    }
  };
  const std::optional<double> before = attempt(nullptr);
  if (!before) return contest;
  for (const char* tile : tiles) {
    if (const auto microseconds = attempt(tile)) contest.timings.push_back({tile, *microseconds});
  }
  std::ranges::stable_sort(contest.timings, {}, &TileTiming::microseconds);
  // The card's clocks may have changed meanwhile.
  contest.planned_microseconds = std::min(*before, attempt(nullptr).value_or(*before));
  return contest;
}

std::vector<Contest> hold_contests(const Survey& survey) {
  const auto is_chosen = [&](const Choice& choice) {
    return choice.chosen && choice.chosen->device.kind == BILLFISH_CUDA &&
           choice.chosen->activations == choice.activations;
  };
  if (std::ranges::none_of(survey.choices, is_chosen)) return {};
  const cuda::DeviceScope scope(survey.device);
  const CallMemory memory(survey.device);
  std::vector<Contest> contests;
  for (const Choice& choice : survey.choices) {
    if (!choice.chosen || !is_chosen(choice)) continue;
    const LayerContests layers(survey.device, choice, *choice.chosen);
    layers.add_experts(contests);
    layers.add_linear(memory, contests);
  }
  for (const TypicalCall& call : typical_calls(memory)) add_operation(survey, call, contests);
  return contests;
}

std::vector<std::string> contest_lines(const std::vector<Contest>& contests) {
  constexpr std::string_view kRow = "{:<17} {:<36} {:>11} {:>9}  {}";
  std::vector<std::string> lines;
  size_t timings = 0;
  for (const Contest& contest : contests) {
    timings += contest.timings.size();
    if (!contest.planner_loses()) continue;
    if (lines.empty())
      lines.push_back(fmt::format(kRow, "operation", "call", "planned, us", "best, us", "tile"));
    const auto& [tile, microseconds] = contest.timings.front();
    lines.push_back(fmt::format(kRow, contest.operation, contest.shape,
                                fmt::format("{:.1f}", contest.planned_microseconds),
                                fmt::format("{:.1f}", microseconds), tile));
  }
  for (const Contest& contest : contests) {
    for (const std::string& failure : contest.failures)
      lines.push_back(fmt::format("FAILED: {}, {}, {}", contest.operation, contest.shape, failure));
  }
  lines.push_back(
      fmt::format("The planner loses by over {:.0f}% in {} of {} calls, from {} timings of tiles.",
                  100 * (Contest::kMargin - 1), std::ranges::count_if(contests, &Contest::planner_loses),
                  contests.size(), timings));
  return lines;
}

}  // namespace billfish::cli
