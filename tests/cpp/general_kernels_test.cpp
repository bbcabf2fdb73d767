// Each general CUDA kernel once, in cases small enough for compute-sanitizer. The names give the
// row tile, format and head, as in SanitizeGeneral.Tile16/cuda_fp6_d192x128.
#include <cmath>

#include "support/fixture.h"

namespace thrud_test {
namespace {

THRUD_TEST_SUITE(SanitizeGeneral, at_every_head(every_target()));

// With four query heads, the tokens that get each tile: half of one, a whole one, and nearly two.
constexpr int kTokensForTile8 = 1;
constexpr int kTokensForTile16 = 4;
constexpr int kTokensForTile32 = 15;

Case general_case(const Target& target, int length, int tokens) {
  Case call;
  call.cache = target.cache();
  call.cache.layout = Layout::kTokenMajor;
  call.cache.row_gap = 16;  // It holds NaN, which a kernel that reads past a narrow row would meet.
  call.q_heads = 4;
  call.head_gap = 8;
  call.requests = {{length, tokens}, {21, tokens}};
  call.span_slots = 1;  // An empty span sends even the lean heads to the general kernels.
  call.appends = tokens != kTokensForTile16;
  return call;
}

void check_plain(const Target& target, int length, int tokens) {
  EXPECT_TRUE(
      matches_reference(target.device.with_workers(2), general_case(target, length, tokens)));
}

TEST_P(SanitizeGeneral, Tile8) { check_plain(GetParam(), 140, kTokensForTile8); }
TEST_P(SanitizeGeneral, Tile16) { check_plain(GetParam(), 140, kTokensForTile16); }
TEST_P(SanitizeGeneral, Tile32) { check_plain(GetParam(), 140, kTokensForTile32); }

void check_options(const Target& target, int tokens) {
  Case call = general_case(target, 200, tokens);
  call.requests[0].spans = {{198, 300}, {50, 195}};
  call.requests[1].causal = false;
  call.spans_in_window = tokens == kTokensForTile32;
  call.window = 100;
  call.window_ahead = 2;
  call.attention_chunk = 190;
  call.alibi_slopes = {0.1, 0, 0.02, 0.004};
  call.softcap = 10;
  call.sinks = {1, -INFINITY, 0, 2};
  call.cache.draw_scales(tokens);
  call.cache.draw_value_gain(tokens);
  call.out_dtype = tokens == kTokensForTile8 ? THRUD_DTYPE_BF16 : THRUD_DTYPE_FP32;
  call.head_gap = 1;
  call.rows_after = tokens % 2;
  EXPECT_TRUE(matches_reference(target.device.with_workers(2), call));
}

TEST_P(SanitizeGeneral, Tile8WithEveryOption) { check_options(GetParam(), kTokensForTile8); }
TEST_P(SanitizeGeneral, Tile16WithEveryOption) { check_options(GetParam(), kTokensForTile16); }
TEST_P(SanitizeGeneral, Tile32WithEveryOption) { check_options(GetParam(), kTokensForTile32); }

THRUD_TEST_SUITE(SanitizeGeneralSplits, at_every_head(gpu_targets()));

// Two multiprocessors split the first request, and their partial results are merged.
TEST_P(SanitizeGeneralSplits, Tile8) { check_plain(GetParam(), 1100, kTokensForTile8); }
TEST_P(SanitizeGeneralSplits, Tile16) { check_plain(GetParam(), 1100, kTokensForTile16); }
TEST_P(SanitizeGeneralSplits, Tile32) { check_plain(GetParam(), 1100, kTokensForTile32 / 2); }

TEST_P(SanitizeGeneralSplits, BatchInvariantBesideAPrompt) {
  Case call = general_case(GetParam(), 600, kTokensForTile8);
  call.requests[1].tokens = kTokensForTile32;
  call.cache.draw_value_gain(0);
  call.batch_invariant = call.counters = true;
  EXPECT_TRUE(matches_reference(device().with_workers(2), call));
}

}  // namespace
}  // namespace thrud_test
