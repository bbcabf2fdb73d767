// Seeded random calls, with every option, against the reference.
#include "support/draw.h"
#include "support/fixture.h"

namespace thrud_test {
namespace {

THRUD_TEST_SUITE(RandomCalls, every_target());
THRUD_TEST_SUITE(RandomGeneralCalls, every_target());

void check_draws(const Target& target, Step step, int count, Variety variety = Variety::kLean) {
  const int on_gpu = variety == Variety::kLean ? 3 * count : 6 * count;
  int failures = 0;
  for (int draw = 0; draw < draws(target.device.is_gpu() ? on_gpu : count); ++draw) {
    Random random(hash(hash(target.format, static_cast<int>(step)), draw));
    const Case call = draw_case(random, target.device, target.format, step, variety);
    const auto verdict = matches_reference(draw_workers(random, target.device), call);
    EXPECT_TRUE(verdict) << "draw " << draw;
    if (!verdict && ++failures == 3) return;
  }
}

TEST_P(RandomCalls, Decode) { check_draws(GetParam(), Step::kDecode, 30); }
TEST_P(RandomCalls, Verify) { check_draws(GetParam(), Step::kVerify, 30); }
TEST_P(RandomCalls, Trees) { check_draws(GetParam(), Step::kTree, 20); }
TEST_P(RandomCalls, Chunks) { check_draws(GetParam(), Step::kChunk, 20); }
TEST_P(RandomCalls, MixedSteps) { check_draws(GetParam(), Step::kMixed, 20); }
TEST_P(RandomCalls, Crowds) { check_draws(GetParam(), Step::kCrowd, 5); }

// The hint sends them all to Hopper's long-chunk kernel, whatever rows they really have.
TEST_P(RandomCalls, CutChunks) {
  for (int draw = 0; draw < draws(device().is_gpu() ? 60 : 2); ++draw) {
    Random random(hash(format(), draw));
    const Step step = random.pick({Step::kChunk, Step::kMixed, Step::kMixed, Step::kCrowd});
    Case call = draw_case(random, device(), format(), step, Variety::kLean);
    call.max_q_len = 128 / (call.q_heads / call.cache.kv_heads);
    call.batch_invariant = false;
    EXPECT_TRUE(matches_reference(device().with_workers(random.pick({2, 3, 7})), call))
        << "draw " << draw;
  }
}

void check_general(const Target& target, Step step, int count) {
  check_draws(target, step, count, Variety::kGeneral);
}

TEST_P(RandomGeneralCalls, Decode) { check_general(GetParam(), Step::kDecode, 12); }
TEST_P(RandomGeneralCalls, Verify) { check_general(GetParam(), Step::kVerify, 16); }
TEST_P(RandomGeneralCalls, Trees) { check_general(GetParam(), Step::kTree, 4); }
TEST_P(RandomGeneralCalls, Chunks) { check_general(GetParam(), Step::kChunk, 10); }
TEST_P(RandomGeneralCalls, MixedSteps) { check_general(GetParam(), Step::kMixed, 10); }
TEST_P(RandomGeneralCalls, Crowds) { check_general(GetParam(), Step::kCrowd, 2); }

}  // namespace
}  // namespace thrud_test
