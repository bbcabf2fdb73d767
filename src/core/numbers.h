// The small number types, one value at a time. Every encoder rounds to nearest even.
#pragma once

#include <cmath>

#include "core/portable.h"

namespace thrud {

inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;
inline constexpr float kE4m3Max = 448.0F;
inline constexpr float kE2m3Max = 7.5F;
inline constexpr float kInt4Max = 7.5F;

THRUD_SHARED float decode_bf16(uint16_t code) { return bits_as<float>(uint32_t{code} << 16); }

THRUD_SHARED uint16_t encode_bf16(float x) {
  const auto bits = bits_as<uint32_t>(x);
  return std::isnan(x) ? 0x7FFF : static_cast<uint16_t>((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

// The magnitude of a float with kMantissa stored bits, whose smallest normal is 2^kMinExponent.
template <int kMantissa, int kMinExponent>
struct Magnitude {
  static constexpr int kDropped = 23 - kMantissa;
  static constexpr uint32_t kRebias = static_cast<uint32_t>(126 + kMinExponent) << 23;
  static constexpr float kSubnormalSteps = 1U << (kMantissa - kMinExponent);

  THRUD_SHARED static float decode(uint32_t code) {
    return code < (1U << kMantissa) ? static_cast<float>(code) / kSubnormalSteps
                                    : bits_as<float>((code << kDropped) + kRebias);
  }

  THRUD_SHARED static uint32_t encode(float x) {
    const auto bits = bits_as<uint32_t>(x);
    if (bits < kRebias + (1U << 23)) return static_cast<uint32_t>(rintf(x * kSubnormalSteps));
    return (bits - kRebias + (1U << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  }
};

THRUD_SHARED float decode_fp16(uint16_t code) {
  const uint32_t magnitude = code & 0x7FFFU;
  const float x = magnitude >= 0x7C00 ? bits_as<float>(0x7F800000U | magnitude << 13)
                                      : Magnitude<10, -14>::decode(magnitude);
  return (code & 0x8000) != 0 ? -x : x;
}

THRUD_SHARED uint16_t encode_fp16(float x) {
  if (std::isnan(x)) return 0x7FFF;
  const uint32_t sign = bits_as<uint32_t>(x) >> 16 & 0x8000;
  return static_cast<uint16_t>(sign | Magnitude<10, -14>::encode(lesser(fabsf(x), 65536.0F)));
}

THRUD_SHARED float decode_e4m3(uint8_t code) {
  const uint32_t magnitude = code & 0x7FU;
  const float x = magnitude == 0x7F ? NAN : Magnitude<3, -6>::decode(magnitude);
  return (code & 0x80) != 0 ? -x : x;
}

// Saturates.
THRUD_SHARED uint8_t encode_e4m3(float x) {
  if (std::isnan(x)) return 0x7F;
  const uint32_t sign = bits_as<uint32_t>(x) >> 24 & 0x80;
  return static_cast<uint8_t>(sign | Magnitude<3, -6>::encode(lesser(fabsf(x), kE4m3Max)));
}

// Bit 5 of an e2m3 code is its sign.
THRUD_SHARED float decode_e2m3(uint32_t code) {
  const float x = Magnitude<3, 0>::decode(code & 31);
  return (code & 32) != 0 ? -x : x;
}

// The levels are +-0.5 to +-7.5. Like e2m3 it has no NaN, so a row carries one in its scale.
THRUD_SHARED float decode_int4(uint32_t code) { return static_cast<float>(code) - kInt4Max; }

}  // namespace thrud
