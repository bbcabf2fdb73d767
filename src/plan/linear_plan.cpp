#include "plan/linear_plan.h"

namespace thrud {

using namespace linear_plan;  // NOLINT(google-build-using-namespace)

namespace {

// Measured on an H100 (docs/linear.md).
constexpr int kFewestRowsEach = 8;
constexpr int kRingBytes = 168 << 10;  // More only lengthens the queues.

// The rows of equal passes, each with at most `most_rows`. A gate has two for each column.
int pass_rows(const LinearProblem& problem, int blocks, int most_rows) {
  const int halves = problem.gated ? 2 : 1;
  const int columns = ceil_div(problem.columns(), blocks);
  return ceil_div(columns, ceil_div(columns, std::max(most_rows / halves, 1))) * halves;
}

LinearProblem with_weight_rows(LinearProblem problem, int n) {
  problem.weight.n = n;
  return problem;
}

}  // namespace

LinearLaunch linear_plan::with_stages(const Gpu& gpu, const LinearProblem& problem,
                                      const LinearSettings& settings, LinearInstance instance,
                                      LinearTiles tiles, int wanted_stages) {
  const StageLayout stage(instance, tiles, problem.gated);
  tiles.stages = std::clamp(
      std::min(wanted_or(settings.stages, wanted_stages), most_shared_bytes(gpu) / stage.bytes),
      kFewestStages, kMaxLinearStages);
  const int passes = passes_of(problem, tiles);
  const int64_t steps =
      int64_t{passes} * ceil_div(ceil_div(problem.weight.k, tiles.depth), tiles.cluster);
  int bytes = static_cast<int>(std::min<int64_t>(tiles.stages, steps)) * stage.bytes;

  // The sums go where a stage was, or where all of them were if no pass follows.
  const int x_tiles = ceil_div(tiles.x_rows, kMmaXRows);
  const int tile_bytes = tiles.cluster * tiles.split * stage.sum_bytes(kMmaXRows);
  const int sum_tiles = tiles.cluster > 1
                            ? ceil_div(x_tiles, tiles.cluster)
                            : std::min(x_tiles, (passes > 1 ? stage.bytes : bytes) / tile_bytes);
  tiles.sum_rows = sum_tiles * kMmaXRows;
  bytes = std::max(bytes, sum_tiles * tile_bytes);

  // Crowding costs a long kernel more than an early start gains.
  if (settings.stages == 0 && (steps > tiles.stages || !instance.plain())) {
    bytes = std::max(bytes, std::min(gpu.platform.excluding_bytes(), most_shared_bytes(gpu)));
  }
  return {instance, tiles, bytes};
}

LinearLaunch plan_plain_linear(const Gpu& gpu, const LinearProblem& problem,
                               const LinearSettings& settings) {
  LinearTiles tiles{};
  tiles.cluster = 1;
  tiles.summing_warps = kPlainSummingWarps;
  tiles.x_rows = std::min(problem.rows, kWideXRows);
  tiles.blocks =
      std::min({wanted_or(settings.blocks,
                          std::min(gpu.sm_count, ceil_div(problem.weight.n, kFewestRowsEach))),
                problem.columns(), kMaxGridHeight});
  const auto instance = LinearInstance::serving(WeightFormat::kPlain, tiles.x_rows, false);
  const bool invariant = settings.row_invariant;

  const int all_rows =
      kPlainSummingWarps / (invariant ? kInvariantSplit : 1) * instance.team_rows();
  int most_rows = std::min(wanted_or(settings.tile_rows, all_rows), all_rows);
  const auto stage_bytes_at = [&](int depth) {
    tiles.rows = pass_rows(problem, tiles.blocks, most_rows);
    tiles.depth = depth;
    const int across = ceil_power(ceil_div(tiles.rows, instance.team_rows()));
    tiles.split =
        invariant ? kInvariantSplit : std::min(kPlainSummingWarps / across, depth / kSlab);
    return StageLayout(instance, tiles, problem.gated).bytes;
  };

  const int most = most_shared_bytes(gpu);
  const int room = tiles.x_rows > kNarrowXRows ? most : std::min(most, kRingBytes);
  const int stage_limit = settings.tile_depth != 0 ? most / kFewestStages : room / kWantedStages;
  int depth = deepest_step(problem.weight, instance, settings);
  while (stage_bytes_at(depth) > stage_limit && depth > least_depth(instance.bits())) depth /= 2;
  while (stage_bytes_at(depth) > most / kFewestStages && most_rows > 1) most_rows /= 2;
  const int stages = room / stage_bytes_at(depth);
  return with_stages(gpu, problem, settings, instance, tiles, stages);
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

  OverlappedLaunch launch{
      plan_plain_linear(gpu, with_weight_rows(problem.first, problem.split), large),
      plan_plain_linear(gpu, with_weight_rows(problem.first, side_rows), chain),
      plan_plain_linear(gpu, problem.second, chain)};
  launch.side.tiles.more_follows = true;
  return launch;
}

}  // namespace thrud
