// The linear kernel's tiles for every listed GPU, which needs none of them.
#include "plan/linear_plan.h"

#include <gtest/gtest.h>

#include <bit>

#include "support/random.h"

namespace thrud {
namespace {

// As an H100 has them.
LinearFeatures features_of(const Gpu& gpu) {
  return {gpu.platform.capability >= 90, {0, 0, gpu.wgmma ? 66 : 0, 0, gpu.wgmma ? 30 : 0}};
}

LinearProblem aligned_problem(int rows, int n, int k, WeightFormat format) {
  LinearProblem problem{};
  problem.rows = rows;
  problem.weight.n = n;
  problem.weight.k = k;
  problem.weight.format = format;
  return problem;
}

LinearLaunch planned(const Gpu& gpu, const LinearProblem& problem, const LinearSettings& settings) {
  return problem.weight.format == WeightFormat::kPlain
             ? plan_plain_linear(gpu, problem, settings)
             : plan_quantised_linear(gpu, features_of(gpu), problem, settings);
}

void check_warps(const LinearLaunch& launch, const LinearProblem& problem) {
  const auto& [instance, tiles, shared_bytes] = launch;
  ASSERT_LE(tiles.threads(), 32 * instance.most_warps());
  ASSERT_TRUE(std::has_single_bit(static_cast<unsigned>(tiles.split)));
  ASSERT_LE(tiles.rows,
            tiles.summing_warps / instance.team_warps() / tiles.split * instance.team_rows())
      << "some rows have no warp";
  ASSERT_LE(tiles.rows, 32 * tiles.summing_warps) << "some columns have no thread";
  ASSERT_TRUE(!problem.gated || tiles.rows % 2 == 0);
  ASSERT_LE(tiles.x_rows, instance.x_rows);
}

void check_memory(const Gpu& gpu, const LinearLaunch& launch, const LinearProblem& problem) {
  const auto& [instance, tiles, shared_bytes] = launch;
  const StageLayout stage(instance, tiles, problem.gated);
  ASSERT_LE(shared_bytes + kBarrierBytes, gpu.platform.shared_per_block);
  ASSERT_TRUE(tiles.stages >= 2 && tiles.stages <= kMaxLinearStages);
  ASSERT_EQ(stage.bytes % (instance.plain() ? kBankBytes : kPanelAlignment), 0);
  ASSERT_TRUE(instance.plain() || stage.x_at % kPanelAlignment == 0);

  const int64_t passes = passes_of(problem, tiles);
  const int steps = ceil_div(problem.weight.k, tiles.depth);
  ASSERT_GE(shared_bytes,
            lesser<int64_t>(passes * ceil_div(steps, tiles.cluster), tiles.stages) * stage.bytes);
  ASSERT_LE(tiles.cluster * tiles.split * stage.sum_bytes(tiles.sum_rows),
            passes > 1 ? stage.bytes : shared_bytes)
      << "the sums do not fit";
  const int at_once = tiles.cluster * tiles.sum_rows;
  ASSERT_GE(at_once, tiles.cluster > 1 ? tiles.x_rows : lesser(tiles.x_rows, kNarrowXRows));
  ASSERT_TRUE(tiles.cluster == 1 || (passes == 1 && steps >= tiles.cluster));
}

void check_launch(const Gpu& gpu, const LinearProblem& problem, const LinearSettings& settings) {
  const LinearLaunch launch = planned(gpu, problem, settings);
  const auto& [instance, tiles, shared_bytes] = launch;
  check_warps(launch, problem);
  check_memory(gpu, launch, problem);
  ASSERT_TRUE(tiles.blocks >= 1 && tiles.blocks <= lesser(problem.columns(), kMaxGridHeight));
  ASSERT_TRUE(std::has_single_bit(static_cast<unsigned>(tiles.depth)));
  ASSERT_EQ(tiles.depth % (tiles.split * kSlab), 0);
  ASSERT_TRUE(!settings.row_invariant ||
              (tiles.split == kInvariantSplit && tiles.cluster == 1 && !instance.wgmma));
  ASSERT_TRUE(!instance.wgmma || (gpu.wgmma && tiles.tensor_copies));
  ASSERT_TRUE(tiles.cluster == 1 || gpu.wgmma);
  if (instance.plain()) return;
  const int boxes = problem.gated || tiles.rows > kMostBoxRows ? 2 : 1;
  ASSERT_EQ(tiles.rows % (8 * boxes), 0);
  ASSERT_LE(tiles.rows / boxes, kMostBoxRows);
}

TEST(LinearPlan, AnySettingsGiveTilesThatTheKernelCanRun) {
  for (int seed = 0; seed < 4000; ++seed) {
    thrud_test::Random random(seed);
    const bool huge = random.one_in(4);
    const int n = random.size_up_to(huge ? 1 << 29 : 1 << 15);
    const int k = (random.one_in(4) ? 16 : 64) * random.size_up_to(huge ? 1 << 18 : 1 << 9);
    const auto format = static_cast<WeightFormat>(random.between(0, kWeightFormatCount - 1));
    LinearProblem problem = aligned_problem(random.size_up_to(200), n, k, format);
    problem.gated = random.one_in(3);
    problem.weight.n *= problem.gated ? 2 : 1;
    const auto setting = [&] { return random.one_in(3) ? random.size_up_to(1 << 30) : 0; };
    const LinearSettings settings{setting(), setting(), setting(), setting(), random.one_in(3)};
    for (const platform::Platform& platform : platform::known()) {
      const Gpu gpu{platform, random.between(1, 200), platform.capability == 90};
      ASSERT_NO_FATAL_FAILURE(check_launch(gpu, problem, settings))
          << "seed " << seed << " on " << platform.name;
    }
  }
}

// The GPU tests rely on these shapes to reach the code for clusters, wgmma and two boxes.
TEST(LinearPlan, DividesKOnlyWhereBlocksWouldHaveFewRows) {
  const Gpu h100{*platform::find("hopper"), 132, true};
  const auto plan = [&](int rows, int n, int k) {
    return planned(h100, aligned_problem(rows, n, k, WeightFormat::kFp8), {});
  };
  EXPECT_EQ(plan(64, 5120, 17408).tiles.cluster, 4);
  EXPECT_EQ(plan(64, 16384, 5120).tiles.cluster, 1);
  EXPECT_GT(plan(3, 42, 32768).tiles.cluster, 1);
  EXPECT_GT(plan(60, 42, 8192).tiles.cluster, 1);
  EXPECT_TRUE(plan(33, 42, 512).instance.wgmma);
  EXPECT_FALSE(plan(32, 42, 512).instance.wgmma);
  const LinearSettings two_blocks{2, 0, 0, 0, false};
  EXPECT_GT(planned(h100, aligned_problem(40, 600, 768, WeightFormat::kFp8), two_blocks).tiles.rows,
            kMostBoxRows);
}

}  // namespace
}  // namespace thrud
