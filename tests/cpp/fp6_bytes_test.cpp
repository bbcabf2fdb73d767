// Pins fp6's bytes with a golden page and a decoder that follows docs/formats.md and uses no code
// from the library. If one of these fails, the change needs a new format id.
#include <bit>
#include <cmath>

#include "golden_fp6.h"
#include "support/fixture.h"
#include "support/random.h"

namespace thrud_test {
namespace {

THRUD_TEST_SUITE(Fp6Bytes, targets_for(THRUD_FORMAT_FP6));

uint32_t word_at(const uint8_t* bytes, int offset) {
  return bytes[offset] | bytes[offset + 1] << 8;
}

double code_value(const uint8_t* codes, int token, int channel) {
  const int j = channel % 64 / 8;
  const int word = channel / 64 * 768 + 16 * token + 2 * (channel % 8);
  const uint32_t last_chunk = word_at(codes, word + 512);
  const uint32_t half = word_at(codes, word + (j < 4 ? 0 : 256)) >> 4 * (j % 4) & 15;
  const auto m = static_cast<int>(2 * half + (last_chunk >> (7 - j) & 1));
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
  std::vector<double> key(d);
  for (int slot = 0; slot < spec.page_size; ++slot) {
    for (int head = 0; head < spec.kv_heads; ++head) {
      const int token = slot % 16;
      const int block = (head * spec.page_size / 16 + slot / 16) * (24 * d + 64);
      const auto scale = [&](int part) {
        return std::bit_cast<float>(word_at(&page[block], 12 * d + 4 * token + 2 * part) << 16);
      };
      for (int c = 0; c < d; ++c) {
        key[c] = scale(0) * code_value(&page[block], token, c);
        decoded.v.push_back(scale(1) * code_value(&page[block + 12 * d + 64], token, c));
      }
      for (int c = 0; c < d; ++c) {
        const double gain = spec.key_gain.empty() ? 1 : spec.key_gain[head * d + c];
        const double offset = spec.key_offset.empty() ? 0 : spec.key_offset[head * d + c];
        decoded.k.push_back(unrotated(key, c) * gain + offset);
      }
    }
  }
  return decoded;
}

// One request that fills the cache's only page.
Case on_one_page(int page_size, int head_dim) {
  Case call;
  call.cache = {.format = THRUD_FORMAT_FP6, .page_size = page_size, .head_dim = head_dim};
  call.requests = {{page_size, 2}};
  call.pages = {0};
  return call;
}

void expect_read_as_documented(Scene& scene) {
  const KeysAndValues expected = decode(scene.call.cache, scene.cache.memory.bytes());
  const KeysAndValues read = scene.cache.read(first_slots(scene.call.cache.page_size));
  EXPECT_LT(relative_error(read.k, expected.k), 1e-6);
  EXPECT_EQ(relative_error(read.v, expected.v), 0);
  EXPECT_TRUE(matches_reference(scene));
}

TEST_P(Fp6Bytes, GoldenPageHoldsWhatItWasGiven) {
  std::vector<uint8_t> page;
  for (size_t i = 0; i < kGoldenFp6Hex.size(); i += 2) {
    page.push_back(std::stoi(std::string(kGoldenFp6Hex.substr(i, 2)), nullptr, 16));
  }
  Case call = on_one_page(16, 64);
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
  EXPECT_LT(relative_error(decoded.k, given.k), 0.03);
  EXPECT_LT(relative_error(decoded.v, given.v), 0.03);
}

TEST_P(Fp6Bytes, AppendedAndArbitraryPagesAreReadAsDocumented) {
  for (const int d : {64, 128, 256}) {
    Case call = on_one_page(32, d);
    call.cache.kv_heads = 2;
    call.cache.draw_scales(d);
    Scene scene(device(), call);
    expect_read_as_documented(scene);

    // Any codes, with scales from 1/8 to 1/2.
    Random random(d);
    std::vector<uint8_t> page(scene.cache.memory.size());
    for (int i = 0; i < std::ssize(page); ++i) {
      const int in_scales = i % (24 * d + 64) - 12 * d;
      page[i] = in_scales >= 0 && in_scales < 64 && i % 2 == 1 ? 0x3E : random.between(0, 255);
    }
    scene.cache.memory.write(page.data());
    expect_read_as_documented(scene);
  }
}

}  // namespace
}  // namespace thrud_test
