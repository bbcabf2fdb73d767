// A quantised weight has to be decoded, so the division of its rows among blocks and warps matters
// more than a 16-bit weight's does. The planner lays out a few divisions and takes the one with the
// least estimated time. The constants were fitted on an H100 (docs/linear.md).
#include "plan/linear_plan.h"

namespace thrud {
namespace {

using namespace linear_plan;  // NOLINT(google-build-using-namespace)

constexpr int kSchedulers = 4;   // Of a multiprocessor. Its warps are dealt out to them in turn.
constexpr int kRowMultiple = 8;  // A box of TMA begins where the swizzle's pattern does.
constexpr int kMostMmaSyncXRows = 32;             // Where there is wgmma.
constexpr int kShorterPasses[] = {256, 128, 96};  // Rows, tried beside the most that fit.
constexpr int kMaxChosenDepth = 1024;

// Of the weight alone. Larger stages lengthen the end of a call, and a fuller ring only lets some
// multiprocessors get ahead of the others.
constexpr int kMostStageBytes = 36 << 10;
constexpr int kRingBytes = 96 << 10;

// A context may name an older GPU, to run that GPU's path.
bool is_recent(const Gpu& gpu) { return gpu.platform.capability >= 90; }

bool suits_tma(const LinearProblem& problem) {
  const Weight& weight = problem.weight;
  const auto aligned = [](Rows rows) {
    constexpr int64_t kStrideLimit = int64_t{1} << 40;
    return (reinterpret_cast<uintptr_t>(rows.data) | rows.stride) % kPieceBytes == 0 &&
           rows.stride < kStrideLimit;
  };
  return weight.k % kSlab == 0 && aligned(weight.values) && aligned(problem.x) &&
         (!is_nvfp4(weight.format) || aligned(weight.block_scales));
}

class Planner {
 public:
  Planner(const Gpu& gpu, const LinearFeatures& features, const LinearProblem& problem,
          const LinearSettings& settings)
      : gpu_(gpu),
        features_(features),
        problem_(problem),
        settings_(settings),
        halves_(problem.gated ? 2 : 1),
        x_rows_(std::min(problem.rows, kWideXRows)),
        tensor_copies_(features.tensor_copies && is_recent(gpu) && suits_tma(problem)),
        instance_(LinearInstance::serving(
            problem.weight.format, x_rows_,
            gpu.wgmma && tensor_copies_ && x_rows_ > kMostMmaSyncXRows && !settings.row_invariant)),
        most_teams_(instance_.most_teams(tensor_copies_)) {}

  [[nodiscard]] LinearLaunch plan() const {
    const int blocks = std::min(wanted_or(settings_.blocks, gpu_.sm_count), kMaxGridHeight);
    const int most_columns = most_pass_columns();
    const auto in_passes_of = [&](int columns) {
      return lay_out(blocks, 1, ceil_div(ceil_div(problem_.columns(), blocks), columns));
    };
    LinearTiles best = in_passes_of(most_columns);
    const auto consider = [&](const LinearTiles& tiles) {
      if (estimate(tiles) < estimate(best)) best = tiles;
    };
    for (const int rows : kShorterPasses) {
      if (rows / halves_ < most_columns) consider(in_passes_of(rows / halves_));
    }

    // The order of a cluster's additions depends on the depth.
    const int largest_cluster = settings_.row_invariant || !is_recent(gpu_) ? 1 : kMaxLinearCluster;
    for (int cluster = 2; cluster <= largest_cluster; cluster *= 2) {
      const int clusters = std::min(features_.resident_clusters.at(cluster), blocks / cluster);
      if (int64_t{clusters} * most_columns < problem_.columns()) continue;
      const LinearTiles tiles = lay_out(clusters, cluster, 1);
      if (ceil_div(problem_.weight.k, tiles.depth) >= cluster) consider(tiles);
    }

    const int fewest_stages = kWantedStages + (has_short_runs(best) ? 1 : 0);
    const int stages = std::max(kRingBytes / weight_bytes(best), fewest_stages);
    return with_stages(gpu_, problem_, settings_, instance_, best, stages);
  }

 private:
  [[nodiscard]] int weight_bytes(const LinearTiles& tiles) const {
    return tiles.rows * tiles.depth * instance_.bits() / 8;
  }

  // A step reads one line of each row, which memory serves more slowly than longer runs.
  [[nodiscard]] bool has_short_runs(const LinearTiles& tiles) const {
    return tiles.depth == least_depth(instance_.bits());
  }

  [[nodiscard]] int stage_bytes(const LinearTiles& tiles) const {
    return StageLayout(instance_, tiles, problem_.gated).bytes;
  }

  // As many as the warps can take, if two of the shallowest stages hold them.
  [[nodiscard]] int most_pass_columns() const {
    const int all_rows =
        most_teams_ / (settings_.row_invariant ? kInvariantSplit : 1) * instance_.team_rows();
    int columns =
        std::min({wanted_or(settings_.tile_rows, all_rows), all_rows, 2 * kMostBoxRows}) / halves_;
    const int multiple = columns > kMostBoxRows ? 2 * kRowMultiple : kRowMultiple;
    columns = std::max(columns / multiple * multiple, kRowMultiple);
    while (columns > kRowMultiple &&
           kFewestStages * stage_bytes(shaped(columns, least_depth(instance_.bits()))) >
               most_shared_bytes(gpu_)) {
      columns -= columns > kMostBoxRows ? 2 * kRowMultiple : kRowMultiple;
    }
    return columns;
  }

  // A pass of this size, divided among the warps.
  [[nodiscard]] LinearTiles shaped(int columns, int depth) const {
    LinearTiles tiles{};
    tiles.rows = columns * halves_;
    tiles.depth = depth;
    tiles.x_rows = x_rows_;
    tiles.tensor_copies = tensor_copies_;
    const int across = ceil_div(tiles.rows, instance_.team_rows());
    tiles.split = settings_.row_invariant
                      ? kInvariantSplit
                      : std::min({floor_power(most_teams_ / across), depth / kSlab, kMaxSplit});
    tiles.summing_warps = across * tiles.split * instance_.team_warps();
    return tiles;
  }

  [[nodiscard]] LinearTiles lay_out(int blocks, int cluster, int passes) const {
    int columns = ceil_div(ceil_div(ceil_div(problem_.columns(), blocks), passes), kRowMultiple) *
                  kRowMultiple;
    if (columns > kMostBoxRows) columns += columns % (2 * kRowMultiple);  // It takes two boxes.

    const bool depth_is_free = settings_.tile_depth == 0;
    const auto too_deep = [&](const LinearTiles& tiles) {
      return (depth_is_free ? kWantedStages : kFewestStages) * stage_bytes(tiles) >
                 most_shared_bytes(gpu_) ||
             (depth_is_free &&
              (weight_bytes(tiles) > kMostStageBytes || tiles.depth > kMaxChosenDepth));
    };
    LinearTiles tiles = shaped(columns, deepest_step(problem_.weight, instance_, settings_));
    while (tiles.depth > least_depth(instance_.bits()) && too_deep(tiles))
      tiles = shaped(columns, tiles.depth / 2);
    tiles.blocks = ceil_div(ceil_div(problem_.columns(), columns), passes);
    tiles.cluster = cluster;
    return tiles;
  }

  // Of 16 rows, over all of a slab's parts, on the busiest scheduler and as if all were that busy.
  [[nodiscard]] double busiest_tiles(const LinearTiles& tiles) const {
    if (!instance_.wgmma && tiles.split >= kSchedulers) return ceil_div(tiles.rows, kMmaRows);
    const int warp_tiles = instance_.team_rows() / instance_.team_warps() / kMmaRows;
    return 1.0 * ceil_div(tiles.summing_warps, kSchedulers) * kSchedulers * warp_tiles /
           tiles.split;
  }

  // Nanoseconds, leaving out what all divisions have in common.
  [[nodiscard]] double estimate(const LinearTiles& tiles) const {
    constexpr double kMemoryRate = 23.5;  // Bytes a nanosecond, for each multiprocessor,
    constexpr double kL2Rate = 65;        // and the most that one can take in.
    constexpr double kExposed =
        0.3;  // The share of the shorter work that the longer does not hide.
    const int x_rows = instance_.x_rows;
    const double tile_time = (instance_.bits() == 4 ? 22 : 17) + 0.3 * x_rows;
    const double pass_end = 200 + 15.0 * x_rows;
    const double cluster_end = tiles.cluster > 1 ? 900 + 25.0 * x_rows : 0;

    const Weight& weight = problem_.weight;
    const double value_bytes = instance_.bits() / 8.0;
    const double memory_rate = kMemoryRate * (has_short_runs(tiles) ? 0.97 : 1);
    const double passes = passes_of(problem_, tiles);
    const double values = passes * weight.k / tiles.cluster;  // Along K, for one block.
    const double reading = std::max(value_bytes * weight.n * weight.k / gpu_.sm_count / memory_rate,
                                    values * (value_bytes * tiles.rows + 2 * x_rows_) / kL2Rate);
    const double multiplying = values / kSlab * busiest_tiles(tiles) * tile_time;
    return std::max(reading, multiplying) + kExposed * std::min(reading, multiplying) +
           passes * pass_end + cluster_end;
  }

  const Gpu& gpu_;
  const LinearFeatures& features_;
  const LinearProblem& problem_;
  const LinearSettings& settings_;
  int halves_;
  int x_rows_;
  bool tensor_copies_;
  LinearInstance instance_;
  int most_teams_;
};

}  // namespace

LinearLaunch plan_quantised_linear(const Gpu& gpu, const LinearFeatures& features,
                                   const LinearProblem& problem, const LinearSettings& settings) {
  return Planner(gpu, features, problem, settings).plan();
}

}  // namespace thrud
