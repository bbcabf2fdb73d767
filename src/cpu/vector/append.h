// Encoding one token and head.
#pragma once

#include "cpu/vector/row.h"

namespace thrud::cpu::THRUD_SET {

struct RoundedLanes {
  Floats magnitudes;
  Words codes;
};

// Each code's `round`, for a vector. Subnormals are slow here, so e2m3's are put in [0.5, 1).
THRUD_INLINE RoundedLanes round_lanes(packed::E2m3 /*code*/, Floats shares, float peak) {
  const Floats lifted =
      larger(shares * peak, Isa::multiply_add(shares, splat(peak / 2), splat(0.5F)));
  const Words bits = (as<Words>(lifted) + 0x80000) & 0xFFF00000;
  return {smaller(as<Floats>(bits), 2 * as<Floats>(bits) - 1), (bits >> 20) - (126 << 3)};
}

THRUD_INLINE RoundedLanes round_lanes(packed::Int4 /*code*/, Floats shares, float peak) {
  const auto bits =
      as<Words>(smaller(Isa::multiply_add(shares, splat(peak), splat(24)), splat(24 + kInt4Max)));
  return {as<Floats>((bits & 0xFFF80000) | 0x40000) - 24, bits >> 19 & 15};
}

struct RowScale {
  uint16_t code;  // bf16.
  float peak;
};

// Also fills `shares`.
template <class Code>
RowScale choose_scale(const Row& row, Row& shares) {
  Ints largest_bits{};
  for (int c = 0; c < row.size; c += kLanes) {
    largest_bits = larger(largest_bits, magnitude_bits(row.vector(c)));
  }
  const float largest = as<Floats>(largest_lane(largest_bits))[0];
  const float unit = packed::unit_of(largest);

  Floats squared_shares{};
  Floats products[packed::kScaleCandidates] = {};
  Floats squares[packed::kScaleCandidates] = {};
  for (int c = 0; c < row.size; c += kLanes) {
    const Floats share = as<Floats>(magnitude_bits(row.vector(c))) * unit;
    store(shares.at + c, share);
    squared_shares += share * share;
    THRUD_UNROLL
    for (int i = 0; i < packed::kScaleCandidates; ++i) {
      const Floats rounded = round_lanes(Code{}, share, Code::peak(i)).magnitudes;
      products[i] += share * rounded;
      squares[i] += rounded * rounded;
    }
  }

  int chosen = 0;
  packed::Match best{};
  for (int i = 0; i < packed::kScaleCandidates; ++i) {
    const packed::Match match{sum_of_lanes(products[i]), sum_of_lanes(squares[i])};
    if (i > 0 && match.rank(i) < best.rank(chosen)) continue;
    chosen = i;
    best = match;
  }
  return {best.scale(largest, sum_of_lanes(squared_shares)), Code::peak(chosen)};
}

// Writes a token's words of a half group, given those that a whole group would have.
template <class Code>
void write_half_group(const uint16_t (&words)[Code::kChunks][8], int token, uint8_t* group) {
  memcpy(group + int64_t{token} * packed::kChunkRowBytes, words[0], packed::kChunkRowBytes);
  if constexpr (Code::kChunks == 3) {
    for (int u = 0; u < 8; ++u) {
      group[packed::half_group_byte_at(token) + 2 * u] = packed::byte_from_pairs(words[2][u]);
    }
  }
}

// `group` is the start of a block's keys or values. Returns the scale.
template <class Code>
uint16_t write_codes(const Row& row, int token, uint8_t* group) {
  Row shares(row.size);
  const RowScale scale = choose_scale<Code>(row, shares);
  for (int first = 0; first < row.size; first += packed::kGroupChannels) {
    uint32_t code[packed::kGroupChannels];
    THRUD_UNROLL
    for (int c = 0; c < packed::kGroupChannels; c += kLanes) {
      if (first + c >= row.size) {
        store(code + c, Words{});
        continue;
      }
      const auto negative = as<Words>(as<Ints>(row.vector(first + c)) >> 31);
      store(code + c, round_lanes(Code{}, shares.vector(first + c), scale.peak).codes ^
                          (negative & Code::kNegation));
    }
    uint16_t words[Code::kChunks][8] = {};
    THRUD_UNROLL
    for (int j = 0; j < 8; ++j) {
      for (int u = 0; u < 8; ++u) {
        words[j / 4][u] |= packed::nibble_bits<Code>(code[8 * j + u], j);
        if constexpr (Code::kChunks == 3) words[2][u] |= packed::pair_bits(code[8 * j + u], j);
      }
    }
    if (packed::in_half_group(row.size, first)) {
      write_half_group<Code>(words, token, group);
      break;
    }
    for (const auto& chunk_row : words) {
      memcpy(group + int64_t{token} * packed::kChunkRowBytes, chunk_row, packed::kChunkRowBytes);
      group += packed::kChunkBytes;
    }
  }
  return scale.code;
}

// Turns a model's rows into those that a packed cache stores.
inline void transform(const Cache& cache, int head, Row& key, Row& value) {
  key.combine<less>(cache.key_offset, head);
  key.combine<over>(cache.key_gain, head);
  key.resize(cache.stored.key_dim);
  key.rotate();
  value.combine<over>(cache.value_gain, head);
  value.resize(cache.stored.value_dim);
  if (format_info(cache.format).rotates_values()) value.rotate();
}

// Returns the row's scale in bf16 if the encoding is a packed one, and otherwise 0.
inline uint16_t write_row(const Row& row, Encoding encoding, const CacheSide& side, TokenPlace at,
                          int head) {
  uint8_t* block = side.block(at.page, head, at.block);
  uint8_t* plain = block + at.token * side.token_stride;
  const float scale = side.scale(head);
  switch (encoding) {
    case Encoding::kBf16:
      row.write(plain, Dtype::kBf16);
      break;
    case Encoding::kFp16:
      row.write(plain, Dtype::kFp16);
      break;
    case Encoding::kE4m3:
      for (int c = 0; c < row.size; ++c) plain[c] = encode_e4m3(row.at[c] / scale);
      break;
    case Encoding::kE2m3:
      return write_codes<packed::E2m3>(row, at.token, block);
    case Encoding::kInt4:
      return write_codes<packed::Int4>(row, at.token, block);
  }
  return 0;
}

inline void append_row(const SlotProblem& problem, int token, int head) {
  const Cache& cache = problem.cache;
  const TokenPlace at = cache.place(problem.slot(token));
  Row key(problem.k, token, head);
  Row value(problem.v, token, head);
  const FormatInfo info = format_info(cache.format);
  if (info.packed) transform(cache, head, key, value);
  const uint16_t scales[] = {write_row(key, info.keys, cache.keys, at, head),
                             write_row(value, info.values, cache.values, at, head)};
  if (!info.packed) return;
  const int scales_at = cache.block().key_bytes;
  memcpy(cache.keys.block(at.page, head, at.block) + scales_at + at.token * sizeof scales, scales,
         sizeof scales);
}

}  // namespace thrud::cpu::THRUD_SET
