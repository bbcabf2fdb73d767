// Every code of every small number type, against the type's definition.
#include "core/numbers.h"

#include <gtest/gtest.h>

#include <array>

#include "core/packed.h"
#include "core/rotation.h"

namespace thrud {
namespace {

struct NumberType {
  const char* name;
  int exponent_bits;
  int mantissa_bits;
  uint32_t largest;  // The code of the largest finite value.
  bool saturates;
  float (*decode)(uint32_t);
  uint32_t (*encode)(float);

  [[nodiscard]] uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }

  [[nodiscard]] double value(uint32_t code) const {
    const int bias = (1 << (exponent_bits - 1)) - 1;
    const auto exponent = static_cast<int>(code >> mantissa_bits);
    const double fraction = std::ldexp(code % (1U << mantissa_bits), -mantissa_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias)
                         : std::ldexp(1 + fraction, exponent - bias);
  }
};

std::ostream& operator<<(std::ostream& stream, const NumberType& type) {
  return stream << type.name;
}

constexpr NumberType kTypes[] = {
    {"bf16", 8, 7, 0x7F7F, false, [](uint32_t code) { return decode_bf16(code); },
     [](float x) -> uint32_t { return encode_bf16(x); }},
    {"fp16", 5, 10, 0x7BFF, false, [](uint32_t code) { return decode_fp16(code); },
     [](float x) -> uint32_t { return encode_fp16(x); }},
    {"e4m3", 4, 3, 0x7E, true, [](uint32_t code) { return decode_e4m3(code); },
     [](float x) -> uint32_t { return encode_e4m3(x); }}};

class Numbers : public testing::TestWithParam<NumberType> {};
INSTANTIATE_TEST_SUITE_P(, Numbers, testing::ValuesIn(kTypes), testing::PrintToStringParamName());

TEST_P(Numbers, EveryCodeHasItsValueAndComesBack) {
  const NumberType& type = GetParam();
  for (uint32_t code = 0; code <= type.largest; ++code) {
    ASSERT_EQ(type.decode(code), type.value(code)) << code;
    ASSERT_EQ(type.decode(code | type.sign()), -type.value(code)) << code;
    ASSERT_EQ(type.encode(type.decode(code)), code);
    ASSERT_EQ(type.encode(-type.decode(code)), code | type.sign());
  }
}

TEST_P(Numbers, RoundToNearestWithTiesToEven) {
  const NumberType& type = GetParam();
  for (uint32_t code = 0; code < type.largest + (type.saturates ? 0 : 1); ++code) {
    const auto tie = static_cast<float>((type.value(code) + type.value(code + 1)) / 2);
    ASSERT_EQ(type.encode(std::nextafter(tie, 0.0F)), code);
    ASSERT_EQ(type.encode(tie), code + code % 2);
    ASSERT_EQ(type.encode(std::nextafter(tie, INFINITY)), code + 1);
  }
}

TEST_P(Numbers, OverflowSaturatesOrIsInfinite) {
  const NumberType& type = GetParam();
  const double expected = type.saturates ? type.value(type.largest) : INFINITY;
  for (const float x : {static_cast<float>(1.06 * type.value(type.largest)), 3.4e38F, INFINITY}) {
    EXPECT_EQ(type.decode(type.encode(x)), expected);
    EXPECT_EQ(type.decode(type.encode(-x)), -expected);
  }
}

TEST(NumberTypes, KeepNan) {
  for (const uint32_t bits : {0x7FC00000U, 0x7F800001U, 0xFFFFFFFFU}) {
    const auto nan = bits_as<float>(bits);
    EXPECT_TRUE(std::isnan(decode_bf16(encode_bf16(nan))));
    EXPECT_TRUE(std::isnan(decode_fp16(encode_fp16(nan))));
    EXPECT_TRUE(std::isnan(decode_e4m3(encode_e4m3(nan))));
  }
}

TEST(PackedCodes, EveryCodeHasItsValue) {
  constexpr NumberType kE2m3{"e2m3", 2, 3};
  for (uint32_t code = 0; code < 32; ++code) {
    EXPECT_EQ(decode_e2m3(code), kE2m3.value(code));
    EXPECT_EQ(decode_e2m3(code ^ packed::E2m3::kNegation), -kE2m3.value(code));
  }
  for (uint32_t code = 0; code < 16; ++code) {
    EXPECT_EQ(decode_int4(code), code - 7.5);
    EXPECT_EQ(decode_int4(code ^ packed::Int4::kNegation), 7.5 - code);
  }
}

template <class Code>
void expect_nearest_levels(float (*decode)(uint32_t), uint32_t codes) {
  for (int candidate = 0; candidate < packed::kScaleCandidates; ++candidate) {
    for (int step = 0; step <= 4096; ++step) {
      const float share = static_cast<float>(step) / 4096;
      const double x = double{share} * Code::peak(candidate);
      const packed::Rounded rounded = Code::round(share, Code::peak(candidate));
      ASSERT_EQ(rounded.magnitude, decode(rounded.code)) << x;
      for (uint32_t other = 0; other < codes; ++other) {
        ASSERT_LE(std::abs(rounded.magnitude - x), std::abs(decode(other) - x) + 2e-6) << x;
      }
    }
  }
}

TEST(PackedCodes, RoundToTheNearestLevel) {
  expect_nearest_levels<packed::E2m3>(decode_e2m3, 64);
  expect_nearest_levels<packed::Int4>(decode_int4, 16);
}

template <class Code>
void expect_own_bits(uint32_t codes, float (*decode)(uint32_t)) {
  for (int channel = 0; channel < packed::kGroupChannels; ++channel) {
    for (uint32_t code = 0; code < codes; ++code) {
      constexpr int kToken = 11;
      std::array<uint16_t, Code::kGroupBytes / 2> words{};
      const int j = channel / 8;
      const int word = kToken * 8 + channel % 8;
      words[j / 4 * packed::kChunkBytes / 2 + word] = packed::nibble_bits<Code>(code, j);
      if constexpr (Code::kChunks == 3)
        words[packed::kChunkBytes + word] = packed::pair_bits(code, j);
      const auto* bytes = reinterpret_cast<const uint8_t*>(words.data());
      for (int other = 0; other < packed::kGroupChannels; ++other) {
        ASSERT_EQ(packed::value_at<Code>(bytes, packed::kGroupChannels, kToken, other),
                  decode(other == channel ? code : 0));
      }
    }
  }
}

TEST(PackedCodes, EachLandsInItsOwnBits) {
  expect_own_bits<packed::E2m3>(64, decode_e2m3);
  expect_own_bits<packed::Int4>(16, decode_int4);
}

TEST(Rotation, IsTheSignedHadamardMatrix) {
  for (const int size : {64, 128, 256}) {
    for (int column = 0; column < size; ++column) {
      std::array<double, kMaxHeadDim> x{};
      x[column] = 1;
      unrotate(x.data(), size);
      for (int c = 0; c < size; ++c) {
        const bool negative = (count_ones(c & column) % 2 == 1) != rotation_flips(c);
        ASSERT_DOUBLE_EQ(x[c], (negative ? -1 : 1) / std::sqrt(size));
      }
    }
  }
}

}  // namespace
}  // namespace thrud
