// Capture in a CUDA graph, and replay with other contents.
#include <algorithm>
#include <cstdlib>

#include "support/fixture.h"
#include "support/gpu.h"

namespace thrud_test {
namespace {

THRUD_TEST_SUITE(Graphs, and_other_heads(gpu_targets()));

std::function<void()> capture(Scene& scene) {
  return gpu::capture([&] { check(scene.launch()); });
}

void expect_as_eager(Scene& scene, const std::function<void()>& replay) {
  scene.spoil_outputs();
  replay();
  const Result replayed = scene.result();
  EXPECT_TRUE(is_close(scene, replayed, scene.reference()));
  EXPECT_TRUE(same_bits(replayed, scene.run()));
}

// CTest runs this a second time, with THRUD_DEPENDENT_LAUNCH=0.
TEST_P(Graphs, DependentLaunchFollowsItsSwitch) {
  Case call = with_requests({{900, 2}});
  call.appends = true;
  Scene scene(device(), call);
  EXPECT_TRUE(matches_reference(scene));

  const thrud_context context = device().context();
  const thrud_attention_shape shape{sizeof shape, format(), 1, 1, call.cache.head_dim, 1, 1};
  char name[128];
  check(thrud_attention_kernel_name(&context, &shape, name, sizeof name));
  const bool has_it = !std::string_view(name).starts_with("cuda sm_8");
  const char* value = std::getenv("THRUD_DEPENDENT_LAUNCH");  // NOLINT(concurrency-mt-unsafe)
  const bool off = value != nullptr && std::string_view(value) == "0";
  EXPECT_EQ(gpu::count_dependent_launches([&] { check(scene.launch()); }) > 0, has_it && !off);
  EXPECT_EQ(std::string_view(name).ends_with("no dependent launch"), has_it && off);
}

TEST_P(Graphs, ReplayWithOtherLengthsAndRows) {
  struct Batch {
    std::vector<int32_t> seq_lens;
    std::vector<int32_t> q_starts;
  };
  const Batch batches[] = {{{1, 1, 1}, {0, 1, 2, 3}},      {{4097, 300, 65}, {0, 1, 2, 3}},
                           {{1, 1, 1}, {0, 1, 2, 3}},      {{130, 300, 0}, {0, 0, 27, 30}},
                           {{900, 17, 64}, {1, 5, 6, 14}}, {{0, 0, 0}, {0, 0, 0, 0}}};
  for (const int hint : {1, 30}) {
    for (const int mode : {0, 1, 2}) {
      Case call = with_requests({{4097, 10}, {300, 10}, {65, 10}});
      call.max_q_len = hint;
      call.counters = mode == 1;
      call.batch_invariant = mode == 2;
      Scene scene(device().with_workers(hint == 1 ? 0 : 2), call);
      std::function<void()> replay;
      for (const Batch& batch : batches) {
        SCOPED_TRACE("lengths " + testing::PrintToString(batch.seq_lens) + ", q_starts " +
                     testing::PrintToString(batch.q_starts));
        scene.seq_lens.memory().write(batch.seq_lens.data());
        scene.q_starts.memory().write(batch.q_starts.data());
        scene.seq_lens.pull();
        scene.q_starts.pull();
        if (!replay) replay = capture(scene);
        expect_as_eager(scene, replay);
      }
    }
  }
}

TEST_P(Graphs, ReplaySeesNewScalesCalibrationAndSinks) {
  Case call = with_requests({{200, 2}});
  call.appends = true;
  call.sinks = std::vector<float>(call.q_heads, 2);
  call.cache.k_scale = call.cache.v_scale = {1};
  call.cache.key_gain = call.cache.key_offset = std::vector<float>(call.cache.head_dim, 1);
  if (GetParam().head) call.cache.value_gain.assign(call.cache.value_dim(), 1);
  Scene scene(device(), call);
  const auto replay = capture(scene);
  for (Array<float>* array :
       {&scene.sinks, &scene.cache.k_scale, &scene.cache.v_scale, &scene.cache.key_gain,
        &scene.cache.key_offset, &scene.cache.value_gain}) {
    if (array->host().empty()) continue;
    array->set(0, 3);
    expect_as_eager(scene, replay);
  }
}

TEST_P(Graphs, ReplaySeesNewSpansAndSlopes) {
  Case call = with_requests({{200, 6}, {70, 2}});
  call.span_slots = 2;
  call.alibi_slopes.assign(call.q_heads, 0);
  Scene scene(device(), call);
  const auto replay = capture(scene);
  expect_as_eager(scene, replay);
  scene.spans.set(1, {150, 199});
  expect_as_eager(scene, replay);
  scene.alibi_slopes.set(3, 0.25);
  expect_as_eager(scene, replay);
}

using Inputs = std::vector<Memory*>;

Inputs inputs_of(Scene& scene) {
  Inputs inputs = {
      &scene.seq_lens.memory(), &scene.page_table.memory(), &scene.slots.memory(),
      &scene.q.memory(),        &scene.k.memory(),          &scene.v.memory(),
      &scene.cache.memory,      &scene.spans.memory(),      &scene.alibi_slopes.memory()};
  std::erase_if(inputs, [](const Memory* input) { return input->size() == 0; });
  return inputs;
}

// Each replay first brings in one of two sets of inputs, late, and each input takes its turn as the
// last. A kernel that reads one too early sees the other set's.
void check_races(const Device& device, Case call, int replays) {
  call.max_length = 640;
  call.cache.num_pages = 64;
  call.requests = {{600}, {33}, {130}};
  Scene scene(device, call);
  Scene even(device, call);
  call.requests = {{70}, {500}, {1}};
  call.seed = 1;
  if (call.span_slots > 0) call.requests[1].spans = {{100, 500}};  // Reaches past the window.
  for (float& slope : call.alibi_slopes) slope *= 2;
  Scene odd(device, call);

  const auto orders = static_cast<int>(inputs_of(scene).size());

  std::vector<std::function<void()>> graphs;
  graphs.reserve(size_t{2} * orders);
  for (int i = 0; i < 2 * orders; ++i) {
    graphs.push_back(gpu::capture([&] {
      const Inputs from = inputs_of(i % 2 == 0 ? even : odd);
      for (int turn = i; turn < i + orders; ++turn) {
        const Memory& to = *inputs_of(scene)[turn % orders];
        gpu::copy_late(to.data(), from[turn % orders]->data(), to.size());
      }
      check(scene.launch());
    }));
  }

  const int64_t bytes = scene.out.memory().size();
  const Memory history(device, replays * bytes);
  for (int i = 0; i < replays; ++i) {
    gpu::disturb();
    graphs[i % graphs.size()]();
    gpu::copy_late(history.data() + i * bytes, scene.out.memory().data(), bytes);
  }
  const std::vector<uint8_t> outputs = history.bytes();
  EXPECT_NO_THROW((void)scene.result());
  ASSERT_TRUE(matches_reference(even));
  ASSERT_TRUE(matches_reference(odd));
  const std::vector<uint8_t> expected[] = {even.out.memory().bytes(), odd.out.memory().bytes()};
  for (int i = 0; i < replays; ++i) {
    ASSERT_TRUE(std::equal(expected[i % 2].begin(), expected[i % 2].end(), &outputs[i * bytes]))
        << "replay " << i << ", with input " << (i + orders - 1) % orders << " last: " << call;
  }
}

TEST_P(Graphs, ReplaysWaitForTheirInputs) {
  for (const int mode : {0, 1, 2, 3, 4}) {
    Case call = with_requests({});
    call.appends = mode % 2 == 1;
    call.counters = mode >= 2;
    if (mode == 4) {
      call.span_slots = 1;
      call.window = 200;
      call.alibi_slopes.assign(call.q_heads, 0.01F);
      call.cache.draw_value_gain(0);
    }
    check_races(device(), call, draws(250));
  }
}

}  // namespace
}  // namespace thrud_test
