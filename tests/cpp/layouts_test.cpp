// Shapes, strides and page arrangements.
#include <numeric>

#include "support/draw.h"
#include "support/fixture.h"

namespace thrud_test {
namespace {

THRUD_TEST_SUITE(Layouts, and_other_heads(every_target()));

TEST_P(Layouts, OffsetsPast32Bits) {
  Case call = with_requests({{16}, {16}, {16}});
  call.cache.page_gap = (1 << 20) - call.cache.page_bytes();
  call.cache.fill = std::nullopt;
  call.pages = {0, 2048, 4096};
  call.appends = true;
  call.v = [](const Element& at) { return static_cast<float>(at.request + 1); };
  Scene scene(device(), call);
  EXPECT_TRUE(tokens_equal(scene.run(), {1, 2, 3}));
  const KeysAndValues stored = scene.cache.read({15, 2048 * 16 + 15, 4096 * 16 + 15});
  EXPECT_TRUE(tokens_equal({stored.v}, {1, 2, 3}));
}

TEST_P(Layouts, EachQueryHeadReadsItsOwnGroup) {
  for (const auto& [q_heads, kv_heads] :
       {std::pair{40, 8}, {24, 4}, {28, 4}, {12, 1}, {64, 1}, {8, 8}, {130, 1}}) {
    Case call = with_requests({{70, 1}});
    call.q_heads = q_heads;
    call.cache.kv_heads = kv_heads;
    call.v = [](const Element& at) { return static_cast<float>(at.head + 1); };
    std::vector<double> by_group(kv_heads);
    std::iota(by_group.begin(), by_group.end(), 1);
    EXPECT_TRUE(tokens_equal(run(call), by_group)) << call;
  }
}

TEST_P(Layouts, StridesLeaveTheBitsAlone) {
  Case call = with_requests({{40}, {7}, {100}, {64}});
  call.q_heads = 32;
  call.cache.kv_heads = 8;
  call.appends = true;
  const Result packed = run(call);
  for (const auto& [token_gap, head_gap] : {std::pair{2048, 0}, {1, 0}, {0, 3}}) {
    call.token_gap = token_gap;
    call.head_gap = head_gap;
    EXPECT_TRUE(same_bits(run(call), packed)) << call;
  }
}

TEST_P(Layouts, OneTokenMayHaveAnOddStride) {
  Scene scene(device(), with_requests({{40}}));
  const Result packed = scene.run();
  scene.q.get()->token_stride = scene.out.get()->token_stride = 7;
  EXPECT_TRUE(same_bits(scene.run(), packed));
}

TEST_P(Layouts, PageSizes) {
  for (const int page_size : {16, 48, 480, 1056}) {
    Case call = with_requests({{2 * page_size + 65, 2}});
    call.cache.set_head(heads().back());
    call.cache.page_size = page_size;
    call.cache.page_gap = 272;
    for (int page = 2 + 64 / page_size; page >= 0; --page) call.pages.push_back(page);
    EXPECT_TRUE(matches_reference(device(), call));
  }
}

TEST_P(Layouts, EveryCacheLayoutGivesTheSameBits) {
  Case call = with_requests({{150, 2}, {33, 1}});
  call.cache.kv_heads = 2;
  const Result own = run(call);
  for (const Layout layout : {Layout::kTokenMajor, Layout::kHeadMajor, Layout::kInterleaved}) {
    call.cache.layout = layout;
    call.cache.page_size += 16;
    call.cache.row_gap += 16;
    EXPECT_TRUE(same_bits(run(call), own)) << call;
  }
}

TEST_P(Layouts, LseIsOptional) {
  Scene scene(device(), with_requests({{900}, {0}}));
  const Result with = scene.run();
  scene.args.lse = nullptr;
  const Result without = scene.run();
  EXPECT_EQ(without.out, with.out);
  EXPECT_TRUE(all_nan(without.lse));
}

THRUD_TEST_SUITE(AppendingInTheCall, every_target());

TEST_P(AppendingInTheCall, StoresTheSameBytes) {
  Random random(format());
  for (int draw = 0; draw < draws(8); ++draw) {
    Case call = draw_case(random, device(), format(), draw_step(random), variety_of(draw));
    call.appends = false;
    Scene apart(device(), call);
    call.appends = true;
    Scene together(device(), call);
    EXPECT_TRUE(same_bits(together.run(), apart.run())) << call;
    EXPECT_TRUE(together.cache.memory.bytes() == apart.cache.memory.bytes()) << call;
  }
}

THRUD_TEST_SUITE(AcrossDevices, and_other_heads(gpu_targets()));

TEST_P(AcrossDevices, EachAttendsOverTheOthersPages) {
  for (const Head head : heads()) {
    Case call = with_requests({{300, 2}, {37, 9}});
    call.cache.set_head(head);
    call.cache.kv_heads = 2;
    call.cache.draw_scales(head.key_dim);
    if (GetParam().head) call.cache.draw_value_gain(head.key_dim);
    Scene gpu(device(), call);
    Scene cpu({}, call);
    const Result over_gpu_pages = gpu.reference();
    const Result over_cpu_pages = cpu.reference();
    const std::vector<uint8_t> gpu_pages = gpu.cache.memory.bytes();
    gpu.cache.memory.write(cpu.cache.memory.data());
    cpu.cache.memory.write(gpu_pages.data());
    EXPECT_TRUE(is_close(gpu, gpu.run(), over_cpu_pages));
    EXPECT_TRUE(is_close(cpu, cpu.run(), over_gpu_pages));
    EXPECT_LT(relative_error(over_gpu_pages.out, over_cpu_pages.out), 0.01) << call;
  }
}

}  // namespace
}  // namespace thrud_test
