// A race that strikes once in thousands of calls passes every short test.
#include "support/fixture.h"
#include "support/gpu.h"
#include "support/random.h"

namespace thrud_test {
namespace {

constexpr Target kTargets[] = {{{THRUD_DEVICE_CUDA}, THRUD_FORMAT_FP6}};
THRUD_TEST_SUITE(Soak, kTargets);

constexpr int kReplays = 1'000'000;
constexpr int kReplaysBetweenChecks = 10'000;
constexpr int kLengthSets = 32;

// Lengths for a scene's requests, and the bits that a call with them gives on an idle GPU.
struct Known {
  Array<int32_t> lengths;
  Array<uint8_t> out;
  Array<uint8_t> lse;
};

Known draw_known(Random& random, Scene& scene) {
  for (int r = 0; r < std::ssize(scene.call.requests); ++r) {
    const int longest = scene.call.requests[r].length;
    scene.seq_lens.set(r,
                       random.one_in(2) ? random.size_up_to(longest) : random.between(0, longest));
  }
  EXPECT_TRUE(matches_reference(scene)) << testing::PrintToString(scene.seq_lens.host());
  return {{scene.device, scene.seq_lens.host()},
          {scene.device, scene.out.memory().bytes()},
          {scene.device, scene.lse.memory().bytes()}};
}

// The GPU itself compares each result, so that the host seldom waits and both streams stay busy.
void soak(const Device& device, Case call) {
  call.cache.kv_heads = 2;
  call.requests = {{9000, 1}, {2000, 4}, {300, 1}, {4100, 2}};
  call.requests[1].spans.assign(call.span_slots, {500, 1999});
  call.appends = true;
  Scene scene(device, call);
  Random random(0);
  std::vector<Known> sets;
  sets.reserve(kLengthSets);
  for (int i = 0; i < kLengthSets; ++i) sets.push_back(draw_known(random, scene));

  const auto replay = gpu::capture([&] { check(scene.launch()); });
  Array<uint32_t> differences(device, {0});
  const auto compare = [&](const Memory& got, Array<uint8_t>& expected) {
    gpu::count_differences(got.data(), expected.data(), got.size(), differences.data());
  };
  const int replays = draws(kReplays);
  for (int done = 1, set = 0; done <= replays; ++done) {
    set = (set + random.between(1, kLengthSets - 1)) % kLengthSets;  // A stale result must differ.
    gpu::disturb();
    gpu::copy_late(scene.seq_lens.data(), sets[set].lengths.data(), scene.seq_lens.memory().size());
    replay();
    compare(scene.out.memory(), sets[set].out);
    compare(scene.lse.memory(), sets[set].lse);
    if (done % kReplaysBetweenChecks != 0 && done != replays) continue;
    ASSERT_EQ(differences.pull()[0], 0U)
        << "words differ within " << done << " replays of " << call;
  }
  EXPECT_NO_THROW((void)scene.result());
}

TEST_P(Soak, LeanKernels) { soak(device(), with_requests({})); }

TEST_P(Soak, GeneralKernels) {
  Case call = with_requests({});
  call.cache.set_head({192, 128});
  call.cache.value_gain.assign(size_t{2} * 128, 4);
  call.span_slots = 1;
  call.alibi_slopes.assign(call.q_heads, 0.001F);
  soak(device(), call);
}

}  // namespace
}  // namespace thrud_test
