#include "ops/gemm/sm80/cost.hpp"

namespace billfish::cuda::sm80 {
namespace {

// What no data sheet gives, in microseconds. These follow a GPU's clock and its memory's latency, which
// differ far less among GPUs than their rates do.
constexpr double kInstruction = 0.8e-3;      // what one that is no MMA takes from its warp scheduler
constexpr double kLoneInstruction = 1.9e-3;  // the same, where no other warp hides its latency
constexpr double kTileEnds = 2.5;            // finding a tile, filling the pipeline, and storing
constexpr double kEpilogue = 0.8;            // storing alone
constexpr double kLaunch = 2;
constexpr double kLatency = 1;            // of a load from memory under load
constexpr double kProcessorBytes = 40e3;  // that one SM takes in from L2 in a microsecond

constexpr int kSchedulers = 4;

// Over the groups that have tokens.
struct TokenTiles {
  double tiles = 0;
  double token_groups = 0;
};

TokenTiles count_tiles(const Work& work, int tile_tokens) {
  // The middles of the eighths of a normal distribution.
  constexpr std::array kDeviations{-1.53, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.53};
  const double share = static_cast<double>(work.groups) / kDeviations.size();
  TokenTiles all;
  for (const double deviation : kDeviations) {
    const double tokens = std::max(work.tokens + (work.varies ? deviation * std::sqrt(work.tokens) : 0), 1.0);
    all.tiles += share * std::ceil(tokens / tile_tokens);
    all.token_groups += share * std::ceil(tokens / kTokenGroup);
  }
  return all;
}

// The larger, and a little more where they are close.
double overlapped(double a, double b) {
  return std::max(a, b) + 0.25 * std::min(a, b) * std::min(a, b) / std::max(a, b);
}

}  // namespace

double microseconds(const Device& device, const TileShape& shape, const Work& work, int splits) {
  const TokenTiles all = count_tiles(work, shape.tokens);
  const double groups = all.token_groups / all.tiles;
  const int64_t row_tiles = ceil_div(work.rows, shape.rows());
  const int64_t row_parts = ceil_div(row_tiles, shape.tiles_for(work.steps()));
  const double tiles = static_cast<double>(row_tiles) / static_cast<double>(row_parts);  // of one CTA
  const double blocks = all.tiles * static_cast<double>(row_parts) * splits;
  const double turns = std::ceil(blocks / device.processors);  // CTAs of the busiest SM
  const int depth = work.is_int8 ? 2 * kStepDepth : kStepDepth;
  const double k_blocks = static_cast<double>(std::max<int64_t>(ceil_div(work.k, depth), 1)) / splits * tiles;

  const double rate =
      work.is_int8 ? device.int8_operations_per_microsecond : device.mma_operations_per_microsecond;
  const double mma = 2.0 * 16 * kTokenGroup * depth / 4 * kSchedulers * device.processors / rate;
  const double fragments = 4.0 * shape.warp_atoms;
  const double promotion = work.promotes ? 2 * fragments * groups : 0;
  const double loop = 50.0 / shape.warp_k_blocks;
  const double mmas = fragments * groups * mma;
  const double instructions = fragments * work.dequant + 3 * groups + promotion + loop;
  const double warp_k_block = mmas + instructions * kInstruction;
  const double k_block_bytes = shape.rows() * depth * work.weight_bytes + groups * kTokenGroup * 128;
  const double stage_bytes =
      shape.stage_k_blocks() * (shape.rows() * depth * work.weight_bytes + shape.tokens * 128);
  const StageCounts counts = shape.stage_counts(static_cast<size_t>(stage_bytes), 0);
  const int stages = has_most_stages(device) ? counts.most : counts.fewest;
  const double shared_bytes = stage_bytes * stages;
  const double resident = std::clamp<double>(
      device.resident_blocks(shape.threads(), static_cast<size_t>(shared_bytes), shape.min_blocks), 1, turns);
  // Warps hide each other's waits, but less so those of one CTA, which wait at the same barrier.
  const double idling = (1 + 0.9 / (resident * shape.threads() / 32)) * (resident == 1 ? 1.15 : 1);
  const double block = k_blocks * std::max(warp_k_block * shape.row_warps() / kSchedulers * idling,
                                           k_block_bytes / kProcessorBytes);
  const double alone = k_blocks / shape.k_warps * (mmas + instructions * kLoneInstruction);
  const double ends =
      (kTileEnds + (tiles - 1) * kEpilogue) * (turns / (resident * resident) + 1 - 1 / resident);
  const double weights =
      static_cast<double>(work.groups * work.rows) * static_cast<double>(work.k) * work.weight_bytes;
  // What a CTA's own loads take, by Little's law, unless an earlier tile has brought the weights into L2.
  const double loading = k_blocks / ((stages - 1) * shape.stage_k_blocks()) * kLatency *
                         static_cast<double>(work.groups) / all.tiles;
  const auto waves = [&](double count, double each_turns, double share) {
    const double busiest = count * std::max(each_turns * block, alone) + ends * count * each_turns / turns;
    const double memory = share * weights / device.bytes_per_microsecond;
    return count == 0 ? 0 : overlapped(busiest, overlapped(memory, count * loading));
  };
  // The last wave may be too thin to use the bandwidth, and the full ones cannot make up for it.
  const double full = std::ceil(turns / resident) - 1;
  const double in_full = full * resident * device.processors / blocks;
  const double multiplying = waves(full, resident, in_full) + waves(1, turns - full * resident, 1 - in_full);

  const double sums =
      splits == 1 ? 0 : static_cast<double>(work.groups * work.rows) * work.tokens * splits * 4;
  const double adding = splits == 1 ? 0 : kLaunch + 2 * sums / (kProcessorBytes * device.processors);
  return multiplying + adding;
}

size_t fastest_tile(const Device& device, std::span<const TileShape> shapes, size_t first, const Work& work) {
  size_t fastest = first;
  double least = INFINITY;
  for (size_t tile = first; tile < (work.most_splits > 1 ? count_with_splits(shapes) : shapes.size());
       ++tile) {
    const TileShape& shape = shapes[kernel_of_tile(shapes, tile)];
    if (shape.most_tiles > 1 && shape.tiles_for(work.steps()) == 1) continue;
    const int splits = tile < shapes.size() ? 1 : plan_splits(device, shape, work).count;
    // Where experts need a second tile, a tie goes to the wider one, which does better if routing is skewed.
    const bool wins_ties = work.varies && work.tokens > shapes[kernel_of_tile(shapes, fastest)].tokens;
    if (const double time = microseconds(device, shape, work, splits);
        time < least * (wins_ties ? 1.001 : 1)) {
      least = time;
      fastest = tile;
    }
  }
  return fastest;
}

}  // namespace billfish::cuda::sm80
