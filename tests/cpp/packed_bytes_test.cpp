// Pins the packed formats' bytes with golden pages and a decoder that follows docs/formats.md and
// uses no code from the library. If one of these fails, the change needs a new format id.
#include <algorithm>
#include <bit>
#include <cmath>
#include <sstream>

#include "golden/pages.h"
#include "support/fixture.h"
#include "support/random.h"

namespace thrud_test {
namespace {

Head stored_widths(const CacheSpec& spec) {
  return *std::ranges::find_if(kStoredHeads, [&](Head stored) {
    return stored.key_dim >= spec.head_dim && stored.value_dim >= spec.value_dim();
  });
}

struct Block {
  Head widths;
  int key_bits;
  int value_bits;
  int scales_at;
  int values_at;
  int bytes;

  explicit Block(const CacheSpec& spec)
      : widths(stored_widths(spec)),
        key_bits(spec.format == THRUD_FORMAT_INT4 ? 4 : 6),
        value_bits(spec.format == THRUD_FORMAT_FP6 ? 6 : 4),
        scales_at(2 * key_bits * widths.key_dim),
        values_at(scales_at + 64),
        bytes(values_at + 2 * value_bits * widths.value_dim) {}
};

uint32_t word_at(const uint8_t* bytes, int offset) {
  return bytes[offset] | bytes[offset + 1] << 8;
}

double code_value(const uint8_t* codes, int bits, int width, int token, int channel) {
  const int j = channel % 64 / 8;
  const int column = channel / 64 * (bits == 4 ? 512 : 768) + 2 * (channel % 8);
  const uint32_t nibble =
      word_at(codes, column + 16 * token + (j < 4 ? 0 : 256)) >> 4 * (j % 4) & 15;
  if (bits == 4) return nibble - 7.5;

  const bool half_group = width == 96 && channel >= 64;
  const uint32_t rest = half_group ? codes[column + 256 + 16 * (token % 8) + token / 8]
                                   : word_at(codes, column + 512 + 16 * token);
  const auto m = static_cast<int>(2 * nibble + (rest >> ((half_group ? 3 : 7) - j) & 1));
  const double magnitude = m < 8 ? m / 8.0 : std::ldexp(1 + m % 8 / 8.0, m / 8 - 1);
  return (rest >> ((half_group ? 7 : 15) - j) & 1) != 0 ? -magnitude : magnitude;
}

// Channel c of R^-1 x.
double unrotated(const std::vector<double>& x, unsigned c) {
  constexpr uint64_t kSigns[] = {0x64CD9478E43170F1, 0x16FD9A40BFC52B9E, 0xA3D15C2E8B47F069,
                                 0x5E82C7B139AD460B, 0xA9E6431FC85B72D4, 0x3B70D5A6E2198FC3,
                                 0xC42F6B938D17E05A, 0x798A1EC5F3642DB0};
  const size_t first_run = std::bit_floor(x.size());
  const size_t start = c < first_run ? 0 : first_run;
  const size_t size = c < first_run ? first_run : x.size() - first_run;
  double sum = 0;
  for (size_t i = 0; i < size; ++i) {
    sum += std::popcount(i & (c - start)) % 2 == 0 ? x[start + i] : -x[start + i];
  }
  return ((kSigns[c / 64] >> c % 64 & 1) != 0 ? -sum : sum) / std::sqrt(size);
}

// A row at its stored width, before any calibration.
std::vector<double> decode_row(const Block& layout, const uint8_t* block, int token, bool key) {
  const int bits = key ? layout.key_bits : layout.value_bits;
  const int width = key ? layout.widths.key_dim : layout.widths.value_dim;
  const auto scale =
      std::bit_cast<float>(word_at(block, layout.scales_at + 4 * token + (key ? 0 : 2)) << 16);
  std::vector<double> stored(width);
  for (int c = 0; c < width; ++c) {
    stored[c] = scale * code_value(key ? block : block + layout.values_at, bits, width, token, c);
  }
  if (!key && bits == 6) return stored;
  std::vector<double> row(width);
  for (int c = 0; c < width; ++c) row[c] = unrotated(stored, c);
  return row;
}

// Every slot of a cache of one page.
KeysAndValues decode(const CacheSpec& spec, const std::vector<uint8_t>& page) {
  const auto entry = [](const std::vector<float>& table, int index, double otherwise) {
    return table.empty() ? otherwise : table[index];
  };
  const Block layout(spec);
  KeysAndValues decoded;
  for (int slot = 0; slot < spec.page_size; ++slot) {
    for (int head = 0; head < spec.kv_heads; ++head) {
      const int block = (head * spec.page_size / 16 + slot / 16) * layout.bytes;
      const std::vector<double> key = decode_row(layout, &page[block], slot % 16, true);
      const std::vector<double> value = decode_row(layout, &page[block], slot % 16, false);
      for (int c = 0; c < spec.head_dim; ++c) {
        const int index = head * spec.head_dim + c;
        decoded.k.push_back(key[c] * entry(spec.key_gain, index, 1) +
                            entry(spec.key_offset, index, 0));
      }
      for (int c = 0; c < spec.value_dim(); ++c) {
        decoded.v.push_back(value[c] * entry(spec.value_gain, head * spec.value_dim() + c, 1));
      }
    }
  }
  return decoded;
}

// One request that fills the cache's only page.
Case on_one_page(thrud_format format, int page_size, Head head) {
  Case call;
  call.cache = {.format = format, .page_size = page_size};
  call.cache.set_head(head);
  call.requests = {{page_size, 2}};
  call.pages = {0};
  return call;
}

void expect_read_as_documented(Scene& scene) {
  const KeysAndValues expected = decode(scene.call.cache, scene.cache.memory.bytes());
  const KeysAndValues read = scene.cache.read(first_slots(scene.call.cache.page_size));
  EXPECT_LT(relative_error(read.k, expected.k), 1e-6);
  EXPECT_LE(relative_error(read.v, expected.v), Block(scene.call.cache).value_bits == 4 ? 1e-6 : 0);
  EXPECT_TRUE(matches_reference(scene));
}

std::vector<uint8_t> golden_page(thrud_format format, Head head) {
  std::ostringstream name;
  name << thrud_format_name(format) << '_' << head;
  const std::string_view hex = golden_hex(name.str());
  std::vector<uint8_t> page;
  for (size_t i = 0; i < hex.size(); i += 2) {
    page.push_back(std::stoi(std::string(hex.substr(i, 2)), nullptr, 16));
  }
  return page;
}

KeysAndValues golden_rows(Head head) {
  KeysAndValues given;
  for (int t = 0; t < 16; ++t) {
    for (int i = t * head.key_dim; i < (t + 1) * head.key_dim; ++i) {
      given.k.push_back(std::sin(i * i) * (t + 1));
    }
    for (int i = t * head.value_dim; i < (t + 1) * head.value_dim; ++i) {
      given.v.push_back(std::cos(i * i) / (t + 1));
    }
  }
  return given;
}

THRUD_TEST_SUITE(GoldenPages, packed_targets());

TEST_P(GoldenPages, HoldWhatTheyWereGiven) {
  for (const Head head : {Head{64, 64}, {96, 96}, {192, 128}, {160, 160}, {512, 512}}) {
    SCOPED_TRACE(testing::Message() << head);
    const std::vector<uint8_t> page = golden_page(format(), head);
    Case call = on_one_page(format(), 16, head);
    call.q = noise_times(0.1);
    Scene scene(device(), call);
    ASSERT_EQ(scene.cache.memory.size(), std::ssize(page));
    scene.cache.memory.write(page.data());
    expect_read_as_documented(scene);

    const KeysAndValues given = golden_rows(head);
    const KeysAndValues decoded = decode(call.cache, page);
    const Block layout(call.cache);
    const double four_bit_bound = head.key_dim == 64 ? 0.1 : 0.13;  // Wider rows have longer tails.
    EXPECT_LT(relative_error(decoded.k, given.k), layout.key_bits == 4 ? four_bit_bound : 0.03);
    EXPECT_LT(relative_error(decoded.v, given.v), layout.value_bits == 4 ? four_bit_bound : 0.03);
  }
}

THRUD_TEST_SUITE(PackedBytes, at_every_head(packed_targets()));

TEST_P(PackedBytes, AppendedAndArbitraryPagesAreReadAsDocumented) {
  Case call = on_one_page(format(), 32, heads().front());
  const int seed = call.cache.head_dim;
  call.cache.kv_heads = 2;
  call.cache.draw_scales(seed);
  if (call.cache.value_dim() % 64 != 0) call.cache.draw_value_gain(0);
  Scene scene(device(), call);
  expect_read_as_documented(scene);

  // Any codes, with scales from 1/8 to 1/2.
  Random random(seed);
  const Block layout(call.cache);
  std::vector<uint8_t> page(scene.cache.memory.size());
  for (int i = 0; i < std::ssize(page); ++i) {
    const int in_scales = i % layout.bytes - layout.scales_at;
    page[i] = in_scales >= 0 && in_scales < 64 && i % 2 == 1 ? 0x3E : random.between(0, 255);
  }
  scene.cache.memory.write(page.data());
  expect_read_as_documented(scene);
}

constexpr int kHeadDims[] = {32,  48,  64,  80,  96,  112, 128, 144,
                             160, 176, 192, 208, 224, 240, 256, 512};

int64_t bytes_a_token(thrud_format format, Head head) {
  return on_one_page(format, 16, head).cache.page_bytes() / 16;
}

TEST(PageSizes, AreAsDocumentedForEveryHead) {
  for (const int key_dim : kHeadDims) {
    for (const int value_dim : kHeadDims) {
      const Head head{key_dim, value_dim};
      EXPECT_EQ(bytes_a_token(THRUD_FORMAT_BF16, head), 2 * (key_dim + value_dim));
      EXPECT_EQ(bytes_a_token(THRUD_FORMAT_FP8, head), key_dim + value_dim);
      for (const thrud_format format : {THRUD_FORMAT_FP6, THRUD_FORMAT_K6V4, THRUD_FORMAT_INT4}) {
        const CacheSpec spec = on_one_page(format, 16, head).cache;
        EXPECT_EQ(spec.page_bytes(), Block(spec).bytes) << head;
      }
    }
  }
}

TEST(PageSizes, Fp6IsSmallerThanFp8ButAtTheDocumentedDims) {
  const auto is_smaller = [](Head head) {
    return bytes_a_token(THRUD_FORMAT_FP6, head) < bytes_a_token(THRUD_FORMAT_FP8, head);
  };
  for (const int dim : {80, 96, 112, 160, 192, 512}) EXPECT_TRUE(is_smaller({dim, dim})) << dim;
  EXPECT_TRUE(is_smaller({192, 128}));

  std::vector<int> exceptions;
  for (const int dim : kHeadDims) {
    if (!is_smaller({dim, dim})) exceptions.push_back(dim);
  }
  EXPECT_EQ(exceptions, (std::vector{32, 48, 144}));
}

}  // namespace
}  // namespace thrud_test
