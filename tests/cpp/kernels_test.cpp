// Every kernel once, and every GPU's choice of tiles on the GPU at hand.
#include "support/draw.h"
#include "support/fixture.h"

namespace thrud_test {
namespace {

// Small enough for compute-sanitizer's racecheck: --gtest_filter='*Sanitize*cuda*'.
THRUD_TEST_SUITE(Sanitize, every_target());

// Two multiprocessors split the first request, and each runs its pipeline round more than once.
void check_row_tiles(const Target& target, int head_dim) {
  bool odd = head_dim == 128;
  for (const int tokens : {1, 3, 5, 7, 9, 11, 16}) {
    Case call;
    call.cache = {.format = target.format, .head_dim = head_dim};
    call.q_heads = 4;
    call.requests = {{1100, tokens}, {70, tokens}};
    call.counters = call.appends = odd = !odd;
    EXPECT_TRUE(matches_reference(target.device.with_workers(2), call));
  }
}

TEST_P(Sanitize, RowTilesAtDim64) { check_row_tiles(GetParam(), 64); }
TEST_P(Sanitize, RowTilesAtDim96) { check_row_tiles(GetParam(), 96); }
TEST_P(Sanitize, RowTilesAtDim128) { check_row_tiles(GetParam(), 128); }
TEST_P(Sanitize, RowTilesAtDim256) { check_row_tiles(GetParam(), 256); }

TEST_P(Sanitize, ChunkBesideDecodes) {
  for (const int head_dim : {64, 128, 256}) {
    Case call = with_requests({{130, 1}, {620, 45}, {0, 0}, {40, 5}});
    call.cache.head_dim = head_dim;
    call.q_heads = 4;
    call.rows_after = 1;
    EXPECT_TRUE(matches_reference(device().with_workers(1), call));
  }
}

// Runs begin and end inside items, on odd tiles too, and take several pieces each.
TEST_P(Sanitize, ChunksWithACutContext) {
  for (const int head_dim : {64, 128, 256}) {
    Case call = with_requests({{1100, 25}, {0, 26}, {130, 30}, {700, 25, false}, {20, 27}});
    call.cache.head_dim = head_dim;
    call.q_heads = 4;
    call.rows_after = 1;
    EXPECT_TRUE(matches_reference(device().with_workers(3), call));
  }
}

TEST_P(Sanitize, EveryOption) {
  Random random(0);
  Case call = with_requests({{400, 5, true, draw_tree(random, 5)}, {3, 4, false, {1, 3, 5, 15}}});
  call.cache.kv_heads = 2;
  call.cache.draw_scales(1);
  call.window = 300;
  call.softcap = 10;
  call.sinks.assign(call.q_heads, 1);
  call.batch_invariant = true;
  call.head_gap = 1;
  EXPECT_TRUE(matches_reference(device().with_workers(4), call));
}

TEST_P(Sanitize, EveryRareOption) {
  Case call = with_requests({{400, 5}, {3, 4, false}, {200, 20, false}});
  call.requests[0].spans = {{397, 900}, {-5, 397}};
  call.cache.kv_heads = 2;
  call.cache.set_head({80, 48});
  call.cache.draw_scales(1);
  call.cache.draw_value_gain(1);
  call.window = 100;
  call.window_ahead = 3;
  call.attention_chunk = 190;
  call.alibi_slopes = {0, 0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064};
  call.softcap = 10;
  call.sinks.assign(call.q_heads, 1);
  call.batch_invariant = call.appends = true;
  call.head_gap = 1;
  EXPECT_TRUE(matches_reference(device().with_workers(4), call));
}

THRUD_TEST_SUITE(Platforms, gpu_targets());

void check_platforms(const Target& target, int sm_count) {
  ASSERT_GT(thrud_platform_count(), 0);
  for (int row = 0; row < thrud_platform_count(); ++row) {
    const char* platform = thrud_platform_name(row);
    const Device forced{THRUD_DEVICE_CUDA, platform, sm_count};
    Random random(hash(std::hash<std::string_view>()(platform), sm_count));
    for (int draw = 0; draw < draws(8); ++draw) {
      const Step step = draw_step(random);
      const Case call = draw_case(random, forced, target.format, step, variety_of(draw));
      EXPECT_TRUE(matches_reference(forced, call));
    }
  }
}

TEST_P(Platforms, With8Multiprocessors) { check_platforms(GetParam(), 8); }
TEST_P(Platforms, With16Multiprocessors) { check_platforms(GetParam(), 16); }
TEST_P(Platforms, With20Multiprocessors) { check_platforms(GetParam(), 20); }
TEST_P(Platforms, With48Multiprocessors) { check_platforms(GetParam(), 48); }

// These have the least shared memory, so every GPU can stand in for them.
TEST_P(Platforms, SmallGpusServeTheWidestHeads) {
  for (const int tokens : {1, 2, 4, 6, 8, 40}) {
    Case call = with_requests({{900, tokens}, {130, tokens}});
    call.cache.head_dim = 256;
    EXPECT_TRUE(matches_reference({THRUD_DEVICE_CUDA, "spark", 8}, call));
  }
}

}  // namespace
}  // namespace thrud_test
