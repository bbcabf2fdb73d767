// The codes of packed formats: their values, where their bits lie, and how a row picks its scale.
//
// A chunk is 16 tokens x 8 little-endian 16-bit words, which is what ldmatrix reads without a bank
// conflict. Each 64 channels take two chunks of nibbles, and for e2m3 a third. Channel 8j + u of
// the 64 lies in word u:
//
//   chunk j / 4   bits 4(j % 4) to 4(j % 4) + 3   an int4 code, or an e2m3 magnitude's top four
//   chunk 2       bit 15 - j                      the e2m3 sign
//                 bit 7 - j                       the e2m3 magnitude's lowest bit
//
// So two shifts and two masks turn a word of e2m3 into the fp16 number value x 2^-14.
//
// A row of 96 channels ends in a half group, whose j is under 4. It has chunk 0, and for e2m3 half
// a chunk more: tokens t and t + 8 share row t, the first with the low byte of each word.
//
//   a token's byte u   bit 7 - j   the e2m3 sign
//                      bit 3 - j   the e2m3 magnitude's lowest bit
#pragma once

#include <type_traits>

#include "core/formats.h"
#include "core/numbers.h"

namespace thrud::packed {

inline constexpr int kGroupChannels = 64;
inline constexpr int kChunkRowBytes = 16;
inline constexpr int kChunkBytes = kBlockTokens * kChunkRowBytes;

// The encoder sees a row as shares: magnitudes over the largest. It tries this many scales, and
// more gain little.
inline constexpr int kScaleCandidates = 4;

struct Rounded {
  float magnitude;
  uint32_t code;  // Of the positive number.
};

// A code has:
//   peak      where each candidate scale puts a row's largest magnitude
//   round     the level nearest to share x peak; ties go up
//   negation  the bits that differ between a number and its negative
//   nibble    the part of it that lies in the first two chunks
struct E2m3 {
  static constexpr int kChunks = 3;
  static constexpr int kGroupBytes = kChunks * kChunkBytes;
  static constexpr uint32_t kNegation = 32;

  // On a level, which makes the largest number exact.
  THRUD_SHARED static constexpr float peak(int candidate) {
    return kE2m3Max - 0.5F * static_cast<float>(candidate);
  }

  // Times 2^-126, a float has e2m3's exponent field and its subnormals.
  THRUD_SHARED static Rounded round(float share, float peak) {
    const uint32_t bits = (bits_as<uint32_t>(share * (peak * 0x1p-126F)) + 0x80000) & 0xFFF00000;
    return {bits_as<float>(bits) * 0x1p126F, bits >> 20};
  }

  THRUD_SHARED static constexpr uint32_t nibble(uint32_t code) { return code >> 1 & 15; }
};

struct Int4 {
  static constexpr int kChunks = 2;
  static constexpr int kGroupBytes = kChunks * kChunkBytes;
  static constexpr uint32_t kNegation = 15;

  // Past the last level: clipping the largest number or two buys the rest a finer step.
  THRUD_SHARED static constexpr float peak(int candidate) {
    return kInt4Max + 0.6F * static_cast<float>(candidate);
  }

  // From 24 to 32, the top four bits of a float's mantissa are the code, and the next is a half.
  THRUD_SHARED static Rounded round(float share, float peak) {
    const auto bits = bits_as<uint32_t>(fminf(fmaf(share, peak, 24), 24 + kInt4Max));
    return {bits_as<float>((bits & 0xFFF80000) | 0x40000) - 24, bits >> 19 & 15};
  }

  THRUD_SHARED static constexpr uint32_t nibble(uint32_t code) { return code & 15; }
};

template <Encoding kEncoding>
THRUD_SHARED constexpr auto code_of() {
  if constexpr (kEncoding == Encoding::kInt4) {
    return Int4{};
  } else {
    static_assert(kEncoding == Encoding::kE2m3, "this encoding has no packed code");
    return E2m3{};
  }
}

template <Format kFormat, Part kPart>
using CodeOf = decltype(code_of<format_info(kFormat).encoding(kPart)>());

// What `code` adds to its word of chunk j / 4.
template <class Code>
THRUD_SHARED constexpr uint32_t nibble_bits(uint32_t code, int j) {
  return Code::nibble(code) << (4 * (j % 4));
}

// What an e2m3 code adds to its word of chunk 2.
THRUD_SHARED constexpr uint32_t pair_bits(uint32_t code, int j) {
  return ((code & 32) << 10 | (code & 1) << 7) >> j;
}

THRUD_SHARED constexpr bool in_half_group(int dim, int channel) {
  return channel >= dim / kGroupChannels * kGroupChannels;
}

// Where a token's byte 0 lies in a half group. Byte u is 2u further.
THRUD_SHARED constexpr int half_group_byte_at(int token) {
  return kChunkBytes + token % 8 * kChunkRowBytes + token / 8;
}

// Between a half group's byte and the word of chunk 2 that a whole group would have.
THRUD_SHARED constexpr uint32_t pairs_from_byte(uint32_t byte) {
  return (byte & 0xF0) << 8 | (byte & 0x0F) << 4;
}
THRUD_SHARED constexpr uint8_t byte_from_pairs(uint32_t pairs) {
  return static_cast<uint8_t>((pairs >> 8 & 0xF0) | (pairs >> 4 & 0x0F));
}

// A code's value. `codes` is the start of a block's keys or values, which are `dim` wide.
template <class Code>
THRUD_SHARED float value_at(const uint8_t* codes, int dim, int token, int channel) {
  const int j = channel % kGroupChannels / 8;
  const int column = channel / kGroupChannels * Code::kGroupBytes + channel % 8 * 2;
  const auto word = [&](int chunk) {
    const int at = column + token * kChunkRowBytes + chunk * kChunkBytes;
    return static_cast<uint32_t>(codes[at] | codes[at + 1] << 8);
  };
  const uint32_t nibble = word(j / 4) >> (4 * (j % 4)) & 15;
  if constexpr (std::is_same_v<Code, Int4>) {
    return decode_int4(nibble);
  } else {
    const uint32_t pairs = in_half_group(dim, channel)
                               ? pairs_from_byte(codes[column + half_group_byte_at(token)])
                               : word(2);
    const uint32_t pair = pairs << j;
    return decode_e2m3((pair >> 10 & 32) | nibble << 1 | (pair >> 7 & 1));
  }
}

// A smaller row has no normal scale, and becomes 0.
inline constexpr float kVanishing = 0x1p-122F;

// What turns a row into shares. `largest` is its largest magnitude, or NaN if it holds one.
THRUD_SHARED float unit_of(float largest) { return largest < kVanishing ? 0 : 1 / largest; }

// How well a candidate's magnitudes c follow the shares s.
struct Match {
  float product;  // The sum of s c.
  float square;   // The sum of c c.

  // Higher for a smaller angle between s and c, and different for every candidate.
  [[nodiscard]] THRUD_SHARED uint32_t rank(int candidate) const {
    const auto closeness = bits_as<uint32_t>(quick_quotient(product * product, square));
    return (closeness | (kScaleCandidates - 1)) - candidate;
  }

  // The bf16 scale that leaves the error at right angles to the row. The part of a key's error
  // along the key matters most, since the queries that attend to it point its way.
  [[nodiscard]] THRUD_SHARED uint16_t scale(float largest, float sum_of_squared_shares) const {
    return largest < kVanishing
               ? uint16_t{0}
               : encode_bf16(largest * quick_quotient(sum_of_squared_shares, product));
  }
};

}  // namespace thrud::packed
