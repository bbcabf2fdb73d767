// window_ahead, attention_chunk, spans and ALiBi: examples worked by hand, and an oracle that
// follows the words of thrud.h and shares no code with the library.
#include <algorithm>
#include <climits>
#include <cmath>
#include <numbers>
#include <set>

#include "support/draw.h"
#include "support/fixture.h"

namespace thrud_test {
namespace {

constexpr float kLn2 = std::numbers::ln2_v<float>;

// With q = 0 and V = t + 1, the output is one more than the mean visible position, or 0 for none.
class RareMasks : public TargetTest {
 protected:
  static Case counting(const Request& request) {
    Case call = with_requests({request});
    call.q = constant(0);
    call.v = [](const Element& at) { return position_of(at) + 1; };
    return call;
  }
};

INSTANTIATE_TEST_SUITE_P(, RareMasks, testing::ValuesIn(and_other_heads(every_target())),
                         testing::PrintToStringParamName());

TEST_P(RareMasks, WindowAheadCountsTheRowItself) {
  // Positions 2 to 5 see {0..3}, {1..4}, {2..5} and {3..5}.
  Case call = counting({6, 4, false});
  call.window = 3;
  call.window_ahead = 2;
  EXPECT_TRUE(tokens_equal(run(call), {2.5, 3.5, 4.5, 5}));

  call.window = 0;
  call.window_ahead = 1;
  EXPECT_TRUE(tokens_equal(run(call), {2, 2.5, 3, 3.5}));

  call.window = 1;
  call.window_ahead = INT_MAX;
  EXPECT_TRUE(tokens_equal(run(call), {4.5, 5, 5.5, 6}));
}

TEST_P(RareMasks, WindowAheadLeavesCausalRows) {
  Case call = counting({4, 3});
  call.window_ahead = 3;
  EXPECT_TRUE(tokens_equal(run(call), {1.5, 2, 2.5}));
}

TEST_P(RareMasks, ChunksAreCountedFromPositionZero) {
  // Positions 2 to 6 see {0, 1, 2}, {3}, {3, 4}, {3, 4, 5} and {6}.
  Case call = counting({7, 5});
  call.attention_chunk = 3;
  EXPECT_TRUE(tokens_equal(run(call), {2, 4, 4.5, 5, 7}));

  call.requests[0].causal = false;
  EXPECT_TRUE(tokens_equal(run(call), {2, 5, 5, 5, 7}));

  call.window = 2;
  EXPECT_TRUE(tokens_equal(run(call), {2.5, 4.5, 5, 5.5, 7}));
}

TEST_P(RareMasks, ARowInsideASpanSeesAllOfIt) {
  // Positions 2, 3 and 4 see {0..4}. Positions 1 and 5 are outside, and causal.
  Case call = counting({6, 5});
  call.requests[0].spans = {{2, 5}};
  EXPECT_TRUE(tokens_equal(run(call), {1.5, 3, 3, 3, 3.5}));

  // Position 2 sees {1..4}, and positions 3 and 4 see {2..4}.
  call.window = 2;
  EXPECT_TRUE(tokens_equal(run(call), {1.5, 3.5, 4, 4, 5.5}));

  // Position 4 now sees only {3, 4}.
  call.spans_in_window = true;
  EXPECT_TRUE(tokens_equal(run(call), {1.5, 3.5, 4, 4.5, 5.5}));
}

TEST_P(RareMasks, ASpanCrossesAChunksEdge) {
  // Position 3 sees {0..5}, and positions 4 and 5 see {3..5}, or only their own chunk's {4, 5}.
  Case call = counting({6, 3});
  call.attention_chunk = 4;
  call.requests[0].spans = {{3, 6}};
  EXPECT_TRUE(tokens_equal(run(call), {3.5, 5, 5}));
  call.spans_in_window = true;
  EXPECT_TRUE(tokens_equal(run(call), {3.5, 5.5, 5.5}));
}

TEST_P(RareMasks, OverlappingSpansDoNotChain) {
  // Position 1 sees {0..2}, and not the second span, which position 2 is also in.
  Case call = counting({6, 5});
  call.requests[0].spans = {{2, 5}, {0, 3}};
  EXPECT_TRUE(tokens_equal(run(call), {2, 3, 3, 3, 3.5}));
}

TEST_P(RareMasks, EachRequestHasItsOwnSpansUpToTheLast) {
  Case call = counting({});
  call.requests = {{3, 2}, {3, 2}};
  call.requests[1].spans.resize(1024);
  call.requests[1].spans.back() = {1, INT_MAX};
  EXPECT_TRUE(tokens_equal(run(call), {1.5, 2, 2, 2}));
}

TEST_P(RareMasks, RowsBeforeTheStartAreInNoChunkOrSpan) {
  Case call = counting({2, 3, false});
  call.attention_chunk = 4;
  call.requests[0].spans = {{INT_MIN, 2}};
  EXPECT_TRUE(tokens_equal(run(call), {0, 1.5, 1.5}));
}

TEST_P(RareMasks, AlibiFallsWithDistanceBothWays) {
  // Each step away halves a weight, so the rows weigh the positions 4:2:1, 2:4:2 and 1:2:4.
  Case call = counting({3, 3, false});
  call.alibi_slopes.assign(call.q_heads, kLn2);
  const Result result = run(call);
  EXPECT_TRUE(tokens_equal(result, {11.0 / 7, 2, 17.0 / 7}));
  EXPECT_NEAR(result.lse.back(), std::log(1.75), 2e-3);
}

TEST_P(RareMasks, AlibiIsNotScaledOrCappedAndLeavesTheSink) {
  // The two positions weigh 1/2 and 1, and the sink 1.
  Case call = counting({2, 1});
  call.alibi_slopes.assign(call.q_heads, kLn2);
  call.sinks.assign(call.q_heads, 0);
  call.scale = 5;
  call.softcap = 0.01;
  EXPECT_TRUE(tokens_equal(run(call), {1}));
}

// Further than any two positions of these tests are apart.
constexpr int kFar = 1000;

std::set<int> seen_by(const Case& call, const Request& request, int own) {
  std::set<int> seen;
  const auto add = [&](int first, int end) {
    for (int p = std::max(first, 0); p < std::min(end, request.length); ++p) seen.insert(p);
  };
  const auto count_or_all = [](int count) { return count == 0 ? kFar : std::min(count, kFar); };
  const int ahead = count_or_all(call.window_ahead == 0 ? call.window : call.window_ahead);
  int earliest = own - count_or_all(call.window) + 1;
  add(earliest, own + (request.causal ? 1 : ahead));
  if (own < 0) return call.attention_chunk == 0 ? seen : std::set<int>();

  if (const int chunk = call.attention_chunk; chunk != 0) {
    std::erase_if(seen, [&](int p) { return p / chunk != own / chunk; });
    earliest = std::max(earliest, own - own % chunk);
  }
  for (const Span& span : request.spans) {
    if (own < span.first || own >= span.end) continue;
    add(call.spans_in_window ? std::max(span.first, earliest) : span.first, span.end);
  }
  return seen;
}

// Value t is 1 in channel t alone and q is 0, so a row's output lists its weights.
Case showing_weights(thrud_format format, int value_dim) {
  Case call;
  call.cache.format = format;
  call.cache.set_head({64, value_dim});
  call.q = constant(0);
  call.v = [](const Element& at) { return at.channel == at.position ? 1.0F : 0.0F; };
  call.out_dtype = THRUD_DTYPE_FP32;
  return call;
}

void add_row(const std::set<int>& seen, int own, double slope, int value_dim, Result& result) {
  const auto weight = [&](int p) { return std::exp(-slope * std::abs(own - p)); };
  double sum = 0;
  for (const int p : seen) sum += weight(p);
  result.lse.push_back(std::log(sum));
  for (int p = 0; p < value_dim; ++p) result.out.push_back(seen.contains(p) ? weight(p) / sum : 0);
}

Result oracle(const Case& call) {
  Result result;
  for (const Request& request : call.requests) {
    for (int own = request.length - request.tokens; own < request.length; ++own) {
      const std::set<int> seen = seen_by(call, request, own);
      for (int head = 0; head < call.q_heads; ++head) {
        const double slope = call.alibi_slopes.empty() ? 0 : call.alibi_slopes[head];
        add_row(seen, own, slope, call.cache.value_dim(), result);
      }
    }
  }
  return result;
}

// No request is longer than `longest`, which is at most 256.
Case draw_masks(Random& random, thrud_format format, int longest) {
  Case call = showing_weights(format, longest <= 64 ? 64 : 256);
  call.q_heads = random.between(1, 3);
  call.requests.resize(random.between(1, 3));
  for (Request& request : call.requests) {
    request = {random.between(0, longest), random.size_up_to(std::min(longest, 40)),
               random.one_in(2)};
    request.spans = draw_spans(random, request.length, request.tokens);
  }
  const auto reach = [&] {
    return random.pick({0, 0, random.size_up_to(longest), random.between(1, longest)});
  };
  call.window = reach();
  call.window_ahead = reach();
  call.attention_chunk = reach();
  call.spans_in_window = random.one_in(2);
  if (random.one_in(2)) call.alibi_slopes = {0.02, 0.003, 0.01};
  return call;
}

TEST(RareMaskOracle, AgreesWithTheReference) {
  Random random(0);
  for (int draw = 0; draw < draws(1500); ++draw) {
    Scene scene({.workers = 1}, draw_masks(random, THRUD_FORMAT_BF16, 12));
    const Result expected = oracle(scene.call);
    const Result reference = scene.reference();
    ASSERT_TRUE(is_close(scene, reference, expected, {1e-12, 1e-12})) << "draw " << draw;
  }
}

THRUD_TEST_SUITE(RareMaskDraws, every_target());

TEST_P(RareMaskDraws, AgreeWithTheOracle) {
  Random random(hash(2, format()));
  for (int draw = 0; draw < draws(device().is_gpu() ? 100 : 20); ++draw) {
    const Case call = draw_masks(random, format(), random.pick({20, 256}));
    Scene scene(draw_workers(random, device()), call);
    ASSERT_TRUE(is_close(scene, scene.run(), oracle(call), kStructured)) << "draw " << draw;
  }
}

}  // namespace
}  // namespace thrud_test
