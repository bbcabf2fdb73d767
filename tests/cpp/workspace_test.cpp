// Every Scene has exactly the workspace that the library asks for, between guard bytes.
#include "support/fixture.h"

namespace thrud_test {
namespace {

THRUD_TEST_SUITE(Workspace, and_other_heads(every_target()));

int64_t size_for(const Device& device, const thrud_attention_shape& shape) {
  const thrud_context context = device.context();
  int64_t bytes = -1;
  check(thrud_attention_workspace_size(&context, &shape, &bytes));
  return bytes;
}

TEST_P(Workspace, ExactSizeServesAndOneByteLessIsRefused) {
  Case narrow = with_requests(std::vector<Request>(8, {70, 3}));
  narrow.cache.kv_heads = 8;
  Case wide = with_requests({{200, 16}});
  wide.cache.kv_heads = 4;
  wide.cache.set_head(heads().back());
  for (Case call : {narrow, wide}) {
    call.q_heads = 64;
    call.appends = true;
    Scene scene(device(), call);
    const std::vector<uint8_t> before = scene.cache.memory.bytes();
    --scene.context.workspace_bytes;
    EXPECT_EQ(scene.launch(), THRUD_WORKSPACE_TOO_SMALL);
    EXPECT_PRED_FORMAT2(testing::IsSubstring,
                        "needs " + std::to_string(++scene.context.workspace_bytes),
                        thrud_last_error());
    EXPECT_TRUE(all_nan(scene.result().out));
    EXPECT_TRUE(scene.cache.memory.bytes() == before);
    EXPECT_TRUE(matches_reference(scene));
  }
}

TEST_P(Workspace, SizeForTheMaximaServesEverySmallerCall) {
  const CacheSpec cache = GetParam().cache();
  for (const int invariant : {0, 1}) {
    for (const auto& [q_heads, kv_heads] : {std::pair{1, 1}, {24, 4}, {64, 1}, {32, 32}}) {
      thrud_attention_shape shape = {sizeof shape, format(), q_heads, kv_heads, cache.head_dim};
      shape.v_head_dim = cache.v_head_dim;
      shape.batch_invariant = invariant;
      const auto size = [&](int requests, int tokens) {
        shape.max_requests = requests;
        shape.max_tokens = tokens;
        return size_for(device(), shape);
      };
      for (int requests = 0; requests < 1000; requests += 1 + requests / 2) {
        for (int tokens = 0; tokens < 10'000; tokens += 1 + tokens / 2) {
          const int64_t bytes = size(requests, tokens);
          ASSERT_LE(bytes, size(requests + 1 + requests / 2, tokens)) << requests << ", " << tokens;
          ASSERT_LE(bytes, size(requests, tokens + 1 + tokens / 2)) << requests << ", " << tokens;
        }
      }
    }
  }
}

TEST_P(Workspace, AtMost64MiBForAFullBatch) {
  const Head head = heads().back();
  thrud_attention_shape shape = {sizeof shape, format(),        24, 4, head.key_dim,
                                 256,          int64_t{256} * 8};
  shape.v_head_dim = head.value_dim;
  EXPECT_LE(size_for(device().with_workers(device().is_gpu() ? 0 : 64), shape), 64 << 20);
}

}  // namespace
}  // namespace thrud_test
