// What a row does not see must not touch it, and bad indices must touch nothing.
#include <climits>
#include <cmath>
#include <string_view>

#include "support/fixture.h"

namespace thrud_test {
namespace {

THRUD_TEST_SUITE(Isolation, and_other_heads(every_target()));

TEST_P(Isolation, StaleBytes) {
  for (const int length : {1, 17, 65}) {
    Case call = with_requests({{length}});
    call.v = constant(1);
    const Result over_nan = run(call);
    EXPECT_TRUE(tokens_equal(over_nan, {1})) << call;
    for (const uint8_t fill : {0x00, 0x7B, 0x7F}) {
      call.cache.fill = fill;
      EXPECT_TRUE(same_bits(run(call), over_nan)) << call;
    }
  }
}

TEST_P(Isolation, BytesBeforeTheWindow) {
  for (const auto [tokens, workers] : kRoutes) {
    Case call = with_requests({{200, tokens}, {333, tokens, false}});
    call.window = 45;
    Scene scene(device().with_workers(workers), call);
    EXPECT_TRUE(matches_reference(scene));
    call.cache.fill = 0;
    EXPECT_TRUE(same_bits(Scene(scene.device, call).run(), scene.result())) << call;
  }
}

TEST_P(Isolation, BytesBeforeTheChunkAndTheSpan) {
  for (const auto [tokens, workers] : kRoutes) {
    Case call = with_requests({{200, tokens}, {333, tokens, false}});
    call.attention_chunk = 75;
    call.requests[1].spans = {{281, 330}};
    call.alibi_slopes.assign(call.q_heads, 0.01F);
    Scene scene(device().with_workers(workers), call);
    EXPECT_TRUE(matches_reference(scene));
    call.cache.fill = 0;
    EXPECT_TRUE(same_bits(Scene(scene.device, call).run(), scene.result())) << call;
  }
}

TEST_P(Isolation, HugeTokenLeavesOtherChunksAndSpans) {
  const float huge = format() == THRUD_FORMAT_FP16 ? 1e4F : 1e15F;
  for (const int tokens : {2, 4, 20}) {
    // The last position is hidden from the step's first half in the first two calls. In the
    // third, only that half has a span that shows position 10.
    const int middle = 100 - tokens / 2;
    std::vector<Case> calls(3, with_requests({{100, tokens}}));
    calls[0].requests[0].causal = false;
    calls[0].attention_chunk = middle;
    calls[1].requests[0].spans = {{70, middle}, {middle, 100}};
    calls[2].requests[0].spans = {{10, middle}};
    calls[2].window = 30;
    for (Case& call : calls) {
      const Result plain = Scene(device().with_workers(1), call).run();
      const int position = call.window == 0 ? 99 : 10;
      call.k = call.v = [=](const Element& at) {
        return at.position == position ? huge * at.noise : at.noise;
      };
      const Result result = Scene(device().with_workers(1), call).run();
      const int first = position == 99 ? 0 : tokens / 2;
      EXPECT_TRUE(same_bits(tokens_of(call, result, first, tokens / 2),
                            tokens_of(call, plain, first, tokens / 2)))
          << call;
    }
  }
}

TEST_P(Isolation, TreeTokensThatNoRowSees) {
  for (const int tokens : {3, 20, 64}) {
    // Every node hangs from the first. The second and last are padding, and see only that one.
    std::vector<int> parents(tokens, 0);
    parents[0] = -1;
    Case call = with_requests({{130, tokens, true, tree_of(parents)}});
    call.requests[0].tree[1] = call.requests[0].tree[tokens - 1] = 1;
    EXPECT_TRUE(matches_reference(device().with_workers(1), call));
  }
}

TEST_P(Isolation, HugeTokenLeavesTheRowsThatCannotSeeIt) {
  const float huge = format() == THRUD_FORMAT_FP16 ? 1e4F : 1e15F;
  for (const int tokens : {2, 5, 20}) {
    // The step's last token, which only the last row sees, then the one that only the first sees.
    for (const int position : {99, 100 - tokens - 29}) {
      Case call = with_requests({{100, tokens}});
      call.window = 30;
      const Result plain = Scene(device().with_workers(1), call).run();
      call.k = call.v = [=](const Element& at) {
        return at.position == position ? huge * at.noise : at.noise;
      };
      const Result result = Scene(device().with_workers(1), call).run();
      const int first = position == 99 ? 0 : 1;
      EXPECT_TRUE(same_bits(tokens_of(call, result, first, tokens - 1),
                            tokens_of(call, plain, first, tokens - 1)))
          << "position " << position << " of " << call;
    }
  }
}

// GPUs before sm_89 read an fp8 NaN as 480: see docs/formats.md.
bool reads_stored_nan(const Device& device, thrud_format format) {
  if (format != THRUD_FORMAT_FP8 || !device.is_gpu()) return true;
  const thrud_context context = device.context();
  const thrud_attention_shape shape = {sizeof shape, format, 8, 1, 128, 1, 1};
  char name[128];
  check(thrud_attention_kernel_name(&context, &shape, name, sizeof name));
  const std::string_view kernel = name;
  return !kernel.starts_with("cuda sm_8") || kernel.starts_with("cuda sm_89");
}

TEST_P(Isolation, NanStaysInsideItsRequest) {
  for (const auto [tokens, workers] : kRoutes) {
    Case clean = with_requests({{150, tokens}, {270, tokens}, {21, tokens}, {70, 1}});
    clean.counters = tokens == 1;
    const Result expected = Scene(device().with_workers(workers), clean).run();
    for (const auto input : {&Case::q, &Case::k, &Case::v}) {
      Case call = clean;
      call.*input = [](const Element& at) {
        if (at.request != 1 || at.channel != 3) return at.noise;
        return at.position % 2 == 0 ? NAN : INFINITY;
      };
      const Result result = Scene(device().with_workers(workers), call).run();
      const bool shows = input == &Case::q || reads_stored_nan(device(), format());
      EXPECT_EQ(std::isnan(request_of(call, result, 1).out[3]), shows) << call;
      for (const int other : {0, 2, 3}) {
        EXPECT_TRUE(same_bits(request_of(call, result, other), request_of(call, expected, other)))
            << "request " << other << " of " << call;
      }
    }
  }
}

// The CPU refuses the call and changes nothing. A GPU gives request 1 NaN, and serves the others.
void expect_contained(Scene& scene, const Result& expected, const std::string& named) {
  scene.spoil_outputs();
  if (!scene.device.is_gpu()) {
    const std::vector<uint8_t> before = scene.cache.memory.bytes();
    ASSERT_EQ(scene.launch(), THRUD_INVALID_ARGUMENT);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, named, thrud_last_error());
    EXPECT_TRUE(all_nan(scene.result().out));
    EXPECT_TRUE(scene.cache.memory.bytes() == before);
    return;
  }
  scene.out.memory().fill(0);
  check(scene.launch());
  const Result result = scene.result();
  EXPECT_TRUE(all_nan(request_of(scene.call, result, 1).out)) << scene.call;
  for (const int other : {0, 2}) {
    EXPECT_TRUE(is_close(scene, request_of(scene.call, result, other),
                         request_of(scene.call, expected, other)));
  }
}

THRUD_TEST_SUITE(BadIndices, and_other_heads(every_target()));

Case around(const Target& target, int tokens) {
  Case call;
  call.cache = target.cache();
  call.requests = {{90, 1}, {500, tokens}, {40, 2}};
  call.appends = true;
  call.counters = tokens == 1;
  if (target.head) call.cache.draw_value_gain(tokens);
  if (target.head && tokens > 1 && tokens < 8) {
    call.requests[1].spans = {{400, 498}};
    call.alibi_slopes.assign(call.q_heads, 0.01F);
  }
  return call;
}

TEST_P(BadIndices, PageOutsideTheCache) {
  for (const auto [tokens, workers] : kRoutes) {
    const Case call = around(GetParam(), tokens);
    const Result expected = run(call);
    Scene scene(device().with_workers(workers), call);
    int place = 0;
    for (const int id : {-1, scene.placement.num_pages, INT_MAX, INT_MIN}) {
      scene.page_table.host() = scene.placement.page_table;
      scene.page_table.set(scene.placement.max_pages + place, id);
      expect_contained(
          scene, expected,
          "page_table[1][" + std::to_string(place) + "] is page id " + std::to_string(id));
      place += 9;
    }
  }
}

TEST_P(BadIndices, LengthPastThePageTable) {
  for (const auto [tokens, workers] : kRoutes) {
    const Case call = around(GetParam(), tokens);
    const Result expected = run(call);
    Scene scene(device().with_workers(workers), call);
    for (const int length : {513, INT_MAX, -1, INT_MIN}) {
      scene.seq_lens.set(1, length);
      expect_contained(scene, expected, "seq_lens[1] is " + std::to_string(length));
    }
  }
}

TEST_P(BadIndices, TreeOfMoreThan64Tokens) {
  Case call = around(GetParam(), 65);
  const Result expected = run(call);
  call.requests[0].tree = {1};
  call.requests[1].tree.assign(65, -1);
  call.requests[2].tree = {1, 3};
  Scene scene(device(), call);
  expect_contained(scene, expected, "at most 64 tokens");
}

TEST_P(BadIndices, RowsOutsideQ) {
  Scene scene(device(), around(GetParam(), 5));
  for (const std::vector<int32_t>& starts :
       {std::vector{0, 1, 6, 9}, {-4, 1, 6, 8}, {0, 6, 1, 8}, {INT_MAX, INT_MIN, 0, INT_MAX}}) {
    scene.q_starts.host() = starts;
    scene.q_starts.push();
    ASSERT_EQ(scene.launch(), device().is_gpu() ? THRUD_OK : THRUD_INVALID_ARGUMENT);
    EXPECT_NO_THROW((void)scene.result());
    if (!device().is_gpu()) {
      EXPECT_PRED_FORMAT2(testing::IsSubstring, "q_starts[", thrud_last_error());
    }
  }
}

TEST_P(BadIndices, SlotOutsideTheCache) {
  CacheSpec spec = GetParam().cache();
  spec.num_pages = 2;
  Cache cache(device(), spec);
  Tensor k(device(), cache.rows(2), noise_values(0));
  Tensor v(device(), cache.value_rows(2), noise_values(1));
  ASSERT_EQ(cache.append(k, v, {3, -1}), THRUD_OK);
  const std::vector<uint8_t> before = cache.memory.bytes();
  for (const int64_t slot : {int64_t{-2}, int64_t{32}, int64_t{1} << 36, INT64_MAX, INT64_MIN}) {
    if (device().is_gpu()) {
      EXPECT_EQ(cache.append(k, v, {3, slot}), THRUD_OK);
      const KeysAndValues read = cache.read({slot});
      EXPECT_TRUE(all_nan(read.k) && all_nan(read.v));
    } else {
      EXPECT_EQ(cache.append(k, v, {4, slot}), THRUD_INVALID_ARGUMENT);
      EXPECT_PRED_FORMAT2(testing::IsSubstring, "slots[1] is " + std::to_string(slot),
                          thrud_last_error());
      EXPECT_THROW((void)cache.read({slot}), std::runtime_error);
    }
    EXPECT_TRUE(cache.memory.bytes() == before) << "slot " << slot;
  }
}

}  // namespace
}  // namespace thrud_test
