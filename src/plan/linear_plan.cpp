#include "plan/linear_plan.h"

#include <algorithm>
#include <bit>

namespace thrud {
namespace {

constexpr int kMaxBlocks = 1 << 16;
constexpr int kMaxDepth = 2048;
constexpr int kFewestStages = 2;

// Measured on an H100 (docs/linear.md).
constexpr int kFewestRowsEach = 8;
constexpr int kRingBytes = 168 << 10;  // More only lengthens the queues.
constexpr int kWantedStages = 3;

int floor_power(int x) { return static_cast<int>(std::bit_floor(static_cast<unsigned>(x))); }
int ceil_power(int x) { return static_cast<int>(std::bit_ceil(static_cast<unsigned>(x))); }
int wanted_or(int wanted, int otherwise) { return wanted != 0 ? wanted : otherwise; }

// Sets the rows of a pass and the depth of a step, and what follows from them.
void shape_tiles(LinearTiles& tiles, const Gpu& gpu, int rows_each, int most_rows, int depth,
                 bool invariant) {
  tiles.rows = ceil_div(rows_each, ceil_div(rows_each, most_rows));
  tiles.depth = depth;
  const int warps_across = ceil_power(ceil_div(tiles.rows, kWarpRows));
  tiles.split = invariant ? kInvariantSplit : std::min(kSummingWarps / warps_across, depth / kSlab);
  // The warps of a warpgroup share one slab of x, so they cannot split K.
  tiles.wgmma = gpu.wgmma && tiles.bits == 8 && tiles.wide() && tiles.split == 1;
}

LinearProblem with_weight_rows(LinearProblem problem, int n) {
  problem.weight.n = n;
  return problem;
}

}  // namespace

LinearLaunch plan_linear(const Gpu& gpu, const LinearProblem& problem,
                         const LinearSettings& settings) {
  const Weight& weight = problem.weight;
  LinearTiles tiles{};
  tiles.bits = weight_bits(weight.format, problem.dtype);
  tiles.x_rows = std::min(problem.rows, kWideXRows);
  const bool invariant = settings.row_invariant;
  tiles.blocks = std::min(
      {wanted_or(settings.blocks, std::min(gpu.sm_count, ceil_div(weight.n, kFewestRowsEach))),
       weight.n, kMaxBlocks});
  const int rows_each = ceil_div(weight.n, tiles.blocks);

  const int for_alignment = gpu.wgmma && tiles.wide() ? kPanelAlignment : 0;
  const int most = gpu.platform.shared_per_block - kBarrierBytes - for_alignment;
  const int room = tiles.wide() ? most : std::min(most, kRingBytes);

  const int all_rows = kSummingWarps / (invariant ? kInvariantSplit : 1) * kWarpRows;
  int most_rows = std::min(wanted_or(settings.tile_rows, all_rows), all_rows);
  const int shallowest = least_depth(tiles.bits);
  int depth = std::clamp(
      std::min(floor_power(wanted_or(settings.tile_depth, kMaxDepth)), ceil_power(weight.k)),
      shallowest, kMaxDepth);

  const int stage_limit = settings.tile_depth != 0 ? most / kFewestStages : room / kWantedStages;
  shape_tiles(tiles, gpu, rows_each, most_rows, depth, invariant);
  while (tiles.stage_bytes() > stage_limit && depth > shallowest) {
    shape_tiles(tiles, gpu, rows_each, most_rows, depth /= 2, invariant);
  }
  while (tiles.stage_bytes() > most / kFewestStages && most_rows > 1) {
    shape_tiles(tiles, gpu, rows_each, most_rows /= 2, depth, invariant);
  }

  const int stages = wanted_or(settings.stages, room / tiles.stage_bytes());
  tiles.stages =
      std::clamp(std::min(stages, most / tiles.stage_bytes()), kFewestStages, kMaxLinearStages);
  tiles.lead = tiles.stages;
  const int64_t steps = int64_t{ceil_div(rows_each, tiles.rows)} * ceil_div(weight.k, depth);
  const auto used_stages = static_cast<int>(std::min<int64_t>(tiles.stages, steps));
  int bytes = used_stages * tiles.stage_bytes() + for_alignment;

  // Crowding costs a long kernel more than an early start gains.
  if (settings.stages == 0 && steps > tiles.stages) {
    bytes = std::max(bytes, gpu.platform.excluding_bytes());
  }
  return {tiles, bytes};
}

bool can_overlap(const Gpu& gpu, const OverlappedProblem& problem) {
  return problem.first.rows <= kNarrowXRows && problem.split > 0 && gpu.sm_count > 1 &&
         problem.first.dtype != Dtype::kFp32 &&
         problem.first.weight.format == WeightFormat::kPlain &&
         problem.second.weight.format == WeightFormat::kPlain;
}

OverlappedLaunch plan_overlapped(const Gpu& gpu, const OverlappedProblem& problem,
                                 const LinearSettings& settings) {
  // The chain's blocks wait for each other, so there must be few enough to run all at once.
  const int side_rows = problem.first.weight.n - problem.split;
  LinearSettings chain{.blocks = std::min({ceil_div(side_rows, 16), ceil_div(gpu.sm_count, 8),
                                           problem.second.weight.n, kMaxChainBlocks}),
                       .tile_rows = 0,
                       .tile_depth = 0,
                       .stages = 0,
                       .row_invariant = settings.row_invariant};
  LinearSettings large = settings;
  large.blocks = wanted_or(settings.blocks, gpu.sm_count - chain.blocks);

  OverlappedLaunch launch{plan_linear(gpu, with_weight_rows(problem.first, problem.split), large),
                          plan_linear(gpu, with_weight_rows(problem.first, side_rows), chain),
                          plan_linear(gpu, problem.second, chain)};
  launch.side.tiles.lead = 0;  // Its blocks still have the second weight to do.
  return launch;
}

}  // namespace thrud
