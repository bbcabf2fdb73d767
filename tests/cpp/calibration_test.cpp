#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "support/fixture.h"
#include "support/random.h"

namespace thrud_test {
namespace {

THRUD_TEST_SUITE(Calibration, packed_targets());
THRUD_TEST_SUITE(CalibratedAttention, and_other_heads(packed_targets()));

constexpr int kSampleTokens = 256;

Tensor sample(const Device& device, int heads, int dim, const Values& values, uint64_t seed) {
  const TensorValues noise = noise_values(seed);
  return {
      device, {THRUD_DTYPE_BF16, kSampleTokens, heads, dim}, [&](int token, int head, int channel) {
        return values({0, token, head, channel, noise(token, head, channel)});
      }};
}

// Sums k, and q if there is one, on the device. Gives `fit` the sums on the host.
void with_sums(const Device& device, const thrud_tensor* q, const thrud_tensor* k,
               const std::function<thrud_status(const thrud_calibration_sums*)>& fit) {
  Array<double> totals(device, std::vector<double>(size_t{3} * k->heads * k->dim));
  thrud_calibration_sums sums = {sizeof sums, k->heads, k->dim};
  sums.sums = totals.data();
  const thrud_context context = device.context();
  check(thrud_calibration_add(&context, &sums, q, k));
  totals.pull();
  sums.sums = totals.data(Side::kHost);
  check(fit(&sums));
}

// Sets the case's calibration from a sample of its own q and k.
void calibrate(const Device& device, Case& call) {
  CacheSpec& cache = call.cache;
  Tensor q = sample(device, call.q_heads, cache.head_dim, call.q, 1);
  Tensor k = sample(device, cache.kv_heads, cache.head_dim, call.k, 2);
  cache.key_offset.resize(static_cast<size_t>(cache.kv_heads) * cache.head_dim);
  cache.key_gain.resize(cache.key_offset.size());
  with_sums(device, q.get(), k.get(), [&](const thrud_calibration_sums* sums) {
    return thrud_calibration_fit(sums, cache.key_offset.data(), cache.key_gain.data());
  });
}

void calibrate_values(const Device& device, Case& call) {
  CacheSpec& cache = call.cache;
  Tensor v = sample(device, cache.kv_heads, cache.value_dim(), call.v, 3);
  cache.value_gain.resize(static_cast<size_t>(cache.kv_heads) * cache.value_dim());
  with_sums(device, nullptr, v.get(), [&](const thrud_calibration_sums* sums) {
    return thrud_calibration_fit_values(sums, cache.value_gain.data());
  });
}

// Against attention over the same inputs, unrounded.
double storage_error(const Device& device, Case call) {
  const Result got = Scene(device, call).run();
  call.cache.format = THRUD_FORMAT_BF16;
  return relative_error(got.out, Scene({}, call).reference().out);
}

TEST_P(Calibration, SumsAccumulateOverCalls) {
  for (const thrud_dtype dtype : {THRUD_DTYPE_BF16, THRUD_DTYPE_FP16, THRUD_DTYPE_FP32}) {
    const int dim = std::array{80, 128, 512}[dtype];
    const int channels = 2 * dim;
    Tensor q(device(), {dtype, 37, 6, dim, 3, 1}, noise_values(1));
    Tensor k(device(), {dtype, 300, 2, dim}, noise_values(2));
    Array<double> totals(device(), std::vector<double>(size_t{3} * channels));
    thrud_calibration_sums sums = {sizeof sums, 2, dim};
    sums.sums = totals.data();
    const thrud_context context = device().context();
    for (int pass = 0; pass < 2; ++pass) {
      check(thrud_calibration_add(&context, &sums, q.get(), k.get()));
    }
    EXPECT_EQ(sums.key_count, 600);
    EXPECT_EQ(sums.query_count, 2 * 37 * 3);

    std::vector<double> expected(totals.host().size());
    int i = 0;
    for (const double x : k.values()) {
      expected[i % channels] += 2 * x;
      expected[channels + i++ % channels] += 2 * x * x;
    }
    i = 0;
    for (const double x : q.values()) {
      expected[2 * channels + i / dim % 6 / 3 * dim + i % dim] += 2 * x * x;
      ++i;
    }
    EXPECT_LT(relative_error(totals.pull(), expected), 1e-9) << "dtype " << dtype;
  }
}

TEST_P(CalibratedAttention, OutlierKeysCostNoAccuracy) {
  Case plain = with_requests({{300, 4}, {200, 4}});
  plain.cache.kv_heads = 2;
  Case offset = plain;
  offset.k = [](const Element& at) {
    if (at.channel % 16 != 5) return at.noise;
    return at.noise + (at.channel < 64 ? 200.0F : -200.0F);
  };
  Case gains = plain;
  gains.k = [](const Element& at) { return at.channel % 32 == 7 ? at.noise * 50 : at.noise; };
  gains.q = [](const Element& at) { return at.channel % 32 == 7 ? at.noise / 50 : at.noise; };
  Case dead_key = plain;
  Case dead_query = plain;
  dead_key.k = dead_query.q = [](const Element& at) { return at.channel == 9 ? 0 : at.noise; };

  const double uncalibrated = storage_error(device(), gains);
  for (Case* call : {&plain, &offset, &gains, &dead_key, &dead_query}) calibrate(device(), *call);
  dead_key.k = dead_query.q = noise_times(1);
  const double bound = 1.25 * storage_error(device(), plain);
  // Most of k6v4's error is in V, which outlier keys leave alone.
  EXPECT_GT(uncalibrated, (format() == THRUD_FORMAT_K6V4 ? 1.5 : 3) * bound);
  EXPECT_LT(storage_error(device(), offset), bound);
  EXPECT_LT(storage_error(device(), gains), bound);
  EXPECT_LT(storage_error(device(), dead_key), bound);
  EXPECT_LT(storage_error(device(), dead_query), bound);
}

TEST_P(CalibratedAttention, OutlierValuesCostTheOtherChannelsNoAccuracy) {
  // The large channels would hide the others' error, so those alone are compared.
  const auto error_of_the_rest = [](Case call) {
    Result got = run(call);
    call.cache.format = THRUD_FORMAT_BF16;
    Result exact = Scene({}, call).reference();
    for (size_t row = 0; row < got.out.size(); row += call.cache.value_dim()) {
      for (const int c : {3, 20}) got.out[row + c] = exact.out[row + c] = 0;
    }
    return relative_error(got.out, exact.out);
  };
  Case plain = with_requests({{300, 4}});
  plain.cache.kv_heads = 2;
  Case outliers = plain;
  outliers.v = [](const Element& at) {
    return at.channel == 3 || at.channel == 20 ? 50 * at.noise : at.noise;
  };
  const double bound = 1.1 * error_of_the_rest(plain);
  EXPECT_GT(error_of_the_rest(outliers), 1.3 * bound);

  calibrate_values(device(), outliers);
  EXPECT_LT(error_of_the_rest(outliers), bound);
  calibrate_values(device(), plain);
  EXPECT_EQ(plain.cache.value_gain, std::vector<float>(outliers.cache.value_gain.size(), 1));
}

// q.offset is the same along a row, but these three see it.
TEST_P(CalibratedAttention, OffsetReachesSoftcapSinksAndLse) {
  for (const int tokens : {1, 6, 20}) {
    Case call = with_requests({{400, tokens}});
    call.k = [](const Element& at) { return at.noise + (at.channel % 16 == 0 ? 12.0F : 0.0F); };
    calibrate(device(), call);
    call.out_dtype = THRUD_DTYPE_FP32;
    call.sinks.assign(call.q_heads, 5);
    EXPECT_TRUE(matches_reference(device().with_workers(1), call));
    call.softcap = 4;
    EXPECT_TRUE(matches_reference(device().with_workers(1), call));
  }
}

TEST(CalibrationFit, FollowsItsFormula) {
  constexpr int kDim = 64;
  constexpr int kCount = 100'000;
  Random random(0);
  std::vector<double> mean(kDim);
  std::vector<double> deviation(kDim);
  std::vector<double> rms(kDim);
  std::vector<double> totals(size_t{3} * kDim);
  double mean_product = 0;
  for (int c = 0; c < kDim; ++c) {
    // Enough channels share the middle ratio for every kind of median to agree.
    mean[c] = 10 * random.normal();
    rms[c] = c == 0 ? 1e-6 : std::exp(random.normal());
    deviation[c] = c == 1 ? 1e-6 : 4 * rms[c] * (c % 2 == 0 ? 1 : std::exp(2 * random.normal()));
    totals[c] = kCount * mean[c];
    totals[kDim + c] = kCount * (mean[c] * mean[c] + deviation[c] * deviation[c]);
    totals[2 * kDim + c] = 3 * kCount * rms[c] * rms[c];
    mean_product += deviation[c] * rms[c] / kDim;
  }
  const thrud_calibration_sums sums = {sizeof sums,  1, kDim, 0, kCount, int64_t{3} * kCount,
                                       totals.data()};
  float offset[kDim];
  float gain[kDim];
  check(thrud_calibration_fit(&sums, offset, gain));
  for (int c = 0; c < kDim; ++c) {
    const double t = std::sqrt(std::max(deviation[c] * rms[c], mean_product / 4));
    const double expected = std::min(std::max(2.0, deviation[c] / t), t / rms[c]);
    EXPECT_NEAR(offset[c], mean[c], 1e-5) << "channel " << c;
    EXPECT_NEAR(gain[c], expected, 1e-3 * expected) << "channel " << c;
  }
}

TEST(CalibrationFit, ValueGainsFollowTheirFormula) {
  constexpr int kDim = 32;
  constexpr int kHeads = 4;
  std::vector<double> totals(size_t{3} * kHeads * kDim);
  const auto squares = std::span(totals).subspan(size_t{kHeads} * kDim, size_t{kHeads} * kDim);
  std::vector<float> expected(squares.size(), 1);
  std::ranges::fill(squares.first(size_t{3} * kDim), 9);  // The last head's values were all 0.
  const auto plant = [&](int head, int channel, double times_typical, float gain) {
    squares[head * kDim + channel] *= times_typical * times_typical;
    expected[head * kDim + channel] = gain;
  };
  plant(0, 5, 14.9, 1);   // The mean square is 7.9 times the median,
  plant(1, 5, 15.1, 16);  // and here 8.1 times.
  plant(2, 0, 1e9, 0x1p14);
  plant(2, 1, 50, 64);
  plant(2, 2, 2.1, 2);
  plant(2, 3, 1.9, 1);
  plant(2, 4, 0, 1);
  const thrud_calibration_sums sums = {sizeof sums, kHeads, kDim, 0, 7, 0, totals.data()};
  std::vector<float> gain(expected.size());
  check(thrud_calibration_fit_values(&sums, gain.data()));
  EXPECT_EQ(gain, expected);
}

TEST(CalibrationFit, SampleOfZerosGivesTheIdentity) {
  std::vector<double> totals(size_t{3} * 64);
  const thrud_calibration_sums sums = {sizeof sums, 1, 64, 0, 2, 2, totals.data()};
  float offset[64];
  float gain[64];
  check(thrud_calibration_fit(&sums, offset, gain));
  for (int c = 0; c < 64; ++c) {
    EXPECT_EQ(offset[c], 0);
    EXPECT_FLOAT_EQ(gain[c], 1);
  }
}

}  // namespace
}  // namespace thrud_test
