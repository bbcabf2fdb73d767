// The masks that the kernels share, against the reference's, for every small step.
#include "core/mask.h"

#include <gtest/gtest.h>

#include <vector>

#include "support/draw.h"
#include "support/scene.h"

namespace thrud {
namespace {

// Value t is 1 in channel t alone, so the reference's output shows what each row sees.
std::vector<double> seen_by_reference(const thrud_test::Request& request, int window) {
  thrud_test::Case call;
  call.cache.head_dim = 64;
  call.q_heads = 1;
  call.requests = {request};
  call.window = window;
  call.q = thrud_test::constant(0);
  call.v = [](const thrud_test::Element& at) { return at.channel == at.position ? 1.0F : 0.0F; };
  return thrud_test::Scene({.workers = 1}, call).reference().out;
}

void check_mask(const thrud_test::Request& given, int window) {
  AttentionProblem problem{};
  problem.seq_lens = &given.length;
  problem.tree_mask = given.tree.empty() ? nullptr : given.tree.data();
  problem.max_length = 64;
  problem.requests = 1;
  problem.q.tokens = problem.tokens_each = given.tokens;
  problem.window = window == 0 ? kMaxLength : window;
  problem.causal = given.causal;
  const Request request = load_request(problem, 0);
  const Range reached = reach(problem, request, 0, request.tokens - 1);
  const Range unmasked = seen_by_all(problem, request, 0, request.tokens - 1);
  const std::vector<double> expected = seen_by_reference(given, window);
  for (int token = 0; token < given.tokens; ++token) {
    const Visible visible = visible_to(problem, request, token);
    for (int position = 0; position < 64; ++position) {
      const bool seen = visible.contains(position, request.step_start());
      ASSERT_EQ(seen, expected[token * 64 + position] != 0)
          << "token " << token << " of " << given.tokens << ", position " << position << " of "
          << given.length << ", window " << window << ", causal " << given.causal << ", tree "
          << testing::PrintToString(given.tree);
      ASSERT_TRUE(!seen || (position >= reached.begin && position < reached.end));
      ASSERT_TRUE(seen || position < unmasked.begin || position >= unmasked.end);
    }
  }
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

TEST(CoreMask, TreesUseAll64Bits) {
  thrud_test::Random random(1);
  for (const int window : {0, 1, 5, 63, 64}) {
    check_mask({64, 64, window % 2 == 0, thrud_test::draw_tree(random, 64)}, window);
  }
}

}  // namespace
}  // namespace thrud
