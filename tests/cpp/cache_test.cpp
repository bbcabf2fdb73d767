// Append and read.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/numbers.h"
#include "support/fixture.h"
#include "support/random.h"

namespace thrud_test {
namespace {

THRUD_TEST_SUITE(Caches, and_other_heads(every_target()));

// The relative L2 error of storing normal numbers.
struct ErrorBounds {
  double k;
  double v;
};

ErrorBounds error_bounds(thrud_format format) {
  constexpr ErrorBounds kBounds[] = {{0.002, 0.002}, {0.0003, 0.0003}, {0.03, 0.03},
                                     {0.027, 0.027}, {0.027, 0.11},    {0.11, 0.11}};
  if (format >= std::ssize(kBounds)) throw std::logic_error("this format needs error bounds");
  return kBounds[format];
}

CacheSpec with_pages(const Target& target, int num_pages, int kv_heads = 1) {
  CacheSpec spec = target.cache();
  spec.num_pages = num_pages;
  spec.kv_heads = kv_heads;
  return spec;
}

TEST_P(Caches, ReadGivesBackWhatWasAppended) {
  Random random(format());
  for (int draw = 0; draw < draws(24); ++draw) {
    CacheSpec spec{.format = format(),
                   .num_pages = 7,
                   .page_size = random.pick({16, 48}),
                   .kv_heads = random.between(1, 5),
                   .layout = static_cast<Layout>(draw % 4),
                   .page_gap = random.pick({0, 48}),
                   .row_gap = random.pick({0, 16})};
    spec.set_head(heads()[draw % heads().size()]);
    spec.draw_scales(draw);
    if (draw % 5 == 0)
      spec.value_gain.assign(static_cast<size_t>(spec.kv_heads) * spec.value_dim(), 0.3F);
    spec.key_gain.assign(spec.key_gain.size(), 2);
    for (float& offset : spec.key_offset) offset /= 8;
    Cache cache(device(), spec);

    std::vector<int64_t> slots = first_slots(spec.num_pages * spec.page_size);
    for (int i = 1; i < std::ssize(slots); ++i) std::swap(slots[i], slots[random.between(0, i)]);
    slots.resize(random.between(40, 100));
    TensorSpec rows = cache.rows(static_cast<int>(slots.size()));
    if (!device().is_gpu()) rows.dtype = random.between(0, 2);
    if (device().is_gpu() && format() > THRUD_FORMAT_FP16) rows.dtype = random.between(0, 1);
    Tensor k(device(), rows, noise_values(draw));
    rows.dim = spec.value_dim();
    rows.token_gap = random.between(0, 3);
    rows.head_gap = random.between(0, 3);
    Tensor v(device(), rows, noise_values(draw + 100));
    check(cache.append(k, v, slots));

    SCOPED_TRACE("draw " + std::to_string(draw) + ", d" + std::to_string(spec.head_dim));
    const KeysAndValues stored = cache.read(slots);
    // One scale serves more channels in a wider row, and unequal runs in a filled one.
    const double allowance = GetParam().head && spec.packed() ? 1.1 : 1;
    EXPECT_LT(relative_error(stored.k, k.values()), allowance * error_bounds(format()).k);
    EXPECT_LT(relative_error(stored.v, v.values()), allowance * error_bounds(format()).v);
    const KeysAndValues rounded = cache.read(slots, draw % 2);
    EXPECT_LT(relative_error(rounded.k, stored.k), error_bounds(draw % 2).k);
    EXPECT_LT(relative_error(rounded.v, stored.v), error_bounds(draw % 2).v);
  }
}

TEST_P(Caches, TokensAreWrittenOneAtATimeAsAllAtOnce) {
  const CacheSpec spec = with_pages(GetParam(), 2, 2);
  const TensorValues values = noise_values(0);
  Cache whole(device(), spec);
  whole.append(values, first_slots(20));

  Cache pieces(device(), spec);
  for (int token = 19; token >= 0; --token) {
    pieces.append([&](int, int head, int c) { return values(token, head, c); }, {token});
  }
  EXPECT_TRUE(pieces.memory.bytes() == whole.memory.bytes());
}

TEST_P(Caches, ATokenTakesItsOwnBytesAndNoOthers) {
  const auto appended_over = [&](uint8_t fill) {
    CacheSpec spec = with_pages(GetParam(), 3, 2);
    spec.fill = fill;
    Cache cache(device(), spec);
    cache.append(noise_values(0), {-1, 21, -1});
    return cache.memory.bytes();
  };
  const std::vector<uint8_t> over_zeros = appended_over(0);
  const std::vector<uint8_t> over_ones = appended_over(0xFF);
  int64_t written = 0;
  for (size_t i = 0; i < over_zeros.size(); ++i) {
    if (over_zeros[i] == 0 && over_ones[i] == 0xFF) continue;
    ASSERT_EQ(over_zeros[i], over_ones[i]) << "byte " << i;
    ++written;
  }
  EXPECT_EQ(written, std::ssize(over_zeros) / 48);
}

TEST_P(Caches, SkippedSlotsAndZeroRowsReadAsZero) {
  const CacheSpec spec = GetParam().cache();
  Cache cache(device(), spec);
  cache.append([](int, int, int) { return 0.0F; }, {5});
  const KeysAndValues stored = cache.read({-1, 5});
  EXPECT_EQ(stored.k, std::vector<double>(size_t{2} * spec.head_dim));
  EXPECT_EQ(stored.v, std::vector<double>(size_t{2} * spec.value_dim()));
}

TEST_P(Caches, NanIsKeptInItsOwnRow) {
  Cache cache(device(), GetParam().cache());
  cache.append([](int token, int, int c) { return token + c == 0 ? NAN : 1; }, {0, 8});
  const KeysAndValues spoilt = cache.read({0});
  EXPECT_TRUE(std::isnan(spoilt.k[0]) && std::isnan(spoilt.v[0]));
  const KeysAndValues next = cache.read({8});  // In a half group, these two share words.
  EXPECT_LT(relative_error(next.k, std::vector<double>(next.k.size(), 1)),
            2 * error_bounds(format()).k);
  EXPECT_LT(relative_error(next.v, std::vector<double>(next.v.size(), 1)),
            2 * error_bounds(format()).v);
}

TEST_P(Caches, NoTokensIsNoError) {
  Cache cache(device(), GetParam().cache());
  EXPECT_NO_THROW(cache.append(noise_values(0), {}));
  EXPECT_TRUE(cache.read({}).k.empty());
}

TEST_P(Caches, PlainReadChangesNothing) {
  Cache cache(device(), with_pages(GetParam(), 37));
  const thrud_context context = device().context();
  for (const int64_t bytes : {int64_t{0}, int64_t{16}, cache.memory.size()}) {
    EXPECT_EQ(thrud_plain_read(&context, cache.memory.data(), bytes), THRUD_OK);
  }
  EXPECT_EQ(std::ranges::min(cache.memory.bytes()), 0xFF);
}

THRUD_TEST_SUITE(Fp8Caches, targets_for(THRUD_FORMAT_FP8));

TEST_P(Fp8Caches, EveryInputRoundsToNearestAndSaturates) {
  for (const thrud_dtype dtype : {THRUD_DTYPE_BF16, THRUD_DTYPE_FP16}) {
    Cache cache(device(), {.format = format(), .num_pages = 32});
    Tensor rows(device(), {dtype, 512}, [&](int token, int, int c) {
      const auto code = static_cast<uint16_t>(token * 128 + c);
      return dtype == THRUD_DTYPE_BF16 ? thrud::decode_bf16(code) : thrud::decode_fp16(code);
    });
    check(cache.append(rows, rows, first_slots(512)));
    const std::vector<double> given = rows.values();
    const KeysAndValues stored = cache.read(first_slots(512));
    for (size_t i = 0; i < given.size(); ++i) {
      const double expected = thrud::decode_e4m3(thrud::encode_e4m3(static_cast<float>(given[i])));
      const auto same = [&](double x) {
        return std::isnan(x) ? std::isnan(expected) : x == expected;
      };
      ASSERT_TRUE(same(stored.k[i]) && same(stored.v[i])) << given[i] << " became " << stored.k[i];
    }
  }
}

THRUD_TEST_SUITE(PackedCaches, packed_targets());

// The first candidate scale alone gives 0.0265 in e2m3 and 0.100 in int4.
TEST_P(PackedCaches, TheScaleSearchLowersTheError) {
  Cache cache(device(), {.format = format(), .num_pages = 64, .head_dim = 64});
  Random random(0);
  Tensor rows(device(), cache.rows(1024), [&](int, int, int) { return random.normal(); });
  check(cache.append(rows, rows, first_slots(1024)));
  const KeysAndValues stored = cache.read(first_slots(1024));
  EXPECT_LT(relative_error(stored.k, rows.values()), format() == THRUD_FORMAT_INT4 ? 0.096 : 0.025);
  EXPECT_LT(relative_error(stored.v, rows.values()), format() == THRUD_FORMAT_FP6 ? 0.025 : 0.096);
}

THRUD_TEST_SUITE(PackedRows, and_other_heads(packed_targets()));

// To within the rounding of the scale to bf16.
TEST_P(PackedRows, TheErrorIsAtRightAnglesToTheRow) {
  constexpr int kTokens = 256;
  CacheSpec spec = with_pages(GetParam(), kTokens / 16);
  spec.set_head(heads().front());
  Cache cache(device(), spec);
  const KeysAndValues given = cache.append(noise_values(0), first_slots(kTokens));
  const KeysAndValues stored = cache.read(first_slots(kTokens));
  for (const auto side : {&KeysAndValues::k, &KeysAndValues::v}) {
    const size_t dim = (given.*side).size() / kTokens;
    for (size_t first = 0; first < kTokens * dim; first += dim) {
      const double* row = &(given.*side)[first];
      const auto along_row = [&](const double* x) {
        return std::inner_product(row, row + dim, x, 0.0);
      };
      ASSERT_NEAR(along_row(&(stored.*side)[first]) / along_row(row), 1, 0.004);
    }
  }
}

// A GPU encodes a few rows with more threads each than it gives to many.
TEST_P(PackedRows, BytesDoNotDependOnHowManyTokensAreAppended) {
  constexpr int kFew = 16;
  constexpr int kMany = 1024;
  for (const Head head : heads()) {
    CacheSpec spec = with_pages(GetParam(), kMany / 16);
    spec.set_head(head);
    spec.draw_scales(head.key_dim);
    if (GetParam().head) spec.draw_value_gain(1);
    Cache cache(device(), spec);
    cache.append(noise_values(0), first_slots(kMany));
    const std::vector<uint8_t> at_once = cache.memory.bytes();
    cache.append(noise_values(1), first_slots(kFew));
    EXPECT_FALSE(cache.memory.bytes() == at_once);
    cache.append(noise_values(0), first_slots(kFew));
    EXPECT_TRUE(cache.memory.bytes() == at_once) << head;
  }
}

TEST_P(PackedRows, ExtremeRowsVanishStayFiniteOrAreMarked) {
  static constexpr float kSizes[] = {1e-39, 1e-34, 1e36, INFINITY};
  Cache cache(device(), GetParam().cache());
  cache.append([](int token, int, int c) { return c == 3 ? kSizes[token] : 0; }, first_slots(4));
  const KeysAndValues stored = cache.read(first_slots(4));
  for (const std::vector<double>& side : {stored.k, stored.v}) {
    const size_t dim = side.size() / 4;
    EXPECT_EQ(side[3], 0);
    EXPECT_NEAR(side[dim + 3] / kSizes[1], 1, 0.01);
    EXPECT_NEAR(side[2 * dim + 3] / kSizes[2], 1, 0.01);
    EXPECT_TRUE(std::isnan(side[3 * dim + 3]));
  }
}

TEST_P(PackedRows, EachRowHasItsOwnRange) {
  Cache cache(device(), with_pages(GetParam(), 2));
  for (int token = 0; token < 31; ++token) {
    const float size = std::pow(10.0F, static_cast<float>(token - 15));
    const KeysAndValues given =
        cache.append([=](int, int, int c) { return noise(token, c) * size; }, {token});
    const KeysAndValues stored = cache.read({token});
    EXPECT_LT(relative_error(stored.k, given.k), 1.4 * error_bounds(format()).k) << size;
    EXPECT_LT(relative_error(stored.v, given.v), 1.4 * error_bounds(format()).v) << size;
  }
}

}  // namespace
}  // namespace thrud_test
