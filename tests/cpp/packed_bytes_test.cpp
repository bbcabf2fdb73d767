// Pins the packed formats' bytes with golden pages and a decoder that follows docs/formats.md and
// uses no code from the library. If one of these fails, the change needs a new format id.
#include <bit>
#include <cmath>

#include "golden_pages.h"
#include "support/fixture.h"
#include "support/random.h"

namespace thrud_test {
namespace {

THRUD_TEST_SUITE(PackedBytes, packed_targets());

struct Block {
  int key_bits;
  int value_bits;
  int scales_at;
  int values_at;
  int bytes;

  explicit Block(const CacheSpec& spec)
      : key_bits(spec.format == THRUD_FORMAT_INT4 ? 4 : 6),
        value_bits(spec.format == THRUD_FORMAT_FP6 ? 6 : 4),
        scales_at(2 * key_bits * spec.head_dim),
        values_at(scales_at + 64),
        bytes(values_at + 2 * value_bits * spec.head_dim) {}
};

uint32_t word_at(const uint8_t* bytes, int offset) {
  return bytes[offset] | bytes[offset + 1] << 8;
}

double code_value(const uint8_t* codes, int bits, int token, int channel) {
  const int j = channel % 64 / 8;
  const int word = channel / 64 * (bits == 4 ? 512 : 768) + 16 * token + 2 * (channel % 8);
  const uint32_t nibble = word_at(codes, word + (j < 4 ? 0 : 256)) >> 4 * (j % 4) & 15;
  if (bits == 4) return nibble - 7.5;
  const uint32_t last_chunk = word_at(codes, word + 512);
  const auto m = static_cast<int>(2 * nibble + (last_chunk >> (7 - j) & 1));
  const double magnitude = m < 8 ? m / 8.0 : std::ldexp(1 + m % 8 / 8.0, m / 8 - 1);
  return (last_chunk >> (15 - j) & 1) != 0 ? -magnitude : magnitude;
}

// Channel c of R^-1 x.
double unrotated(const std::vector<double>& x, unsigned c) {
  constexpr uint64_t kSigns[] = {0x64CD9478E43170F1, 0x16FD9A40BFC52B9E, 0xA3D15C2E8B47F069,
                                 0x5E82C7B139AD460B};
  double sum = 0;
  for (unsigned i = 0; i < x.size(); ++i) sum += std::popcount(i & c) % 2 == 0 ? x[i] : -x[i];
  return ((kSigns[c / 64] >> c % 64 & 1) != 0 ? -sum : sum) / std::sqrt(x.size());
}

// Every slot of a cache of one page.
KeysAndValues decode(const CacheSpec& spec, const std::vector<uint8_t>& page) {
  const int d = spec.head_dim;
  KeysAndValues decoded;
  const Block layout(spec);
  std::vector<double> key(d);
  std::vector<double> value(d);
  for (int slot = 0; slot < spec.page_size; ++slot) {
    for (int head = 0; head < spec.kv_heads; ++head) {
      const int token = slot % 16;
      const int block = (head * spec.page_size / 16 + slot / 16) * layout.bytes;
      const auto scale = [&](int part) {
        return std::bit_cast<float>(word_at(&page[block], layout.scales_at + 4 * token + 2 * part)
                                    << 16);
      };
      for (int c = 0; c < d; ++c) {
        key[c] = scale(0) * code_value(&page[block], layout.key_bits, token, c);
        value[c] =
            scale(1) * code_value(&page[block + layout.values_at], layout.value_bits, token, c);
      }
      for (int c = 0; c < d; ++c) {
        const double gain = spec.key_gain.empty() ? 1 : spec.key_gain[head * d + c];
        const double offset = spec.key_offset.empty() ? 0 : spec.key_offset[head * d + c];
        decoded.k.push_back(unrotated(key, c) * gain + offset);
        decoded.v.push_back(layout.value_bits == 4 ? unrotated(value, c) : value[c]);
      }
    }
  }
  return decoded;
}

// One request that fills the cache's only page.
Case on_one_page(thrud_format format, int page_size, int head_dim) {
  Case call;
  call.cache = {.format = format, .page_size = page_size, .head_dim = head_dim};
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

TEST_P(PackedBytes, GoldenPageHoldsWhatItWasGiven) {
  const std::string_view hex = kGoldenPages.at(format() - THRUD_FORMAT_FP6);
  std::vector<uint8_t> page;
  for (size_t i = 0; i < hex.size(); i += 2) {
    page.push_back(std::stoi(std::string(hex.substr(i, 2)), nullptr, 16));
  }
  Case call = on_one_page(format(), 16, 64);
  call.q = noise_times(0.1);
  Scene scene(device(), call);
  ASSERT_EQ(scene.cache.memory.size(), std::ssize(page));
  scene.cache.memory.write(page.data());
  expect_read_as_documented(scene);

  KeysAndValues given;
  for (int i = 0; i < 16 * 64; ++i) {
    const int t = i / 64;
    given.k.push_back(std::sin(i * i) * (t + 1));
    given.v.push_back(std::cos(i * i) / (t + 1));
  }
  const KeysAndValues decoded = decode(call.cache, page);
  EXPECT_LT(relative_error(decoded.k, given.k), Block(call.cache).key_bits == 4 ? 0.1 : 0.03);
  EXPECT_LT(relative_error(decoded.v, given.v), Block(call.cache).value_bits == 4 ? 0.1 : 0.03);
}

TEST_P(PackedBytes, AppendedAndArbitraryPagesAreReadAsDocumented) {
  for (const int d : {64, 128, 256}) {
    Case call = on_one_page(format(), 32, d);
    call.cache.kv_heads = 2;
    call.cache.draw_scales(d);
    Scene scene(device(), call);
    expect_read_as_documented(scene);

    // Any codes, with scales from 1/8 to 1/2.
    Random random(d);
    const Block layout(call.cache);
    std::vector<uint8_t> page(scene.cache.memory.size());
    for (int i = 0; i < std::ssize(page); ++i) {
      const int in_scales = i % layout.bytes - layout.scales_at;
      page[i] = in_scales >= 0 && in_scales < 64 && i % 2 == 1 ? 0x3E : random.between(0, 255);
    }
    scene.cache.memory.write(page.data());
    expect_read_as_documented(scene);
  }
}

}  // namespace
}  // namespace thrud_test
