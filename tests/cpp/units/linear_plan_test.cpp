// The linear kernel's tiles for every listed GPU, which needs none of them.
#include "plan/linear_plan.h"

#include <gtest/gtest.h>

#include <bit>

#include "support/random.h"

namespace thrud {
namespace {

void check_launch(const Gpu& gpu, const LinearProblem& problem, const LinearSettings& settings) {
  const auto [tiles, shared_bytes] = plan_linear(gpu, problem, settings);
  ASSERT_LE(shared_bytes + kBarrierBytes, gpu.platform.shared_per_block);
  ASSERT_TRUE(tiles.blocks >= 1 && tiles.blocks <= problem.weight.n);
  ASSERT_TRUE(tiles.stages >= 2 && tiles.stages <= kMaxLinearStages);
  ASSERT_EQ(tiles.stage_bytes() % kBankBytes, 0);
  ASSERT_TRUE(std::has_single_bit(static_cast<unsigned>(tiles.depth)));
  ASSERT_EQ(tiles.depth % (tiles.split * kSlab), 0);
  ASSERT_LE(tiles.rows, kSummingWarps / tiles.split * kWarpRows) << "some rows have no warp";
  ASSERT_TRUE(!settings.row_invariant || tiles.split == kInvariantSplit);

  const int64_t passes = ceil_div(ceil_div(problem.weight.n, tiles.blocks), tiles.rows);
  const int64_t steps = passes * ceil_div(problem.weight.k, tiles.depth);
  const int gap = tiles.wgmma ? kPanelAlignment : 0;
  ASSERT_GE(shared_bytes, lesser<int64_t>(steps, tiles.stages) * tiles.stage_bytes() + gap);
  if (!tiles.wgmma) return;
  ASSERT_TRUE(gpu.wgmma && !settings.row_invariant);
  ASSERT_EQ(tiles.stage_bytes() % kPanelAlignment, 0);
  ASSERT_EQ(tiles.panels_at() % kPanelAlignment, 0);
  ASSERT_GE(tiles.panels_at(), tiles.x_at());
  ASSERT_GE(tiles.stage_bytes(), kSumRows * tiles.sum_pitch() * 4) << "the sums do not fit";
}

TEST(LinearPlan, AnySettingsGiveTilesThatTheKernelCanRun) {
  for (int seed = 0; seed < 2000; ++seed) {
    thrud_test::Random random(seed);
    LinearProblem problem{};
    problem.rows = random.size_up_to(200);
    problem.weight.n = random.size_up_to(1 << 30);
    problem.weight.k = 16 * random.size_up_to(1 << 20);
    problem.weight.format = static_cast<WeightFormat>(random.between(0, 2));
    const auto setting = [&] { return random.one_in(2) ? 0 : random.size_up_to(1 << 30); };
    const LinearSettings settings{setting(), setting(), setting(), setting(), random.one_in(2)};
    for (const platform::Platform& platform : platform::known()) {
      const Gpu gpu{platform, random.between(1, 200), platform.capability == 90};
      ASSERT_NO_FATAL_FAILURE(check_launch(gpu, problem, settings))
          << "seed " << seed << " on " << platform.name;
    }
  }
}

}  // namespace
}  // namespace thrud
