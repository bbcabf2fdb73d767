// The masks that the kernels share, against the reference's, for every small step.
#include "core/mask.h"

#include <gtest/gtest.h>

#include <vector>

#include "support/draw.h"
#include "support/scene.h"

namespace thrud {
namespace {

// Value t is 1 in channel t alone, so the reference's output shows what each row sees.
std::vector<double> seen_by_reference(thrud_test::Case call) {
  call.cache.head_dim = 64;
  call.q_heads = 1;
  call.q = thrud_test::constant(0);
  call.v = [](const thrud_test::Element& at) { return at.channel == at.position ? 1.0F : 0.0F; };
  return thrud_test::Scene({.workers = 1}, call).reference().out;
}

// For a call of one request.
AttentionProblem problem_of(const thrud_test::Case& call) {
  const thrud_test::Request& given = call.requests[0];
  const auto or_else = [](int value, int fallback) { return value == 0 ? fallback : value; };
  AttentionProblem problem{};
  problem.seq_lens = &given.length;
  problem.tree_mask = given.tree.empty() ? nullptr : given.tree.data();
  problem.max_length = 64;
  problem.requests = 1;
  problem.q.tokens = problem.tokens_each = given.tokens;
  problem.window = or_else(call.window, kMaxLength);
  problem.causal = given.causal;
  problem.rare = {.spans = reinterpret_cast<const int32_t*>(given.spans.data()),
                  .max_spans = call.max_spans(),
                  .window_ahead = or_else(call.window_ahead, problem.window),
                  .chunk = or_else(call.attention_chunk, kMaxLength),
                  .spans_in_window = call.spans_in_window,
                  .used = call.max_spans() + call.window_ahead + call.attention_chunk > 0};
  return problem;
}

void check_mask(const thrud_test::Case& call) {
  const AttentionProblem problem = problem_of(call);
  const Request request = load_request(problem, 0);
  const Range reached = reach(problem, request, 0, request.tokens - 1);
  const Range unmasked = seen_by_all(problem, request, 0, request.tokens - 1);
  const std::vector<double> expected = seen_by_reference(call);
  for (int token = 0; token < request.tokens; ++token) {
    const Visible visible = visible_to(problem, request, token);
    for (int position = 0; position < 64; ++position) {
      const bool seen = visible.contains(position, request.step_start());
      ASSERT_EQ(seen, expected[token * 64 + position] != 0)
          << "token " << token << " and position " << position << " of " << call;
      ASSERT_TRUE(!seen || (position >= reached.begin && position < reached.end));
      ASSERT_TRUE(seen || position < unmasked.begin || position >= unmasked.end);
    }
  }
}

void check_mask(const thrud_test::Request& request, int window) {
  check_mask({.requests = {request}, .window = window});
}

TEST(CoreMask, AgreesWithTheReferenceOnEverySmallStep) {
  thrud_test::Random random(0);
  for (int length = 0; length <= 9; ++length) {
    for (int tokens = 1; tokens <= 6; ++tokens) {
      for (int window = 0; window <= 7; ++window) {
        for (const bool causal : {true, false}) {
          thrud_test::Request request{length, tokens, causal};
          check_mask(request, window);
          request.tree = thrud_test::draw_tree(random, tokens);
          check_mask(request, window);
          for (int64_t& mask : request.tree) mask = static_cast<int64_t>(random.bits());
          check_mask(request, window);
          if (HasFatalFailure()) return;
        }
      }
    }
  }
}

TEST(CoreMask, AgreesWithTheReferenceUnderTheRareMasks) {
  thrud_test::Random random(2);
  for (int draw = 0; draw < 4000 && !HasFatalFailure(); ++draw) {
    thrud_test::Request request{random.between(0, 12), random.between(1, 9), random.one_in(2)};
    request.spans = thrud_test::draw_spans(random, request.length, request.tokens);
    const auto positions = [&] { return random.one_in(2) ? 0 : random.between(1, 8); };
    check_mask({.requests = {request},
                .window = positions(),
                .window_ahead = positions(),
                .attention_chunk = positions(),
                .spans_in_window = random.one_in(2)});
  }
}

// A GPU's spare threads plan such requests.
TEST(CoreMask, ReadsNoSpansPastTheLastRequest) {
  const int32_t spans[] = {0, 9, 0, 9};
  AttentionProblem problem{};
  problem.requests = problem.window = 1;
  problem.rare = {.spans = spans, .max_spans = 1, .chunk = kMaxLength};
  EXPECT_EQ(rare_reach(problem, 0, true, 4).size(), 9);
  EXPECT_EQ(rare_reach(problem, 1, true, 4).size(), 1);
}

TEST(CoreMask, TreesUseAll64Bits) {
  thrud_test::Random random(1);
  for (const int window : {0, 1, 5, 63, 64}) {
    check_mask({64, 64, window % 2 == 0, thrud_test::draw_tree(random, 64)}, window);
  }
}

}  // namespace
}  // namespace thrud
