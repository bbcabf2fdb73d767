// What the linear kernel is given: a problem, its tiles, and all that follows from them.
#pragma once

#include "core/linear_tiles.h"

namespace thrud::cuda::projection {

inline constexpr int kQuad = 4;

struct Job {
  LinearProblem problem;
  LinearTiles tiles;
  StageLayout stage;
  Divisor pass_columns;
  int32_t columns_each;   // For each block or cluster,
  int32_t longer_blocks;  // and one more for this many.
  int32_t steps_each;     // The same for the steps along K, among the blocks of a cluster.
  int32_t longer_ranks;
  int32_t parts;          // Of K, whose sums are added up at the end of a pass.
  int32_t part_pitch;     // In float4s.
  int32_t quads_at_once;  // Of x's rows, with a thread for each column of each.

  // Arrivals at a stage's barriers. One lane could answer for its warp, but compute-sanitizer
  // follows that only where every copy is a box of a tensor map.
  int32_t fillers = 2 * kCopyingThreads;
  int32_t emptying_lanes = 32;

  Job() = default;
  Job(const LinearProblem& problem, const LinearLaunch& plan)
      : problem(problem),
        tiles(plan.tiles),
        stage(plan.instance, tiles, problem.gated),
        pass_columns(problem.gated ? tiles.rows / 2 : tiles.rows),
        columns_each(problem.columns() / tiles.blocks),
        longer_blocks(problem.columns() % tiles.blocks),
        steps_each(ceil_div(problem.weight.k, tiles.depth) / tiles.cluster),
        longer_ranks(ceil_div(problem.weight.k, tiles.depth) % tiles.cluster),
        parts(tiles.split * tiles.cluster),
        part_pitch(tiles.sum_rows / kQuad * stage.sum_pitch),
        quads_at_once(32 * tiles.summing_warps / pass_columns) {
    if (plan.instance.plain()) return;
    // TMA's boxes have one size, so only the last block falls short of whole passes.
    columns_each = passes_of(problem, tiles) * pass_columns;
    longer_blocks = 0;
    if (!tiles.tensor_copies) return;
    const WeightFormat format = plan.instance.format;
    fillers = copying_warps(true) + (format == WeightFormat::kFp8Blocks ? 32 : 0);
    if (format != WeightFormat::kFp8Blocks && format != WeightFormat::kNvfp4Swizzled) {
      emptying_lanes = 1;
    }
  }

  [[nodiscard]] THRUD_SHARED int first_column_of(int block) const {
    return lesser(block * columns_each + lesser(block, longer_blocks), problem.columns());
  }

  [[nodiscard]] THRUD_SHARED int first_step_of(int rank) const {
    return rank * steps_each + lesser(rank, longer_ranks);
  }

  [[nodiscard]] THRUD_SHARED int box_rows() const {
    return problem.gated || tiles.rows > kMostBoxRows ? tiles.rows / 2 : tiles.rows;
  }
};

}  // namespace thrud::cuda::projection
