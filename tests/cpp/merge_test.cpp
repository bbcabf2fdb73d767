#include <cmath>

#include "support/fixture.h"

namespace thrud_test {
namespace {

THRUD_TEST_SUITE(Merge, and_other_heads(every_target()));

// Leaves the result in a's outputs.
Result merge_into(Scene& a, Scene& b) {
  thrud_merge_args args = THRUD_INIT(thrud_merge_args);
  args.out = args.out_a = a.out.get();
  args.lse_a = args.lse = a.lse.data();
  args.out_b = b.out.get();
  args.lse_b = b.lse.data();
  check(thrud_merge(&a.context, &args));
  return a.result();
}

Case with_constant_values(const Target& target, int length, float value) {
  Case call;
  call.cache = target.cache();
  call.requests = {{length}};
  call.q = constant(0);
  call.v = constant(value);
  return call;
}

TEST_P(Merge, WeighsEachPartByItsDenominator) {
  Scene two(device(), with_constant_values(GetParam(), 2, 0));
  Scene eight(device(), with_constant_values(GetParam(), 8, 1));
  check(two.launch());
  EXPECT_NEAR(eight.run().lse[0], 2.0794, 1e-3);
  const Result merged = merge_into(two, eight);
  EXPECT_TRUE(tokens_equal(merged, {0.8}));
  EXPECT_NEAR(merged.lse[0], std::log(10), 1e-3);
}

TEST_P(Merge, HalvesOfAContextGiveTheWhole) {
  for (const Head head : heads()) {
    Case call = with_requests({{160, 3, false}, {160, 2, false}});
    call.cache.set_head(head);
    call.cache.draw_scales(head.key_dim);
    if (GetParam().head) call.cache.draw_value_gain(head.key_dim);
    call.head_gap = 2;
    call.out_dtype = THRUD_DTYPE_FP32;
    Scene second(device(), call);
    call.sinks.assign(call.q_heads, 3);
    call.out_dtype.reset();
    Scene first(device(), call);
    const Result whole = first.reference();

    const int32_t halves[] = {80, 80};
    first.seq_lens.memory().write(halves);
    second.seq_lens.memory().write(halves);
    second.args.page_table += 5;
    check(first.launch());
    check(second.launch());
    EXPECT_TRUE(is_close(first, merge_into(first, second), whole));
  }
}

TEST_P(Merge, APartThatSawNothingCountsForNothing) {
  Scene empty(device(), with_constant_values(GetParam(), 0, 1));
  Scene also_empty(device(), empty.call);
  check(empty.launch());
  check(also_empty.launch());
  also_empty.out.memory().fill(0xFF);
  const Result nothing = merge_into(empty, also_empty);
  EXPECT_TRUE(tokens_equal(nothing, {0}));
  EXPECT_EQ(nothing.lse[0], -INFINITY);

  Scene full(device(), with_requests({{50}}));
  const Result alone = full.run();
  EXPECT_TRUE(same_bits(merge_into(empty, full), alone));
}

TEST_P(Merge, DenominatorsFarApart) {
  Scene a(device(), with_constant_values(GetParam(), 1, 1));
  Scene b(device(), with_constant_values(GetParam(), 1, 2));
  check(a.launch());
  check(b.launch());
  a.lse.memory().write(std::vector<float>(8, -40'000).data());
  b.lse.memory().write(std::vector<float>(8, 30'000).data());
  const Result merged = merge_into(a, b);
  EXPECT_TRUE(tokens_equal(merged, {2}));
  EXPECT_EQ(merged.lse[0], 30'000);
}

}  // namespace
}  // namespace thrud_test
