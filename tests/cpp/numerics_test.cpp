// Inputs at which softmax arithmetic tends to lose its accuracy.
#include <algorithm>
#include <cmath>

#include "support/fixture.h"
#include "support/random.h"

namespace thrud_test {
namespace {

THRUD_TEST_SUITE(Numerics, and_other_heads(every_target()));

TEST_P(Numerics, LongSumsStayAccurate) {
  constexpr int kLength = 131'072;

  // One worker, or a multiple of the workers in requests: none is split. They share one page.
  Case call = with_requests(std::vector<Request>(device().is_gpu() ? 12 : 1, {16}));
  call.q_heads = 2;
  call.q = constant(0);
  call.v = constant(1.125);
  call.out_dtype = THRUD_DTYPE_FP32;
  call.max_length = kLength;
  Scene scene(device().with_workers(1), call);
  const double stored = scene.reference().out.back();
  std::ranges::fill(scene.page_table.host(), scene.placement.page_table[0]);
  scene.page_table.push();
  for (const int length : {1024, kLength}) {
    std::ranges::fill(scene.seq_lens.host(), length);
    scene.seq_lens.push();
    const Result result = scene.run();
    EXPECT_TRUE(tokens_equal(result, {1.125}));
    EXPECT_NEAR(result.out.back(), stored, 2e-3) << "length " << length;
    EXPECT_NEAR(result.lse.back(), std::log(length), 2e-3);
  }
}

TEST_P(Numerics, LongContextMatchesTheReference) {
  Case call = with_requests({{GetParam().head && !device().is_gpu() ? 5'000 : 33'000, 1}});
  call.cache.set_head(heads().front());
  call.q_heads = 4;
  call.counters = true;
  EXPECT_TRUE(matches_reference(device(), call));
}

// A bias worked out as slope x position, less the row's own, would lose the near tokens' bits.
TEST_P(Numerics, AlibiFarIntoAContext) {
  constexpr int kPages = 20;
  constexpr int kSkippedPages = 200'000;
  for (const auto [tokens, workers] : kRoutes) {
    Case call = with_requests({{16 * kPages, tokens}});
    call.max_length = 16 * (kSkippedPages + kPages);
    call.window = 200;
    call.alibi_slopes = {0, 0.003, 0.03, 0.1, 0.3, 0.7, 3, 100};
    Scene scene(device().with_workers(workers), call);
    const Result near_the_start = scene.reference();
    std::vector<int32_t>& table = scene.page_table.host();
    std::rotate(table.begin(), table.begin() + kPages, table.end());
    scene.page_table.push();
    scene.seq_lens.set(0, call.max_length);
    EXPECT_TRUE(is_close(scene, scene.run(), near_the_start));
  }
}

// Each tile's largest logit is far above the last one's, or for a negative slope far below.
TEST_P(Numerics, SteepAlibi) {
  for (const auto [tokens, workers] : kRoutes) {
    Case call = with_requests({{500, tokens}, {130, tokens, false}});
    call.alibi_slopes = {0.05, 0.12, 0.3, 0.84, 5, 1000, -0.05, -1};
    EXPECT_TRUE(matches_reference(device().with_workers(tokens == 1 ? 0 : workers), call));
  }
}

TEST_P(Numerics, VeryNegativeLogits) {
  Case call = with_requests({{2}});
  call.q = constant(64);
  call.k = constant(-64);
  call.v = constant(1);
  Scene scene(device(), call);
  EXPECT_TRUE(matches_reference(scene));
  EXPECT_TRUE(tokens_equal(scene.result(), {1}));
  if (!call.cache.packed()) {
    EXPECT_NEAR(scene.result().lse[0], -4096 * std::sqrt(call.cache.head_dim) + std::log(2), 0.05);
  }
}

// Equal keys share the weight equally however large their logit is, and whatever the sizes of their
// values. The logits are either side of where one float stops holding an anchor well.
TEST_P(Numerics, TiesAtHugeLogits) {
  for (const float logit : {-1e20F, -1e6F, -5e5F, 5e5F, 1e6F, 1e9F, 1e20F}) {
    for (const auto [tokens, workers] : kRoutes) {
      // The first keys are far below the others, so the anchors have to move.
      Case call = with_requests({{400, tokens}});
      call.scale = std::abs(logit);
      call.q = [](const Element& at) { return at.channel == 0 ? 1.0F : 0.0F; };
      call.k = [=](const Element& at) {
        const float usual = logit < 0 ? -1 : 1;
        return at.channel != 0 ? 0 : usual - (at.position < 100 ? 0.5F : 0);
      };
      call.v = [](const Element& at) { return (2 + at.noise) * (at.position % 3 == 0 ? 8 : 1); };
      const Device few = device().with_workers(tokens == 1 ? 3 : workers);
      EXPECT_TRUE(matches_reference(few, call, kStructured)) << logit;
    }
  }
}

TEST_P(Numerics, SinkCountsOnceHoweverTheWorkIsSplit) {
  Case call = with_requests({{4096}});
  call.q = constant(0);
  call.v = constant(1);
  call.sinks.assign(call.q_heads, std::log(4096.0F));
  for (const int workers : {1, 5, 0}) {
    for (const int mode : {0, 1, 2}) {
      call.counters = mode == 1;
      call.batch_invariant = mode == 2;
      const Result result = Scene(device().with_workers(workers), call).run();
      EXPECT_TRUE(tokens_equal(result, {0.5})) << workers << " workers, " << call;
      EXPECT_NEAR(result.lse[0], std::log(8192), 2e-3);
    }
  }
}

TEST_P(Numerics, SinkFarFromTheLogits) {
  Case call = with_requests({{700}, {3}});
  call.q_heads = 4;
  call.out_dtype = THRUD_DTYPE_FP32;
  call.sinks = {-1000, -INFINITY, 25, 0};
  EXPECT_TRUE(matches_reference(device(), call));
}

TEST_P(Numerics, SoftcapBoundsTheLogitsBeforeTheMask) {
  Case call = with_requests({{4, 2}});
  call.q = constant(4);
  call.k = [](const Element& at) { return at.position % 2 == 0 ? -4.0F : 4.0F; };
  call.v = [](const Element& at) { return static_cast<float>(at.position % 2); };
  call.softcap = 0.5;
  const double high = std::exp(1.0);
  EXPECT_TRUE(tokens_equal(run(call), {high / (2 + high), high / (1 + high)}));
}

// A 16-bit cache multiplies q as it is. The others first round it, at worst to fp16's 11 bits,
// which moves a logit by spread x 2^-11 / sqrt(3) in the root mean square. A row feels that most
// when two tokens share its weight: their logits' errors then move it by 1 / sqrt(2) of that. Few
// rows are so placed, and three such deviations cover the worst of them: 1.8% at a spread of 30.
Tolerance tolerance_at_spread(thrud_format format, double spread) {
  if (format == THRUD_FORMAT_BF16 || format == THRUD_FORMAT_FP16) return {};
  return {.row = 3 * spread * 0x1p-11 / std::sqrt(3.0 * 2.0)};
}

TEST_P(Numerics, WideLogitSpread) {
  constexpr float kSpread = 30;
  for (const auto [tokens, workers] : kRoutes) {
    Case call = with_requests({{700, tokens}, {300, tokens}, {90, tokens}, {500, tokens}});
    call.q = noise_times(kSpread);
    EXPECT_TRUE(matches_reference(device().with_workers(workers), call,
                                  tolerance_at_spread(format(), kSpread)));
  }
}

TEST_P(Numerics, LogitsThatKeepRisingOrFalling) {
  for (const float slope : {-0.2F, 0.004F, 0.2F}) {
    for (const auto [tokens, workers] : kRoutes) {
      Case call = with_requests({{600, tokens}});
      call.scale = 1;
      call.q = [](const Element& at) { return at.channel == 0 ? 1.0F : 0.0F; };
      call.k = [=](const Element& at) { return at.channel == 0 ? slope * position_of(at) : 0.0F; };
      call.v = [](const Element& at) { return 1 + at.noise; };
      EXPECT_TRUE(matches_reference(device().with_workers(workers), call, kStructured)) << slope;
    }
  }
}

// As in real models, where the first token takes most of the weight and has a tiny value.
TEST_P(Numerics, SmallWeightsCarryTheOutput) {
  for (const auto [tokens, workers] : kRoutes) {
    Case call = with_requests({{1500, tokens}});
    call.scale = 1;
    call.q = [](const Element& at) { return at.channel == 0 ? 1.0F : 0.0F; };
    call.k = [](const Element& at) { return at.position + at.channel == 0 ? 12.0F : 0.0F; };
    call.v = [](const Element& at) { return at.position == 0 ? 0 : 1 + at.noise; };
    EXPECT_TRUE(matches_reference(device().with_workers(workers), call, kStructured));
  }
}

TEST_P(Numerics, Magnitudes) {
  const float large = format() == THRUD_FORMAT_FP16 ? 1e3F : 1e15F;
  const float small = 1 / large;
  const float sizes[][3] = {
      {large, small, 1}, {small, large, large}, {small, small, small}, {large, large, 1}, {0, 0, 1},
      {1, 1, 0}};
  for (const auto& [q, k, v] : sizes) {
    for (const auto [tokens, workers] : kRoutes) {
      Case call = with_requests({{200, tokens}});
      call.q = noise_times(q);
      call.k = noise_times(k);
      call.v = noise_times(v);
      call.cache.k_scale = {k == 0 ? 1 : k};
      call.cache.v_scale = {v == 0 ? 1 : v};
      call.out_dtype = THRUD_DTYPE_FP32;
      if (q * k > 2) call.scale = 0.1F / (q * k);
      EXPECT_TRUE(matches_reference(device().with_workers(workers), call))
          << "q " << q << ", k " << k << ", v " << v;
    }
  }
}

// On CUDA, rows of ordinary size share a factor, unless the scale is extreme or negative. These
// cross each of those limits.
TEST_P(Numerics, QueriesOfEverySizeWithTheScaleThatUndoesIt) {
  for (const int power : {-40, -11, -10, -9, 0, 6, 7, 9, 40}) {
    if (format() == THRUD_FORMAT_FP16 && std::abs(power) > 11) continue;
    Case call = with_requests({{330, 20}});
    call.q = noise_times(std::ldexp(1.0F, power));
    call.scale = std::ldexp(power == 0 ? -0.2F : 0.2F, -power);
    EXPECT_TRUE(matches_reference(device().with_workers(1), call)) << "2^" << power;
  }
}

TEST_P(Numerics, EachRowHasItsOwnMagnitude) {
  const float decades = format() == THRUD_FORMAT_FP16 ? 3 : 15;
  for (const auto [tokens, workers] : kRoutes) {
    // Values grow along the first request, shrink along the second and jump about in the third.
    Case call = with_requests({{tokens + 9, tokens}, {200, tokens}, {200, tokens}});
    call.out_dtype = THRUD_DTYPE_FP32;
    call.q = [=](const Element& at) {
      return at.noise * (at.head % 2 == 0 ? 1 : std::pow(10.0F, -decades));
    };
    call.v = [=](const Element& at) {
      const float along[] = {position_of(at) / 15 - 1, 1 - position_of(at) / 100,
                             noise(0, at.position) / 3.5F};
      return at.noise * std::pow(10.0F, decades * along[at.request]);
    };
    call.cache.v_scale = {1e13F};
    EXPECT_TRUE(matches_reference(device().with_workers(workers), call, kStructured));
  }
}

TEST_P(Numerics, ValueRange) {
  static constexpr float kValues[] = {600, 1e-4, 0};
  Case call = with_requests({{1}, {1}, {1}});
  call.v = [](const Element& at) { return kValues[at.request]; };
  const std::vector<double> saturated = {448, 0, 0};
  const std::vector<double> kept(std::begin(kValues), std::end(kValues));
  EXPECT_TRUE(tokens_equal(run(call), format() == THRUD_FORMAT_FP8 ? saturated : kept));
}

THRUD_TEST_SUITE(ValueGains, and_other_heads(packed_targets()));

// Divided by its gain, each channel gives the same codes, so the output differs by the gain alone.
TEST_P(ValueGains, PowersOfTwoMoveOnlyTheExponents) {
  static constexpr auto kGain = [](int head, int channel) {
    return std::ldexp(1.0F, (head + channel) % 29 - 14);
  };
  for (const auto [tokens, workers] : kRoutes) {
    Case call = with_requests({{200, tokens}, {0, 1}});
    call.cache.kv_heads = 2;
    call.appends = true;
    call.out_dtype = tokens == 1 ? THRUD_DTYPE_BF16 : THRUD_DTYPE_FP32;
    Scene plain(device().with_workers(workers), call);
    Result expected = plain.run();

    const int dim = call.cache.value_dim();
    for (int i = 0; i < 2 * dim; ++i) call.cache.value_gain.push_back(kGain(i / dim, i % dim));
    call.v = [](const Element& at) { return at.noise * kGain(at.head, at.channel); };
    for (int i = 0; i < std::ssize(expected.out); ++i) {
      expected.out[i] *= kGain(i / dim % call.q_heads / 4, i % dim);
    }
    Scene gained(plain.device, call);
    EXPECT_TRUE(same_bits(gained.run(), expected)) << call;
    EXPECT_TRUE(gained.cache.memory.bytes() == plain.cache.memory.bytes()) << call;
  }
}

THRUD_TEST_SUITE(Fp8Scales, targets_for(THRUD_FORMAT_FP8));

TEST_P(Fp8Scales, AreReadWhenTheKernelRuns) {
  Case call = with_requests({{2}});
  call.scale = 1;
  call.cache.k_scale = {0.25};
  call.cache.v_scale = {0.5};
  call.q = [](const Element& at) { return at.channel == 0 ? 1.0F : 0.0F; };
  call.k = call.v = position_of;
  Scene scene(device(), call);
  EXPECT_TRUE(tokens_equal(scene.run(), {0.7311}));
  scene.cache.v_scale.set(0, 1);
  EXPECT_TRUE(tokens_equal(scene.run(), {2 * 0.7311}));
  scene.cache.k_scale.set(0, 0.5);
  EXPECT_TRUE(tokens_equal(scene.run(), {2 * 0.8808}));
}

}  // namespace
}  // namespace thrud_test
