// Where the bits of e2m3 codes lie in a block, and how a row picks its scale.
//
// Each 64 channels take three chunks. A chunk is 16 tokens x 8 little-endian 16-bit words, which is
// what ldmatrix reads without a bank conflict. Channel 8j + u of the 64 lies in word u:
//
//   chunk 0 (j < 4), chunk 1 (j >= 4):  bits 4(j % 4) to 4(j % 4) + 3  the magnitude's top four
//   bits chunk 2:                            bit 15 - j                     the sign
//                                       bit 7 - j                      the magnitude's lowest bit
//
// So two shifts and two masks turn a word into the fp16 number value x 2^-14.
#pragma once

#include "core/formats.h"
#include "core/numbers.h"

namespace thrud::fp6 {

inline constexpr int kGroupChannels = 64;
inline constexpr int kChunkRowBytes = 16;
inline constexpr int kChunkBytes = kBlockTokens * kChunkRowBytes;
inline constexpr int kGroupBytes = 3 * kChunkBytes;

// What `code` adds to its word of chunk j / 4, and to its word of chunk 2.
THRUD_SHARED constexpr uint32_t nibble_bits(uint32_t code, int j) {
  return (code >> 1 & 15) << (4 * (j % 4));
}

THRUD_SHARED constexpr uint32_t pair_bits(uint32_t code, int j) {
  return ((code & 32) << 10 | (code & 1) << 7) >> j;
}

// `codes` is the start of a block's keys or values.
THRUD_SHARED uint32_t code_at(const uint8_t* codes, int token, int channel) {
  const int j = channel % kGroupChannels / 8;
  const int offset =
      channel / kGroupChannels * kGroupBytes + token * kChunkRowBytes + channel % 8 * 2;
  const auto word = [&](int chunk) {
    const int at = offset + chunk * kChunkBytes;
    return static_cast<uint32_t>(codes[at] | codes[at + 1] << 8);
  };
  const uint32_t pair = word(2) << j;
  return (pair >> 10 & 32) | (word(j / 4) >> (4 * (j % 4)) & 15) << 1 | (pair >> 7 & 1);
}

struct RowScale {
  uint16_t code;  // bf16.
  float inverse;  // What the row is multiplied by before rounding.
};

// `largest` is the row's largest magnitude, or NaN if it holds one. Rows too small to have a normal
// scale become 0.
THRUD_SHARED RowScale row_scale(float largest) {
  const uint16_t code = encode_bf16(largest * (1.0F / kE2m3Max));
  if (code < 0x80) return {0, 0.0F};
  return {code, 1.0F / decode_bf16(code)};
}

}  // namespace thrud::fp6
