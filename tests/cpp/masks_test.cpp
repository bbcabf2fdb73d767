// Which tokens a row sees. With q = 0 and V = t, the output is the mean visible position.
#include <cmath>

#include "support/draw.h"
#include "support/fixture.h"

namespace thrud_test {
namespace {

THRUD_TEST_SUITE(Masks, and_other_heads(every_target()));

Case showing_positions(const Target& target, const Request& request, int window = 0) {
  Case call;
  call.cache = target.cache();
  call.requests = {request};
  call.q = constant(0);
  call.v = position_of;
  call.window = window;
  return call;
}

TEST_P(Masks, CausalRowsSeeUpToThemselves) {
  EXPECT_TRUE(tokens_equal(run(showing_positions(GetParam(), {5, 4})), {0.5, 1, 1.5, 2}));
}

TEST_P(Masks, NonCausalRowsSeeEverything) {
  EXPECT_TRUE(tokens_equal(run(showing_positions(GetParam(), {5, 4, false})), {2, 2, 2, 2}));
}

TEST_P(Masks, EachRequestHasItsOwnFlag) {
  Case call = showing_positions(GetParam(), {});
  call.requests = {{5, 2, false}, {5, 2, true}};
  EXPECT_TRUE(tokens_equal(run(call), {2, 2, 1.5, 2}));
}

TEST_P(Masks, TreeNodesSeeTheirAncestors) {
  for (const bool causal : {true, false}) {
    const Case call = showing_positions(GetParam(), {5, 4, causal, tree_of({-1, 0, 0, 1})});
    EXPECT_TRUE(tokens_equal(run(call), {0.5, 1, 4.0 / 3, 1.75}));
  }
}

TEST_P(Masks, TreeNodesSitAtTheirDepthInAWindow) {
  // The step is positions 4 to 7. Its rows see {3, 4}, {4, 5}, {4, 6} and {5, 7}.
  const Case call = showing_positions(GetParam(), {8, 4, true, tree_of({-1, 0, 0, 1})}, 2);
  EXPECT_TRUE(tokens_equal(run(call), {3.5, 4.5, 5, 6}));
}

TEST_P(Masks, TreeBitsPastTheStepMeanNothing) {
  Case call = showing_positions(GetParam(), {8, 4, true, tree_of({-1, 0, 0, 1})}, 2);
  for (int64_t& mask : call.requests[0].tree) mask |= ~int64_t{15};
  EXPECT_TRUE(tokens_equal(run(call), {3.5, 4.5, 5, 6}));
}

TEST_P(Masks, AnyBitsMakeAMask) {
  Random random(format());
  for (int draw = 0; draw < draws(12); ++draw) {
    const int tokens = random.size_up_to(64);
    Request request{random.between(tokens - 1, 200), tokens, random.one_in(2)};
    const uint64_t shown = random.bits() | random.bits();  // No row sees the others.
    for (int i = 0; i < tokens; ++i) {
      request.tree.push_back(static_cast<int64_t>(random.bits() & shown));
    }
    Case call = with_requests({request});
    call.q_heads = random.pick({1, 3, 8});
    call.window = random.pick({0, 3, 40});
    EXPECT_TRUE(matches_reference(draw_workers(random, device()), call));
  }
}

TEST_P(Masks, WindowCountsTheRowItself) {
  EXPECT_TRUE(tokens_equal(run(showing_positions(GetParam(), {6, 1}, 4)), {3.5}));
  EXPECT_TRUE(tokens_equal(run(showing_positions(GetParam(), {6, 1}, 1)), {5}));
  EXPECT_TRUE(tokens_equal(run(showing_positions(GetParam(), {6, 1}, INT32_MAX)), {2.5}));
}

TEST_P(Masks, NonCausalWindowReachesBothWays) {
  const Case call = showing_positions(GetParam(), {6, 4, false}, 2);
  EXPECT_TRUE(tokens_equal(run(call), {2, 3, 4, 4.5}));
}

TEST_P(Masks, WindowEdgesOnAndBesidePagesAndTiles) {
  for (const int edge : {15, 16, 17, 63, 64, 65}) {
    for (const int tokens : {1, 3}) {
      Case call = with_requests({{90, tokens}});
      call.q = constant(0);
      call.window = 90 - edge;
      Scene scene(device(), call);
      EXPECT_TRUE(matches_reference(scene));
      EXPECT_NEAR(scene.result().lse.back(), std::log(call.window), 2e-3) << "edge " << edge;
    }
  }
}

TEST_P(Masks, CausalRowsAndTreeNodesBeforeTheStartSeeNothing) {
  for (const Request& request : {Request{2, 4}, Request{2, 4, false, {15, 15, 15, 15}}}) {
    Case call = showing_positions(GetParam(), request);
    call.v = constant(1);
    const Result result = run(call);
    EXPECT_TRUE(tokens_equal(result, {0, 0, 1, 1}));
    EXPECT_EQ(result.lse.front(), -INFINITY);
  }
}

// As when many rows attend to a short shared prefix. The longest step is a prefill chunk.
TEST_P(Masks, NonCausalRowsMayOutnumberTheKeys) {
  for (const auto& [length, tokens] : {std::pair{2, 4}, {16, 40}, {150, 700}}) {
    Case call = showing_positions(GetParam(), {length, tokens, false});
    call.v = constant(1);
    EXPECT_TRUE(tokens_equal(run(call), {1})) << call;
    for (const int window : {0, 3, 200}) {
      call = with_requests({{length, tokens, false}, {length, tokens, true}});
      call.window = window;
      if (GetParam().head) call.q_heads = 1;
      EXPECT_TRUE(matches_reference(device(), call));
    }
  }
}

TEST_P(Masks, AWindowReachesForwardFromBeforeTheStart) {
  // The rows are at positions -3 to 2, and see nothing, {0}, {0, 1} and then {0, 1, 2}.
  Case call = showing_positions(GetParam(), {3, 6, false}, 3);
  call.v = [](const Element& at) { return position_of(at) + 1; };
  EXPECT_TRUE(tokens_equal(run(call), {0, 1, 1.5, 2, 2, 2}));
}

TEST_P(Masks, PaddingChangesNothing) {
  Case call = with_requests({{17}, {5}, {33}});
  const Result unpadded = run(call);
  call.requests.push_back({0});
  call.requests.push_back({40, 0});
  call.rows_after = 2;
  Scene scene(device(), call);
  const Result padded = scene.run();
  EXPECT_TRUE(is_close(scene, tokens_of(call, padded, 0, 3), unpadded));
  const Result padding = tokens_of(call, padded, 3, 3);
  EXPECT_TRUE(tokens_equal(padding, {0, 0, 0}));
  EXPECT_EQ(padding.lse, std::vector<double>(24, -INFINITY));
}

TEST_P(Masks, RowsThatSeeNothingGiveZeroAndTheirSink) {
  for (const std::vector<Request>& requests :
       {std::vector<Request>(4, {0, 1}), {{9, 0}, {0, 0}}, {}, {{0, 70}}}) {
    Case call = with_requests(requests);
    call.rows_after = 3;
    call.q_heads = 2;
    Result result = run(call);
    EXPECT_TRUE(tokens_equal(result, {0}));
    EXPECT_EQ(result.lse, std::vector<double>(result.lse.size(), -INFINITY));

    call.sinks = {-2, 3};
    result = run(call);
    EXPECT_TRUE(tokens_equal(result, {0}));
    for (size_t i = 0; i < result.lse.size(); ++i) {
      ASSERT_NEAR(result.lse[i], call.sinks[i % 2], 1e-5) << "row " << i << " of " << call;
    }
  }
}

TEST_P(Masks, NoRowsAtAll) {
  Scene scene(device(), with_requests({{9, 0}}));
  EXPECT_EQ(scene.launch(), THRUD_OK) << thrud_last_error();
}

}  // namespace
}  // namespace thrud_test
