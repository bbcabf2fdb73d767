// The same call gives the same bits, and so does the same request in batch-invariant mode.
#include <thread>

#include "support/draw.h"
#include "support/fixture.h"

namespace thrud_test {
namespace {

THRUD_TEST_SUITE(Invariance, every_target());

TEST_P(Invariance, CallsAreDeterministic) {
  Random random(format());
  for (int draw = 0; draw < draws(12); ++draw) {
    const auto step = static_cast<Step>(draw / 2 % 6);
    const Case call = draw_case(random, device(), format(), step, variety_of(draw));
    Scene scene(draw_workers(random, device()), call);
    const Result first = scene.run();
    for (int again = 0; again < 2; ++again) EXPECT_TRUE(same_bits(scene.run(), first)) << call;
  }
}

TEST_P(Invariance, AloneThenFirstAndLastAmongOthers) {
  Random random(0);
  const Request request{.length = 5000, .id = 99};
  Case call = with_requests({request});
  call.batch_invariant = true;
  call.q_starts = false;
  Scene scene(device(), call);
  EXPECT_TRUE(matches_reference(scene));
  const Result alone = scene.result();

  call.requests.clear();
  for (int r = 0; r < 63; ++r) {
    call.requests.push_back({random.size_up_to(400), r == 7 ? 70 : random.between(0, 4)});
  }
  call.requests.insert(call.requests.begin(), request);
  EXPECT_TRUE(same_bits(request_of(call, run(call), 0), alone));
  std::swap(call.requests.front(), call.requests.back());
  EXPECT_TRUE(same_bits(request_of(call, run(call), 63), alone));
}

TEST_P(Invariance, AnyRequestOfAnyBatch) {
  Random random(hash(1, format()));
  for (int draw = 0; draw < draws(device().is_gpu() ? 120 : 24); ++draw) {
    const Device on = draw_workers(random, device());
    Case batch = draw_case(random, on, format(), draw_step(random), variety_of(draw));
    batch.batch_invariant = true;
    int chosen = 0;
    do {
      chosen = random.between(0, static_cast<int>(batch.requests.size()) - 1);
    } while (batch.requests[chosen].tokens == 0);

    Case alone = batch;
    alone.requests = {batch.requests[chosen]};
    alone.requests[0].id = chosen;
    alone.rows_before = alone.rows_after = 0;
    alone.max_q_len.reset();
    alone.span_slots = batch.max_spans();  // Whether a call has spans at all picks its kernel.
    alone.counters = !batch.counters;
    ASSERT_TRUE(
        same_bits(request_of(batch, Scene(on, batch).run(), chosen), Scene(on, alone).run()))
        << "request " << chosen << " with " << on.workers << " workers of " << batch;
  }
}

TEST_P(Invariance, AnyHint) {
  Case call = with_requests({{900, 1}, {400, 3}, {300, 7}, {200, 30}});
  call.batch_invariant = true;
  Scene scene(device().with_workers(2), call);
  const Result expected = scene.run();
  for (const int hint : {0, 1, 2, 4, 6, 8, 16, 1000}) {
    scene.args.max_q_len = hint;
    EXPECT_TRUE(same_bits(scene.run(), expected)) << "max_q_len " << hint;
  }
}

TEST_P(Invariance, CallsFromSeveralThreadsAtOnce) {
  const auto case_of = [](int thread) { return with_requests({{300 + 100 * thread, 1 + thread}}); };
  std::vector<Result> results(3);
  {
    std::vector<std::jthread> threads;
    threads.reserve(results.size());
    for (int thread = 0; thread < 3; ++thread) {
      threads.emplace_back([&, thread] {
        const auto work = [&] {
          Scene scene(device().with_workers(2), case_of(thread));
          for (int again = 0; again < 5; ++again) results[thread] = scene.run();
        };
        EXPECT_NO_THROW(work());
      });
    }
  }
  for (int thread = 0; thread < 3; ++thread) {
    EXPECT_TRUE(same_bits(results[thread], Scene(device().with_workers(2), case_of(thread)).run()));
  }
}

}  // namespace
}  // namespace thrud_test
